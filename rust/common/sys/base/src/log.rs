// SPDX-License-Identifier: GPL-2.0

//! Rate limits for the log.
//!
//! C header: [`include/linux/ratelimit.h`](srctree/include/linux/ratelimit.h)

use kernel::prelude::*;
use kernel::types::Opaque;

use crate::bindings;

/// Allows a burst of lines in every five seconds. Usable from any context.
///
/// # Invariants
///
/// `state` is zeroes until its first use, which initialises it. It holds no pointer to itself, so
/// it may move between uses. `burst` is positive.
pub struct RateLimit {
    state: Opaque<bindings::ratelimit_state>,
    burst: c_int,
}

// SAFETY: The state belongs to no thread.
unsafe impl Send for RateLimit {}
// SAFETY: It has its own lock.
unsafe impl Sync for RateLimit {}

impl RateLimit {
    /// A limit of ten lines.
    pub const fn new() -> Self {
        Self::with_burst(10)
    }

    /// A limit of so many lines, and at least one.
    pub const fn with_burst(burst: u16) -> Self {
        Self {
            state: Opaque::zeroed(),
            burst: if burst == 0 { 1 } else { burst as c_int },
        }
    }

    /// Whether one more line may be printed.
    pub fn allow(&self) -> bool {
        // SAFETY: By the type's invariant.
        unsafe { bindings::rgni_ratelimit(self.state.get(), self.burst) }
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
