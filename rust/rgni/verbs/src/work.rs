// SPDX-License-Identifier: GPL-2.0

//! Posts work to RC QPs, and turns its end into events.

use crate::{
    error::{failure, work_error},
    memory::{Mappings, MrTable},
    qp_table::{QpPhase, QpSlot, QpTable},
};
use kernel::alloc::KVec;
use rgni_atomic::Verb;
use rgni_hal::{Atomicity, Failure, HalEvent, Limits, QpId, Rdma, Remote, WcOpcode, Work};
use rgni_ib::{
    quiet, AtomicOpcode, Chain, DmaBuffer, DmaDirection, EndedWr, RemoteAddr, Wc, WrHeld,
};
use rgni_util::{sub, Error, Result, Unaccepted};

/// The most idle buffers for the results of atomics.
const MAX_IDLE_RESULTS: usize = 256;

fn remote_addr(Remote { address, key: rkey }: Remote) -> RemoteAddr {
    RemoteAddr { address, rkey }
}

pub(crate) struct SendSide {
    pub(crate) limits: Limits,
    chain: Chain,
    /// The QP whose work is in the chain.
    staged: Option<QpId>,
    /// The QP that has ended work to report.
    reporting: Option<QpId>,
    /// Work on all QPs that has not been reported.
    unreported: u32,
    idle_results: KVec<DmaBuffer>,
}

impl SendSide {
    pub(crate) fn new(limits: Limits, chain: Chain) -> Self {
        Self {
            limits,
            chain,
            staged: None,
            reporting: None,
            unreported: 0,
            idle_results: KVec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn post<T: Send + 'static>(
        &mut self,
        (qps, mrs, mappings): (&mut QpTable, &mut MrTable, &Mappings<T>),
        id: QpId,
        token: u64,
        work: Work<DmaBuffer>,
    ) -> Result<(), Unaccepted<Work<DmaBuffer>>> {
        if let Some(other) = self.staged.filter(|&other| other != id) {
            self.ring(qps, other);
        }
        let slot = match qps.live(id) {
            Ok(slot) => slot,
            Err(error) => return Err(Unaccepted(error, work)),
        };
        let (QpPhase::Connected, Some(qp)) = (slot.phase, &mut slot.qp) else {
            return Err(Unaccepted(Error::InvalidState, work));
        };
        if qp.outstanding() >= self.limits.send_depth || self.unreported >= self.limits.work {
            return Err(Unaccepted(Error::NoResource, work));
        }
        if let Work::Send {
            buffer,
            len,
            invalidate,
        } = work
        {
            let sent = qp.send(&mut self.chain, token, buffer, len, invalidate);
            sent.map_err(|(error, buffer)| {
                let work = Work::Send {
                    buffer,
                    len,
                    invalidate,
                };
                Unaccepted(work_error(error), work)
            })?;
        } else if let Err(error) = self.post_other(slot, mrs, mappings, token, &work) {
            return Err(Unaccepted(error, work));
        }
        (self.staged, self.unreported) = (Some(id), self.unreported.wrapping_add(1));
        Ok(())
    }

    #[inline(never)]
    fn post_other<T: Send + 'static>(
        &mut self,
        slot: &mut QpSlot,
        mrs: &mut MrTable,
        mappings: &Mappings<T>,
        token: u64,
        work: &Work<DmaBuffer>,
    ) -> Result {
        let (chain, limits) = (&mut self.chain, &self.limits);
        let reads = slot.peer.is_some_and(|(_, peer)| peer.max_rd_atomic > 0);
        let qp = slot.qp.as_mut().ok_or(Error::InvalidState)?;
        let mut rdma = |it: Rdma, direction| {
            let table = mappings.mapped.get(it.mapping.0).ok_or(Error::NoMatch)?;
            let local = (table, it.first, it.count);
            Ok::<_, Error>(qp.rdma(chain, token, direction, local, remote_addr(it.remote)))
        };
        let posted = match *work {
            Work::Write(it) => rdma(it, DmaDirection::ToDevice)?,
            Work::Read(it) if reads && it.count <= limits.read_sges => {
                rdma(it, DmaDirection::FromDevice)?
            }
            Work::Atomic { word, verb }
                if reads && limits.atomics != Atomicity::None && word.address % 8 == 0 =>
            {
                let opcode = match verb {
                    Verb::FetchAdd(addend) => AtomicOpcode::FetchAdd(addend),
                    Verb::CompareSwap { expected, new } => AtomicOpcode::CompareSwap(expected, new),
                };
                let result = self.idle_results.pop();
                let result = result.map_or_else(|| DmaBuffer::new(8, limits.node), Ok);
                result.and_then(|it| qp.atomic(chain, token, it, remote_addr(word), opcode))
            }
            Work::Register(mr) => qp.register(chain, token, mrs.get(mr)?),
            Work::Invalidate(mr) => qp.invalidate(chain, token, mrs.get(mr)?),
            _ => return Err(Error::InvalidArgument),
        };
        posted.map_err(work_error)
    }

