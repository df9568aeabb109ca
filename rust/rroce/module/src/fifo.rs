// SPDX-License-Identifier: GPL-2.0

//! A bounded queue that never allocates once it is made.
//!
//! A kfifo copies plain bytes and rounds its size to a power of two, whereas a `Cqe` owns a
//! reference. The `kernel` crate's list would need an allocation for each entry.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::prelude::*;
use rgni_util::{add, sub};

pub(crate) struct Fifo<T> {
    slots: KVVec<Option<T>>,
    oldest: usize,
    len: usize,
}

impl<T> Fifo<T> {
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL | __GFP_NOWARN)?;
        (0..capacity).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        Ok(Self {
            slots,
            oldest: 0,
            len: 0,
        })
    }

    /// The slot of a place that is less than one round too far.
    fn wrap(&self, place: usize) -> usize {
        place.checked_sub(self.slots.len()).unwrap_or(place)
    }

    pub(crate) fn push(&mut self, value: T) -> Result<(), T> {
        let place = self.wrap(self.oldest.wrapping_add(self.len));
        let Some(slot @ None) = self.slots.get_mut(place) else {
            return Err(value);
        };
        (*slot, self.len) = (Some(value), add!(self.len, 1));
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.oldest)?.take()?;
        self.oldest = self.wrap(self.oldest.wrapping_add(1));
        self.len = sub!(self.len, 1);
        Some(value)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_fifo)]
mod tests {
    use super::*;

    #[test]
    fn refilling_loses_no_capacity() -> Result {
        let mut fifo = Fifo::new(3)?;
        assert!((0..3).all(|value| fifo.push(value).is_ok()));
        for value in 3..10 {
            assert!(fifo.push(value) == Err(value));
            assert!(fifo.pop() == Some(value - 3) && fifo.push(value).is_ok());
        }
        Ok(())
    }
}
