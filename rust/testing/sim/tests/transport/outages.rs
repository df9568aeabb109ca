// SPDX-License-Identifier: GPL-2.0

//! Time-outs, keepalives and back-off, and sessions that outlive their links.

use crate::cluster::{address, Cluster, A, B, TIMEOUT};
use crate::ledger::{Answer, Plan};
use rgni_sim::{for_seeds, host, Weather, ROOMY, SMALL};
use rgni_transport::{Cause, Notice, Outcome, PeerAction, PeerStatus, Refusal, SpareRails};
use rgni_util::Span;

fn is_about(span: Span, expected: Span) -> bool {
    (expected..=expected.plus(Span::millis(600))).contains(&span)
}

fn fail_fast() -> Plan {
    let mut plan = Plan::ping();
    plan.options.fail_fast = SpareRails::both(true);
    plan
}

#[test]
fn keepalives_hold_an_idle_session_at_the_longer_time_out() {
    let mut cluster = Cluster::connected();
    cluster.configure(B, |settings| settings.timeout = Span::secs(40));
    cluster.run(Span::secs(400));
    for node in [A, B] {
        assert_eq!(cluster.nodes[node].notices, [(1 - node, Notice::Up)]);
        assert_eq!(cluster.peer(node, 1 - node).timeout, Span::secs(40));
        assert!((38..=41).contains(&cluster.counters(node).keepalives));
    }
    cluster.configure(B, |settings| settings.timeout = Span::secs(5));
    cluster.run(Span::secs(100));
    assert_eq!(cluster.peer(B, A).timeout, TIMEOUT);
    assert_eq!(
        cluster.nodes[A].notices.len() + cluster.nodes[B].notices.len(),
        2
    );
    cluster.finish_clean();
}

#[test]
fn a_dead_peer_fails_each_message_once_and_truly() {
    let mut cluster = Cluster::connected();
    cluster.ping(A, B);
    cluster.crash(B);
    let left = cluster.send(A, B, Plan::put(50_000));
    cluster.run(Span::secs(1));
    assert_eq!(cluster.peer(A, B).state, PeerStatus::Suspended);
    let waiting = cluster.send(A, B, Plan::ping());
    let (outcome, took) = cluster.outcome(left);
    assert!(outcome == Outcome::Unknown(Cause::TimedOut) && is_about(took, TIMEOUT));
    assert_eq!(
        cluster.outcome(waiting).0,
        Outcome::NotSent(Cause::TimedOut)
    );
    assert_eq!(cluster.saw(A, |n| n == Notice::Down(Cause::TimedOut)), 1);
    assert_eq!(
        (cluster.counters(A).failures, cluster.counters(A).timeouts),
        (2, 2)
    );
    cluster.finish();
}

#[test]
fn a_peer_whose_software_hangs_times_out() {
    let mut cluster = Cluster::connected();
    cluster.nodes[B].busy_until = cluster.now().after(Span::secs(15));
    let (outcome, took) = cluster.exchange(A, B, Plan::ping());
    assert!(outcome == Outcome::Unknown(Cause::TimedOut) && took <= TIMEOUT.plus(Span::secs(1)));
    cluster.run(Span::secs(10));
    cluster.ping(A, B);
    cluster.finish();
}

#[test]
fn a_request_that_is_never_answered_times_out_alone() {
    for plan in [Plan::put(9000), Plan::get(9000)] {
        let mut cluster = Cluster::connected();
        let (outcome, took) = cluster.exchange(A, B, plan.answered(Answer::Ignore));
        assert!(matches!(outcome, Outcome::Unknown(_)) && is_about(took, TIMEOUT));
        assert_eq!(cluster.network.open_keys(), 0);
        cluster.ping(A, B);
        assert_eq!(cluster.counters(A).sessions_started, 1);
        cluster.check_idle();
        cluster.finish();
    }
}

