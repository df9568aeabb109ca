// SPDX-License-Identifier: GPL-2.0

//! Lustre's `fail_loc`, as a way to arm rgni's fault points.

use rgni_client::{FaultHook, FaultSource};

use crate::bindings;

/// Lustre sets aside the values from here for gnilnd.
const FIRST_FAIL_LOC: u32 = 0xf000;

struct FailLoc;

impl FaultSource for FailLoc {
    fn hit(point: u32) -> bool {
        // SAFETY: It takes any number.
        unsafe { bindings::rgni_lnet_fail_check(FIRST_FAIL_LOC.wrapping_add(point)) }
    }
}

/// Makes a `fail_loc` of 0xf000 + N arm fault point N, until the result is dropped.
pub fn hook_fail_loc() -> FaultHook {
    // SAFETY: The variable belongs to libcfs, which stays loaded for as long as we do.
    unsafe { FaultHook::install::<FailLoc>(core::ptr::addr_of!(bindings::cfs_fail_loc)) }
}
