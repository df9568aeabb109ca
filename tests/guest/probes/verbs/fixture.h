/* SPDX-License-Identifier: GPL-2.0 */
/* What each case of verbs_probe.ko starts with: two connected QPs on rroce0's loopback. */

#ifndef VERBS_FIXTURE_H
#define VERBS_FIXTURE_H

#include <kunit/test.h>
#include <linux/delay.h>
#include <rdma/ib_verbs.h>

#define DEPTH 7
#define SEGMENTS 4
#define MEMORY SZ_256K
#define FAR (MEMORY / 2)
#define QUEUE_KEY 0x1111
#define PREFIX 40
#define ACCESS \
	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_ATOMIC)
#define EXPECT(condition) KUNIT_EXPECT_TRUE(test, condition)
#define ASSERT(condition) KUNIT_ASSERT_TRUE(test, condition)

#define VERBS_SUITE(name_, cases_)		\
	static struct kunit_suite suite = {	\
		.name = name_,			\
		.suite_init = find_device,	\
		.suite_exit = leave_device,	\
		.init = set_up,			\
		.exit = tear_down,		\
		.test_cases = cases_,		\
	};					\
	kunit_test_suite(suite)

struct fixture {
	struct ib_pd *pd;
	struct ib_cq *sends, *receives;
	struct ib_qp *near, *far;
	struct ib_srq *srq;
	struct ib_ah *ah;
	struct ib_mr *mr;
	struct rdma_ah_attr route;
	u8 *memory;
	atomic_t notifications;
	bool signal_all;
};

struct request {
	union {
		struct ib_send_wr wr;
		struct ib_rdma_wr rdma;
		struct ib_atomic_wr atomic;
		struct ib_ud_wr ud;
	};
	struct ib_sge list[SEGMENTS + 1];
};

extern struct fixture it;
extern struct request chain[DEPTH + 2];

struct ib_qp *create(enum ib_qp_type type);
void connect(struct ib_qp *qp, struct ib_qp *peer);
void enter(struct ib_qp *qp, enum ib_qp_state state);
void destroy(struct ib_qp **qp);
void start(enum ib_qp_type type);
struct ib_sge segment(u32 offset, u32 length);
/* Makes a chain of signalled requests from the start of the memory to its far half. */
void prepare(int count, enum ib_wr_opcode opcode, u32 length);
/* With interrupts off, so that nothing is sent before the whole chain is in. */
void post_up_to(int failing, int error);
void post(void);
int post_receive_with(u64 id, u32 length, int segments);
void post_receives(int count, u32 length);
struct ib_wc expect(struct ib_cq *cq, u64 id, enum ib_wc_status status);
void expect_only(struct ib_cq *cq, int count);
void open_region(u32 offset, u32 length, u32 page_size);
int set_up(struct kunit *current_test);
void tear_down(struct kunit *test);
/* The first request fails, once, and the others are flushed in order. */
void expect_failure(enum ib_wc_status status);
int find_device(struct kunit_suite *suite);
void leave_device(struct kunit_suite *suite);

#endif
