// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;

use super::objects::{provider, require, status, PdObject, RecvQueueGuard, SrqObject};
use crate::bindings::{self, ib_srq, ib_srq_attr, ib_udata};
use crate::handlers::Attachment;
use crate::{Provider, QueueCap, RecvQueue, SrqOps, SrqOwner, User};

fn describe((capacity, srq_limit): (QueueCap, u32)) -> ib_srq_attr {
    ib_srq_attr {
        max_wr: capacity.depth,
        max_sge: capacity.sges,
        srq_limit,
    }
}

pub(super) unsafe extern "C" fn create<P: Provider>(
    queue: *mut ib_srq,
    wanted: *mut bindings::ib_srq_init_attr,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract. The attachment ends with the queue, or here.
    status(|| unsafe {
        require((*wanted).srq_type == bindings::IB_SRQT_BASIC, EOPNOTSUPP)?;
        let capacity = QueueCap {
            depth: (*wanted).attr.max_wr,
            sges: (*wanted).attr.max_sge,
        };
        let (pd, attachment) = (PdObject::<P>::state((*queue).pd), Attachment::new(queue)?);
        let (owner, kernel) = match User::new(udata) {
            Some(user) => (SrqOwner::User(user), None),
            None => {
                let queue = RecvQueue::new()?;
                (SrqOwner::Kernel(queue.clone()), Some(RecvQueueGuard(queue)))
            }
        };
        let made = provider::<P>((*queue).device).srq(pd, capacity, attachment.0.clone(), owner)?;
        (*wanted).attr = describe(made.query());
        SrqObject::<P>::install(queue, (attachment, made, kernel));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify<P: Provider>(
    queue: *mut ib_srq,
    wanted: *mut ib_srq_attr,
    mask: bindings::ib_srq_attr_mask,
    udata: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        require(
            mask & !(bindings::IB_SRQ_MAX_WR | bindings::IB_SRQ_LIMIT) == 0,
            EINVAL,
        )?;
        let depth = (mask & bindings::IB_SRQ_MAX_WR != 0).then(|| (*wanted).max_wr);
        let limit = (mask & bindings::IB_SRQ_LIMIT != 0).then(|| (*wanted).srq_limit);
        SrqObject::<P>::state(queue)
            .1
            .modify(depth, limit, User::new(udata).as_ref())
    })
}

pub(super) unsafe extern "C" fn query<P: Provider>(
    queue: *mut ib_srq,
    to: *mut ib_srq_attr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe { to.write(describe(SrqObject::<P>::state(queue).1.query())) };
    0
}
