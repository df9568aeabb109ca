// SPDX-License-Identifier: GPL-2.0
/* What a kernel client may expect of posting, polling and notification, on rroce0's loopback. */

#include <kunit/test.h>
#include <linux/delay.h>
#include <linux/module.h>
#include <rdma/ib_cache.h>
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

static int gid_index;
module_param(gid_index, int, 0);

static struct ib_device *device;
static struct kunit *test;
static struct fixture {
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
} it;

struct request {
	union {
		struct ib_send_wr wr;
		struct ib_rdma_wr rdma;
		struct ib_atomic_wr atomic;
		struct ib_ud_wr ud;
	};
	struct ib_sge list[SEGMENTS + 1];
};

static struct request chain[DEPTH + 2];

static void notified(struct ib_cq *cq, void *context)
{
	atomic_inc(&it.notifications);
}

static struct ib_qp *create(enum ib_qp_type type)
{
	struct ib_qp_init_attr wanted = {
		.qp_type = type,
		.send_cq = it.sends,
		.recv_cq = it.receives,
		.srq = it.srq,
		.cap = { DEPTH, DEPTH, SEGMENTS, SEGMENTS, 16 * SEGMENTS },
		.sq_sig_type = it.signal_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR,
		.port_num = 1,
	};

	return ib_create_qp(it.pd, &wanted);
}

static void connect(struct ib_qp *qp, struct ib_qp *peer)
{
	int init = IB_QP_PKEY_INDEX | IB_QP_PORT, receive = 0, send = IB_QP_SQ_PSN;
	struct ib_qp_attr attr = {
		.port_num = 1, .qkey = QUEUE_KEY, .qp_access_flags = ACCESS, .ah_attr = it.route,
		.path_mtu = IB_MTU_1024, .dest_qp_num = peer->qp_num, .max_rd_atomic = 4,
		.max_dest_rd_atomic = 4, .min_rnr_timer = 1, .timeout = 15, .retry_cnt = 3, .rnr_retry = 1,
	};

	init |= qp->qp_type == IB_QPT_UD ? IB_QP_QKEY : IB_QP_ACCESS_FLAGS;
	if (qp->qp_type != IB_QPT_UD)
		receive = IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN;
	if (qp->qp_type == IB_QPT_RC) {
		receive |= IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER;
		send |= IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC;
	}
	attr.qp_state = IB_QPS_INIT;
	ASSERT(!ib_modify_qp(qp, &attr, IB_QP_STATE | init));
	attr.qp_state = IB_QPS_RTR;
	ASSERT(!ib_modify_qp(qp, &attr, IB_QP_STATE | receive));
	attr.qp_state = IB_QPS_RTS;
	ASSERT(!ib_modify_qp(qp, &attr, IB_QP_STATE | send));
}

static void enter(struct ib_qp *qp, enum ib_qp_state state)
{
	ASSERT(!ib_modify_qp(qp, &(struct ib_qp_attr){ .qp_state = state }, IB_QP_STATE));
}

static void destroy(struct ib_qp **qp)
{
	if (!IS_ERR_OR_NULL(*qp))
		ib_destroy_qp(*qp);
	*qp = NULL;
}

static void start(enum ib_qp_type type)
{
	destroy(&it.near);
	destroy(&it.far);
	it.near = create(type);
	it.far = create(type);
	ASSERT(!IS_ERR(it.near) && !IS_ERR(it.far));
	connect(it.near, it.far);
	connect(it.far, it.near);
}

static struct ib_sge segment(u32 offset, u32 length)
{
	return (struct ib_sge){ (uintptr_t)it.memory + offset, length, it.pd->local_dma_lkey };
}

