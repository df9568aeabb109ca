// SPDX-License-Identifier: GPL-2.0

//! The monotonic clock.

use crate::bindings;

/// Microseconds since boot.
#[inline]
pub fn now_us() -> u64 {
    // SAFETY: Callable from any context but NMI.
    let nanos = unsafe { bindings::ktime_get() };
    // CAST: The monotonic clock is never negative.
    nanos as u64 / 1000
}
