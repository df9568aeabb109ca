// SPDX-License-Identifier: GPL-2.0

//! Accounts for the buffers in an SRQ.
//!
//! When rxe loses a QP in the middle of a message, the buffer gets no
//! completion. A software device takes buffers in the order of posting, and each
//! QP completes them in that order. So a buffer that is older than one
//! which has completed was taken, and it is lost once every live QP has
//! moved past it. Adapters complete what they take, and promise no such order.
//!
//! Only arrivals prove a loss, so they must stay possible: while every buffer might
//! be lost, spare ones are posted. They are paid back out of later posts.

#![forbid(unsafe_code)]

use rgni_util::sub;

/// The most spare buffers.
pub(crate) const SPARES: u32 = 64;

#[derive(Default)]
pub(crate) struct SrqAccount {
    /// The sequence number of the next buffer.
    next: u64,
    /// All buffers before this one have been taken.
    taken: u64,
    /// No buffer from this one on can have been lost.
    trusted: u64,
    /// How many buffers from `taken` on may have been lost.
    suspects: u64,
    /// Buffers that have been posted and not handed back.
    held: u32,
    /// How many more those are than the caller lent.
    spares: u32,
}

impl SrqAccount {
    /// The caller's buffers.
    pub(crate) fn lent(&self) -> u32 {
        self.held - self.spares
    }

    /// The number that the next buffer will have.
    pub(crate) fn next(&self) -> u64 {
        self.next
    }

    /// The oldest buffer that a QP which starts now can take.
    pub(crate) fn horizon(&self) -> u64 {
        self.taken
    }

    pub(crate) fn posted(&mut self) {
        self.next += 1;
        self.held += 1;
    }

    /// Makes the buffer that was just posted a spare.
    pub(crate) fn borrow(&mut self) {
        self.spares += 1;
    }

    /// Whether the caller's next buffer is to replace a spare, in place of being posted.
    pub(crate) fn repay(&mut self) -> bool {
        let due = self.spares > 0 && self.suspects == 0;
        self.spares -= u32::from(due);
        due
    }

    pub(crate) fn completed(&mut self, sequence: u64) {
        self.taken = self.taken.max(sequence + 1);
        if self.taken >= self.trusted {
            self.suspects = 0;
        }
    }

    pub(crate) fn handed_back(&mut self) {
        self.held = sub!(self.held, 1);
        self.spares = self.spares.min(self.held);
    }

    /// Notes the end of a QP that may have swallowed a buffer. True if a spare is needed.
    pub(crate) fn suspect(&mut self) -> bool {
        let untaken = self.next - self.taken;
        self.trusted = self.next;
        self.suspects = untaken.min(self.suspects + 1);
        untaken != 0 && self.suspects == untaken && self.spares < SPARES
    }

    /// Whether an uncompleted buffer is lost, provided that no live QP has it.
    pub(crate) fn is_missing(&self, sequence: u64) -> bool {
        sequence < self.taken.min(self.trusted)
    }
}
