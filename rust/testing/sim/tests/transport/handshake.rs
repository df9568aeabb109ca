// SPDX-License-Identifier: GPL-2.0

//! Making links out of datagrams that cannot be trusted to arrive.

use crate::cluster::{address, Cluster, Setup, A, B, KEYS, TIMEOUT};
use crate::ledger::Plan;
use rgni_hal::{Address, Datagram};
use rgni_sim::{for_seeds, Dice, Weather};
use rgni_transport::handshake::{agree, react, Nonces, Reaction, MIN_FRAME};
use rgni_transport::{Cause, Dialect, Notice, Outcome, PeerStatus, Refusal};
use rgni_util::{Random, Span};
use rgni_wire::datagram::{self, AtomicCaps, Handshake, HandshakeBody, Hello};

pub(crate) const HELLO: Hello = Hello {
    oldest: 1,
    newest: 1,
    features: 0,
    cookie: 7,
    incarnation: 1,
    session: 1,
    number: 2,
    psn: 0,
    frame_size: MIN_FRAME,
    pause: 0,
    timeout: 10,
    transfers: 1,
    mtu: 256,
    reads: 1,
    words: AtomicCaps {
        count: 0,
        initiates: false,
        writable: false,
        readable: false,
        counted: false,
        by_device: false,
        by_cpu: false,
        big_endian: false,
    },
    pkey: 0,
};

fn dialect(oldest: u8, newest: u8, features: u32) -> Dialect {
    Dialect {
        oldest,
        newest,
        features,
    }
}

/// A datagram from the service of node `to` on the address `from`.
pub(crate) fn datagram(
    cluster: &Cluster,
    from: Address,
    to: usize,
    handshake: Handshake,
) -> Datagram {
    let to = cluster.nodes[to].setup.config.local;
    let mut datagram = Datagram {
        from: to,
        to,
        len: datagram::SIZE as u8,
        bytes: [0; 128],
    };
    datagram.from.address = from;
    datagram.bytes[..datagram::SIZE].copy_from_slice(&handshake.emit());
    datagram
}

fn request(nonce: u64) -> Handshake {
    let (echo, body) = (0, HandshakeBody::Request(HELLO));
    Handshake { nonce, echo, body }
}

#[test]
fn only_an_echoed_nonce_makes_or_breaks_anything() {
    let (reason, subject) = (Refusal::Cookie, 0);
    let bodies = [
        HandshakeBody::Request(HELLO),
        HandshakeBody::Reply(HELLO),
        HandshakeBody::Confirm,
        HandshakeBody::Disown,
        HandshakeBody::Refuse { reason, subject },
        HandshakeBody::Busy,
    ];
    let nonces = |own, peer| Some(Nonces { own, peer });
    for conn in [None, nonces(1, Some(11))] {
        for attempt in [None, nonces(2, None), nonces(2, Some(12))] {
            for (n, body) in (0..12).flat_map(|n| bodies.map(|body| (n, body))) {
                let (nonce, echo) = (11 + n % 3, n / 3);
                let named = nonces(echo, Some(nonce));
                let sound = match react(conn, attempt, &Handshake { nonce, echo, body }) {
                    Reaction::Accept(_) => attempt == named || attempt == nonces(echo, None),
                    Reaction::Commit | Reaction::DropAttempt => attempt == named,
                    Reaction::Confirm | Reaction::DropConn => conn == named,
                    Reaction::Refused(_) | Reaction::Wait => {
                        attempt.is_some_and(|attempt| attempt.own == echo)
                    }
                    Reaction::Begin(_) | Reaction::Reply(_) => {
                        matches!(body, HandshakeBody::Request(_))
                    }
                    Reaction::Disown => {
                        conn != named && attempt != named && body != HandshakeBody::Disown
                    }
                    Reaction::Ignore => attempt != named,
                };
                assert!(sound, "{conn:?} {attempt:?} {nonce} {echo} {body:?}");
            }
        }
    }
}

