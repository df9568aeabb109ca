// SPDX-License-Identifier: GPL-2.0

//! A stand-in's posts and polls. They rest on the core's contract, as [`crate::ops`] do.
//!
//! The provider gets a copy of each request in turn, with kernel addresses for the DMA addresses.

#![allow(clippy::missing_safety_doc)]

use core::{ptr, slice};

use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::sync::atomic::Relaxed;
use rgni_base::errno::EOPNOTSUPP;

use super::adapter::{reach_some, Adapter};
use super::{Datagrams, Personality};
use crate::bindings::{self, ib_device, ib_qp, ib_recv_wr, ib_send_wr, ib_sge};
use crate::DMA_LKEY;

/// The most that the provider takes.
pub(super) const MAX_SGES: u32 = 32;
const GRH: u32 = 40;
const CM_CLASS: u8 = 7;
/// QP0, which RoCE does not have. A datagram for it completes, and is never heard.
const NOBODY: u32 = 0;

pub(super) fn interpose(ops: &mut bindings::ib_device_ops) {
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
    ops.post_srq_recv = Some(post_srq_recv);
    ops.poll_cq = Some(poll_cq);
}

#[repr(C)]
union AnySendWr {
    plain: ib_send_wr,
    rdma: bindings::ib_rdma_wr,
    atomic: bindings::ib_atomic_wr,
    reg: bindings::ib_reg_wr,
    ud: bindings::ib_ud_wr,
}

/// `list` has `count` SGEs.
unsafe fn sges<'a>(list: *const ib_sge, count: c_int) -> Result<&'a [ib_sge]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the requirements.
        count => Ok(unsafe { slice::from_raw_parts(list, count) }),
    }
}

/// Cuts each SGE where its bytes do not adjoin in memory, and returns the number of pieces.
unsafe fn translate(device: *mut ib_device, from: &[ib_sge], to: &mut [ib_sge]) -> Result<c_int> {
    let (mut room, mut count) = (to.iter_mut(), 0);
    for mut rest in from.iter().copied() {
        loop {
            let mut piece = rest;
            if rest.lkey == DMA_LKEY && rest.length != 0 {
                // SAFETY: By the core's contract.
                let found = unsafe { reach_some(device, rest.addr, rest.length) }?;
                (piece.addr, piece.length) = found;
            }
            *room.next().ok_or(EINVAL)? = piece;
            count += 1;
            rest.addr = rest.addr.wrapping_add(piece.length.into());
            rest.length = rest.length.saturating_sub(piece.length);
            if rest.length == 0 {
                break;
            }
        }
    }
    Ok(count)
}

fn is_inline(wr: &ib_send_wr) -> bool {
    wr.send_flags & bindings::IB_SEND_INLINE != 0
}

fn admit(personality: &Personality, wr: &ib_send_wr, sges: &[ib_sge]) -> Result {
    let most = match wr.opcode {
        bindings::IB_WR_ATOMIC_CMP_AND_SWP | bindings::IB_WR_ATOMIC_FETCH_AND_ADD
            if !personality.atomics =>
        {
            return Err(EOPNOTSUPP)
        }
        bindings::IB_WR_LOCAL_INV if !personality.local_invalidate => return Err(EINVAL),
        bindings::IB_WR_RDMA_READ => personality.read_sges,
        _ => personality.send_sges,
    };
    let bytes: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
    let fits = !is_inline(wr) || bytes <= personality.inline.posts.into();
    (fits && sges.len() <= most as usize)
        .then_some(())
        .ok_or(EINVAL)
}

/// `sges` are those of a datagram, with kernel addresses.
unsafe fn is_heard(personality: &Personality, kind: bindings::ib_qp_type, sges: &[ib_sge]) -> bool {
    let header = sges
        .first()
        .filter(|it| it.lkey == DMA_LKEY && it.length >= 2);
    // SAFETY: The client lends those bytes. The second of a MAD is its class.
    let class = || header.map(|it| unsafe { (it.addr as *const u8).add(1).read_volatile() });
    match (personality.datagrams, kind) {
        (Datagrams::UdUnheard | Datagrams::CmOnly, bindings::IB_QPT_UD) => false,
        (Datagrams::CmOnly, _) => class() == Some(CM_CLASS),
        _ => true,
    }
}

