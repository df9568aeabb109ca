// SPDX-License-Identifier: GPL-2.0

//! Branches that the kernel patches in, and that cost nothing while they are off.
//!
//! The `kernel` crate's macro only knows keys that C has defined, and its tracepoints only the
//! kernel's own. No other file uses that macro.
//!
//! C header: [`include/linux/jump_label.h`](srctree/include/linux/jump_label.h)

use crate::bindings;

/// Whether the tracepoint of that name in the caller's `bindings` is enabled.
///
/// Use it, and the tracepoint, only under `#[cfg(CONFIG_TRACEPOINTS)]`: without that C defines
/// neither.
///
/// # Safety
///
/// `bindings::__tracepoint_NAME` must be a `struct tracepoint` that C has defined.
#[macro_export]
macro_rules! is_traced {
    ($name:ident) => {
        ::kernel::macros::paste! {
            ::kernel::static_branch_unlikely!(
                bindings::[<__tracepoint_ $name>],
                ::kernel::bindings::tracepoint,
                key
            )
        }
    };
}

/// Declares a static key that follows a condition. It starts off.
///
/// `is_enabled()` is the branch. `update()` makes it agree with the condition, and may sleep.
/// Updates take turns, so the last one to end has seen the latest state.
///
/// # Examples
///
/// ```ignore
/// static LEVEL: Atomic<u32> = Atomic::new(0);
/// rgni_base::static_key!(Verbose = LEVEL.load(Relaxed) != 0);
///
/// LEVEL.store(1, Relaxed);
/// Verbose::update();
/// assert!(Verbose::is_enabled());
/// ```
#[macro_export]
macro_rules! static_key {
    ($(#[$attribute:meta])* $name:ident = $condition:expr) => {
        $(#[$attribute])*
        enum $name {}

        const _: () = {
            static mut KEY: $crate::jump_label::StaticKey = $crate::jump_label::StaticKey::OFF;

            extern "C" fn condition() -> bool {
                $condition
            }

            impl $name {
                #[inline(always)]
                fn is_enabled() -> bool {
                    // SAFETY: The key has the value that C would give it, and only C changes it.
                    unsafe {
                        ::kernel::static_branch_unlikely!(KEY, $crate::jump_label::StaticKey, key)
                    }
                }

                fn update() {
                    // SAFETY: Likewise.
                    unsafe { $crate::jump_label::update(::core::ptr::addr_of_mut!(KEY), condition) }
                }
            }
        };
    };
}

#[doc(hidden)]
#[repr(transparent)]
pub struct StaticKey {
    pub key: bindings::static_key_false,
}

impl StaticKey {
    pub const OFF: Self = {
        // SAFETY: `STATIC_KEY_FALSE_INIT` is all zeroes.
        unsafe { core::mem::zeroed() }
    };
}

/// # Safety
///
/// `key` must be a static that began as [`StaticKey::OFF`], and that only the kernel changes.
#[doc(hidden)]
pub unsafe fn update(key: *mut StaticKey, condition: extern "C" fn() -> bool) {
    // SAFETY: By the caller's promise.
    unsafe { bindings::rgni_static_key_update(key.cast(), Some(condition)) };
}