/* Makes a chain of signalled requests from the start of the memory to its far half. */
static void prepare(int count, enum ib_wr_opcode opcode, u32 length)
{
	memset(chain, 0, sizeof(chain));
	for (int index = 0; index < count; index++) {
		struct request *request = &chain[index];

		request->wr = (struct ib_send_wr){
			.next = index + 1 < count ? &chain[index + 1].wr : NULL,
			.wr_id = index, .opcode = opcode, .send_flags = IB_SEND_SIGNALED,
			.sg_list = request->list, .num_sge = 1, .ex.imm_data = cpu_to_be32(77),
		};
		request->list[0] = segment(0, length);
		if (it.near->qp_type == IB_QPT_UD) {
			request->ud.ah = it.ah;
			request->ud.remote_qpn = it.far->qp_num;
			request->ud.remote_qkey = QUEUE_KEY;
		} else if (opcode == IB_WR_ATOMIC_FETCH_AND_ADD || opcode == IB_WR_ATOMIC_CMP_AND_SWP) {
			request->atomic.remote_addr = (uintptr_t)it.memory + FAR;
			request->atomic.rkey = it.mr->rkey;
		} else {
			request->rdma.remote_addr = (uintptr_t)it.memory + FAR;
			request->rdma.rkey = it.mr->rkey;
		}
	}
}

/* With interrupts off, so that nothing is sent before the whole chain is in. */
static void post_up_to(int failing, int error)
{
	const struct ib_send_wr *bad = NULL;
	int status;

	scoped_guard(irqsave)
		status = ib_post_send(it.near, &chain[0].wr, &bad);
	KUNIT_EXPECT_EQ(test, status, error);
	EXPECT(!error || bad == &chain[failing].wr);
}

static void post(void)
{
	post_up_to(0, 0);
}

static int post_receive_with(u64 id, u32 length, int segments)
{
	struct ib_sge list[SEGMENTS + 1] = { segment(FAR, length) };
	struct ib_recv_wr request = { .wr_id = id, .sg_list = list, .num_sge = segments };

	return it.srq ? ib_post_srq_recv(it.srq, &request, NULL) : ib_post_recv(it.far, &request, NULL);
}

static void post_receives(int count, u32 length)
{
	for (int id = 0; id < count; id++)
		ASSERT(!post_receive_with(id, length, 1));
}

static struct ib_wc expect(struct ib_cq *cq, u64 id, enum ib_wc_status status)
{
	struct ib_wc wc;

	memset(&wc, 0xee, sizeof(wc));
	for (int tries = 0; ib_poll_cq(cq, 1, &wc) != 1; msleep(1))
		ASSERT(++tries < 10000);
	KUNIT_EXPECT_EQ(test, wc.wr_id, id);
	KUNIT_EXPECT_EQ(test, wc.status, status);
	return wc;
}

static void expect_only(struct ib_cq *cq, int count)
{
	struct ib_wc wc;

	for (int id = 0; id < count; id++)
		expect(cq, id, IB_WC_SUCCESS);
	msleep(20);
	KUNIT_EXPECT_EQ(test, ib_poll_cq(cq, 1, &wc), 0);
}

static void open_region(u32 offset, u32 length, u32 page_size)
{
	struct ib_reg_wr request = { .wr = { .opcode = IB_WR_REG_MR, .send_flags = IB_SEND_SIGNALED },
				     .mr = it.mr, .key = it.mr->rkey, .access = ACCESS };
	struct scatterlist list;

	sg_init_one(&list, it.memory + offset, length);
	ASSERT(ib_dma_map_sg(device, &list, 1, DMA_BIDIRECTIONAL) == 1);
	ASSERT(ib_map_mr_sg(it.mr, &list, 1, NULL, page_size) == 1);
	ASSERT(!ib_post_send(it.near, &request.wr, NULL));
	EXPECT(expect(it.sends, 0, IB_WC_SUCCESS).opcode == IB_WC_REG_MR);
}

