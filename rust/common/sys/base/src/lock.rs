// SPDX-License-Identifier: GPL-2.0

//! A spinlock that interrupt handlers may take.

use kernel::prelude::*;
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend, Lock};
use kernel::sync::LockClassKey;

use crate::bindings;

/// Names a lock class after the caller's line.
///
/// Lockdep compares names by address, and a literal is copied into each crate that inlines it.
#[macro_export]
macro_rules! lock_class_name {
    () => {{
        static NAME: &::kernel::str::CStr = ::kernel::optional_name!();
        NAME
    }};
}

/// Makes the initialiser of an [`IrqLock`], with a lock class of its own.
#[macro_export]
macro_rules! new_irq_lock {
    ($value:expr $(,)?) => {
        $crate::lock::IrqLock::new(
            $value,
            $crate::lock_class_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}

/// A spinlock that is held with interrupts off.
///
/// It has no guard, since guards can be dropped out of order. That would turn interrupts on
/// under the lock that is still held.
#[pin_data]
pub struct IrqLock<T> {
    #[pin]
    lock: Lock<T, IrqBackend>,
}

impl<T> IrqLock<T> {
    /// Use [`new_irq_lock!`].
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            lock <- Lock::new(value, name, key),
        })
    }
}

impl<T: Unpin> IrqLock<T> {
    /// Runs `action` under the lock.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut self.lock.lock())
    }
}

struct IrqBackend;

// SAFETY: A `spinlock_t` excludes others, and the default `relock` saves the flags anew.
unsafe impl Backend for IrqBackend {
    type State = bindings::spinlock_t;
    type GuardState = c_ulong;

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) -> c_ulong {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_spin_lock_irqsave(lock) }
    }

    #[inline]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<c_ulong> {
        let mut flags = 0;
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_spin_trylock_irqsave(lock, &mut flags) }.then_some(flags)
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, flags: &c_ulong) {
        // SAFETY: The caller holds it, and got these flags with it.
        unsafe { bindings::rgni_spin_unlock_irqrestore(lock, *flags) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
