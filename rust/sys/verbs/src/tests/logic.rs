// SPDX-License-Identifier: GPL-2.0

//! The parts that need no device.

use super::fixture::Bell;
use crate::{
    device::{DeviceKey, PortKey},
    envelope,
    hal::stock::{Stock, SPARES},
    mailbox::{dispatch, Label, Mailbox, CAPACITY},
    shard_of,
    signals::Signals,
};
use kernel::{prelude::*, sync::Arc};
use rgni_hal::{Address, Datagram, Destination};

const PORT: PortKey = PortKey {
    device: DeviceKey(1),
    number: 1,
};

fn end(address: u32, service: u32) -> Destination {
    let address = Address(address);
    Destination { address, service }
}

fn datagram(from: u32, to: Destination, payload: &[u8]) -> Result<Datagram> {
    envelope::datagram(end(from, 0x0506_0708), to, payload).ok_or(EINVAL)
}

fn mailbox(destination: Destination, shard: u32, shards: u32) -> Result<Arc<Mailbox>> {
    let label = Label {
        port: PORT,
        ifindex: 1,
        destination,
        shard,
        shards,
    };
    Mailbox::new(label, Signals::new(Bell::new()?)?)
}

fn peer_in(shard: u32, shards: u32) -> Result<u32> {
    (1..100)
        .find(|&peer| shard_of(Address(peer), shards) == shard)
        .ok_or(ENOENT)
}

fn stock_of(buffers: u32) -> Stock {
    let mut stock = Stock::default();
    (0..buffers).for_each(|_| stock.posted());
    stock
}

#[kernel::macros::kunit_tests(rgni_verbs_logic)]
mod cases {
    use super::*;

    #[test]
    fn envelope_has_its_documented_layout() -> Result {
        let sent = datagram(0x0102_0304, end(0x090a_0b0c, 0x0d0e_0f10), b"hi")?;
        let mut expected = [0; 256];
        expected[..4].copy_from_slice(&[1, 0x47, 1, 3]);
        expected[17] = 0x10;
        expected[37..42].copy_from_slice(&[0x02, 0x67, 0x6e, 1, 2]);
        expected[44..60].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]);
        expected[60..62].copy_from_slice(b"hi");
        assert!(envelope::emit(&sent) == expected);
        let parsed = envelope::parse(&expected).ok_or(EINVAL)?;
        assert!((parsed.from, parsed.to, parsed.payload()) == (sent.from, sent.to, b"hi"));
        Ok(())
    }

    #[test]
    fn foreign_and_overlong_envelopes_are_dropped() -> Result {
        let good = envelope::emit(&datagram(1, end(2, 3), &[7; 128])?);
        assert!(envelope::parse(&good).is_some());
        for at in [0, 1, 2, 3, 16, 17, 37, 38, 39, 40, 41] {
            let mut bad = good;
            bad[at] += 1;
            assert!(envelope::parse(&bad).is_none());
        }
        assert!(datagram(1, end(2, 3), &[7; 129]).is_err());
        Ok(())
    }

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
            mailbox(to, 0, 3)?,
            mailbox(to, 1, 3)?,
            mailbox(end(9, 2), 0, 1)?,
        ];
        // Shard 2 is closed, and no other may answer for it.
        for shard in 0..3 {
            dispatch(&boxes, PORT, &datagram(peer_in(shard, 3)?, to, &[])?);
            let got = boxes.each_ref().map(|mailbox| mailbox.pop().is_some());
            assert!(got == [shard == 0, shard == 1, false]);
        }
        Ok(())
    }

    #[test]
    fn datagram_for_nobody_goes_to_its_address_on_its_port() -> Result {
        let boxes = [mailbox(end(9, 1), 0, 1)?, mailbox(end(8, 1), 0, 1)?];
        let stray = datagram(1, end(9, 7), &[])?;
        dispatch(&boxes, PortKey { number: 2, ..PORT }, &stray);
        assert!(boxes.iter().all(|mailbox| mailbox.pop().is_none()));
        dispatch(&boxes, PORT, &stray);
        assert!(boxes[0].pop().is_some() && boxes[1].pop().is_none());
        Ok(())
    }

    #[test]
    fn full_mailbox_keeps_the_oldest_in_order() -> Result {
        let boxes = [mailbox(end(9, 1), 0, 1)?];
        for count in [3, CAPACITY as u32 + 5] {
            for from in 0..count {
                dispatch(&boxes, PORT, &datagram(from, end(9, 1), &[])?);
            }
            let senders = core::iter::from_fn(|| boxes[0].pop()).map(|d| d.from.address.0);
            assert!(senders.eq(0..count.min(CAPACITY as u32)));
        }
        Ok(())
    }

    #[test]
    fn only_an_overtaken_buffer_of_a_lost_queue_pair_is_missing() {
        let mut stock = stock_of(4);
        stock.completed(1);
        assert!(!stock.is_missing(0));
        assert!(!stock.suspect());
        assert!(stock.is_missing(0) && !stock.is_missing(2));
    }

    #[test]
    fn spares_are_bounded_and_paid_back() {
        let mut stock = stock_of(2);
        assert!(!stock.suspect());
        for _ in 0..SPARES {
            assert!(stock.suspect());
            stock.posted();
            stock.borrow();
        }
        assert!(!stock.suspect() && !stock.repay() && stock.lent() == 2);
        stock.completed(stock.next() - 1);
        assert!((0..SPARES).all(|_| stock.repay()) && !stock.repay());
    }
}
