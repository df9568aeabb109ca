// SPDX-License-Identifier: GPL-2.0

//! One timer for each value of a [`Slab`](crate::Slab), in a binary heap.

use crate::{must, Id, Instant, Platform, Result, Storage};

/// The timers of one slab.
pub struct Timers<P: Platform> {
    heap: P::Vec<(Instant, Id)>,
    /// Where each slot's timer is in the heap.
    positions: P::Vec<usize>,
}

impl<P: Platform> Default for Timers<P> {
    fn default() -> Self {
        Self {
            heap: Default::default(),
            positions: Default::default(),
        }
    }
}

impl<P: Platform> Timers<P> {
    /// Gives `id` a timer that is not running. No other call allocates.
    pub fn add(&mut self, id: Id) -> Result {
        while self.positions.len() <= id.slot() {
            self.positions.push(0)?;
        }
        let position = self.heap.len();
        self.heap.push((Instant::NEVER, id))?;
        self.record(position);
        Ok(())
    }

    /// Takes away the timer of `id`.
    pub fn remove(&mut self, id: Id) {
        let Some(position) = self.position(id) else {
            return;
        };
        if let (Some(last), Some(hole)) = (self.heap.pop(), self.heap.get_mut(position)) {
            *hole = last;
            self.record(position);
            self.settle(position);
        }
    }

    /// Makes the timer of `id` fire at `when`.
    pub fn set(&mut self, id: Id, when: Instant) {
        if let Some(position) = must!(self.position(id)) {
            if let Some(entry) = self.heap.get_mut(position) {
                entry.0 = when;
            }
            self.settle(position);
        }
    }

    /// Makes the timer of `id` fire at `when`, unless it fires sooner.
    pub fn hasten(&mut self, id: Id, when: Instant) {
        if must!(self.position(id)).is_some_and(|at| when < self.when(at)) {
            self.set(id, when);
        }
    }

    /// When the next timer fires.
    pub fn next(&self) -> Instant {
        self.when(0)
    }

    /// Stops and returns a timer that is due.
    pub fn expire(&mut self, now: Instant) -> Option<Id> {
        let &(_, id) = self.heap.first().filter(|entry| entry.0 <= now)?;
        self.set(id, Instant::NEVER);
        Some(id)
    }

    fn position(&self, id: Id) -> Option<usize> {
        let position = *self.positions.get(id.slot())?;
        (self.heap.get(position)?.1 == id).then_some(position)
    }

    fn when(&self, position: usize) -> Instant {
        self.heap.get(position).map_or(Instant::NEVER, |e| e.0)
    }

    fn record(&mut self, position: usize) {
        let entry = self.heap.get(position);
        if let Some(recorded) = entry.and_then(|entry| self.positions.get_mut(entry.1.slot())) {
            *recorded = position;
        }
    }

    /// Moves the entry at `position`, which exists, up or down to where it belongs.
    fn settle(&mut self, mut position: usize) {
        loop {
            let parent = position.saturating_sub(1) / 2;
            let left = position.saturating_mul(2).saturating_add(1);
            let right = left.saturating_add(1);
            let child = if self.when(right) < self.when(left) {
                right
            } else {
                left
            };
            let other = if self.when(position) < self.when(parent) {
                parent
            } else if self.when(child) < self.when(position) {
                child
            } else {
                return;
            };
            // PANIC: a missing entry counts as `NEVER`, so it was not chosen.
            self.heap.swap(position, other);
            self.record(position);
            self.record(other);
            position = other;
        }
    }
}
