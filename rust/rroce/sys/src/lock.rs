// SPDX-License-Identifier: GPL-2.0

//! A spinlock that softirqs may take, and under which packets may be sent.

use kernel::bindings::{lock_class_key, spinlock_t};
use kernel::prelude::*;
use kernel::sync::lock::{spinlock::SpinLockBackend, Backend, Lock};
use kernel::sync::LockClassKey;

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
///
/// Like an `IrqLock` it has no guard, so it cannot be released under one that was taken later.
#[pin_data]
pub struct BhLock<T> {
    #[pin]
    lock: Lock<T, BhBackend>,
}

impl<T> BhLock<T> {
    /// Use [`new_bh_lock!`].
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

impl<T: Unpin> BhLock<T> {
    /// Runs `action` under the lock. Interrupts stay as they are, also if they are off.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut self.lock.lock())
    }
}

/// Whether the caller may take a [`BhLock`] and send packets.
#[inline]
pub fn interrupts_are_on() -> bool {
    // SAFETY: Both are callable from any context.
    unsafe { !bindings::rgni_irqs_disabled() && !bindings::rgni_in_hardirq() }
}

struct BhBackend;

// SAFETY: A `spinlock_t` excludes others, and the default `relock` locks as `lock` does.
unsafe impl Backend for BhBackend {
    type State = spinlock_t;
    /// Whether it has turned softirqs off.
    type GuardState = bool;

    unsafe fn init(lock: *mut Self::State, name: *const c_char, key: *mut lock_class_key) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) -> bool {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_spin_lock_bh(lock.cast()) }
    }

    /// It may always fail, and `BhLock` does not offer it.
    unsafe fn try_lock(_: *mut Self::State) -> Option<bool> {
        None
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, bh: &bool) {
        // SAFETY: The caller holds it.
        unsafe { bindings::rgni_spin_unlock_bh(lock.cast(), *bh) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The same lock type, with the same requirements.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_lock)]
mod tests {
    use super::*;
    use rgni_base::new_irq_lock;

    #[test]
    fn interrupts_stay_off_until_the_outermost_lock_is_released() -> Result {
        let outer = KBox::pin_init(new_irq_lock!(()), GFP_KERNEL)?;
        let inner = KBox::pin_init(new_irq_lock!(()), GFP_KERNEL)?;
        let soft = KBox::pin_init(new_bh_lock!(()), GFP_KERNEL)?;
        let were_on = outer.with(|()| {
            inner.with(|()| ());
            soft.with(|()| ());
            interrupts_are_on()
        });
        assert!(!were_on && interrupts_are_on());
        Ok(())
    }
}
