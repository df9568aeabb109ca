// SPDX-License-Identifier: GPL-2.0

//! The kernel's [`Platform`](rgni_util::Platform) and [`Hal`](rgni_hal::Hal), and the node's
//! management channels, on the wrappers of [`rgni_ib`].
//!
//! Every call may sleep. The RDMA core allocates with `GFP_KERNEL`, so a caller
//! in the write-back path must have disabled reclaim I/O for its task.

#![forbid(unsafe_code)]

mod channel;
mod client;
mod commands;
mod datagrams;
mod demux;
mod error;
mod event;
mod hal;
mod mad_sender;
mod memory;
mod options;
mod platform;
mod port;
mod qp_table;
mod receives;
mod registry;
mod reserve;
mod sender;
mod survey;
#[cfg(rgni_kunit)]
mod tests;
mod work;

pub use channel::MadChannel;
pub use client::{IbClient, Watch};
pub use demux::{Predicate, Veto};
pub use error::{kernel_error, OpenError};
pub use hal::Verbs;
pub use mad_sender::MadSender;
pub use options::HalOptions;
pub use platform::{Array, ClientPayload, Hooks, Kernel};
pub use port::{NetAddress, PortInfo};
pub use rgni_ib::{DeviceName, DmaWords};
pub use survey::{LinkLayer, Survey};

const __LOG_PREFIX: &[u8] = b"rgni\0";
