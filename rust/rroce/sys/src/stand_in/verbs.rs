// SPDX-License-Identifier: GPL-2.0

//! A stand-in's limits and control verbs. They rest on the core's contract, as [`crate::ops`] do.

#![allow(clippy::missing_safety_doc)]

use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use rgni_base::errno::EOPNOTSUPP;

use super::{adapter::Adapter, post::MAX_SGES, Datagrams, Personality, SrqDepth};
use crate::bindings::{self, ib_device, ib_device_attr, ib_qp, ib_qp_init_attr, ib_udata};

pub(super) fn interpose(ops: &mut bindings::ib_device_ops) {
    ops.query_device = Some(query_device);
    ops.alloc_ucontext = Some(refuse_process);
    ops.alloc_mr = Some(create_mr);
    ops.create_cq = Some(create_cq);
    ops.create_srq = Some(create_srq);
    ops.create_qp = Some(create_qp);
    ops.modify_qp = Some(modify_qp);
    ops.destroy_qp = Some(destroy_qp);
}

/// rdma-core would pick the adapter's library.
extern "C" fn refuse_process(_: *mut bindings::ib_ucontext, _: *mut ib_udata) -> c_int {
    EOPNOTSUPP.to_errno()
}

fn narrow(attr: &mut ib_device_attr, to: &Personality) {
    /// The limits have a sign in some kernels.
    fn cap<T: TryFrom<u32> + Ord + Copy>(limit: &mut T, most: u32) {
        *limit = T::try_from(most).map_or(*limit, |most| most.min(*limit));
    }
    cap(&mut attr.max_send_sge, to.send_sges);
    cap(&mut attr.max_recv_sge, to.send_sges);
    cap(&mut attr.max_sge_rd, to.read_sges);
    cap(&mut attr.max_fast_reg_page_list_len, to.mr_pages);
    cap(&mut attr.max_qp_rd_atom, to.reads);
    cap(&mut attr.max_qp_init_rd_atom, to.reads);
    attr.page_size_cap &= to.page_sizes;
    if to.dma {
        attr.atomic_cap = bindings::IB_ATOMIC_HCA;
    }
    match to.srq {
        SrqDepth::None => (attr.max_srq, attr.max_srq_wr, attr.max_srq_sge) = (0, 0, 0),
        SrqDepth::AtMost(depth) | SrqDepth::Below(depth) => cap(&mut attr.max_srq_wr, depth),
    }
}

unsafe extern "C" fn query_device(
    device: *mut ib_device,
    to: *mut ib_device_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let adapter = Adapter::of(device);
        to_result(adapter.inner.query_device.ok_or(EINVAL)?(device, to, udata))?;
        narrow(&mut *to, &adapter.personality);
        Ok(0)
    })
}

unsafe extern "C" fn create_mr(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut bindings::ib_mr {
    // SAFETY: By the core's contract.
    let create = || unsafe {
        let adapter = Adapter::of((*pd).device);
        if pages > adapter.personality.mr_pages {
            return Err(EINVAL);
        }
        adapter.command()?;
        Ok(adapter.inner.alloc_mr.ok_or(EINVAL)?(pd, kind, pages))
    };
    create().unwrap_or_else(Error::to_ptr)
}

/// The provider ignores the vector, so only the log shows it.
unsafe extern "C" fn create_cq(
    cq: *mut bindings::ib_cq,
    wanted: *const bindings::ib_cq_init_attr,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let (adapter, vector) = (Adapter::of((*cq).device), (*wanted).comp_vector);
        pr_info!("a CQ on completion vector {vector}\n");
        Ok(adapter.inner.create_cq.ok_or(EINVAL)?(cq, wanted, attrs))
    })
}

fn admit_srq(personality: &Personality, depth: u32) -> Result {
    match personality.srq {
        SrqDepth::None => Err(EOPNOTSUPP),
        SrqDepth::AtMost(most) if depth <= most => Ok(()),
        SrqDepth::Below(limit) if depth < limit => Ok(()),
        _ => Err(EINVAL),
    }
}

