// SPDX-License-Identifier: GPL-2.0

//! What two ends agree on, what each extension gains, and what becomes of a path that drops some.

use crate::cable::contents;
use crate::end::*;
use crate::link::{Route, Wire};
use rgni_roce::extension::Offer;
use rgni_roce::packet::Body;
use rgni_roce::*;
use rgni_util::Span;

const SEND: Operation = Operation::Send(Extra::None);
const LONG: u32 = 400 * MTU;
/// The frames of such a message, if each has 600 bytes with two BTHs.
const FULL_FRAMES: usize = LONG as usize / 576;

fn bulk() -> [Operation; 2] {
    [
        Operation::Write(remote(0), None),
        Operation::Read(remote(0)),
    ]
}

fn connect(extensions: [Extensions; 2], uso: Uso) -> Wire {
    let init = |number: u32| QpInit {
        extensions: extensions[number as usize - 1],
        uso,
        window: 128,
        ..init(number, QpType::Rc)
    };
    let mut wire = Wire::between([1, 2].map(init), Psn::new(0xff_ff00), 0);
    for end in &mut wire.ends {
        end.modify(Changes {
            timeout: Some(14),
            ..Changes::default()
        });
    }
    wire
}

/// Moves a message of fresh bytes, and checks them. Returns the frames that its sender took.
fn transfer(wire: &mut Wire, operation: Operation) -> usize {
    let from = usize::from(!operation.is_push());
    let (before, stamp) = (wire.frames[from], wire.now.0 as usize);
    for (index, byte) in wire.ends[from]
        .machine()
        .bytes(0, LONG)
        .iter_mut()
        .enumerate()
    {
        *byte = ((index + stamp) % 253) as u8;
    }
    wire.ends[0].post(request(0, operation), &[sge(0, LONG)]);
    while wire.ends[0].machine().completions.is_empty() {
        assert!(wire.step());
    }
    let [near, far] = &mut wire.ends;
    assert_eq!(
        near.machine().completions.remove(0).status,
        WcStatus::Success
    );
    assert!(near.machine().bytes(0, LONG) == far.machine().bytes(0, LONG));
    wire.frames[from] - before
}

fn extended(extensions: Extensions, operation: Operation) -> Wire {
    let mut wire = connect([extensions; 2], Uso::Agreed);
    transfer(&mut wire, operation);
    transfer(&mut wire, operation);
    wire
}

fn wait(wire: &mut Wire, span: Span) {
    wire.settle();
    wire.now = wire.now.after(span);
}

fn is_records(packet: &[u8]) -> bool {
    packet[28] == 0xc0
}

#[test]
fn a_long_message_fills_its_frames_and_is_placed_in_runs() {
    for operation in bulk() {
        let (mut wire, to) = (
            extended(Extensions::ALL, operation),
            usize::from(operation.is_push()),
        );
        wire.ends[to].machine().writes = 0;
        let frames = transfer(&mut wire, operation);
        assert!(
            (FULL_FRAMES..FULL_FRAMES + 12).contains(&frames),
            "{frames}"
        );
        assert!(wire.ends[to].machine().writes < frames / 5);
        assert!(wire.ends[1 - to].outbox.segments > FULL_FRAMES);
    }
}

#[test]
fn a_peer_that_has_not_agreed_gets_plain_roce() {
    let is_offer: fn(&[u8]) -> bool = |packet| contents(packet)[0].0.qp_type == QpType::Ud;
    let nothing: fn(&[u8]) -> bool = |_| false;
    for (theirs, drops, offers) in [
        (Extensions::NONE, nothing, 1),
        (Extensions::ALL, is_offer, 4),
    ] {
        let mut wire = connect([Extensions::ALL, theirs], Uso::Agreed);
        wire.drops = drops;
        for operation in bulk().repeat(4) {
            transfer(&mut wire, operation);
            wait(&mut wire, Span::secs(1));
        }
        assert_eq!(
            wire.log[0]
                .iter()
                .filter(|it| it.qp_type == QpType::Ud)
                .count(),
            offers
        );
        for end in &mut wire.ends {
            assert_eq!(
                (end.counted(Counter::SentRecords), end.outbox.segments),
                (0, 0)
            );
        }
    }
}

