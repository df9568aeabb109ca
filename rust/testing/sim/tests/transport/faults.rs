// SPDX-License-Identifier: GPL-2.0

//! Fault points, shortages of memory, and frames that make no sense.

use crate::chaos::is_harmless;
use crate::cluster::{address, Cluster, A, B};
use crate::ledger::Plan;
use rgni_sim::host::{self, Trigger};
use rgni_sim::{for_seeds, Dice, SMALL};
use rgni_transport::{Cause, Notice, Outcome, PeerAction};
use rgni_util::{Fault, Random, Span};
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::{FrameHeader, FrameRecord, Records};

/// Connects, moves data, resets, quiesces, idles and closes, which passes every fault point.
fn live_a_life(cluster: &mut Cluster) {
    let limit = Span::secs(30);
    cluster.load(A, B);
    cluster.drain(limit);
    cluster.load(A, B);
    cluster.run(Span(150));
    cluster.reset(A);
    cluster.drain(limit);
    let mut slow = Plan::get(9000);
    slow.answer_after = Span::millis(600);
    cluster.send(A, B, slow);
    cluster.quiesce(B, Span::secs(1));
    cluster.drain(limit);
    cluster.run(Span::secs(3));
    cluster
        .call(A, |t, now| t.control(None, PeerAction::Disconnect, now))
        .unwrap();
    cluster.run(Span::secs(5));
}

#[test]
fn traffic_flows_again_after_each_fault_point() {
    for &point in Fault::ALL {
        for (skip, times) in [(0, 1), (0, 3), (1, 1), (3, 2)] {
            println!("{}, {times} times after {skip}", point.name());
            let mut cluster = Cluster::pair();
            let before = host::hits(point);
            host::arm(point, Trigger::Burst { skip, times });
            live_a_life(&mut cluster);
            assert!(skip > 0 || host::hits(point) > before, "it never fired");
            host::calm();
            cluster.ping(A, B);
            cluster.ping(B, A);
            cluster.check_idle();
            match is_harmless(point) {
                true => cluster.finish_clean(),
                false => cluster.finish(),
            }
        }
    }
}

#[test]
fn a_piece_with_a_wrong_checksum_fails_on_both_sides() {
    for plan in [Plan::put(9000), Plan::get(9000)] {
        let mut cluster = Cluster::connected();
        host::arm(Fault::SpoilBulk, Trigger::ONCE);
        assert_eq!(
            cluster.exchange(A, B, plan).0,
            Outcome::Unknown(Cause::Checksum)
        );
        cluster.drain(Span::millis(10));
        assert_eq!([A, B].map(|node| cluster.counters(node).failures), [1, 1]);
        assert_eq!(cluster.exchange(A, B, plan).0, Outcome::Delivered(9000));
        cluster.finish();
    }
}

#[test]
fn thousands_of_failed_mappings_use_up_no_region() {
    let mut cluster = Cluster::connected();
    host::arm(Fault::Map, Trigger::Always);
    cluster.load(A, B);
    cluster.run(Span::secs(6));
    assert!(host::hits(Fault::Map) > 2000 && cluster.network.regions() <= 4);
    host::calm();
    cluster.finish_clean();
}

#[test]
fn any_one_allocation_may_fail() {
    let before = host::memory().allocations;
    live_a_life(&mut Cluster::pair());
    for_seeds(0..host::memory().allocations - before, |skip| {
        let (skip, times) = (skip as u32, 1);
        host::fail_allocations(Trigger::Burst { skip, times });
        let mut cluster = Cluster::pair();
        // A first message to a peer may be rejected, which the test cannot have.
        for node in [A, B] {
            while cluster.control(node, 1 - node, PeerAction::Add).is_err() {}
        }
        live_a_life(&mut cluster);
        cluster.finish_clean();
    });
}

#[test]
fn small_messages_flow_with_no_memory_at_all() {
    let mut cluster = Cluster::connected();
    cluster.ping(B, A);
    host::fail_allocations(Trigger::Always);
    for n in 0..200 {
        cluster.send(n % 2, 1 - n % 2, Plan::put(2000));
    }
    cluster.drain(Span::secs(1));
    host::calm();
    cluster.finish_clean();
}

#[test]
fn a_header_that_cannot_be_true_costs_the_session_or_the_link() {
    type Lie = fn(&mut FrameHeader);
    let lies: [(Lie, Notice); 4] = [
        (
            |header| header.version += 1,
            Notice::Closed(Cause::Protocol),
        ),
        (
            |header| header.ack = u64::MAX,
            Notice::Closed(Cause::Protocol),
        ),
        (
            |header| header.sequence += 1,
            Notice::Closed(Cause::Protocol),
        ),
        (
            |header| header.conn ^= 1,
            Notice::Suspended(Cause::Protocol),
        ),
    ];
    for (lie, notice) in lies {
        let mut cluster = Cluster::connected();
        let mut lie = Some(lie);
        cluster.rewrite_headers(move |_, header| lie.take().map_or((), |lie| lie(header)));
        cluster.exchange(A, B, Plan::ping());
        assert_eq!(cluster.nodes[B].notices[1], (A, notice));
        assert_eq!(cluster.counters(B).protocol_errors, 1);
        cluster.ping(A, B);
        cluster.finish();
    }
}

/// Changes bytes of frames, which may make messages wrong, but nothing crash, hang or leak.
fn garble(seed: u64) {
    let mut cluster = Cluster::new(seed, 2, |node, setup| {
        setup.limits = SMALL;
        (setup.settings.reverse_put, setup.settings.reverse_get) = (node == A, node == B);
        setup.settings.quiesce_limit = Span::secs(5);
    });
    cluster.ledger.garbled = true;
    let mut random = Random::new(seed);
    cluster.network.on_send(move |_, message| {
        // A longer time-out is a peer's right, and would only draw the test out.
        let timeout = CreditHeader::SIZE + 28..CreditHeader::SIZE + 30;
        let frame = message.get(CreditHeader::SIZE..).unwrap_or_default();
        let control =
            Records::of_frame(frame).all(|r| !matches!(r, Ok(FrameRecord::Immediate { .. })));
        let at = random.below(message.len().min(150) as u64) as usize;
        if random.chance(if control { 15 } else { 5 }) && !timeout.contains(&at) {
            let near = [message[at].wrapping_add(1), message[at].wrapping_sub(1)];
            message[at] = random.pick(&[0, 1, 2, 3, 4, 5, 0x80, 0xff, near[0], near[1]]);
        }
    });
    for _ in 0..10 {
        cluster.load(A, B);
        cluster.drain(Span::secs(60));
    }
    cluster.network.on_send(|_, _| {});
    for node in [A, B] {
        cluster
            .call(node, |t, now| t.control(None, PeerAction::Delete, now))
            .unwrap();
    }
    cluster.run(Span::secs(5));
    cluster.ping(A, B);
    cluster.check_idle();
    cluster.finish();
}

#[test]
fn garbled_frames_do_no_lasting_harm() {
    for_seeds(0..100, garble);
}

#[test]
#[ignore = "long"]
fn garbled_frames_in_many_more_runs() {
    for_seeds(100..3000, garble);
}

#[test]
fn a_delivery_may_outlive_its_device() {
    let mut cluster = Cluster::connected();
    cluster.nodes[B].hoard = Some(Vec::new());
    cluster.ping(A, B);
    cluster.network.fail_device(address(B));
    cluster.run(Span::secs(1));
    assert!(cluster.transport(B).is_attached());
    cluster.release_hoard(B);
    cluster.load(A, B);
    cluster.check_idle();
    cluster.finish_clean();
}
