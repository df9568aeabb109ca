// SPDX-License-Identifier: GPL-2.0

//! The objects of one kind in one back end.

use rgni_util::{Error, Id, Result};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Slots are small and reused, but no id is: one from another table never matches.
pub(crate) struct Table<T> {
    slots: Vec<Option<(Id, T)>>,
    free: BinaryHeap<Reverse<usize>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: BinaryHeap::new(),
        }
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, serial: u32, value: T) -> Id {
        let slot = self.free.pop().map(|lowest| lowest.0).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let id = Id::from_bits((u64::from(serial) << 32) | slot as u64);
        self.slots[slot] = Some((id, value));
        id
    }

    pub(crate) fn get(&mut self, id: Id) -> Result<&mut T> {
        match self.slots.get_mut(id.slot()) {
            Some(Some((found, value))) if *found == id => Ok(value),
            _ => Err(Error::NoMatch),
        }
    }

    pub(crate) fn remove(&mut self, id: Id) -> Result<T> {
        self.get(id)?;
        self.free.push(Reverse(id.slot()));
        Ok(self.slots[id.slot()].take().ok_or(Error::NoMatch)?.1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots.iter().flatten().map(|(id, value)| (*id, value))
    }

    pub(crate) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Id> {
        Some(self.iter().find(|(_, value)| wanted(value))?.0)
    }
}
