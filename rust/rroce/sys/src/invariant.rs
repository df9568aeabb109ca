// SPDX-License-Identifier: GPL-2.0

//! Reports of states that only a bug can reach.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

/// Warns, once for each place. The caller then does the least harmful thing.
macro_rules! bug {
    ($what:literal) => {{
        static REPORTED: ::kernel::sync::atomic::Atomic<u32> =
            ::kernel::sync::atomic::Atomic::new(0);
        $crate::invariant::report(&REPORTED, concat!(file!(), ":", line!(), ": ", $what))
    }};
}

/// Passes on an `Option`, and reports a `bug!` if it is `None`.
macro_rules! must {
    ($value:expr) => {{
        let value = $value;
        if value.is_none() {
            $crate::invariant::bug!("an operation that cannot fail has failed");
        }
        value
    }};
}

pub(crate) use {bug, must};

#[cold]
pub(crate) fn report(reported: &Atomic<u32>, text: &str) {
    if reported.xchg(1, Relaxed) == 0 {
        pr_err!("internal error at {text}\n");
        kernel::warn_on!(true);
    }
}
