// SPDX-License-Identifier: GPL-2.0

//! The reliable half of a hal: posts to the device, and feeds its completions to the ledger.

use super::{
    ledger::{Entry, Item, Ledger, Task},
    memory::Memory,
    options::{Options, INLINE_SIZES},
    pairs::Pairs,
    stock::SPARES,
};
use crate::{
    chain::{Chain, Message},
    cm::Path,
    cq::{Batch, Cq, BATCH},
    device::{most, Pd},
    dma::MappedBuffer,
    error::{engine_error, OpenError},
    platform::Buffer,
    qp::{Agreement, Qp, Retries, Shape},
    signals::{Signals, Wake},
    srq::Srq,
    words::MappedWords,
};
use kernel::{alloc::KBox, page::PAGE_SIZE, sync::Arc};
use rgni_hal::{Atomicity, Direction, Failure, Limits, QueuePairId, Work};
use rgni_util::{bug, must, Error, Rejected, Result};

/// # Invariants
///
/// All that the device was given is in the ledger, and has not ended there before the device
/// was done with it. The completion queue has room for every entry of the ledger.
pub(super) struct Queues<T> {
    pub(super) ledger: Ledger<T>,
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

fn shape(pd: &Pd, limits: &Limits, inline: u32) -> Shape {
    Shape {
        depth: limits.send_depth * pd.device().requests_per_work(),
        segments: limits.write_segments,
        inline,
    }
}

impl<T> Queues<T> {
    pub(super) fn new(
        pd: &Arc<Pd>,
        (port, node): (u32, Option<u32>),
        options: &Options,
        words: Option<MappedWords>,
        signals: &Arc<Signals>,
    ) -> Result<Self, OpenError> {
        let mut limits = options.limits(pd.device())?;
        let all = words.as_ref().map_or(&[][..], MappedWords::all);
        if size_of_val(all).div_ceil(PAGE_SIZE) > limits.region_pages as usize {
            return Err(OpenError::Unsupported("regions as large as atomic_bytes"));
        }
        (limits.words, limits.node) = (all.len() as u32, node);
        let receives = limits.receives + SPARES;
        let entries = receives + limits.work * pd.device().requests_per_work();
        let cq = Cq::new(pd.clone(), entries, options.shard, signals.clone())?;
        let srq = Srq::new(pd.clone(), receives, signals.clone())?;
        let probe = |inline| Qp::reliable(&cq, &srq, port, shape(pd, &limits, inline));
        let [first, rest @ ..] = INLINE_SIZES;
        let granted = rest
            .into_iter()
            .fold(probe(first), |qp, size| qp.or_else(|_| probe(size)));
        limits.inline = granted?.inline();
        let pairs = Pairs::new(most(pd.device().attributes().max_qp));
        let depth = shape(pd, &limits, limits.inline).depth;
        Ok(Self {
            ledger: Ledger::new(pairs, Memory::new(pd.clone(), words), entries),
            limits,
            batch: Batch::new()?,
            cq,
            srq,
            chain: Chain::new(depth, limits.write_segments, pd.local_key())?,
            port,
            retries: Retries {
                count: options.retry_count,
                rnr_count: options.rnr_retry_count,
                ack_timeout: options.ack_timeout,
            },
            receive_size: 0,
        })
    }

    /// Returns the queue pair's id and number.
    pub(super) fn create(&mut self) -> Result<(QueuePairId, u32)> {
        let shape = shape(self.cq.pd(), &self.limits, self.limits.inline);
        let create = || Qp::reliable(&self.cq, &self.srq, self.port, shape).map_err(engine_error);
        self.ledger.pairs.insert(create)
    }

    pub(super) fn connect(&mut self, id: QueuePairId, path: &Path, peer: &Agreement) -> Result {
        let pair = self.ledger.pairs.get_mut(id).ok_or(Error::NoMatch)?;
        let qp = pair.qp.as_mut().ok_or(Error::InvalidState)?;
        pair.horizon = Some(self.ledger.stock.horizon());
        if qp.connect(path, peer, self.retries).is_err() {
            self.stop(id);
            return Err(Error::Device);
        }
        pair.reads = Some(peer.reads);
        Ok(())
    }

