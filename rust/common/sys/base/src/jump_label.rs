// SPDX-License-Identifier: GPL-2.0

//! Tracepoints of a module. The `kernel` crate's macro only knows the kernel's own.

/// Whether the tracepoint of that name in the caller's `bindings` is enabled.
///
/// It is a branch that the kernel patches in, and costs nothing while it is off. Use it, and the
/// tracepoint, only under `#[cfg(CONFIG_TRACEPOINTS)]`: without that C defines neither.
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
