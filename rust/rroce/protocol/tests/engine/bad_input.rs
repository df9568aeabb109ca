// SPDX-License-Identifier: GPL-2.0

//! Hostile packets and hostile queues.

use crate::end::*;
use crate::link::Wire;
use rgni_roce::packet::{Body, Header, Range};
use rgni_roce::*;
use rgni_sim::{for_seeds, Dice};
use rgni_util::{Instant, Random};

const QP_TYPES: [QpType; 3] = [QpType::Rc, QpType::Uc, QpType::Ud];

fn header(body: Body) -> Header {
    Header {
        qp_type: QpType::Rc,
        solicited: false,
        partition: DEFAULT_PKEY,
        destination: 2,
        wants_ack: true,
        psn: Psn::new(100),
        body,
    }
}

/// Whether the packet changes memory.
fn lands(from: u8, header: &Header, payload: &[u8]) -> bool {
    let mut end = End::new(init(2, QpType::Rc), Psn::new(100));
    let before = end.machine().memory.clone();
    end.deliver(
        &wrap(&path(from, 2), &transport(header, payload)),
        Instant(1),
    );
    end.machine().memory != before
}

#[test]
fn only_the_peer_in_the_partition_is_served() {
    let range = Some(Range {
        remote: remote(0),
        length: 4,
    });
    let write = header(Body::Write {
        range,
        last: true,
        immediate: None,
    });
    assert!(lands(1, &write, &[0; 4]));
    assert!(lands(
        1,
        &Header {
            partition: 0x7fff,
            ..write
        },
        &[0; 4]
    ));
    assert!(!lands(3, &write, &[0; 4]));
    assert!(!lands(1, &write, &[0; 5]));
    assert!(!lands(1, &write, &[0; 3]));
    assert!(!lands(
        1,
        &Header {
            partition: 0xfffe,
            ..write
        },
        &[0; 4]
    ));
    assert!(!lands(
        1,
        &Header {
            qp_type: QpType::Uc,
            ..write
        },
        &[0; 4]
    ));
    assert!(!lands(
        1,
        &Header {
            psn: Psn::new(99),
            ..write
        },
        &[0; 4]
    ));
    assert!(!lands(
        1,
        &Header {
            psn: Psn::new(101),
            ..write
        },
        &[0; 4]
    ));
}

#[test]
fn a_packet_after_a_gap_is_kept_only_if_it_fits_the_path() {
    for (length, kept) in [(MTU, true), (MTU + 4, false)] {
        let mut end = End::new(init(2, QpType::Rc), Psn::new(100));
        let range = Some(Range {
            remote: remote(0),
            length,
        });
        let mut write = header(Body::Write {
            range,
            last: true,
            immediate: None,
        });
        write.psn = Psn::new(101);
        let payload = vec![0; length as usize];
        end.deliver(&wrap(&path(1, 2), &transport(&write, &payload)), Instant(1));
        end.run(Instant(1));
        // What is kept has a time to expire.
        assert_eq!(end.deadline != Instant::NEVER, kept);
    }
}

#[test]
fn a_damaged_packet_does_not_bring_another_qps_packets_with_it() {
    let mut end = End::new(init(2, QpType::Rc), Psn::new(100));
    let mut other = header(Body::Congestion);
    other.destination = 3;
    let sound = wrap(&path(1, 2), &transport(&other, &[]));
    let mut damaged = sound.clone();
    damaged[28 + 7] = 2;
    let mut intake = Intake::new(&mut end.qp, &end.host, Default::default(), crc, Instant(1));
    assert!(intake.take(&damaged, &[]) && !intake.take(&sound, &[]));
    intake.finish();
    assert_eq!(
        [Counter::BadIcrc, Counter::Congestion].map(|it| end.counted(it)),
        [1, 0]
    );
}