static int set_up(struct kunit *current_test)
{
	struct ib_cq_init_attr size = { .cqe = 2 * DEPTH };
	union ib_gid gid;

	test = current_test;
	it = (struct fixture){ .route.type = RDMA_AH_ATTR_TYPE_ROCE };
	ASSERT(device && !rdma_query_gid(device, 1, gid_index, &gid));
	rdma_ah_set_port_num(&it.route, 1);
	rdma_ah_set_grh(&it.route, &gid, 0, gid_index, 64, 0);
	it.memory = kunit_kzalloc(test, MEMORY, GFP_KERNEL);
	it.pd = ib_alloc_pd(device, 0);
	ASSERT(it.memory && !IS_ERR(it.pd));
	it.sends = ib_create_cq(device, notified, NULL, NULL, &size);
	it.receives = ib_create_cq(device, notified, NULL, NULL, &size);
	it.mr = ib_alloc_mr(it.pd, IB_MR_TYPE_MEM_REG, 64);
	it.ah = rdma_create_user_ah(it.pd, &it.route, NULL);
	ASSERT(!IS_ERR(it.sends) && !IS_ERR(it.receives) && !IS_ERR(it.mr) && !IS_ERR(it.ah));
	start(IB_QPT_RC);
	open_region(FAR, FAR, PAGE_SIZE);
	return 0;
}

static void tear_down(struct kunit *test)
{
	destroy(&it.near);
	destroy(&it.far);
	if (!IS_ERR_OR_NULL(it.srq))
		ib_destroy_srq(it.srq);
	if (!IS_ERR_OR_NULL(it.ah))
		rdma_destroy_ah(it.ah, RDMA_DESTROY_AH_SLEEPABLE);
	if (!IS_ERR_OR_NULL(it.mr))
		ib_dereg_mr(it.mr);
	if (!IS_ERR_OR_NULL(it.sends))
		ib_destroy_cq(it.sends);
	if (!IS_ERR_OR_NULL(it.receives))
		ib_destroy_cq(it.receives);
	if (!IS_ERR_OR_NULL(it.pd))
		ib_dealloc_pd(it.pd);
}

static void a_chain_runs_in_order(struct kunit *test)
{
	post_receives(DEPTH, 8);
	prepare(DEPTH, IB_WR_SEND, 8);
	post();
	expect_only(it.sends, DEPTH);
	expect_only(it.receives, DEPTH);
}

static void a_chain_runs_up_to_its_malformed_request(struct kunit *test)
{
	for (int failing = 0; failing < DEPTH; failing++) {
		prepare(DEPTH, IB_WR_RDMA_WRITE, 8);
		chain[failing].wr.opcode = IB_WR_LSO;
		post_up_to(failing, -EINVAL);
		expect_only(it.sends, failing);
	}
	prepare(1, 255, 8);
	EXPECT(ib_post_send(it.near, &chain[0].wr, NULL) == -EINVAL);
}

static void a_full_queue_refuses_the_rest_of_a_chain(struct kunit *test)
{
	prepare(DEPTH + 2, IB_WR_RDMA_WRITE, 8);
	post_up_to(DEPTH, -ENOMEM);
	expect_only(it.sends, DEPTH);
	post_receives(DEPTH, 8);
	EXPECT(post_receive_with(0, 8, 1) == -ENOMEM);
}

static void segment_counts_have_limits(struct kunit *test)
{
	static const int counts[] = { -1, 0, SEGMENTS, SEGMENTS + 1 };

	for (int index = 0; index < ARRAY_SIZE(counts); index++) {
		int error = counts[index] < 0 || counts[index] > SEGMENTS ? -EINVAL : 0;

		EXPECT(post_receive_with(0, 8, counts[index]) == error);
		prepare(1, IB_WR_SEND, 8);
		chain[0].wr.num_sge = counts[index];
		post_up_to(0, error);
		expect_only(it.sends, !error);
		expect_only(it.receives, !error);
	}
}

