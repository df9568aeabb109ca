// SPDX-License-Identifier: GPL-2.0

//! The QPs on an SRQ, by their addresses.
//!
//! The completion of a receive names its QP in no other way. That pointer must not be followed,
//! since some drivers leave completions behind when they destroy a QP.

#![forbid(unsafe_code)]

use crate::quiet;
use kernel::prelude::*;

/// A QP that may receive.
#[derive(Clone, Copy, Default)]
pub(crate) struct SrqReceiver {
    /// Zero in a free entry.
    pub(crate) address: usize,
    /// The number of its send queue, since an address comes again.
    pub(crate) queue: u32,
    pub(crate) tag: u64,
    /// The oldest buffer that it may hold.
    pub(crate) horizon: u64,
}

/// A hash table with linear probing. Its size is zero or a power of two, and it is at most half
/// full.
#[derive(Default)]
pub(crate) struct SrqReceivers {
    entries: KVVec<SrqReceiver>,
    len: usize,
    /// Where [`SrqReceivers::may_hold`] last found one.
    laggard: usize,
}

impl SrqReceivers {
    /// Where `address` is, or would go.
    #[inline]
    fn position(&self, address: usize) -> usize {
        let mask = self.entries.len().wrapping_sub(1);
        let mut at = ((address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & mask;
        while (self.entries.get(at)).is_some_and(|it| ![0, address].contains(&it.address)) {
            at = at.wrapping_add(1) & mask;
        }
        at
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, address: usize) -> Option<&mut SrqReceiver> {
        let at = self.position(address);
        self.entries.get_mut(at).filter(|it| it.address != 0)
    }

    /// Returns whether the address is new.
    fn place(&mut self, receiver: SrqReceiver) -> bool {
        let at = self.position(receiver.address);
        let entry = self.entries.get_mut(at);
        entry.is_some_and(|it| core::mem::replace(it, receiver).address == 0)
    }

    /// Adds a QP. One that had the same address is gone, and is replaced.
    pub(crate) fn insert(&mut self, receiver: SrqReceiver) -> Result {
        if self.len * 2 >= self.entries.len() {
            let size = (self.entries.len() * 2).max(4);
            let empty = KVVec::from_elem(SrqReceiver::default(), size, quiet())?;
            let old = core::mem::replace(&mut self.entries, empty);
            for &moved in old.iter().filter(|it| it.address != 0) {
                self.place(moved);
            }
        }
        self.len += usize::from(self.place(receiver));
        Ok(())
    }

    pub(crate) fn remove(&mut self, address: usize, queue: u32) {
        let mut at = self.position(address);
        let is_it = |it: &&mut SrqReceiver| (it.address, it.queue) == (address, queue);
        let Some(entry) = self.entries.get_mut(at).filter(is_it) else {
            return;
        };
        *entry = SrqReceiver::default();
        self.len -= 1;
        // The entries behind it may have passed over it, so they are placed again.
        loop {
            at = (at + 1) % self.entries.len();
            let Some(entry) = self.entries.get_mut(at).filter(|it| it.address != 0) else {
                return;
            };
            let moved = core::mem::take(entry);
            self.place(moved);
        }
    }

    /// Whether some QP may be receiving into the buffer with this sequence number.
    pub(crate) fn may_hold(&mut self, sequence: u64) -> bool {
        let lags = |it: &SrqReceiver| it.address != 0 && it.horizon <= sequence;
        if self.entries.get(self.laggard).is_some_and(lags) {
            return true;
        }
        let found = self.entries.iter().position(lags);
        self.laggard = found.unwrap_or(0);
        found.is_some()
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_receivers)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_an_array() -> Result {
        let (mut table, mut model) = (SrqReceivers::default(), [None; 61]);
        let address_of = |index: usize| (index * index + 1) << 11;
        let mut random = 1u32;
        for queue in 0..2000 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let index = (random >> 8) as usize % model.len();
            let address = address_of(index);
            match (random >> 30, model[index]) {
                (0, _) => table.remove(address, u32::MAX),
                (1 | 2, Some(queue)) => {
                    table.remove(address, queue);
                    model[index] = None;
                }
                _ => {
                    table.insert(SrqReceiver {
                        address,
                        queue,
                        ..Default::default()
                    })?;
                    model[index] = Some(queue);
                }
            }
            let mut found = |index| table.get_mut(address_of(index)).map(|it| it.queue);
            assert!((0..model.len()).all(|index| found(index) == model[index]));
            assert_eq!(table.len, model.iter().flatten().count());
        }
        Ok(())
    }
}
