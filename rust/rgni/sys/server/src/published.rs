// SPDX-License-Identifier: GPL-2.0

//! A global that is read without a lock.

use core::marker::PhantomData;

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full};
use kernel::sync::rcu;

/// A place for at most one value, under RCU.
///
/// # Invariants
///
/// `address` is zero or a raw `KBox<T>`, which is freed a grace period after its removal.
pub(crate) struct Published<T> {
    address: Atomic<usize>,
    _owned: PhantomData<KBox<T>>,
}

impl<T: Send + Sync> Published<T> {
    pub(crate) const fn new() -> Self {
        Self {
            address: Atomic::new(0),
            _owned: PhantomData,
        }
    }

    /// `EBUSY` if the place is taken.
    pub(crate) fn publish(&self, value: T) -> Result {
        let value = KBox::into_raw(KBox::new(value, GFP_KERNEL)?);
        if self.address.cmpxchg(0, value as usize, Full).is_err() {
            // SAFETY: Nobody else has seen it.
            drop(unsafe { KBox::from_raw(value) });
            return Err(EBUSY);
        }
        Ok(())
    }

    /// Empties the place, and waits for its readers.
    pub(crate) fn withdraw(&self) {
        let value = self.address.xchg(0, Full) as *mut T;
        if !value.is_null() {
            // SAFETY: We may sleep. Afterwards no reader has the value, which we alone removed.
            unsafe {
                kernel::bindings::synchronize_rcu();
                drop(KBox::from_raw(value));
            }
        }
    }

    /// Shows the value, if any, to `reader`, which must not sleep.
    #[inline]
    pub(crate) fn read<R>(&self, reader: impl FnOnce(&T) -> R) -> Option<R> {
        let _rcu = rcu::read_lock();
        // SAFETY: By the type's invariant it stays until the read lock is released.
        unsafe { (self.address.load(Acquire) as *const T).as_ref() }.map(reader)
    }
}
