// SPDX-License-Identifier: GPL-2.0

//! What a loss and a congestion mark cost.

use crate::end::*;
use crate::link::Wire;
use rgni_roce::*;
use rgni_util::Span;

const PACKETS: u32 = 100;

/// Moves one message, and loses the packets at those places in what each end sends.
fn transfer(operation: Operation, keeps: bool, doomed: [&[usize]; 2]) -> Wire {
    let far = QpInit {
        fast_recovery: keeps,
        ..init(2, QpType::Rc)
    };
    let mut wire = Wire::between([init(1, QpType::Rc), far], Psn::new(0xff_fff0), 0);
    wire.doomed = doomed.map(Vec::from);
    wire.ends[0].modify(Changes {
        timeout: Some(17),
        ..Changes::default()
    });
    wire.ends[0].post(request(0, operation), &[sge(0, PACKETS * MTU)]);
    wire.settle();
    let [near, far] = &mut wire.ends;
    assert_eq!(near.outcomes(), [(0, WcStatus::Success)]);
    assert!(near.machine().bytes(0, PACKETS * MTU) == far.machine().bytes(0, PACKETS * MTU));
    assert_eq!(near.counted(Counter::Timeout), 0);
    wire
}

fn write(keeps: bool, doomed: [&[usize]; 2]) -> usize {
    transfer(Operation::Write(remote(0), None), keeps, doomed).log[0].len() - PACKETS as usize
}

#[test]
fn only_the_lost_packets_of_a_write_are_sent_again() {
    assert_eq!(write(true, [&[], &[]]), 0);
    assert_eq!(write(true, [&[20], &[]]), 1);
    assert_eq!(write(true, [&[20, 23, 60], &[]]), 3);
    assert_eq!(write(true, [&[17, 18, 19, 20, 21, 22, 23], &[]]), 7);
}

#[test]
fn only_the_lost_responses_of_a_read_are_sent_again() {
    let wire = transfer(Operation::Read(remote(0)), true, [&[], &[3, 4, 9, 50]]);
    assert_eq!(wire.log[1].len(), PACKETS as usize + 4);
}

#[test]
fn a_peer_that_keeps_nothing_costs_a_window_for_each_loss() {
    let repeated = write(false, [&[20, 70], &[]]);
    assert!(
        (3..=2 * (WINDOW as usize + 2)).contains(&repeated),
        "{repeated}"
    );
}

#[test]
fn no_one_or_two_losses_wait_for_the_time_out() {
    for operation in [
        Operation::Write(remote(0), None),
        Operation::Read(remote(0)),
    ] {
        for (first, keeps) in (0..PACKETS as usize + 2).flat_map(|at| [(at, true), (at, false)]) {
            for second in [first + 1, first + 5, first + 16, first / 8, first / 16] {
                transfer(operation, keeps, [&[first, second], &[]]);
                transfer(operation, keeps, [&[first], &[second]]);
                transfer(operation, keeps, [&[], &[first, second]]);
            }
        }
    }
}

#[test]
fn what_was_kept_for_a_dead_peer_is_given_up() {
    let mut wire = Wire::new(QpType::Rc);
    wire.doomed[0] = [0].into_iter().chain(2..100).collect();
    wire.ends[0].modify(Changes {
        retry_cnt: Some(6),
        ..Changes::default()
    });
    wire.ends[0].post(
        request(0, Operation::Write(remote(0), None)),
        &[sge(0, 2 * MTU)],
    );
    wire.settle();
    assert_eq!(wire.ends[0].outcomes(), [(0, WcStatus::RetriesExceeded)]);
    assert_eq!(wire.now.0 / Span::secs(1).0, 1);
}

#[test]
fn marks_slow_a_transfer_down_until_they_end() {
    for operation in [
        Operation::Write(remote(0), None),
        Operation::Read(remote(0)),
    ] {
        let mut wire = Wire::new(QpType::Rc);
        let mut duration = |mark| {
            wire.faults.mark = mark;
            wire.ends[0].machine().completions.clear();
            let start = wire.now;
            (0..4)
                .for_each(|id| wire.ends[0].post(request(id, operation), &[sge(0, PACKETS * MTU)]));
            while wire.ends[0].outcomes().len() < 4 {
                assert!(wire.step());
            }
            wire.now.since(start).0
        };
        let (free, marked) = (duration(0), duration(100));
        duration(0);
        assert!(marked > 2 * free && duration(0) == free, "{free} {marked}");
    }
}

#[test]
fn a_request_that_is_held_back_leaves_with_the_next_answer() {
    let mut wire = Wire::new(QpType::Rc);
    let write = |id| request(id, Operation::Write(remote(0), None));
    (0..2).for_each(|id| wire.ends[0].post(write(id), &[]));
    assert!(!wire.ends[0].qp.corks(1) && wire.step());
    let near = &mut wire.ends[0];
    assert!(near.qp.corks(2) && !near.qp.corks(3));
    near.post(write(2), &[]);
    near.deadline = rgni_util::Instant::NEVER;
    wire.settle();
    assert_eq!(wire.ends[0].outcomes().len(), 3);
    assert!(!wire.ends[0].qp.corks(0));
}

#[test]
fn a_long_stream_is_held_back_from_its_second_request_until_it_ends() {
    let mut wire = Wire::new(QpType::Rc);
    // How many of so many posts leave at once.
    let mut uncorked = |posts| {
        let near = &mut wire.ends[0];
        let leaves = |id: &u64| {
            near.post(request(*id, Operation::Write(remote(0), None)), &[]);
            let leaves = !near.qp.corks(4);
            if leaves {
                near.run(wire.now);
            }
            leaves
        };
        let count = (0..posts).filter(leaves).count();
        wire.settle();
        count
    };
    assert_eq!([30, 30, 4, 2, 8, 8].map(&mut uncorked), [4, 1, 1, 1, 4, 4]);
}

/// A requester whose window has shrunk may not get as far as the read again.
#[test]
fn a_repeated_write_is_acknowledged_although_a_read_followed_it() {
    let mut wire = Wire::new(QpType::Rc);
    let [near, far] = &mut wire.ends;
    let operations = [
        Operation::Write(remote(0), None),
        Operation::Read(remote(0)),
    ];
    for operation in operations {
        near.post(request(0, operation), &[sge(0, MTU)]);
    }
    near.run(wire.now);
    let mut answers = |packets: &[Vec<u8>]| {
        for packet in packets {
            far.deliver(packet, wire.now);
        }
        far.run(wire.now);
        let sent = far.outbox.packets.drain(..);
        Vec::from_iter(sent.map(|packet| header_of(&packet).psn.get()))
    };
    let requests = &near.outbox.packets;
    assert_eq!(answers(requests), [101]);
    assert_eq!(answers(&requests[..1]), [100]);
    assert_eq!(answers(requests), [101]);
}

#[test]
fn an_answer_to_a_run_that_left_in_part_counts() {
    let mut wire = Wire::new(QpType::Rc);
    let [near, far] = &mut wire.ends;
    for (id, packets) in [(0, 1), (1, 4)] {
        near.post(
            request(id, Operation::Write(remote(0), None)),
            &[sge(0, packets * MTU)],
        );
    }
    near.outbox.frames_left = Some(3);
    near.run(wire.now);
    far.deliver_all(&near.outbox.packets, wire.now);
    far.run(wire.now);
    assert_eq!(header_of(&far.outbox.packets[0]).psn, Psn::new(102));
    near.deliver_all(&far.outbox.packets, wire.now);
    assert_eq!(near.outcomes(), [(0, WcStatus::Success)]);
}
