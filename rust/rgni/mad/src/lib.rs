// SPDX-License-Identifier: GPL-2.0

//! Management channels: many readers of the datagrams (MADs) that one agent receives.
//!
//! A [`Switch`] gives a copy of each [`Record`] to every channel with a matching [`Filter`].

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

mod calls;
mod channel;
pub mod envelope;
mod filter;
mod switch;

pub use channel::{ChannelCounters, FilterId, Loss, Shape};
pub use envelope::{Header, Mad};
pub use filter::{Filter, Kind, Place, Record};
pub use switch::{ChannelId, Counters, Delivery, Limits, Listener, Pool, Switch};
