// SPDX-License-Identifier: GPL-2.0

//! The limit on the bulk rate.

use crate::TransportSettings;
use rgni_util::{Instant, Span};

/// Counts bytes against a share for each period. Overshoot is paid off in later periods.
#[derive(Default)]
pub(crate) struct Throttle {
    spent: u64,
    period_start: Instant,
}

impl Throttle {
    /// Whether another piece may start.
    pub(crate) fn admits(&mut self, settings: &TransportSettings, now: Instant) -> bool {
        let periods = u64::from(settings.bulk_periods.min(1000));
        let share = settings.bulk_rate.checked_div(periods).unwrap_or(0);
        if share == 0 {
            self.spent = 0;
            return true;
        }
        let period = Span::secs(1).0.checked_div(periods).unwrap_or(0);
        let passed = now
            .since(self.period_start)
            .0
            .checked_div(period)
            .unwrap_or(0);
        self.period_start = self.period_start.after(Span(passed.saturating_mul(period)));
        self.spent = self.spent.saturating_sub(passed.saturating_mul(share));
        self.spent < share
    }

    pub(crate) fn spend(&mut self, bytes: u32) {
        self.spent = self.spent.saturating_add(bytes.into());
    }
}
