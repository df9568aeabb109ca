// SPDX-License-Identifier: GPL-2.0

//! The lock that sleeps.

use kernel::sync::lock::{mutex::MutexBackend as Older, Backend as _};

use crate::{bindings, ffi::c_char};

/// Makes the initialiser of a [`Mutex`], with a lock class of its own.
#[macro_export]
macro_rules! new_mutex {
    ($value:expr $(, $name:literal)? $(,)?) => {
        $crate::sync::Mutex::new(
            $value,
            $crate::optional_name!($($name)?),
            $crate::static_lock_class!(),
        )
    };
}

/// A value under a `struct mutex`.
pub type Mutex<T> = super::Lock<T, MutexBackend>;

/// The value of a [`Mutex`] that is held.
pub type MutexGuard<'a, T> = super::Guard<'a, T, MutexBackend>;

/// The kernel's `mutex`.
pub struct MutexBackend;

// SAFETY: The kernel's lock excludes others.
unsafe impl super::Backend for MutexBackend {
    type State = bindings::mutex;
    type GuardState = ();

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: It has the same requirements.
        unsafe { Older::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) {
        // SAFETY: It has the same requirements.
        unsafe { Older::lock(lock) }
    }

    #[inline]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_compat_mutex_try(lock) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, state: &()) {
        // SAFETY: It has the same requirements.
        unsafe { Older::unlock(lock, state) }
    }

    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_compat_mutex_assert_held(lock) }
    }
}
