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

#![forbid(unsafe_code)]

pub use rgni_atomic::{Atomic, ByteOrder, Cell, Invalid, Op as AtomicOp, Type};
pub use rgni_client_sys::*;
