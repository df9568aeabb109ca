// SPDX-License-Identifier: GPL-2.0

//! Quiesce, commands and shutdown.

use crate::cluster::{address, Cluster, A, B, C, TIMEOUT};
use crate::ledger::{Answer, Plan};
use rgni_sim::for_seeds;
use rgni_transport::{Cause, Notice, Outcome, PeerAction, PeerStatus, Transport};
use rgni_util::{Error, Span};

fn drain_takes(cluster: &mut Cluster, node: usize) -> Span {
    let start = cluster.now();
    assert!(cluster.run_until(Span::secs(6), |c| c.transport(node).is_drained()));
    cluster.now().since(start)
}

#[test]
fn a_quiesce_longer_than_the_time_out_drops_nothing() {
    for reset_meanwhile in [false, true] {
        let mut cluster = Cluster::connected();
        cluster.load(A, B);
        cluster.run(Span(120));
        cluster.quiesce(A, Span::secs(120));
        assert!(drain_takes(&mut cluster, A) < Span::millis(100));
        cluster.run(Span::millis(100));
        assert_eq!(cluster.peer(B, A).state, PeerStatus::Quiesced);
        assert_eq!(cluster.network.mappings(), 0);

        let arrivals = |c: &Cluster| c.ledger.entries.iter().filter(|e| e.arrived).count();
        let before = arrivals(&cluster);
        cluster.load(A, B);
        if reset_meanwhile {
            cluster.detach(A, Span::secs(20));
        }
        cluster.run(Span::secs(25));
        assert_eq!(arrivals(&cluster), before);
        cluster.call(A, Transport::resume);
        cluster.drain(Span::millis(100));
        assert_eq!(cluster.counters(B).links_lost, u64::from(reset_meanwhile));
        assert_eq!(cluster.saw(B, |n| matches!(n, Notice::Quiesced(_))), 1);
        assert_eq!(cluster.saw(B, |n| n == Notice::Unquiesced), 1);
        cluster.finish_clean();
    }
}

#[test]
fn a_quiesce_at_any_moment_loses_nothing() {
    for_seeds(0..60, |seed| {
        let mut cluster = Cluster::connected();
        cluster.load(A, B);
        cluster.run(Span(seed * 7));
        cluster.quiesce(A, Span::secs(25));
        if seed % 2 == 1 {
            cluster.quiesce(B, Span::secs(15));
        }
        assert!(drain_takes(&mut cluster, A) < Span::millis(100));
        cluster.run(Span::secs(1));
        assert_eq!(cluster.network.mappings(), 0);
        cluster.finish_clean();
    });
}

#[test]
fn a_forgotten_quiesce_ends_by_itself_and_strangers_wait_for_it() {
    let mut cluster = Cluster::pair();
    cluster.quiesce(A, Span::secs(30));
    cluster.send(A, B, Plan::ping());
    assert_eq!(cluster.ping(B, A).as_secs(), 30);
    assert!(!cluster.transport(A).is_quiesced());
    cluster.finish_clean();
}

#[test]
fn the_wait_for_a_node_that_died_in_a_quiesce_ends() {
    for (limit, pause) in [(120, 30), (20, 1000)] {
        let mut cluster = Cluster::connected();
        cluster.configure(B, |settings| settings.quiesce_limit = Span::secs(limit));
        cluster.quiesce(A, Span::secs(pause));
        drain_takes(&mut cluster, A);
        cluster.crash(A);
        let (outcome, took) = cluster.exchange(B, A, Plan::ping());
        assert_eq!(outcome, Outcome::NotSent(Cause::TimedOut));
        assert_eq!(took.as_secs(), limit.min(pause) + TIMEOUT.as_secs());
        cluster.finish();
    }
}

#[test]
fn a_stalled_peer_holds_up_neither_a_drain_nor_a_shutdown() {
    let mut cluster = Cluster::connected();
    cluster.send(A, B, Plan::get(9000).answered(Answer::Ignore));
    cluster.quiesce(A, Span::secs(120));
    assert_eq!(drain_takes(&mut cluster, A), Span::secs(5));
    cluster.network.partition(address(A), address(B));
    cluster.load(A, B);
    cluster.call(A, Transport::shutdown);
    assert!(cluster.run_until(Span::secs(1), |c| c.transport(A).is_finished()));
    assert_eq!(
        cluster.try_send(A, B, Plan::ping()),
        Err(Error::InvalidState)
    );
    cluster.finish();
}

