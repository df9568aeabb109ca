// SPDX-License-Identifier: GPL-2.0

//! User memory, addressed by a type of its own.

pub use kernel::uaccess::{UserSliceReader, UserSliceWriter};

use crate::ffi::c_void;

/// An address in user space.
#[derive(Clone, Copy)]
pub struct UserPtr(usize);

impl UserPtr {
    /// From a number.
    pub fn from_addr(address: usize) -> Self {
        Self(address)
    }

    /// From what C has as a pointer.
    pub fn from_ptr(address: *mut c_void) -> Self {
        Self(address as usize)
    }
}

/// A range of user memory.
pub struct UserSlice(kernel::uaccess::UserSlice);

impl UserSlice {
    /// Each access checks the range.
    pub fn new(first: UserPtr, len: usize) -> Self {
        Self(kernel::uaccess::UserSlice::new(first.0, len))
    }

    /// For reading it.
    pub fn reader(self) -> UserSliceReader {
        self.0.reader()
    }

    /// For writing it.
    pub fn writer(self) -> UserSliceWriter {
        self.0.writer()
    }

    /// For both.
    pub fn reader_writer(self) -> (UserSliceReader, UserSliceWriter) {
        self.0.reader_writer()
    }
}