#[test]
fn a_late_answer_finds_its_ticket_stale() {
    let mut cluster = Cluster::connected();
    let mut plan = Plan::get(9000);
    plan.answer_after = Span::secs(1);
    let id = cluster.send(A, B, plan);
    cluster.run(Span::millis(1));
    cluster.reboot(A);
    cluster.ping(A, B);
    cluster.run(Span::secs(2));
    assert!(cluster.nodes[B].tickets.is_empty());
    assert_eq!(
        cluster.ledger.entries[id].responder,
        crate::ledger::Part::None
    );
    cluster.finish();
}

#[test]
fn attempts_back_off_up_to_the_limit_until_the_peer_calls() {
    let mut cluster = Cluster::new(0, 2, |node, setup| {
        setup.config.keys.cookie = node as u32;
        setup.settings.max_reconnect = Span::secs(3);
    });
    let back_offs = [(); 6].map(|()| {
        cluster.run(Span::secs(3));
        cluster.exchange(A, B, Plan::ping());
        cluster.peer(A, B).backoff.as_millis()
    });
    assert_eq!(back_offs, [0, 1000, 1500, 2250, 3000, 3000]);
    let refused = Outcome::NotSent(Cause::Refused(Refusal::Cookie));
    assert_eq!(cluster.exchange(A, B, Plan::ping()), (refused, Span::ZERO));
    assert_eq!(cluster.counters(A).handshakes, 6);
    assert_eq!(cluster.peer(A, B).state, PeerStatus::BackingOff);
    cluster.control(A, B, PeerAction::ClearBackoff).unwrap();
    for _ in 0..2 {
        cluster.exchange(A, B, Plan::ping());
    }
    assert_eq!(cluster.counters(A).handshakes, 8);
    assert_eq!(cluster.peer(A, B).state, PeerStatus::BackingOff);

    cluster.nodes[B].setup.config.keys.cookie = 0;
    cluster.reboot(B);
    cluster.ping(B, A);
    assert!(cluster.ping(A, B) < Span::millis(10));
    cluster.finish();
}

#[test]
fn after_a_time_out_a_node_waits_or_calls_as_it_was_told() {
    for (eager, wait, state) in [
        (false, false, PeerStatus::Idle),
        (true, false, PeerStatus::Connected),
        (true, true, PeerStatus::MarkedDown),
    ] {
        let mut cluster = Cluster::connected();
        cluster.configure(A, |s| {
            (s.reconnect_when_idle, s.wait_for_peer) = (eager, wait)
        });
        cluster.crash(B);
        cluster.run(Span::secs(30));
        cluster.boot(B);
        cluster.run(Span::secs(40));
        assert_eq!(cluster.peer(A, B).state, state);
        if wait {
            let refused = (Outcome::NotSent(Cause::MarkedDown), Span::ZERO);
            assert_eq!(cluster.exchange(A, B, Plan::ping()), refused);
            cluster.ping(B, A);
        }
        cluster.ping(A, B);
        cluster.finish();
    }
}

#[test]
fn a_message_with_another_way_does_not_wait_for_this_one() {
    let mut cluster = Cluster::connected();
    cluster.reset(A);
    assert_eq!(
        cluster.exchange(A, B, fail_fast()).0,
        Outcome::Delivered(16)
    );

    cluster.set_link(A, false);
    let at_once = |cause| (Outcome::NotSent(cause), Span::ZERO);
    assert_eq!(
        cluster.exchange(A, B, fail_fast()),
        at_once(Cause::LinkDown)
    );
    cluster.set_link(A, true);
    cluster.ping(A, B);

    cluster.network.partition(address(A), address(B));
    let patient = cluster.send(A, B, Plan::ping());
    cluster.run(Span::secs(1));
    assert_eq!(
        cluster.exchange(A, B, fail_fast()),
        at_once(Cause::Unreachable)
    );
    cluster.network.heal();
    assert_eq!(cluster.outcome(patient).0, Outcome::Delivered(16));
    cluster.finish();
}

