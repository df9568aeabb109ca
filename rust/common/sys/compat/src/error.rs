// SPDX-License-Identifier: GPL-2.0

//! Errors, with the codes that the older crate lacks.

pub use kernel::error::*;

/// The codes.
pub mod code {
    pub use kernel::error::code::*;

    use super::Error;
    use crate::bindings;

    /// A value is too large for its type.
    pub const EOVERFLOW: Error = Error::from_code(bindings::EOVERFLOW);
    /// The time is up.
    pub const ETIMEDOUT: Error = Error::from_code(bindings::ETIMEDOUT);
}
