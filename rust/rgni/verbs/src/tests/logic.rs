// SPDX-License-Identifier: GPL-2.0

//! The parts that need no device.

use kernel::prelude::*;
use rgni_hal::spares::{SrqSpares, MAX_SPARES};
use rgni_hal::{Address, Datagram, Destination};
use rgni_mad::routes::{LookupEnd, Routes, MAX_LOOKUPS, MAX_RETRY_LOOKUPS};
use rgni_mad::{shard_of, MadPacket, Mailbox, Place};
use rgni_util::Instant;

use crate::mad_sender::{is_deaf, Echo};
use crate::platform::{Kernel, Plain};

const PLACE: Place = Place { device: 1, port: 1 };

fn end(address: u32, service: u32) -> Destination {
    let address = Address(address);
    Destination { address, service }
}

fn datagram(from: u32, to: Destination) -> Result<Datagram> {
    Ok(MadPacket::connection(end(from, 1), to, &[])
        .ok_or(EINVAL)?
        .datagram)
}

fn mailbox(destination: Destination, shard: u32, shards: u32) -> Mailbox {
    Mailbox {
        place: PLACE,
        destination,
        shard,
        shards,
    }
}

fn peer_in(shard: u32, shards: u32) -> Result<u32> {
    (1..100)
        .find(|&peer| shard_of(Address(peer), shards) == shard)
        .ok_or(ENOENT)
}

#[kernel::macros::kunit_tests(rgni_verbs_logic)]
mod cases {
    use super::*;

    #[test]
    fn shards_share_a_subnet_evenly() {
        for stride in [1, 2, 4, 256] {
            let mut counts = [0; 4];
            for host in 0..256 {
                counts[shard_of(Address(0x0a00_0000 + host * stride), 4) as usize] += 1;
            }
            assert!(counts.iter().all(|count| (56..=72).contains(count)));
        }
    }

    #[test]
    fn datagram_goes_to_the_shard_of_its_sender() -> Result {
        let to = end(9, 1);
        let boxes = [
            mailbox(to, 0, 3),
            mailbox(to, 1, 3),
            mailbox(end(9, 2), 0, 1),
        ];
        // Shard 2 is closed, and no other may answer for it.
        for shard in 0..3 {
            let datagram = datagram(peer_in(shard, 3)?, to)?;
            let chosen = Mailbox::choose(boxes.iter().zip(0..), PLACE, &datagram);
            assert!(chosen == (shard < 2).then_some(shard));
        }
        Ok(())
    }

    #[test]
    fn datagram_for_nobody_goes_to_its_address_on_its_port() -> Result {
        let boxes = [mailbox(end(9, 1), 0, 1), mailbox(end(8, 1), 0, 1)];
        let stray = datagram(1, end(9, 7))?;
        let chosen = |place| Mailbox::choose(boxes.iter().zip(0..), place, &stray);
        assert!(chosen(Place { port: 2, ..PLACE }).is_none() && chosen(PLACE) == Some(0));
        Ok(())
    }

    #[test]
    fn only_echoes_that_had_a_path_count_against_a_port() {
        let verdict = |unsent, lost| {
            let (unsent, lost) = (
                (0..unsent).map(|_| Echo::NoPath),
                (0..lost).map(|_| Echo::Lost),
            );
            let mut echoes = Iterator::chain(unsent, lost);
            is_deaf(|| Ok(echoes.next().unwrap_or(Echo::Heard)))
        };
        assert!(verdict(49, 1) == Ok(false) && verdict(100, 49) == Ok(false));
        assert!(verdict(0, 50) == Ok(true) && verdict(100, 50) == Ok(true));
        assert!(verdict(u32::MAX, 0) == Ok(false));
    }

    #[test]
    fn spares_are_bounded_and_paid_back() {
        let mut spares = SrqSpares::default();
        assert!(!spares.suspect(false, 2));
        for posted in 2..2 + MAX_SPARES {
            assert!(spares.suspect(true, posted.into()));
            spares.borrow();
        }
        assert!(!spares.suspect(true, (2 + MAX_SPARES).into()));
        assert!(!spares.repay(true) && spares.lent(2 + MAX_SPARES) == 2);
        assert!((0..MAX_SPARES).all(|_| spares.repay(false)) && !spares.repay(false));
    }

    #[test]
    fn dead_peers_neither_fill_the_table_nor_count_as_a_shortage() {
        let (mut routes, now) = (Routes::<Kernel<Plain>, ()>::default(), Instant(0));
        let dead = || (0..MAX_LOOKUPS).map(Address);
        for address in dead() {
            assert!(routes.path(address, now).is_ok() && routes.next_lookup() == Some(address));
            routes.lookup_ended(address, LookupEnd::NotFound, now);
        }
        assert!(dead().all(|address| routes.path(address, now) == Ok(None)));
        let fresh = (MAX_LOOKUPS..).take_while(|&it| routes.path(Address(it), now).is_ok());
        assert!(fresh.count() as u32 == MAX_LOOKUPS - MAX_RETRY_LOOKUPS);
    }
}
