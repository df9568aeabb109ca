// SPDX-License-Identifier: GPL-2.0

//! What the operations share: the state of each kind of object, and its end.

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::bindings::{ib_ah, ib_cq, ib_device, ib_mw, ib_pd, ib_qp, ib_srq, ib_ucontext};
use crate::device::DeviceState;
use crate::handlers::Attachment;
use crate::object::Object;
use crate::{KernelQp, Provider, RecvQueue};

// An attachment comes first, so that no handler is called while the rest is dropped.
pub(super) type ContextObject<P> = Object<ib_ucontext, <P as Provider>::Context>;
pub(super) type PdObject<P> = Object<ib_pd, <P as Provider>::Pd>;
pub(super) type AhObject<P> = Object<ib_ah, <P as Provider>::Ah>;
pub(super) type MwObject<P> = Object<ib_mw, <P as Provider>::Mw>;
pub(super) type CqObject<P> = Object<ib_cq, (Attachment<ib_cq>, <P as Provider>::Cq)>;
pub(super) type SrqObject<P> = Object<
    ib_srq,
    (
        Attachment<ib_srq>,
        <P as Provider>::Srq,
        Option<RecvQueueGuard>,
    ),
>;
/// The third says whether it is alive, and stays readable until the core frees the allocation.
pub(super) type QpContents<P> = (
    Attachment<ib_qp>,
    <P as Provider>::Qp,
    bool,
    Option<KernelQpGuard>,
);
pub(super) type QpObject<P> = Object<ib_qp, QpContents<P>>;

/// Takes a kernel client's requests from the provider when their QP is destroyed.
pub(super) struct KernelQpGuard(pub(super) Arc<KernelQp>);

impl Drop for KernelQpGuard {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// The same for an SRQ.
pub(super) struct RecvQueueGuard(pub(super) Arc<RecvQueue>);

impl Drop for RecvQueueGuard {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// # Safety
///
/// `device` is the one of an operation of `P`, and `'a` lies within that call.
pub(super) unsafe fn provider<'a, P: Provider>(device: *mut ib_device) -> &'a P {
    // SAFETY: By the core's contract.
    &unsafe { DeviceState::<P>::of(device) }.provider
}

/// The status of an operation.
pub(super) fn status(operation: impl FnOnce() -> Result) -> c_int {
    operation().map_or_else(Error::to_errno, |()| 0)
}

pub(super) fn require(condition: bool, error: Error) -> Result {
    condition.then_some(()).ok_or(error)
}

/// Lets each kind of object have the same operation for its end.
pub(super) trait Destroy {
    type Core;

    unsafe extern "C" fn end(core: *mut Self::Core);

    unsafe extern "C" fn end_with<A>(core: *mut Self::Core, _: A) -> c_int {
        // SAFETY: The same operation.
        unsafe { Self::end(core) };
        0
    }
}

impl<C, T> Destroy for Object<C, T> {
    type Core = C;

    unsafe extern "C" fn end(core: *mut C) {
        // SAFETY: By the core's contract this is the object's last operation.
        unsafe { Self::destroy(core) }
    }
}
