// SPDX-License-Identifier: GPL-2.0

//! Finds an [`Id`] by a 32-bit key, such as an address.

use crate::{Id, Platform, Result, Storage};

/// A sorted array: look-ups are frequent, changes are rare, and no choice of keys slows it.
pub struct Index<P: Platform>(P::Vec<(u32, Id)>);

impl<P: Platform> Default for Index<P> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<P: Platform> Index<P> {
    fn position(&self, key: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&key, |entry| entry.0)
    }

    /// The id stored for `key`.
    pub fn get(&self, key: u32) -> Option<Id> {
        Some(self.0.get(self.position(key).ok()?)?.1)
    }

    /// Stores `id` for `key`, in place of any other.
    pub fn insert(&mut self, key: u32, id: Id) -> Result {
        self.remove(key);
        let (Ok(position) | Err(position)) = self.position(key);
        self.0.push((key, id))?;
        if let Some(tail) = self.0.get_mut(position..) {
            tail.rotate_right(1);
        }
        Ok(())
    }

    /// Forgets `key`.
    pub fn remove(&mut self, key: u32) {
        if let Some(tail) = self.position(key).ok().and_then(|at| self.0.get_mut(at..)) {
            tail.rotate_left(1);
            self.0.pop();
        }
    }
}
