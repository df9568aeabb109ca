// SPDX-License-Identifier: GPL-2.0

//! Address spaces.

use core::ops::Deref;
use core::ptr::NonNull;

use crate::bindings;
use crate::types::{AlwaysRefCounted, Opaque};

/// An `mm_struct`. A reference keeps the structure, but not its mappings.
#[repr(transparent)]
pub struct Mm(Opaque<bindings::mm_struct>);

// SAFETY: Any thread may drop the last reference.
unsafe impl Send for Mm {}
// SAFETY: It has no method that touches the structure.
unsafe impl Sync for Mm {}

impl Mm {
    /// The structure, for C.
    pub fn as_raw(&self) -> *mut bindings::mm_struct {
        self.0.get()
    }
}

// SAFETY: `mmgrab` keeps the structure until `mmdrop`.
unsafe impl AlwaysRefCounted for Mm {
    fn inc_ref(&self) {
        // SAFETY: The reference shows that it is alive.
        unsafe { bindings::rgni_compat_mmgrab(self.as_raw()) }
    }

    unsafe fn dec_ref(mm: NonNull<Self>) {
        // SAFETY: The caller gives up a count.
        unsafe { bindings::rgni_compat_mmdrop(mm.as_ptr().cast()) }
    }
}

/// An address space that a process is using.
#[repr(transparent)]
pub struct MmWithUser(Mm);

impl Deref for MmWithUser {
    type Target = Mm;

    fn deref(&self) -> &Mm {
        &self.0
    }
}
