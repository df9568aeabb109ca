// SPDX-License-Identifier: GPL-2.0

//! Which shard gets each connection datagram.

use crate::filter::Place;
use rgni_hal::{Address, Datagram, Destination};

/// The shard, of `shards`, that owns `peer`.
#[inline]
pub fn shard_of(peer: Address, shards: u32) -> u32 {
    // Fibonacci hashing spreads addresses with any stride evenly.
    let hash = peer.0.wrapping_mul(0x9e37_79b9);
    (u64::from(hash).wrapping_mul(shards.into()) >> 32) as u32
}

/// The datagrams that a shard is there for.
#[derive(Clone, Copy, Debug)]
pub struct Mailbox {
    /// Where they arrive.
    pub place: Place,
    /// Whom they are for.
    pub destination: Destination,
    /// What [`shard_of`] gives for their senders.
    pub shard: u32,
    /// How many share the destination.
    pub shards: u32,
}

impl Mailbox {
    /// Whether both could claim the same datagram.
    pub fn collides(&self, other: &Self) -> bool {
        self.place == other.place
            && self.destination == other.destination
            && (self.shard == other.shard || self.shards != other.shards)
    }

    /// The owner of the mailbox for a datagram that arrived at `place`.
    ///
    /// One for a closed service goes to a shard that can refuse it from the right address. One for
    /// a shard that is closed just now is lost, since its service does exist.
    pub fn choose<'a, T>(
        all: impl Iterator<Item = (&'a Self, T)>,
        place: Place,
        datagram: &Datagram,
    ) -> Option<T> {
        let rank = |mailbox: &Self| {
            let addressed = mailbox.destination == datagram.to;
            let same_address = mailbox.destination.address == datagram.to.address;
            let owns = shard_of(datagram.from.address, mailbox.shards) == mailbox.shard;
            (addressed, same_address, owns)
        };
        let ranked = all
            .filter(|it| it.0.place == place)
            .map(|it| (rank(it.0), it.1));
        let ((addressed, _, owns), owner) = ranked.max_by_key(|it| it.0)?;
        (owns || !addressed).then_some(owner)
    }
}
