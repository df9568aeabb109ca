// SPDX-License-Identifier: GPL-2.0

//! The reliable half of a hal: posts to the device, and feeds its completions to the WR table.

use super::{
    memory::Memory,
    options::{HalOptions, INLINE_SIZES},
    qp_table::QpTable,
    srq_account::SPARES,
    wr_table::{Item, Task, WrEntry, WrTable},
};
use crate::{
    chain::{Chain, SendData},
    cm::Path,
    cq::{Batch, Cq, BATCH},
    device::{most, Pd},
    dma::MappedBuffer,
    error::{engine_error, OpenError},
    event_mask::{EventMask, Wake},
    platform::DmaBuffer,
    qp::{Agreement, Qp, QpCap, Retries},
    srq::Srq,
    words::MappedWords,
};
use kernel::{alloc::KBox, page::PAGE_SIZE, sync::Arc};
use rgni_hal::{Atomicity, Direction, Failure, Limits, QpId, Work};
use rgni_util::{bug, must, Error, Result, Unaccepted};

/// # Invariants
///
/// All that the device was given is in the WR table, and has not ended there before the device
/// was done with it. The CQ has room for every entry of the table.
pub(super) struct Queues<T> {
    pub(super) wr_table: WrTable<T>,
    pub(super) limits: Limits,
    pub(super) batch: KBox<Batch>,
    pub(super) cq: Arc<Cq>,
    srq: Arc<Srq>,
    chain: Chain,
    port: u32,
    retries: Retries,
    /// The size of the last receive buffer, and so of a spare.
    receive_size: usize,
}

fn shape(pd: &Pd, limits: &Limits, inline: u32) -> QpCap {
    QpCap {
        depth: limits.send_depth * pd.device().requests_per_work(),
        sges: limits.write_sges,
        inline,
    }
}

impl<T> Queues<T> {
    pub(super) fn new(
        pd: &Arc<Pd>,
        (port, node): (u32, Option<u32>),
        options: &HalOptions,
        words: Option<MappedWords>,
        event_mask: &Arc<EventMask>,
    ) -> Result<Self, OpenError> {
        let mut limits = options.limits(pd.device())?;
        let all = words.as_ref().map_or(&[][..], MappedWords::all);
        if size_of_val(all).div_ceil(PAGE_SIZE) > limits.mr_pages as usize {
            return Err(OpenError::Unsupported("regions as large as atomic_bytes"));
        }
        (limits.words, limits.node) = (all.len() as u32, node);
        let receives = limits.receives + SPARES;
        let entries = receives + limits.work * pd.device().requests_per_work();
        let cq = Cq::new(pd.clone(), entries, options.shard, event_mask.clone())?;
        let srq = Srq::new(pd.clone(), receives, event_mask.clone())?;
        let probe = |inline| Qp::reliable(&cq, &srq, port, shape(pd, &limits, inline));
        let [first, rest @ ..] = INLINE_SIZES;
        let granted = rest
            .into_iter()
            .fold(probe(first), |qp, size| qp.or_else(|_| probe(size)));
        limits.inline = granted?.inline();
        let qp_table = QpTable::new(most(pd.device().attributes().max_qp));
        let depth = shape(pd, &limits, limits.inline).depth;
        Ok(Self {
            wr_table: WrTable::new(qp_table, Memory::new(pd.clone(), words), entries),
            limits,
            batch: Batch::new()?,
            cq,
            srq,
            chain: Chain::new(depth, limits.write_sges, pd.local_key())?,
            port,
            retries: Retries {
                count: options.retry_count,
                rnr_count: options.rnr_retry_count,
                ack_timeout: options.ack_timeout,
            },
            receive_size: 0,
        })
    }

    /// Returns the QP's id and number.
    pub(super) fn create(&mut self) -> Result<(QpId, u32)> {
        let shape = shape(self.cq.pd(), &self.limits, self.limits.inline);
        let create = || Qp::reliable(&self.cq, &self.srq, self.port, shape).map_err(engine_error);
        self.wr_table.qp_table.insert(create)
    }

    pub(super) fn connect(&mut self, id: QpId, path: &Path, peer: &Agreement) -> Result {
        let slot = self.wr_table.qp_table.get_mut(id).ok_or(Error::NoMatch)?;
        let qp = slot.qp.as_mut().ok_or(Error::InvalidState)?;
        slot.horizon = Some(self.wr_table.srq_account.horizon());
        if qp.connect(path, peer, self.retries).is_err() {
            self.stop(id);
            return Err(Error::Device);
        }
        slot.reads = Some(peer.reads);
        Ok(())
    }