#[test]
fn an_answer_counts_only_from_the_peer_and_in_a_known_version() {
    // What is changed: nothing, the status as any Linux node sets it, the version, the peer's QP.
    for (at, value, agreed) in [(200, 0, 1), (5, 0x0c, 0), (40, 2, 0), (15, 9, 0)] {
        let mut wire = connect([Extensions::ALL; 2], Uso::Agreed);
        wire.drops = |packet| contents(packet)[0].0.qp_type == QpType::Ud;
        transfer(&mut wire, bulk()[0]);
        let answer = Offer {
            is_answer: true,
            from: 2,
            to: 1,
            extensions: Extensions(0xff),
        };
        let mut mad = answer.emit().unwrap();
        mad[at] = value;
        for from in [3, 2] {
            assert_eq!(wire.ends[0].counted(Counter::Agreed), 0);
            wire.ends[0].deliver(
                &wrap(&path(from, 1), &transport(&Offer::HEADER, &mad)),
                wire.now,
            );
        }
        assert_eq!(wire.ends[0].counted(Counter::Agreed), agreed);
    }
}

#[test]
fn records_are_refused_after_a_reset() {
    let mut wire = extended(Extensions::ALL, bulk()[0]);
    let attributes = wire.ends[1].qp.attributes();
    wire.ends[1].enter(State::Reset);
    wire.ends[1].modify(Changes {
        state: Some(State::ReadyToReceive),
        access: Some(attributes.access),
        path: Some(attributes.path),
        dest_qpn: Some(1),
        rq_psn: Some(attributes.rq_psn),
        ..Changes::default()
    });
    transfer(&mut wire, bulk()[0]);
    assert!(wire.ends[1].counted(Counter::Malformed) > 0);
}

type Switch = fn(&mut Wire, bool);

/// Ways to lose a kind of frame, and the frames that a message takes once that is known.
fn black_holes() -> [(Switch, usize); 3] {
    [
        (
            |wire, on| wire.drops = if on { |it| it.len() > 400 } else { |_| false },
            400,
        ),
        (
            |wire, on| wire.drops = if on { is_records } else { |_| false },
            400,
        ),
        (
            |wire, on| {
                wire.ends
                    .iter_mut()
                    .for_each(|end| end.outbox.repeats_ids = on)
            },
            FULL_FRAMES,
        ),
    ]
}

#[test]
fn a_kind_of_frame_that_never_passes_carries_no_data() {
    for (operation, (set, _)) in bulk()
        .into_iter()
        .flat_map(|it| black_holes().map(|hole| (it, hole)))
    {
        let mut wire = connect([Extensions::ALL; 2], Uso::Agreed);
        set(&mut wire, true);
        for _ in 0..8 {
            transfer(&mut wire, operation);
            wait(&mut wire, Span::millis(100));
        }
        assert_eq!(wire.ends[0].counted(Counter::Retransmitted), 0);
    }
}

#[test]
fn a_path_that_starts_to_drop_a_kind_of_frame_loses_no_data_and_is_tried_again() {
    for (operation, (set, frames)) in bulk()
        .into_iter()
        .flat_map(|it| black_holes().map(|hole| (it, hole)))
    {
        let (mut wire, from) = (
            extended(Extensions::ALL, operation),
            usize::from(!operation.is_push()),
        );
        set(&mut wire, true);
        let start = wire.now;
        while wire.ends[from].counted(Counter::Fallback) == 0 {
            transfer(&mut wire, operation);
            assert!(wire.now.since(start) < Span::millis(500));
        }
        transfer(&mut wire, operation);
        let repeated = wire.ends[0].counted(Counter::Retransmitted);
        assert!((frames..frames + 16).contains(&transfer(&mut wire, operation)));
        assert_eq!(wire.ends[0].counted(Counter::Retransmitted), repeated);
        assert!(wire.ends[0].counted(Counter::Timeout) <= 1);

        set(&mut wire, false);
        wait(&mut wire, Span::secs(2));
        transfer(&mut wire, operation);
        let segments = wire.ends[from].outbox.segments;
        assert!(transfer(&mut wire, operation) < FULL_FRAMES + 12);
        assert!(wire.ends[from].outbox.segments > segments + FULL_FRAMES / 2);
    }
}

#[test]
fn uso_towards_any_peer_ends_with_a_loss() {
    for operation in bulk() {
        let (mut wire, from) = (
            connect([Extensions::NONE; 2], Uso::Always),
            usize::from(!operation.is_push()),
        );
        wait(&mut wire, Span::secs(1));
        transfer(&mut wire, operation);
        assert!(wire.ends[from].outbox.segments > 200);
        wire.ends[from].outbox.repeats_ids = true;
        transfer(&mut wire, operation);
        assert_eq!(wire.ends[from].counted(Counter::Fallback), 1);
        assert_eq!(transfer(&mut wire, operation), 400);
    }
}