static void an_opcode_must_suit_the_service_and_the_state(struct kunit *test)
{
	static const enum ib_wr_opcode reliable[] = { IB_WR_RDMA_READ, IB_WR_ATOMIC_CMP_AND_SWP,
						      IB_WR_ATOMIC_FETCH_AND_ADD, IB_WR_SEND_WITH_INV };

	for (int type = IB_QPT_UC; type <= IB_QPT_UD; type++) {
		start(type);
		for (int index = 0; index < ARRAY_SIZE(reliable); index++) {
			prepare(1, reliable[index], 8);
			post_up_to(0, -EINVAL);
		}
	}
	prepare(1, IB_WR_RDMA_WRITE, 8);
	post_up_to(0, -EINVAL);
	enter(it.near, IB_QPS_RESET);
	enter(it.far, IB_QPS_RESET);
	prepare(1, IB_WR_SEND, 8);
	post_up_to(0, -EINVAL);
	EXPECT(post_receive_with(0, 8, 1) == -EINVAL);
}

static void other_kinds_of_pair_are_refused(struct kunit *test)
{
	EXPECT(PTR_ERR(create(IB_QPT_SMI)) == -EOPNOTSUPP);
	EXPECT(PTR_ERR(create(IB_QPT_RAW_PACKET)) == -EOPNOTSUPP);
	EXPECT(PTR_ERR(create(IB_QPT_GSI)) == -EADDRINUSE);
}

static void only_signalled_and_failed_requests_complete(struct kunit *test)
{
	for (int all = 0; all <= 1; all++) {
		it.signal_all = all;
		start(IB_QPT_RC);
		prepare(3, IB_WR_RDMA_WRITE, 8);
		chain[0].wr.send_flags = chain[2].wr.send_flags = 0;
		chain[2].list[0].lkey ^= 1;
		post();
		for (int id = !all; id < 2; id++)
			expect(it.sends, id, IB_WC_SUCCESS);
		expect(it.sends, 2, IB_WC_LOC_PROT_ERR);
	}
}

static void a_queue_key_with_its_top_bit_is_the_pairs_own(struct kunit *test)
{
	start(IB_QPT_UD);
	post_receives(2, 100);
	prepare(2, IB_WR_SEND, 8);
	chain[0].ud.remote_qkey = QUEUE_KEY + 1;
	chain[1].ud.remote_qkey = BIT(31);
	chain[1].ud.remote_qpn |= 0xff000000;
	chain[1].list[0].length = 9;
	post();
	EXPECT(expect(it.receives, 0, IB_WC_SUCCESS).byte_len == PREFIX + 9);
	expect_only(it.receives, 0);
}

static void an_address_is_copied_when_it_is_posted(struct kunit *test)
{
	start(IB_QPT_UD);
	post_receives(1, 100);
	prepare(2, IB_WR_SEND, 8);
	chain[1].ud.ah = NULL;
	enter(it.near, IB_QPS_SQD);
	post_up_to(1, -EINVAL);
	rdma_destroy_ah(no_free_ptr(it.ah), RDMA_DESTROY_AH_SLEEPABLE);
	expect_only(it.receives, 0);
	enter(it.near, IB_QPS_RTS);
	expect_only(it.receives, 1);
}

static void a_length_is_summed_without_wrapping(struct kunit *test)
{
	for (u32 second = 1; second; second = second == 1 ? SZ_2G : 0) {
		prepare(1, IB_WR_RDMA_WRITE, SZ_2G);
		chain[0].wr.num_sge = 2;
		chain[0].list[1] = segment(0, second);
		post_up_to(0, -EINVAL);
	}
}

static void a_poll_gives_what_there_is_and_frees_its_room(struct kunit *test)
{
	struct ib_wc wc[DEPTH];

	EXPECT(ib_poll_cq(it.sends, DEPTH, wc) == 0 && ib_poll_cq(it.sends, -1, wc) == -EINVAL);
	start(IB_QPT_UC);
	for (int round = 0; round < 10; round++) {
		prepare(DEPTH, IB_WR_RDMA_WRITE, 8);
		ASSERT(!ib_post_send(it.near, &chain[0].wr, NULL));
		msleep(20);
		EXPECT(ib_poll_cq(it.sends, 0, wc) == 0);
		EXPECT(ib_poll_cq(it.sends, 2, wc) == 2 && wc[0].wr_id == 0 && wc[1].wr_id == 1);
		EXPECT(ib_poll_cq(it.sends, DEPTH, wc) == DEPTH - 2 && wc[0].wr_id == 2);
	}
}

