// SPDX-License-Identifier: GPL-2.0

//! The record of an atomic that is under way.

use crate::atomic::Way;
use crate::{Cause, Outcome};
use rgni_atomic::{Atomic, ByteOrder, Verb};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtomicStep {
    /// Nothing has taken effect, and a verb is to be posted.
    Due,
    /// The verb is with the device.
    Posted,
    /// The request with this number is in the frame with that.
    Asked(u64, u64),
    /// It took effect, and the peer is to be told.
    Uncounted,
    /// That news is in the frame with this number.
    Counted(u64),
}

/// An atomic that has left the queue.
#[derive(Clone, Copy)]
pub(crate) struct AtomicProgress {
    pub(crate) atomic: Atomic,
    pub(crate) fence: bool,
    pub(crate) way: Way,
    pub(crate) step: AtomicStep,
    pub(crate) order: ByteOrder,
    pub(crate) counted: bool,
    /// What a loop takes the word to be.
    pub(crate) guess: u64,
    pub(crate) tries: u32,
}

impl AtomicProgress {
    /// Whether a later atomic that goes `way` could take effect before this one.
    pub(crate) fn may_be_overtaken(&self, way: Way) -> bool {
        let applied = matches!(self.step, AtomicStep::Uncounted | AtomicStep::Counted(_));
        !applied && (self.way != way || way == Way::Loop)
    }

    /// How it ends if it is given up now. Once it has taken effect, that outcome stands.
    pub(crate) fn failure(&self, cause: Cause) -> Outcome {
        match self.step {
            AtomicStep::Due => Outcome::NotSent(cause),
            _ => Outcome::Unknown(cause),
        }
    }

    pub(crate) fn verb(&self) -> Verb {
        self.atomic.verb().unwrap_or(Verb::CompareSwap {
            expected: self.guess,
            new: self.atomic.update(self.guess, self.order),
        })
    }
}
