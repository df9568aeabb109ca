// SPDX-License-Identifier: GPL-2.0

//! Atomics by each way: one verb, a loop of compare-swaps, and the target's CPU.

use crate::cluster::{address, Cluster, Setup, A, B, C};
use crate::ledger::{Part, Plan};
use rgni_atomic::{Atomic, ByteOrder, Cell, Op, Type};
use rgni_hal::Atomicity;
use rgni_sim::host::{self, Trigger};
use rgni_sim::{for_seeds, Dice, Weather, ROOMY, SMALL};
use rgni_transport::{
    AtomicRequest, AtomicRights, Capabilities, Cause, Outcome, Tally, ATOMIC_LIMIT,
};
use rgni_util::{Error, Fault, Random, Span};
use rgni_wire::frame::{Builder, FrameRecord, Records};

const DEVICES: [Atomicity; 3] = [Atomicity::Device, Atomicity::Global, Atomicity::None];

fn cluster(
    seed: u64,
    count: usize,
    device: Atomicity,
    adjust: impl Fn(usize, &mut Setup),
) -> Cluster {
    Cluster::new(seed, count, |node, setup| {
        setup.limits.atomics = device;
        setup.config.atomics = Capabilities {
            local: AtomicRights::ALL,
            remote: AtomicRights::ALL,
            count_remote: false,
        };
        adjust(node, setup);
    })
}

/// Two nodes on a device whose atomics are its own affair, with the key at hand.
fn warm_pair(adjust: impl Fn(usize, &mut Setup)) -> Cluster {
    let mut cluster = cluster(0, 2, Atomicity::Device, adjust);
    cluster.ping(A, B);
    cluster.run(Span::millis(100));
    cluster
}

fn request(
    to: usize,
    (op, target, fetch): (Op, Type, bool),
    offset: u32,
    operand: u64,
) -> AtomicRequest {
    AtomicRequest {
        peer: address(to),
        atomic: Atomic::new(Cell { op, target, fetch }, offset, [operand, 0]).unwrap(),
        fence: false,
        fail_fast: false,
    }
}

const BY_VERB: (Op, Type, bool) = (Op::Sum, Type::U64, true);
const BY_LOOP: (Op, Type, bool) = (Op::Sum, Type::U32, true);

impl Cluster {
    fn word(&self, node: usize, index: usize) -> u64 {
        self.network.words(address(node))[index].get()
    }

    fn post(&mut self, from: usize, request: AtomicRequest) -> usize {
        self.try_post(from, &request).unwrap()
    }

    #[track_caller]
    fn ending(&mut self, id: usize) -> Outcome {
        self.run_until(Span::secs(600), |cluster| cluster.atomics[id].is_some());
        self.atomics[id].expect("it never ended")
    }

    #[track_caller]
    fn atomic(&mut self, from: usize, request: AtomicRequest) -> Outcome {
        let id = self.post(from, request);
        self.ending(id)
    }
}

#[test]
fn every_cell_works_in_order_on_every_device_and_spares_its_neighbours() {
    for_seeds(0..12, |seed| {
        let (random, device) = (&mut Random::new(seed), DEVICES[seed as usize % 3]);
        let mut cluster = cluster(seed, 2, device, |_, setup| {
            let limits = [ROOMY, SMALL][seed as usize % 2];
            setup.limits = rgni_hal::Limits {
                atomics: device,
                ..limits
            };
        });
        let (to, mut model) = ([B, A][usize::from(seed >= 6)], [0u64; 3]);
        let mut expected = Vec::new();
        for cell in Cell::all().chain(Cell::all()) {
            let offset = random.within(0..=15) / cell.target.size() * cell.target.size();
            let word = &mut model[offset as usize / 8];
            let probe = Atomic::new(cell, offset, [0; 2]).unwrap();
            let old = probe.value_in(*word, ByteOrder::NATIVE);
            let operands = [
                random.bits(),
                [old, random.bits()][random.below(2) as usize],
            ];
            let atomic = Atomic::new(cell, offset, operands).unwrap();
            *word = atomic.update(*word, ByteOrder::NATIVE);
            expected.push(Some(Outcome::Applied(cell.fetch.then_some(old))));
            cluster.post(
                A,
                AtomicRequest {
                    atomic,
                    ..request(to, BY_VERB, 0, 0)
                },
            );
        }
        cluster.run(Span::secs(1));
        assert_eq!(cluster.atomics, expected);
        assert_eq!([0, 1, 2].map(|index| cluster.word(to, index)), model);
        let tally = cluster.transport(A).atomic_counters().local;
        assert_eq!((tally.writes, tally.reads), (2 * 36, 2 * 54));
        let (verbs, served) = (
            cluster.counters(A).atomic_verbs,
            cluster.counters(to).atomics_served,
        );
        match device {
            Atomicity::Device => assert!(verbs >= 180 && served == 0),
            Atomicity::Global => assert_eq!((verbs, served), (2 * 13, 2 * 77)),
            Atomicity::None => assert_eq!((verbs, served), (0, 180)),
        }
        cluster.finish_clean();
    });
}