static void a_completion_has_every_field(struct kunit *test)
{
	const u64 id = 0x0102030405060708;
	struct ib_wc wc;

	start(IB_QPT_UD);
	ASSERT(!post_receive_with(id, PREFIX + 8, 1));
	prepare(1, IB_WR_SEND_WITH_IMM, 8);
	post();
	wc = expect(it.receives, id, IB_WC_SUCCESS);
	EXPECT(wc.qp == it.far && wc.src_qp == it.near->qp_num && wc.byte_len == PREFIX + 8);
	EXPECT(wc.wc_flags == (IB_WC_GRH | IB_WC_WITH_IMM | IB_WC_WITH_NETWORK_HDR_TYPE));
	EXPECT(be32_to_cpu(wc.ex.imm_data) == 77 && wc.network_hdr_type == RDMA_NETWORK_IPV4);
	EXPECT(wc.port_num == 1 && !wc.vendor_err && !wc.pkey_index);
	EXPECT(!wc.slid && !wc.sl && !wc.dlid_path_bits);
}

static void each_opcode_completes_as_itself(struct kunit *test)
{
	static const struct {
		enum ib_wr_opcode posted;
		enum ib_wc_opcode sent, received;
		int flags;
	} kinds[] = {
		{ IB_WR_SEND, IB_WC_SEND, IB_WC_RECV },
		{ IB_WR_SEND_WITH_IMM, IB_WC_SEND, IB_WC_RECV, IB_WC_WITH_IMM },
		{ IB_WR_RDMA_WRITE, IB_WC_RDMA_WRITE },
		{ IB_WR_RDMA_WRITE_WITH_IMM, IB_WC_RDMA_WRITE, IB_WC_RECV_RDMA_WITH_IMM, IB_WC_WITH_IMM },
		{ IB_WR_RDMA_READ, IB_WC_RDMA_READ },
		{ IB_WR_ATOMIC_CMP_AND_SWP, IB_WC_COMP_SWAP },
		{ IB_WR_ATOMIC_FETCH_AND_ADD, IB_WC_FETCH_ADD },
		{ IB_WR_SEND_WITH_INV, IB_WC_SEND, IB_WC_RECV, IB_WC_WITH_INVALIDATE },
		{ IB_WR_LOCAL_INV, IB_WC_LOCAL_INV },
	};

	post_receives(4, 8);
	for (int index = 0, receives = 0; index < ARRAY_SIZE(kinds); index++) {
		prepare(1, kinds[index].posted, 8);
		chain[0].wr.ex.invalidate_rkey = it.mr->rkey;
		post();
		EXPECT(expect(it.sends, 0, IB_WC_SUCCESS).opcode == kinds[index].sent);
		if (kinds[index].received) {
			struct ib_wc wc = expect(it.receives, receives++, IB_WC_SUCCESS);

			EXPECT(wc.opcode == kinds[index].received && wc.wc_flags == kinds[index].flags);
			EXPECT(wc.byte_len == 8 && wc.ex.invalidate_rkey == (wc.wc_flags ? it.mr->rkey : 0));
		}
	}
}

/* The first request fails, once, and the others are flushed in order. */
static void expect_failure(enum ib_wc_status status)
{
	post();
	EXPECT(!expect(it.sends, 0, status).vendor_err);
	expect(it.sends, 1, IB_WC_WR_FLUSH_ERR);
	expect(it.sends, 2, IB_WC_WR_FLUSH_ERR);
	expect_only(it.sends, 0);
	start(IB_QPT_RC);
}

