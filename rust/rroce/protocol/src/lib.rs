// SPDX-License-Identifier: GPL-2.0

//! RoCEv2 as an engine: the packets, the QP, and the layout of its work requests.
//!
//! Nothing here panics or warns, whatever a peer sends or a program leaves in its queues.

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

pub mod abi;
mod access;
mod attributes;
mod bytes;
mod counter;
mod cursor;
pub mod envelope;
mod host;
pub mod packet;
mod psn;
mod qp;
mod work;

pub use access::{Access, Denied, MrRange};
pub use attributes::{Attributes, Changes, Mtu, Path, QpInit, QpType, State};
pub use bytes::Bytes;
pub use counter::Counter;
pub use host::{Atomic, Event, Heap, Host, Overrun, Sent, Sink, Transmit};
pub use psn::Psn;
pub use qp::{Arrival, QpEngine};
pub use work::{
    Bind, Completion, Destination, Extra, Operation, RemoteAddr, Request, Sge, Source, WcOpcode,
    WcStatus,
};

/// The UDP port of RoCEv2.
pub const PORT: u16 = 4791;
/// The most bytes in a message.
pub const MAX_MESSAGE: u32 = 1 << 31;
/// The most reads and atomics that a QP has in flight, each way.
pub const MAX_RD_ATOMIC: u8 = 128;
/// The QP that management datagrams go to.
pub const GSI_QPN: u32 = 1;
/// The destination QP of multicast.
pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// The only partition: the default one, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;
