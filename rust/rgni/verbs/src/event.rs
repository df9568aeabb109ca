// SPDX-License-Identifier: GPL-2.0

//! The bits of a hal's event mask. A completion needs none, since every wake-up polls the CQ.

use rgni_ib::event::FIRST_FREE;
pub(crate) use rgni_ib::event::{FATAL, LOOKUP, QP_ERROR};

/// The port or its interface has changed.
pub(crate) const PORT: u32 = FIRST_FREE;
/// A path has been found.
pub(crate) const PATH: u32 = FIRST_FREE << 1;
/// A datagram could not be sent for a shortage.
pub(crate) const SHORTAGE: u32 = FIRST_FREE << 2;
/// A command has ended, or a QP has failed.
pub(crate) const CONTROL: u32 = FIRST_FREE << 3;
