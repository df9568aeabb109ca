// SPDX-License-Identifier: GPL-2.0

//! Management channels: many readers of the datagrams (MADs) that one agent receives.
//!
//! A [`MadDemux`] gives a copy of each [`MadRecord`] to every channel with a matching
//! [`MadFilter`]. On the way out, [`routes::Routes`] keeps MADs until their paths are known.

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
mod demux;
pub mod envelope;
mod filter;
mod mailbox;
pub mod routes;

pub use channel::{ChannelShape, MadCounters, MadFilterId, MadLoss};
pub use demux::{Allotment, ChannelId, Counters, DemuxHost, DemuxLimits, MadDelivery, MadDemux};
pub use envelope::{MadHeader, MadPacket};
pub use filter::{MadFilter, MadKind, MadRecord, Place};
pub use mailbox::{shard_of, Mailbox};
