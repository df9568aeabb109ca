// SPDX-License-Identifier: GPL-2.0

//! Namespaces, network devices, packets and sockets.

pub(crate) mod arrival;
mod backlog;
mod batch;
mod frame;
pub(crate) mod gro;
mod interface;
pub(crate) mod listeners;
mod namespace;
mod packet;
mod route;
mod socket;

pub use arrival::Datagrams;
pub use backlog::Backlog;
pub use batch::{Batch, Transmitted};
pub use frame::{Frame, FrameWriter};
pub use interface::{Interface, NetDevice};
pub use namespace::Namespace;
pub use packet::Packet;
pub use route::{filters_loopback, FlowKey, Route};
pub(crate) use socket::Hooks;
pub use socket::McastGroup;

use crate::bindings;

/// Ethernet's CRC-32, with no inversion at either end.
#[inline]
pub fn crc32(state: u32, bytes: &[u8]) -> u32 {
    // SAFETY: It reads that many bytes, in any context.
    unsafe { bindings::crc32_le(state, bytes.as_ptr().cast(), bytes.len()) }
}
