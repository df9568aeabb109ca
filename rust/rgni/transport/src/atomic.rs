// SPDX-License-Identifier: GPL-2.0

//! Atomics as the owner of a transport sees them, and who may do which.

use crate::Cause;
use rgni_atomic::{Atomic, ByteOrder};
use rgni_hal::{Address, Atomicity, Limits};
use rgni_wire::datagram::AtomicCaps;

/// The most unfinished atomics of one transport.
pub const ATOMIC_LIMIT: u32 = 4096;

/// Kinds of atomic that are allowed. One that both changes and fetches needs both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicRights {
    /// Those that may change the target.
    pub write: bool,
    /// Those that return its old value.
    pub read: bool,
}

impl AtomicRights {
    /// Both.
    pub const ALL: Self = Self {
        write: true,
        read: true,
    };

    pub(crate) fn allow(self, atomic: &Atomic) -> bool {
        (self.write || !atomic.writes()) && (self.read || !atomic.cell().fetch)
    }

    fn any(self) -> bool {
        self.write || self.read
    }
}

/// What a transport does about atomics. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// What we may do to peers.
    pub local: AtomicRights,
    /// What peers may do to the back end's words.
    pub remote: AtomicRights,
    /// Count what they did, at the price of a message behind each verb.
    pub count_remote: bool,
}

impl Capabilities {
    /// What a hello says, on a device with these limits.
    pub(crate) fn offer(self, limits: &Limits) -> AtomicCaps {
        let open = self.remote.any() && limits.words > 0;
        let by_cpu = open && limits.atomics != Atomicity::Device;
        // A key allows every atomic, so the CPU takes over where it can and one right is withheld.
        let keyed = !by_cpu || self.remote == AtomicRights::ALL;
        AtomicCaps {
            count: if open { limits.words } else { 0 },
            initiates: self.local.any() && limits.atomics != Atomicity::None,
            writable: self.remote.write,
            readable: self.remote.read,
            counted: self.count_remote,
            by_device: open && keyed && limits.atomics != Atomicity::None,
            by_cpu,
            big_endian: ByteOrder::NATIVE == ByteOrder::Big,
        }
    }
}

/// An atomic to post.
#[derive(Clone, Copy, Debug)]
pub struct AtomicRequest {
    /// Whose words.
    pub peer: Address,
    /// What to do.
    pub atomic: Atomic,
    /// Start when all earlier atomics and bulk transfers to the peer have ended, and hold back
    /// all that follows until this one has.
    pub fence: bool,
    /// As in [`SendOptions`](crate::SendOptions).
    pub fail_fast: bool,
}

/// Atomics that took effect. A plain one counts as a write, and a fetching one as a read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Plain ones.
    pub writes: u64,
    /// Fetching and comparing ones.
    pub reads: u64,
}

impl Tally {
    pub(crate) fn count(&mut self, fetched: bool) {
        crate::report::count(match fetched {
            true => &mut self.reads,
            false => &mut self.writes,
        });
    }
}

/// Counts that a program can build on, since nobody clears them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicTotals {
    /// Ours that completed well.
    pub local: Tally,
    /// Ours that failed.
    pub errors: u64,
    /// Those of peers, with [`Capabilities::count_remote`]. Each is counted after its effect.
    pub remote: Tally,
}

impl AtomicTotals {
    /// Adds the counts of another transport.
    pub fn merge(&mut self, other: &Self) {
        for (sum, part) in [
            (&mut self.local.writes, other.local.writes),
            (&mut self.local.reads, other.local.reads),
            (&mut self.errors, other.errors),
            (&mut self.remote.writes, other.remote.writes),
            (&mut self.remote.reads, other.remote.reads),
        ] {
            *sum = sum.wrapping_add(part);
        }
    }
}

/// Who carries an atomic out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    /// The peer's device, with one verb.
    Verb,
    /// The peer's device, with compare-swaps until one finds the word as expected.
    Loop,
    /// The peer's CPU.
    Cpu,
}

/// How a side that offers `ours` does `atomic` to one that offers `theirs`.
pub(crate) fn way(atomic: &Atomic, ours: &AtomicCaps, theirs: &AtomicCaps) -> Result<Way, Cause> {
    let by_device = ours.initiates && theirs.by_device;
    let way = match (by_device, atomic.verb(), theirs.by_cpu) {
        (true, Some(_), _) => Way::Verb,
        (_, _, true) => Way::Cpu,
        (true, None, false) => Way::Loop,
        (false, _, false) => return Err(Cause::Forbidden),
    };
    permit(atomic, theirs).map(|()| way)
}

pub(crate) fn permit(atomic: &Atomic, target: &AtomicCaps) -> Result<(), Cause> {
    let rights = AtomicRights {
        write: target.writable,
        read: target.readable,
    };
    if !rights.allow(atomic) {
        return Err(Cause::Forbidden);
    }
    (atomic.word() < target.count)
        .then_some(())
        .ok_or(Cause::OutOfRange)
}
