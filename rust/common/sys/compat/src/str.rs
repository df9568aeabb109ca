// SPDX-License-Identifier: GPL-2.0

//! C strings as `core` has them, and formatting into a buffer.

pub use core::ffi::CStr;
use core::fmt;
use core::ops::Deref;

pub use kernel::str::BStr;

use crate::alloc::{flags::GFP_KERNEL, AllocError, KVec};
use crate::error::Result;
use crate::ffi::c_char;

/// Conversions for the kernel's `char`, which is unsigned.
pub trait CStrExt {
    /// Borrows a C string.
    ///
    /// # Safety
    ///
    /// It must end in a NUL, and stay as it is for `'a`.
    unsafe fn from_char_ptr<'a>(first: *const c_char) -> &'a Self;

    /// The string, for C.
    fn as_char_ptr(&self) -> *const c_char;
}

impl CStrExt for CStr {
    #[inline]
    unsafe fn from_char_ptr<'a>(first: *const c_char) -> &'a Self {
        // SAFETY: By the caller's promise.
        unsafe { Self::from_ptr(first.cast()) }
    }

    #[inline]
    fn as_char_ptr(&self) -> *const c_char {
        self.as_ptr().cast()
    }
}

/// An owned [`CStr`].
///
/// # Invariants
///
/// Its last byte is its only NUL.
pub struct CString(KVec<u8>);

impl CString {
    /// Fails without memory, or if the text has a NUL.
    pub fn try_from_fmt(text: fmt::Arguments<'_>) -> Result<Self> {
        let text = kernel::str::CString::try_from_fmt(text)?;
        Ok(Self::copy(text.as_bytes_with_nul())?)
    }

    fn copy(with_nul: &[u8]) -> Result<Self, AllocError> {
        let mut bytes = KVec::new();
        bytes.extend_from_slice(with_nul, GFP_KERNEL)?;
        // INVARIANT: Both callers have it from a C string.
        Ok(Self(bytes))
    }
}

impl TryFrom<&CStr> for CString {
    type Error = AllocError;

    fn try_from(text: &CStr) -> Result<Self, AllocError> {
        Self::copy(text.to_bytes_with_nul())
    }
}

impl Deref for CString {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        // SAFETY: By the invariant.
        unsafe { CStr::from_bytes_with_nul_unchecked(&self.0) }
    }
}

impl fmt::Display for CString {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&**self, out)
    }
}

/// Writes what fits into a buffer, and fails if that is not all.
pub struct Formatter<'a> {
    buffer: &'a mut [u8],
    written: usize,
}

impl<'a> Formatter<'a> {
    /// Starts at the buffer's first byte.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, written: 0 }
    }

    /// The length of the text so far, with what did not fit.
    pub fn bytes_written(&self) -> usize {
        self.written
    }
}

impl fmt::Write for Formatter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.buffer.get_mut(self.written..).unwrap_or_default();
        let len = text.len().min(room.len());
        room[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.written = self.written.saturating_add(text.len());
        (self.written <= self.buffer.len())
            .then_some(())
            .ok_or(fmt::Error)
    }
}
