// SPDX-License-Identifier: GPL-2.0

//! How much of a path a QP uses, in simulated time.

use crate::end::*;
use crate::link::{Route, Wire};
use rgni_roce::*;
use rgni_util::Span;

const PACKETS: u32 = 500;
const WARM_UP: u32 = 12;
const MEASURED: u32 = 12;
const WIDE: u32 = 4096 * MTU;

/// It holds 1,000 packets, and its queue has room for more than any window.
const LONG: Route = Route {
    latency: 10_000,
    packet_time: 20,
    queue: 10_000,
};
const SHORT: Route = Route {
    latency: 50,
    ..LONG
};

fn write() -> Operation {
    Operation::Write(remote(0), None)
}

fn read() -> Operation {
    Operation::Read(remote(0))
}

fn connect(route: Route, window_bytes: u32) -> Wire {
    let init = |number| QpInit {
        window: 4096,
        window_bytes,
        ..init(number, QpType::Rc)
    };
    let mut wire = Wire::between([1, 2].map(init), Psn::new(0xff_e000), 0);
    wire.route = route;
    wire.ends[0].modify(Changes {
        timeout: Some(17),
        max_rd_atomic: Some(16),
        ..Changes::default()
    });
    wire
}

/// The percentage of the link that a stream of messages gets. No time-out may pass.
fn share(wire: &mut Wire, operation: Operation) -> u64 {
    let mut time_of = |messages: u32| {
        wire.ends[0].machine().completions.clear();
        while wire.ends[0].machine().completions.len() < messages as usize {
            while wire.ends[0].machine().sends.len() < DEPTH as usize {
                wire.ends[0].post(request(0, operation), &[sge(0, PACKETS * MTU)]);
            }
            assert!(wire.step());
        }
        let outcomes = wire.ends[0].outcomes();
        assert!(outcomes.iter().all(|it| it.1 == WcStatus::Success));
        wire.now
    };
    let (start, end) = (time_of(WARM_UP), time_of(MEASURED));
    assert_eq!(wire.ends[0].counted(Counter::Timeout), 0);
    100 * u64::from(MEASURED * PACKETS) * wire.route.packet_time / end.since(start).0
}

/// The packets that have been sent, and are not part of a finished message.
fn surplus(wire: &Wire) -> u32 {
    wire.log[0].len().max(wire.log[1].len()) as u32 - (WARM_UP + MEASURED) * PACKETS
}

#[test]
fn a_long_path_is_filled() {
    for operation in [write(), read()] {
        let share = share(&mut connect(LONG, WIDE), operation);
        assert!(share >= 95, "{share}");
    }
}

#[test]
fn the_limit_in_bytes_holds() {
    for operation in [write(), read()] {
        let share = share(&mut connect(LONG, 300 * MTU), operation);
        assert!((20..=30).contains(&share), "{share}");
    }
}

#[test]
fn a_short_path_keeps_a_small_window() {
    for operation in [write(), read()] {
        let mut wire = connect(SHORT, WIDE);
        assert!(share(&mut wire, operation) >= 95);
        assert!(surplus(&wire) <= 512, "{}", surplus(&wire));
    }
}

#[test]
fn a_slow_link_answers_within_the_time_out() {
    let slow = Route {
        packet_time: 12_000,
        ..SHORT
    };
    for operation in [write(), read()] {
        assert!(share(&mut connect(slow, WIDE), operation) >= 95);
    }
}

#[test]
fn a_short_queue_is_not_flooded() {
    let shaped = Route {
        latency: 300,
        packet_time: 670,
        queue: 3,
    };
    for (operation, least) in [(write(), 80), (read(), 70)] {
        let mut wire = connect(shaped, WIDE);
        let share = share(&mut wire, operation);
        assert!(share >= least, "{share}");
        assert!(surplus(&wire) < (WARM_UP + MEASURED) * PACKETS / 2);
    }
}

#[test]
fn random_loss_costs_little_and_no_time_out() {
    for operation in [write(), read()] {
        for (loss, least) in [(1, 80), (5, 8)] {
            let mut wire = connect(SHORT, WIDE);
            wire.faults.loss = loss;
            let share = share(&mut wire, operation);
            assert!(share >= least, "{share} at {loss}%");
        }
    }
}

#[test]
fn a_path_that_turns_slow_is_followed() {
    for operation in [write(), read()] {
        let mut wire = connect(SHORT, WIDE);
        share(&mut wire, operation);
        wire.route.packet_time = 12_000;
        let share = share(&mut wire, operation);
        assert!(share >= 95, "{share}");
    }
}

#[test]
fn a_time_out_takes_a_large_window_back() {
    let mut wire = connect(LONG, WIDE);
    share(&mut wire, write());
    wire.faults.loss = 100;
    let mut sent_before = |timeouts| loop {
        let sent = wire.log[0].len();
        assert!(wire.step());
        if wire.ends[0].counted(Counter::Timeout) == timeouts {
            return sent;
        }
    };
    let (first, second) = (sent_before(1), sent_before(2));
    assert!((2..=140).contains(&(second - first)), "{}", second - first);
}

#[test]
fn one_gap_holds_only_a_share_of_the_nodes_copies() {
    let longer = Route {
        latency: 30_000,
        ..LONG
    };
    let mut wire = connect(longer, WIDE);
    share(&mut wire, write());
    wire.doomed[0].push(wire.log[0].len());
    let expected = |wire: &Wire| wire.ends[1].qp.attributes().rq_psn;
    let mut longest = 0;
    loop {
        let before = expected(&wire);
        if !wire.step() {
            break;
        }
        longest = longest.max(expected(&wire).since(before));
    }
    assert_eq!(longest, 1024);
    assert_eq!(wire.ends[0].counted(Counter::Timeout), 0);
    assert!(wire.ends[0].machine().sends.is_empty());
}

#[test]
fn duplicates_put_the_time_out_off_only_for_a_while() {
    let mut wire = connect(SHORT, WIDE);
    wire.ends[0].post(request(1, read()), &[sge(0, 4)]);
    wire.settle();
    let duplicate = wrap(&path(2, 1), &transport(&wire.log[1][0], &[0; 4]));
    let end = &mut wire.ends[0];
    end.post(request(2, read()), &[sge(0, 4)]);
    let lasted = (1..10_000).find(|round| {
        let now = wire.now.after(Span::millis(100 * round));
        end.deliver(&duplicate, now);
        end.run(now);
        end.counted(Counter::RetriesExceeded) != 0
    });
    assert!(lasted.is_some_and(|rounds| rounds > 4096), "{lasted:?}");
}

#[test]
fn the_room_for_requests_and_for_reads_grows_with_their_number() {
    let mut wire = connect(LONG, WIDE);
    wire.ends[0].modify(Changes {
        max_rd_atomic: Some(32),
        ..Changes::default()
    });
    // The second round starts from the first room again.
    for _ in 0..2 {
        let start = wire.now;
        (0..32).for_each(|id| wire.ends[0].post(request(id, read()), &[sge(0, 8)]));
        while wire.ends[0].outcomes().len() < 32 {
            assert!(wire.step());
        }
        assert!(wire.now.since(start).0 < 3 * LONG.latency);
        wire.settle();
        assert_eq!(wire.now.since(start), Span::secs(1));
        let done = wire.ends[0].machine().completions.drain(..);
        assert!(done
            .map(|it| (it.id, it.status))
            .eq((0..32).map(|id| (id, WcStatus::Success))));
    }
}
