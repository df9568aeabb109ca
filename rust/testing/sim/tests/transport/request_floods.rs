// SPDX-License-Identifier: GPL-2.0

//! Floods of connection datagrams at node B, which has a session with A. C is a newcomer.

use crate::cluster::{address, Cluster, A, B, C};
use crate::handshake::{datagram, HELLO};
use crate::ledger::Plan;
use rgni_hal::Address;
use rgni_sim::{host, Weather};
use rgni_transport::{Cause, Dialect, Notice, Outcome, PeerAction, BUSY_WAIT, CONNECT_WAIT};
use rgni_util::Span;
use rgni_wire::datagram::{Handshake, HandshakeBody, Hello};

/// These limits are those of the manual.
const HANDSHAKES: u64 = 64;
const LAPSED_UNCONFIRMED: u64 = 1024;
const ANSWERS_A_SECOND: u64 = 128;
const ATTEMPTS_A_SECOND: u64 = 100;
/// The life of an attempt, and the longest pause between two requests.
const RECOVERY: Span = Span::millis(3250 + 1250);

fn cluster(handshakes: u64) -> Cluster {
    let mut cluster = Cluster::new(0, 3, |_, setup| setup.config.handshakes = handshakes as u32);
    cluster.ping(A, B);
    cluster.run(Span::millis(100));
    cluster
}

fn forged(n: u64) -> Address {
    Address((n as u32).wrapping_mul(0x9e37_79b9) >> 1)
}

/// Sends `rate` datagrams a second, while A and B exchange messages. Returns B's most peers
/// and most QPs.
fn flood(
    cluster: &mut Cluster,
    (rate, seconds): (u64, u64),
    sender: impl Fn(u64) -> Address,
    body: HandshakeBody,
) -> (u64, u64) {
    let (mut peers, mut endpoints) = (0, 0);
    for millisecond in 0..seconds * 1000 {
        for _ in 0..rate / 1000 {
            let nonce = cluster.random.nonce();
            let echo = 0;
            let stray = datagram(cluster, sender(nonce), B, Handshake { nonce, echo, body });
            cluster.network.deliver(stray);
        }
        cluster.run(Span::millis(1));
        if millisecond % 100 == 0 {
            assert_eq!(cluster.ledger.waiting, 0, "the session stalls");
            cluster.load(A, B);
            let objects = cluster.transport(B).objects();
            peers = objects.peers.max(peers);
            endpoints = objects.endpoints.max(endpoints);
        }
    }
    (peers, endpoints)
}

/// Checks that C gets in within `patience`, and that nothing of the flood stays for good.
fn recover(mut cluster: Cluster, patience: Span) {
    assert!(cluster.ping(C, B) <= patience);
    cluster.run(RECOVERY);
    assert_eq!(cluster.network.qps(), 4);
    cluster.run(Span::secs(600));
    assert_eq!(cluster.transport(B).objects().peers, 2);
    cluster.check_idle();
    cluster.finish_clean();
}

#[test]
fn requests_from_many_addresses_hold_few_queue_pairs() {
    let mut cluster = cluster(HANDSHAKES);
    let (_, endpoints) = flood(
        &mut cluster,
        (10_000, 4),
        forged,
        HandshakeBody::Request(HELLO),
    );
    assert_eq!(endpoints, 1 + HANDSHAKES);
    assert!(cluster.counters(B).handshakes_deferred > 0);

    // With every place taken, a session still gets a new link.
    cluster.reset(A);
    assert!(cluster.ping(A, B) < Span::millis(20));
    recover(cluster, RECOVERY);
}

/// C has called B for twice as long as a silent peer gets, while an unconfirmed peer held B's only
/// place.
fn crowded_out(features: u32) -> (Cluster, usize) {
    let mut cluster = Cluster::new(0, 3, |node, setup| {
        (setup.config.handshakes, setup.settings.timeout) = (1, Span::secs(60));
        if node == C {
            setup.config.dialect.features = features;
        }
    });
    let mut message = None;
    for _ in 0..2 * CONNECT_WAIT.0 / Span::millis(100).0 {
        // Each new nonce renews the unconfirmed peer's attempt.
        let (nonce, echo, body) = (cluster.random.nonce(), 0, HandshakeBody::Request(HELLO));
        let request = datagram(&cluster, forged(1), B, Handshake { nonce, echo, body });
        cluster.network.deliver(request);
        cluster.run(Span::millis(100));
        message.get_or_insert_with(|| cluster.send(C, B, Plan::ping()));
    }
    (cluster, message.unwrap())
}

