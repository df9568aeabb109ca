// SPDX-License-Identifier: GPL-2.0

//! The lines of text that an operator writes to the modules' files.
//!
//! Parsing never panics, whatever the text. `None` refuses a line.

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

mod command;
mod fault;
mod inquiry;
mod peer;
mod text;

pub use command::{IfaceName, NodeCommand, PeerVerb};
pub use fault::{FaultLine, Rule};
pub use inquiry::Inquiry;
pub use peer::{Mark, PeerName};
pub use text::{integer, number};