    /// Takes the QP from the device, and ends all its work.
    pub(super) fn stop(&mut self, id: QpId) {
        if let Some(mut qp) = self
            .wr_table
            .qp_table
            .get_mut(id)
            .and_then(|slot| slot.qp.take())
        {
            qp.flush();
            // Some drivers discard a QP's completions along with it. Others leave
            // them, and those must be gone before another QP can get the same key.
            self.reap_all();
            drop(qp);
            self.reap_all();
            self.wr_table.qp_table.forget_key(id);
        }
        self.wr_table.abandon(id);
        let horizon = self
            .wr_table
            .qp_table
            .get_mut(id)
            .and_then(|slot| slot.horizon.take());
        if horizon.is_some() && self.cq.pd().device().is_software() {
            if self.wr_table.srq_account.suspect() {
                self.post_spare();
            }
            self.wr_table.recover_receives();
        }
        if self.wr_table.has_ended() {
            self.cq.event_mask().wake();
        }
    }

    /// Passes one batch of completions to the WR table, and returns their number.
    pub(super) fn reap(&mut self) -> usize {
        let completions = self.cq.poll(&mut self.batch);
        for completion in completions {
            self.wr_table.complete(completion);
        }
        self.wr_table.recover_receives();
        completions.len()
    }

    /// This ends because nothing is posted meanwhile.
    pub(super) fn reap_all(&mut self) {
        while self.reap() == BATCH {}
    }

    pub(super) fn post_receive(&mut self, buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        if self.wr_table.srq_account.lent() >= self.limits.receives {
            return Err(Unaccepted(Error::NoResource, buffer));
        }
        if buffer.size() == self.receive_size && self.wr_table.srq_account.repay() {
            return Ok(());
        }
        self.add_receive(buffer)
    }

    fn post_spare(&mut self) {
        if DmaBuffer::new(self.receive_size, self.limits.node)
            .is_ok_and(|spare| self.add_receive(spare).is_ok())
        {
            self.wr_table.srq_account.borrow();
        }
    }

    fn add_receive(&mut self, buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        let wr_table = &mut self.wr_table;
        if let Err(error) = wr_table.entries.reserve(1) {
            return Err(Unaccepted(error, buffer));
        }
        let size = buffer.size();
        let buffer = MappedBuffer::new(self.cq.pd(), buffer, size, Direction::FromDevice)?;
        let sge = buffer.sge();
        let item = Item::Receive {
            buffer,
            sequence: wr_table.srq_account.next(),
            arrival: None,
        };
        // The room was reserved.
        let Ok(id) = must!(wr_table.entries.insert(WrEntry::new(item))) else {
            return Ok(());
        };
        // SAFETY: The buffer is mapped for receiving, and by the invariant stays long enough.
        if let Err(error) = unsafe { self.srq.post(id.to_bits(), sge) } {
            if let Some(Item::Receive { buffer, .. }) = wr_table.entries.remove(id).map(|e| e.item)
            {
                return Err(Unaccepted(engine_error(error), buffer.unmap()));
            }
            bug!("a receive vanished while it was posted");
            return Ok(());
        }
        wr_table.receives.push(&mut wr_table.entries, id);
        wr_table.srq_account.posted();
        self.receive_size = size;
        Ok(())
    }

    pub(super) fn post(
        &mut self,
        qp_id: QpId,
        token: u64,
        work: Work<DmaBuffer>,
    ) -> Result<(), Unaccepted<Work<DmaBuffer>>> {
        if let Err(error) = self.make_room(qp_id, &work) {
            return Err(Unaccepted(error, work));
        }
        let item = Item::Work {
            qp_id,
            token,
            task: self.begin(qp_id, work)?,
            result: Err(Failure::Flushed),
        };
        let wr_table = &mut self.wr_table;
        // `make_room` saw to both.
        if let (Ok(id), Some(slot)) = (
            must!(wr_table.entries.insert(WrEntry::new(item))),
            must!(wr_table.qp_table.get_mut(qp_id)),
        ) {
            slot.staged.push(&mut wr_table.entries, id);
            slot.unreported += 1;
            wr_table.unreported += 1;
        }
        Ok(())
    }

