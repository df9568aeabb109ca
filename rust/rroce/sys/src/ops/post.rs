// SPDX-License-Identifier: GPL-2.0

//! Kernel clients' chains of requests, and processes' doorbells.

use kernel::prelude::*;

use super::objects::{require, status, AhObject, QpObject, SrqObject};
use crate::bindings::{self, ib_qp, ib_recv_wr, ib_send_wr};
use crate::wr::AhNumber;
use crate::{AhOps, Provider, QpOps, RecvWrs, SendWrs};

/// The status of a post. It follows from what was queued, since the client acts on it: it takes
/// back the buffers of `rest`, and leaves those before it to the device.
///
/// # Safety
///
/// `failed` is what the operation got.
unsafe fn outcome<W>(result: Result, rest: *const W, failed: *mut *const W) -> c_int {
    if rest.is_null() {
        return 0;
    }
    // SAFETY: By the requirements.
    unsafe { failed.write(rest) };
    result.err().unwrap_or(EINVAL).to_errno()
}

pub(super) unsafe extern "C" fn receives<P: Provider>(
    qp: *mut ib_qp,
    next: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract, and the status follows from the rest of the chain.
    unsafe {
        let (_, state, _, Some(kernel)) = QpObject::<P>::state(qp) else {
            return outcome(Err(EINVAL), next, failed);
        };
        let mut chain = RecvWrs::new(next, kernel.0.receives());
        let result =
            require((*qp).srq.is_null(), EINVAL).and_then(|()| state.post_receives(&mut chain));
        outcome(result, chain.rest(), failed)
    }
}

pub(super) unsafe extern "C" fn srq_receives<P: Provider>(
    queue: *mut bindings::ib_srq,
    next: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract, and the status follows from the rest of the chain.
    unsafe {
        let Some(kernel) = &SrqObject::<P>::state(queue).2 else {
            return outcome(Err(EINVAL), next, failed);
        };
        let mut chain = RecvWrs::new(next, &kernel.0);
        outcome(chain.post(), chain.rest(), failed)
    }
}

/// # Safety
///
/// `ah` is a live one of a device of `P`.
unsafe fn ah_number<P: Provider>(ah: *const bindings::ib_ah) -> u32 {
    // SAFETY: By the requirements.
    unsafe { AhObject::<P>::state(ah) }.number()
}

pub(super) unsafe extern "C" fn sends<P: Provider>(
    qp: *mut ib_qp,
    first: *const ib_send_wr,
    failed: *mut *const ib_send_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    let ((_, state, _, kernel), kind) = unsafe { (QpObject::<P>::state(qp), (*qp).qp_type) };
    let Some(kernel) = kernel else {
        // A process could pass requests in the command, with addresses that nothing has checked.
        let result = require(first.is_null(), EINVAL).and_then(|()| state.doorbell());
        // SAFETY: By the core's contract.
        return status(|| result.inspect_err(|_| unsafe { failed.write(first) }));
    };
    let datagrams = matches!(kind, bindings::IB_QPT_UD | bindings::IB_QPT_GSI);
    let ah_number = datagrams.then_some(ah_number::<P> as AhNumber);
    // SAFETY: By the core's contract, and the status follows from the rest of the chain.
    let mut chain = unsafe { SendWrs::new(first, &kernel.0, ah_number) };
    let result = state.post_sends(&mut chain);
    // SAFETY: By the core's contract.
    unsafe { outcome(result, chain.rest(), failed) }
}
