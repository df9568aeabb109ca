// SPDX-License-Identifier: GPL-2.0

//! What a software RoCEv2 provider needs of the RDMA core and the network stack.
//!
//! A module implements [`Provider`], and holds a [`Registration`].

mod bindings;
mod consumer;
mod link;
pub mod lock;
mod memory;
mod net;
mod ops;
mod provider;
mod registration;
mod revocable;
mod shared;
mod table;
mod trace;
mod trigger;

pub use consumer::{CqConsumer, PairConsumer, SrqConsumer};
pub use memory::{AllMemory, MappedPages, PageList, PinnedMemory};
pub use net::{crc32, Backlog, Batch, Frame, Group, Interface, Transmitted};
pub use ops::{Modification, Polled, Posted, Receives, Scatterlist, Sends, User};
pub use provider::*;
pub use registration::Registration;
pub use revocable::{Readers, Revocable};
pub use shared::SharedMemory;
pub use table::{Entry, Table};
pub use trace::trace_recovery;
pub use trigger::{Run, Runner, Trigger};

const __LOG_PREFIX: &[u8] = b"rdma_rroce\0";
