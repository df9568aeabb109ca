// SPDX-License-Identifier: GPL-2.0

//! The `kernel` crate as our crates know it, on top of an older one.
//!
//! Where the kernel's own crate is too old, ours import this one under the names `kernel` and
//! `pin_init`. It passes on what is the same, and has as much of the rest as they use.
//! `amendments/` adds what only the older crate or `core` can define, and `compat.h`
//! does the same for C.

pub use kernel::*;

pub mod alloc;
pub mod bindings;
pub mod cpu;
pub mod cpumask;
pub mod error;
pub mod mm;
pub mod prelude;
pub mod seq_file;
pub mod str;
pub mod sync;
pub mod task;
pub mod time;
pub mod transmute;
pub mod types;
pub mod uaccess;

pub use transmute::zeroed;

/// Formatting.
pub mod fmt {
    pub use core::fmt::{Arguments, Debug, Display, Error, Formatter, Result, Write};
}

/// Logs a warning with a backtrace if the condition holds, and returns the condition.
#[macro_export]
macro_rules! warn_on {
    ($condition:expr) => {
        $crate::warn_if($condition)
    };
}

#[doc(hidden)]
#[inline]
pub fn warn_if(condition: bool) -> bool {
    if condition {
        // SAFETY: Callable from any context.
        unsafe { bindings::rgni_compat_warn() };
    }
    condition
}

/// Whether the static key in a field of a static is on. It reads the key, and patches no code.
///
/// # Safety
///
/// The field must be a static key that C has defined.
#[macro_export]
macro_rules! static_branch_unlikely {
    ($owner:path, $type:ty, $field:ident) => {{
        let owner: *const $type = &raw const $owner;
        let key = (&raw const (*owner).$field).cast::<$crate::bindings::static_key>();
        (&raw const (*key).enabled.counter).read_volatile() > 0
    }};
}
