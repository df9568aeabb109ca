// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::quota::Share;

/// Names a PD, and never another later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PdId(pub(crate) u64);

pub(crate) struct Pd {
    pub(crate) id: PdId,
    /// Its owner also owns all that is made in it.
    pub(crate) share: Share,
}
