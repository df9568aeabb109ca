// SPDX-License-Identifier: GPL-2.0

//! The operations that the RDMA core calls, each turned into a call of the [`Provider`].
//!
//! All rest on the core's contract. The objects that it passes are of this device, were made by
//! the matching operation, and are not destroyed during the call or before what was made from
//! them. The other pointers are valid for the call. The one exception is `query_qp`.

// That contract is the safety section of each.
#![allow(clippy::missing_safety_doc)]

mod ah;
mod cq;
mod device;
mod mr;

mod post;
mod qp;
mod srq;
mod user;

pub use cq::WcArray;

pub use post::{RecvWrs, SendWr, SendWrs};
pub use qp::QpModify;
pub use user::User;

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::bindings::{
    self, ib_ah, ib_cq, ib_device, ib_mw, ib_pd, ib_qp, ib_srq, ib_ucontext, ib_udata,
};
use crate::handlers::Attachment;
use crate::{link, KernelQp, Provider, RecvQueue};

/// The version of rxe's user ABI.
const USER_ABI: u32 = 2;

/// A structure of the core's, in an allocation of the core's that has room for our state.
#[repr(C)]
pub(crate) struct Object<C, T> {
    core: C,
    state: T,
}

impl<C, T> Object<C, T> {
    pub(crate) const SIZE: usize = {
        assert!(align_of::<T>() <= align_of::<C>());
        size_of::<Self>()
    };

    /// # Safety
    ///
    /// `core` is the start of [`Self::SIZE`] bytes, which have no state yet.
    pub(crate) unsafe fn install(core: *mut C, state: T) {
        // SAFETY: By the requirements.
        unsafe { (&raw mut (*core.cast::<Self>()).state).write(state) }
    }

