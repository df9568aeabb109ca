// SPDX-License-Identifier: GPL-2.0

//! Peers that cannot be reached: the wait for a first session, the back-off, and the blame.

use crate::cluster::{address, Cluster, A, B};
use crate::ledger::Plan;
use rgni_sim::host::{self, Trigger};
use rgni_transport::{
    Cause, Lack, Notice, Outcome, PeerAction, PeerStatus, Refusal, SpareRails, CONNECT_WAIT,
};
use rgni_util::{Fault, Instant, Span};

const TIMEOUT: Span = Span::secs(60);
const NO_ANSWER: Outcome = Outcome::NotSent(Cause::Unreachable);

fn pair() -> Cluster {
    Cluster::new(0, 2, |_, setup| setup.settings.timeout = TIMEOUT)
}

#[track_caller]
fn assert_ends(cluster: &mut Cluster, plan: Plan, outcome: Outcome, after: Span) {
    let (ended, took) = cluster.exchange(A, B, plan);
    assert_eq!(ended, outcome);
    assert!(
        (after..=after.plus(Span::millis(300))).contains(&took),
        "{took:?}"
    );
}

#[test]
fn an_absent_node_costs_five_seconds_and_then_nothing_while_the_back_off_lasts() {
    let mut cluster = pair();
    cluster.crash(B);
    for back_off in [1000, 1500, 2250] {
        assert_ends(&mut cluster, Plan::ping(), NO_ANSWER, Span::secs(5));
        let peer = cluster.peer(A, B);
        assert_eq!(peer.state, PeerStatus::BackingOff);
        assert_eq!(peer.backoff, Span::millis(back_off));
        assert_eq!(
            cluster.exchange(A, B, Plan::ping()),
            (NO_ANSWER, Span::ZERO)
        );
        cluster.run(peer.backoff);
    }
    assert_eq!(cluster.counters(A).handshakes, 1);

    cluster.run(Span::secs(700));
    assert!(cluster.network.stats().datagrams < 90);
    assert_eq!(cluster.transport(A).objects(), Default::default());
    assert_eq!(cluster.transport(A).next_deadline(), Instant::NEVER);
    cluster.finish();
}

#[test]
fn a_node_that_comes_back_ends_the_longest_back_off() {
    let mut cluster = pair();
    cluster.crash(B);
    while {
        cluster.exchange(A, B, Plan::ping());
        cluster.peer(A, B).backoff < Span::secs(30)
    } {
        cluster.run(Span::secs(1));
    }
    cluster.boot(B);
    cluster.run(Span::millis(1300));
    assert_eq!(cluster.nodes[A].notices.last(), Some(&(B, Notice::Up)));
    assert!(cluster.ping(A, B) < Span::millis(1));
    cluster.finish();
}

#[test]
fn a_peer_counts_as_down_from_its_loss_until_its_next_session() {
    let mut cluster = pair();
    cluster.ping(A, B);
    cluster.crash(B);
    assert!(cluster.run_until(Span::secs(100), |c| c.peer(A, B).down.is_some()));
    let lost = cluster.now();
    cluster.run(Span::secs(100));
    let down = Some((Span::secs(100), Cause::TimedOut));
    assert_eq!(cluster.peer(A, B).down, down);

    // A new reason does not make it a new loss.
    cluster.exchange(A, B, Plan::ping());
    let down = Some((cluster.now().since(lost), Cause::Unreachable));
    assert_eq!(cluster.peer(A, B).down, down);
    cluster.boot(B);
    cluster.ping(B, A);
    assert_eq!(cluster.peer(A, B).down, None);
    cluster.finish();
}

#[test]
fn a_call_without_a_message_connects_or_learns_why_not() {
    let mut cluster = Cluster::new(0, 2, |node, setup| setup.config.keys.cookie = node as u32);
    let call = |cluster: &mut Cluster| {
        cluster.control(A, B, PeerAction::Connect).unwrap();
        cluster.run(Span::millis(100));
        cluster.peer(A, B)
    };
    for refusals in 1..=3 {
        let cause = call(&mut cluster).down.map(|(_, cause)| cause);
        assert_eq!(cause, Some(Cause::Refused(Refusal::Cookie)));
        assert_eq!(cluster.counters(A).refusals_received, refusals);
    }

    cluster.crash(B);
    call(&mut cluster);
    cluster.run(CONNECT_WAIT);
    assert_eq!(cluster.peer(A, B).state, PeerStatus::Idle);
    assert_eq!(cluster.network.qps(), 0);

    cluster.nodes[B].setup.config.keys.cookie = 0;
    cluster.boot(B);
    cluster.control(A, B, PeerAction::MarkDown).unwrap();
    assert_eq!(call(&mut cluster).state, PeerStatus::MarkedDown);
    cluster.control(A, B, PeerAction::MarkUp).unwrap();
    let peer = call(&mut cluster);
    assert_eq!((peer.state, peer.down), (PeerStatus::Connected, None));
    assert!(peer.mtu >= 256 && peer.mtu == cluster.peer(B, A).mtu);
    cluster.finish();
}

