// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: target GID_INDEX PEER PAIRS
 * Offers queue pairs and keys to a scripted peer, in a line of JSON. On SIGTERM it lists the
 * bytes of its memory that have changed.
 */

#include <arpa/inet.h>
#include <signal.h>

#include "common.h"

#define START 4096
#define LENGTH 4096
#define PEER_PAIR 100

static uint32_t offer(struct device *device, struct ibv_pd *pd, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, device->memory + START, LENGTH, access);

	CHECK(mr);
	return mr->rkey;
}

int main(int argc, char **argv)
{
	struct device device;
	struct ibv_qp *qp;
	union ibv_gid peer;
	sigset_t signals;

	CHECK(argc == 4 && inet_pton(AF_INET6, argv[2], &peer));
	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	device = open_device(atoi(argv[1]));

	qp = create_pair(&device, IBV_QPT_UD, NULL);
	connect_pair(&device, qp, peer, 0);
	post_receive(&device, qp, 0, 0, START);
	printf("{\"address\": %lu, \"length\": %d, \"key\": %u, \"read_only\": %u, \"foreign\": %u, ",
	       (uintptr_t)device.memory + START, LENGTH, offer(&device, device.pd, ALL_ACCESS),
	       offer(&device, device.pd, IBV_ACCESS_REMOTE_READ),
	       offer(&device, ibv_alloc_pd(device.context), ALL_ACCESS));
	printf("\"datagram\": %u, \"pairs\": [", qp->qp_num);
	for (int index = 0; index < atoi(argv[3]); index++) {
		qp = create_pair(&device, IBV_QPT_RC, NULL);
		connect_pair(&device, qp, peer, PEER_PAIR + index);
		printf("%s%u", index ? ", " : "", qp->qp_num);
	}
	puts("]}");
	fflush(stdout);

	sigwaitinfo(&signals, NULL);
	for (int index = 0; index < MEMORY; index++)
		if (device.memory[index])
			printf("%d\n", index - START);
}
