// SPDX-License-Identifier: GPL-2.0

//! Another module's way to arm fault points.

use core::ptr::NonNull;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

use crate::published::Published;

/// # Invariants
///
/// Both fields are valid for as long as the value is published.
pub(crate) struct Hook {
    pub(crate) armed: NonNull<c_ulong>,
    pub(crate) hit: unsafe extern "C" fn(u32) -> bool,
}

// SAFETY: The word is only read, atomically, and the function takes calls from any thread.
unsafe impl Send for Hook {}
// SAFETY: Likewise.
unsafe impl Sync for Hook {}

pub(crate) static HOOK: Published<Hook> = Published::new();

impl Hook {
    #[inline]
    fn is_armed(&self) -> bool {
        // SAFETY: By the type's invariant. The kernel treats plain word-sized stores as atomic.
        unsafe { Atomic::from_ptr(self.armed.as_ptr()) }.load(Relaxed) != 0
    }
}

/// Whether a hook is set, and wants to be asked.
#[inline]
pub fn is_armed() -> bool {
    HOOK.read(Hook::is_armed).unwrap_or(false)
}

/// Whether a hook is set, and wants the failure at `point` now.
pub fn hit(point: u32) -> bool {
    // SAFETY: By the type's invariant.
    let ask = |hook: &Hook| hook.is_armed() && unsafe { (hook.hit)(point) };
    HOOK.read(ask).unwrap_or(false)
}
