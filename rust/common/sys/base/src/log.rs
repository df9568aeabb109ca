// SPDX-License-Identifier: GPL-2.0

//! Rate limits for the log.

use kernel::sync::atomic::{Atomic, Relaxed};

use crate::time::now_us;

const PERIOD_US: u64 = 5_000_000;

/// Allows a burst of lines in every five seconds. Usable from any context.
///
/// The kernel's own `ratelimit_state` holds a lock, so Rust cannot make a static one.
pub struct RateLimit {
    burst: u64,
    period_ends: Atomic<u64>,
    asked: Atomic<u64>,
}

impl RateLimit {
    /// A limit of ten lines.
    pub const fn new() -> Self {
        Self::with_burst(10)
    }

    /// A limit of so many lines.
    pub const fn with_burst(burst: u64) -> Self {
        Self {
            burst,
            period_ends: Atomic::new(0),
            asked: Atomic::new(0),
        }
    }

    /// Whether one more line may be printed.
    pub fn allow(&self) -> bool {
        self.allow_at(now_us())
    }

    /// The same, for a caller that has read the clock.
    pub fn allow_at(&self, now_us: u64) -> bool {
        // ORDERING: A race lets a line too many or too few through, which does no harm.
        if now_us >= self.period_ends.load(Relaxed) {
            self.period_ends
                .store(now_us.saturating_add(PERIOD_US), Relaxed);
            self.asked.store(0, Relaxed);
        }
        self.asked.fetch_add(1, Relaxed) < self.burst
    }
}

impl Default for RateLimit {
    fn default() -> Self {
        Self::new()
    }
}

/// Runs a print statement, within a [`RateLimit`] of its own.
#[macro_export]
macro_rules! limited {
    ($print:expr $(,)?) => {{
        static LIMIT: $crate::log::RateLimit = $crate::log::RateLimit::new();
        if LIMIT.allow() {
            $print;
        }
    }};
}
