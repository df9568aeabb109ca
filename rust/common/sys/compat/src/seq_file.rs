// SPDX-License-Identifier: GPL-2.0

//! Writing to a `seq_file`.

use core::fmt::{self, Write};

use crate::bindings;
use crate::types::Opaque;

/// A `seq_file` that is being filled.
#[repr(transparent)]
pub struct SeqFile(Opaque<bindings::seq_file>);

impl SeqFile {
    /// Borrows a file.
    ///
    /// # Safety
    ///
    /// For `'a` it must be valid, and no other thread may use it.
    pub unsafe fn from_raw<'a>(file: *mut bindings::seq_file) -> &'a Self {
        // SAFETY: By the caller's promise, and `Self` is transparent.
        unsafe { &*file.cast() }
    }

    /// Appends text. If that does not fit, the kernel asks again with a larger buffer.
    pub fn call_printf(&self, text: fmt::Arguments<'_>) {
        let _ = Appender(self).write_fmt(text);
    }
}

struct Appender<'a>(&'a SeqFile);

impl Write for Appender<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: The file is valid and this thread's, and the call reads that many bytes.
        unsafe { bindings::seq_write(self.0 .0.get(), text.as_ptr().cast(), text.len()) };
        Ok(())
    }
}

/// Appends formatted text to a [`SeqFile`].
#[macro_export]
macro_rules! seq_print {
    ($file:expr, $($text:tt)+) => {
        $file.call_printf(::core::format_args!($($text)+))
    };
}
pub use seq_print;