#[test]
fn both_sides_agree_on_the_newest_shared_version() {
    let ranges = || (1..=4).flat_map(|oldest| (oldest..=4).map(move |newest| (oldest, newest)));
    for ((low, high), (oldest, newest)) in ranges().flat_map(|a| ranges().map(move |b| (a, b))) {
        let hello = Hello {
            oldest,
            newest,
            features: 0b110,
            ..HELLO
        };
        let shared = (low..=high).rfind(|version| (oldest..=newest).contains(version));
        let expected = shared.map(|v| (v, 0b010)).ok_or(Refusal::Version);
        assert_eq!(agree(dialect(low, high, 0b011), KEYS, &hello), expected);
    }

    let mut cluster = Cluster::new(0, 2, |node, setup| {
        setup.config.dialect = [dialect(1, 3, 0b1101), dialect(2, 9, 0b0110)][node];
        setup.mtu = [4096, 512][node];
    });
    cluster.load(A, B);
    cluster.drain(Span::secs(1));
    for peer in [cluster.peer(A, B), cluster.peer(B, A)] {
        assert_eq!((peer.version, peer.features), (3, 0b0100));
    }
    cluster.finish_clean();
}

#[test]
fn membership_and_an_unstated_partition_make_no_difference() {
    for pkey in [0, KEYS.pkey & 0x7fff] {
        assert!(agree(Dialect::CURRENT, KEYS, &Hello { pkey, ..HELLO }).is_ok());
    }
}

#[test]
fn unusable_limits_are_refused() {
    let spoilers: [fn(&mut Hello); 8] = [
        |hello| hello.frame_size -= 1,
        |hello| hello.transfers = 0,
        |hello| hello.reads = 0,
        |hello| hello.mtu = 300,
        |hello| hello.mtu = 8192,
        |hello| hello.number = 1,
        |hello| hello.number = 1 << 24,
        |hello| hello.psn = 1 << 24,
    ];
    for spoil in spoilers {
        let mut hello = HELLO;
        spoil(&mut hello);
        assert_eq!(agree(Dialect::CURRENT, KEYS, &hello), Err(Refusal::Limits));
    }
}

#[test]
fn a_mismatch_is_refused_and_both_sides_hear_why() {
    type Change = fn(&mut Setup);
    let mismatches: [(Refusal, Change); 4] = [
        (Refusal::Cookie, |setup| setup.config.keys.cookie += 1),
        (Refusal::Partition, |setup| setup.config.keys.pkey += 1),
        (Refusal::Version, |setup| {
            setup.config.dialect = dialect(2, 3, 0)
        }),
        (Refusal::Destination, |setup| {
            setup.config.local.service += 1
        }),
    ];
    for (reason, change) in mismatches {
        let mut cluster = Cluster::new(0, 2, |node, setup| {
            if node == B {
                change(setup);
            }
        });
        let cause = Cause::Refused(reason);
        let (outcome, took) = cluster.exchange(A, B, Plan::ping());
        assert!(outcome == Outcome::NotSent(cause) && took < Span::secs(3));
        assert_eq!(cluster.nodes[A].notices, [(B, Notice::Down(cause))]);
        assert!(cluster.nodes[B]
            .notices
            .contains(&(A, Notice::Refused(reason))));
        assert_eq!(cluster.peer(A, B).last_error, Some(cause));
        assert_eq!(cluster.transport(B).objects().peers, 0);
        cluster.finish();
    }
}

#[test]
fn a_node_reaches_itself() {
    let mut cluster = Cluster::new(0, 1, |_, _| {});
    for _ in 0..3 {
        cluster.load(A, A);
        cluster.run(Span(1500));
        cluster.reset(A);
    }
    cluster.check_idle();
    assert_eq!(cluster.network.qps(), 1);
    cluster.finish_clean();
}

#[test]
fn crossed_requests_make_one_link_even_if_one_side_is_slow() {
    for delay in [0, 10, 400, 2500] {
        let mut cluster = Cluster::pair();
        cluster.load(A, B);
        cluster.nodes[B].busy_until = cluster.now().after(Span::millis(delay));
        cluster.drain(Span::millis(delay + 20));
        for node in [A, B] {
            assert_eq!(cluster.counters(node).handshakes, 1);
            assert_eq!(cluster.nodes[node].notices, [(1 - node, Notice::Up)]);
        }
        cluster.finish_clean();
    }
}

#[test]
fn an_attempt_that_is_stuck_does_not_block_the_next() {
    let mut cluster = Cluster::pair();
    let ghost = datagram(&cluster, address(A), B, request(99));
    cluster.network.cut(address(B), address(A));
    cluster.network.deliver(ghost);
    cluster.run(Span::millis(100));
    assert_eq!(cluster.peer(B, A).state, PeerStatus::Connecting);
    cluster.network.heal();
    assert!(cluster.ping(A, B) < Span::millis(10));
    cluster.finish_clean();
}

