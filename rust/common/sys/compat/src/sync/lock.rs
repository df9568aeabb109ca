// SPDX-License-Identifier: GPL-2.0

//! Locks. Those of the older crate cannot be tried, nor be static.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use super::LockClassKey;
use crate::bindings::lock_class_key;
use crate::prelude::*;
use crate::types::{NotThreadSafe, Opaque};

pub mod mutex;
pub mod spinlock;

/// A kind of lock.
///
/// # Safety
///
/// From `lock`, or a `try_lock` that succeeds, until `unlock`, no other caller may get the lock.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Backend {
    /// The C lock.
    type State;
    /// What unlocking needs to know.
    type GuardState;

    /// The lock must be pinned, and the name and the key must outlive it.
    unsafe fn init(lock: *mut Self::State, name: *const c_char, key: *mut lock_class_key);
    /// The lock must be initialised.
    unsafe fn lock(lock: *mut Self::State) -> Self::GuardState;
    /// The lock must be initialised.
    unsafe fn try_lock(lock: *mut Self::State) -> Option<Self::GuardState>;
    /// The caller must hold the lock, and have got the state with it.
    unsafe fn unlock(lock: *mut Self::State, state: &Self::GuardState);
    /// The lock must be initialised.
    unsafe fn assert_is_held(lock: *mut Self::State);
}

pub(super) fn key_ptr(key: Pin<&'static LockClassKey>) -> *mut lock_class_key {
    // CAST: The key is transparent, and opaque.
    core::ptr::from_ref(key.get_ref()).cast_mut().cast()
}

/// A value under a lock.
#[pin_data]
pub struct Lock<T, B: Backend> {
    #[pin]
    state: Opaque<B::State>,
    value: UnsafeCell<T>,
}

// SAFETY: A free lock belongs to no thread.
unsafe impl<T: Send, B: Backend> Send for Lock<T, B> {}
// SAFETY: One thread at a time has the value.
unsafe impl<T: Send, B: Backend> Sync for Lock<T, B> {}

impl<T, B: Backend> Lock<T, B> {
    /// A free lock.
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is pinned, and the name and the key are static.
            state <- Opaque::ffi_init(|slot| unsafe {
                B::init(slot, name.as_char_ptr(), key_ptr(key))
            }),
            value: UnsafeCell::new(value),
        })
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T, B> {
        // SAFETY: It is initialised.
        self.guard(unsafe { B::lock(self.state.get()) })
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T, B>> {
        // SAFETY: It is initialised.
        unsafe { B::try_lock(self.state.get()) }.map(|state| self.guard(state))
    }

    #[inline]
    fn guard(&self, state: B::GuardState) -> Guard<'_, T, B> {
        // INVARIANT: Both callers have just taken the lock.
        Guard {
            lock: self,
            state,
            _thread: NotThreadSafe,
        }
    }
}

/// The value of a lock that is held.
///
/// # Invariants
///
/// This thread holds `lock`, and got `state` with it.
#[must_use]
pub struct Guard<'a, T, B: Backend> {
    lock: &'a Lock<T, B>,
    state: B::GuardState,
    _thread: NotThreadSafe,
}

// SAFETY: Other threads can only read the value through it.
unsafe impl<T: Sync, B: Backend> Sync for Guard<'_, T, B> {}

impl<T, B: Backend> Guard<'_, T, B> {
    pub(super) fn unlocked<R>(&mut self, action: impl FnOnce() -> R) -> R {
        // SAFETY: By the invariant. Nothing unwinds, so that holds again before the guard is used.
        unsafe { B::unlock(self.lock.state.get(), &self.state) };
        let result = action();
        // SAFETY: It is initialised.
        self.state = unsafe { B::lock(self.lock.state.get()) };
        result
    }
}

impl<T, B: Backend> Deref for Guard<'_, T, B> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: By the invariant, the value is ours.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T, B: Backend> DerefMut for Guard<'_, T, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: By the invariant, the value is ours.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T, B: Backend> Drop for Guard<'_, T, B> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { B::unlock(self.lock.state.get(), &self.state) }
    }
}

/// A static lock. Use [`global_lock!`](crate::global_lock).
pub struct GlobalLock<T, B: Backend> {
    lock: Lock<T, B>,
    name: &'static CStr,
    key: Opaque<lock_class_key>,
}

// SAFETY: Only lockdep uses the key.
unsafe impl<T: Send, B: Backend> Sync for GlobalLock<T, B> {}

impl<T, B: Backend> GlobalLock<T, B> {
    /// One that is not initialised yet.
    ///
    /// # Safety
    ///
    /// [`Self::init`] must be called before the lock is used.
    pub const unsafe fn new(value: T, name: &'static CStr) -> Self {
        let lock = Lock {
            state: Opaque::uninit(),
            value: UnsafeCell::new(value),
        };
        Self {
            lock,
            name,
            key: Opaque::uninit(),
        }
    }

    /// Makes it usable.
    ///
    /// # Safety
    ///
    /// Call it only once.
    pub unsafe fn init(&'static self) {
        // SAFETY: All three are static, and nothing uses the lock yet.
        unsafe {
            B::init(
                self.lock.state.get(),
                self.name.as_char_ptr(),
                self.key.get(),
            )
        }
    }

    /// Waits for the lock.
    pub fn lock(&'static self) -> Guard<'static, T, B> {
        self.lock.lock()
    }
}

/// Defines a static mutex, which must be initialised before it is used.
#[macro_export]
macro_rules! global_lock {
    ($(#[$meta:meta])* $vis:vis unsafe(uninit) static $name:ident: Mutex<$type:ty> = $value:expr;) => {
        $(#[$meta])*
        $vis static $name: $crate::sync::lock::GlobalLock<$type, $crate::sync::lock::mutex::MutexBackend> = {
            // The newer macro needs `Pin` in scope, so callers import it.
            let _: Option<Pin<&()>> = None;
            let value = $value;
            let name = $crate::optional_name!(::core::stringify!($name));
            // SAFETY: With `unsafe(uninit)` the caller has promised to initialise it.
            unsafe { $crate::sync::lock::GlobalLock::new(value, name) }
        };
    };
}
