// SPDX-License-Identifier: GPL-2.0

//! Messages and transfers on a sound network.

use crate::cluster::{address, Cluster, A, B, C, MAX_IMMEDIATE};
use crate::ledger::{self, Answer, Plan};
use rgni_hal::Limits;
use rgni_sim::{host, Shape, ROOMY, SMALL};
use rgni_transport::{BulkOp, Checksum, Dialect, Notice, Outcome, Transport};
use rgni_transport::{BulkTicket, TransportConfig, MAX_HEADER, MAX_PAYLOAD};
use rgni_util::{Error, Span, Unaccepted};

const FLOWS: [(BulkOp, bool); 4] = [
    (BulkOp::Put, false),
    (BulkOp::Get, false),
    (BulkOp::Put, true),
    (BulkOp::Get, true),
];

fn pair_with(limits: [Limits; 2], reverse: bool) -> Cluster {
    Cluster::new(0, 2, |node, setup| {
        setup.limits = limits[node];
        (setup.settings.reverse_put, setup.settings.reverse_get) = (reverse, reverse);
    })
}

/// Runs each of `plans` alone, in each flow and with each mix of limits.
fn in_every_flow(plans: &[Plan]) {
    for limits in [[ROOMY, ROOMY], [SMALL, ROOMY], [ROOMY, SMALL]] {
        for (verb, reverse) in FLOWS {
            let mut cluster = pair_with(limits, reverse);
            for &plan in plans {
                cluster.exchange(A, B, Plan { verb, ..plan });
            }
            assert_eq!(cluster.counters(A).links_lost, 0);
            cluster.check_idle();
            cluster.finish_clean();
        }
    }
}

fn shaped(len: u32, shape: Shape, answer_shape: Shape) -> Plan {
    Plan {
        shape,
        answer_shape,
        ..Plan::put(len)
    }
}

fn at(offset: u32) -> Shape {
    Shape {
        offset,
        ..Shape::default()
    }
}

#[test]
fn any_size_moves_at_any_offset() {
    let mut plans = Vec::new();
    for len in [0, 1, 7, MAX_IMMEDIATE, MAX_IMMEDIATE + 1, 4096, 4097, 65536] {
        for (ours, theirs) in [(0, 0), (1, 4095), (4095, 8), (3000, 0)] {
            plans.push(shaped(len, at(ours), at(theirs)));
        }
    }
    in_every_flow(&plans);
}

#[test]
fn a_megabyte_moves_even_if_it_spans_one_more_page() {
    let unaligned = shaped(MAX_PAYLOAD, at(8), at(4095));
    in_every_flow(&[Plan::put(MAX_PAYLOAD), unaligned]);
}

#[test]
fn gaps_on_either_side_are_left_alone() {
    let gaps = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (100, 200, 3), (4000, 0, 0)];
    let shapes = gaps.map(|(gap, indent, run)| Shape {
        gap,
        indent,
        run,
        ..at(50)
    });
    let pairs = shapes.map(|ours| shapes.map(|theirs| shaped(30_000, ours, theirs)));
    in_every_flow(&[&pairs.concat()[..], &[shaped(1000, shapes[4], at(0))]].concat());
}

#[test]
fn a_responder_may_take_less_or_nothing() {
    let answers = [0, 1, 16384, 19_999].map(Answer::Accept);
    let plans = [&answers[..], &[Answer::Refuse]].concat().into_iter();
    in_every_flow(&Vec::from_iter(
        plans.map(|answer| Plan::put(20_000).answered(answer)),
    ));
}

#[test]
fn an_answer_that_is_too_long_refuses() {
    let mut cluster = Cluster::pair();
    let plan = Plan::get(5000).answered(Answer::Accept(5001));
    assert_eq!(cluster.exchange(A, B, plan).0, Outcome::Refused);
    cluster.finish();
}

