// SPDX-License-Identifier: GPL-2.0

//! Posts receive buffers, and turns their completions into events.

use crate::{
    error::{failure, work_error},
    memory::MrTable,
    qp_table::{QpPhase, QpTable},
};
use kernel::{alloc::KVVec, sync::Arc};
use rgni_hal::{
    sizing::DeviceCaps,
    spares::{SrqSpares, MAX_SPARES},
    Failure, HalEvent, Limits, QpId,
};
use rgni_ib::{
    quiet, Arrival, Cq, DmaBuffer, Qp, ReceiveSource, RecvQueue, StoppedQp, Wc, WcError,
};
use rgni_util::{Error, Id, Result, Unaccepted};

/// Where the caller's buffers wait.
enum Stock {
    Srq(RecvQueue, SrqSpares),
    /// Each QP has buffers of its own, and gets one of these for each message that it gives up.
    /// To the caller that is an SRQ, as long as no QP gets more than its window at once. They are
    /// mapped already, since a failure at that point would cost the QP.
    Idle(KVVec<DmaBuffer>),
}

pub(crate) struct ReceiveSide {
    stock: Stock,
    limit: u32,
    node: Option<u32>,
    /// The size of the last buffer, and so of those that the caller did not lend.
    size: usize,
}

impl ReceiveSide {
    /// Also returns what to create QPs on.
    #[inline(never)]
    pub(crate) fn new(
        cq: &Arc<Cq>,
        caps: &DeviceCaps,
        limits: &Limits,
    ) -> kernel::error::Result<(Self, ReceiveSource)> {
        let (source, stock) = if caps.srq_entries.is_some() {
            let queue = RecvQueue::new(cq.clone(), limits.receives + MAX_SPARES)?;
            let source = ReceiveSource::Shared(queue.srq().clone());
            (source, Stock::Srq(queue, SrqSpares::default()))
        } else {
            let source = ReceiveSource::Own(cq.clone(), limits.window.into());
            (source, Stock::Idle(KVVec::new()))
        };
        let side = Self {
            stock,
            limit: limits.receives,
            node: limits.node,
            size: 0,
        };
        Ok((side, source))
    }

    pub(crate) fn buffer_size(&self) -> u32 {
        self.size as u32
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        let lent = match &mut self.stock {
            Stock::Srq(queue, spares) => spares.lent(queue.posted()),
            Stock::Idle(idle) => idle.len() as u32,
        };
        if lent >= self.limit {
            return Err(Unaccepted(Error::NoResource, buffer));
        }
        let same_size = core::mem::replace(&mut self.size, buffer.len()) == buffer.len();
        match &mut self.stock {
            Stock::Srq(queue, spares) => {
                if same_size && spares.repay(queue.is_in_doubt()) {
                    return Ok(());
                }
                let posted = queue.post(buffer);
                posted.map_err(|(error, buffer)| Unaccepted(work_error(error), buffer))
            }
            Stock::Idle(idle) => {
                // If this fails, so does the push.
                let _ = idle.reserve(1, quiet());
                let pushed = idle.push_within_capacity(buffer);
                pushed.map_err(|refused| Unaccepted(Error::NoMemory, refused.0))
            }
        }
    }

    pub(crate) fn attach(&mut self, qp: &mut Qp, id: QpId) -> kernel::error::Result {
        match &mut self.stock {
            Stock::Srq(queue, _) => queue.attach(qp, id.0.to_bits()),
            Stock::Idle(_) => Ok(()),
        }
    }

    pub(crate) fn detach(&mut self, qp: &StoppedQp) {
        let Stock::Srq(queue, spares) = &mut self.stock else {
            return;
        };
        let was_in_doubt = queue.is_in_doubt();
        spares.lent(queue.posted());
        if queue.detach(qp) && spares.suspect(was_in_doubt, queue.untaken()) {
            let spare = DmaBuffer::new(self.size as u32, self.node);
            if spare.is_ok_and(|spare| queue.post(spare).is_ok()) {
                spares.borrow();
            }
        }
    }

    /// A buffer that a stopped QP has swallowed.
    #[inline]
    pub(crate) fn reclaim(&mut self) -> Option<DmaBuffer> {
        match &mut self.stock {
            Stock::Srq(queue, _) => queue.reclaim(),
            Stock::Idle(_) => None,
        }
    }

    #[inline]
    pub(crate) fn complete(
        &mut self,
        wc: &Wc<'_>,
        qps: &mut QpTable,
        mrs: &mut MrTable,
    ) -> Option<HalEvent<DmaBuffer>> {
        let Arrival { buffer, tag, len } = match &mut self.stock {
            Stock::Srq(queue, _) => queue.complete(wc)?,
            Stock::Idle(idle) => exchange(wc, qps, idle)?,
        };
        let Some(qp) = tag.map(|tag| QpId(Id::from_bits(tag))) else {
            return Some(HalEvent::Unused(buffer));
        };
        match (qps.slots.get(qp.0), len) {
            (Some(slot), Ok(len)) if slot.phase == QpPhase::Connected => Some(HalEvent::Received {
                qp,
                owner: slot.owner,
                buffer,
                len,
                invalidated: mrs.invalidated_by(wc),
            }),
            _ => {
                qps.fail(qp, cause_of(len));
                Some(HalEvent::Unused(buffer))
            }
        }
    }
}

/// A message from a QP's own receive queue. A failure there costs the caller no buffer.
#[inline(never)]
fn exchange(wc: &Wc<'_>, qps: &mut QpTable, idle: &mut KVVec<DmaBuffer>) -> Option<Arrival> {
    let mut index = wc.receiver_index();
    let id = qps.slots.advance(&mut index);
    let id = id.filter(|id| id.slot() == wc.receiver_index() as usize)?;
    let slot = qps.slots.get_mut(id)?;
    let exchanged = match &mut slot.qp {
        Some(qp) => qp.exchange(wc, || idle.pop())?,
        // Its command has the QP, whose queue will now be a buffer short.
        None if slot.phase == QpPhase::Connecting => wc.status().and(Err(WcError::Local)),
        None => return None,
    };
    let exchanged = exchanged.inspect_err(|&error| qps.fail(QpId(id), cause_of(Err(error))));
    exchanged.ok().map(|(buffer, len)| Arrival {
        buffer,
        tag: Some(id.to_bits()),
        len: Ok(len),
    })
}

/// A peer may send only once we have told it that the QP is connected.
#[cold]
fn cause_of(refused: Result<u32, WcError>) -> Failure {
    match refused {
        // Whatever the status says, it was this device that refused the message.
        Ok(_) | Err(WcError::Remote) => Failure::Local,
        Err(error) => failure(error),
    }
}
