// SPDX-License-Identifier: GPL-2.0

//! Random requests over a faulty link, against a model of both memories.

use crate::end::*;
use crate::link::{Faults, Wire};
use rgni_roce::packet::{Body, Syndrome};
use rgni_roce::*;
use rgni_sim::{for_seeds, Dice};
use rgni_util::Random;

/// Each request has this much of its own on both sides, so its result is known.
const LOT: u32 = 2560;
const REQUESTS: u32 = 24;
const COUNTER: u32 = 2 * REQUESTS * LOT;

fn split(dice: &mut Random, offset: u32, length: u32) -> [Sge; 3] {
    let cut = dice.within(0..=length);
    [
        sge(offset, cut),
        Sge::default(),
        sge(offset + cut, length - cut),
    ]
}

/// What the ends must look like in the end.
struct Model {
    memory: [Vec<u8>; 2],
    sends: [Vec<Completion>; 2],
    receives: [Vec<Completion>; 2],
    /// The receives, which are posted late.
    unposted: [Vec<(u64, [Sge; 3])>; 2],
}

impl Model {
    fn bytes(&mut self, end: usize, offset: u32, length: u32) -> &mut [u8] {
        &mut self.memory[end][GUARD + offset as usize..][..length as usize]
    }

    fn copy(&mut self, from: usize, offset: u32, length: u32) {
        let bytes = self.bytes(from, offset, length).to_vec();
        self.bytes(1 - from, offset, length).copy_from_slice(&bytes);
    }

    fn post(&mut self, dice: &mut Random, wire: &mut Wire, near: usize, index: u32) {
        let (far, id, offset) = (1 - near, index.into(), (2 * index + near as u32) * LOT);
        let any = dice.within(0..=LOT);
        let mut length = dice.pick(&[0, 1, MTU - 1, MTU, MTU + 1, LOT, any, any]);
        let (there, immediate) = (remote(offset), index.to_le_bytes());
        let operation = dice.pick(&[
            Operation::Send(Extra::None),
            Operation::Send(Extra::Immediate(immediate)),
            Operation::Write(there, None),
            Operation::Write(there, Some(immediate)),
            Operation::Read(there),
            Operation::Read(there),
            Operation::Atomic(remote(COUNTER), Atomic::FetchAdd(3)),
            Operation::AtomicWrite(there),
            Operation::Flush {
                remote: there,
                length,
                selector: 1,
            },
            Operation::Register(MrRange {
                key: 0x10000 + (index << 8),
                access: Access(0),
                start: 0,
                length: 0,
            }),
        ]);
        let mut received = None;
        match operation {
            Operation::Send(extra) => {
                self.copy(near, offset, length);
                received = Some((WcOpcode::Receive, extra));
            }
            Operation::Write(_, immediate) => {
                self.copy(near, offset, length);
                received = immediate
                    .map(|bytes| (WcOpcode::ReceiveWriteImmediate, Extra::Immediate(bytes)));
            }
            Operation::Read(_) => self.copy(far, offset, length),
            Operation::Atomic(..) => {
                length = 8;
                let old = u64::from_ne_bytes(self.bytes(far, COUNTER, 8).try_into().unwrap());
                self.bytes(far, COUNTER, 8)
                    .copy_from_slice(&old.wrapping_add(3).to_ne_bytes());
                self.bytes(near, offset, 8)
                    .copy_from_slice(&old.to_ne_bytes());
            }
            Operation::AtomicWrite(_) => {
                length = 8;
                self.copy(near, offset, 8);
            }
            _ => length = 0,
        }
        if let Some((kind, extra)) = received {
            self.receives[far].push(Completion {
                extra,
                ..Completion::new(id, WcStatus::Success, kind, length)
            });
            self.unposted[far].insert(0, (id, split(dice, offset, LOT)));
        }

        let request = Request {
            fence: dice.chance(10),
            signalled: dice.chance(70),
            ..request(id, operation)
        };
        if request.signalled {
            self.sends[near].push(Completion::new(
                id,
                WcStatus::Success,
                operation.kind(),
                length,
            ));
        }
        let short = operation.is_push() && length as usize <= ROOM;
        if matches!(operation, Operation::AtomicWrite(_)) || (short && dice.chance(50)) {
            wire.ends[near].post_inline(request, self.bytes(near, offset, length));
        } else {
            wire.ends[near].post(request, &split(dice, offset, length));
        }
    }
}

