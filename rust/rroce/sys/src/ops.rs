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
mod objects;
mod post;
mod qp;
mod srq;
mod user;

use crate::bindings::{self, ib_device, ib_udata};
use crate::Provider;
use objects::{
    AhObject, ContextObject, CqObject, Destroy, MwObject, PdObject, QpObject, SrqObject,
};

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
            uverbs_abi_ver: P::USER_ABI_VERSION,

            query_device: Some(device::query::<P>),
            modify_device: Some(device::modify),
            query_port: Some(device::query_port::<P>),
            get_port_immutable: Some(device::describe_port::<P>),
            get_link_layer: Some(device::link_layer),
            query_pkey: Some(device::query_pkey::<P>),
            add_gid: Some(device::add_gid::<P>),
            del_gid: Some(device::delete_gid),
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
            post_srq_recv: Some(post::srq_receives::<P>),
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
        (*device).ops.device_group = bindings::rgni_device_attributes();
        (*device).ops.dealloc_driver = Some(release);
        bindings::ib_set_device_ops(device, ops);
    }
}