unsafe extern "C" fn create_srq(
    srq: *mut bindings::ib_srq,
    wanted: *mut bindings::ib_srq_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let adapter = Adapter::of((*srq).device);
        admit_srq(&adapter.personality, (*wanted).attr.max_wr)?;
        adapter.command()?;
        Ok(adapter.inner.create_srq.ok_or(EINVAL)?(srq, wanted, udata))
    })
}

fn admit_qp(personality: &Personality, wanted: &ib_qp_init_attr) -> Result {
    if wanted.qp_type == bindings::IB_QPT_UD && personality.datagrams == Datagrams::GsiOnly {
        return Err(EOPNOTSUPP);
    }
    let cap = &wanted.cap;
    let fits = cap.max_send_sge.max(cap.max_recv_sge) <= personality.send_sges
        && cap.max_inline_data <= personality.inline.accepts;
    fits.then_some(()).ok_or(EINVAL)
}

unsafe extern "C" fn create_qp(
    qp: *mut ib_qp,
    wanted: *mut ib_qp_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let adapter = Adapter::of((*qp).device);
        let personality = &adapter.personality;
        admit_qp(personality, &*wanted)?;
        adapter.command()?;
        let mut qps = adapter.qps.lock();
        qps.reserve(1, GFP_KERNEL)?;
        let (create, asked) = (
            adapter.inner.create_qp.ok_or(EINVAL)?,
            (*wanted).cap.max_send_sge,
        );
        if adapter.has_iommu {
            (*wanted).cap.max_send_sge = MAX_SGES;
        }
        to_result(create(qp, wanted, udata)).inspect_err(|_| (*wanted).cap.max_send_sge = asked)?;
        // The room was reserved.
        let _ = qps.push_within_capacity(qp as usize);
        let cap = &mut (*wanted).cap;
        cap.max_inline_data = cap.max_inline_data.min(personality.inline.grants);
        cap.max_send_sge = cap.max_send_sge.min(personality.send_sges);
        if (*wanted).qp_type == bindings::IB_QPT_GSI {
            adapter.gsi.store(qp as usize, Relaxed);
        }
        Ok(0)
    })
}

unsafe extern "C" fn modify_qp(
    qp: *mut ib_qp,
    wanted: *mut bindings::ib_qp_attr,
    mask: c_int,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let adapter = Adapter::of((*qp).device);
        let exceeds =
            |bit, reads: u8| mask as u32 & bit != 0 && u32::from(reads) > adapter.personality.reads;
        if exceeds(bindings::IB_QP_MAX_QP_RD_ATOMIC, (*wanted).max_rd_atomic)
            || exceeds(
                bindings::IB_QP_MAX_DEST_RD_ATOMIC,
                (*wanted).max_dest_rd_atomic,
            )
        {
            return Err(EINVAL);
        }
        match adapter.command() {
            Ok(()) => Ok(adapter.inner.modify_qp.ok_or(EINVAL)?(
                qp, wanted, mask, udata,
            )),
            Err(_) if adapter.personality.death.pretends => Ok(0),
            Err(error) => Err(error),
        }
    })
}

/// Puts a live QP of `adapter` in the error state, behind its owner's back.
pub(super) unsafe fn flush(adapter: &Adapter, qp: *mut ib_qp) {
    let mut error = bindings::ib_qp_attr {
        qp_state: bindings::IB_QPS_ERR,
        ..Default::default()
    };
    if let Some(modify) = adapter.inner.modify_qp {
        let mask = bindings::IB_QP_STATE as c_int;
        // SAFETY: The QP is live. One that refuses the change carries no traffic.
        unsafe { modify(qp, &mut error, mask, core::ptr::null_mut()) };
    }
}

unsafe extern "C" fn destroy_qp(qp: *mut ib_qp, udata: *mut ib_udata) -> c_int {
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        let adapter = Adapter::of((*qp).device);
        // A driver frees its part even if the firmware is gone.
        let _ = adapter.command();
        // A later QP may get the same address.
        let _ = adapter.gsi.cmpxchg(qp as usize, 0, Relaxed);
        adapter.qps.lock().retain(|other| *other != qp as usize);
        Ok(adapter.inner.destroy_qp.ok_or(EINVAL)?(qp, udata))
    })
}
