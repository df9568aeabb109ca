// SPDX-License-Identifier: GPL-2.0
/* The objects and steps that the cases share. */

#include <linux/module.h>
#include <rdma/ib_cache.h>

#include "fixture.h"

static int gid_index;
module_param(gid_index, int, 0);

static struct ib_device *device;
static struct kunit *test;

struct fixture it;
struct request chain[DEPTH + 2];

static void notified(struct ib_cq *cq, void *context)
{
	atomic_inc(&it.notifications);
}

struct ib_qp *create(enum ib_qp_type type)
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

void connect(struct ib_qp *qp, struct ib_qp *peer)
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

void enter(struct ib_qp *qp, enum ib_qp_state state)
{
	ASSERT(!ib_modify_qp(qp, &(struct ib_qp_attr){ .qp_state = state }, IB_QP_STATE));
}

void destroy(struct ib_qp **qp)
{
	if (!IS_ERR_OR_NULL(*qp))
		ib_destroy_qp(*qp);
	*qp = NULL;
}

void start(enum ib_qp_type type)
{
	destroy(&it.near);
	destroy(&it.far);
	it.near = create(type);
	it.far = create(type);
	ASSERT(!IS_ERR(it.near) && !IS_ERR(it.far));
	connect(it.near, it.far);
	connect(it.far, it.near);
}

struct ib_sge segment(u32 offset, u32 length)
{
	return (struct ib_sge){ (uintptr_t)it.memory + offset, length, it.pd->local_dma_lkey };
}

void prepare(int count, enum ib_wr_opcode opcode, u32 length)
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

void post_up_to(int failing, int error)
{
	const struct ib_send_wr *bad = NULL;
	int status;

	scoped_guard(irqsave)
		status = ib_post_send(it.near, &chain[0].wr, &bad);
	KUNIT_EXPECT_EQ(test, status, error);
	EXPECT(!error || bad == &chain[failing].wr);
}

void post(void)
{
	post_up_to(0, 0);
}

int post_receive_with(u64 id, u32 length, int segments)
{
	struct ib_sge list[SEGMENTS + 1] = { segment(FAR, length) };
	struct ib_recv_wr request = { .wr_id = id, .sg_list = list, .num_sge = segments };

	return it.srq ? ib_post_srq_recv(it.srq, &request, NULL) : ib_post_recv(it.far, &request, NULL);
}

void post_receives(int count, u32 length)
{
	for (int id = 0; id < count; id++)
		ASSERT(!post_receive_with(id, length, 1));
}

struct ib_wc expect(struct ib_cq *cq, u64 id, enum ib_wc_status status)
{
	struct ib_wc wc;

	memset(&wc, 0xee, sizeof(wc));
	for (int tries = 0; ib_poll_cq(cq, 1, &wc) != 1; msleep(1))
		ASSERT(++tries < 10000);
	KUNIT_EXPECT_EQ(test, wc.wr_id, id);
	KUNIT_EXPECT_EQ(test, wc.status, status);
	return wc;
}

void expect_only(struct ib_cq *cq, int count)
{
	struct ib_wc wc;

	for (int id = 0; id < count; id++)
		expect(cq, id, IB_WC_SUCCESS);
	msleep(20);
	KUNIT_EXPECT_EQ(test, ib_poll_cq(cq, 1, &wc), 0);
}

void open_region(u32 offset, u32 length, u32 page_size)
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

int set_up(struct kunit *current_test)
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

void tear_down(struct kunit *test)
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

void expect_failure(enum ib_wc_status status)
{
	post();
	EXPECT(!expect(it.sends, 0, status).vendor_err);
	expect(it.sends, 1, IB_WC_WR_FLUSH_ERR);
	expect(it.sends, 2, IB_WC_WR_FLUSH_ERR);
	expect_only(it.sends, 0);
	start(IB_QPT_RC);
}

static int add_device(struct ib_device *added)
{
	if (!strcmp(dev_name(&added->dev), "rroce0"))
		device = added;
	return 0;
}

static struct ib_client client = { .name = "verbs_probe", .add = add_device };

int find_device(struct kunit_suite *suite)
{
	return ib_register_client(&client);
}

void leave_device(struct kunit_suite *suite)
{
	ib_unregister_client(&client);
}

MODULE_DESCRIPTION("Checks a verbs device as a kernel client");
MODULE_LICENSE("GPL");