/// Each end sends when the other's message has come, a little later.
fn ping_pong(wire: &mut Wire, rounds: usize) {
    for from in [0, 1].repeat(rounds) {
        wire.ends[1 - from].post_receive(1, &[sge(0, 64)]);
        wire.ends[from].post(request(0, SEND), &[sge(0, 64)]);
        while !wire.ends[1 - from]
            .outcomes()
            .contains(&(1, WcStatus::Success))
        {
            assert!(wire.step());
        }
        wire.ends[1 - from].machine().completions.clear();
        wire.now = wire.now.after(Span(20));
    }
}

#[test]
fn a_reply_carries_the_ack_and_a_missing_one_delays_it_briefly() {
    for (extensions, frames) in [
        (Extensions::ACK_IN_REPLY, 100),
        (Extensions::FULL_FRAMES, 200),
    ] {
        let mut wire = connect([extensions; 2], Uso::Agreed);
        ping_pong(&mut wire, 100);
        let before = wire.frames;
        ping_pong(&mut wire, 100);
        assert_eq!(
            [0, 1].map(|end| wire.frames[end] - before[end]),
            [frames; 2]
        );

        let round_trips = [(); 8].map(|()| {
            let start = wire.now;
            wire.ends[1].post_receive(1, &[sge(0, 64)]);
            wire.ends[0].post(request(7, SEND), &[sge(0, 64)]);
            while wire.ends[0]
                .machine()
                .completions
                .pop()
                .is_none_or(|it| it.id != 7)
            {
                assert!(wire.step());
            }
            wire.now.since(start).0
        });
        assert!(round_trips.iter().all(|it| *it <= 300) && round_trips[4..] == [100; 4]);
    }
}

#[test]
fn short_messages_share_a_frame() {
    let mut wire = extended(Extensions::FULL_FRAMES, bulk()[0]);
    let before = wire.frames[0];
    (0..12).for_each(|id| wire.ends[0].post(request(id, bulk()[0]), &[sge(0, 61)]));
    wire.settle();
    assert_eq!(
        (wire.ends[0].outcomes().len(), wire.frames[0] - before),
        (12, 2)
    );
}

#[test]
fn all_gaps_of_a_window_are_repaired_in_one_round_trip() {
    let time_of = |extensions, gaps: &[usize]| {
        let mut wire = extended(extensions, bulk()[0]);
        wire.route = Route {
            latency: 500,
            ..wire.route
        };
        transfer(&mut wire, bulk()[0]);
        wire.doomed[0] = Vec::from_iter(gaps.iter().map(|gap| wire.frames[0] + gap));
        let (start, repeated) = (wire.now, wire.ends[0].counted(Counter::Retransmitted));
        transfer(&mut wire, bulk()[0]);
        let repeated = wire.ends[0].counted(Counter::Retransmitted) - repeated;
        (wire.now.since(start).0 / 1000, repeated)
    };
    let gaps = [10, 45, 46, 47, 80, 115];
    let (whole, _) = time_of(Extensions::SELECTIVE_REPEAT, &[]);
    let (with, repeated) = time_of(Extensions::SELECTIVE_REPEAT, &gaps);
    let (without, _) = time_of(Extensions::NONE, &gaps);
    assert!(
        with <= whole + 1 && without >= whole + 4,
        "{whole} {with} {without}"
    );
    assert_eq!(repeated, 6);
}

#[test]
fn a_record_that_is_out_of_place_changes_nothing() {
    let mut wire = extended(Extensions::ALL, bulk()[0]);
    wire.settle();
    wire.ends[0].post_inline(request(0, bulk()[0]), &[0xaa; 8]);
    wire.ends[0].run(wire.now);
    let frame = wire.ends[0].outbox.packets.remove(0);
    assert!(
        is_records(&frame)
            && matches!(contents(&frame)[..], [(header, 8)] if header.body != Body::Records)
    );
    let before = wire.ends[1].machine().memory.clone();
    // In the record: another service, a frame, a size too short and too long, and two offsets.
    for (at, value) in [(0, 0x2a), (0, 0xc0), (3, 8), (3, 40), (6, 1), (7, 4)] {
        let mut transport = frame[28..frame.len() - 4].to_vec();
        transport[12 + at] = value;
        wire.ends[1].deliver(&wrap(&path(1, 2), &transport), wire.now);
        assert!(wire.ends[1].machine().memory == before, "{at} {value}");
    }
    assert_eq!(wire.ends[1].counted(Counter::Malformed), 5);
    wire.ends[1].deliver(&frame, wire.now);
    assert_eq!(wire.ends[1].machine().bytes(0, 8), [0xaa; 8]);
}