    /// Takes the queue pair from the device, and ends all its work.
    pub(super) fn stop(&mut self, id: QueuePairId) {
        if let Some(mut qp) = self
            .ledger
            .pairs
            .get_mut(id)
            .and_then(|pair| pair.qp.take())
        {
            qp.flush();
            // Some drivers discard a queue pair's completions along with it. Others leave
            // them, and those must be gone before another queue pair can get the same key.
            self.reap_all();
            drop(qp);
            self.reap_all();
            self.ledger.pairs.forget_key(id);
        }
        self.ledger.abandon(id);
        let horizon = self
            .ledger
            .pairs
            .get_mut(id)
            .and_then(|pair| pair.horizon.take());
        if horizon.is_some() && self.cq.pd().device().is_software() {
            if self.ledger.stock.suspect() {
                self.post_spare();
            }
            self.ledger.recover_receives();
        }
        if self.ledger.has_ended() {
            self.cq.signals().wake();
        }
    }

    /// Passes one batch of completions to the ledger, and returns their number.
    pub(super) fn reap(&mut self) -> usize {
        let completions = self.cq.poll(&mut self.batch);
        for completion in completions {
            self.ledger.complete(completion);
        }
        self.ledger.recover_receives();
        completions.len()
    }

    /// This ends because nothing is posted meanwhile.
    pub(super) fn reap_all(&mut self) {
        while self.reap() == BATCH {}
    }

    pub(super) fn post_receive(&mut self, buffer: Buffer) -> Result<(), Rejected<Buffer>> {
        if self.ledger.stock.lent() >= self.limits.receives {
            return Err(Rejected(Error::NoResource, buffer));
        }
        if buffer.size() == self.receive_size && self.ledger.stock.repay() {
            return Ok(());
        }
        self.add_receive(buffer)
    }

    fn post_spare(&mut self) {
        if Buffer::new(self.receive_size, self.limits.node)
            .is_ok_and(|spare| self.add_receive(spare).is_ok())
        {
            self.ledger.stock.borrow();
        }
    }

    fn add_receive(&mut self, buffer: Buffer) -> Result<(), Rejected<Buffer>> {
        let ledger = &mut self.ledger;
        if let Err(error) = ledger.entries.reserve(1) {
            return Err(Rejected(error, buffer));
        }
        let size = buffer.size();
        let buffer = MappedBuffer::new(self.cq.pd(), buffer, size, Direction::FromDevice)?;
        let segment = buffer.segment();
        let item = Item::Receive {
            buffer,
            sequence: ledger.stock.next(),
            arrival: None,
        };
        // The room was reserved.
        let Ok(id) = must!(ledger.entries.insert(Entry::new(item))) else {
            return Ok(());
        };
        // SAFETY: The buffer is mapped for receiving, and by the invariant stays long enough.
        if let Err(error) = unsafe { self.srq.post(id.to_bits(), segment) } {
            if let Some(Item::Receive { buffer, .. }) = ledger.entries.remove(id).map(|e| e.item) {
                return Err(Rejected(engine_error(error), buffer.unmap()));
            }
            bug!("a receive vanished while it was posted");
            return Ok(());
        }
        ledger.receives.push(&mut ledger.entries, id);
        ledger.stock.posted();
        self.receive_size = size;
        Ok(())
    }

    pub(super) fn post(
        &mut self,
        queue_pair: QueuePairId,
        token: u64,
        work: Work<Buffer>,
    ) -> Result<(), Rejected<Work<Buffer>>> {
        if let Err(error) = self.make_room(queue_pair, &work) {
            return Err(Rejected(error, work));
        }
        let item = Item::Work {
            queue_pair,
            token,
            task: self.begin(queue_pair, work)?,
            result: Err(Failure::Flushed),
        };
        let ledger = &mut self.ledger;
        // `make_room` saw to both.
        if let (Ok(id), Some(pair)) = (
            must!(ledger.entries.insert(Entry::new(item))),
            must!(ledger.pairs.get_mut(queue_pair)),
        ) {
            pair.staged.push(&mut ledger.entries, id);
            pair.unreported += 1;
            ledger.unreported += 1;
        }
        Ok(())
    }

