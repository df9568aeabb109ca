// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use core::mem::MaybeUninit;
use core::slice;

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;
use rgni_roce::Extra;
use rgni_util::bug;

use super::{provider, require, status, CqObject, User};
use crate::bindings::{self, ib_cq, ib_wc};
use crate::handlers::Attachment;
use crate::{CqOps, Cqe, Provider};

/// The array that a kernel client polls into.
pub struct WcArray<'a> {
    room: &'a mut [MaybeUninit<ib_wc>],
    count: usize,
    /// The address of the CQ.
    cq: usize,
}

impl WcArray<'_> {
    /// Whether it can take another.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.count < self.room.len()
    }

    /// Adds a completion, unless its QP has been destroyed.
    pub fn push(&mut self, cqe: Cqe) {
        let (completion, qp) = (&cqe.completion, cqe.qp.object());
        let Some(room) = self.room.get_mut(self.count).filter(|_| cqe.cq == self.cq) else {
            return bug!("a completion has no room, or is in the wrong queue");
        };
        if qp.is_null() {
            return;
        }
        let wc = room.write(ib_wc {
            status: completion.status as u32,
            opcode: completion.kind as u32,
            byte_len: completion.length,
            qp,
            port_num: 1,
            ..Default::default()
        });
        wc.__bindgen_anon_1.wr_id = completion.id;
        let mut flags;
        (wc.ex.invalidate_rkey, flags) = match completion.extra {
            Extra::None => (0, 0),
            Extra::Immediate(bytes) => (u32::from_ne_bytes(bytes), bindings::IB_WC_WITH_IMM),
            Extra::Invalidate(key) => (key, bindings::IB_WC_WITH_INVALIDATE),
        };
        if let Some(source) = completion.source {
            flags |= bindings::IB_WC_GRH | bindings::IB_WC_WITH_NETWORK_HDR_TYPE;
            flags |= source.vlan.map_or(0, |_| bindings::IB_WC_WITH_VLAN);
            (wc.src_qp, wc.vlan_id) = (source.qp, source.vlan.unwrap_or(0));
            wc.network_hdr_type = match source.ipv6 {
                true => bindings::RDMA_NETWORK_IPV6,
                false => bindings::RDMA_NETWORK_IPV4,
            } as u8;
        }
        wc.wc_flags = flags as c_int;
        // OVERFLOW: It was below the array's length.
        self.count += 1;
    }
}

// The engine's numbers are the kernel's.
kernel::static_assert!(rgni_roce::WcOpcode::Register as u32 == bindings::IB_WC_REG_MR);

pub(super) unsafe extern "C" fn create<P: Provider>(
    queue: *mut ib_cq,
    wanted: *const bindings::ib_cq_init_attr,
    command: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: By the core's contract. The attachment ends with the queue, or here.
    status(|| unsafe {
        require((*wanted).flags == 0, EOPNOTSUPP)?;
        let user = (!command.is_null())
            .then(|| User::<P>::new(bindings::rgni_driver_udata(command)))
            .flatten();
        let attachment = Attachment::new(queue)?;
        let made = provider::<P>((*queue).device).cq(
            (*wanted).cqe,
            attachment.0.clone(),
            user.as_ref(),
        )?;
        (*queue).cqe = made.capacity() as c_int;
        CqObject::<P>::install(queue, (attachment, made));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn resize<P: Provider, Size: Into<i64>>(
    queue: *mut ib_cq,
    size: Size,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        let state = &CqObject::<P>::state(queue).1;
        state.resize(size.into().try_into()?, User::new(udata).as_ref())?;
        (*queue).cqe = state.capacity() as c_int;
        Ok(())
    })
}

pub(super) unsafe extern "C" fn poll<P: Provider>(
    queue: *mut ib_cq,
    most: c_int,
    to: *mut ib_wc,
) -> c_int {
    if most <= 0 {
        return if most == 0 { 0 } else { EINVAL.to_errno() };
    }
    // SAFETY: By the core's contract, with room for that many.
    let (state, room) = unsafe {
        (
            &CqObject::<P>::state(queue).1,
            slice::from_raw_parts_mut(to.cast(), most as usize),
        )
    };
    let mut wcs = WcArray {
        room,
        count: 0,
        cq: queue as usize,
    };
    state.poll(&mut wcs);
    wcs.count as c_int
}

pub(super) unsafe extern "C" fn arm<P: Provider>(
    queue: *mut ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: By the core's contract.
    let state = unsafe { &CqObject::<P>::state(queue).1 };
    let missed = state.arm(flags & bindings::IB_CQ_SOLICITED_MASK == bindings::IB_CQ_SOLICITED);
    (missed && flags & bindings::IB_CQ_REPORT_MISSED_EVENTS != 0).into()
}

/// The core cancels the queue's polling work before it destroys the queue. A late notification
/// would start that work again.
pub(super) unsafe extern "C" fn silence<P: Provider>(queue: *mut ib_cq) -> c_int {
    // SAFETY: By the core's contract.
    unsafe { CqObject::<P>::state(queue) }.0.cut();
    0
}
