// SPDX-License-Identifier: GPL-2.0

//! What a software RoCEv2 provider needs of the RDMA core and the network stack.
//!
//! A module implements [`Provider`], and holds a [`Registration`].

mod bh_work;
mod bindings;
mod fast_mr;
mod handlers;
mod kernel_qp;
mod link;
pub mod lock;
mod locked_memory;
mod memory;
mod net;
mod ops;
mod provider;
mod recv_queue;
mod registration;
mod revocable;
mod shared;
mod table;
mod trace;
mod wqe;

pub use bh_work::{BhWork, Run, Runner};
pub use fast_mr::FastMr;
pub use handlers::{CqHandlers, QpHandlers, SrqHandlers};
pub use kernel_qp::{Cqe, KernelQp};
pub use locked_memory::LockedMemory;
pub use memory::{PageList, PinnedMemory};
pub use net::{
    crc32, filters_loopback, Backlog, Batch, FlowKey, Frame, Interface, McastGroup, Route,
    Transmitted,
};
pub use ops::{QpModify, RecvWrs, SendWr, SendWrs, User, WcArray};
pub use provider::*;
pub use recv_queue::RecvQueue;
pub use registration::Registration;
pub use revocable::{PerCpuLocks, Revocable};
pub use shared::SharedMemory;
pub use table::{Entry, Number, Table};
pub use trace::trace_recovery;
pub use wqe::DMA_LKEY;

const __LOG_PREFIX: &[u8] = b"rdma_rroce\0";