#[test]
fn a_carry_stays_out_of_the_other_half() {
    let mut cluster = warm_pair(|_, _| {});
    cluster.atomic(A, request(B, BY_LOOP, 0, u32::MAX.into()));
    let outcome = cluster.atomic(A, request(B, BY_LOOP, 0, 2));
    assert_eq!(outcome, Outcome::Applied(Some(u32::MAX.into())));
    assert_eq!(cluster.word(B, 0).to_ne_bytes()[4..], [0; 4]);
    cluster.finish_clean();
}

#[test]
fn what_is_not_allowed_fails_once_with_nothing_sent() {
    let (plain, read) = ((Op::Xor, Type::U64, false), (Op::Read, Type::U64, true));
    for device in DEVICES {
        for (side, write, read_right) in [A, B]
            .map(|it| [(it, true, false), (it, false, true), (it, false, false)])
            .concat()
        {
            let mut cluster = cluster(0, 2, device, |node, setup| {
                let rights = AtomicRights {
                    write,
                    read: read_right,
                };
                match node {
                    A if side == A => setup.config.atomics.local = rights,
                    B if side == B => setup.config.atomics.remote = rights,
                    _ => {}
                }
            });
            cluster.ping(A, B);
            for (cell, allowed) in [(plain, write), (read, read_right), (BY_VERB, false)] {
                cluster.run(Span::millis(100));
                let before = cluster.network.stats().packets;
                let outcome = cluster.atomic(A, request(B, cell, 0, 1));
                assert_eq!(matches!(outcome, Outcome::Applied(_)), allowed);
                if !allowed {
                    assert_eq!(outcome, Outcome::NotSent(Cause::Forbidden));
                    assert_eq!(cluster.network.stats().packets, before);
                }
            }
            assert_eq!(cluster.word(B, 0), u64::from(write));
            cluster.finish();
        }
    }
}

#[test]
fn the_last_word_is_the_limit() {
    let mut cluster = warm_pair(|_, _| {});
    let end = 8 * ROOMY.words;
    let outcomes = [end - 4, end].map(|offset| cluster.atomic(A, request(B, BY_LOOP, offset, 1)));
    assert_eq!(
        outcomes,
        [
            Outcome::Applied(Some(0)),
            Outcome::NotSent(Cause::OutOfRange)
        ]
    );
    assert_eq!(cluster.transport(A).atomic_counters().errors, 1);
    cluster.finish();
}

#[test]
fn a_device_without_atomics_cannot_reach_one_that_its_cpu_must_not_touch() {
    let mut cluster = warm_pair(|node, setup| setup.limits.atomics = DEVICES[2 - 2 * node]);
    let outcomes =
        [(A, B), (B, A)].map(|(from, to)| cluster.atomic(from, request(to, BY_VERB, 0, 1)));
    assert_eq!(
        outcomes,
        [
            Outcome::NotSent(Cause::Forbidden),
            Outcome::Applied(Some(0))
        ]
    );
    cluster.finish();
}