    /// # Safety
    ///
    /// `core` has had a `T` installed, which is not destroyed during `'a`.
    pub(crate) unsafe fn state<'a>(core: *const C) -> &'a T {
        // SAFETY: By the requirements.
        unsafe { &(*core.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// `core` has had a `T` installed, which nothing uses now or later.
    pub(crate) unsafe fn destroy(core: *mut C) {
        // SAFETY: By the requirements.
        unsafe { (&raw mut (*core.cast::<Self>()).state).drop_in_place() }
    }
}

// An attachment comes first, so that no handler is called while the rest is dropped.
type ContextObject<P> = Object<ib_ucontext, <P as Provider>::Context>;
type PdObject<P> = Object<ib_pd, <P as Provider>::Pd>;
type AhObject<P> = Object<ib_ah, <P as Provider>::Ah>;
type MwObject<P> = Object<ib_mw, <P as Provider>::Mw>;
type CqObject<P> = Object<ib_cq, (Attachment<ib_cq>, <P as Provider>::Cq)>;
type SrqObject<P> = Object<
    ib_srq,
    (
        Attachment<ib_srq>,
        <P as Provider>::Srq,
        Option<RecvQueueGuard>,
    ),
>;
/// The third says whether it is alive, and stays readable until the core frees the allocation.
type QpContents<P> = (
    Attachment<ib_qp>,
    <P as Provider>::Qp,
    bool,
    Option<KernelQpGuard>,
);
type QpObject<P> = Object<ib_qp, QpContents<P>>;

/// Takes a kernel client's requests from the provider when their QP is destroyed.
struct KernelQpGuard(Arc<KernelQp>);

impl Drop for KernelQpGuard {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// The same for an SRQ.
struct RecvQueueGuard(Arc<RecvQueue>);

impl Drop for RecvQueueGuard {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// # Safety
///
/// `device` is the one of an operation of `P`, and `'a` lies within that call.
unsafe fn provider<'a, P: Provider>(device: *mut ib_device) -> &'a P {
    // SAFETY: By the core's contract.
    &unsafe { link::of::<P>(device) }.provider
}

/// The status of an operation.
fn status(operation: impl FnOnce() -> Result) -> c_int {
    operation().map_or_else(Error::to_errno, |()| 0)
}

fn require(condition: bool, error: Error) -> Result {
    condition.then_some(()).ok_or(error)
}

/// Lets each kind of object have the same operation for its end.
trait Destroy {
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

/// # Safety
///
/// `device` is not yet registered, and has the state of a `P`, which `release` destroys.
pub(crate) unsafe fn install<P: Provider>(
    device: *mut ib_device,
    release: unsafe extern "C" fn(*mut ib_device),
) {
    // A constant, since it is too large for the stack.
    let ops = &const {
        bindings::ib_device_ops {
            driver_id: bindings::RDMA_DRIVER_RXE,
            uverbs_abi_ver: USER_ABI,

            query_device: Some(device::query::<P>),
            query_port: Some(device::query_port),
            get_port_immutable: Some(device::describe_port),
            get_link_layer: Some(device::link_layer),
            query_pkey: Some(device::partition_key),
            alloc_hw_port_stats: Some(device::describe_counters::<P>),
            get_hw_stats: Some(device::read_counters::<P>),

            size_ib_ucontext: ContextObject::<P>::SIZE,
            alloc_ucontext: Some(user::open::<P>),
            dealloc_ucontext: Some(ContextObject::<P>::end),
            disassociate_ucontext: Some(user::disassociate),
            mmap: Some(user::map::<P>),

            size_ib_pd: PdObject::<P>::SIZE,
            alloc_pd: Some(mr::create_pd::<P>),
            dealloc_pd: Some(PdObject::<P>::end_with::<*mut ib_udata>),
            get_dma_mr: Some(mr::refuse_dma_mr),
            reg_user_mr: Some(mr::create_pinned::<P>),
            alloc_mr: Some(mr::create_fast::<P>),
            map_mr_sg: Some(mr::map::<P>),
            dereg_mr: Some(mr::destroy_mr::<P>),
            size_ib_mw: MwObject::<P>::SIZE,
            alloc_mw: Some(mr::create_mw::<P>),
            dealloc_mw: Some(mr::destroy_mw::<P>),

            size_ib_ah: AhObject::<P>::SIZE,
            create_ah: Some(ah::create_ah::<P>),
            create_user_ah: Some(ah::create_ah::<P>),
            query_ah: Some(ah::query_ah::<P>),
            destroy_ah: Some(AhObject::<P>::end_with::<u32>),

            size_ib_cq: CqObject::<P>::SIZE,
            create_cq: Some(cq::create::<P>),
            resize_user_cq: Some(cq::resize::<P, _>),
            poll_cq: Some(cq::poll::<P>),
            req_notify_cq: Some(cq::arm::<P>),
            pre_destroy_cq: Some(cq::silence::<P>),
            destroy_cq: Some(CqObject::<P>::end_with::<*mut ib_udata>),

            size_ib_srq: SrqObject::<P>::SIZE,
            create_srq: Some(srq::create::<P>),
            modify_srq: Some(srq::modify::<P>),
            query_srq: Some(srq::query::<P>),
            post_srq_recv: Some(post::uses_srq::<P>),
            destroy_srq: Some(SrqObject::<P>::end_with::<*mut ib_udata>),

            size_ib_qp: QpObject::<P>::SIZE,
            create_qp: Some(qp::create::<P>),
            modify_qp: Some(qp::modify::<P>),
            query_qp: Some(qp::query::<P>),
            post_send: Some(post::sends::<P>),
            post_recv: Some(post::receives::<P>),
            attach_mcast: Some(qp::attach::<P>),
            detach_mcast: Some(qp::detach::<P>),
            destroy_qp: Some(qp::destroy::<P>),
            // SAFETY: Zeroes are no operation, no size and no owner.
            ..unsafe { core::mem::zeroed() }
        }
    };
    // SAFETY: Nothing else uses the device yet. The call copies the operations, and each suits a
    // device of `P`.
    unsafe {
        (*device).ops.owner = bindings::rgni_this_module();
        (*device).ops.dealloc_driver = Some(release);
        bindings::ib_set_device_ops(device, ops);
    }
}