static void each_status_has_its_cause(struct kunit *test)
{
	struct ib_sge spoiled = segment(FAR, 8);

	prepare(3, IB_WR_ATOMIC_FETCH_AND_ADD, 4);
	expect_failure(IB_WC_LOC_LEN_ERR);
	prepare(3, IB_WR_ATOMIC_FETCH_AND_ADD, 9);
	expect_failure(IB_WC_LOC_LEN_ERR);
	prepare(3, IB_WR_LOCAL_INV, 0);
	expect_failure(IB_WC_LOC_QP_OP_ERR);
	prepare(3, IB_WR_SEND, 8);
	chain[0].list[0].lkey ^= 1;
	expect_failure(IB_WC_LOC_PROT_ERR);
	prepare(3, IB_WR_RDMA_READ, FAR + 1);
	expect_failure(IB_WC_REM_ACCESS_ERR);
	prepare(3, IB_WR_ATOMIC_FETCH_AND_ADD, 8);
	chain[0].atomic.remote_addr++;
	expect_failure(IB_WC_REM_INV_REQ_ERR);
	prepare(3, IB_WR_SEND, 8);
	expect_failure(IB_WC_RNR_RETRY_EXC_ERR);
	spoiled.lkey ^= 1;
	ASSERT(!ib_post_recv(it.far, &(struct ib_recv_wr){ .sg_list = &spoiled, .num_sge = 1 }, NULL));
	expect_failure(IB_WC_REM_OP_ERR);
	enter(it.far, IB_QPS_RESET);
	expect_failure(IB_WC_RETRY_EXC_ERR);
}

static void an_invalidation_takes_the_whole_key_and_may_be_repeated(struct kunit *test)
{
	prepare(3, IB_WR_LOCAL_INV, 0);
	chain[0].wr.ex.invalidate_rkey = it.mr->rkey ^ 1;
	expect_failure(IB_WC_LOC_QP_OP_ERR);
	post_receives(2, 8);
	prepare(4, IB_WR_SEND_WITH_INV, 8);
	chain[0].wr.opcode = IB_WR_RDMA_WRITE;
	chain[3].wr.opcode = IB_WR_LOCAL_INV;
	chain[3].wr.send_flags |= IB_SEND_FENCE;
	for (int index = 1; index < 4; index++)
		chain[index].wr.ex.invalidate_rkey = it.mr->rkey;
	post();
	expect_only(it.sends, 4);
	expect_only(it.receives, 2);
	prepare(3, IB_WR_RDMA_WRITE, 8);
	expect_failure(IB_WC_REM_ACCESS_ERR);
}

static void no_peer_can_use_the_key_of_kernel_memory(struct kunit *test)
{
	prepare(3, IB_WR_RDMA_WRITE, 8);
	chain[0].rdma.rkey = it.pd->local_dma_lkey;
	expect_failure(IB_WC_REM_ACCESS_ERR);
	prepare(3, IB_WR_RDMA_READ, 8);
	chain[0].rdma.rkey = it.pd->local_dma_lkey;
	expect_failure(IB_WC_REM_ACCESS_ERR);
}

static void a_shared_queue_keeps_its_receives_through_a_resize_and_a_reset(struct kunit *test)
{
	struct ib_srq_init_attr wanted = { .attr = { 3, SEGMENTS } };

	it.srq = ib_create_srq(it.pd, &wanted);
	ASSERT(!IS_ERR(it.srq));
	start(IB_QPT_RC);
	post_receives(3, 8);
	EXPECT(post_receive_with(3, 8, 1) == -ENOMEM);
	EXPECT(ib_modify_srq(it.srq, &(struct ib_srq_attr){ .max_wr = 1 }, IB_SRQ_MAX_WR) == -EINVAL);
	EXPECT(!ib_modify_srq(it.srq, &(struct ib_srq_attr){ .max_wr = DEPTH }, IB_SRQ_MAX_WR));
	EXPECT(!post_receive_with(3, 8, 1));
	enter(it.far, IB_QPS_RESET);
	start(IB_QPT_RC);
	memset(it.memory, 5, 8);
	prepare(4, IB_WR_SEND, 8);
	post();
	expect_only(it.receives, 4);
	EXPECT(!memchr_inv(it.memory + FAR, 5, 8));
}

