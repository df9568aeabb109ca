// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: emit GID_INDEX DESTINATION [GID_INDEX DESTINATION]...
 * Sends a datagram to each destination, and a write of eight packets unless it is a group.
 * Nobody is expected to answer.
 */

#include <arpa/inet.h>

#include "common.h"

#define ABSENT_PAIR 2

int main(int argc, char **argv)
{
	struct device device;

	CHECK(argc > 2 && argc % 2);
	device = open_device(0);
	for (char **path = argv + 1; *path; path += 2) {
		struct ibv_send_wr request = { .opcode = IBV_WR_SEND };
		struct ibv_qp *qp = create_pair(&device, IBV_QPT_UD, NULL);
		union ibv_gid peer;
		bool is_group;

		device.gid_index = atoi(path[0]);
		CHECK(inet_pton(AF_INET6, path[1], &peer));
		is_group = peer.raw[0] == 0xff || (peer.raw[0] == 0 && peer.raw[12] >= 224);
		connect_pair(&device, qp, peer, 0);
		request.wr.ud = (typeof(request.wr.ud)){ create_handle(&device, peer),
							 is_group ? 0xffffff : ABSENT_PAIR, QUEUE_KEY };
		post(&device, qp, request, 0, 8);
		if (is_group)
			continue;
		qp = create_pair(&device, IBV_QPT_RC, NULL);
		connect_pair(&device, qp, peer, ABSENT_PAIR);
		post(&device, qp, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE }, 0, 8192);
	}
	/* rxe sends from a thread. */
	usleep(200000);
}
