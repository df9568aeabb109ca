// SPDX-License-Identifier: GPL-2.0

//! A spinlock that interrupt handlers may take.

use core::cell::UnsafeCell;

use kernel::prelude::*;
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend};
use kernel::sync::LockClassKey;
use kernel::types::Opaque;

use crate::bindings::{self, spinlock_t};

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

/// A `spinlock_t` and the value that it guards, for a type that knows how to take it.
#[pin_data]
pub struct SpinCell<T> {
    #[pin]
    lock: Opaque<spinlock_t>,
    value: UnsafeCell<T>,
}

// SAFETY: A free lock belongs to no thread.
unsafe impl<T: Send> Send for SpinCell<T> {}
// SAFETY: Only the holder of the lock may reach the value.
unsafe impl<T: Send> Sync for SpinCell<T> {}

impl<T> SpinCell<T> {
    /// A free lock.
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is pinned, the name and the key are static, and a `LockClassKey`
            // is a transparent, opaque `lock_class_key`.
            lock <- Opaque::ffi_init(|slot| unsafe {
                let key = core::ptr::from_ref(key.get_ref()).cast_mut().cast();
                SpinLockBackend::init(slot, name.as_char_ptr(), key)
            }),
            value: UnsafeCell::new(value),
        })
    }

    /// The initialised lock, and the value, which only its holder may reach.
    #[inline]
    pub fn parts(&self) -> (*mut spinlock_t, *mut T) {
        (self.lock.get(), self.value.get())
    }
}

/// A spinlock that is held with interrupts off.
///
/// It has no guard, since guards can be dropped out of order. That would turn interrupts on
/// under the lock that is still held.
#[pin_data]
pub struct IrqLock<T> {
    #[pin]
    cell: SpinCell<T>,
}

impl<T> IrqLock<T> {
    /// Use [`new_irq_lock!`].
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            cell <- SpinCell::new(value, name, key),
        })
    }

    /// Runs `action` under the lock.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let (lock, value) = self.cell.parts();
        // SAFETY: The lock is initialised, and held for as long as the value is borrowed.
        unsafe {
            let flags = bindings::rgni_spin_lock_irqsave(lock);
            let result = action(&mut *value);
            bindings::rgni_spin_unlock_irqrestore(lock, flags);
            result
        }
    }
}
