// SPDX-License-Identifier: GPL-2.0

//! Atomic operations on a peer's words.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::Atomic as Word;

use crate::bindings;
use crate::interface::{Handler, Interface};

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

/// Atomics that have ended. Plain ones count as writes, and fetching ones as reads.
#[derive(Clone, Copy, Default)]
pub struct AtomicCounters {
    /// Ours that succeeded.
    pub writes: u64,
    /// Likewise.
    pub reads: u64,
    /// Ours that failed.
    pub errors: u64,
    /// Those of peers, with [`count_remote`](crate::Atomics::count_remote). Each is counted after
    /// its effect.
    pub remote_writes: u64,
    /// Likewise.
    pub remote_reads: u64,
}

impl<H: Handler> Interface<H> {
    /// Posts an atomic, which takes effect at most once. Connects if need be.
    ///
    /// On success [`Handler::atomic`] follows in bounded time, with `cookie`. Atomics on one word
    /// take effect in the order of posting. `ENOSPC` while 4096 are unfinished.
    ///
    /// `atomic` is an `&Atomic`, which converts to its operation, type, fetch flag, offset and
    /// operands.
    pub fn atomic(
        &self,
        peer: u32,
        atomic: impl Into<(u32, u32, bool, u32, [u64; 2])>,
        options: AtomicOptions,
        cookie: u64,
    ) -> Result {
        let (op, type_, fetch, offset, [operand, second]) = atomic.into();
        let raw = bindings::rgni_atomic {
            peer,
            op,
            type_,
            flags: crate::flags([
                (fetch, bindings::RGNI_ATOMIC_FETCH),
                (options.fence, bindings::RGNI_ATOMIC_FENCE),
                (options.quiet, bindings::RGNI_ATOMIC_QUIET),
                (options.fail_fast, bindings::RGNI_ATOMIC_FAIL_FAST),
            ]),
            offset,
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