#[test]
fn pages_given_to_be_read_cannot_meet_a_put() {
    let mut cluster = Cluster::connected();
    let plan = Plan {
        answer_after: Span::secs(1),
        ..Plan::put(40_000)
    };
    let id = cluster.send(A, B, plan);
    cluster.run(Span::millis(100));
    let (.., put) = cluster.nodes[B].tickets[0];
    // As if the peer had used the number for a GET before.
    let get = BulkTicket {
        verb: BulkOp::Get,
        ..put
    };
    let source = ledger::payload(id, &Plan::get(40_000), Some(40_000));
    let accepted = cluster.call(B, |transport, now| transport.accept(get, source, now));
    assert_eq!(
        accepted.map_err(|Unaccepted(error, _)| error),
        Err(Error::NoMatch)
    );
    cluster.finish_clean();
}

#[test]
fn each_flow_uses_its_own_kind_of_rdma() {
    for (verb, reverse) in FLOWS {
        let mut cluster = pair_with([ROOMY; 2], reverse);
        cluster.exchange(A, B, Plan::new(verb, 9000));
        let [a, b] = [A, B].map(|node| cluster.counters(node));
        let started = [a.puts, a.gets, a.reverse_puts, a.reverse_gets];
        let moved = [a.bytes_written, b.bytes_written, b.bytes_read, a.bytes_read];
        assert_eq!(
            started,
            FLOWS.map(|flow| u64::from(flow == (verb, reverse)))
        );
        assert_eq!(moved, started.map(|count| 9000 * count));
        let stats = cluster.network.stats();
        assert_eq!((stats.reads > 0, stats.writes > 0), (reverse, !reverse));
        cluster.transport(A).clear_counters();
        assert!(cluster.counters(A).named().all(|(_, count)| count == 0));
        cluster.finish_clean();
    }
}

#[test]
fn only_small_readable_puts_travel_with_their_header() {
    let mut cluster = Cluster::pair();
    let (mut forced, mut on_device) = (Plan::put(8), Plan::put(8));
    (forced.options.bulk, on_device.shape.on_device) = (true, true);
    for (plan, immediate) in [
        (Plan::put(0), true),
        (Plan::put(MAX_IMMEDIATE), true),
        (Plan::put(MAX_IMMEDIATE + 1), false),
        (Plan::get(8), false),
        (forced, false),
        (on_device, false),
    ] {
        let id = cluster.send(A, B, plan);
        cluster.run(Span::millis(100));
        assert_eq!(cluster.ledger.entries[id].immediate, immediate, "{plan:?}");
    }
    cluster.finish_clean();
}

#[test]
fn an_immediate_too_large_for_the_peer_goes_as_bulk() {
    let mut cluster = Cluster::new(0, 3, |node, setup| {
        setup.config.max_immediate = if node == C { 0 } else { 1 << 16 };
    });
    let mut plan = Plan::put(1 << 16);
    plan.header_len = MAX_HEADER as u32;
    let ids = [B, C].map(|to| cluster.send(A, to, plan));
    cluster.run(Span::secs(1));
    assert_eq!(
        ids.map(|id| cluster.ledger.entries[id].immediate),
        [true, false]
    );
    cluster.finish_clean();
}

#[test]
fn bad_requests_and_configurations_are_rejected() {
    let mut cluster = Cluster::pair();
    let mut long_header = Plan::put(0);
    long_header.header_len = MAX_HEADER as u32 + 1;
    for plan in [long_header, Plan::get(MAX_PAYLOAD + 1)] {
        assert_eq!(cluster.try_send(A, B, plan), Err(Error::InvalidArgument));
    }
    assert_eq!(cluster.transport(A).objects().peers, 0);

    let setup = cluster.nodes[A].setup;
    let spoilers: [fn(&mut TransportConfig); 4] = [
        |config| config.max_immediate = rgni_transport::MAX_IMMEDIATE + 1,
        |config| config.transfers = 0,
        |config| config.handshakes = 0,
        |config| config.dialect.oldest = u8::MAX,
    ];
    for spoil in spoilers {
        let mut config = setup.config;
        spoil(&mut config);
        let result = Transport::<rgni_sim::SimHal>::new(config, setup.settings);
        assert_eq!(result.err(), Some(Error::InvalidArgument));
    }
}

