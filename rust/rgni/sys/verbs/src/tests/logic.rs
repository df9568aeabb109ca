// SPDX-License-Identifier: GPL-2.0

//! The parts that need no device.

use super::fixture::Bell;
use crate::{
    device::{DeviceKey, PortKey},
    hal::stock::{Stock, SPARES},
    mailbox::{choose, Label, Mailbox},
    shard_of,
    signals::Signals,
};
use kernel::prelude::*;
use rgni_hal::{Address, Datagram, Destination};
use rgni_mad::{ChannelId, Mad};
use rgni_util::Id;

const PORT: PortKey = PortKey {
    device: DeviceKey(1),
    number: 1,
};

fn end(address: u32, service: u32) -> Destination {
    let address = Address(address);
    Destination { address, service }
}

fn datagram(from: u32, to: Destination) -> Result<Datagram> {
    Ok(Mad::connection(end(from, 1), to, &[])
        .ok_or(EINVAL)?
        .datagram)
}

fn mailbox(channel: u64, destination: Destination, shard: u32, shards: u32) -> Result<Mailbox> {
    let label = Label {
        port: PORT,
        ifindex: 1,
        destination,
        shard,
        shards,
    };
    Ok(Mailbox {
        label,
        signals: Signals::new(Bell::new()?)?,
        channel: ChannelId(Id::from_bits(channel)),
    })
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
            mailbox(0, to, 0, 3)?,
            mailbox(1, to, 1, 3)?,
            mailbox(2, end(9, 2), 0, 1)?,
        ];
        // Shard 2 is closed, and no other may answer for it.
        for shard in 0..3 {
            let chosen = choose(&boxes, PORT, &datagram(peer_in(shard, 3)?, to)?);
            let got = boxes.each_ref().map(|it| chosen == Some(it.channel));
            assert!(got == [shard == 0, shard == 1, false]);
        }
        Ok(())
    }

    #[test]
    fn datagram_for_nobody_goes_to_its_address_on_its_port() -> Result {
        let boxes = [mailbox(0, end(9, 1), 0, 1)?, mailbox(1, end(8, 1), 0, 1)?];
        let stray = datagram(1, end(9, 7))?;
        assert!(choose(&boxes, PortKey { number: 2, ..PORT }, &stray).is_none());
        assert!(choose(&boxes, PORT, &stray) == Some(boxes[0].channel));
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
