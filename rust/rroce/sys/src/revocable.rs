// SPDX-License-Identifier: GPL-2.0

//! Values that many CPUs use without sharing a lock, and that can still be taken away at once.
//!
//! The kernel's `Revocable` waits for an RCU grace period, which is too slow for a program that
//! deregisters memory after each message.

use core::cell::UnsafeCell;

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::invariant::must;
use crate::lock::BhLock;
use crate::new_bh_lock;

/// Each on a cache line of its own.
#[repr(align(64))]
#[pin_data]
struct PerCpuLock {
    #[pin]
    lock: BhLock<()>,
}

/// A lock for each CPU, which serves any number of values.
pub struct PerCpuLocks(KVec<Pin<KBox<PerCpuLock>>>);

impl PerCpuLocks {
    /// Makes the locks.
    pub fn new() -> Result<Arc<Self>> {
        let mut percpu_locks = KVec::new();
        for _ in 0..nr_cpu_ids() {
            let percpu_lock = pin_init!(PerCpuLock { lock <- new_bh_lock!(()) });
            percpu_locks.push(KBox::pin_init(percpu_lock, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(Arc::new(Self(percpu_locks), GFP_KERNEL)?)
    }
}

/// Use it only where interrupts are on.
///
/// # Invariants
///
/// `value` is read only under one of the readers' locks, after `live` was found to be 1 there. It
/// is written only by the one who cleared `live`, after it has passed through every lock.
pub struct Revocable<T> {
    readers: Arc<PerCpuLocks>,
    live: Atomic<u32>,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: Threads share the value, and one of them may take it.
unsafe impl<T: Send + Sync> Sync for Revocable<T> {}

impl<T> Revocable<T> {
    /// One that can be used.
    pub fn new(readers: &Arc<PerCpuLocks>, value: T) -> Self {
        Self {
            readers: readers.clone(),
            live: Atomic::new(1),
            value: UnsafeCell::new(Some(value)),
        }
    }

    /// Runs `action` under a spinlock, unless the value is gone. It must use no other such value.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&T) -> R) -> Option<R> {
        // Any lock would do, so a move to another CPU does no harm.
        let percpu_lock = must!(self.readers.0.get(CpuId::current().as_u32() as usize))?;
        percpu_lock.lock.with(|()| {
            (self.live.load(Relaxed) == 1).then_some(())?;
            // SAFETY: By the invariants nothing writes it while we hold that lock.
            let value = unsafe { &*self.value.get() };
            must!(value.as_ref()).map(action)
        })
    }

    /// Waits for those who use the value, and takes it. Only the first call gets it.
    pub fn revoke(&self) -> Option<T> {
        (self.live.xchg(0, Relaxed) == 1).then_some(())?;
        self.readers
            .0
            .iter()
            .for_each(|percpu_lock| percpu_lock.lock.with(|()| ()));
        // SAFETY: Whoever takes one of the locks from now on finds `live` cleared.
        unsafe { &mut *self.value.get() }.take()
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_revocable)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_taken_once_and_then_gone() -> Result {
        let value = Revocable::new(&PerCpuLocks::new()?, 7);
        assert!(value.with(|value| *value) == Some(7));
        assert!(value.revoke() == Some(7) && value.revoke().is_none());
        assert!(value.with(|value| *value).is_none());
        Ok(())
    }
}
