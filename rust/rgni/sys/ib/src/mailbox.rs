// SPDX-License-Identifier: GPL-2.0

//! Which hal's channel gets each connection datagram.

#![forbid(unsafe_code)]

use crate::{device::PortKey, event_mask::EventMask};
use kernel::sync::Arc;
use rgni_hal::{Address, Datagram, Destination};
use rgni_mad::ChannelId;

/// As many as QP1 itself holds.
pub(crate) const CAPACITY: u32 = 512;

/// The shard, of `shards`, that owns `peer`.
#[inline]
pub fn shard_of(peer: Address, shards: u32) -> u32 {
    // Fibonacci hashing spreads addresses with any stride evenly.
    let hash = peer.0.wrapping_mul(0x9e37_79b9);
    ((u64::from(hash) * u64::from(shards)) >> 32) as u32
}

/// The datagrams that a hal is there for.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub(crate) port: PortKey,
    pub(crate) ifindex: i32,
    pub(crate) destination: Destination,
    pub(crate) shard: u32,
    pub(crate) shards: u32,
}

impl Label {
    /// Whether both could claim the same datagram.
    pub(crate) fn collides(&self, other: &Self) -> bool {
        self.port == other.port
            && self.destination == other.destination
            && (self.shard == other.shard || self.shards != other.shards)
    }

    fn owns(&self, peer: Address) -> bool {
        shard_of(peer, self.shards) == self.shard
    }
}

/// A hal, as the registry knows it.
pub(crate) struct Mailbox {
    pub(crate) label: Label,
    pub(crate) event_mask: Arc<EventMask>,
    pub(crate) channel: ChannelId,
}

/// The channel for a datagram that arrived on `port`.
pub(crate) fn choose(
    mailboxes: &[Mailbox],
    port: PortKey,
    datagram: &Datagram,
) -> Option<ChannelId> {
    // A datagram for a closed service goes to a hal that can refuse it from the right address.
    // One for a shard that is closed just now is lost, since its service does exist.
    let best = mailboxes
        .iter()
        .filter(|mailbox| mailbox.label.port == port)
        .map(|mailbox| {
            let label = &mailbox.label;
            let addressed = label.destination == datagram.to;
            let same_address = label.destination.address == datagram.to.address;
            let owner = label.owns(datagram.from.address);
            ((addressed, same_address, owner), mailbox)
        })
        .max_by_key(|(rank, _)| *rank);
    match best? {
        ((false, _, _) | (true, _, true), mailbox) => Some(mailbox.channel),
        _ => None,
    }
}
