// SPDX-License-Identifier: GPL-2.0

//! The objects of one kind in one back end.

use rgni_engine::{Error, Id, Result};

/// Slots are small and reused, but no id is: one from another table never matches.
pub(crate) struct Table<T>(Vec<Option<(Id, T)>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, serial: u32, value: T) -> Id {
        let slot = self.0.iter().position(Option::is_none).unwrap_or_else(|| {
            self.0.push(None);
            self.0.len() - 1
        });
        let id = Id::from_bits((u64::from(serial) << 32) | slot as u64);
        self.0[slot] = Some((id, value));
        id
    }

    pub(crate) fn get(&mut self, id: Id) -> Result<&mut T> {
        match self.0.get_mut(id.slot()) {
            Some(Some((found, value))) if *found == id => Ok(value),
            _ => Err(Error::NoMatch),
        }
    }

    pub(crate) fn remove(&mut self, id: Id) -> Result<T> {
        self.get(id)?;
        Ok(self.0[id.slot()].take().ok_or(Error::NoMatch)?.1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.0.iter().flatten().map(|(id, value)| (*id, value))
    }

    pub(crate) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Id> {
        Some(self.iter().find(|(_, value)| wanted(value))?.0)
    }
}