#[test]
fn a_session_has_the_whole_time_out() {
    let mut cluster = pair();
    cluster.ping(A, B);
    cluster.network.partition(address(A), address(B));
    cluster.load(A, B);
    cluster.run(Span::secs(55));
    cluster.network.heal();
    cluster.finish_clean();
}

#[test]
fn a_first_message_sits_out_our_own_outage() {
    let outages: [fn(&mut Cluster); 3] = [
        |cluster| cluster.set_link(A, false),
        |cluster| cluster.detach(A, Span::secs(30)),
        |cluster| cluster.quiesce(A, Span::secs(30)),
    ];
    for begin in outages {
        let mut cluster = pair();
        begin(&mut cluster);
        cluster.send(A, B, Plan::ping());
        cluster.run(Span::secs(30));
        // The peer then has its five seconds.
        cluster.network.partition(address(A), address(B));
        cluster.set_link(A, true);
        cluster.run(Span(CONNECT_WAIT.0 / 2));
        cluster.network.heal();
        cluster.finish_clean();
    }
}

#[test]
fn a_local_lack_is_named_and_counted_as_local() {
    for (point, lack) in [
        (Fault::EndpointCreate, Lack::NewQp),
        (Fault::DatagramPost, Lack::Datagram),
    ] {
        let mut cluster = pair();
        host::arm(point, Trigger::Always);
        let cause = Cause::Lacking(lack);
        assert_ends(&mut cluster, Plan::ping(), Outcome::NotSent(cause), TIMEOUT);
        assert!(cause.is_local() && cluster.counters(A).handshakes_starved > 0);
        assert_eq!(cluster.nodes[A].notices[0], (B, Notice::Lacking(lack)));
        assert!(cluster.nodes[A].notices.len() <= 8);
        let peer = cluster.peer(A, B);
        assert_eq!(peer.last_error, Some(cause));
        assert_eq!((peer.down, peer.lack), (None, Some(lack)));

        // It is no reason to back off.
        host::calm();
        assert!(cluster.ping(A, B) < Span::millis(20));
        assert_eq!(cluster.peer(A, B).lack, None);
        cluster.finish();
    }
}

#[test]
fn a_session_that_expires_behind_our_dead_link_does_not_blame_the_peer() {
    let mut cluster = pair();
    cluster.ping(A, B);
    cluster.set_link(A, false);
    let down = Outcome::NotSent(Cause::LinkDown);
    assert_ends(&mut cluster, Plan::ping(), down, TIMEOUT);
    let last = cluster.nodes[A].notices.last();
    assert_eq!(last, Some(&(B, Notice::Down(Cause::LinkDown))));
    cluster.set_link(A, true);
    cluster.ping(A, B);
    cluster.finish();
}

#[test]
fn a_message_fails_fast_only_around_the_fault_that_it_can_avoid() {
    for (local, remote) in [(true, false), (false, true)] {
        for our_fault in [true, false] {
            let (mut cluster, mut plan) = (pair(), Plan::ping());
            cluster.ping(A, B);
            cluster.set_link(if our_fault { A } else { B }, false);
            cluster.send(A, B, Plan::ping());
            cluster.run(Span::secs(2));
            plan.options.fail_fast = SpareRails { local, remote };
            let id = cluster.send(A, B, plan);
            cluster.run(Span::secs(10));
            [A, B].into_iter().for_each(|it| cluster.set_link(it, true));
            let expected = match (our_fault, local) {
                (true, true) => Outcome::NotSent(Cause::LinkDown),
                (false, false) => NO_ANSWER,
                _ => Outcome::Delivered(16),
            };
            assert_eq!(cluster.outcome(id).0, expected);
            cluster.finish();
        }
    }
}
