// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: scribble GID_INDEX LIVES
 * Children spoil their own rings until they are killed. The parent's traffic must not notice.
 */

#include <rdma/ib_user_verbs.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common.h"

#define MOST_RINGS 16
/* The header, and the first slots. */
#define SPOILED 2048
#define LENGTH 20000

static volatile unsigned int *rounds;

/* The library trusts the ring, and would crash before the kernel saw it. */
static void ring_doorbell(struct ibv_qp *qp)
{
	struct ib_uverbs_post_send_resp response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_post_send body;
	} command = {
		{ IB_USER_VERBS_CMD_POST_SEND, sizeof(command) / 4, sizeof(response) / 4 },
		{ .response = (uintptr_t)&response, .qp_handle = qp->handle },
	};

	CHECK(write(qp->context->cmd_fd, &command, sizeof(command)) > 0 || errno == EINVAL);
}

static int find_rings(unsigned char **rings, size_t *sizes)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;

	while (count < MOST_RINGS && fgets(line, sizeof(line), maps)) {
		unsigned char *end;

		if (strstr(line, "uverbs") && sscanf(line, "%p-%p", &rings[count], &end) == 2) {
			sizes[count] = end - rings[count];
			count++;
		}
	}
	fclose(maps);
	return count;
}

static void spoil_pairs(struct device *device)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM,
						      IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	struct ibv_srq_init_attr shared = { .attr = { DEPTH, 2 } };
	struct ibv_srq *srq = ibv_create_srq(device->pd, &shared);
	unsigned char *rings[MOST_RINGS];
	size_t sizes[MOST_RINGS];
	struct ibv_qp *near, *far;
	int count;

	CHECK(srq && (device->cq = ibv_create_cq(device->context, DEPTH, NULL, NULL, 0)));
	near = create_pair(device, IBV_QPT_RC, NULL);
	far = create_pair(device, IBV_QPT_RC, random() % 2 ? srq : NULL);
	connect_locally(device, near, far);
	/* So that a spoiled index finds real requests to spoil and repeat. */
	for (int index = 0; index < 8; index++) {
		struct ibv_send_wr request = { .opcode = opcodes[index % 4] };

		request.wr.rdma = (typeof(request.wr.rdma)){ (uintptr_t)device->memory, device->mr->rkey };
		if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			request.wr.atomic.rkey = device->mr->rkey;
		post_receive(device, far, 0, LENGTH, LENGTH);
		post(device, near, request, 0, index % 4 == 3 ? 8 : 3000);
	}
	CHECK((count = find_rings(rings, sizes)) >= 5);
	for (int step = 0; step < 40; step++) {
		unsigned char *ring = rings[random() % count];

		ring[random() % 3 ? random() % SPOILED : 128 << random() % 2] = random() >> random() % 31;
		ring_doorbell(random() % 4 ? near : far);
	}
	CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far));
	CHECK(!ibv_destroy_srq(srq) && !ibv_destroy_cq(device->cq));
}

static void live_badly(int gid_index)
{
	struct device device = open_device(gid_index);

	for (;; ++*rounds)
		spoil_pairs(&device);
}

static void send_verified(struct device *device, struct ibv_qp *near, struct ibv_qp *far)
{
	static unsigned int seed;

	fill(device->memory, LENGTH, ++seed);
	post_receive(device, far, 0, LENGTH, LENGTH);
	post(device, near, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, 0, LENGTH);
	expect(device->cq, IBV_WC_SUCCESS);
	expect(device->cq, IBV_WC_SUCCESS);
	CHECK(is_filled(device->memory + LENGTH, LENGTH, seed));
}

int main(int argc, char **argv)
{
	unsigned char *rings[MOST_RINGS];
	size_t sizes[MOST_RINGS];
	struct ibv_qp *near, *far;
	struct device device;

	CHECK(argc == 3);
	rounds = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	device = open_device(atoi(argv[1]));
	near = create_pair(&device, IBV_QPT_RC, NULL);
	far = create_pair(&device, IBV_QPT_RC, NULL);
	connect_locally(&device, near, far);
	for (int count = find_rings(rings, sizes); count--;)
		CHECK(!madvise(rings[count], sizes[count], MADV_DONTFORK));
	for (int life = 0; life < atoi(argv[2]); life++) {
		unsigned int enough = *rounds + life % 8;
		pid_t child = fork();
		int status;

		srandom(life);
		if (!child)
			live_badly(device.gid_index);
		do {
			CHECK(waitpid(child, &status, WNOHANG) == 0);
			send_verified(&device, near, far);
		} while (*rounds < enough);
		usleep(random() % 20000);
		CHECK(!kill(child, SIGKILL) && waitpid(child, &status, 0) == child);
		CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
	}
	send_verified(&device, near, far);
}