#[test]
fn a_shutdown_does_not_wait_for_an_absent_node() {
    let mut cluster = Cluster::pair();
    cluster.crash(B);
    let id = cluster.send(A, B, Plan::ping());
    cluster.run(Span::secs(1));
    cluster.call(A, Transport::shutdown);
    assert_eq!(
        cluster.outcome(id),
        (Outcome::NotSent(Cause::Shutdown), Span::secs(1))
    );
    assert!(cluster.run_until(Span::millis(1), |c| c.transport(A).is_finished()));
    cluster.finish();
}

#[test]
fn an_orderly_close_finishes_its_transfers_and_tells_the_peer() {
    let mut cluster = Cluster::connected();
    cluster.send(A, B, Plan::put(300_000));
    cluster.send(B, A, Plan::get(300_000));
    cluster.run(Span(100));
    cluster.control(A, B, PeerAction::Disconnect).unwrap();
    assert_eq!(cluster.peer(A, B).state, PeerStatus::Closing);
    assert!(cluster.run_until(Span::millis(10), |c| !c.transport(A).is_closing()));
    cluster.run(Span::millis(1));
    assert_eq!(
        cluster.saw(A, |n| n == Notice::Closed(Cause::Disconnected)),
        1
    );
    assert_eq!(
        cluster.saw(B, |n| n == Notice::Closed(Cause::PeerClosed)),
        1
    );
    assert_eq!(cluster.network.qps(), 0);
    assert_eq!(cluster.peer(B, A).last_error, None);
    assert!(cluster.ping(B, A) < Span::millis(10));
    cluster.finish_clean();
}

#[test]
fn disconnects_under_load_leave_nothing_behind() {
    let mut cluster = Cluster::pair();
    for round in 0..100 {
        cluster.load(A, B);
        cluster.run(Span(round * 30));
        for node in [&[A][..], &[B], &[A, B]][round as usize % 3] {
            let command = [PeerAction::Disconnect, PeerAction::Delete][round as usize % 2];
            cluster.control(*node, 1 - node, command).unwrap();
        }
        cluster.load(A, B);
        cluster.drain(Span::secs(2));
    }
    assert!(cluster.ledger.failures().count() > 0);
    cluster.check_idle();
    cluster.finish();
}

#[test]
fn peers_are_added_listed_and_deleted() {
    let mut cluster = Cluster::new(0, 3, |_, _| {});
    let listed = |cluster: &mut Cluster| {
        let (now, mut cursor) = (cluster.now(), 0);
        let peers = std::iter::from_fn(|| cluster.transport(A).next_peer(&mut cursor, now));
        Vec::from_iter(peers.map(|peer| (peer.address, peer.state)))
    };
    assert_eq!(
        cluster.control(A, B, PeerAction::Delete),
        Err(Error::NoMatch)
    );
    cluster.control(A, B, PeerAction::Add).unwrap();
    cluster.ping(A, C);
    cluster.run(Span::secs(1000));
    let expected = [
        (address(B), PeerStatus::Idle),
        (address(C), PeerStatus::Connected),
    ];
    assert_eq!(listed(&mut cluster), expected);

    let delete_all = |t: &mut Transport<_>, now| t.control(None, PeerAction::Delete, now);
    cluster.call(A, delete_all).unwrap();
    cluster.run(Span::millis(10));
    assert_eq!(listed(&mut cluster), []);
    assert_eq!(cluster.transport(A).objects(), Default::default());
    cluster.finish_clean();
}

#[test]
fn a_peer_marked_down_fails_sends_until_it_is_marked_up() {
    let mut cluster = Cluster::connected();
    cluster.control(A, B, PeerAction::MarkDown).unwrap();
    let refused = (Outcome::NotSent(Cause::MarkedDown), Span::ZERO);
    assert_eq!(cluster.exchange(A, B, Plan::ping()), refused);
    cluster.run(Span::secs(1000));
    assert_eq!(cluster.peer(A, B).state, PeerStatus::MarkedDown);
    cluster.control(A, B, PeerAction::MarkUp).unwrap();
    cluster.ping(A, B);
    cluster.finish();
}
