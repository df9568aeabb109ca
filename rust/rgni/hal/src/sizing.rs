// SPDX-License-Identifier: GPL-2.0

//! How large a back end makes its queues on a given device.

use crate::spares::MAX_SPARES;
use crate::types::{Atomicity, Limits};

/// Drivers round a queue up to a power of two, some after adding one.
const SEND_DEPTH: u32 = 127;
const SGES: u32 = 16;
const READS: u32 = 16;
const FRAGMENTS: u32 = 1024;
/// An unaligned MiB in pages of 4 KiB.
const MR_PAGES: u32 = 257;

/// What a device allows.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCaps {
    /// Entries in a CQ.
    pub cq_entries: u32,
    /// Requests in a send queue.
    pub send_requests: u32,
    /// Buffers in an SRQ.
    pub srq_entries: u32,
    /// SGEs in a send or a write.
    pub write_sges: u32,
    /// SGEs in a read.
    pub read_sges: u32,
    /// Reads in flight on a QP, in each direction.
    pub reads: u32,
    /// Pages in an MR.
    pub mr_pages: u32,
    /// The most requests that one piece of work becomes.
    pub requests_per_work: u32,
    /// What its atomics are worth.
    pub atomics: Atomicity,
}

impl DeviceCaps {
    /// Shares a CQ of at most `entries`, beside those of the spare buffers, between receives and
    /// work. The limits name no words and no node. `None` if something would be of no use.
    pub fn limits(&self, entries: u32) -> Option<Limits> {
        let entries = entries.min(self.cq_entries.checked_sub(MAX_SPARES)?);
        let requests = entries / 4;
        let depth = SEND_DEPTH.min(requests).min(self.send_requests);
        // bnxt_re refuses an SRQ of the very size that it announces.
        let srq_room = self.srq_entries.checked_sub(MAX_SPARES + 1)?;
        let write_sges = SGES.min(self.write_sges);
        let limits = Limits {
            send_depth: depth.checked_div(self.requests_per_work)?,
            work: requests.checked_div(self.requests_per_work)?,
            receives: entries.saturating_sub(requests).min(srq_room),
            write_sges,
            read_sges: write_sges.min(self.read_sges.max(1)),
            fragments: FRAGMENTS,
            mr_pages: MR_PAGES.min(self.mr_pages),
            reads: READS.min(self.reads) as u8,
            atomics: self.atomics,
            words: 0,
            node: None,
        };
        let needed = [
            limits.send_depth,
            limits.receives,
            write_sges,
            limits.mr_pages,
            self.reads,
        ];
        (!needed.contains(&0)).then_some(limits)
    }
}
