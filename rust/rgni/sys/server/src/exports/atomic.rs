// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni_atomic.h`.

use core::ptr;

use kernel::prelude::*;

use super::{argument, errno, handle, interface, place};
use crate::bindings::{self, rgni_atomic_op, rgni_atomic_type, rgni_iface};
use crate::client::TokenPurpose;
use crate::ops::SERVICE;

exports! {
    unsafe fn rgni_atomic_supported(op: rgni_atomic_op, target: rgni_atomic_type, fetch: bool) -> bool {
        SERVICE.read(|service| service.atomic_supported(op, target, fetch)).unwrap_or(false)
    }

    unsafe fn rgni_atomic(
        iface: *mut rgni_iface,
        atomic: *const bindings::rgni_atomic,
        cookie: u64,
    ) -> c_int {
        errno(|| {
            // SAFETY: The interface is open, and the atomic is valid during the call.
            let (handle, asked) = unsafe { (handle(iface)?, argument(atomic)?) };
            if !handle.client.hears_atomics() {
                return Err(EINVAL);
            }
            let call = match asked.flags & bindings::RGNI_ATOMIC_QUIET {
                0 => TokenPurpose::Atomic(cookie),
                _ => TokenPurpose::QuietAtomic(cookie),
            };
            let post = |lent| handle.interface.atomic(asked, lent);
            // SAFETY: No pages are no promise.
            unsafe { handle.client.lend(&Default::default(), false, call, post) }
        })
    }

    unsafe fn rgni_atomic_words(iface: *mut rgni_iface, count: *mut u32) -> *mut u64 {
        // SAFETY: The interface is open, and the caller gives a place for the result.
        let (interface, Ok(count)) = (unsafe { (interface(iface), place(count)) }) else {
            return ptr::null_mut();
        };
        let words = interface.map_or(&[][..], |interface| interface.words());
        // CAST: There are no more than `RGNI_MAX_ATOMIC_BYTES` holds.
        count.write(words.len() as u32);
        match words {
            [] => ptr::null_mut(),
            _ => words.as_ptr().cast_mut().cast(),
        }
    }

    unsafe fn rgni_atomic_counters(
        iface: *mut rgni_iface,
        counters: *mut bindings::rgni_atomic_counters,
    ) -> c_int {
        errno(|| {
            // SAFETY: The interface is open, and the caller gives a place for the result.
            let (interface, counters) = unsafe { (interface(iface)?, place(counters)?) };
            counters.write(interface.atomic_counters());
            Ok(())
        })
    }
}