fn exchange(seed: u64, faults: Faults) -> Wire {
    let mut dice = Random::new(seed);
    // Most runs cross the wrap.
    let psn = Psn::new(0u32.wrapping_sub(dice.within(0..=100)));
    let mut wire = Wire::seeded(QpType::Rc, psn, seed);
    wire.faults = faults;
    let mut model = Model {
        memory: [0, 1].map(|end| wire.ends[end].machine().memory.clone()),
        sends: Default::default(),
        receives: Default::default(),
        unposted: Default::default(),
    };
    for index in 0..REQUESTS {
        for near in 0..2 {
            model.post(&mut dice, &mut wire, near, index);
            for _ in 0..dice.pick(&[0, 0, 1, 6]) {
                wire.step();
            }
            while let Some((id, list)) = dice
                .chance(60)
                .then(|| model.unposted[near].pop())
                .flatten()
            {
                wire.ends[near].post_receive(id, &list);
            }
        }
    }
    for (end, unposted) in wire.ends.iter_mut().zip(&model.unposted) {
        unposted
            .iter()
            .rev()
            .for_each(|(id, list)| end.post_receive(*id, list));
    }
    wire.settle();

    for (index, end) in wire.ends.iter_mut().enumerate() {
        let machine = end.machine();
        let (receives, sends): (Vec<_>, Vec<_>) = machine
            .completions
            .iter()
            .copied()
            .partition(|done| done.kind.is_receive());
        assert_eq!(sends, model.sends[index]);
        assert_eq!(receives, model.receives[index]);
        assert!(machine.sends.is_empty() && machine.events.is_empty());
        assert!(
            machine.memory == model.memory[index],
            "the memory of end {index}"
        );
    }
    wire.assert_no_ack_within_a_read();
    for (requests, answers) in [(&wire.log[0], &wire.log[1]), (&wire.log[1], &wire.log[0])] {
        for ack in answers {
            if matches!(
                ack.body,
                Body::Acknowledge {
                    syndrome: Syndrome::Ack,
                    ..
                }
            ) {
                let is_named = |it: &&packet::Header| match it.body {
                    Body::Read(range) => ack.psn.since(it.psn) < range.length.div_ceil(MTU).max(1),
                    Body::Atomic(..) | Body::AtomicWrite(_) | Body::Flush { .. } => {
                        ack.psn == it.psn
                    }
                    _ => false,
                };
                assert_eq!(requests.iter().find(is_named), None, "an ACK names it");
            }
        }
    }
    wire
}

const BAD: Faults = Faults {
    loss: 4,
    repeat: 5,
    delay: 5,
    corrupt: 1,
    busy: 10,
    mark: 2,
    crowded: 5,
    starved: 5,
};

#[test]
fn a_clean_link_needs_no_time_out() {
    for_seeds(0..100, |seed| {
        for end in &mut exchange(
            seed,
            Faults {
                busy: 10,
                mark: 20,
                crowded: 10,
                ..Faults::default()
            },
        )
        .ends
        {
            assert_eq!(end.counted(Counter::Timeout), 0);
        }
    });
}

#[test]
fn each_request_takes_effect_once_over_a_bad_link() {
    let kinds = [
        Counter::Timeout,
        Counter::SequenceNak,
        Counter::RnrNak,
        Counter::Duplicate,
        Counter::Busy,
        Counter::Probe,
        Counter::Congestion,
        Counter::SentRecords,
        Counter::Sack,
        Counter::Fallback,
    ];
    let mut seen = [0; 10];
    for_seeds(0..300, |seed| {
        let mut wire = exchange(seed, BAD);
        seen.iter_mut()
            .zip(kinds)
            .for_each(|(sum, kind)| *sum += wire.ends[0].counted(kind));
    });
    assert!(!seen.contains(&0), "{kinds:?}: {seen:?}");
}

#[test]
#[ignore = "long"]
fn many_more_bad_links() {
    for_seeds(300..20_000, |seed| drop(exchange(seed, BAD)));
}

#[test]
fn an_unreliable_message_arrives_whole_or_not_at_all() {
    let mut lost = 0;
    for_seeds(0..100, |seed| {
        let mut wire = Wire::seeded(QpType::Uc, Psn::new(0xff_fff0), seed);
        wire.faults = BAD;
        for index in 0..REQUESTS {
            let send = Operation::Send(Extra::Immediate(index.to_le_bytes()));
            wire.ends[0].post(
                request(index.into(), send),
                &[sge(index * LOT, 3 * MTU + 1)],
            );
            wire.ends[1].post_receive(index.into(), &[sge(index * LOT, LOT)]);
        }
        wire.settle();
        let [near, far] = &mut wire.ends;
        assert!(near
            .outcomes()
            .into_iter()
            .eq((0..REQUESTS).map(|id| (id.into(), WcStatus::Success))));
        for (slot, done) in (0..).zip(far.machine().completions.clone()) {
            let Extra::Immediate(index) = done.extra else {
                panic!("{done:?}")
            };
            assert_eq!(
                (done.id, done.status, done.length),
                (slot.into(), WcStatus::Success, 3 * MTU + 1)
            );
            let sent = near
                .machine()
                .bytes(u32::from_le_bytes(index) * LOT, done.length);
            assert_eq!(far.machine().bytes(slot * LOT, done.length), sent);
        }
        lost += far.machine().receives.len();
    });
    assert!(lost > 0);
}
