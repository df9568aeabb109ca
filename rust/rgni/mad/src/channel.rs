// SPDX-License-Identifier: GPL-2.0

//! One channel: its filters and its bounded queue.

use crate::{Allotment, MadFilter, MadRecord, Place};
use rgni_util::{must, sub, Error, Id, List, ListItem, ListNode, Platform, Result, Slab, Storage};

/// Names a filter. No other will ever have the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadFilterId(pub u64);

/// What a channel is opened with.
#[derive(Clone, Copy, Debug)]
pub struct ChannelShape {
    /// The most records that wait.
    pub depth: u32,
    /// So many of them have buffers from the start. The others draw on the shared pool.
    pub reserved: u32,
    /// The one port that it hears, or `None` for all.
    pub place: Option<Place>,
    /// It gets the questions from the network that no filter matches.
    pub takes_unclaimed: bool,
}

/// Why a record that matched was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MadLoss {
    /// The queue was full.
    Overflow,
    /// No buffer was free.
    NoBuffer,
}

/// What has happened to a channel. `matched` is the sum of the next three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MadCounters {
    /// Records that were meant for it.
    pub matched: u64,
    /// Those that entered the queue.
    pub queued: u64,
    /// Those that found it full.
    pub overflowed: u64,
    /// Those that found no buffer.
    pub no_buffer: u64,
    /// Records that wait now.
    pub waiting: u32,
    /// The most that ever waited.
    pub high_water: u32,
}

pub(crate) fn count(counter: &mut u64) {
    *counter = counter.wrapping_add(1);
}

pub(crate) struct FilterEntry<V> {
    pub(crate) id: MadFilterId,
    pub(crate) filter: MadFilter<V>,
    /// How often it was added, and not yet removed.
    pub(crate) users: u32,
    pub(crate) matches: u64,
}

struct Queued(MadRecord, ListNode);

impl ListItem for Queued {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.1
    }
}

pub(crate) struct ChannelState<P: Platform, V, T> {
    pub(crate) owner: T,
    pub(crate) shape: ChannelShape,
    /// Oldest first.
    pub(crate) filters: P::Vec<FilterEntry<V>>,
    pub(crate) counters: MadCounters,
    records: Slab<P, Queued>,
    order: List,
}

impl<P: Platform, V, T> ChannelState<P, V, T> {
    pub(crate) fn new(shape: ChannelShape, owner: T) -> Result<Self> {
        if shape.depth == 0 || shape.reserved > shape.depth {
            return Err(Error::InvalidArgument);
        }
        let mut records = Slab::new(shape.depth);
        records.reserve(shape.reserved)?;
        Ok(Self {
            owner,
            shape,
            filters: Default::default(),
            counters: MadCounters::default(),
            records,
            order: List::default(),
        })
    }

    /// The position of the newest filter that matches.
    pub(crate) fn newest_match(
        &self,
        record: &MadRecord,
        admits: impl Fn(&V, &MadRecord) -> bool,
    ) -> Option<usize> {
        let matches =
            |entry: &FilterEntry<V>| entry.filter.matches(record, |veto| admits(veto, record));
        self.filters.iter().rposition(matches)
    }

    /// Takes one user from a filter, and returns the filter if that was the last.
    pub(crate) fn release_filter(
        &mut self,
        position: usize,
        pool: &mut Allotment,
    ) -> Option<MadFilter<V>> {
        let entry = self.filters.get_mut(position)?;
        entry.users = sub!(entry.users, 1);
        (entry.users == 0).then_some(())?;
        // PANIC: The slice starts with the entry.
        self.filters.get_mut(position..)?.rotate_left(1);
        pool.give(1);
        self.filters.pop().map(|entry| entry.filter)
    }

    /// The buffers that it has from the shared pool.
    pub(crate) fn borrowed(&self) -> u32 {
        self.order.len().saturating_sub(self.shape.reserved)
    }

    pub(crate) fn push(&mut self, record: &MadRecord, pool: &mut Allotment) -> Result<(), MadLoss> {
        let result = self.store(record, pool);
        let counters = &mut self.counters;
        count(&mut counters.matched);
        count(match result {
            Ok(()) => &mut counters.queued,
            Err(MadLoss::Overflow) => &mut counters.overflowed,
            Err(MadLoss::NoBuffer) => &mut counters.no_buffer,
        });
        counters.waiting = self.order.len();
        counters.high_water = counters.high_water.max(counters.waiting);
        result
    }

    fn store(&mut self, record: &MadRecord, pool: &mut Allotment) -> Result<(), MadLoss> {
        if self.order.len() >= self.shape.depth {
            return Err(MadLoss::Overflow);
        }
        self.records.reserve(1).map_err(|_| MadLoss::NoBuffer)?;
        if self.order.len() >= self.shape.reserved {
            pool.take().map_err(|_| MadLoss::NoBuffer)?;
        }
        // The room was reserved.
        if let Ok(id) = must!(self.records.insert(Queued(*record, ListNode::default()))) {
            self.order.push(&mut self.records, id);
        }
        Ok(())
    }

    fn take(&mut self, id: Id, pool: &mut Allotment) -> Option<MadRecord> {
        pool.give(self.borrowed().min(1));
        self.order.remove(&mut self.records, id);
        self.counters.waiting = self.order.len();
        self.records.remove(id).map(|queued| queued.0)
    }

    pub(crate) fn pop(&mut self, pool: &mut Allotment) -> Option<MadRecord> {
        self.take(self.order.first()?, pool)
    }

    /// Drops the records that only `gone` matches.
    pub(crate) fn purge(
        &mut self,
        gone: &MadFilter<V>,
        pool: &mut Allotment,
        admits: impl Fn(&V, &MadRecord) -> bool,
    ) {
        let mut next = self.order.first();
        while let Some(id) = next {
            next = self.order.next(&mut self.records, id);
            let unwanted = self.records.get(id).is_some_and(|Queued(record, _)| {
                gone.matches(record, |veto| admits(veto, record))
                    && self.newest_match(record, &admits).is_none()
            });
            if unwanted {
                self.take(id, pool);
            }
        }
    }
}