#[test]
fn the_target_checks_an_errand_itself() {
    // The operation, the type, a misaligned offset and one past the end.
    for (at, byte) in [(2, 11), (3, 6), (4, 1), (6, 1)] {
        let mut cluster = cluster(0, 2, Atomicity::None, |_, _| {});
        cluster.rewrite_frames(move |_, frame| {
            if let record @ [7, ..] = &mut frame[32..] {
                record[at] = byte;
            }
        });
        let outcome = cluster.atomic(A, request(B, BY_LOOP, 0, 1));
        assert_eq!(
            (outcome, cluster.word(B, 0)),
            (Outcome::NotSent(Cause::Forbidden), 0)
        );
        cluster.finish();
    }
}

#[test]
fn past_the_limit_a_post_is_refused_and_every_place_comes_back() {
    let mut cluster = warm_pair(|_, _| {});
    for offset in [0, 8 * ROOMY.words, 0] {
        let request = request(B, BY_VERB, offset, 1);
        let posted = std::iter::from_fn(|| cluster.try_post(A, &request).ok()).count();
        assert_eq!(posted, ATOMIC_LIMIT as usize);
        assert_eq!(cluster.try_post(A, &request), Err(Error::NoResource));
        cluster.run(Span::secs(1));
    }
    assert_eq!(cluster.word(B, 0), 2 * u64::from(ATOMIC_LIMIT));
    cluster.finish();
}

#[test]
fn a_verb_that_reports_failure_is_not_repeated_and_its_outcome_is_unknown() {
    for cell in [BY_VERB, BY_LOOP] {
        let mut cluster = warm_pair(|_, _| {});
        host::arm(Fault::RdmaResult, Trigger::ONCE);
        let outcomes = [(); 2].map(|()| cluster.atomic(A, request(B, cell, 0, 1)));
        assert_eq!(
            outcomes,
            [
                Outcome::Unknown(Cause::Interrupted),
                Outcome::Applied(Some(1))
            ]
        );
        cluster.finish();
    }
}

#[test]
fn a_verb_that_was_never_posted_waits_for_the_next_link() {
    let mut cluster = warm_pair(|_, _| {});
    host::arm(Fault::Rdma, Trigger::ONCE);
    assert_eq!(
        cluster.atomic(A, request(B, BY_VERB, 0, 1)),
        Outcome::Applied(Some(0))
    );
    assert_eq!((cluster.counters(A).links_lost, cluster.word(B, 0)), (1, 1));
    cluster.finish_clean();
}

#[test]
fn a_loop_gives_up_on_a_word_that_never_rests() {
    let mut cluster = warm_pair(|_, _| {});
    let id = cluster.post(A, request(B, (Op::Or, Type::U64, true), 0, 1));
    cluster.run_until(Span::secs(1), |cluster| {
        let word = &cluster.network.words(address(B))[0];
        word.set(word.get() + 2);
        cluster.atomics[id].is_some()
    });
    assert_eq!(cluster.ending(id), Outcome::NotSent(Cause::Contended));
    assert_eq!(
        (cluster.counters(A).atomic_verbs, cluster.word(B, 0) & 1),
        (128, 0)
    );
    cluster.finish();
}

#[test]
fn an_atomic_that_took_effect_says_so_even_if_its_count_is_lost() {
    let mut cluster = warm_pair(|_, setup| setup.config.atomics.count_remote = true);
    cluster.nodes[B].busy_until = cluster.now().after(Span::secs(30));
    let id = cluster.post(A, request(B, BY_VERB, 0, 1));
    cluster.run(Span::secs(1));
    assert_eq!((cluster.word(B, 0), cluster.atomics[id]), (1, None));
    assert_eq!(cluster.ending(id), Outcome::Applied(Some(0)));
    cluster.run(Span::secs(30));
    cluster.finish();
}

