// SPDX-License-Identifier: GPL-2.0

//! The fabric of `rgni.ko`, for Rust modules.
//!
//! A module opens an [`OpenInterface`] with a [`Handler`]. Pages travel inside a [`Loan`], which
//! moves into the transport and comes back in the completion or in the error, so safe code cannot
//! reach them while a device may. Addresses are IPv4, in host byte order. All calls may sleep.
//!
//! | For | See |
//! |---|---|
//! | Messages, and RDMA on the caller's pages | [`Interface::submit`], [`Handler`], [`Buffer`] |
//! | Atomics on a peer's words | [`Interface::atomic`], [`Cell`], [`Atomics`] |
//! | Datagrams that need no connection | [`Channel`] |
//! | Ports, and the health of an interface | [`ports`], [`PortWatch`], [`Interface::health`] |
//!
//! `examples/rust` is a whole module.
//!
//! C header: `include/rgni.h`

mod atomic;
mod bindings;
mod buffer;
mod callbacks;
mod channel;
mod config;
mod interface;
mod loan;
mod message;
mod node;
mod peer;
mod port;

pub use atomic::{AtomicCounters, AtomicFailure, AtomicOptions, Atomics, Rights};
pub use buffer::Buffer;
pub use callbacks::Handler;
pub use channel::{
    Channel, ChannelCounters, Filter, FilterId, Kind, Mad, Method, Record, FIRST_ATTRIBUTE,
    UNSUPPORTED,
};
pub use config::{Config, Placement, Settings, DEFAULT_COOKIE};
pub use interface::{Interface, OpenInterface, Report};
pub use loan::{Access, DmaOps, Loan, Pages, Rejected};
pub use message::{Body, Completion, Event, FailFast, Fate, Hold, Message, Op, Request, Ticket};
pub use node::{
    interface_node, is_quiesced, quiesce, quiesce_limit, reset, resume, FaultHook, FaultSource,
};
pub use peer::{PeerCommand, PeerInfo, PeerState};
pub use port::{ports, Ailment, Health, Port, PortWatch};
pub use rgni_atomic::{Atomic, ByteOrder, Cell, Invalid, Op as AtomicOp, Type};

use kernel::time::Delta;

/// The most bytes in a header.
pub const MAX_HEADER: usize = bindings::RGNI_MAX_HEADER as usize;
/// The most bytes in a payload.
pub const MAX_PAYLOAD: usize = bindings::RGNI_MAX_PAYLOAD as usize;
/// The largest value of [`Config::max_immediate`].
pub const MAX_IMMEDIATE: usize = bindings::RGNI_MAX_IMMEDIATE as usize;
/// The largest value of [`Atomics::words`].
pub const MAX_WORDS: u32 = bindings::RGNI_MAX_ATOMIC_BYTES / 8;

/// The bits that are chosen.
fn flags<const N: usize>(choices: [(bool, u32); N]) -> u32 {
    let chosen = choices.into_iter().filter(|choice| choice.0);
    chosen.fold(0, |all, choice| all | choice.1)
}

/// The end of a wait that starts now, as the header wants it.
fn deadline(timeout: Option<Delta>) -> u64 {
    // SAFETY: Callable from any context but NMI.
    let now = unsafe { kernel::bindings::ktime_get() };
    timeout.map_or(u64::MAX, |it| {
        now.saturating_add(it.as_nanos().max(0)).unsigned_abs()
    })
}
