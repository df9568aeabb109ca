// SPDX-License-Identifier: GPL-2.0

//! Values that outlive their owner while a device may use them.

use crate::quiet;
use core::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
};

struct UseCounted<T: ?Sized> {
    uses: Atomic<i32>,
    value: UnsafeCell<T>,
}

// SAFETY: Only the one `Owned` reaches the value, and whoever drops the last reference.
unsafe impl<T: Send + ?Sized> Sync for UseCounted<T> {}

/// A value that is dropped once its owner and every [`InUse`] of it are.
pub(crate) struct Owned<T>(Arc<UseCounted<T>>, PhantomData<T>);

impl<T: Send + 'static> Owned<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        let (uses, value) = (Atomic::new(0), UnsafeCell::new(value));
        let counted = Arc::new(UseCounted { uses, value }, quiet())?;
        Ok(Self(counted, PhantomData))
    }

    #[inline]
    pub(crate) fn start_use(&self) -> InUse {
        self.0.uses.add(1, Relaxed);
        InUse(self.0.clone())
    }

    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        // ORDERING: All that the last user did is visible.
        self.0.uses.load(Acquire) != 0
    }

    pub(crate) fn is_used_by(&self, user: &InUse) -> bool {
        core::ptr::addr_eq(Arc::as_ptr(&self.0), Arc::as_ptr(&user.0))
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: Nothing else reaches the value while `self` exists.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Owned<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: Nothing else reaches the value while `self` exists.
        unsafe { &mut *self.0.value.get() }
    }
}

/// Keeps a mapping or an MR alive and in use, and gives no access to it.
pub struct InUse(Arc<UseCounted<dyn Send>>);

impl Clone for InUse {
    fn clone(&self) -> Self {
        self.0.uses.add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for InUse {
    #[inline]
    fn drop(&mut self) {
        self.0.uses.fetch_add(-1, Release);
    }
}