unsafe fn send_one(adapter: &Adapter, qp: *mut ib_qp, wr: *const ib_send_wr) -> Result {
    use bindings::*;

    let mut room = [ib_sge::default(); MAX_SGES as usize];
    // SAFETY: By the core's contract, a request starts the structure that its QP's type and its
    // opcode call for. Each of those starts with `plain`. The provider keeps no pointer to it.
    unsafe {
        let (kind, list) = ((*qp).qp_type, sges((*wr).sg_list, (*wr).num_sge)?);
        // The drivers let the marker of a drain through, and so flush it.
        if adapter.is_dead() && !((*wr).opcode == IB_WR_RDMA_WRITE && list.is_empty()) {
            return Err(EIO);
        }
        admit(&adapter.personality, &*wr, list).inspect_err(|error| {
            let (name, opcode) = (adapter.personality.name, (*wr).opcode);
            pr_warn!("{name} refuses a request with opcode {opcode}: {error:?}\n");
        })?;
        let is_datagram = matches!(kind, IB_QPT_UD | IB_QPT_GSI);
        let size = match (*wr).opcode {
            IB_WR_SEND | IB_WR_SEND_WITH_IMM if is_datagram => size_of::<ib_ud_wr>(),
            IB_WR_RDMA_WRITE
            | IB_WR_RDMA_WRITE_WITH_IMM
            | IB_WR_RDMA_READ
            | IB_WR_RDMA_READ_WITH_INV => size_of::<ib_rdma_wr>(),
            IB_WR_ATOMIC_CMP_AND_SWP | IB_WR_ATOMIC_FETCH_AND_ADD => size_of::<ib_atomic_wr>(),
            IB_WR_REG_MR => size_of::<ib_reg_wr>(),
            _ => size_of::<ib_send_wr>(),
        };
        let mut copy: AnySendWr = core::mem::zeroed();
        ptr::copy_nonoverlapping(wr.cast::<u8>(), (&raw mut copy).cast(), size);
        copy.plain.next = ptr::null_mut();
        if !is_inline(&*wr) {
            copy.plain.num_sge = translate((*qp).device, list, &mut room)?;
            copy.plain.sg_list = room.as_mut_ptr();
        }
        if is_datagram && !is_heard(&adapter.personality, kind, &room) {
            copy.ud.remote_qpn = NOBODY;
        }
        let post = adapter.inner.post_send.ok_or(EINVAL)?;
        to_result(post(qp, (&raw const copy).cast(), &mut ptr::null()))
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ib_qp,
    mut next: *const ib_send_wr,
    failed: *mut *const ib_send_wr,
) -> c_int {
    // SAFETY: By the core's contract. A request may be freed as soon as it is posted.
    from_result(|| unsafe {
        let adapter = Adapter::of((*qp).device);
        while !next.is_null() {
            let after = (*next).next;
            send_one(adapter, qp, next).inspect_err(|_| failed.write(next))?;
            next = after;
        }
        Ok(0)
    })
}

unsafe fn receive_each(
    device: *mut ib_device,
    mut next: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
    post: impl Fn(&Adapter, &ib_recv_wr) -> Option<c_int>,
) -> c_int {
    let mut room = [ib_sge::default(); MAX_SGES as usize];
    // SAFETY: By the core's contract. The provider keeps no pointer to a request.
    let mut receive_one = |mut copy: ib_recv_wr| unsafe {
        let (adapter, list) = (Adapter::of(device), sges(copy.sg_list, copy.num_sge)?);
        // Only the marker of a drain has no SGE.
        if adapter.is_dead() && !list.is_empty() {
            return Err(EIO);
        }
        copy.num_sge = translate(device, list, &mut room)?;
        (copy.next, copy.sg_list) = (ptr::null_mut(), room.as_mut_ptr());
        to_result(post(adapter, &copy).ok_or(EINVAL)?)
    };
    // SAFETY: By the core's contract.
    from_result(|| unsafe {
        while let Some(copy) = next.as_ref().copied() {
            receive_one(copy).inspect_err(|_| failed.write(next))?;
            next = copy.next;
        }
        Ok(0)
    })
}

unsafe extern "C" fn post_recv(
    qp: *mut ib_qp,
    first: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        receive_each((*qp).device, first, failed, |adapter, wr| {
            Some(adapter.inner.post_recv?(qp, wr, &mut ptr::null()))
        })
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut bindings::ib_srq,
    first: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        receive_each((*srq).device, first, failed, |adapter, wr| {
            Some(adapter.inner.post_srq_recv?(srq, wr, &mut ptr::null()))
        })
    }
}

unsafe extern "C" fn poll_cq(
    cq: *mut bindings::ib_cq,
    most: c_int,
    to: *mut bindings::ib_wc,
) -> c_int {
    // SAFETY: By the core's contract. The provider fills in as many entries as it says.
    from_result(|| unsafe {
        let adapter = Adapter::of((*cq).device);
        let count = adapter.inner.poll_cq.ok_or(EINVAL)?(cq, most, to);
        if count > 0 && !adapter.personality.gsi_counts_grh {
            let gsi = adapter.gsi.load(Relaxed);
            for wc in slice::from_raw_parts_mut(to, count as usize) {
                if wc.qp as usize == gsi && wc.opcode == bindings::IB_WC_RECV {
                    wc.byte_len = wc.byte_len.saturating_sub(GRH);
                }
            }
        }
        Ok(count)
    })
}
