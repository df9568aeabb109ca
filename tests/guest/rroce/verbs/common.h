/* SPDX-License-Identifier: GPL-2.0 */
/* What the test programs share: an open device with one buffer, and queue pairs on it. */

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : \
		       (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), exit(1)))

#define MEMORY (1 << 20)
#define DEPTH 63
#define QUEUE_KEY 0x1111
#define PREFIX 40
#define NOBODY 65534
/* Every connection crosses the wrap. */
#define FIRST_PSN 0xfffff0
#define REMOTE_ACCESS \
	(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | \
	 IBV_ACCESS_FLUSH_GLOBAL)
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS)

struct device {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	unsigned char *memory;
	union ibv_gid gid;
	int gid_index;
};

#define CASE(name) { #name, name }
struct test_case {
	const char *name;
	void (*run)(void);
};

/* The `main` of a program that takes GID_INDEX CASE. The list ends with an empty case. */
int run_case(int argc, char **argv, struct device *device, const struct test_case *cases);

struct device open_device(int gid_index);
struct ibv_qp *create_pair(struct device *device, enum ibv_qp_type type, struct ibv_srq *srq);
/* A datagram pair needs no peer. */
void connect_pair(struct device *device, struct ibv_qp *qp, union ibv_gid peer, uint32_t number);
void connect_locally(struct device *device, struct ibv_qp *a, struct ibv_qp *b);
struct ibv_ah *create_handle(struct device *device, union ibv_gid peer);

struct ibv_sge segment(struct device *device, size_t offset, size_t length);
void post_receive(struct device *device, struct ibv_qp *qp, uint64_t id, size_t offset, size_t length);
/* Signalled, with one segment. */
void post(struct device *device, struct ibv_qp *qp, struct ibv_send_wr request, size_t offset,
	  size_t length);
bool poll_within(struct ibv_cq *cq, struct ibv_wc *wc, int milliseconds);
struct ibv_wc expect(struct ibv_cq *cq, enum ibv_wc_status status);

void fill(unsigned char *bytes, size_t length, unsigned int seed);
bool is_filled(const unsigned char *bytes, size_t length, unsigned int seed);
