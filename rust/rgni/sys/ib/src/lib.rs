// SPDX-License-Identifier: GPL-2.0

//! Kernel verbs, management datagrams and route resolution, and on them the
//! kernel's [`Platform`](rgni_util::Platform) and [`Hal`](rgni_hal::Hal).
//!
//! Every call may sleep. The RDMA core allocates with `GFP_KERNEL`, so a caller
//! in the write-back path must have disabled reclaim I/O for its task.

mod bindings;
mod chain;
mod channel;
mod client;
mod cm;
mod cq;
mod device;
mod dma;
mod error;
mod event_mask;
mod hal;
mod interface;
mod mad;
mod mad_sender;
mod mailbox;
mod mr;
mod platform;
mod qp;
mod registry;
mod routes;
mod sender;
mod srq;
mod survey;
#[cfg(rgni_kunit)]
mod tests;
mod words;

pub use channel::{MadChannel, Predicate, Veto};
pub use client::{IbClient, Watch};
pub use device::DeviceName;
pub use error::{kernel_error, OpenError};
pub use event_mask::{Wake, Waker};
pub use hal::{HalOptions, Verbs};
pub use interface::{NetAddress, PortInfo};
pub use mad_sender::MadSender;
pub use mailbox::shard_of;
pub use platform::{Array, ClientPayload, DmaBuffer, Hooks, Kernel};
pub use survey::{LinkLayer, Survey};
pub use words::DmaWords;

const __LOG_PREFIX: &[u8] = b"rgni\0";
