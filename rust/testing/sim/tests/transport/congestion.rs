// SPDX-License-Identifier: GPL-2.0

//! Receivers that hold messages, as a router does that has no buffer for them.

use crate::cluster::{address, Cluster, A, B, C, TIMEOUT};
use crate::ledger::Plan;
use rgni_sim::{for_seeds, Weather};
use rgni_transport::{Cause, HoldLimits, Notice, Outcome, PeerAction, PeerStatus};
use rgni_util::{Error, Span};

const LIMIT: u32 = 16;
const LIMITS: HoldLimits = HoldLimits {
    limit: LIMIT,
    spare: 0,
};
const SIZE: u32 = 2048;
/// The messages of that size in a frame.
const IN_FRAME: u32 = 7;
/// The most that the smallest window lets through behind a pause.
const MOST: u32 = LIMIT + 3 * IN_FRAME;

fn holding(mut cluster: Cluster, nodes: &[usize], limits: HoldLimits) -> Cluster {
    cluster.ping(A, B);
    for &node in nodes {
        cluster.nodes[node].hold_limits = Some(limits);
    }
    cluster
}

/// Keeps as many messages unfinished as LNet would, and tells the most that each node held.
fn flood(cluster: &mut Cluster, paths: &[(usize, usize)], count: usize, pace: Span) -> [u32; 2] {
    let (mut most, mut sent) = ([0; 2], 0);
    let end = cluster.now().after(Span(pace.0 * count as u64 * 2));
    while sent < count || cluster.ledger.waiting > 0 {
        assert!(cluster.now() < end, "stuck after {sent}");
        while sent < count && cluster.ledger.waiting < 16 * paths.len() {
            for &(from, to) in paths {
                cluster.send(from, to, Plan::put(SIZE));
            }
            sent += 1;
        }
        cluster.run(pace);
        for &(_, to) in paths {
            most[to] = most[to].max(cluster.nodes[to].held.len() as u32);
            cluster.release(to, 1);
        }
    }
    for &(_, to) in paths {
        cluster.nodes[to].hold_limits = None;
        cluster.release(to, usize::MAX);
    }
    most
}

/// Makes every node take a pause for a quiesce, as those do that do not know the flag.
fn hide_the_flag(cluster: &Cluster) {
    cluster.rewrite_headers(|_, header| header.congested = false);
}

#[test]
fn a_slow_receiver_slows_its_sender_and_loses_nothing() {
    for knows_flag in [true, false] {
        let mut cluster = holding(Cluster::pair(), &[B], LIMITS);
        if !knows_flag {
            hide_the_flag(&cluster);
        }
        let [_, most] = flood(&mut cluster, &[(A, B)], 1000, Span::millis(16));
        assert!((LIMIT..=MOST).contains(&most), "{most}");
        assert!(cluster.counters(B).pauses > 10);
        let quiesces = cluster.saw(A, |notice| matches!(notice, Notice::Quiesced(_)));
        assert_eq!(quiesces == 0, knows_flag);
        assert_eq!(cluster.counters(A).links_lost, 0);
        cluster.check_idle();
        cluster.finish_clean();
    }
}

#[test]
fn a_pause_outlasts_the_time_out_and_stops_only_new_messages() {
    for knows_flag in [true, false] {
        let mut cluster = holding(Cluster::new(0, 3, |_, _| {}), &[B], LIMITS);
        if !knows_flag {
            hide_the_flag(&cluster);
        }
        for _ in 0..100 {
            cluster.send(A, B, Plan::put(SIZE));
        }
        cluster.run(Span(TIMEOUT.0 * 5));
        let (theirs, ours) = (cluster.peer(A, B), cluster.peer(B, A));
        assert!(ours.paused && (LIMIT..=MOST).contains(&ours.held));
        assert_eq!(
            (theirs.congested, theirs.queued),
            (knows_flag, 100 - ours.held)
        );

        // These take the paused side's acknowledgements, offers and reports.
        for plan in [Plan::ping(), Plan::put(50_000), Plan::get(50_000)] {
            let (outcome, took) = cluster.exchange(B, A, plan);
            assert!(outcome == Outcome::Delivered(plan.len) && took < Span::millis(10));
        }
        cluster.ping(C, B);
        cluster.nodes[B].hold_limits = None;
        cluster.release(B, usize::MAX);
        cluster.drain(Span::millis(100));
        cluster.finish_clean();
    }
}

