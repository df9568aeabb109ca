// SPDX-License-Identifier: GPL-2.0

//! Atomic operations on a peer's words.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::Atomic as Word;
use rgni_atomic::Atomic;

use crate::{bindings, Handler, Interface};

/// Kinds of atomic that are allowed. One that both changes and fetches needs both.
#[derive(Clone, Copy, Default)]
pub struct Rights {
    /// Those that may change the target.
    pub write: bool,
    /// Those that return its old value.
    pub read: bool,
}

impl Rights {
    /// Both.
    pub const ALL: Self = Self {
        write: true,
        read: true,
    };
}

/// What an interface does about atomics. The default is nothing.
#[derive(Clone, Copy, Default)]
pub struct Atomics {
    /// What it may do to peers.
    pub local: Rights,
    /// What peers may do to its words.
    pub remote: Rights,
    /// Count what they did, at the price of a message behind each verb.
    pub count_remote: bool,
    /// How many 64-bit words it has, at most [`MAX_WORDS`](crate::MAX_WORDS).
    pub words: u32,
}

impl Atomics {
    pub(crate) fn caps(&self) -> u32 {
        crate::flags([
            (self.local.write, bindings::RGNI_CAP_WRITE),
            (self.local.read, bindings::RGNI_CAP_READ),
            (self.remote.write, bindings::RGNI_CAP_REMOTE_WRITE),
            (self.remote.read, bindings::RGNI_CAP_REMOTE_READ),
            (self.count_remote, bindings::RGNI_CAP_REMOTE_COUNT),
        ])
    }
}

/// Choices for one atomic.
#[derive(Clone, Copy, Default)]
pub struct AtomicOptions {
    /// Start when all earlier atomics and bulk transfers to the peer have ended, and hold back
    /// all that follows until this one has.
    pub fence: bool,
    /// No callback on success.
    pub quiet: bool,
    /// While the way to the peer is down, fail rather than wait.
    pub fail_fast: bool,
}

/// Why an atomic failed.
#[derive(Clone, Copy)]
pub struct AtomicFailure {
    /// `EOPNOTSUPP` if it is forbidden, `ERANGE` past the peer's words, `EAGAIN` after
    /// contention, `ECANCELED` if its queue pair failed, or as for a message.
    pub error: Error,
    /// It may have taken effect all the same.
    pub unknown: bool,
}

/// Atomics that have ended. Plain ones count as writes, and fetching ones as reads.
#[derive(Clone, Copy, Default)]
pub struct AtomicCounters {
    /// Ours that succeeded.
    pub writes: u64,
    /// Likewise.
    pub reads: u64,
    /// Ours that failed.
    pub errors: u64,
    /// Those of peers, with [`Atomics::count_remote`]. Each is counted after its effect.
    pub remote_writes: u64,
    /// Likewise.
    pub remote_reads: u64,
}

impl<H: Handler> Interface<H> {
    /// Posts an atomic, which takes effect at most once. Connects if need be.
    ///
    /// On success [`Handler::atomic`] follows in bounded time, with `cookie`. Atomics on one word
    /// take effect in the order of posting. `ENOSPC` while 4096 are unfinished.
    pub fn atomic(
        &self,
        peer: u32,
        atomic: &Atomic,
        options: AtomicOptions,
        cookie: u64,
    ) -> Result {
        let (cell, [operand, second]) = (atomic.cell(), atomic.operands());
        let raw = bindings::rgni_atomic {
            peer,
            op: cell.op as u32,
            type_: cell.target as u32,
            flags: crate::flags([
                (cell.fetch, bindings::RGNI_ATOMIC_FETCH),
                (options.fence, bindings::RGNI_ATOMIC_FENCE),
                (options.quiet, bindings::RGNI_ATOMIC_QUIET),
                (options.fail_fast, bindings::RGNI_ATOMIC_FAIL_FAST),
            ]),
            offset: atomic.offset(),
            operand,
            second,
        };
        // SAFETY: The interface is open.
        to_result(unsafe { bindings::rgni_atomic(self.raw(), &raw, cookie) })
    }

    /// The interface's own words.
    ///
    /// A store may undo a peer's atomic on that word. Post one to this node's own address instead.
    pub fn words(&self) -> &[Word<u64>] {
        let mut count = 0;
        // SAFETY: The interface is open.
        let first = unsafe { bindings::rgni_atomic_words(self.raw(), &mut count) };
        if first.is_null() {
            return &[];
        }
        // SAFETY: So many aligned words stay until the interface is closed, and all access to
        // them is atomic.
        unsafe { core::slice::from_raw_parts(first.cast(), count as usize) }
    }

    /// The atomics that have ended. Nothing clears these.
    pub fn atomic_counters(&self) -> AtomicCounters {
        let mut raw = bindings::rgni_atomic_counters::default();
        // SAFETY: The interface is open.
        unsafe { bindings::rgni_atomic_counters(self.raw(), &mut raw) };
        AtomicCounters {
            writes: raw.writes,
            reads: raw.reads,
            errors: raw.errors,
            remote_writes: raw.remote_writes,
            remote_reads: raw.remote_reads,
        }
    }
}
