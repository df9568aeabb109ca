// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni_atomic.h`.

use core::ptr;

use kernel::prelude::*;
use rgni_atomic::{Atomic, Cell, Invalid, Op, Type};
use rgni_base::errno::EOPNOTSUPP;
use rgni_base::BvecRange;
use rgni_transport::AtomicRequest;

use super::{argument, errno, handle, interface, place};
use crate::bindings::{self, rgni_atomic_op, rgni_atomic_type, rgni_iface};
use crate::convert;
use crate::token::{Lender, TokenPurpose};

const FLAGS: u32 = bindings::RGNI_ATOMIC_FETCH
    | bindings::RGNI_ATOMIC_FENCE
    | bindings::RGNI_ATOMIC_QUIET
    | bindings::RGNI_ATOMIC_FAIL_FAST;

fn cell(op: rgni_atomic_op, target: rgni_atomic_type, fetch: bool) -> Option<Cell> {
    let (op, target) = Op::from_code(op).zip(Type::from_code(target))?;
    Some(Cell { op, target, fetch })
}

fn request(asked: &bindings::rgni_atomic) -> Result<AtomicRequest> {
    let flag = |bit| asked.flags & bit != 0;
    if flag(!FLAGS) {
        return Err(EINVAL);
    }
    let cell = cell(asked.op, asked.type_, flag(bindings::RGNI_ATOMIC_FETCH)).ok_or(EOPNOTSUPP)?;
    let atomic = Atomic::new(cell, asked.offset, [asked.operand, asked.second]);
    Ok(AtomicRequest {
        peer: convert::peer(asked.peer).ok_or(EINVAL)?,
        atomic: atomic.map_err(|invalid| match invalid {
            Invalid::Unsupported => EOPNOTSUPP,
            Invalid::Misaligned => EINVAL,
        })?,
        fence: flag(bindings::RGNI_ATOMIC_FENCE),
        fail_fast: flag(bindings::RGNI_ATOMIC_FAIL_FAST),
    })
}

exports! {
    unsafe fn rgni_atomic_supported(op: rgni_atomic_op, target: rgni_atomic_type, fetch: bool) -> bool {
        cell(op, target, fetch).is_some_and(Cell::is_supported)
    }

    unsafe fn rgni_atomic(
        iface: *mut rgni_iface,
        atomic: *const bindings::rgni_atomic,
        cookie: u64,
    ) -> c_int {
        errno(|| {
            // SAFETY: The interface is open, and the atomic is valid during the call.
            let (handle, asked) = unsafe { (handle(iface)?, argument(atomic)?) };
            if !handle.hears_atomics {
                return Err(EINVAL);
            }
            let quiet = asked.flags & bindings::RGNI_ATOMIC_QUIET != 0;
            let (request, purpose) = (request(asked)?, TokenPurpose::Atomic { cookie, quiet });
            let post = |lent| handle.interface.atomic(&request, lent);
            // SAFETY: No pages are no promise.
            unsafe { Lender::lend(&handle.lender, BvecRange::EMPTY, false, ptr::null(), purpose, post) }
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
            let sum = interface.atomic_counters();
            counters.write(bindings::rgni_atomic_counters {
                writes: sum.local.writes,
                reads: sum.local.reads,
                errors: sum.errors,
                remote_writes: sum.remote.writes,
                remote_reads: sum.remote.reads,
            });
            Ok(())
        })
    }
}
