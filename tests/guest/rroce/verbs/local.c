// SPDX-License-Identifier: GPL-2.0
/* Usage: local GID_INDEX CASE. What one process can see of its own device. */

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common.h"

static struct device device;
static struct ibv_qp *near, *far;
static const struct ibv_send_wr SEND = { .opcode = IBV_WR_SEND };

static void start(enum ibv_qp_type type, struct ibv_srq *srq)
{
	near = create_pair(&device, type, NULL);
	far = create_pair(&device, type, srq);
	connect_locally(&device, near, far);
}

static bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, milliseconds) == 1;
}

static void expect_event(enum ibv_event_type type)
{
	struct ibv_async_event event;

	CHECK(is_readable(device.context->async_fd, 10000));
	CHECK(!ibv_get_async_event(device.context, &event));
	ibv_ack_async_event(&event);
	CHECK(event.event_type == type);
}

static void write_remotely(uint64_t id)
{
	struct ibv_send_wr request = {
		.wr_id = id,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)device.memory + 8, device.mr->rkey },
	};

	post(&device, near, request, 0, 8);
}

static void resize(void)
{
	start(IBV_QPT_UC, NULL);
	for (uint64_t id = 0; id < 20; id++)
		write_remotely(id);
	CHECK(expect(device.cq, IBV_WC_SUCCESS).wr_id == 0);
	CHECK(ibv_resize_cq(device.cq, 3) == EINVAL);
	CHECK(!ibv_resize_cq(device.cq, 19) && device.cq->cqe >= 19 && device.cq->cqe < DEPTH);
	CHECK(!ibv_resize_cq(device.cq, 1000) && device.cq->cqe >= 1000);
	for (uint64_t id = 20; id < 1000; id++)
		write_remotely(id);
	/* So many move in several steps. */
	CHECK(!ibv_resize_cq(device.cq, 2000) && device.cq->cqe >= 2000);
	for (uint64_t id = 1; id < 1000; id++)
		CHECK(expect(device.cq, IBV_WC_SUCCESS).wr_id == id);
}

static void overrun(void)
{
	CHECK(device.cq = ibv_create_cq(device.context, 1, NULL, NULL, 0));
	start(IBV_QPT_UC, NULL);
	for (int id = 0; id <= device.cq->cqe; id++)
		write_remotely(id);
	expect_event(IBV_EVENT_CQ_ERR);
	expect_event(IBV_EVENT_QP_FATAL);
}