    #[inline]
    pub(crate) fn ring(&mut self, qps: &mut QpTable, id: QpId) {
        if self.staged != Some(id) {
            return;
        }
        self.staged = None;
        let qp = qps.slots.get_mut(id.0).and_then(|slot| slot.qp.as_mut());
        if qp.is_some_and(|qp| qp.ring(&mut self.chain).is_err()) {
            // The work was checked, so the fault is the device's and a new QP may do better.
            qps.fail(id, Failure::Flushed);
        }
    }

    /// Ends the work up to `wc`, which names the QP in the slot `index`. What a QP that is being
    /// destroyed has left is reported once that is gone.
    #[inline]
    pub(crate) fn complete(&mut self, wc: &Wc<'_>, mut index: u32, qps: &mut QpTable) {
        let id = qps.slots.advance(&mut index);
        let qp = id.and_then(|id| qps.slots.get_mut(id)?.qp.as_mut());
        if let (Some(id), true) = (id.map(QpId), qp.is_some_and(|qp| qp.complete(wc))) {
            self.reporting = Some(id);
            if let Err(error) = wc.status() {
                qps.fail(id, failure(error));
            }
        }
    }

    /// The next of that work.
    #[inline]
    pub(crate) fn next_ended(
        &mut self,
        qps: &mut QpTable,
        mrs: &mut MrTable,
    ) -> Option<HalEvent<DmaBuffer>> {
        let id = self.reporting.take()?;
        let slot = qps.slots.get_mut(id.0)?;
        let qp = slot.qp.as_mut()?;
        let ended = qp.pop_ended()?;
        self.reporting = (qp.outstanding() != 0).then_some(id);
        Some(self.report(id, slot.owner, ended, mrs))
    }

    #[inline]
    pub(crate) fn report(
        &mut self,
        qp: QpId,
        owner: u64,
        ended: EndedWr,
        mrs: &mut MrTable,
    ) -> HalEvent<DmaBuffer> {
        self.unreported = sub!(self.unreported, 1);
        HalEvent::Completed {
            qp,
            owner,
            token: ended.token,
            result: ended.status.map_err(failure),
            opcode: match ended.held {
                WrHeld::Send(buffer) => WcOpcode::Send(buffer),
                held => self.release(held, mrs),
            },
        }
    }

    #[inline(never)]
    fn release(&mut self, held: WrHeld, mrs: &mut MrTable) -> WcOpcode<DmaBuffer> {
        match held {
            WrHeld::Rdma(_) => WcOpcode::Rdma,
            WrHeld::Register(_) => WcOpcode::Register,
            WrHeld::Invalidate(ended) => {
                mrs.invalidated(ended);
                WcOpcode::Invalidate
            }
            WrHeld::Atomic(result) => {
                let old = result.first_chunk().copied().map_or(0, u64::from_ne_bytes);
                if self.idle_results.len() < MAX_IDLE_RESULTS {
                    // A buffer that cannot be kept is freed.
                    let _ = self.idle_results.push(result, quiet());
                }
                WcOpcode::Atomic(old)
            }
            WrHeld::Send(buffer) | WrHeld::Datagram(buffer, _) => WcOpcode::Send(buffer),
        }
    }
}
