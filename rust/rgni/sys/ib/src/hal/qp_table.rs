// SPDX-License-Identifier: GPL-2.0

//! The table of reliable QPs.

#![forbid(unsafe_code)]

use crate::{
    platform::{quiet, Table},
    qp::{Qp, QpKey},
};
use kernel::alloc::KVVec;
use rgni_hal::{Failure, QpId};
use rgni_util::{must, Error, Id, List, ListItem, ListNode, Result};

pub(super) struct QpSlot {
    /// `None` once it has been stopped.
    pub(super) qp: Option<Qp>,
    key: QpKey,
    /// The reads that it may have in flight; `None` until it is connected.
    pub(super) reads: Option<u8>,
    /// While it can receive: the oldest receive buffer that it may hold.
    pub(super) horizon: Option<u64>,
    /// Work that waits for the next ring.
    pub(super) staged: List,
    /// Work that the device has, oldest first.
    pub(super) running: List,
    pub(super) unreported: u32,
    failure: Option<Failure>,
    list_node: ListNode,
}

impl ListItem for QpSlot {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

pub(super) struct QpTable {
    table: Table<QpSlot>,
    /// Sorted. A receive completion names its QP in no other way.
    by_key: KVVec<(QpKey, Id)>,
    /// Those whose failure has yet to be reported.
    broken: List,
    /// The last one that [`QpTable::may_hold`] found.
    laggard: Option<Id>,
}

impl QpTable {
    pub(super) fn new(limit: u32) -> Self {
        Self {
            table: Table::new(limit),
            by_key: KVVec::new(),
            broken: List::default(),
            laggard: None,
        }
    }

    pub(super) fn insert(&mut self, create: impl FnOnce() -> Result<Qp>) -> Result<(QpId, u32)> {
        self.table.reserve(1)?;
        self.by_key
            .reserve(1, quiet())
            .map_err(|_| Error::NoMemory)?;
        let qp = create()?;
        let (key, number) = (qp.key(), qp.number());
        let id = self.table.insert(QpSlot {
            qp: Some(qp),
            key,
            reads: None,
            horizon: None,
            staged: List::default(),
            running: List::default(),
            unreported: 0,
            failure: None,
            list_node: ListNode::default(),
        })?;
        let at = self.by_key.partition_point(|entry| entry.0 < key);
        // The room was reserved, and the position is within the array.
        let _ = must!(self.by_key.insert_within_capacity(at, (key, id)));
        Ok((QpId(id), number))
    }

    /// Forgets the key of a stopped QP, which the next one may get.
    pub(super) fn forget_key(&mut self, id: QpId) {
        if let Some(key) = self.get(id).map(|slot| slot.key) {
            if let Ok(at) = self.by_key.binary_search(&(key, id.0)) {
                let _ = self.by_key.remove(at);
            }
        }
    }

    pub(super) fn remove(&mut self, id: QpId) {
        self.broken.remove(&mut self.table, id.0);
        self.table.remove(id.0);
    }

    pub(super) fn get(&self, id: QpId) -> Option<&QpSlot> {
        self.table.get(id.0)
    }

    pub(super) fn get_mut(&mut self, id: QpId) -> Option<&mut QpSlot> {
        self.table.get_mut(id.0)
    }

    pub(super) fn find(&self, key: QpKey) -> Option<QpId> {
        let at = self
            .by_key
            .binary_search_by_key(&key, |entry| entry.0)
            .ok()?;
        Some(QpId(self.by_key.get(at)?.1))
    }

    /// Queues a report of the first failure, and of a later one that tells more than a flush.
    pub(super) fn fail(&mut self, id: QpId, failure: Failure) {
        let Some(slot) = self.get_mut(id) else {
            return;
        };
        if slot.failure.is_none()
            || (slot.failure == Some(Failure::Flushed) && failure != Failure::Flushed)
        {
            slot.failure = Some(failure);
            self.broken.push(&mut self.table, id.0);
        }
    }

    /// Takes note of the failures that the device reported outside the CQ.
    pub(super) fn collect_failures(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.table.advance(&mut cursor).map(QpId) {
            let working = self.get(id).filter(|slot| slot.failure.is_none());
            if let Some(failure) = working.and_then(|slot| slot.qp.as_ref()?.failure()) {
                self.fail(id, failure);
            }
        }
    }

    pub(super) fn next_broken(&mut self) -> Option<(QpId, Failure)> {
        let id = QpId(self.broken.pop(&mut self.table)?);
        Some((id, self.get(id)?.failure?))
    }

    /// Whether some QP may be receiving into the buffer with this sequence number.
    pub(super) fn may_hold(&mut self, sequence: u64) -> bool {
        let lags = |id: &Id| {
            let horizon = self.table.get(*id).and_then(|slot| slot.horizon);
            horizon.is_some_and(|horizon| horizon <= sequence)
        };
        let mut cursor = 0;
        let all = core::iter::from_fn(|| self.table.advance(&mut cursor));
        self.laggard = self.laggard.into_iter().chain(all).find(lags);
        self.laggard.is_some()
    }
}
