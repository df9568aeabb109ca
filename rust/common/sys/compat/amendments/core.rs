// SPDX-License-Identifier: GPL-2.0

//! Lets a C string be printed, as the newer `kernel` crate's macros do.
//!
//! No other crate can add that, so `packaging/build-runtime` makes this a module of `core`.

use crate::ffi::CStr;
use crate::fmt::{Display, Formatter, Result};

#[stable(feature = "rust1", since = "1.0.0")]
impl Display for CStr {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        Display::fmt(&self.to_bytes().escape_ascii(), out)
    }
}