#[test]
fn an_atomic_write_has_eight_bytes() {
    let write = header(Body::AtomicWrite(Range {
        remote: remote(0),
        length: 8,
    }));
    for size in 0..=16 {
        assert_eq!(lands(1, &write, &vec![0; size]), size == 8);
    }
}

#[test]
fn a_program_cannot_register_memory_through_its_queue() {
    let mut end = End::new(
        QpInit {
            privileged: false,
            ..init(1, QpType::Rc)
        },
        Psn::new(0),
    );
    let range = MrRange {
        key: 0x9900,
        access: Access::REMOTE,
        start: 0,
        length: u64::MAX,
    };
    end.post(request(0, Operation::Register(range)), &[]);
    end.run(Instant(1));
    assert_eq!(end.outcomes(), [(0, WcStatus::LocalOperation)]);
}

fn spoil(dice: &mut Random, bytes: &mut [u8], reach: usize) {
    for _ in 0..dice.within(1..=3) {
        let (index, any) = (
            dice.below(bytes.len().min(reach) as u64) as usize,
            dice.bits() as u8,
        );
        bytes[index] = dice.pick(&[0, 0xff, any, any & 0x1f, bytes[index].wrapping_add(1)]);
    }
}

/// Spoils real traffic and real requests, so that the damage reaches deep states.
fn fuzz(seed: u64) {
    let mut dice = Random::new(seed);
    let mut wire = Wire::seeded(dice.pick(&QP_TYPES), Psn::new(dice.bits() as u32), seed);
    let guards = |end: &mut End| {
        let memory = &end.machine().memory;
        [memory[..GUARD].to_vec(), memory[MEMORY - GUARD..].to_vec()]
    };
    let before = wire.ends.each_mut().map(guards);
    let (requests, hostile_queues) = (12, dice.chance(40));
    for _ in 0..requests {
        let (length, there) = (
            dice.within(0..=3 * MTU),
            remote(dice.pick(&[0, (MEMORY - 2 * GUARD) as u32 - 3 * MTU])),
        );
        let operation = dice.pick(&[
            Operation::Send(Extra::None),
            Operation::Write(there, Some([0; 4])),
            Operation::Read(there),
            Operation::Atomic(there, Atomic::FetchAdd(1)),
        ]);
        for end in &mut wire.ends {
            end.post_receive(0, &[sge(0, 4 * MTU)]);
            end.post(request(0, operation), &[sge(0, length)]);
            if hostile_queues {
                spoil(
                    &mut dice,
                    end.machine().sends.back_mut().unwrap(),
                    usize::MAX,
                );
                spoil(
                    &mut dice,
                    end.machine().receives.back_mut().unwrap(),
                    usize::MAX,
                );
            }
        }
        wire.step();
        let from = dice.within(0..=1) as usize;
        if let Some(header) = wire.log[from].last() {
            let size = dice.pick(&[0, 8, MTU, length]) as usize;
            let mut bytes = transport(header, &vec![0; size]);
            spoil(&mut dice, &mut bytes, 40);
            if dice.chance(10) {
                bytes.truncate(dice.below(44) as usize);
            }
            wire.ends[1 - from].deliver(
                &wrap(&path(from as u8 + 1, 2 - from as u8), &bytes),
                wire.now,
            );
        }
    }
    (0..200).for_each(|_| _ = wire.step());
    wire.ends.iter_mut().for_each(|end| end.enter(State::Error));
    wire.settle();
    assert_eq!(wire.ends.each_mut().map(guards), before);
    for end in &mut wire.ends {
        let machine = end.machine();
        let receives = machine
            .completions
            .iter()
            .filter(|done| done.kind.is_receive())
            .count();
        assert!(machine.sends.is_empty() && machine.completions.len() - receives <= requests);
        assert_eq!(receives, requests);
    }
}

#[test]
fn damage_stays_within_the_region_and_every_request_ends() {
    for_seeds(0..1500, fuzz);
}

#[test]
#[ignore = "long"]
fn much_more_damage() {
    for_seeds(1500..100_000, fuzz);
}
