// SPDX-License-Identifier: GPL-2.0

//! A message transport over the fabric: immediate messages, PUT and GET, each
//! delivered once and in order, across lost QPs, resets and quiesce. Also
//! atomics on a peer's words, each applied at most once.
//!
//! A *session* with a peer holds the numbering and the unfinished work, and no
//! verbs object. It runs over one *connection* at a time, which a handshake *attempt* makes.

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

mod absence;
mod atomic;
mod backlog;
mod connect;
mod frames;
pub mod handshake;
mod history;
mod message;
mod operation;
mod peer;
mod report;
mod session;
mod settings;
mod shared;
mod throttle;
mod transport;

pub use absence::{BUSY_WAIT, CONNECT_WAIT};
pub use atomic::{AtomicRequest, AtomicRights, AtomicTotals, Capabilities, Tally, ATOMIC_LIMIT};
pub use backlog::HoldLimits;
pub use message::*;
pub use report::*;
pub use rgni_wire::datagram::Refusal;
pub use settings::*;
pub use transport::Transport;
