// SPDX-License-Identifier: GPL-2.0

//! Posts receive buffers, and turns their completions into events.

use crate::{
    error::{failure, work_error},
    memory::MrTable,
    qp_table::{QpPhase, QpTable},
};
use kernel::alloc::KVVec;
use rgni_hal::{spares::SrqSpares, Failure, HalEvent, Limits, QpId};
use rgni_ib::{quiet, Arrival, DmaBuffer, RecvQueue, StoppedQp, Wc, WcError};
use rgni_util::{Error, Id, Result, Unaccepted};

pub(crate) struct ReceiveSide {
    pub(crate) queue: RecvQueue,
    spares: SrqSpares,
    limit: u32,
    node: Option<u32>,
    /// The size of the last buffer, and so of a spare.
    size: usize,
    /// Messages that came before their QP was reported as connected, oldest first.
    early: KVVec<(QpId, DmaBuffer, u32)>,
}

impl ReceiveSide {
    pub(crate) fn new(queue: RecvQueue, limits: &Limits) -> Self {
        Self {
            queue,
            spares: SrqSpares::default(),
            limit: limits.receives,
            node: limits.node,
            size: 0,
            early: KVVec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        if self.spares.lent(self.queue.posted()) >= self.limit {
            return Err(Unaccepted(Error::NoResource, buffer));
        }
        let same_size = core::mem::replace(&mut self.size, buffer.len()) == buffer.len();
        if same_size && self.spares.repay(self.queue.is_in_doubt()) {
            return Ok(());
        }
        let posted = self.queue.post(buffer);
        posted.map_err(|(error, buffer)| Unaccepted(work_error(error), buffer))
    }

    pub(crate) fn detach(&mut self, qp: &StoppedQp) {
        let was_in_doubt = self.queue.is_in_doubt();
        self.spares.lent(self.queue.posted());
        if self.queue.detach(qp) && self.spares.suspect(was_in_doubt, self.queue.untaken()) {
            let spare = DmaBuffer::new(self.size as u32, self.node);
            if spare.is_ok_and(|spare| self.queue.post(spare).is_ok()) {
                self.spares.borrow();
            }
        }
    }

    #[inline]
    pub(crate) fn complete(
        &mut self,
        wc: &Wc<'_>,
        qps: &mut QpTable,
        mrs: &mut MrTable,
    ) -> Option<HalEvent<DmaBuffer>> {
        let Arrival { buffer, tag, len } = self.queue.complete(wc)?;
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
            _ => self.set_aside(qp, buffer, len, qps),
        }
    }

    #[cold]
    fn set_aside(
        &mut self,
        qp: QpId,
        buffer: DmaBuffer,
        len: Result<u32, WcError>,
        qps: &mut QpTable,
    ) -> Option<HalEvent<DmaBuffer>> {
        let cause = match len {
            Ok(len) if is_connecting(qps, qp) && self.early.reserve(1, quiet()).is_ok() => {
                let full = self.early.push_within_capacity((qp, buffer, len)).err()?;
                return Some(HalEvent::Unused(full.0 .1));
            }
            // Whatever the status says, it was this device that refused the message.
            Ok(_) | Err(WcError::Remote) => Failure::Local,
            Err(error) => failure(error),
        };
        qps.fail(qp, cause);
        Some(HalEvent::Unused(buffer))
    }

    /// An early message whose QP's connection has ended, one way or another.
    pub(crate) fn next_early(&mut self, qps: &QpTable) -> Option<HalEvent<DmaBuffer>> {
        let due = self.early.iter().position(|it| !is_connecting(qps, it.0))?;
        let (qp, buffer, len) = self.early.remove(due).ok()?;
        Some(match qps.slots.get(qp.0) {
            Some(slot) if slot.phase == QpPhase::Connected => HalEvent::Received {
                qp,
                owner: slot.owner,
                buffer,
                len,
                // No key had been offered on this QP.
                invalidated: None,
            },
            _ => HalEvent::Unused(buffer),
        })
    }
}

fn is_connecting(qps: &QpTable, qp: QpId) -> bool {
    (qps.slots.get(qp.0)).is_some_and(|slot| slot.phase == QpPhase::Connecting)
}
