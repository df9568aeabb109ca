// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: [LEAVE_OUT=flush,atomic_write,uc_write] exchange GID_INDEX [SERVER]
 * The client does every operation of every service to the server, and both check every byte.
 */

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include "common.h"

#define COUNT 32
#define LOT 16384
#define WORD (COUNT * LOT)

struct end {
	union ibv_gid gid;
	uint64_t address;
	uint32_t key, number;
};

static struct device device;
static struct end peer;
static struct ibv_qp *qp;
static struct ibv_ah *handle;
static bool is_client;
static int channel;

static void open_channel(const char *server)
{
	struct sockaddr_in address = { AF_INET, htons(18515) };
	int on = 1;

	channel = socket(AF_INET, SOCK_STREAM, 0);
	setsockopt(channel, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	setsockopt(channel, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	if (server) {
		CHECK(inet_aton(server, &address.sin_addr));
		CHECK(!connect(channel, (void *)&address, sizeof(address)));
	} else {
		CHECK(!bind(channel, (void *)&address, sizeof(address)) && !listen(channel, 1));
		CHECK((channel = accept(channel, NULL, NULL)) >= 0);
	}
}

/* Also waits for the other side to come as far. */
static void meet(uint32_t key)
{
	struct end ours = { device.gid, (uintptr_t)device.memory, key, qp->qp_num };

	CHECK(write(channel, &ours, sizeof(ours)) == sizeof(ours));
	CHECK(recv(channel, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer));
}

static void start(enum ibv_qp_type type)
{
	if (qp)
		CHECK(!ibv_destroy_qp(qp));
	for (struct ibv_wc wc; ibv_poll_cq(device.cq, 1, &wc);)
		;
	memset(device.memory, 0, MEMORY);
	qp = create_pair(&device, type, NULL);
	meet(device.mr->rkey);
	connect_pair(&device, qp, peer.gid, peer.number);
	handle = handle ?: create_handle(&device, peer.gid);
}

/* Each message has its own, so that a receiver can tell them apart. */
static size_t length_of(unsigned int index)
{
	static const size_t edges[] = { 0, 1, 1023, 1024, 1025, 2048, LOT };

	if (qp->qp_type == IBV_QPT_UD)
		return index * 33;
	return index < 7 ? edges[index] : index * 149;
}

static unsigned int index_of(size_t length)
{
	unsigned int index = 0;

	while (length_of(index) != length)
		CHECK(++index < COUNT);
	return index;
}

static void fill_lots(void)
{
	for (unsigned int index = 0; index < COUNT; index++)
		fill(device.memory + index * LOT, length_of(index), index);
}

static unsigned int filled_lots(void)
{
	unsigned int count = 0;

	for (unsigned int index = 0; index < COUNT; index++)
		count += is_filled(device.memory + index * LOT, length_of(index), index);
	return count;
}

static void post_lots(enum ibv_wr_opcode opcode)
{
	for (unsigned int index = 0; index < COUNT; index++) {
		struct ibv_send_wr request = { .wr_id = index, .opcode = opcode, .imm_data = index };

		if (qp->qp_type == IBV_QPT_UD)
			request.wr.ud = (typeof(request.wr.ud)){ handle, peer.number, QUEUE_KEY };
		else
			request.wr.rdma = (typeof(request.wr.rdma)){ peer.address + index * LOT, peer.key };
		post(&device, qp, request, index * LOT, length_of(index));
	}
	for (unsigned int index = 0; index < COUNT; index++)
		CHECK(expect(device.cq, IBV_WC_SUCCESS).wr_id == index);
}

static unsigned int check_receives(enum ibv_wr_opcode opcode)
{
	size_t prefix = qp->qp_type == IBV_QPT_UD ? PREFIX : 0;
	unsigned int count = 0;
	struct ibv_wc wc;

	for (; poll_within(device.cq, &wc, 200); count++) {
		unsigned int index, lot;

		CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == count);
		index = opcode == IBV_WR_SEND ? index_of(wc.byte_len - prefix) : wc.imm_data;
		lot = opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? index : count;
		CHECK(index < COUNT && (qp->qp_type != IBV_QPT_RC || index == count));
		CHECK(wc.byte_len == prefix + length_of(index));
		CHECK(!(wc.wc_flags & IBV_WC_WITH_IMM) == (opcode == IBV_WR_SEND));
		CHECK(is_filled(device.memory + lot * LOT + prefix, length_of(index), index));
	}
	return count;
}

/* The unreliable services may lose and repeat messages, but what completes must be whole. */
static void push(enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
	unsigned int count;

	start(type);
	if (is_client)
		fill_lots();
	for (unsigned int index = 0; !is_client && index < DEPTH; index++)
		post_receive(&device, qp, index, index * LOT, LOT);
	meet(device.mr->rkey);
	if (is_client)
		post_lots(opcode);
	meet(device.mr->rkey);
	if (is_client)
		return;
	count = check_receives(opcode);
	if (opcode == IBV_WR_RDMA_WRITE) {
		CHECK(count == 0);
		count = filled_lots();
	}
	printf("type %d, opcode %d: %u of %u\n", type, opcode, count, COUNT);
	CHECK(type == IBV_QPT_RC ? count == COUNT : count > 2);
}

static void reads(void)
{
	start(IBV_QPT_RC);
	if (!is_client)
		fill_lots();
	meet(device.mr->rkey);
	if (is_client)
		post_lots(IBV_WR_RDMA_READ);
	meet(device.mr->rkey);
	CHECK(filled_lots() == COUNT);
}

/* Adds and swaps take turns to count up, so each must take effect exactly once. */
static void atomics(void)
{
	uint64_t *words = (uint64_t *)device.memory;

	start(IBV_QPT_RC);
	meet(device.mr->rkey);
	for (unsigned int index = 0; is_client && index < COUNT; index++) {
		struct ibv_send_wr request = {
			.opcode = index % 2 ? IBV_WR_ATOMIC_CMP_AND_SWP : IBV_WR_ATOMIC_FETCH_AND_ADD,
			.wr.atomic = { peer.address + WORD, index % 2 ? index : 1, index + 1, peer.key },
		};

		post(&device, qp, request, index * 8, 8);
	}
	for (unsigned int index = 0; is_client && index < COUNT; index++) {
		expect(device.cq, IBV_WC_SUCCESS);
		CHECK(words[index] == index);
	}
	meet(device.mr->rkey);
	CHECK(is_client || words[WORD / 8] == COUNT);
}

static bool is_left_out(const char *operation)
{
	return strstr(getenv("LEAVE_OUT") ?: "", operation);
}

static void extended(enum ibv_wc_opcode opcode)
{
	uint64_t *words = (uint64_t *)device.memory;

	start(IBV_QPT_RC);
	meet(device.mr->rkey);
	for (uint64_t index = 0; is_client && index < COUNT; index++) {
		struct ibv_qp_ex *pair = ibv_qp_to_qp_ex(qp);
		uint64_t value = ~index;

		ibv_wr_start(pair);
		pair->wr_flags = IBV_SEND_SIGNALED;
		if (opcode == IBV_WC_FLUSH)
			ibv_wr_flush(pair, peer.key, peer.address, 8, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
		else
			ibv_wr_atomic_write(pair, peer.key, peer.address + 8 * index, &value);
		CHECK(!ibv_wr_complete(pair));
		CHECK(expect(device.cq, IBV_WC_SUCCESS).opcode == opcode);
	}
	meet(device.mr->rkey);
	for (uint64_t index = 0; !is_client && index < COUNT; index++)
		CHECK(words[index] == (opcode == IBV_WC_FLUSH ? 0 : ~index));
}

/* The client writes through a window of the server's, and then ends it. */
static void send_with_invalidate(void)
{
	struct ibv_send_wr bind = { .opcode = IBV_WR_BIND_MW };
	struct ibv_mw *window = ibv_alloc_mw(device.pd, IBV_MW_TYPE_2);

	CHECK(window);
	start(IBV_QPT_RC);
	bind.bind_mw.mw = window;
	bind.bind_mw.rkey = ibv_inc_rkey(window->rkey);
	bind.bind_mw.bind_info = (struct ibv_mw_bind_info){ device.mr, (uintptr_t)device.memory,
							    WORD, IBV_ACCESS_REMOTE_WRITE };
	post(&device, qp, bind, 0, 0);
	CHECK(expect(device.cq, IBV_WC_SUCCESS).opcode == IBV_WC_BIND_MW);
	post_receive(&device, qp, 0, WORD, LOT);
	meet(bind.bind_mw.rkey);
	if (is_client) {
		struct ibv_send_wr last = { .opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = peer.key };

		fill_lots();
		post_lots(IBV_WR_RDMA_WRITE);
		post(&device, qp, last, 0, 3000);
	}
	CHECK(expect(device.cq, IBV_WC_SUCCESS).invalidated_rkey == bind.bind_mw.rkey || is_client);
	CHECK(filled_lots() == COUNT);
	meet(0);
	CHECK(!ibv_dealloc_mw(window));
}

int main(int argc, char **argv)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };

	CHECK(argc >= 2);
	device = open_device(atoi(argv[1]));
	is_client = argv[2];
	open_channel(argv[2]);
	for (int index = 0; index < 3; index++) {
		push(types[index], IBV_WR_SEND);
		push(types[index], IBV_WR_SEND_WITH_IMM);
		if (types[index] == IBV_QPT_RC ||
		    (types[index] == IBV_QPT_UC && !is_left_out("uc_write"))) {
			push(types[index], IBV_WR_RDMA_WRITE);
			push(types[index], IBV_WR_RDMA_WRITE_WITH_IMM);
		}
	}
	reads();
	atomics();
	if (!is_left_out("atomic_write"))
		extended(IBV_WC_ATOMIC_WRITE);
	if (!is_left_out("flush"))
		extended(IBV_WC_FLUSH);
	send_with_invalidate();
	puts("exchanged");
}
