// SPDX-License-Identifier: GPL-2.0

//! The table of reliable queue pairs.

#![forbid(unsafe_code)]

use crate::{
    platform::{quiet, Table},
    qp::{Qp, QpKey},
};
use kernel::alloc::KVVec;
use rgni_hal::{Failure, QueuePairId};
use rgni_util::{must, Error, Id, Linked, Links, List, Result};

pub(super) struct Pair {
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
    links: Links,
}

impl Linked for Pair {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }
}

pub(super) struct Pairs {
    table: Table<Pair>,
    /// Sorted. A receive completion names its queue pair in no other way.
    by_key: KVVec<(QpKey, Id)>,
    /// Those whose failure has yet to be reported.
    broken: List,
    /// The last one that [`Pairs::may_hold`] found.
    laggard: Option<Id>,
}

impl Pairs {
    pub(super) fn new(limit: u32) -> Self {
        Self {
            table: Table::new(limit),
            by_key: KVVec::new(),
            broken: List::default(),
            laggard: None,
        }
    }

    pub(super) fn insert(
        &mut self,
        create: impl FnOnce() -> Result<Qp>,
    ) -> Result<(QueuePairId, u32)> {
        self.table.reserve(1)?;
        self.by_key
            .reserve(1, quiet())
            .map_err(|_| Error::NoMemory)?;
        let qp = create()?;
        let (key, number) = (qp.key(), qp.number());
        let id = self.table.insert(Pair {
            qp: Some(qp),
            key,
            reads: None,
            horizon: None,
            staged: List::default(),
            running: List::default(),
            unreported: 0,
            failure: None,
            links: Links::default(),
        })?;
        let at = self.by_key.partition_point(|entry| entry.0 < key);
        // The room was reserved, and the position is within the array.
        let _ = must!(self.by_key.insert_within_capacity(at, (key, id)));
        Ok((QueuePairId(id), number))
    }

    /// Forgets the key of a stopped queue pair, which the next one may get.
    pub(super) fn forget_key(&mut self, id: QueuePairId) {
        if let Some(key) = self.get(id).map(|pair| pair.key) {
            if let Ok(at) = self.by_key.binary_search(&(key, id.0)) {
                let _ = self.by_key.remove(at);
            }
        }
    }

    pub(super) fn remove(&mut self, id: QueuePairId) {
        self.broken.remove(&mut self.table, id.0);
        self.table.remove(id.0);
    }

    pub(super) fn get(&self, id: QueuePairId) -> Option<&Pair> {
        self.table.get(id.0)
    }

    pub(super) fn get_mut(&mut self, id: QueuePairId) -> Option<&mut Pair> {
        self.table.get_mut(id.0)
    }

    pub(super) fn find(&self, key: QpKey) -> Option<QueuePairId> {
        let at = self
            .by_key
            .binary_search_by_key(&key, |entry| entry.0)
            .ok()?;
        Some(QueuePairId(self.by_key.get(at)?.1))
    }

    /// Queues a report of the first failure, and of a later one that tells more than a flush.
    pub(super) fn fail(&mut self, id: QueuePairId, failure: Failure) {
        let Some(pair) = self.get_mut(id) else {
            return;
        };
        if pair.failure.is_none()
            || (pair.failure == Some(Failure::Flushed) && failure != Failure::Flushed)
        {
            pair.failure = Some(failure);
            self.broken.push(&mut self.table, id.0);
        }
    }

    /// Takes note of the failures that the device reported outside the completion queue.
    pub(super) fn collect_failures(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.table.advance(&mut cursor).map(QueuePairId) {
            let working = self.get(id).filter(|pair| pair.failure.is_none());
            if let Some(failure) = working.and_then(|pair| pair.qp.as_ref()?.failure()) {
                self.fail(id, failure);
            }
        }
    }

    pub(super) fn next_broken(&mut self) -> Option<(QueuePairId, Failure)> {
        let id = QueuePairId(self.broken.pop(&mut self.table)?);
        Some((id, self.get(id)?.failure?))
    }

    /// Whether some queue pair may be receiving into the buffer with this sequence number.
    pub(super) fn may_hold(&mut self, sequence: u64) -> bool {
        let lags = |id: &Id| {
            let horizon = self.table.get(*id).and_then(|pair| pair.horizon);
            horizon.is_some_and(|horizon| horizon <= sequence)
        };
        let mut cursor = 0;
        let all = core::iter::from_fn(|| self.table.advance(&mut cursor));
        self.laggard = self.laggard.into_iter().chain(all).find(lags);
        self.laggard.is_some()
    }
}
