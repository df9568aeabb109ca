// SPDX-License-Identifier: GPL-2.0

//! The end of the node's quiesce, which every worker reads without a lock.

use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_util::{Instant, Span};

use crate::now;

/// Holds zero after a resume.
pub(crate) struct Quiesce(Atomic<u64>);

impl Quiesce {
    pub(crate) fn new() -> Self {
        Self(Atomic::new(0))
    }

    /// When the last quiesce ends or ended, unless it was resumed.
    pub(crate) fn ends(&self) -> Option<Instant> {
        Some(self.0.load(Relaxed))
            .filter(|&ends| ends != 0)
            .map(Instant)
    }

    pub(crate) fn left(&self) -> Span {
        self.ends().map_or(Span::ZERO, |ends| ends.since(now()))
    }

    pub(crate) fn set_end(&self, ends: Option<Instant>) {
        self.0.store(ends.map_or(0, |ends| ends.0), Relaxed);
    }
}
