// SPDX-License-Identifier: GPL-2.0

//! What the modules need and the `kernel` crate lacks.

mod bindings;
pub mod errno;
pub mod lock;
pub mod log;
pub mod noio;
pub mod pages;
pub mod param;
pub mod procfs;
pub mod signal;
pub mod sysctl;
pub mod thread;
pub mod time;

pub use pages::Pages;

/// A random number.
pub fn random_u64() -> u64 {
    // SAFETY: Callable from any context.
    unsafe { bindings::get_random_u64() }
}