#[test]
fn a_burst_shares_frames() {
    let mut cluster = Cluster::connected();
    let before = cluster.network.stats().sends;
    for _ in 0..200 {
        cluster.send(A, B, Plan::put(64));
    }
    cluster.drain(Span::secs(1));
    let sends = cluster.network.stats().sends - before;
    assert!(sends < 20, "{sends} sends");
    cluster.finish_clean();
}

#[test]
fn steady_traffic_allocates_nothing_but_mappings() {
    let mut cluster = Cluster::connected();
    let mut allocations_of_a_round = || {
        let before = host::memory().allocations;
        for _ in 0..50 {
            cluster.ping(A, B);
            cluster.exchange(B, A, Plan::put(100));
            cluster.exchange(A, B, Plan::get(8192));
        }
        host::memory().allocations - before
    };
    allocations_of_a_round();
    assert_eq!(allocations_of_a_round(), 2 * 50);
    cluster.finish_clean();
}

#[test]
fn the_smaller_limit_on_transfers_holds() {
    let mut cluster = Cluster::new(0, 2, |node, setup| setup.config.transfers = [64, 3][node]);
    let mut plan = Plan::put(10_000);
    plan.answer_after = Span::secs(1);
    for _ in 0..10 {
        cluster.send(A, B, plan);
    }
    cluster.run(Span::millis(500));
    let peer = cluster.peer(A, B);
    assert_eq!(
        (peer.transfers, peer.queued, peer.oldest),
        (3, 7, Span::millis(500))
    );
    assert_eq!(cluster.nodes[B].tickets.len(), 3);
    cluster.finish_clean();
}

#[test]
fn keys_close_remotely_only_if_both_sides_can() {
    for features in [0, Dialect::REMOTE_INVALIDATE] {
        let mut cluster = Cluster::new(0, 2, |node, setup| {
            setup.config.dialect.features = [u32::MAX, features][node];
        });
        cluster.load(A, B);
        cluster.drain(Span::secs(1));
        assert_eq!(cluster.network.open_keys(), 0);
        assert_eq!(
            cluster.network.stats().local_invalidations == 0,
            features != 0
        );
        cluster.finish_clean();
    }
}

#[test]
fn a_window_grows_under_load_up_to_the_setting_and_shrinks_when_idle() {
    let mut cluster = Cluster::connected();
    for credits in [16, 6] {
        cluster.configure(B, |settings| settings.credits = credits);
        for _ in 0..1000 {
            cluster.send(A, B, Plan::put(MAX_IMMEDIATE));
        }
        cluster.drain(Span::secs(1));
        assert_eq!(cluster.peer(B, A).window, credits);
    }
    cluster.run(Span::secs(6));
    assert_eq!(cluster.peer(B, A).window, 3);
    cluster.finish_clean();
}

#[test]
fn a_busy_peer_does_not_starve_another_of_a_shared_queue() {
    let mut cluster = Cluster::new(0, 4, |_, setup| {
        setup.limits = Limits { work: 8, ..SMALL };
    });
    for to in [B, C] {
        for _ in 0..20 {
            cluster.send(A, to, Plan::put(200_000));
        }
    }
    cluster.run(Span::millis(5));
    assert!(cluster.counters(A).shortages > 0);
    let took = cluster.ping(A, 3);
    assert!(
        took < Span::millis(20) && cluster.ledger.waiting > 0,
        "{took:?}"
    );
    cluster.finish_clean();
}

