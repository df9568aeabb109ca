// SPDX-License-Identifier: GPL-2.0

//! Spans of time, the monotonic clock, and sleeping.

use core::marker::PhantomData;

pub use kernel::time::*;

/// A span of time. One that is too long becomes the longest.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Delta(i64);

impl Delta {
    /// No time.
    pub const ZERO: Self = Self(0);

    /// So many microseconds.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros.saturating_mul(1_000))
    }

    /// So many milliseconds.
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1_000_000))
    }

    /// So many seconds.
    pub const fn from_secs(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1_000_000_000))
    }

    /// In nanoseconds.
    pub const fn as_nanos(self) -> i64 {
        self.0
    }

    /// In microseconds, rounded up.
    pub const fn as_micros_ceil(self) -> i64 {
        self.0.saturating_add(999) / 1_000
    }

    /// In whole milliseconds.
    pub const fn as_millis(self) -> i64 {
        self.0 / 1_000_000
    }
}

/// The clock that starts at boot and is never set.
#[derive(Clone, Copy)]
pub struct Monotonic;

/// A reading of a clock.
#[derive(Clone, Copy)]
pub struct Instant<C>(i64, PhantomData<C>);

impl Instant<Monotonic> {
    /// Reads the clock.
    pub fn now() -> Self {
        Self(Ktime::ktime_get().to_ns(), PhantomData)
    }

    /// The time since.
    pub fn elapsed(&self) -> Delta {
        // OVERFLOW: No reading is negative.
        Delta(Self::now().0 - self.0)
    }
}

/// Sleeping.
pub mod delay {
    /// Sleeps for at least that long, up to about half an hour.
    pub fn fsleep(delta: super::Delta) {
        let micros = delta.as_micros_ceil().clamp(0, i32::MAX.into());
        // SAFETY: It takes any number. CAST: That was clamped.
        unsafe { crate::bindings::rgni_compat_fsleep(micros as usize) }
    }
}
