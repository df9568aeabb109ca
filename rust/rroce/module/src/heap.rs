// SPDX-License-Identifier: GPL-2.0

//! The engines' storage.

use core::ops::{Deref, DerefMut};

use kernel::alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_roce::{Bytes, Heap};
use rgni_util::{SortedMap, Storage, Unaccepted};

/// How many more bytes the node may keep behind gaps. Only a loss leads here.
static COPIES_LEFT: Atomic<i64> = Atomic::new(32 << 20);

/// What a copy takes, with its place in a tree.
fn cost(len: usize) -> i64 {
    len.saturating_add(64).next_power_of_two() as i64
}

pub(crate) enum KernelHeap {}

impl Heap for KernelHeap {
    type Vec<T> = AccountedVec<T>;
    type PacketCopy = PacketCopy;
    type PacketCopies = PacketCopies;

    fn array_now<T: Clone>(len: usize, value: T) -> Option<AccountedVec<T>> {
        let accounted = GFP_KERNEL_ACCOUNT & !GFP_KERNEL;
        let array = KVec::from_elem(value, len, GFP_NOWAIT | accounted | __GFP_NOWARN);
        array.map(AccountedVec).ok()
    }

    fn packet_copy(headers: &[u8], payload: Bytes<'_>) -> Option<PacketCopy> {
        let (len, flags) = (
            headers.len().checked_add(payload.len())?,
            GFP_NOWAIT | __GFP_NOWARN,
        );
        let mut copy = PacketCopy(KVec::new(), cost(len));
        (COPIES_LEFT.fetch_add(-copy.1, Relaxed) >= copy.1).then_some(())?;
        copy.0.reserve(len, flags).ok()?;
        copy.0.extend_from_slice(headers, flags).ok()?;
        payload.try_each(|_, piece| copy.0.extend_from_slice(piece, flags).ok())?;
        Some(copy)
    }
}

/// An array that is charged to the memory cgroup of whoever makes it.
pub(crate) struct AccountedVec<T>(KVec<T>);

impl<T> Storage<T> for AccountedVec<T> {
    fn reserve(&mut self, additional: usize) -> rgni_util::Result {
        let reserved = self
            .0
            .reserve(additional, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
        reserved.map_err(|_| rgni_util::Error::NoMemory)
    }

    fn push(&mut self, value: T) -> Result<(), Unaccepted<T>> {
        // If this fails there is no room, which the push reports.
        let _ = self.reserve(1);
        let pushed = self.0.push_within_capacity(value);
        pushed.map_err(|full| Unaccepted(rgni_util::Error::NoMemory, full.0))
    }

    fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    // A QP's slots are filled byte by byte, so the loop must not reserve again.
    fn filled(len: usize, mut make: impl FnMut() -> T) -> rgni_util::Result<Self> {
        let mut array = Self::default();
        array.reserve(len)?;
        while array.0.len() < len && array.0.push_within_capacity(make()).is_ok() {}
        Ok(array)
    }
}

impl<T> Default for AccountedVec<T> {
    fn default() -> Self {
        Self(KVec::new())
    }
}

impl<T> Deref for AccountedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for AccountedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// Counts against the node's limit until it is dropped.
pub(crate) struct PacketCopy(KVec<u8>, i64);

impl Drop for PacketCopy {
    fn drop(&mut self) {
        COPIES_LEFT.add(self.1, Relaxed);
    }
}

impl Deref for PacketCopy {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Default)]
pub(crate) struct PacketCopies(RBTree<u64, PacketCopy>);

impl SortedMap<PacketCopy> for PacketCopies {
    fn insert(&mut self, key: u64, copy: PacketCopy) -> rgni_util::Result {
        let inserted = self
            .0
            .try_create_and_insert(key, copy, GFP_NOWAIT | __GFP_NOWARN);
        inserted.map(drop).map_err(|_| rgni_util::Error::NoMemory)
    }

    fn first(&self) -> Option<u64> {
        self.0.keys().next().copied()
    }

    fn remove(&mut self, key: u64) -> Option<PacketCopy> {
        self.0.remove(&key)
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_heap)]
mod tests {
    use super::*;

    #[test]
    fn copies_have_a_limit_and_come_back() -> Result {
        let (limit, mut copies) = (COPIES_LEFT.load(Relaxed), KVVec::new());
        let payload = KVec::from_elem(7, 4096, GFP_KERNEL)?;
        while let Some(copy) = KernelHeap::packet_copy(&[1], payload.as_slice().into()) {
            assert!(copy[..2] == [1, 7] && copy.len() == 4097);
            copies.push(copy, GFP_KERNEL)?;
        }
        assert!(copies.len() as i64 == limit / 8192);
        drop(copies);
        assert!(COPIES_LEFT.load(Relaxed) == limit);
        Ok(())
    }

    #[test]
    fn copies_come_out_in_order_and_a_second_replaces_the_first() -> Result {
        let (limit, mut copies) = (COPIES_LEFT.load(Relaxed), PacketCopies::default());
        for (key, len) in [(9, 1), (3, 2), (5, 3), (3, 4)] {
            let copy = KernelHeap::packet_copy(&[0; 4][..len], Bytes::default()).ok_or(ENOMEM)?;
            assert!(copies.insert(key, copy).is_ok());
        }
        assert!(copies.first() == Some(3) && copies.remove(3).is_some_and(|it| it.len() == 4));
        assert!(copies.first() == Some(5) && COPIES_LEFT.load(Relaxed) == limit - 2 * cost(4));
        drop(copies);
        assert!(COPIES_LEFT.load(Relaxed) == limit);
        Ok(())
    }
}