    fn make_room(&mut self, id: QpId, work: &Work<DmaBuffer>) -> Result {
        let slot = self.wr_table.qp_table.get(id).ok_or(Error::NoMatch)?;
        let reads = slot.reads.ok_or(Error::InvalidState)? > 0;
        let possible = match work {
            Work::Read(_) => reads,
            Work::Atomic { word, .. } => {
                reads && self.limits.atomics != Atomicity::None && word.address % 8 == 0
            }
            _ => true,
        };
        if !possible {
            return Err(Error::InvalidArgument);
        }
        if slot.unreported >= self.limits.send_depth || self.wr_table.unreported >= self.limits.work
        {
            return Err(Error::NoResource);
        }
        self.wr_table.entries.reserve(1)
    }

    /// Checks the work, and takes hold of all that it names.
    fn begin(
        &mut self,
        on: QpId,
        work: Work<DmaBuffer>,
    ) -> Result<Task, Unaccepted<Work<DmaBuffer>>> {
        let (memory, limits) = (&mut self.wr_table.memory, &self.limits);
        let access = match work {
            Work::Send {
                buffer,
                len,
                inline,
                invalidate,
            } => {
                let task = self.begin_send(buffer, len as usize, inline, invalidate);
                return task.map_err(|Unaccepted(error, buffer)| {
                    Unaccepted(
                        error,
                        Work::Send {
                            buffer,
                            len,
                            inline,
                            invalidate,
                        },
                    )
                });
            }
            Work::Atomic { buffer, word, verb } => {
                return match MappedBuffer::new(self.cq.pd(), buffer, 8, Direction::FromDevice) {
                    Ok(result) => Ok(Task::Atomic(result, word, verb)),
                    Err(Unaccepted(error, buffer)) => {
                        Err(Unaccepted(error, Work::Atomic { buffer, word, verb }))
                    }
                };
            }
            Work::Write(rdma) => memory.begin_rdma(rdma, Direction::ToDevice, limits.write_sges),
            Work::Read(rdma) => memory.begin_rdma(rdma, Direction::FromDevice, limits.read_sges),
            Work::Register(mr_id) => memory.begin_register(mr_id, on),
            Work::Invalidate(mr_id) => memory.begin_invalidate(mr_id, on),
        };
        access
            .map(Task::Access)
            .map_err(|error| Unaccepted(error, work))
    }

    fn begin_send(
        &self,
        buffer: DmaBuffer,
        len: usize,
        inline: bool,
        invalidate: Option<u32>,
    ) -> Result<Task, Unaccepted<DmaBuffer>> {
        if len > buffer.size() || (inline && len > self.limits.inline as usize) {
            return Err(Unaccepted(Error::InvalidArgument, buffer));
        }
        if inline || len == 0 {
            return Ok(Task::InlineSend(buffer, len, invalidate));
        }
        let buffer = MappedBuffer::new(self.cq.pd(), buffer, len, Direction::ToDevice)?;
        Ok(Task::Send(buffer, invalidate))
    }

    pub(super) fn ring(&mut self, id: QpId) {
        let idle = self
            .wr_table
            .qp_table
            .get(id)
            .map_or(true, |slot| slot.staged.is_empty());
        if !idle && self.post_staged(id).is_none() {
            // A part of the chain may be running, and nothing would tell of its end. The work
            // was checked, so the fault is the device's and a new QP may do better.
            self.stop(id);
            self.wr_table.qp_table.fail(id, Failure::Flushed);
        }
    }

    fn post_staged(&mut self, id: QpId) -> Option<()> {
        let WrTable {
            qp_table,
            entries,
            memory,
            ..
        } = &mut self.wr_table;
        let slot = qp_table.get_mut(id)?;
        let chain = &mut self.chain;
        chain.clear();
        while let Some(entry) = slot.staged.pop(entries) {
            slot.running.push(entries, entry);
            let Item::Work { task, .. } = &must!(entries.get(entry))?.item else {
                bug!("a receive is staged as work");
                return None;
            };
            let id = entry.to_bits();
            match task {
                Task::InlineSend(buffer, len, key) => chain
                    .send(id, SendData::Inline(buffer.get(..*len)?), *key)
                    .ok(),
                Task::Send(buffer, key) => {
                    chain.send(id, SendData::Mapped(buffer.sge()), *key).ok()
                }
                Task::Atomic(result, word, verb) => {
                    chain.atomic(id, result.sge(), *word, *verb).ok()
                }
                Task::Access(access) => memory.add_to(chain, id, access),
            }?;
        }
        // SAFETY: `begin` checked the work against the QP's shape. Its entries hold
        // all that it names until they end, and a binding holds a registered mapping.
        unsafe { slot.qp.as_mut()?.post(chain) }.ok()
    }
}
