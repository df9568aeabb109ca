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
/// The bytes and the fragments of a mapping that keys to other payloads leave room for.
pub const SMALL_MAPPING: (u32, u32) = (64 << 10, 17);
/// The buffers of a QP that has a receive queue of its own. They are there even while it idles.
pub const OWN_RECEIVES: u16 = 8;
/// The fewest buffers that the caller lends for each QP.
const RECEIVES_PER_QP: u32 = 3;

/// What a device allows.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCaps {
    /// Entries in a CQ.
    pub cq_entries: u32,
    /// Requests in a queue of a QP.
    pub send_requests: u32,
    /// Buffers in an SRQ. `None` if each QP needs a receive queue of its own.
    pub srq_entries: Option<u32>,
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
    /// It can invalidate its own keys.
    pub local_invalidate: bool,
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
        let (room, window) = match self.srq_entries {
            // bnxt_re refuses an SRQ of the very size that it announces.
            Some(entries) => (entries.checked_sub(MAX_SPARES + 1)?, u16::MAX),
            None if self.send_requests < OWN_RECEIVES.into() => return None,
            None => {
                let left = self.cq_entries.saturating_sub(requests);
                let qps = left.checked_div(OWN_RECEIVES.into())?;
                (qps.saturating_mul(RECEIVES_PER_QP), OWN_RECEIVES)
            }
        };
        let write_sges = SGES.min(self.write_sges);
        let limits = Limits {
            send_depth: depth.checked_div(self.requests_per_work)?,
            work: requests.checked_div(self.requests_per_work)?,
            receives: entries.saturating_sub(requests).min(room),
            window,
            write_sges,
            read_sges: write_sges.min(self.read_sges.max(1)),
            fragments: FRAGMENTS,
            mr_pages: MR_PAGES.min(self.mr_pages),
            reads: READS.min(self.reads) as u8,
            local_invalidate: self.local_invalidate,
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

    /// The most QPs under those limits, if each has a receive queue of its own.
    pub fn most_qps(&self, limits: &Limits) -> Option<u32> {
        (self.srq_entries.is_none()).then_some(limits.receives / RECEIVES_PER_QP)
    }

    /// The size of a CQ with room for all that can be posted under those limits.
    pub fn completions(&self, limits: &Limits) -> u32 {
        let receives = match self.most_qps(limits) {
            Some(qps) => qps.saturating_mul(OWN_RECEIVES.into()),
            None => limits.receives.saturating_add(MAX_SPARES),
        };
        receives.saturating_add(limits.work.saturating_mul(self.requests_per_work))
    }
}