#[test]
fn a_pause_that_passes_for_a_quiesce_outlasts_a_short_quiesce_limit() {
    let cluster = Cluster::new(0, 2, |_, setup| {
        setup.settings.quiesce_limit = Span::secs(1)
    });
    let mut cluster = holding(cluster, &[B], LIMITS);
    hide_the_flag(&cluster);
    for _ in 0..100 {
        cluster.send(A, B, Plan::put(SIZE));
    }
    cluster.run(Span::secs(8));
    assert!(cluster.peer(B, A).held <= MOST);
    cluster.nodes[B].hold_limits = None;
    cluster.release(B, usize::MAX);
    cluster.finish_clean();
}

#[test]
fn two_slow_receivers_of_each_other_go_on() {
    for_seeds(0..4, |seed| {
        let mut cluster = holding(Cluster::new(seed, 2, |_, _| {}), &[A, B], LIMITS);
        if seed % 2 == 1 {
            cluster.network.set_weather(Weather::FOUL);
        }
        let most = flood(&mut cluster, &[(A, B), (B, A)], 300, Span::millis(100));
        assert!(most.iter().all(|&most| most <= MOST), "{most:?}");
        cluster.finish_clean();
    });
}

/// Each can release nothing before its own messages have left, as when they fill its buffers.
#[test]
fn a_stalemate_is_broken_within_the_spare_room() {
    for (spare, broken) in [(1000, true), (0, false)] {
        let limits = HoldLimits { spare, ..LIMITS };
        let mut cluster = holding(Cluster::pair(), &[A, B], limits);
        for _ in 0..200 {
            cluster.send(A, B, Plan::put(SIZE));
            cluster.send(B, A, Plan::put(SIZE));
        }
        let one_is_rid = |it: &mut Cluster| it.peer(A, B).queued.min(it.peer(B, A).queued) == 0;
        assert_eq!(cluster.run_until(Span::secs(30), one_is_rid), broken);
        for node in [A, B] {
            cluster.nodes[node].hold_limits = None;
            cluster.release(node, usize::MAX);
        }
        cluster.finish_clean();
    }
}

#[test]
fn a_sender_that_ignores_the_pause_is_stopped_all_the_same() {
    let mut cluster = holding(Cluster::pair(), &[B], LIMITS);
    cluster.rewrite_headers(|_, header| (header.congested, header.pause) = (false, 0));
    for _ in 0..2000 {
        cluster.send(A, B, Plan::put(SIZE));
    }
    cluster.run(Span::secs(2));
    let held = cluster.peer(B, A).held;
    assert!((MOST..=LIMIT + 100 * IN_FRAME).contains(&held), "{held}");
    assert!(cluster.counters(B).protocol_errors > 0);
    cluster.nodes[B].hold_limits = None;
    cluster.release(B, usize::MAX);
    cluster.finish_clean();
}

#[test]
fn a_pause_outlives_links_and_sessions() {
    let mut cluster = holding(Cluster::pair(), &[B], LIMITS);
    for _ in 0..200 {
        cluster.send(A, B, Plan::put(SIZE));
    }
    cluster.run(Span::secs(1));
    let held = cluster.peer(B, A).held;
    for node in [A, B, A] {
        cluster.reset(node);
        cluster.run(Span::secs(1));
    }
    assert_eq!(cluster.peer(B, A).held, held);

    cluster.control(B, A, PeerAction::Delete).unwrap();
    cluster.run(Span::secs(2));
    let peer = cluster.peer(B, A);
    assert!(peer.paused && peer.held <= held + 3 * IN_FRAME);
    cluster.nodes[B].hold_limits = None;
    cluster.release(B, usize::MAX);
    let surplus = cluster.call(B, |transport, now| transport.release(address(A), now));
    assert_eq!(surplus, Err(Error::NoMatch));
    cluster.finish();
}

#[test]
fn a_receiver_that_dies_in_a_pause_times_out_as_usual() {
    let mut cluster = holding(Cluster::pair(), &[B], LIMITS);
    let last = (0..100).map(|_| cluster.send(A, B, Plan::put(SIZE))).max();
    cluster.run(Span::millis(100));
    assert_eq!(cluster.peer(A, B).state, PeerStatus::Connected);
    cluster.crash(B);
    let (outcome, took) = cluster.outcome(last.unwrap());
    assert_eq!(outcome, Outcome::NotSent(Cause::TimedOut));
    assert!(took < TIMEOUT.plus(Span::secs(1)));
    cluster.finish();
}
