// SPDX-License-Identifier: GPL-2.0

//! All that has been posted and not yet reported, in the order in which it ends.
//!
//! An entry's id is its work request's id. Ids go stale, so a late completion finds nothing.

#![forbid(unsafe_code)]

use super::{
    memory::{Access, Memory},
    pairs::{Pair, Pairs},
    stock::Stock,
};
use crate::{
    cq::Completion,
    dma::MappedBuffer,
    platform::{Buffer, Table},
};
use rgni_atomic::Verb;
use rgni_hal::{Event, Failure, QueuePairId, Remote};
use rgni_util::{bug, must, sub, Id, Linked, Links, List};

pub(super) enum Task {
    InlineSend(Buffer, usize, Option<u32>),
    Send(MappedBuffer, Option<u32>),
    Atomic(MappedBuffer, Remote, Verb),
    Access(Access),
}

pub(super) struct Arrival {
    queue_pair: QueuePairId,
    len: u32,
    invalidated: Option<u32>,
}

pub(super) enum Item {
    Work {
        queue_pair: QueuePairId,
        token: u64,
        task: Task,
        result: Result<(), Failure>,
    },
    Receive {
        buffer: MappedBuffer,
        sequence: u64,
        arrival: Option<Arrival>,
    },
}

pub(super) struct Entry {
    pub(super) item: Item,
    /// The device is done with it, and it is in [`Ledger::ended`].
    ended: bool,
    links: Links,
}

impl Entry {
    pub(super) fn new(item: Item) -> Self {
        Self {
            item,
            ended: false,
            links: Links::default(),
        }
    }
}

impl Linked for Entry {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }
}

/// An entry leaves only through [`Ledger::report`], once the device is done with it.
pub(super) struct Ledger<T> {
    // Dropped first, so that the device has stopped when the rest is freed.
    pub(super) pairs: Pairs,
    pub(super) entries: Table<Entry>,
    pub(super) memory: Memory<T>,
    pub(super) stock: Stock,
    /// Receives that have not completed, oldest first.
    pub(super) receives: List,
    /// Work on all queue pairs that has not been reported.
    pub(super) unreported: u32,
    ended: List,
}

impl<T> Ledger<T> {
    pub(super) fn new(pairs: Pairs, memory: Memory<T>, entries: u32) -> Self {
        Self {
            pairs,
            entries: Table::new(entries),
            memory,
            stock: Stock::default(),
            receives: List::default(),
            unreported: 0,
            ended: List::default(),
        }
    }

    pub(super) fn complete(&mut self, completion: &Completion) {
        let id = Id::from_bits(completion.id());
        match self
            .entries
            .get(id)
            .filter(|entry| !entry.ended)
            .map(|entry| &entry.item)
        {
            Some(&Item::Work { queue_pair, .. }) => {
                self.complete_work(queue_pair, id, completion.result());
            }
            Some(Item::Receive { .. }) => self.complete_receive(id, completion),
            None => {}
        }
    }

    fn complete_work(&mut self, queue_pair: QueuePairId, last: Id, result: Result<(), Failure>) {
        // Work completes in order, and silently only if it succeeded. A device
        // that is flushing is not trusted that far.
        let earlier = match result {
            Err(Failure::Flushed) => result,
            _ => Ok(()),
        };
        while let Some(id) = self.take_work(queue_pair, |pair| &mut pair.running) {
            if id == last {
                self.end_work(id, result);
                break;
            }
            self.end_work(id, earlier);
        }
        if let Err(failure) = result {
            self.pairs.fail(queue_pair, failure);
        }
    }

    fn take_work(&mut self, id: QueuePairId, list: fn(&mut Pair) -> &mut List) -> Option<Id> {
        list(self.pairs.get_mut(id)?).pop(&mut self.entries)
    }

    fn end_work(&mut self, id: Id, outcome: Result<(), Failure>) {
        self.end(id);
        if let Some(Item::Work { task, result, .. }) = self.entries.get_mut(id).map(|e| &mut e.item)
        {
            *result = outcome;
            if let Task::Access(access) = task {
                self.memory.finished(access);
            }
        }
    }

