// SPDX-License-Identifier: GPL-2.0

//! Keeps allocations from starting I/O, which could wait for the allocator itself.

use crate::bindings;

/// Runs `action` with every allocation treated as `GFP_NOIO`.
#[inline]
pub fn scope<R>(action: impl FnOnce() -> R) -> R {
    // SAFETY: It only changes flags of the current task.
    let saved = unsafe { bindings::rgni_memalloc_noio_save() };
    let result = action();
    // SAFETY: Likewise. Closures nest, so scopes end in the right order.
    unsafe { bindings::rgni_memalloc_noio_restore(saved) };
    result
}
