// SPDX-License-Identifier: GPL-2.0

//! Peers that keep their sessions with node A alive, but finish no bulk transfer. B is honest.

use crate::cluster::{Cluster, A, B, C, TIMEOUT};
use crate::ledger::{Answer, Plan};
use rgni_sim::host;
use rgni_transport::{BulkOp, Cause, Notice};
use rgni_util::Span;
use rgni_wire::datagram::{self, Handshake, HandshakeBody};

/// These limits are those of the manual.
const TRANSFERS: u16 = 16;
const KEYS: u64 = 16_384;
const OPEN_TRANSFERS: u64 = 8 * (TRANSFERS as u64 + 2);

/// A time-out, and the tick that notices it.
const EXPIRY: Span = TIMEOUT.plus(Span::millis(500));

fn cluster(mutes: usize, transfers: u16, reverse: bool) -> Cluster {
    let cluster = Cluster::new(0, C + mutes, |node, setup| {
        setup.config.transfers = transfers;
        (setup.settings.reverse_put, setup.settings.reverse_get) = (reverse, reverse);
        if node >= C {
            setup.config.dialect.features = 0;
        }
    });
    // Offers and reports do not count in a repeated frame.
    cluster.rewrite_headers(|from, header| header.repeated |= from >= C);
    cluster
}

fn bulk(verb: BulkOp) -> Plan {
    let mut plan = Plan::new(verb, 100);
    plan.options.bulk = true;
    plan
}

#[track_caller]
fn check_honest_traffic(cluster: &mut Cluster) {
    let first = cluster.ledger.entries.len();
    cluster.load(A, B);
    cluster.run(Span::millis(20));
    for entry in &cluster.ledger.entries[first..] {
        assert!(entry.went_well(), "{entry:?}");
    }
}

#[track_caller]
fn check_all_is_given_back(cluster: &mut Cluster) {
    cluster.drain(EXPIRY);
    cluster.check_idle();
    let network = &cluster.network;
    assert_eq!((network.mappings(), network.open_keys()), (0, 0));
}

fn stall(verb: BulkOp, reverse: bool, mutes_start: bool) {
    const MUTES: usize = 4;
    let mut cluster = cluster(MUTES, TRANSFERS, reverse);
    // Windows that grow would take buffers too, and no two rounds as many.
    (0..C + MUTES).for_each(|node| cluster.configure(node, |settings| settings.credits = 3));
    let mut memory = Vec::new();
    for _ in 0..3 {
        for mute in (C..C + MUTES).cycle().take(MUTES * 40) {
            match mutes_start {
                true => cluster.send(mute, A, bulk(verb)),
                false => cluster.send(A, mute, bulk(verb)),
            };
        }
        cluster.run(Span::secs(1));
        let held = cluster.network.mappings() as u64;
        let most = u64::from(TRANSFERS) * MUTES as u64;
        assert!(cluster.transport(A).objects().regions <= most && held <= 2 * most);
        for mute in C..C + MUTES {
            assert_eq!(cluster.peer(A, mute).transfers, TRANSFERS.into());
        }
        check_honest_traffic(&mut cluster);
        check_all_is_given_back(&mut cluster);
        memory.push(host::memory().bytes);
    }
    // Spare buffers come and go.
    let slack = memory[1] / 20;
    assert!(memory[2] <= memory[1] + slack, "memory grows: {memory:?}");
    cluster.finish_within(EXPIRY);
}

#[test]
fn stalled_transfers_end_in_every_role_and_flow() {
    for verb in [BulkOp::Put, BulkOp::Get] {
        for (reverse, mutes_start) in [(false, false), (false, true), (true, false), (true, true)] {
            stall(verb, reverse, mutes_start);
        }
    }
}

#[test]
fn peers_that_sit_on_all_the_keys_leave_one_for_each_other_peer() {
    const MUTES: usize = 17;
    const EACH: usize = 1000;
    let mut cluster = cluster(MUTES, EACH as u16, false);
    cluster.ping(A, B);
    for mute in C..C + MUTES {
        cluster.ping(A, mute);
    }
    for mute in (C..C + MUTES).cycle().take(MUTES * EACH) {
        cluster.send(A, mute, bulk(BulkOp::Get).answered(Answer::Ignore));
    }
    cluster.run(Span::millis(300));
    // Nobody answers them, and the cluster would look at each in every step.
    (cluster.nodes.iter_mut()).for_each(|node| node.tickets.clear());
    assert_eq!(cluster.transport(A).objects().regions, KEYS - MUTES as u64);

    let shortages = cluster.counters(A).shortages;
    check_honest_traffic(&mut cluster);
    cluster.run(Span::secs(1));
    assert_eq!(cluster.counters(A).shortages, shortages, "A polls for keys");
    check_all_is_given_back(&mut cluster);
    cluster.finish_within(EXPIRY);
}

#[test]
fn a_peer_that_starts_more_than_was_agreed_loses_its_session() {
    let mut cluster = Cluster::new(0, 3, |node, setup| {
        setup.config.transfers = if node == C { u16::MAX } else { TRANSFERS };
    });
    cluster.network.hold_datagrams(true);
    cluster.send(C, A, Plan::ping());
    while cluster.ledger.waiting > 0 {
        for mut held in cluster.network.take_datagrams() {
            let mut handshake = Handshake::parse(held.payload()).unwrap();
            if let HandshakeBody::Reply(hello) = &mut handshake.body {
                hello.transfers = u16::MAX;
            }
            held.bytes[..datagram::SIZE].copy_from_slice(&handshake.emit());
            cluster.network.deliver(held);
        }
        cluster.run(Span::millis(1));
    }
    cluster.network.hold_datagrams(false);

    let mut most = 0;
    for _ in 0..=OPEN_TRANSFERS {
        cluster.send(C, A, bulk(BulkOp::Put).answered(Answer::Ignore));
        cluster.run(Span::millis(1));
        most = cluster.transport(A).objects().operations.max(most);
    }
    assert_eq!(most, OPEN_TRANSFERS);
    assert_eq!(cluster.saw(A, |n| n == Notice::Closed(Cause::Protocol)), 1);
    assert_eq!(cluster.transport(A).objects().operations, 0);
    check_honest_traffic(&mut cluster);
    check_all_is_given_back(&mut cluster);
    cluster.finish_within(EXPIRY);
}