#[test]
fn an_outage_of_thirty_seconds_loses_nothing_and_takes_no_more_room() {
    let outages: [fn(&mut Cluster); 5] = [
        |cluster| cluster.network.partition(address(A), address(B)),
        |cluster| cluster.network.cut(address(B), address(A)),
        |cluster| cluster.network.set_link(address(B), false),
        |cluster| cluster.set_link(A, false),
        |cluster| cluster.detach(B, Span::secs(30)),
    ];
    for begin in outages {
        let mut cluster = Cluster::new(0, 2, |_, setup| setup.settings.timeout = Span::secs(60));
        cluster.ping(A, B);
        (0..4).for_each(|_| cluster.load(A, B));
        cluster.run(Span(200));
        begin(&mut cluster);
        cluster.run(Span::secs(5));
        let memory = host::memory().bytes;
        cluster.run(Span::secs(25));
        assert!(cluster.ledger.waiting > 0);
        assert!(host::memory().bytes <= memory + (1 << 20) && cluster.network.qps() <= 3);

        cluster.network.heal();
        [A, B]
            .into_iter()
            .for_each(|node| cluster.set_link(node, true));
        cluster.drain(Span::secs(1));
        assert_eq!(cluster.saw(A, |n| matches!(n, Notice::Suspended(_))), 1);
        assert_eq!(cluster.saw(A, |n| matches!(n, Notice::Resumed(_))), 1);
        cluster.finish_clean();
    }
}

#[test]
fn an_idle_session_outlives_an_outage_of_nearly_the_whole_time_out() {
    // The outage begins at each point between two keepalives.
    for idle in (0..2600).step_by(200).map(Span::millis) {
        let mut cluster = Cluster::connected();
        cluster.run(idle);
        cluster.network.partition(address(A), address(B));
        cluster.load(A, B);
        cluster.run(Span(TIMEOUT.0 - Span::millis(600).0));
        cluster.network.heal();
        cluster.finish_clean();
    }
}

#[test]
fn a_break_at_any_moment_loses_nothing() {
    let breaks: [fn(&mut Cluster); 4] = [
        |cluster| cluster.reset(A),
        |cluster| cluster.network.fail_device(address(A)),
        |cluster| cluster.network.break_qps(address(A)),
        |cluster| cluster.network.cut(address(A), address(B)),
    ];
    for_seeds(0..80, |seed| {
        for cause_break in breaks {
            let mut cluster = Cluster::new(seed, 2, |_, setup| {
                let reverse = seed & 1 == 1;
                (setup.settings.reverse_put, setup.settings.reverse_get) = (reverse, reverse);
                setup.limits = if seed & 2 == 2 { SMALL } else { ROOMY };
            });
            cluster.ping(A, B);
            cluster.load(A, B);
            cluster.run(Span(seed * 8));
            cause_break(&mut cluster);
            cluster.run(Span::secs(1));
            cluster.network.heal();
            cluster.drain(Span::secs(1));
            cluster.finish_clean();
        }
    });
}

#[test]
fn a_hundred_resets_in_a_row_lose_nothing() {
    for victims in [&[A][..], &[A, B]] {
        let mut cluster = Cluster::connected();
        for round in 0..100 {
            cluster.load(A, B);
            cluster.run(Span(round * 7));
            victims.iter().for_each(|node| cluster.reset(*node));
            assert!(cluster.ping(A, B) < Span::millis(200));
            cluster.drain(Span::millis(200));
        }
        let counters = cluster.counters(A);
        assert_eq!(
            (counters.sessions_started, counters.sessions_resumed),
            (1, 100)
        );
        assert!(counters.frames_repeated > 0);
        cluster.check_idle();
        cluster.finish_clean();
    }
}

#[test]
fn a_lossy_network_stalls_nothing_for_long() {
    for_seeds(0..10, |seed| {
        let mut cluster = Cluster::new(seed, 2, |_, _| {});
        cluster.network.set_weather(Weather::FOUL);
        for _ in 0..20 {
            cluster.load(A, B);
            cluster.drain(Span::secs(5));
        }
        cluster.finish_clean();
    });
}