#[test]
fn a_fence_waits_for_whole_loops_and_bulk_and_holds_back_what_follows() {
    let mut cluster = warm_pair(|_, _| {});
    cluster.network.words(address(B))[0].set(5);
    let plan = Plan {
        answer_after: Span::millis(20),
        ..Plan::put(50_000)
    };
    let bulk = cluster.send(A, B, plan);
    cluster.post(A, request(B, BY_LOOP, 0, 1));
    let fenced = cluster.post(
        A,
        AtomicRequest {
            fence: true,
            ..request(B, BY_LOOP, 8, 1)
        },
    );
    cluster.network.words(address(B))[1].set(5);
    cluster.post(A, request(B, BY_VERB, 16, 1));
    let message = cluster.send(A, B, Plan::ping());
    cluster.run_until(Span::secs(1), |cluster| {
        let moved = matches!(cluster.ledger.entries[bulk].initiator, Part::Ended(..));
        let done = cluster.word(B, 1) == 6;
        assert!(!done || (moved && cluster.word(B, 0) == 6));
        assert!(done || (cluster.word(B, 2) == 0 && !cluster.ledger.entries[message].arrived));
        false
    });
    assert_eq!(
        (cluster.ending(fenced), cluster.word(B, 2)),
        (Outcome::Applied(Some(5)), 1)
    );
    cluster.finish_clean();
}

#[test]
fn a_request_that_is_overdue_is_not_overtaken() {
    let mut cluster = cluster(0, 2, Atomicity::Global, |_, _| {});
    let plan = Plan {
        answer_after: Span::secs(8),
        ..Plan::put(50_000)
    };
    cluster.send(A, B, plan);
    cluster.run(Span::secs(1));
    // The fence holds the write back for most of the time-out, and then the target stalls.
    cluster.post(
        A,
        AtomicRequest {
            fence: true,
            ..request(B, BY_VERB, 8, 1)
        },
    );
    let write = cluster.post(A, request(B, (Op::Write, Type::U64, true), 0, 5));
    cluster.run_until(Span::secs(9), |cluster| cluster.word(B, 1) == 1);
    cluster.nodes[B].busy_until = cluster.now().after(Span::secs(5));
    cluster.run(Span::secs(4));
    assert_eq!(
        cluster.atomic(A, request(B, BY_VERB, 0, 1)),
        Outcome::Applied(Some(5))
    );
    assert_eq!(cluster.ending(write), Outcome::Applied(Some(0)));
    cluster.finish();
}

#[test]
fn words_with_one_right_get_no_key_where_the_cpu_can_serve_them() {
    let mut cluster = cluster(0, 2, Atomicity::Global, |_, setup| {
        setup.config.atomics.remote.write = false
    });
    let outcome = cluster.atomic(A, request(B, (Op::Read, Type::U64, true), 0, 0));
    assert_eq!(
        (outcome, cluster.network.open_keys()),
        (Outcome::Applied(Some(0)), 0)
    );
    cluster.finish_clean();
}

#[test]
fn a_quiesce_drains_atomics_and_holds_new_ones() {
    let mut cluster = warm_pair(|_, _| {});
    let first = cluster.post(A, request(B, BY_LOOP, 0, 1));
    cluster.quiesce(A, Span::secs(30));
    let second = cluster.post(A, request(B, BY_LOOP, 0, 1));
    assert!(cluster.run_until(Span::secs(1), |cluster| cluster.transport(A).is_drained()));
    cluster.run(Span::secs(25));
    assert_eq!(
        (cluster.atomics[first].is_some(), cluster.word(B, 0)),
        (true, 1)
    );
    assert_eq!(cluster.ending(second), Outcome::Applied(Some(1)));
    cluster.finish_clean();
}

