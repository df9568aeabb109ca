// SPDX-License-Identifier: GPL-2.0

//! The check of a verb's arguments.

use kernel::prelude::*;

#[inline]
pub(crate) fn require(condition: bool, error: Error) -> Result {
    condition.then_some(()).ok_or(error)
}
