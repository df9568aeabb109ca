// SPDX-License-Identifier: GPL-2.0

//! A peer's recent notices. They double as the queue of notices for the owner.

use crate::{Cause, Notice, HISTORY};
use rgni_util::{add, sub, Instant};

#[derive(Default)]
pub(crate) struct History {
    /// Oldest first.
    pub(crate) entries: [Option<(Instant, Notice)>; HISTORY],
    pub(crate) last_error: Option<Cause>,
    unreported: usize,
}

impl History {
    pub(crate) fn note(&mut self, now: Instant, notice: Notice) {
        self.entries.rotate_left(1);
        if let Some(newest) = self.entries.last_mut() {
            *newest = Some((now, notice));
        }
        self.unreported = add!(self.unreported, 1).min(HISTORY);
        match notice {
            Notice::Suspended(cause) | Notice::Down(cause) | Notice::Closed(cause)
                if !cause.is_orderly() =>
            {
                self.last_error = Some(cause);
            }
            _ => {}
        }
    }

    pub(crate) fn has_news(&self) -> bool {
        self.unreported > 0
    }

    /// The oldest notice that the owner has not seen.
    pub(crate) fn take_news(&mut self) -> Option<Notice> {
        let entry = self.entries.get(sub!(HISTORY, self.unreported))?;
        self.unreported = sub!(self.unreported, 1);
        entry.map(|(_, notice)| notice)
    }
}
