// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;

use super::objects::{
    require, status, CqObject, KernelQpGuard, PdObject, QpContents, QpObject, SrqObject,
};
use crate::ah_attr::gid_address;
use crate::bindings::{self, ib_qp, ib_qp_attr, ib_qp_init_attr, ib_udata};
use crate::device::DeviceState;
use crate::handlers::Attachment;
use crate::{
    IbQpState, IbQpType, KernelQp, Provider, QpInitAttr, QpModify, QpOps, QpParts, QueueCap, User,
};

fn init_attr(wanted: &ib_qp_init_attr) -> Result<QpInitAttr> {
    require(
        wanted.create_flags == 0 && wanted.rwq_ind_tbl.is_null(),
        EOPNOTSUPP,
    )?;
    let cap = &wanted.cap;
    Ok(QpInitAttr {
        qp_type: IbQpType::new(wanted.qp_type).ok_or(EOPNOTSUPP)?,
        signal_all: wanted.sq_sig_type == bindings::IB_SIGNAL_ALL_WR,
        sends: QueueCap {
            depth: cap.max_send_wr,
            sges: cap.max_send_sge,
        },
        receives: QueueCap {
            depth: cap.max_recv_wr,
            sges: cap.max_recv_sge,
        },
        inline: cap.max_inline_data,
    })
}

fn describe(init_attr: &QpInitAttr, cap: &mut bindings::ib_qp_cap) {
    (cap.max_send_wr, cap.max_send_sge) = (init_attr.sends.depth, init_attr.sends.sges);
    (cap.max_recv_wr, cap.max_recv_sge) = (init_attr.receives.depth, init_attr.receives.sges);
    cap.max_inline_data = init_attr.inline;
}

pub(super) unsafe extern "C" fn create<P: Provider>(
    qp: *mut ib_qp,
    wanted: *mut ib_qp_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract. The attachment ends with the QP, or here.
    status(|| unsafe {
        let wanted = &mut *wanted;
        let init_attr = init_attr(wanted)?;
        require(
            !wanted.send_cq.is_null() && !wanted.recv_cq.is_null(),
            EINVAL,
        )?;
        let attachment = Attachment::new(qp)?;
        let (device, user) = (DeviceState::<P>::of((*qp).device), User::new(udata));
        let srq = (!wanted.srq.is_null()).then(|| SrqObject::<P>::state(wanted.srq));
        let kernel = || {
            let shared = srq.map(|srq| srq.2.as_ref().map(|kernel| kernel.0.clone()).ok_or(EINVAL));
            let (fast_mrs, handlers) = (device.fast_mrs.clone(), attachment.0.clone());
            KernelQp::new((*qp).pd, wanted, shared.transpose()?, fast_mrs, handlers)
                .map(KernelQpGuard)
        };
        let kernel = user.is_none().then(kernel).transpose()?;
        let parts = QpParts {
            pd: PdObject::<P>::state((*qp).pd),
            send_cq: &CqObject::<P>::state(wanted.send_cq).1,
            recv_cq: &CqObject::<P>::state(wanted.recv_cq).1,
            srq: srq.map(|srq| &srq.1),
            kernel: kernel.as_ref().map(|kernel| kernel.0.clone()),
            handlers: attachment.0.clone(),
        };
        let made = device.provider.qp(parts, init_attr, user.as_ref())?;
        (*qp).qp_num = made.number();
        describe(&made.init_attr(), &mut wanted.cap);
        QpObject::<P>::install(qp, (attachment, made, true, kernel));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify<P: Provider>(
    qp: *mut ib_qp,
    wanted: *mut ib_qp_attr,
    mask: c_int,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        let qp_type = IbQpType::new((*qp).qp_type).ok_or(EINVAL)?;
        let modify = QpModify::from_raw(&*wanted, mask as u32, qp_type)?;
        let (_, state, _, kernel) = QpObject::<P>::state(qp);
        state.modify(&modify)?;
        if let (Some(kernel), Some(IbQpState::Reset)) = (kernel, modify.attr.qp_state) {
            kernel.0.clear();
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query<P: Provider>(
    qp: *mut ib_qp,
    to: *mut ib_qp_attr,
    _: c_int,
    made_with: *mut ib_qp_init_attr,
) -> c_int {
    // SAFETY: The caller holds the device.
    let _queries = unsafe { DeviceState::<P>::of((*qp).device) }.queries.lock();
    // SAFETY: The allocation is valid, and this changes only under that lock.
    if !unsafe { alive::<P>(qp).read() } {
        return EINVAL.to_errno();
    }
    // SAFETY: It is alive, and stays so under that lock.
    let state = unsafe { &QpObject::<P>::state(qp).1 };
    let ((now, draining), init_attr) = (state.query(), state.init_attr());
    let mut attributes = now.to_raw();
    attributes.sq_draining = draining.into();
    describe(&init_attr, &mut attributes.cap);
    // SAFETY: By the core's contract.
    unsafe {
        made_with.write(ib_qp_init_attr {
            event_handler: (*qp).registered_event_handler,
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            srq: (*qp).srq,
            cap: attributes.cap,
            sq_sig_type: if init_attr.signal_all {
                bindings::IB_SIGNAL_ALL_WR
            } else {
                bindings::IB_SIGNAL_REQ_WR
            },
            qp_type: (*qp).qp_type,
            port_num: 1,
            ..Default::default()
        });
        to.write(attributes);
    }
    0
}

pub(super) unsafe extern "C" fn attach<P: Provider>(
    qp: *mut ib_qp,
    group: *mut bindings::ib_gid,
    _: u16,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe { QpObject::<P>::state(qp).1.attach(gid_address(&*group)) })
}

pub(super) unsafe extern "C" fn detach<P: Provider>(
    qp: *mut ib_qp,
    group: *mut bindings::ib_gid,
    _: u16,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe { QpObject::<P>::state(qp).1.detach(gid_address(&*group)) })
}

pub(super) unsafe extern "C" fn destroy<P: Provider>(qp: *mut ib_qp, _: *mut ib_udata) -> c_int {
    // SAFETY: By the core's contract. Once it is not alive, no query uses the rest of it either.
    unsafe {
        let queries = DeviceState::<P>::of((*qp).device).queries.lock();
        alive::<P>(qp).write(false);
        drop(queries);
        QpObject::<P>::destroy(qp);
    }
    0
}

/// `rdma resource` can query a QP during and after its `destroy`, until the core frees it.
fn alive<P: Provider>(qp: *mut ib_qp) -> *mut bool {
    let state = QpObject::<P>::STATE_OFFSET;
    let within = core::mem::offset_of!(QpContents<P>, 2);
    qp.wrapping_byte_add(state).wrapping_byte_add(within).cast()
}