    fn make_room(&mut self, id: QueuePairId, work: &Work<Buffer>) -> Result {
        let pair = self.ledger.pairs.get(id).ok_or(Error::NoMatch)?;
        let reads = pair.reads.ok_or(Error::InvalidState)? > 0;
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
        if pair.unreported >= self.limits.send_depth || self.ledger.unreported >= self.limits.work {
            return Err(Error::NoResource);
        }
        self.ledger.entries.reserve(1)
    }

    /// Checks the work, and takes hold of all that it names.
    fn begin(
        &mut self,
        on: QueuePairId,
        work: Work<Buffer>,
    ) -> Result<Task, Rejected<Work<Buffer>>> {
        let (memory, limits) = (&mut self.ledger.memory, &self.limits);
        let access = match work {
            Work::Send {
                buffer,
                len,
                inline,
                invalidate,
            } => {
                let task = self.begin_send(buffer, len as usize, inline, invalidate);
                return task.map_err(|Rejected(error, buffer)| {
                    Rejected(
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
                    Err(Rejected(error, buffer)) => {
                        Err(Rejected(error, Work::Atomic { buffer, word, verb }))
                    }
                };
            }
            Work::Write(rdma) => {
                memory.begin_rdma(rdma, Direction::ToDevice, limits.write_segments)
            }
            Work::Read(rdma) => {
                memory.begin_rdma(rdma, Direction::FromDevice, limits.read_segments)
            }
            Work::Register(region) => memory.begin_register(region, on),
            Work::Invalidate(region) => memory.begin_invalidate(region, on),
        };
        access
            .map(Task::Access)
            .map_err(|error| Rejected(error, work))
    }

    fn begin_send(
        &self,
        buffer: Buffer,
        len: usize,
        inline: bool,
        invalidate: Option<u32>,
    ) -> Result<Task, Rejected<Buffer>> {
        if len > buffer.size() || (inline && len > self.limits.inline as usize) {
            return Err(Rejected(Error::InvalidArgument, buffer));
        }
        if inline || len == 0 {
            return Ok(Task::InlineSend(buffer, len, invalidate));
        }
        let buffer = MappedBuffer::new(self.cq.pd(), buffer, len, Direction::ToDevice)?;
        Ok(Task::Send(buffer, invalidate))
    }

    pub(super) fn ring(&mut self, id: QueuePairId) {
        let idle = self
            .ledger
            .pairs
            .get(id)
            .map_or(true, |pair| pair.staged.is_empty());
        if !idle && self.post_staged(id).is_none() {
            // A part of the chain may be running, and nothing would tell of its end. The work
            // was checked, so the fault is the device's and a new queue pair may do better.
            self.stop(id);
            self.ledger.pairs.fail(id, Failure::Flushed);
        }
    }

    fn post_staged(&mut self, id: QueuePairId) -> Option<()> {
        let Ledger {
            pairs,
            entries,
            memory,
            ..
        } = &mut self.ledger;
        let pair = pairs.get_mut(id)?;
        let chain = &mut self.chain;
        chain.clear();
        while let Some(entry) = pair.staged.pop(entries) {
            pair.running.push(entries, entry);
            let Item::Work { task, .. } = &must!(entries.get(entry))?.item else {
                bug!("a receive is staged as work");
                return None;
            };
            let id = entry.to_bits();
            match task {
                Task::InlineSend(buffer, len, key) => chain
                    .send(id, Message::Inline(buffer.get(..*len)?), *key)
                    .ok(),
                Task::Send(buffer, key) => {
                    chain.send(id, Message::Mapped(buffer.segment()), *key).ok()
                }
                Task::Atomic(result, word, verb) => {
                    chain.atomic(id, result.segment(), *word, *verb).ok()
                }
                Task::Access(access) => memory.add_to(chain, id, access),
            }?;
        }
        // SAFETY: `begin` checked the work against the queue pair's shape. Its entries hold
        // all that it names until they end, and a binding holds a registered mapping.
        unsafe { pair.qp.as_mut()?.post(chain) }.ok()
    }
}