static void shared_queue(void)
{
	struct ibv_srq_init_attr wanted = { .attr = { 3, 1 } };
	struct ibv_srq *srq = ibv_create_srq(device.pd, &wanted);
	struct ibv_srq_attr change = { .max_wr = 20, .srq_limit = 2 };

	CHECK(srq);
	start(IBV_QPT_RC, srq);
	for (uint64_t id = 0; id < 3; id++)
		post_receive(&device, far, id, 0, 8);
	CHECK(!ibv_modify_srq(srq, &change, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
	for (uint64_t id = 0; id < 3; id++) {
		post(&device, near, SEND, 8, 8);
		CHECK(expect(device.cq, IBV_WC_SUCCESS).wr_id == id);
		CHECK(expect(device.cq, IBV_WC_SUCCESS).opcode == IBV_WC_SEND);
		if (id == 1)
			expect_event(IBV_EVENT_SRQ_LIMIT_REACHED);
		CHECK(!is_readable(device.context->async_fd, 50));
	}
	CHECK(!ibv_modify_qp(far, &(struct ibv_qp_attr){ IBV_QPS_ERR }, IBV_QP_STATE));
	expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void multicast(void)
{
	struct ibv_send_wr request = SEND;
	union ibv_gid group;
	struct ibv_wc wc;

	CHECK(inet_pton(AF_INET6, "::ffff:239.1.2.3", &group));
	start(IBV_QPT_UD, NULL);
	request.wr.ud = (typeof(request.wr.ud)){ create_handle(&device, group), 0xffffff, QUEUE_KEY };
	/* The core attaches once for each LID. */
	CHECK(!ibv_attach_mcast(near, &group, 0xc001) && !ibv_attach_mcast(near, &group, 0xc002));
	CHECK(!ibv_attach_mcast(far, &group, 0xc001));
	for (int members = 2; members >= 0; members--) {
		int received = 0;

		post_receive(&device, near, 0, 100, 100);
		post_receive(&device, far, 0, 200, 100);
		post(&device, near, request, 0, 8);
		while (poll_within(device.cq, &wc, 300))
			received += wc.opcode == IBV_WC_RECV && wc.byte_len == PREFIX + 8;
		CHECK(received == members);
		if (members == 2)
			CHECK(!ibv_detach_mcast(far, &group, 0xc001));
		if (members)
			CHECK(!ibv_detach_mcast(near, &group, 0xc000 + members));
	}
}

static void locked_memory(void)
{
	struct rlimit limit = { 2 * MEMORY, 2 * MEMORY };
	struct ibv_mr *second;

	CHECK(!setrlimit(RLIMIT_MEMLOCK, &limit) && !setuid(NOBODY));
	CHECK(second = ibv_reg_mr(device.pd, device.memory, MEMORY, ALL_ACCESS));
	CHECK(!ibv_reg_mr(device.pd, device.memory, 1, ALL_ACCESS) && errno == ENOMEM);
	CHECK(!ibv_dereg_mr(second));
	CHECK(ibv_reg_mr(device.pd, device.memory, MEMORY, ALL_ACCESS));
}

static void sizes(void)
{
	struct ibv_device_attr most;

	CHECK(!ibv_query_device(device.context, &most));
	for (int extra = 0; extra <= 1; extra++) {
		struct ibv_qp_cap caps[] = {
			{ most.max_qp_wr + extra, 1, 1, 1 }, { 1, most.max_qp_wr + extra, 1, 1 },
			{ 1, 1, most.max_sge + extra, 1 },   { 1, 1, 1, most.max_sge + extra },
			{ 1, 1, 1, 1, 512 + extra },
		};
		struct ibv_srq_init_attr shared = { .attr = { most.max_srq_wr + extra, 1 } };

		for (int index = 0; index < 5; index++) {
			struct ibv_qp_init_attr wanted = { NULL, device.cq, device.cq, NULL,
							   caps[index], IBV_QPT_RC };
			struct ibv_qp *qp = ibv_create_qp(device.pd, &wanted);

			CHECK(qp ? !extra && !ibv_destroy_qp(qp) : extra);
			CHECK(extra || wanted.cap.max_send_wr <= (uint32_t)most.max_qp_wr);
		}
		CHECK((ibv_create_srq(device.pd, &shared) == NULL) == extra);
		CHECK((ibv_create_cq(device.context, most.max_cqe + extra, NULL, NULL, 0) == NULL) == extra);
	}
}

static void counts(void)
{
	struct ibv_pd *pd, *last = NULL;
	struct ibv_device_attr most;
	union ibv_gid group;
	int count = 0;

	CHECK(!ibv_query_device(device.context, &most));
	for (; (pd = ibv_alloc_pd(device.context)); last = pd)
		CHECK(++count < most.max_pd);
	CHECK(errno == ENOMEM && count == most.max_pd - 1);
	CHECK(!ibv_dealloc_pd(last) && ibv_alloc_pd(device.context));

	start(IBV_QPT_UD, NULL);
	CHECK(inet_pton(AF_INET6, "::ffff:239.1.0.0", &group));
	for (count = 0; count <= most.max_mcast_grp; count++) {
		group.raw[14] = count >> 8;
		group.raw[15] = count;
		CHECK(ibv_attach_mcast(near, &group, 0xc001) == (count < most.max_mcast_grp ? 0 : ENOMEM));
	}
}

/* A region that ends while a peer writes to it takes nothing more. */
static void deregistration(void)
{
	unsigned char *target = device.memory + MEMORY / 2;
	struct ibv_mr *mr = ibv_reg_mr(device.pd, target, MEMORY / 2, ALL_ACCESS);
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE };
	struct ibv_wc wc;

	CHECK(mr);
	start(IBV_QPT_RC, NULL);
	request.wr.rdma = (typeof(request.wr.rdma)){ (uintptr_t)target, mr->rkey };
	for (int count = 1; count < DEPTH; count++)
		post(&device, near, request, 0, MEMORY / 2);
	CHECK(!ibv_dereg_mr(mr));
	fill(target, MEMORY / 2, 1);
	post(&device, near, request, 0, 8);
	while (poll_within(device.cq, &wc, 30000) && wc.status == IBV_WC_SUCCESS)
		;
	CHECK(wc.status == IBV_WC_REM_ACCESS_ERR && is_filled(target, MEMORY / 2, 1));
	expect_event(IBV_EVENT_QP_ACCESS_ERR);
}

/* Nothing tells the kernel of these. */
static void late_receives(void)
{
	start(IBV_QPT_RC, NULL);
	CHECK(!ibv_modify_qp(far, &(struct ibv_qp_attr){ IBV_QPS_ERR }, IBV_QP_STATE));
	for (uint64_t id = 0; id < 3; id++) {
		struct ibv_wc wc;

		usleep(id * 100000);
		post_receive(&device, far, id, 0, 8);
		CHECK(poll_within(device.cq, &wc, 3000) && wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == id);
	}
}

/* Its receive is still there, and in a shared queue for another pair too. */
static void long_datagram(void)
{
	struct ibv_srq *srq = ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){ .attr = { 3, 1 } });
	struct ibv_send_wr request = SEND;

	CHECK(srq);
	for (int shared = 0; shared <= 1; shared++) {
		struct ibv_qp *next;
		struct ibv_wc wc;
		int received = 0;

		start(IBV_QPT_UD, shared ? srq : NULL);
		next = shared ? create_pair(&device, IBV_QPT_UD, srq) : far;
		if (shared)
			connect_pair(&device, next, device.gid, 0);
		post_receive(&device, far, 7, 0, PREFIX + 8);
		request.wr.ud = (typeof(request.wr.ud)){ create_handle(&device, device.gid), far->qp_num, QUEUE_KEY };
		post(&device, near, request, 100, 9);
		request.wr.ud.remote_qpn = next->qp_num;
		post(&device, near, request, 100, 8);
		for (int count = 0; count < 3; count++) {
			wc = expect(device.cq, IBV_WC_SUCCESS);
			received += wc.wr_id == 7 && wc.byte_len == PREFIX + 8 && wc.qp_num == next->qp_num;
		}
		CHECK(received == 1);
	}
}

