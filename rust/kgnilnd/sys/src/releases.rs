// SPDX-License-Identifier: GPL-2.0

//! Gives Lustre 2.17 the interface of later releases. `releases.mk` finds what a tree has.

use kernel::prelude::*;

use crate::bindings::{self, lnet_msg, lnet_ni};

/// Has an `lnd_recv` of later releases.
pub(crate) trait LndRecv {
    /// # Safety
    ///
    /// Only LNet may call this, as the `lnd_recv` of a registered table.
    unsafe extern "C" fn recv(
        ni: *mut lnet_ni,
        cookie: *mut c_void,
        raw: *mut lnet_msg,
        delayed: c_int,
        sink: *mut bindings::iov_iter,
        sent: c_uint,
    ) -> c_int;

    /// An entry that has only the `lnd_recv` that this release calls for.
    fn recv_only() -> bindings::lnet_lnd {
        bindings::lnet_lnd {
            #[cfg(lnet_has_recv_iter)]
            lnd_recv: Some(Self::recv),
            #[cfg(not(lnet_has_recv_iter))]
            lnd_recv: Some(Self::recv_pages),
            ..Default::default()
        }
    }

    /// # Safety
    ///
    /// Only LNet may call this, as the `lnd_recv` of a registered table.
    #[cfg(not(lnet_has_recv_iter))]
    unsafe extern "C" fn recv_pages(
        ni: *mut lnet_ni,
        cookie: *mut c_void,
        raw: *mut lnet_msg,
        delayed: c_int,
        count: c_uint,
        pages: *mut bindings::bio_vec,
        offset: c_uint,
        wanted: c_uint,
        sent: c_uint,
    ) -> c_int {
        use kernel::bindings::{iov_iter_advance, iov_iter_bvec, ITER_DEST};

        // If nothing is wanted there are no pages to skip into.
        let skip = if wanted == 0 { 0 } else { offset as usize };
        let end = skip + wanted as usize;
        let mut sink = bindings::iov_iter::default();
        // SAFETY: LNet has checked that the pages reach to `end`. The rest is passed on as it came.
        unsafe {
            iov_iter_bvec(&mut sink, ITER_DEST, pages, count as c_ulong, end);
            iov_iter_advance(&mut sink, skip);
            Self::recv(ni, cookie, raw, delayed, &mut sink, sent)
        }
    }
}

/// Binds an interface to the partitions near its device, unless the administrator chose some.
///
/// # Safety
///
/// `ni` must be inside `lnd_startup`, with its device's partition set.
#[cfg(lnet_has_default_cpts)]
pub(crate) unsafe fn set_default_partitions(ni: *mut lnet_ni) -> Result {
    // SAFETY: By the caller's promise.
    kernel::error::to_result(unsafe { bindings::lnet_ni_set_default_cpts(ni) })
}

/// LNet has already bound the interface, by default to all partitions.
///
/// # Safety
///
/// Any call is safe.
#[cfg(not(lnet_has_default_cpts))]
pub(crate) unsafe fn set_default_partitions(_: *mut lnet_ni) -> Result {
    Ok(())
}

/// When LNet set the deadline of `message`, in nanoseconds.
///
/// # Safety
///
/// The caller must own `message`, which must be committed for sending.
#[cfg(lnet_has_start_time)]
pub(crate) unsafe fn start_time(message: *mut lnet_msg, _timeout: i64) -> i64 {
    // SAFETY: By the caller's promise.
    unsafe { (*message).msg_t_start }
}

/// The earliest start that does not credit a message with an attempt too many.
///
/// A deadline is a second and a whole number of time-outs after the start. So the attempts come
/// out right for a message that is younger than `timeout`, and too few for an older one.
///
/// # Safety
///
/// Any call is safe.
#[cfg(not(lnet_has_start_time))]
pub(crate) unsafe fn start_time(_: *mut lnet_msg, timeout: i64) -> i64 {
    // SAFETY: It only reads the clock.
    let now = unsafe { kernel::bindings::ktime_get() };
    now - timeout + kernel::time::Delta::from_secs(1).as_nanos() + 1
}
