// SPDX-License-Identifier: GPL-2.0

//! What the modules need and the `kernel` crate lacks.

mod bindings;

/// A random number.
pub fn random_u64() -> u64 {
    // SAFETY: Callable from any context.
    unsafe { bindings::get_random_u64() }
}