    fn end(&mut self, id: Id) -> Option<&mut Item> {
        self.ended.push(&mut self.entries, id);
        let entry = must!(self.entries.get_mut(id))?;
        entry.ended = true;
        Some(&mut entry.item)
    }

    fn complete_receive(&mut self, id: Id, completion: &Completion) {
        let queue_pair = self.pairs.find(completion.queue_pair());
        self.receives.remove(&mut self.entries, id);
        let Some(Item::Receive {
            buffer,
            sequence,
            arrival,
        }) = self.end(id)
        else {
            return bug!("a receive completed as other work");
        };
        let sequence = *sequence;
        let len = match completion.result() {
            Ok(()) => completion
                .message_len()
                .filter(|&len| len <= buffer.segment().len())
                .ok_or(Failure::Local),
            // Whatever the status says, it was this device that refused the message.
            Err(Failure::Remote) => Err(Failure::Local),
            Err(failure) => Err(failure),
        };
        *arrival = queue_pair.zip(len.ok()).map(|(queue_pair, len)| Arrival {
            queue_pair,
            len,
            invalidated: completion.invalidated(),
        });
        self.stock.completed(sequence);
        let Some(queue_pair) = queue_pair else {
            return;
        };
        if let Some(horizon) = self
            .pairs
            .get_mut(queue_pair)
            .and_then(|p| p.horizon.as_mut())
        {
            *horizon = sequence + 1;
        }
        if let Err(failure) = len {
            self.pairs.fail(queue_pair, failure);
        }
    }

    /// Ends all work of a queue pair that has been stopped.
    pub(super) fn abandon(&mut self, queue_pair: QueuePairId) {
        while let Some(id) = self
            .take_work(queue_pair, |pair| &mut pair.running)
            .or_else(|| self.take_work(queue_pair, |pair| &mut pair.staged))
        {
            self.end_work(id, Err(Failure::Flushed));
        }
    }

    /// Ends the receives that stopped queue pairs have swallowed.
    pub(super) fn recover_receives(&mut self) {
        while let Some(id) = self.receives.first() {
            let Some(&Item::Receive { sequence, .. }) = self.entries.get(id).map(|e| &e.item)
            else {
                return bug!("other work is listed as a receive");
            };
            if !self.stock.is_missing(sequence) || self.pairs.may_hold(sequence) {
                return;
            }
            self.receives.remove(&mut self.entries, id);
            self.end(id);
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Takes out the entry that ended first.
    pub(super) fn report(&mut self) -> Option<Event<Buffer>> {
        let id = self.ended.pop(&mut self.entries)?;
        Some(match must!(self.entries.remove(id))?.item {
            Item::Work {
                queue_pair,
                token,
                task,
                result,
            } => {
                self.unreported = sub!(self.unreported, 1);
                if let Some(pair) = self.pairs.get_mut(queue_pair) {
                    pair.unreported = sub!(pair.unreported, 1);
                }
                Event::Completed {
                    queue_pair,
                    token,
                    result,
                    buffer: self.release(task, result.is_ok()),
                }
            }
            Item::Receive {
                buffer, arrival, ..
            } => {
                self.stock.handed_back();
                let buffer = buffer.unmap();
                match arrival.filter(|arrival| self.pairs.get(arrival.queue_pair).is_some()) {
                    Some(arrival) => Event::Received {
                        queue_pair: arrival.queue_pair,
                        buffer,
                        len: arrival.len,
                        invalidated: arrival.invalidated.and_then(|key| self.memory.closed(key)),
                    },
                    None => Event::Unused(buffer),
                }
            }
        })
    }

    fn release(&mut self, task: Task, succeeded: bool) -> Option<Buffer> {
        match task {
            Task::InlineSend(buffer, ..) => Some(buffer),
            Task::Send(buffer, _) | Task::Atomic(buffer, ..) => Some(buffer.unmap()),
            Task::Access(access) => {
                self.memory.reported(access, succeeded);
                None
            }
        }
    }
}
