// SPDX-License-Identifier: GPL-2.0

//! An event that happens once.

use kernel::prelude::*;

use crate::{bindings, types::Opaque};

/// A `struct completion`.
#[pin_data]
pub struct Completion {
    #[pin]
    raw: Opaque<bindings::completion>,
}

// SAFETY: It belongs to no thread.
unsafe impl Send for Completion {}
// SAFETY: It has a lock of its own.
unsafe impl Sync for Completion {}

impl Completion {
    /// One that has not happened.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid, and pinned.
            raw <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Ends all waits, also later ones.
    pub fn complete_all(&self) {
        // SAFETY: It is initialised.
        unsafe { bindings::complete_all(self.raw.get()) }
    }

    /// Sleeps until then.
    pub fn wait_for_completion(&self) {
        // SAFETY: It is initialised.
        unsafe { bindings::wait_for_completion(self.raw.get()) }
    }
}