static void a_reset_forgets_every_request(struct kunit *test)
{
	post_receives(DEPTH, 8);
	enter(it.near, IB_QPS_SQD);
	prepare(DEPTH, IB_WR_SEND, 8);
	post();
	enter(it.near, IB_QPS_RESET);
	enter(it.far, IB_QPS_RESET);
	connect(it.near, it.far);
	connect(it.far, it.near);
	ASSERT(!post_receive_with(77, 9, 1));
	prepare(1, IB_WR_SEND, 9);
	post();
	EXPECT(expect(it.receives, 77, IB_WC_SUCCESS).byte_len == 9);
	expect_only(it.sends, 1);
}

static void a_datagram_pair_joins_a_group(struct kunit *test)
{
	union ib_gid group = { .raw = { [10] = 0xff, 0xff, 239, 1, 2, 3 } };

	start(IB_QPT_UD);
	ASSERT(!ib_attach_mcast(it.far, &group, 0));
	EXPECT(!ib_detach_mcast(it.far, &group, 0));
}

static void a_destroyed_pair_leaves_no_completion(struct kunit *test)
{
	post_receives(DEPTH, 8);
	enter(it.far, IB_QPS_ERR);
	expect(it.receives, 0, IB_WC_WR_FLUSH_ERR);
	destroy(&it.far);
	expect_only(it.receives, 0);
}

static int notifications_after(int flags)
{
	prepare(1, IB_WR_SEND, 8);
	chain[0].wr.send_flags |= flags;
	post();
	expect_only(it.sends, 1);
	return atomic_xchg(&it.notifications, 0);
}

static void a_notification_comes_once_and_as_asked(struct kunit *test)
{
	const int next = IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS;

	post_receives(DEPTH, 8);
	EXPECT(ib_req_notify_cq(it.receives, next) == 0);
	EXPECT(notifications_after(0) == 1 && notifications_after(IB_SEND_SOLICITED) == 0);
	EXPECT(ib_req_notify_cq(it.receives, IB_CQ_SOLICITED | IB_CQ_REPORT_MISSED_EVENTS) == 1);
	EXPECT(notifications_after(0) == 0 && notifications_after(IB_SEND_SOLICITED) == 1);
	EXPECT(ib_req_notify_cq(it.receives, IB_CQ_SOLICITED) == 0);
	enter(it.far, IB_QPS_ERR);
	msleep(50);
	EXPECT(atomic_read(&it.notifications) == 1);
}

static void a_fence_waits_for_a_read(struct kunit *test)
{
	memset(it.memory + FAR, 1, 8);
	prepare(2, IB_WR_RDMA_READ, 8);
	chain[1].wr.opcode = IB_WR_RDMA_WRITE;
	chain[1].wr.send_flags |= IB_SEND_FENCE;
	chain[1].rdma.remote_addr += 8;
	post();
	expect_only(it.sends, 2);
	EXPECT(!memchr_inv(it.memory + FAR + 8, 1, 8));
}

static void inline_data_is_copied_when_it_is_posted(struct kunit *test)
{
	memset(it.memory, 1, 16 * SEGMENTS);
	prepare(2, IB_WR_RDMA_WRITE, 16 * SEGMENTS);
	chain[0].wr.send_flags = chain[1].wr.send_flags = IB_SEND_SIGNALED | IB_SEND_INLINE;
	chain[0].list[0].lkey = 0;
	chain[1].list[0].length++;
	enter(it.near, IB_QPS_SQD);
	post_up_to(1, -EINVAL);
	memset(it.memory, 2, 16 * SEGMENTS);
	enter(it.near, IB_QPS_RTS);
	expect_only(it.sends, 1);
	EXPECT(!memchr_inv(it.memory + FAR, 1, 16 * SEGMENTS));
}

