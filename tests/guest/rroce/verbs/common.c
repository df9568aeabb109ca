// SPDX-License-Identifier: GPL-2.0

#include "common.h"

struct device open_device(int gid_index)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct device device = { .gid_index = gid_index };

	CHECK(list && list[0]);
	CHECK(device.context = ibv_open_device(list[0]));
	CHECK(device.pd = ibv_alloc_pd(device.context));
	CHECK(device.cq = ibv_create_cq(device.context, 4 * DEPTH, NULL, NULL, 0));
	CHECK(device.memory = aligned_alloc(getpagesize(), MEMORY));
	memset(device.memory, 0, MEMORY);
	CHECK(device.mr = ibv_reg_mr(device.pd, device.memory, MEMORY, ALL_ACCESS));
	CHECK(!ibv_query_gid(device.context, 1, gid_index, &device.gid));
	ibv_free_device_list(list);
	return device;
}

int run_case(int argc, char **argv, struct device *device, const struct test_case *cases)
{
	CHECK(argc == 3);
	*device = open_device(atoi(argv[1]));
	for (; cases->name; cases++)
		if (!strcmp(cases->name, argv[2]))
			return cases->run(), 0;
	return 2;
}

struct ibv_qp *create_pair(struct device *device, enum ibv_qp_type type, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex wanted = {
		.qp_type = type,
		.send_cq = device->cq,
		.recv_cq = device->cq,
		.srq = srq,
		.cap = { DEPTH, DEPTH, 2, 2, 64 },
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = device->pd,
	};
	struct ibv_qp *qp;

	if (type == IBV_QPT_RC) {
		wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		wanted.send_ops_flags = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE;
	}
	CHECK(qp = ibv_create_qp_ex(device->context, &wanted));
	return qp;
}

static struct ibv_ah_attr route(struct device *device, union ibv_gid peer)
{
	return (struct ibv_ah_attr){
		.is_global = 1,
		.port_num = 1,
		.grh = { .dgid = peer, .sgid_index = device->gid_index, .hop_limit = 64 },
	};
}

struct ibv_ah *create_handle(struct device *device, union ibv_gid peer)
{
	struct ibv_ah_attr path = route(device, peer);
	struct ibv_ah *handle = ibv_create_ah(device->pd, &path);

	CHECK(handle);
	return handle;
}

void connect_pair(struct device *device, struct ibv_qp *qp, union ibv_gid peer, uint32_t number)
{
	int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT, receive = 0, send = IBV_QP_SQ_PSN;
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = QUEUE_KEY,
		.qp_access_flags = REMOTE_ACCESS,
		.ah_attr = route(device, peer),
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = number,
		.rq_psn = FIRST_PSN,
		.sq_psn = FIRST_PSN,
		.max_rd_atomic = 4,
		.max_dest_rd_atomic = 4,
		.min_rnr_timer = 12,
		.timeout = 16,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	init |= qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	if (qp->qp_type != IBV_QPT_UD)
		receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (qp->qp_type == IBV_QPT_RC) {
		receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		send |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	attr.qp_state = IBV_QPS_INIT;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | init));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | receive));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | send));
}

void connect_locally(struct device *device, struct ibv_qp *a, struct ibv_qp *b)
{
	connect_pair(device, a, device->gid, b->qp_num);
	connect_pair(device, b, device->gid, a->qp_num);
}

struct ibv_sge segment(struct device *device, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)device->memory + offset, length, device->mr->lkey };
}

void post_receive(struct device *device, struct ibv_qp *qp, uint64_t id, size_t offset, size_t length)
{
	struct ibv_sge sge = segment(device, offset, length);
	struct ibv_recv_wr *bad, request = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };

	CHECK(!(qp->srq ? ibv_post_srq_recv(qp->srq, &request, &bad) :
			  ibv_post_recv(qp, &request, &bad)));
}

void post(struct device *device, struct ibv_qp *qp, struct ibv_send_wr request, size_t offset,
	  size_t length)
{
	struct ibv_sge sge = segment(device, offset, length);
	struct ibv_send_wr *bad;

	request.sg_list = &sge;
	request.num_sge = length != 0;
	request.send_flags |= IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(qp, &request, &bad));
}

bool poll_within(struct ibv_cq *cq, struct ibv_wc *wc, int milliseconds)
{
	while (ibv_poll_cq(cq, 1, wc) != 1) {
		if (!milliseconds--)
			return false;
		usleep(1000);
	}
	return true;
}

struct ibv_wc expect(struct ibv_cq *cq, enum ibv_wc_status status)
{
	struct ibv_wc wc;

	CHECK(poll_within(cq, &wc, 30000));
	if (wc.status != status)
		fprintf(stderr, "request %lu: %s\n", wc.wr_id, ibv_wc_status_str(wc.status));
	CHECK(wc.status == status);
	return wc;
}

static unsigned char pattern(size_t index, unsigned int seed)
{
	return index % 251 + seed * 7 + 1;
}

void fill(unsigned char *bytes, size_t length, unsigned int seed)
{
	for (size_t index = 0; index < length; index++)
		bytes[index] = pattern(index, seed);
}

bool is_filled(const unsigned char *bytes, size_t length, unsigned int seed)
{
	for (size_t index = 0; index < length; index++)
		if (bytes[index] != pattern(index, seed))
			return false;
	return true;
}
