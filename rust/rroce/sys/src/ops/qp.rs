// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;
use rgni_roce::{Access, Changes, Mtu, Psn, QpType, State};

use super::{
    ah, require, status, CqObject, KernelQpGuard, PdObject, QpContents, QpObject, SrqObject, User,
};
use crate::bindings::{self, ib_qp, ib_qp_attr, ib_qp_init_attr, ib_udata};
use crate::handlers::Attachment;
use crate::{link, KernelQp, Provider, QpInitAttr, QpOps, QpParts, QueueCap};

fn options(wanted: &ib_qp_init_attr) -> Result<QpInitAttr> {
    require(
        wanted.create_flags == 0 && wanted.rwq_ind_tbl.is_null(),
        EOPNOTSUPP,
    )?;
    let cap = &wanted.cap;
    Ok(QpInitAttr {
        qp_type: match wanted.qp_type {
            bindings::IB_QPT_RC => QpType::Rc,
            bindings::IB_QPT_UC => QpType::Uc,
            bindings::IB_QPT_UD | bindings::IB_QPT_GSI => QpType::Ud,
            _ => return Err(EOPNOTSUPP),
        },
        gsi: wanted.qp_type == bindings::IB_QPT_GSI,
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

fn describe(options: &QpInitAttr, cap: &mut bindings::ib_qp_cap) {
    (cap.max_send_wr, cap.max_send_sge) = (options.sends.depth, options.sends.sges);
    (cap.max_recv_wr, cap.max_recv_sge) = (options.receives.depth, options.receives.sges);
    cap.max_inline_data = options.inline;
}

pub(super) unsafe extern "C" fn create<P: Provider>(
    qp: *mut ib_qp,
    wanted: *mut ib_qp_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract. The attachment ends with the QP, or here.
    status(|| unsafe {
        let wanted = &mut *wanted;
        let options = options(wanted)?;
        require(
            !wanted.send_cq.is_null() && !wanted.recv_cq.is_null(),
            EINVAL,
        )?;
        let attachment = Attachment::new(qp)?;
        let (link, user) = (link::of::<P>((*qp).device), User::new(udata));
        let srq = (!wanted.srq.is_null()).then(|| SrqObject::<P>::state(wanted.srq));
        let kernel = || {
            let shared = srq.map(|srq| srq.2.as_ref().map(|kernel| kernel.0.clone()).ok_or(EINVAL));
            let (fast_mrs, handlers) = (link.fast_mrs.clone(), attachment.0.clone());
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
        let made = link.provider.qp(parts, options, user.as_ref())?;
        (*qp).qp_num = made.number();
        describe(&made.options(), &mut wanted.cap);
        QpObject::<P>::install(qp, (attachment, made, true, kernel));
        Ok(())
    })
}

/// A request to change a QP.
pub struct QpModify {
    /// What is to change. Each value is in its range.
    pub changes: Changes,
    kind: bindings::ib_qp_type,
    mask: u32,
}

impl QpModify {
    /// Whether a QP in that state may make this transition, with just these attributes.
    pub fn is_allowed_from(&self, state: State) -> bool {
        let next = self.changes.state.unwrap_or(state);
        // SAFETY: It looks both states and the QP's type up in a table that has them.
        unsafe { bindings::ib_modify_qp_is_ok(state as u32, next as u32, self.kind, self.mask) }
    }
}

/// # Safety
///
/// With `IB_QP_AV` in the mask, the caller holds the vector's GID entry.
unsafe fn changes(wanted: &ib_qp_attr, mask: u32) -> Result<Changes> {
    let has = |bit| mask & bit != 0;
    let unsupported =
        !bindings::IB_QP_ATTR_STANDARD_BITS | bindings::IB_QP_ALT_PATH | bindings::IB_QP_CAP;
    require(!has(unsupported), EOPNOTSUPP)?;
    require(
        !has(bindings::IB_QP_PKEY_INDEX) || wanted.pkey_index == 0,
        EINVAL,
    )?;
    require(!has(bindings::IB_QP_PORT) || wanted.port_num == 1, EINVAL)?;
    // SAFETY: By the requirements, since it is only called with that bit.
    let path = || unsafe { ah::from_vector(&wanted.ah_attr) }.map(Some);
    let changes = Changes {
        state: has(bindings::IB_QP_STATE)
            .then(|| State::new(wanted.qp_state).ok_or(EINVAL))
            .transpose()?,
        mtu: has(bindings::IB_QP_PATH_MTU)
            .then(|| Mtu::new(wanted.path_mtu).ok_or(EINVAL))
            .transpose()?,
        path: has(bindings::IB_QP_AV).then(path).transpose()?,
        access: has(bindings::IB_QP_ACCESS_FLAGS).then_some(Access(wanted.qp_access_flags as u32)),
        qkey: has(bindings::IB_QP_QKEY).then_some(wanted.qkey),
        dest_qpn: has(bindings::IB_QP_DEST_QPN).then_some(wanted.dest_qp_num),
        rq_psn: has(bindings::IB_QP_RQ_PSN).then_some(Psn::new(wanted.rq_psn)),
        sq_psn: has(bindings::IB_QP_SQ_PSN).then_some(Psn::new(wanted.sq_psn)),
        timeout: has(bindings::IB_QP_TIMEOUT).then_some(wanted.timeout),
        retry_cnt: has(bindings::IB_QP_RETRY_CNT).then_some(wanted.retry_cnt),
        rnr_retry: has(bindings::IB_QP_RNR_RETRY).then_some(wanted.rnr_retry),
        min_rnr_timer: has(bindings::IB_QP_MIN_RNR_TIMER).then_some(wanted.min_rnr_timer),
        max_rd_atomic: has(bindings::IB_QP_MAX_QP_RD_ATOMIC).then_some(wanted.max_rd_atomic),
        max_dest_rd_atomic: has(bindings::IB_QP_MAX_DEST_RD_ATOMIC)
            .then_some(wanted.max_dest_rd_atomic),
        report_drain: has(bindings::IB_QP_EN_SQD_ASYNC_NOTIFY)
            .then_some(wanted.en_sqd_async_notify != 0),
    };
    require(changes.are_in_range(), EINVAL).map(|()| changes)
}

pub(super) unsafe extern "C" fn modify<P: Provider>(
    qp: *mut ib_qp,
    wanted: *mut ib_qp_attr,
    mask: c_int,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        let (kind, mask) = ((*qp).qp_type, mask as u32);
        let modify = QpModify {
            changes: changes(&*wanted, mask)?,
            kind,
            mask,
        };
        let (_, state, _, kernel) = QpObject::<P>::state(qp);
        state.modify(&modify)?;
        if let (Some(kernel), Some(State::Reset)) = (kernel, modify.changes.state) {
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
    let _queries = unsafe { link::of::<P>((*qp).device) }.queries.lock();
    // SAFETY: The allocation is valid, and this changes only under that lock.
    if !unsafe { alive::<P>(qp).read() } {
        return EINVAL.to_errno();
    }
    // SAFETY: It is alive, and stays so under that lock.
    let state = unsafe { &QpObject::<P>::state(qp).1 };
    let ((now, draining), options) = (state.query(), state.options());
    let mut attributes = ib_qp_attr {
        qp_state: now.state as u32,
        cur_qp_state: now.state as u32,
        path_mtu: now.mtu.code(),
        qkey: now.qkey,
        rq_psn: now.rq_psn.get(),
        sq_psn: now.sq_psn.get(),
        dest_qp_num: now.dest_qpn,
        qp_access_flags: now.access.0 as c_int,
        ah_attr: now.path.as_ref().map(ah::to_vector).unwrap_or_default(),
        en_sqd_async_notify: now.report_drain.into(),
        sq_draining: draining.into(),
        max_rd_atomic: now.max_rd_atomic,
        max_dest_rd_atomic: now.max_dest_rd_atomic,
        min_rnr_timer: now.min_rnr_timer,
        port_num: 1,
        timeout: now.timeout,
        retry_cnt: now.retry_cnt,
        rnr_retry: now.rnr_retry,
        ..Default::default()
    };
    describe(&options, &mut attributes.cap);
    // SAFETY: By the core's contract.
    unsafe {
        made_with.write(ib_qp_init_attr {
            event_handler: (*qp).registered_event_handler,
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            srq: (*qp).srq,
            cap: attributes.cap,
            sq_sig_type: if options.signal_all {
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
    status(|| unsafe { QpObject::<P>::state(qp).1.attach(ah::address(&*group)) })
}

pub(super) unsafe extern "C" fn detach<P: Provider>(
    qp: *mut ib_qp,
    group: *mut bindings::ib_gid,
    _: u16,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe { QpObject::<P>::state(qp).1.detach(ah::address(&*group)) })
}

pub(super) unsafe extern "C" fn destroy<P: Provider>(qp: *mut ib_qp, _: *mut ib_udata) -> c_int {
    // SAFETY: By the core's contract. Once it is not alive, no query uses the rest of it either.
    unsafe {
        let queries = link::of::<P>((*qp).device).queries.lock();
        alive::<P>(qp).write(false);
        drop(queries);
        QpObject::<P>::destroy(qp);
    }
    0
}

/// `rdma resource` can query a QP during and after its `destroy`, until the core frees it.
fn alive<P: Provider>(qp: *mut ib_qp) -> *mut bool {
    let state = core::mem::offset_of!(QpObject<P>, state);
    let within = core::mem::offset_of!(QpContents<P>, 2);
    qp.wrapping_byte_add(state).wrapping_byte_add(within).cast()
}
