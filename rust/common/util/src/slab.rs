// SPDX-License-Identifier: GPL-2.0

//! A table of values named by ids that go stale when the value is removed.

use crate::{add, must, sub, Error, Platform, Result, Storage, Unaccepted};
use core::num::NonZeroU64;

/// Names a value in a [`Slab`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(NonZeroU64);

impl Id {
    /// Set in every id, so that an `Option<Id>` is one word too. Below it are the slot's
    /// generation, and the slot.
    const MARK: NonZeroU64 = NonZeroU64::MIN.saturating_add((1 << 63) - 1);

    /// The id as one number.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get() & !Self::MARK.get()
    }

    /// The inverse of [`Id::to_bits`]. A made-up number names nothing, or any value.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(Self::MARK | bits)
    }

    /// The position in the table.
    #[inline]
    pub fn slot(self) -> usize {
        self.0.get() as u32 as usize
    }

    /// The id of the slot's next value.
    #[inline]
    fn successor(self) -> Self {
        Self::from_bits(self.0.get().wrapping_add(1 << 32))
    }
}

struct SlabEntry<T> {
    id: Id,
    next_free: Option<u32>,
    value: Option<T>,
}

/// A table that grows up to a limit, and reuses its slots without allocating.
pub struct Slab<P: Platform, T> {
    entries: P::Vec<SlabEntry<T>>,
    first_free: Option<u32>,
    len: u32,
    limit: u32,
}

impl<P: Platform, T> Slab<P, T> {
    /// An empty table for at most `limit` values.
    pub fn new(limit: u32) -> Self {
        Self {
            entries: Default::default(),
            first_free: None,
            len: 0,
            limit,
        }
    }

    /// The number of values.
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes sure that the next `additional` insertions succeed.
    #[inline]
    pub fn reserve(&mut self, additional: u32) -> Result {
        let wanted = self.len.saturating_add(additional);
        if wanted > self.limit {
            return Err(Error::NoResource);
        }
        let missing = (wanted as usize).saturating_sub(self.entries.len());
        self.entries.reserve(missing)
    }

    /// Stores `value`.
    #[inline]
    pub fn insert(&mut self, value: T) -> Result<Id, Unaccepted<T>> {
        let slot = match self.free_slot() {
            Ok(slot) => slot,
            Err(error) => return Err(Unaccepted(error, value)),
        };
        let Some(entry) = must!(self.entries.get_mut(slot as usize)) else {
            return Err(Unaccepted(Error::NoMatch, value));
        };
        entry.value = Some(value);
        self.first_free = entry.next_free.take();
        self.len = add!(self.len, 1);
        Ok(entry.id)
    }

    fn free_slot(&mut self) -> Result<u32> {
        match self.first_free {
            Some(slot) => Ok(slot),
            None if self.len >= self.limit => Err(Error::NoResource),
            None => {
                self.entries.push(SlabEntry {
                    id: Id::from_bits(self.len.into()),
                    next_free: None,
                    value: None,
                })?;
                Ok(self.len)
            }
        }
    }

    /// Takes the value out.
    #[inline]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let entry = self.entries.get_mut(id.slot())?;
        let value = (entry.id == id).then(|| entry.value.take())??;
        entry.id = id.successor();
        entry.next_free = self.first_free.replace(id.slot() as u32);
        self.len = sub!(self.len, 1);
        Some(value)
    }

    /// The value, unless it was removed.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        let entry = self.entries.get(id.slot())?;
        (entry.id == id).then_some(entry.value.as_ref())?
    }

    /// The value, unless it was removed.
    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let entry = self.entries.get_mut(id.slot())?;
        (entry.id == id).then_some(entry.value.as_mut())?
    }

    /// The first id at or after the slot `cursor`, which moves past it.
    ///
    /// Unlike an iterator, a cursor lets the table change between steps.
    pub fn advance(&self, cursor: &mut u32) -> Option<Id> {
        loop {
            let slot = *cursor;
            let entry = self.entries.get(slot as usize)?;
            *cursor = slot.checked_add(1)?;
            if entry.value.is_some() {
                return Some(entry.id);
            }
        }
    }

    /// All values.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|entry| entry.value.as_ref())
    }
}
