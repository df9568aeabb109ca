// SPDX-License-Identifier: GPL-2.0

//! A message transport over any [`Hal`](rgni_hal::Hal): immediate messages, PUT and GET, each
//! delivered once and in order, across lost QPs, resets and quiesce. Also atomics on a peer's
//! words, each applied at most once.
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

mod atomic;
mod atomic_progress;
mod backlog;
mod buffers;
mod conn;
pub mod credits;
mod device;
mod frames;
pub mod handshake;
mod history;
mod message;
mod mr_pool;
mod operation;
mod peer;
mod report;
mod session;
mod settings;
mod shared;
mod throttle;
mod transfer;
mod transport;

pub use atomic::{AtomicRequest, AtomicRights, AtomicTotals, Capabilities, Tally, ATOMIC_LIMIT};
pub use backlog::HoldLimits;
pub use message::*;
pub use peer::{BUSY_WAIT, CONNECT_WAIT};
pub use report::*;
pub use rgni_wire::datagram::Refusal;
pub use settings::*;
pub use transport::Transport;