static void large_pages_at_an_odd_offset_get_every_byte(struct kunit *test)
{
	const u32 lead = 4099, length = 100000;

	get_random_bytes(it.memory, length);
	for (u32 page_size = SZ_4K; page_size <= SZ_64K; page_size *= 4) {
		prepare(1, IB_WR_LOCAL_INV, 0);
		chain[0].wr.ex.invalidate_rkey = it.mr->rkey;
		post();
		expect_only(it.sends, 1);
		memset(it.memory + FAR, 0, FAR);
		open_region(FAR + lead, length, page_size);
		prepare(1, IB_WR_RDMA_WRITE, length);
		chain[0].rdma.remote_addr = it.mr->iova;
		post();
		expect_only(it.sends, 1);
		EXPECT(!memcmp(it.memory, it.memory + FAR + lead, length));
		EXPECT(!memchr_inv(it.memory + FAR, 0, lead));
		EXPECT(!memchr_inv(it.memory + FAR + lead + length, 0, FAR - lead - length));
	}
}

static struct kunit_case cases[] = {
	KUNIT_CASE(a_chain_runs_in_order),
	KUNIT_CASE(a_chain_runs_up_to_its_malformed_request),
	KUNIT_CASE(a_full_queue_refuses_the_rest_of_a_chain),
	KUNIT_CASE(segment_counts_have_limits),
	KUNIT_CASE(an_opcode_must_suit_the_service_and_the_state),
	KUNIT_CASE(other_kinds_of_pair_are_refused),
	KUNIT_CASE(only_signalled_and_failed_requests_complete),
	KUNIT_CASE(a_queue_key_with_its_top_bit_is_the_pairs_own),
	KUNIT_CASE(an_address_is_copied_when_it_is_posted),
	KUNIT_CASE(a_length_is_summed_without_wrapping),
	KUNIT_CASE(a_poll_gives_what_there_is_and_frees_its_room),
	KUNIT_CASE(a_completion_has_every_field),
	KUNIT_CASE(each_opcode_completes_as_itself),
	KUNIT_CASE(each_status_has_its_cause),
	KUNIT_CASE(an_invalidation_takes_the_whole_key_and_may_be_repeated),
	KUNIT_CASE(no_peer_can_use_the_key_of_kernel_memory),
	KUNIT_CASE(a_shared_queue_keeps_its_receives_through_a_resize_and_a_reset),
	KUNIT_CASE(a_reset_forgets_every_request),
	KUNIT_CASE(a_datagram_pair_joins_a_group),
	KUNIT_CASE(a_destroyed_pair_leaves_no_completion),
	KUNIT_CASE(a_notification_comes_once_and_as_asked),
	KUNIT_CASE(a_fence_waits_for_a_read),
	KUNIT_CASE(inline_data_is_copied_when_it_is_posted),
	KUNIT_CASE(large_pages_at_an_odd_offset_get_every_byte),
	{}
};

static int add_device(struct ib_device *added)
{
	if (!strcmp(dev_name(&added->dev), "rroce0"))
		device = added;
	return 0;
}

static struct ib_client client = { .name = "verbs_probe", .add = add_device };

static int find_device(struct kunit_suite *suite)
{
	return ib_register_client(&client);
}

static void leave_device(struct kunit_suite *suite)
{
	ib_unregister_client(&client);
}

static struct kunit_suite suite = {
	.name = "verbs_probe",
	.suite_init = find_device,
	.suite_exit = leave_device,
	.init = set_up,
	.exit = tear_down,
	.test_cases = cases,
};
kunit_test_suite(suite);

MODULE_DESCRIPTION("Checks a verbs device as a kernel client");
MODULE_LICENSE("GPL");
