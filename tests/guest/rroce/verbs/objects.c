// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: objects GID_INDEX
 * Makes one object of each kind, for when the kernel's allocations fail: it asks until it gets it.
 */

#include "common.h"

#define INSIST(success) do {				\
	for (int tries = 0; !(success); tries++)	\
		CHECK(tries < 100);			\
} while (0)

int main(int argc, char **argv)
{
	static const union ibv_gid group = { .raw = { [10] = 0xff, 0xff, 239, 1, 2, 3 } };
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
	static char memory[1 << 16];
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_srq_init_attr shared = { .attr = { 8, 1 } };
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1 };
	struct ibv_context *context;
	struct ibv_srq *srq;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;

	CHECK(argc == 2 && list && list[0]);
	INSIST(context = ibv_open_device(list[0]));
	INSIST(pd = ibv_alloc_pd(context));
	INSIST(cq = ibv_create_cq(context, 8, NULL, NULL, 0));
	INSIST(!ibv_resize_cq(cq, 4096));
	INSIST(ibv_reg_mr(pd, memory, sizeof(memory), ALL_ACCESS));
	INSIST(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	INSIST(srq = ibv_create_srq(pd, &shared));
	INSIST(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 4096 }, IBV_SRQ_MAX_WR));
	for (int index = 0; index < 3; index++) {
		struct ibv_qp_init_attr wanted = { NULL, cq, cq, index ? NULL : srq, { 8, 8, 1, 1 },
						   types[index] };

		INSIST(qp = ibv_create_qp(pd, &wanted));
	}
	INSIST(!ibv_attach_mcast(qp, &group, 0));
	path.grh.sgid_index = atoi(argv[1]);
	CHECK(!ibv_query_gid(context, 1, path.grh.sgid_index, &path.grh.dgid));
	INSIST(ibv_create_ah(pd, &path));
}