#[test]
fn links_come_up_in_foul_weather() {
    for_seeds(0..100, |seed| {
        let mut cluster = Cluster::new(seed, 2, |_, setup| setup.settings.timeout = Span::secs(60));
        cluster.network.set_weather(Weather {
            datagram_loss: 40,
            ..Weather::FOUL
        });
        cluster.send(A, B, Plan::ping());
        cluster.run(Span::millis(seed * 5));
        cluster.send(B, A, Plan::ping());
        cluster.drain(Span::secs(30));
        cluster.network.set_weather(Weather::FAIR);
        cluster.check_idle();
        cluster.finish_clean();
    });
}

/// Delivers old and new datagrams in any order and any number of times, while
/// links break and nodes reboot. That meets each message with each state.
fn shuffle_datagrams(seed: u64) {
    let mut random = Random::new(seed);
    let mut cluster = Cluster::new(seed, 2, |_, _| {});
    cluster.network.hold_datagrams(true);
    let (mut fresh, mut old) = (Vec::new(), Vec::new());
    for _ in 0..150 {
        fresh.extend(cluster.network.take_datagrams());
        let (node, other) = (random.pick(&[A, B]), random.pick(&[A, B]));
        match random.below(20) {
            0 if random.chance(30) => cluster.reboot(node),
            1 => cluster.network.break_qps(address(node)),
            2..=4 => drop(cluster.send(node, other, Plan::ping())),
            5 => old.extend(random.draw(&mut fresh)),
            6..=9 if !old.is_empty() => cluster.network.deliver(random.pick(&old)),
            _ => {
                let next = random.draw(&mut fresh);
                next.into_iter()
                    .for_each(|next| cluster.network.deliver(next));
                old.extend(next);
            }
        }
        cluster.run(Span(random.pick(&[0, 100, 2000, 30_000])));
    }
    cluster.network.hold_datagrams(false);
    cluster.drain(Span::secs(5));
    cluster.run(Span::secs(4));
    cluster.ping(A, B);
    cluster.ping(B, A);

    // With a link in place, none of them does any harm.
    cluster.run(Span::secs(4));
    let links_lost = |cluster: &mut Cluster| [A, B].map(|node| cluster.counters(node).links_lost);
    let before = links_lost(&mut cluster);
    while let Some(stale) = random.draw(&mut old) {
        cluster.network.deliver(stale);
        cluster.run(Span(random.pick(&[0, 200])));
    }
    assert!(cluster.ping(A, B) < Span::millis(1));
    cluster.check_idle();
    assert_eq!(links_lost(&mut cluster), before);
    cluster.finish();
}

#[test]
fn any_order_of_datagrams_converges() {
    for_seeds(0..200, shuffle_datagrams);
}

#[test]
#[ignore = "long"]
fn any_order_of_datagrams_converges_in_many_more_runs() {
    for_seeds(200..3000, shuffle_datagrams);
}

#[test]
fn a_rebooted_peer_is_accepted_at_once() {
    for caller in [A, B] {
        let mut cluster = Cluster::connected();
        let before = cluster.peer(A, B).incarnation;
        cluster.reboot(B);
        if caller == A {
            let (outcome, took) = cluster.exchange(A, B, Plan::ping());
            assert!(outcome == Outcome::Unknown(Cause::PeerRestarted) && took < Span::secs(1));
        }
        assert!(cluster.ping(caller, 1 - caller) < Span::millis(10));
        assert_ne!(cluster.peer(A, B).incarnation, before);
        assert_eq!(
            cluster.saw(A, |n| n == Notice::Closed(Cause::PeerRestarted)),
            1
        );
        assert_eq!(cluster.saw(A, |n| matches!(n, Notice::Down(_))), 0);
        cluster.finish();
    }
}

#[test]
fn many_nodes_connect_to_one_at_once() {
    let mut cluster = Cluster::new(0, 40, |_, setup| setup.config.handshakes = 4);
    for from in 1..40 {
        cluster.send(from, A, Plan::ping());
    }
    cluster.drain(TIMEOUT);
    assert!(cluster.counters(A).handshakes_deferred > 0);
    cluster.finish_clean();
}
