// SPDX-License-Identifier: GPL-2.0

//! A spinlock that softirqs may take, and under which packets may be sent.

use kernel::bindings::{lock_class_key, spinlock_t};
use kernel::prelude::*;
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend, Lock};

use crate::bindings;

/// Makes the initialiser of a [`BhLock`], with a lock class of its own.
#[macro_export]
macro_rules! new_bh_lock {
    ($value:expr $(,)?) => {
        $crate::lock::BhLock::new(
            $value,
            ::rgni_base::lock_class_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}

/// A spinlock that is held with softirqs off. Take it only where [`interrupts_are_on`].
pub type BhLock<T> = Lock<T, BhBackend>;

/// Whether the caller may take a [`BhLock`] and send packets.
#[inline]
pub fn interrupts_are_on() -> bool {
    // SAFETY: Both are callable from any context.
    unsafe { !bindings::rgni_irqs_disabled() && !bindings::rgni_in_hardirq() }
}

/// The back end of [`BhLock`].
pub struct BhBackend;

// SAFETY: A `spinlock_t` excludes others, and the default `relock` locks as `lock` does.
unsafe impl Backend for BhBackend {
    type State = spinlock_t;
    type GuardState = ();

    unsafe fn init(lock: *mut Self::State, name: *const c_char, key: *mut lock_class_key) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_spin_lock_bh(lock.cast()) }
    }

    #[inline]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_spin_trylock_bh(lock.cast()) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, (): &()) {
        // SAFETY: The caller holds it.
        unsafe { bindings::rgni_spin_unlock_bh(lock.cast()) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
