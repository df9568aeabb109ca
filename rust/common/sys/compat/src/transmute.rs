// SPDX-License-Identifier: GPL-2.0

//! Values as bytes, and bytes as values.

use crate::bindings;

/// A type whose bytes may be read.
///
/// # Safety
///
/// It must have no padding, and no interior mutability.
pub unsafe trait AsBytes {
    /// The bytes.
    fn as_bytes(&self) -> &[u8] {
        let first = core::ptr::from_ref(self).cast();
        // SAFETY: All of them are initialised, and none changes while they are borrowed.
        unsafe { core::slice::from_raw_parts(first, size_of_val(self)) }
    }
}

// SAFETY: The older trait has the same requirements.
unsafe impl<T: kernel::types::AsBytes + ?Sized> AsBytes for T {}

/// A C structure that [`zeroed`] can make.
///
/// # Safety
///
/// Zeroes must be a valid value.
pub unsafe trait ZeroableStruct {}

macro_rules! zeroable {
    ($($name:ident),*) => {$(
        // SAFETY: It consists of numbers, raw pointers and optional functions.
        unsafe impl ZeroableStruct for bindings::$name {}
    )*};
}
zeroable!(ctl_table, file_operations, miscdevice, notifier_block);

/// The structure with every field zero.
pub const fn zeroed<T: ZeroableStruct>() -> T {
    // SAFETY: By the trait's promise.
    unsafe { core::mem::zeroed() }
}
