// SPDX-License-Identifier: GPL-2.0

//! Static mutexes, made of the older crate's pinned ones.

use super::{Mutex, MutexGuard};
use crate::types::Opaque;

/// Room for a mutex, and what puts one there. Use [`global_lock!`](crate::global_lock).
pub struct StaticMutex<T> {
    room: Opaque<Mutex<T>>,
    fill: unsafe fn(*mut Mutex<T>),
}

// SAFETY: It only gives out what a `Mutex` does.
unsafe impl<T: Send> Sync for StaticMutex<T> {}

impl<T> StaticMutex<T> {
    /// # Safety
    ///
    /// `fill` must initialise the mutex that it is given, and [`Self::init`] come before any use.
    #[doc(hidden)]
    pub const unsafe fn new(fill: unsafe fn(*mut Mutex<T>)) -> Self {
        let room = Opaque::uninit();
        Self { room, fill }
    }

    /// Makes it usable.
    ///
    /// # Safety
    ///
    /// Call it only once.
    pub unsafe fn init(&'static self) {
        // SAFETY: The room is static, and nothing uses it yet.
        unsafe { (self.fill)(self.room.get()) }
    }

    /// Waits for the mutex.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        // SAFETY: The caller of `new` promised that it has been filled.
        unsafe { &*self.room.get() }.lock()
    }
}

/// Defines a static mutex, which must be initialised before it is used.
#[macro_export]
macro_rules! global_lock {
    ($vis:vis unsafe(uninit) static $name:ident: Mutex<$type:ty> = $value:expr;) => {
        $vis static $name: $crate::sync::StaticMutex<$type> = {
            unsafe fn fill(room: *mut $crate::sync::Mutex<$type>) {
                let mutex = $crate::sync::new_mutex!($value);
                // SAFETY: The room is static, and so pinned.
                let Ok(()) = unsafe { $crate::prelude::PinInit::__pinned_init(mutex, room) };
            }
            // The newer macro needs `Pin` in scope, so callers import it.
            let _: Option<Pin<&()>> = None;
            // SAFETY: With `unsafe(uninit)` the caller has promised to initialise it.
            unsafe { $crate::sync::StaticMutex::new(fill) }
        };
    };
}
