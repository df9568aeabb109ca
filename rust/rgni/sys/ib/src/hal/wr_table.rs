// SPDX-License-Identifier: GPL-2.0

//! All that has been posted and not yet reported, in the order in which it ends.
//!
//! An entry's id is its work request's id. Ids go stale, so a late completion finds nothing.

#![forbid(unsafe_code)]

use super::{
    memory::{Memory, MemoryWork},
    qp_table::{QpSlot, QpTable},
    srq_account::SrqAccount,
};
use crate::{
    cq::Wc,
    dma::MappedBuffer,
    platform::{DmaBuffer, Table},
};
use rgni_atomic::Verb;
use rgni_hal::{Failure, HalEvent, QpId, Remote};
use rgni_util::{bug, must, sub, Id, List, ListItem, ListNode};

pub(super) enum Task {
    InlineSend(DmaBuffer, usize, Option<u32>),
    Send(MappedBuffer, Option<u32>),
    Atomic(MappedBuffer, Remote, Verb),
    Access(MemoryWork),
}

pub(super) struct RecvCqe {
    qp_id: QpId,
    len: u32,
    invalidated: Option<u32>,
}

pub(super) enum Item {
    Work {
        qp_id: QpId,
        token: u64,
        task: Task,
        result: Result<(), Failure>,
    },
    Receive {
        buffer: MappedBuffer,
        sequence: u64,
        arrival: Option<RecvCqe>,
    },
}

pub(super) struct WrEntry {
    pub(super) item: Item,
    /// The device is done with it, and it is in [`WrTable::ended`].
    ended: bool,
    list_node: ListNode,
}

impl WrEntry {
    pub(super) fn new(item: Item) -> Self {
        Self {
            item,
            ended: false,
            list_node: ListNode::default(),
        }
    }
}

impl ListItem for WrEntry {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

/// An entry leaves only through [`WrTable::report`], once the device is done with it.
pub(super) struct WrTable<T> {
    // Dropped first, so that the device has stopped when the rest is freed.
    pub(super) qp_table: QpTable,
    pub(super) entries: Table<WrEntry>,
    pub(super) memory: Memory<T>,
    pub(super) srq_account: SrqAccount,
    /// Receives that have not completed, oldest first.
    pub(super) receives: List,
    /// Work on all QPs that has not been reported.
    pub(super) unreported: u32,
    ended: List,
}

impl<T> WrTable<T> {
    pub(super) fn new(qp_table: QpTable, memory: Memory<T>, entries: u32) -> Self {
        Self {
            qp_table,
            entries: Table::new(entries),
            memory,
            srq_account: SrqAccount::default(),
            receives: List::default(),
            unreported: 0,
            ended: List::default(),
        }
    }

    pub(super) fn complete(&mut self, completion: &Wc) {
        let id = Id::from_bits(completion.id());
        match self
            .entries
            .get(id)
            .filter(|entry| !entry.ended)
            .map(|entry| &entry.item)
        {
            Some(&Item::Work { qp_id, .. }) => {
                self.complete_work(qp_id, id, completion.result());
            }
            Some(Item::Receive { .. }) => self.complete_receive(id, completion),
            None => {}
        }
    }

    fn complete_work(&mut self, qp_id: QpId, last: Id, result: Result<(), Failure>) {
        // Work completes in order, and silently only if it succeeded. A device
        // that is flushing is not trusted that far.
        let earlier = match result {
            Err(Failure::Flushed) => result,
            _ => Ok(()),
        };
        while let Some(id) = self.take_work(qp_id, |slot| &mut slot.running) {
            if id == last {
                self.end_work(id, result);
                break;
            }
            self.end_work(id, earlier);
        }
        if let Err(failure) = result {
            self.qp_table.fail(qp_id, failure);
        }
    }

    fn take_work(&mut self, id: QpId, list: fn(&mut QpSlot) -> &mut List) -> Option<Id> {
        list(self.qp_table.get_mut(id)?).pop(&mut self.entries)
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

    fn complete_receive(&mut self, id: Id, completion: &Wc) {
        let qp_id = self.qp_table.find(completion.qp_id());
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
                .filter(|&len| len <= buffer.sge().len())
                .ok_or(Failure::Local),
            // Whatever the status says, it was this device that refused the message.
            Err(Failure::Remote) => Err(Failure::Local),
            Err(failure) => Err(failure),
        };
        *arrival = qp_id.zip(len.ok()).map(|(qp_id, len)| RecvCqe {
            qp_id,
            len,
            invalidated: completion.invalidated(),
        });
        self.srq_account.completed(sequence);
        let Some(qp_id) = qp_id else {
            return;
        };
        if let Some(horizon) = self
            .qp_table
            .get_mut(qp_id)
            .and_then(|p| p.horizon.as_mut())
        {
            *horizon = sequence + 1;
        }
        if let Err(failure) = len {
            self.qp_table.fail(qp_id, failure);
        }
    }

    /// Ends all work of a QP that has been stopped.
    pub(super) fn abandon(&mut self, qp_id: QpId) {
        while let Some(id) = self
            .take_work(qp_id, |slot| &mut slot.running)
            .or_else(|| self.take_work(qp_id, |slot| &mut slot.staged))
        {
            self.end_work(id, Err(Failure::Flushed));
        }
    }

    /// Ends the receives that stopped QPs have swallowed.
    pub(super) fn recover_receives(&mut self) {
        while let Some(id) = self.receives.first() {
            let Some(&Item::Receive { sequence, .. }) = self.entries.get(id).map(|e| &e.item)
            else {
                return bug!("other work is listed as a receive");
            };
            if !self.srq_account.is_missing(sequence) || self.qp_table.may_hold(sequence) {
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
    pub(super) fn report(&mut self) -> Option<HalEvent<DmaBuffer>> {
        let id = self.ended.pop(&mut self.entries)?;
        Some(match must!(self.entries.remove(id))?.item {
            Item::Work {
                qp_id,
                token,
                task,
                result,
            } => {
                self.unreported = sub!(self.unreported, 1);
                if let Some(slot) = self.qp_table.get_mut(qp_id) {
                    slot.unreported = sub!(slot.unreported, 1);
                }
                HalEvent::Completed {
                    qp_id,
                    token,
                    result,
                    buffer: self.release(task, result.is_ok()),
                }
            }
            Item::Receive {
                buffer, arrival, ..
            } => {
                self.srq_account.handed_back();
                let buffer = buffer.unmap();
                match arrival.filter(|arrival| self.qp_table.get(arrival.qp_id).is_some()) {
                    Some(arrival) => HalEvent::Received {
                        qp_id: arrival.qp_id,
                        buffer,
                        len: arrival.len,
                        invalidated: arrival.invalidated.and_then(|key| self.memory.closed(key)),
                    },
                    None => HalEvent::Unused(buffer),
                }
            }
        })
    }

    fn release(&mut self, task: Task, succeeded: bool) -> Option<DmaBuffer> {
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
