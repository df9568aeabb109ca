// SPDX-License-Identifier: GPL-2.0

//! Types for wrapping C.

use core::marker::PhantomData;

pub use kernel::types::*;

/// A field that makes its owner neither `Send` nor `Sync`.
pub type NotThreadSafe = PhantomData<*mut ()>;

/// The value of such a field.
#[allow(non_upper_case_globals)]
pub const NotThreadSafe: NotThreadSafe = PhantomData;