/// Three nodes add to one word of the first, by both kinds of operation, while `upset` acts.
/// Returns how many additions surely took effect, and how many may have.
fn contend(
    seed: u64,
    kinds: &[(Op, Type, bool)],
    upset: impl Fn(&mut Cluster),
) -> (u64, u64, Cluster) {
    let device = DEVICES[seed as usize % 3];
    let mut cluster = cluster(seed, 3, device, |_, setup| {
        setup.config.atomics.count_remote = true;
        setup.lag = Span(200);
    });
    let counted = |cluster: &mut Cluster| {
        let Tally { writes, reads } = cluster.transport(A).atomic_counters().remote;
        writes + reads
    };
    let applied = |it: &&Option<Outcome>| matches!(it, Some(Outcome::Applied(_)));
    for _ in 0..60 {
        for from in [A, B, C, B, C] {
            let cell = cluster.random.pick(kinds);
            // Refused for want of memory, it has no effect.
            let _ = cluster.try_post(from, &request(A, cell, 0, 1));
        }
        let span = Span(cluster.random.below(3000));
        cluster.run_until(span, |cluster| {
            assert!(
                counted(cluster) <= cluster.word(A, 0),
                "the count leads the data"
            );
            assert!(counted(cluster) >= cluster.atomics.iter().filter(applied).count() as u64);
            false
        });
        upset(&mut cluster);
    }
    host::calm();
    cluster.network.set_weather(Weather::FAIR);
    let outcomes = Vec::from_iter((0..cluster.atomics.len()).map(|id| cluster.ending(id)));
    let mut seen = Vec::from_iter(outcomes.iter().filter_map(|outcome| match outcome {
        Outcome::Applied(old) => *old,
        _ => None,
    }));
    let sure = seen.len();
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen.len(), sure, "two additions saw the same value");
    assert_eq!(counted(&mut cluster), sure as u64);
    let unknown = outcomes
        .iter()
        .filter(|it| matches!(it, Outcome::Unknown(_)));
    (sure as u64, unknown.count() as u64, cluster)
}

fn storm(cluster: &mut Cluster) {
    let node = cluster.random.below(3) as usize;
    match cluster.random.below(12) {
        0 => cluster.reset(node),
        1 => cluster.network.break_qps(address(node)),
        2 => cluster.network.fail_device(address(node)),
        3 => host::arm(Fault::Receive, Trigger::ONCE),
        4 => host::fail_allocations(Trigger::Burst { skip: 2, times: 3 }),
        5 => cluster.network.set_weather(Weather {
            packet_loss: 5,
            answer_loss: 5,
            ..Weather::FAIR
        }),
        _ => {}
    }
}

#[test]
fn three_nodes_on_one_word_end_at_the_exact_total() {
    for_seeds(0..9, |seed| {
        let (sure, unknown, cluster) = contend(seed, &[BY_VERB, BY_LOOP], |_| {});
        assert_eq!((sure, unknown, cluster.word(A, 0)), (300, 0, 300));
        cluster.finish_clean();
    });
}

#[test]
fn across_resets_and_faults_nothing_is_applied_twice() {
    let mut unknowns = 0;
    for_seeds(0..90, |seed| {
        let (sure, unknown, cluster) = contend(seed, &[BY_VERB, BY_LOOP], storm);
        assert!((sure..=sure + unknown).contains(&cluster.word(A, 0)));
        assert_eq!(sure + unknown, cluster.atomics.len() as u64);
        unknowns += unknown;
        cluster.finish();
    });
    assert!(unknowns > 0, "no verb was ever interrupted");
}

#[test]
fn the_cpu_applies_each_exactly_once_whatever_happens_to_the_link() {
    for seed in (0..60).filter(|seed| seed % 3 != 0) {
        for_seeds(seed..seed + 1, |seed| {
            let (sure, unknown, cluster) = contend(seed, &[BY_LOOP], storm);
            let posted = cluster.atomics.len() as u64;
            assert_eq!((sure, unknown, cluster.word(A, 0)), (posted, 0, posted));
            cluster.finish();
        });
    }
}

#[test]
fn misaligned_words_end_the_session_and_reach_no_device() {
    let mut cluster = cluster(0, 2, Atomicity::Device, |_, _| {});
    cluster.rewrite_frames(|from, frame| {
        let first = Records::of_frame(frame).next();
        if let (B, Some(Ok(FrameRecord::Words { address, key }))) = (from, first) {
            let address = address + 4;
            let misaligned = FrameRecord::Words { address, key };
            Builder::new(frame).push(&misaligned).unwrap();
        }
    });
    let outcome = cluster.atomic(A, request(B, BY_VERB, 0, 1));
    assert_eq!(outcome, Outcome::NotSent(Cause::Protocol));
    assert_eq!(cluster.network.stats().atomics, 0);
    cluster.finish();
}
