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
mod courier;
mod cq;
mod device;
mod dma;
mod error;
mod hal;
mod interface;
mod mad;
mod mailbox;
mod mr;
mod platform;
mod qp;
mod registry;
mod routes;
mod sender;
mod signals;
mod srq;
mod survey;
#[cfg(rgni_kunit)]
mod tests;
mod words;

pub use channel::{Channel, Predicate, Veto};
pub use client::{Client, Watch};
pub use courier::Courier;
pub use device::DeviceName;
pub use error::{kernel_error, OpenError};
pub use hal::{Options, Verbs};
pub use interface::{Interface, PortInfo};
pub use mailbox::shard_of;
pub use platform::{Array, Buffer, Host, Kernel, Payload};
pub use signals::{Wake, Waker};
pub use survey::{LinkLayer, Survey};
pub use words::Words;

const __LOG_PREFIX: &[u8] = b"rgni\0";
