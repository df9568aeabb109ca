// SPDX-License-Identifier: GPL-2.0

//! The engines' storage.

use core::ops::{Deref, DerefMut};

use kernel::alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_roce::Heap;

/// How many more packets the node may keep behind gaps. Only a loss leads here.
static SPARES_LEFT: Atomic<i64> = Atomic::new(4096);

pub(crate) enum KernelHeap {}

pub(crate) struct Spare(KVec<u8>);

impl Heap for KernelHeap {
    type Array<T> = KVVec<T>;
    type Spare = Spare;

    fn array<T: Clone>(len: usize, value: T) -> Option<KVVec<T>> {
        KVVec::from_elem(value, len, GFP_KERNEL_ACCOUNT | __GFP_NOWARN).ok()
    }

    fn vacancies<T>(len: usize) -> Option<KVVec<Option<T>>> {
        let mut array = KVVec::with_capacity(len, GFP_KERNEL_ACCOUNT | __GFP_NOWARN).ok()?;
        (0..len)
            .try_for_each(|_| array.push_within_capacity(None))
            .ok()?;
        Some(array)
    }

    fn spare(len: usize) -> Option<Spare> {
        let mut spare = Spare(KVec::new());
        (SPARES_LEFT.fetch_add(-1, Relaxed) > 0).then_some(())?;
        spare.0 = KVec::from_elem(0, len, GFP_NOWAIT | __GFP_NOWARN).ok()?;
        Some(spare)
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        SPARES_LEFT.add(1, Relaxed);
    }
}

impl Deref for Spare {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Spare {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_heap)]
mod tests {
    use super::*;

    #[test]
    fn spares_have_a_limit_and_come_back() -> Result {
        let (limit, mut spares) = (SPARES_LEFT.load(Relaxed), KVVec::new());
        while let Some(spare) = KernelHeap::spare(1) {
            spares.push(spare, GFP_KERNEL)?;
        }
        assert!(spares.len() as i64 == limit);
        drop(spares);
        assert!(SPARES_LEFT.load(Relaxed) == limit);
        Ok(())
    }
}
