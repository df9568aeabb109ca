// SPDX-License-Identifier: GPL-2.0

//! Synchronisation.

use kernel::sync::lock::{mutex::MutexBackend, Guard};
pub use kernel::sync::{
    lock, new_condvar, new_mutex, Arc, ArcBorrow, CondVar, CondVarTimeoutResult, LockClassKey,
    Mutex, UniqueArc,
};

pub mod atomic;
mod completion;
mod global;

pub use crate::global_lock;
pub use completion::Completion;
pub use global::StaticMutex;

/// The value of a [`Mutex`] that is held.
pub type MutexGuard<'a, T> = Guard<'a, T, MutexBackend>;

/// Counted references to C's objects.
pub mod aref {
    pub use kernel::types::{ARef, AlwaysRefCounted};
}

/// Read-copy-update.
pub mod rcu {
    use crate::{bindings, types::NotThreadSafe};

    /// Shows that this thread holds the RCU read lock.
    pub struct Guard(NotThreadSafe);

    /// Takes the RCU read lock.
    #[inline]
    pub fn read_lock() -> Guard {
        // SAFETY: Callable from any context.
        unsafe { bindings::rgni_compat_rcu_read_lock() };
        Guard(NotThreadSafe)
    }

    impl Drop for Guard {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: This thread took it, for this guard.
            unsafe { bindings::rgni_compat_rcu_read_unlock() }
        }
    }
}

#[doc(hidden)]
pub use kernel::static_lock_class as unpinned_lock_class;

/// A lock class for the caller's line.
#[macro_export]
macro_rules! static_lock_class {
    () => {
        ::core::pin::Pin::static_ref($crate::sync::unpinned_lock_class!())
    };
}

/// The given name, or else the caller's file and line, as a C string.
#[macro_export]
macro_rules! optional_name {
    () => {
        $crate::optional_name!(::core::concat!(::core::file!(), ":", ::core::line!()))
    };
    ($name:expr) => {
        const {
            match ::core::ffi::CStr::from_bytes_with_nul(::core::concat!($name, "\0").as_bytes()) {
                ::core::result::Result::Ok(name) => name,
                ::core::result::Result::Err(_) => ::core::panic!("a name has a NUL"),
            }
        }
    };
}