#[test]
fn a_caller_waits_for_a_node_that_says_it_is_busy() {
    let (mut cluster, _) = crowded_out(Dialect::BUSY);
    assert_eq!(cluster.counters(C).sessions_started, 0);
    cluster.run(RECOVERY);
    cluster.finish_clean();
}

#[test]
fn a_busy_node_that_dies_does_not_cost_the_whole_time_out() {
    let (mut cluster, message) = crowded_out(Dialect::BUSY);
    cluster.crash(B);
    cluster.run(BUSY_WAIT.plus(Span::millis(300)));
    assert_eq!(cluster.counters(C).failures, 1);
    let no_answer = Outcome::NotSent(Cause::Unreachable);
    assert_eq!(cluster.outcome(message).0, no_answer);
    cluster.finish();
}

#[test]
fn a_caller_without_the_feature_gets_no_busy_answer() {
    let (mut cluster, _) = crowded_out(0);
    assert_eq!(cluster.counters(C).failures, 1);
    cluster.finish();
}

#[test]
fn requests_from_many_addresses_do_not_fill_the_table_of_peers() {
    const MANY: u64 = 1024;
    let mut cluster = cluster(MANY);
    let listed = Some(Address(1));
    cluster.call(B, |b, now| b.control(listed, PeerAction::Add, now).unwrap());
    let mut memory = Vec::new();
    for _ in 0..2 {
        let (peers, _) = flood(
            &mut cluster,
            (2000, 7),
            forged,
            HandshakeBody::Request(HELLO),
        );
        assert_eq!(peers, 2 + MANY + LAPSED_UNCONFIRMED);
        cluster.run(RECOVERY);
        memory.push(host::memory().bytes);
    }
    assert!(
        memory[1] <= memory[0] + memory[0] / 100,
        "memory grows: {memory:?}"
    );
    let deleted = cluster.call(B, |b, now| b.control(listed, PeerAction::Delete, now));
    assert_eq!(deleted, Ok(()), "the flood pushed a real peer out");
    recover(cluster, Span::millis(10));
}

#[test]
fn ever_new_nonces_make_queue_pairs_slowly_and_break_no_link() {
    for sender in [forged(1), address(A)] {
        let mut cluster = cluster(HANDSHAKES);
        cluster.send(C, B, Plan::ping());
        cluster.drain(Span::millis(10));
        let before = cluster.counters(B).handshakes;
        let (_, endpoints) = flood(
            &mut cluster,
            (10_000, 1),
            |_| sender,
            HandshakeBody::Request(HELLO),
        );
        assert!(endpoints <= 3);
        let counters = cluster.counters(B);
        assert!((1..=ATTEMPTS_A_SECOND + 1).contains(&(counters.handshakes - before)));
        assert_eq!(counters.links_lost, 0);
        recover(cluster, Span::millis(10));
    }
}

#[test]
fn what_is_turned_away_takes_no_room_and_gets_few_answers() {
    let cookie = HELLO.cookie + 1;
    let wrong_cookie = HandshakeBody::Request(Hello { cookie, ..HELLO });
    for body in [
        wrong_cookie,
        HandshakeBody::Reply(HELLO),
        HandshakeBody::Confirm,
    ] {
        let mut cluster = cluster(HANDSHAKES);
        let before = cluster.network.stats().datagrams;
        assert_eq!(flood(&mut cluster, (10_000, 2), forged, body), (1, 1));
        let answers = cluster.network.stats().datagrams - before;
        assert_eq!(answers, 2 * ANSWERS_A_SECOND);
        let notices = cluster.saw(B, |notice| matches!(notice, Notice::Refused(_)));
        assert!(notices as u64 <= answers);
        recover(cluster, Span::millis(10));
    }
}

#[test]
fn a_caller_that_alone_saw_the_handshake_succeed_loses_nothing() {
    let mut cluster = Cluster::pair();
    cluster.send(A, B, Plan::ping());
    cluster.run_until(Span::secs(1), |c| c.network.stats().datagrams == 2);
    cluster.network.set_weather(Weather {
        datagram_loss: 100,
        packet_loss: 100,
        ..Weather::FAIR
    });
    cluster.run(Span::secs(5));
    assert_eq!(cluster.counters(A).sessions_started, 1);
    assert_eq!(cluster.transport(B).objects().endpoints, 0);
    cluster.network.set_weather(Weather::FAIR);
    cluster.finish_clean();
}
