// SPDX-License-Identifier: GPL-2.0

//! What each atomic operation does to a word, as pure functions.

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

mod cell;
mod float;
mod operation;

pub use cell::{Cell, Op, Type};
pub use operation::{Atomic, ByteOrder, Invalid, Verb};
