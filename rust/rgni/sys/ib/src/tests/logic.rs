// SPDX-License-Identifier: GPL-2.0

//! The parts that need no device.

use super::fixture::Bell;
use crate::{
    device::{DeviceKey, PortKey},
    event_mask::EventMask,
    hal::srq_account::{SrqAccount, SPARES},
    mailbox::{choose, Label, Mailbox},
    shard_of,
};
use kernel::prelude::*;
use rgni_hal::{Address, Datagram, Destination};
use rgni_mad::{ChannelId, MadPacket};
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
    Ok(MadPacket::connection(end(from, 1), to, &[])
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
        event_mask: EventMask::new(Bell::new()?)?,
        channel: ChannelId(Id::from_bits(channel)),
    })
}

fn peer_in(shard: u32, shards: u32) -> Result<u32> {
    (1..100)
        .find(|&peer| shard_of(Address(peer), shards) == shard)
        .ok_or(ENOENT)
}

fn srq_account_of(buffers: u32) -> SrqAccount {
    let mut srq_account = SrqAccount::default();
    (0..buffers).for_each(|_| srq_account.posted());
    srq_account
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
        let mut srq_account = srq_account_of(4);
        srq_account.completed(1);
        assert!(!srq_account.is_missing(0));
        assert!(!srq_account.suspect());
        assert!(srq_account.is_missing(0) && !srq_account.is_missing(2));
    }

    #[test]
    fn spares_are_bounded_and_paid_back() {
        let mut srq_account = srq_account_of(2);
        assert!(!srq_account.suspect());
        for _ in 0..SPARES {
            assert!(srq_account.suspect());
            srq_account.posted();
            srq_account.borrow();
        }
        assert!(!srq_account.suspect() && !srq_account.repay() && srq_account.lent() == 2);
        srq_account.completed(srq_account.next() - 1);
        assert!((0..SPARES).all(|_| srq_account.repay()) && !srq_account.repay());
    }
}
