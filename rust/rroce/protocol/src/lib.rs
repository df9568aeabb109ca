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
mod constants;
mod counter;
mod cursor;
pub mod envelope;
pub mod extension;
mod host;
pub mod packet;
mod position;
mod psn;
mod qp;
mod work;

pub use access::{Access, Denied, MrRange};
pub use attributes::{Attributes, Changes, Ingress, Mtu, Path, QpInit, QpType, State};
pub use bytes::{Bytes, Pieces};
pub use constants::{DEFAULT_PKEY, GSI_QPN, MAX_MESSAGE, MAX_RD_ATOMIC, MULTICAST_QPN, PORT};
pub use counter::Counter;
pub use extension::{Extensions, Uso};
pub use host::{Egress, Event, Heap, Host, Overrun, Sent, Transmit};
pub use psn::Psn;
pub use qp::{Intake, QpEngine};
pub use work::{
    Atomic, Bind, Completion, Destination, Extra, Operation, RemoteAddr, Request, Sge, Source,
    WcOpcode, WcStatus,
};