static long locked_kib(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];
	long kib = -1;

	while (fgets(line, sizeof(line), status) && sscanf(line, "VmLck: %ld", &kib) != 1)
		;
	fclose(status);
	return kib;
}

/* Maps the process's largest ring a second time. */
static void *keep_ring(size_t size)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned long start, end, offset;
	void *kept = MAP_FAILED;
	char line[512];

	while (kept == MAP_FAILED && fgets(line, sizeof(line), maps))
		if (strstr(line, "uverbs") && sscanf(line, "%lx-%lx %*s %lx", &start, &end, &offset) == 3 &&
		    end - start >= size)
			kept = mmap(NULL, size, PROT_READ, MAP_SHARED, device.context->cmd_fd, offset);
	fclose(maps);
	CHECK(kept != MAP_FAILED);
	return kept;
}

static void ring_memory(void)
{
	struct ibv_qp_init_attr largest = { NULL, device.cq, device.cq, NULL, { 32767, 32767, 32, 32 }, IBV_QPT_RC };
	struct ibv_srq_init_attr shared = { .attr = { 1, 32 } };
	const int entries = 65535, size = 4 << 20;
	struct rlimit limit = { 8 << 20, 8 << 20 };
	struct ibv_srq *srq;
	struct ibv_cq *cq;
	int count = 0;
	void *kept;

	CHECK(!setrlimit(RLIMIT_MEMLOCK, &limit) && !setuid(NOBODY));
	CHECK(!ibv_create_qp(device.pd, &largest) && errno == ENOMEM);
	CHECK(ibv_resize_cq(device.cq, 131071) == ENOMEM);
	CHECK(srq = ibv_create_srq(device.pd, &shared));
	CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 32767 }, IBV_SRQ_MAX_WR) == ENOMEM);

	/* A ring is paid for until its pages are free, which a mapping can put off. */
	CHECK((cq = ibv_create_cq(device.context, entries, NULL, NULL, 0)) && locked_kib() > size >> 10);
	kept = keep_ring(size);
	CHECK(!ibv_destroy_cq(cq) && !ibv_create_cq(device.context, entries, NULL, NULL, 0));
	CHECK(!munmap(kept, size));
	for (int round = 0; round < 3; round++)
		CHECK((cq = ibv_create_cq(device.context, entries, NULL, NULL, 0)) && !ibv_destroy_cq(cq));

	/* Under the smallest limit there is still room for a program, and objects without rings count. */
	limit = (struct rlimit){ 64 << 10, 64 << 10 };
	CHECK(!setrlimit(RLIMIT_MEMLOCK, &limit));
	start(IBV_QPT_RC, NULL);
	while (ibv_alloc_mw(device.pd, IBV_MW_TYPE_1))
		CHECK(++count < 1024);
	CHECK(errno == ENOMEM && count > 0 && locked_kib() == 1024);
}

#define ROUNDS 3000
#define POLLED 1000
static volatile int seen;

static void *poll_last_byte(void *target)
{
	volatile unsigned char *bytes = target;

	for (int round = 1; round <= ROUNDS; seen = round++) {
		while (bytes[POLLED - 1] != (unsigned char)round)
			;
		CHECK(bytes[0] == (unsigned char)round && bytes[POLLED - 2] == (unsigned char)round);
	}
	return NULL;
}

/* It takes two CPUs. The direction of a copy can depend on where its ends lie. */
static void last_byte(void)
{
	unsigned char *target = device.memory + 8192 + 120;
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE,
				       .wr.rdma = { (uintptr_t)target, device.mr->rkey } };
	struct ibv_wc wc;
	pthread_t poller;

	start(IBV_QPT_UC, NULL);
	CHECK(!pthread_create(&poller, NULL, poll_last_byte, target));
	for (int round = 1; round <= ROUNDS; round++) {
		memset(device.memory, round, POLLED);
		post(&device, near, request, 0, POLLED);
		while (seen != round)
			;
		CHECK(poll_within(device.cq, &wc, 30000));
	}
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(resize),	     CASE(overrun),	CASE(shared_queue),   CASE(multicast),
		CASE(sizes),	     CASE(counts),	CASE(deregistration), CASE(locked_memory),
		CASE(late_receives), CASE(ring_memory), CASE(long_datagram),  CASE(last_byte),
		{}
	};

	return run_case(argc, argv, &device, cases);
}
