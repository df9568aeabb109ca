// SPDX-License-Identifier: GPL-2.0

//! Where arriving datagrams wait for their hal, and which hal gets each.

#![forbid(unsafe_code)]

use crate::{device::PortKey, signals::Signals};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use rgni_hal::{Address, Datagram, Destination};

/// As many as QP1 itself holds.
pub(crate) const CAPACITY: usize = 512;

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

struct Ring {
    slots: KVVec<Option<Datagram>>,
    first: usize,
}

#[pin_data]
pub(crate) struct Mailbox {
    pub(crate) label: Label,
    pub(crate) signals: Arc<Signals>,
    /// Changes under the lock. Finding the mailbox empty needs no lock.
    len: Atomic<usize>,
    #[pin]
    ring: Mutex<Ring>,
}

impl Mailbox {
    pub(crate) fn new(label: Label, signals: Arc<Signals>) -> Result<Arc<Self>> {
        let slots = KVVec::from_elem(None, CAPACITY, GFP_KERNEL)?;
        let mailbox = pin_init!(Self {
            label,
            signals,
            len: Atomic::new(0),
            ring <- new_mutex!(Ring { slots, first: 0 }),
        });
        Arc::pin_init(mailbox, GFP_KERNEL)
    }

    fn push(&self, datagram: &Datagram) {
        let mut ring = self.ring.lock();
        let len = self.len.load(Relaxed);
        if len < CAPACITY {
            let at = (ring.first + len) % CAPACITY;
            ring.slots[at] = Some(*datagram);
            self.len.store(len + 1, Relaxed);
        }
        drop(ring);
        self.signals.wake();
    }

    pub(crate) fn pop(&self) -> Option<Datagram> {
        // ORDERING: A datagram that this load misses is followed by a wake-up.
        if self.len.load(Relaxed) == 0 {
            return None;
        }
        let mut ring = self.ring.lock();
        let first = ring.first;
        let datagram = ring.slots[first].take()?;
        ring.first = (first + 1) % CAPACITY;
        self.len.store(self.len.load(Relaxed) - 1, Relaxed);
        Some(datagram)
    }
}

/// Queues a datagram that arrived on `port`.
pub(crate) fn dispatch(mailboxes: &[Arc<Mailbox>], port: PortKey, datagram: &Datagram) {
    // A stranger's datagram goes to a hal that can refuse it from the right address.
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
    if let Some(((false, _, _) | (true, _, true), mailbox)) = best {
        mailbox.push(datagram);
    }
}
