// SPDX-License-Identifier: GPL-2.0
/* How chains of WRs are checked, queued and forgotten. */

#include "fixture.h"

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

static struct kunit_case cases[] = {
	KUNIT_CASE(a_chain_runs_in_order),
	KUNIT_CASE(a_chain_runs_up_to_its_malformed_request),
	KUNIT_CASE(a_full_queue_refuses_the_rest_of_a_chain),
	KUNIT_CASE(segment_counts_have_limits),
	KUNIT_CASE(an_opcode_must_suit_the_service_and_the_state),
	KUNIT_CASE(other_kinds_of_pair_are_refused),
	KUNIT_CASE(a_queue_key_with_its_top_bit_is_the_pairs_own),
	KUNIT_CASE(an_address_is_copied_when_it_is_posted),
	KUNIT_CASE(a_length_is_summed_without_wrapping),
	KUNIT_CASE(a_shared_queue_keeps_its_receives_through_a_resize_and_a_reset),
	KUNIT_CASE(a_reset_forgets_every_request),
	KUNIT_CASE(a_datagram_pair_joins_a_group),
	KUNIT_CASE(a_fence_waits_for_a_read),
	KUNIT_CASE(inline_data_is_copied_when_it_is_posted),
	{}
};

VERBS_SUITE("verbs_posting", cases);
