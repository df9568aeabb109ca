// SPDX-License-Identifier: GPL-2.0

//! The end of the quiesce of a node or an interface. Workers read it without a lock.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_base::limited;
use rgni_util::{Instant, Span};

use crate::{now, QUIESCE_LIMIT};

/// The length of a quiesce that was asked for, if it is allowed.
pub(crate) fn span(seconds: u32) -> Result<Span> {
    let limit = QUIESCE_LIMIT.get();
    if !(1..=limit).contains(&seconds) {
        limited!(pr_err!(
            "a quiesce of {seconds} s is refused: the range is 1 to quiesce_limit, {limit}\n"
        ));
        return Err(EINVAL);
    }
    Ok(Span::secs(seconds.into()))
}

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