#[test]
fn a_stalled_or_dead_peer_does_not_slow_the_others() {
    let mut cluster = Cluster::new(0, 4, |_, _| {});
    for to in 1..4 {
        cluster.ping(A, to);
    }
    let healthy = cluster.exchange(A, 3, Plan::put(500_000)).1;
    cluster.nodes[B].hoard = Some(Vec::new());
    cluster.network.partition(address(A), address(C));
    for _ in 0..50 {
        cluster.load(A, B);
        cluster.load(A, C);
    }
    cluster.run(Span::millis(10));
    let (outcome, took) = cluster.exchange(A, 3, Plan::put(500_000));
    assert!(outcome == Outcome::Delivered(500_000) && took.0 < 2 * healthy.0);
    cluster.release_hoard(B);
    cluster.network.heal();
    cluster.finish_clean();
}

#[test]
fn the_rate_limit_holds_bulk_back_but_not_small_messages() {
    let mut cluster = Cluster::connected();
    cluster.configure(A, |settings| settings.bulk_rate = 400_000);
    let ids = [(); 8].map(|()| cluster.send(A, B, Plan::put(100_000)));
    assert!(cluster.ping(A, B) < Span::millis(1));
    let took = cluster.outcome(ids[7]).1;
    assert!((1500..2100).contains(&took.as_millis()), "{took:?}");
    assert!(cluster.counters(A).throttled > 0);

    cluster.configure(A, |settings| settings.bulk_periods = 0);
    let ids = [(); 8].map(|()| cluster.send(A, B, Plan::put(100_000)));
    assert!(cluster.outcome(ids[7]).1 < Span::millis(10));
    cluster.finish_clean();
}

#[test]
fn the_rate_limit_makes_no_transfer_time_out() {
    for limited in [A, B] {
        let mut cluster = Cluster::connected();
        cluster.configure(limited, |settings| settings.bulk_rate = 1000);
        let ids = [(); 8].map(|()| cluster.send(A, B, Plan::put(100_000)));
        let ends = ids.map(|id| cluster.outcome(id));
        assert!(ends.iter().all(|end| end.0 == Outcome::Delivered(100_000)));
        assert!(ends[7].1 > Span::secs(1));
        cluster.finish_clean();
    }
}

#[test]
fn each_checksum_level_covers_more() {
    use Checksum::*;
    for level in [Off, Headers, Immediate, Bulk] {
        for (verb, reverse) in FLOWS {
            let mut cluster = pair_with([ROOMY; 2], reverse);
            cluster.configure(A, |settings| settings.checksum = level);
            let mut gpu = Plan::new(verb, 9001);
            gpu.answer_shape.on_device = true;
            cluster.exchange(A, B, Plan::new(verb, 9001));
            cluster.exchange(A, B, gpu);
            let [a, b] = [A, B].map(|node| cluster.counters(node));
            let frames = if level == Off { 0 } else { b.frames_received };
            let pieces = a.checksums_verified + b.checksums_verified - frames;
            assert_eq!(pieces, u64::from(level == Bulk), "{level:?}");
            cluster.finish_clean();
        }
    }
}

#[test]
fn a_frame_that_fails_its_checksum_is_sent_again() {
    // In the application's header, and in the data.
    for (level, at) in [(Checksum::Headers, 50), (Checksum::Immediate, 150)] {
        let mut cluster = Cluster::connected();
        cluster.configure(A, |settings| settings.checksum = level);
        let mut flip = 1;
        cluster.rewrite_frames(move |_, frame| {
            if let Some(byte) = frame.get_mut(at) {
                *byte ^= std::mem::take(&mut flip);
            }
        });
        let mut plan = Plan::put(100);
        plan.options.confirm = true;
        assert_eq!(cluster.exchange(A, B, plan).0, Outcome::Delivered(100));
        assert_eq!(cluster.counters(B).checksum_errors, 1);
        assert_eq!(
            cluster.saw(B, |notice| matches!(notice, Notice::Corrupt(_))),
            1
        );
        cluster.finish_clean();
    }
}
