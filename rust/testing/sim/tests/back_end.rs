// SPDX-License-Identifier: GPL-2.0

//! The rules of the kernel's back end that need no device: sizes, spare buffers and mailboxes.

use rgni_hal::sizing::DeviceCaps;
use rgni_hal::spares::{SrqSpares, MAX_SPARES};
use rgni_hal::{Address, Atomicity, Destination};
use rgni_mad::{shard_of, MadPacket, Mailbox, Place};
use rgni_sim::for_seeds;
use rgni_util::Random;

#[test]
fn queues_fit_any_device() {
    for_seeds(0..4, |seed| {
        let (mut random, mut usable) = (Random::new(seed), 0);
        let mut any = || random.bits() as u32 >> random.below(32);
        for _ in 0..2000 {
            let caps = DeviceCaps {
                cq_entries: any(),
                send_requests: any(),
                srq_entries: Some(any()).filter(|_| any() % 4 != 0),
                write_sges: any(),
                read_sges: any(),
                reads: any(),
                mr_pages: any(),
                requests_per_work: 1 + any() % 2,
                local_invalidate: true,
                atomics: Atomicity::None,
            };
            let asked = any();
            let Some(it) = caps.limits(asked) else {
                continue;
            };
            usable += 1;
            let entries = it.receives + it.work * caps.requests_per_work;
            assert!(entries <= asked && entries + MAX_SPARES <= caps.cq_entries);
            assert!(caps.completions(&it) <= caps.cq_entries);
            match caps.srq_entries {
                Some(most) => assert!(it.receives + MAX_SPARES < most),
                None => assert!(u32::from(it.window) <= caps.send_requests),
            }
            assert!(it.send_depth * caps.requests_per_work <= caps.send_requests);
            assert!((1..=it.work).contains(&it.send_depth));
            assert!(
                (1..=it.write_sges).contains(&it.read_sges) && it.write_sges <= caps.write_sges
            );
            assert!((1..=caps.reads).contains(&it.reads.into()));
            assert!((1..=caps.mr_pages.min(it.fragments)).contains(&it.mr_pages));
        }
        assert!(usable > 500);
    });
}

/// The SRQ is a device's that swallows a buffer with some of its lost QPs.
#[test]
fn lost_qps_never_leave_the_srq_without_a_buffer() {
    for_seeds(0..50, |seed| {
        let (mut random, mut spares) = (Random::new(seed), SrqSpares::default());
        // The buffers that are newer than all completed ones, those of them that were swallowed,
        // and those that were posted before the last loss.
        let (mut untaken, mut swallowed, mut doubted) = (0u32, 0, 0);
        for _ in 0..200 {
            spares.lent(untaken);
            match random.below(4) {
                0 if !spares.repay(doubted > 0) => untaken += 1,
                1 if untaken > 0 => {
                    // An arrival also brings back the swallowed ones before it.
                    assert!(untaken > swallowed);
                    untaken -= swallowed + 1;
                    (swallowed, doubted) = (0, u32::saturating_sub(doubted, swallowed + 1));
                }
                2 | 3 if untaken > 0 => {
                    swallowed += random.below(2) as u32;
                    let needed = spares.suspect(doubted > 0, untaken.into());
                    doubted = untaken;
                    if needed {
                        spares.borrow();
                        untaken += 1;
                    }
                }
                _ => {}
            }
        }
    });
}

#[test]
fn a_datagram_reaches_its_own_shard_or_one_that_can_refuse_it() {
    let place = Place { device: 1, port: 1 };
    for_seeds(0..200, |seed| {
        let mut random = Random::new(seed);
        let mut below = |bound| random.below(bound) as u32;
        let end = |address, service| Destination {
            address: Address(address),
            service,
        };
        let mut open: Vec<Mailbox> = Vec::new();
        for _ in 0..below(10) {
            let shards = 1 + below(3);
            let mailbox = Mailbox {
                place: Place {
                    port: 1 + below(2),
                    ..place
                },
                destination: end(below(2), below(2)),
                shard: below(shards.into()),
                shards,
            };
            if !open.iter().any(|it| it.collides(&mailbox)) {
                open.push(mailbox);
            }
        }
        let (from, to) = (end(below(1000), 0), end(below(2), below(2)));
        let datagram = MadPacket::connection(from, to, &[]).unwrap().datagram;
        let chosen = Mailbox::choose(open.iter().zip(&open), place, &datagram);
        let here = || open.iter().filter(|it| it.place == place);
        let is_own =
            |it: &&Mailbox| it.destination == to && shard_of(from.address, it.shards) == it.shard;
        assert!(here().filter(is_own).count() <= 1);
        if here().any(|it| it.destination == to) {
            assert_eq!(
                chosen.map(std::ptr::from_ref),
                here().find(is_own).map(std::ptr::from_ref)
            );
        } else {
            let has_address = |it: &Mailbox| it.destination.address == to.address;
            assert_eq!(chosen.map(|it| it.place), here().next().map(|_| place));
            assert_eq!(chosen.is_some_and(has_address), here().any(has_address));
        }
    });
}
