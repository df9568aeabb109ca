// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use core::slice;

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;

use super::objects::{provider, require, status, CqObject};
use crate::bindings::{self, ib_cq, ib_wc};
use crate::handlers::Attachment;
use crate::{CqOps, Provider, User, WcArray};

pub(super) unsafe extern "C" fn create<P: Provider>(
    queue: *mut ib_cq,
    wanted: *const bindings::ib_cq_init_attr,
    command: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: By the core's contract. The attachment ends with the queue, or here.
    status(|| unsafe {
        require((*wanted).flags == 0, EOPNOTSUPP)?;
        let user = (!command.is_null())
            .then(|| User::<P::Context>::new(bindings::rgni_driver_udata(command)))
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
    let mut wcs = WcArray::new(room, queue);
    state.poll(&mut wcs);
    wcs.len() as c_int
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
