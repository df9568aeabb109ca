// SPDX-License-Identifier: GPL-2.0

//! Kernel verbs, MAD agents and the route look-ups of `rdma_cm`.
//!
//! Safe code cannot let a device reach memory that the CPU has back. A buffer moves into the
//! queue that it is posted to, and comes out with its completion. Work that names an [`SgTable`]
//! or an [`Mr`] keeps that in use, and so does an open key. Each object keeps alive all that it
//! stands on, so objects may be dropped in any order.
//!
//! Posting, polling and arming do not wait. Creating, changing or dropping an object may be a
//! slow firmware command. The RDMA core allocates with `GFP_KERNEL`, so a caller in the write-back
//! path must have disabled reclaim I/O for its task.
//!
//! # Examples
//!
//! Send a buffer on a connected QP, and take it back once the device is done with it:
//!
//! ```ignore
//! fn send(qp: &mut Qp, cq: &mut CqPoller, buffer: DmaBuffer) -> Result<DmaBuffer> {
//!     let mut chain = Chain::new(1, 1)?;
//!     let len = buffer.len() as u32;
//!     qp.send(&mut chain, 0, buffer, len, None).map_err(|(error, _)| error)?;
//!     qp.ring(&mut chain)?;
//!     loop {
//!         cq.poll()?;
//!         while let Some(wc) = cq.pop() {
//!             qp.complete(&wc);
//!         }
//!         if let Some(EndedWr { held: WrHeld::Send(buffer), status, .. }) = qp.pop_ended() {
//!             return status.map(|()| buffer).map_err(|_| EIO);
//!         }
//!     }
//! }
//! ```

mod bindings;
mod buffer;
mod chain;
mod client;
mod cm;
mod cq;
mod device;
mod gsi;
mod mad;
mod mr;
mod netdev;
mod own_receives;
mod owned;
mod post;
mod qp;
mod quirks;
mod receivers;
mod recv_queue;
mod reserve;
mod return_path;
mod send_queue;
mod sg_table;
mod srq;
#[cfg(rgni_kunit)]
pub mod testing;
mod words;

pub use buffer::{DmaBuffer, DmaDirection};
pub use chain::Chain;
pub use client::{DeviceClient, DeviceNews, IbRegistration};
pub use cm::{port_of, Ah, Lookup, NodeType, Origin, Path};
pub use cq::{Cq, CqPoller, Wc, WcError};
pub use device::{AtomicCap, Device, DeviceAttr, DeviceName, Mtu, Pd, PortAttr};
pub use gsi::GsiSender;
pub use mad::{MadAgent, MadClass, MadHandler};
pub use mr::{Invalidation, Mr, RemoteAddr};
pub use netdev::NetDevice;
pub use owned::InUse;
pub use post::AtomicOpcode;
pub use qp::{ConnectAttr, Qp, QpCap, QpError, ReceiveSource, StoppedQp};
pub use quirks::Quirks;
pub use recv_queue::{Arrival, RecvQueue};
pub use reserve::BounceReserve;
pub use return_path::MadSource;
pub use send_queue::{EndedWr, WrHeld};
pub use sg_table::{MapError, SgTable};
pub use srq::Srq;
pub use words::{DmaWords, MappedWords};

use core::ptr::NonNull;
use kernel::alloc::{flags::__GFP_NOWARN, Flags};
use kernel::{error::from_err_ptr, prelude::*};

/// The bits that objects raise in their [`EventMask`](rgni_base::waker::EventMask).
pub mod event {
    /// A CQ or an SRQ is lost.
    pub const FATAL: u32 = 1;
    /// Some QP has an [error](crate::Qp::error).
    pub const QP_ERROR: u32 = 2;
    /// Some [`Lookup`](crate::Lookup) has ended.
    pub const LOOKUP: u32 = 4;
    /// This bit and those above it are the caller's.
    pub const FIRST_FREE: u32 = 8;
}

/// For allocations whose failure the caller handles.
#[inline]
pub fn quiet() -> Flags {
    GFP_KERNEL | __GFP_NOWARN
}

/// The object that a verb returned, or the error that it encoded in the pointer.
fn created<T>(pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(from_err_ptr(pointer)?).ok_or(ENOMEM)
}

const __LOG_PREFIX: &[u8] = b"rgni\0";
