// SPDX-License-Identifier: GPL-2.0

//! What every file imports.

pub use kernel::ffi::{
    c_char, c_int, c_long, c_longlong, c_schar, c_short, c_uchar, c_uint, c_ulong, c_ulonglong,
    c_ushort, c_void,
};
pub use kernel::init::Zeroable;
pub use kernel::prelude::*;
pub use kernel::{build_error, fmt};

pub use crate::current;
pub use crate::error::code::{EOVERFLOW, ETIMEDOUT};
pub use crate::str::{CStr, CStrExt as _};
pub use crate::uaccess::UserPtr;
