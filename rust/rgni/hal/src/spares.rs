// SPDX-License-Identifier: GPL-2.0

//! Keeps arrivals possible on a device that loses receive buffers along with their QPs.
//!
//! Only later arrivals prove such a loss. So while every posted buffer might be lost, a back end
//! posts spare ones of its own. They are paid back out of later posts.

/// The most spare buffers.
pub const MAX_SPARES: u32 = 64;

/// The spare buffers in an SRQ. That is in doubt while a buffer that was posted before the last
/// loss of a QP is newer than all that have completed.
#[derive(Debug, Default)]
pub struct SrqSpares {
    /// How many of those may have been lost.
    suspects: u64,
    /// How many more buffers are posted than the caller lent.
    spares: u32,
}

impl SrqSpares {
    /// How many of the `posted` buffers are the caller's. Call it before each post.
    #[inline]
    pub fn lent(&mut self, posted: u32) -> u32 {
        self.spares = self.spares.min(posted);
        posted.saturating_sub(self.spares)
    }

    /// Whether the caller's next buffer is to replace a spare, in place of being posted.
    #[inline]
    pub fn repay(&mut self, in_doubt: bool) -> bool {
        let due = self.spares > 0 && !in_doubt;
        self.spares = self.spares.saturating_sub(due.into());
        due
    }

    /// Notes the end of a QP that may have swallowed a buffer, at a time when `untaken` buffers
    /// were newer than all that had completed. True if a spare is needed.
    pub fn suspect(&mut self, was_in_doubt: bool, untaken: u64) -> bool {
        let before = if was_in_doubt { self.suspects } else { 0 };
        self.suspects = untaken.min(before.saturating_add(1));
        untaken != 0 && self.suspects == untaken && self.spares < MAX_SPARES
    }

    /// Notes that a spare was posted.
    pub fn borrow(&mut self) {
        self.spares = self.spares.saturating_add(1);
    }
}
