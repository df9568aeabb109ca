// SPDX-License-Identifier: GPL-2.0

//! A spinlock that softirqs may take, and under which packets may be sent.

use kernel::prelude::*;
use kernel::sync::LockClassKey;
use rgni_base::lock::SpinCell;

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
    cell: SpinCell<T>,
}

impl<T> BhLock<T> {
    /// Use [`new_bh_lock!`].
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            cell <- SpinCell::new(value, name, key),
        })
    }

    /// Runs `action` under the lock. Interrupts stay as they are, also if they are off.
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let (lock, value) = self.cell.parts();
        // SAFETY: The lock is initialised, and held for as long as the value is borrowed.
        unsafe {
            let disabled = bindings::rgni_spin_lock_bh(lock.cast());
            let result = action(&mut *value);
            bindings::rgni_spin_unlock_bh(lock.cast(), disabled);
            result
        }
    }
}

/// Whether the caller may take a [`BhLock`] and send packets.
#[inline]
pub fn interrupts_are_on() -> bool {
    // SAFETY: Both are callable from any context.
    unsafe { !bindings::rgni_irqs_disabled() && !bindings::rgni_in_hardirq() }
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
