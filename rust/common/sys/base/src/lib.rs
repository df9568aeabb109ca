// SPDX-License-Identifier: GPL-2.0

//! What the modules need and the `kernel` crate lacks.

mod alarm;
mod bindings;
pub mod debugfs;
pub mod errno;
pub mod jump_label;
mod lent;
pub mod loan;
pub mod lock;
pub mod log;
pub mod noio;
pub mod numa;
pub mod pages;
pub mod param;
pub mod procfs;
pub mod sysctl;
pub mod thread;
pub mod time;
pub mod unload;
pub mod waker;
pub mod workqueue;

pub use lent::Lent;
pub use pages::BvecRange;

/// The major, minor and patch numbers of the modules.
pub const RELEASE: [u16; 3] = [0, 1, 0];

/// A random number.
pub fn random_u64() -> u64 {
    // SAFETY: Callable from any context.
    unsafe { bindings::get_random_u64() }
}
