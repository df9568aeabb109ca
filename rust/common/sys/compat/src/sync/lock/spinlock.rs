// SPDX-License-Identifier: GPL-2.0

//! The lock that spins.

use kernel::sync::lock::{spinlock::SpinLockBackend as Older, Backend as _};

use crate::{bindings, ffi::c_char};

/// The kernel's `spinlock_t`.
pub struct SpinLockBackend;

// SAFETY: The kernel's lock excludes others.
unsafe impl super::Backend for SpinLockBackend {
    type State = bindings::spinlock_t;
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
        unsafe { bindings::rgni_compat_spinlock_try(lock) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, state: &()) {
        // SAFETY: It has the same requirements.
        unsafe { Older::unlock(lock, state) }
    }

    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The caller has initialised it.
        unsafe { bindings::rgni_compat_spinlock_assert_held(lock) }
    }
}
