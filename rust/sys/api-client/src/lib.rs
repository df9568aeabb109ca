// SPDX-License-Identifier: GPL-2.0

//! The message transport of `rgni.ko`, for Rust modules.
//!
//! A module opens an [`OpenInterface`] with a [`Handler`]. Pages travel inside a [`Loan`], which
//! moves into the transport and comes back in the completion or in the error, so safe code cannot
//! reach them while a device may. Addresses are IPv4, in host byte order. All calls may sleep.
//!
//! C header: `include/rgni.h`

mod bindings;
mod buffer;
mod callbacks;
mod config;
mod interface;
mod loan;
mod message;
mod node;
mod peer;

pub use buffer::Buffer;
pub use callbacks::Handler;
pub use config::{Config, Settings, DEFAULT_COOKIE};
pub use interface::{Interface, OpenInterface, Report};
pub use loan::{Access, Loan, Pages, Rejected};
pub use message::{Body, Completion, Event, Fate, Message, Op, Request, Ticket};
pub use node::{
    interface_node, is_quiesced, quiesce, quiesce_limit, reset, resume, FaultHook, FaultSource,
};
pub use peer::{PeerCommand, PeerInfo, PeerState};

/// The most bytes in a header.
pub const MAX_HEADER: usize = bindings::RGNI_MAX_HEADER as usize;
/// The most bytes in a payload.
pub const MAX_PAYLOAD: usize = bindings::RGNI_MAX_PAYLOAD as usize;
/// The largest value of [`Config::max_immediate`].
pub const MAX_IMMEDIATE: usize = bindings::RGNI_MAX_IMMEDIATE as usize;
