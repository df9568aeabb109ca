// SPDX-License-Identifier: GPL-2.0

//! Lustre's fault injection.

use kernel::prelude::*;
use kernel::sync::atomic::Atomic;

use crate::bindings;

/// Lustre's `fail_loc`, which is zero while nothing is to fail.
pub fn fail_loc() -> &'static Atomic<c_ulong> {
    // SAFETY: The variable belongs to libcfs, which stays loaded for as long as we do. The kernel
    // treats plain word-sized accesses as atomic.
    unsafe { Atomic::from_ptr(core::ptr::addr_of_mut!(bindings::cfs_fail_loc)) }
}

/// Whether `fail_loc` asks for the failure with this number now. It does not sleep.
pub fn fail_check(id: u32) -> bool {
    // SAFETY: It takes any number.
    unsafe { bindings::rgni_lnet_fail_check(id) }
}
