// SPDX-License-Identifier: GPL-2.0

//! The transport's wire formats, as `Documentation/wire-protocol.md` describes them.
//!
//! Numbers are little-endian. Parsing never panics, whatever the bytes.

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

pub mod checksum;
pub mod credit;
mod cursor;
pub mod datagram;
pub mod frame;
pub mod status;

/// The bytes do not follow the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// The bytes do not fit the room that is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoRoom;
