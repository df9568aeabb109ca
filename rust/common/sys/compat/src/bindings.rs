// SPDX-License-Identifier: GPL-2.0

//! The kernel's bindings, and those that the older crate lacks.

#![allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_upper_case_globals
)]

pub use kernel::bindings::*;

pub use self::rgni_compat_init_completion as init_completion;

type Ioctl = unsafe extern "C" fn(*mut file, u32, usize) -> isize;

#[cfg(CONFIG_COMPAT)]
pub const compat_ptr_ioctl: Option<Ioctl> = Some(kernel::bindings::compat_ptr_ioctl);
#[cfg(not(CONFIG_COMPAT))]
pub const compat_ptr_ioctl: Option<Ioctl> = None;

/// The older kernel does not write to the table either.
pub unsafe fn register_sysctl_sz(
    path: *const u8,
    table: *const ctl_table,
    len: usize,
) -> *mut ctl_table_header {
    // SAFETY: It has the same requirements.
    unsafe { kernel::bindings::register_sysctl_sz(path, table.cast_mut(), len) }
}

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
