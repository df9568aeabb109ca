// SPDX-License-Identifier: GPL-2.0

//! Reports of states that only a bug of ours can reach.
//!
//! The kernel warns once for each place and carries on. On the host the run panics, so
//! the simulator and the fuzzers fail. Nothing that a peer, a process or a parameter
//! controls may lead here, since a node may be set to panic on a warning.

/// Reports that an invariant is broken. The caller then does the least harmful thing.
#[macro_export]
macro_rules! bug {
    ($what:expr) => {{
        static SITE: $crate::invariant::Site =
            $crate::invariant::Site::new(concat!(file!(), ":", line!(), ": ", $what));
        SITE.report()
    }};
}

/// Passes on an `Option` or a `Result`, and reports a [`bug!`] if it holds no value.
#[macro_export]
macro_rules! must {
    ($value:expr) => {{
        let value = $value;
        if !$crate::invariant::Holds::holds(&value) {
            $crate::bug!("an operation that cannot fail has failed");
        }
        value
    }};
}

/// A sum that cannot overflow. If it does, it reports a [`bug!`] and saturates.
#[macro_export]
macro_rules! add {
    ($left:expr, $right:expr) => {{
        let (left, right) = ($left, $right);
        left.checked_add(right).unwrap_or_else(|| {
            $crate::bug!("overflow");
            left.saturating_add(right)
        })
    }};
}

/// A difference that cannot be negative. If it is, it reports a [`bug!`] and gives zero.
#[macro_export]
macro_rules! sub {
    ($left:expr, $right:expr) => {{
        let (left, right) = ($left, $right);
        left.checked_sub(right).unwrap_or_else(|| {
            $crate::bug!("underflow");
            0
        })
    }};
}

/// What [`must!`] can check.
pub trait Holds {
    /// Whether there is a value.
    fn holds(&self) -> bool;
}

impl<T> Holds for Option<T> {
    fn holds(&self) -> bool {
        self.is_some()
    }
}

impl<T, E> Holds for Result<T, E> {
    fn holds(&self) -> bool {
        self.is_ok()
    }
}

/// One use of [`bug!`].
pub struct Site {
    text: &'static str,
    #[cfg(MODULE)]
    reported: kernel::sync::atomic::Atomic<u32>,
}

impl Site {
    /// A place that has reported nothing yet.
    pub const fn new(text: &'static str) -> Self {
        Self {
            text,
            #[cfg(MODULE)]
            reported: kernel::sync::atomic::Atomic::new(0),
        }
    }

    /// Warns, the first time. Usable from any context.
    #[cfg(MODULE)]
    #[cold]
    pub fn report(&self) {
        if self.reported.xchg(1, kernel::sync::atomic::Relaxed) == 0 {
            kernel::pr_err!("internal error at {}\n", self.text);
            kernel::warn_on!(true);
        }
    }

    /// Fails the run.
    #[cfg(not(MODULE))]
    #[cold]
    #[allow(clippy::panic)]
    pub fn report(&self) {
        panic!("internal error at {}", self.text);
    }
}
