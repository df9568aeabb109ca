// SPDX-License-Identifier: GPL-2.0

//! ib_core's provider interface and the network stack, for a RoCEv2 device in software.
//!
//! A module implements [`Provider`] and holds a [`Registration`]. ib_core then calls the provider
//! for each verb, and the UDP socket calls its [`Receiver`] for each packet. The crate knows no
//! queue layout and no packet format beyond IP and UDP, and the provider chooses the device's
//! limits. What is not wrapped, such as XRC and alternate paths, fails before the provider hears
//! of it.
//!
//! A device has one port with one P_Key, and bears rxe's driver id, so that rdma-core needs no
//! new library. A type whose name starts with `Ib` has the values of the C type of that name.
//!
//! # Invariants
//!
//! These hold whatever a provider does, so it needs no `unsafe`.
//!
//! - An object's state lives from its successful creation until ib_core destroys the object.
//! - No handler of a client is called once its object is destroyed. See [`CqHandlers`].
//! - A kernel client's buffer can be reached only from the post of its WR until that is retired,
//!   and a completion exists only for a retired WR. See [`KernelQp`] and [`Cqe`].
//! - A fast MR's pages can be reached only between a posted registration and the invalidation or
//!   deregistration. See [`FastMr`].
//! - Memory that its owner can change is only ever copied. See [`PageList`] and [`SharedMemory`].
//! - A packet shows only the bytes that were written to it. See [`FrameWriter`].
//!
//! # Examples
//!
//! This is how a provider takes a kernel client's sends, and gives them back.
//!
#![doc = concat!("```ignore\n", include_str!("example.rs"), "```")]
//!
//! C headers: `include/rdma/ib_verbs.h`, `include/net/udp_tunnel.h`

mod ah_attr;
mod attr;
mod bh_work;
mod bindings;
mod c_enum;
mod device;
// Only so that the compiler checks it.
#[cfg(rgni_kunit)]
#[allow(dead_code)]
mod example;
mod fast_mr;
mod handlers;
mod invariant;
mod kernel_qp;
mod link;
pub mod lock;
mod locked_memory;
mod memory;
mod net;
mod object;
mod ops;
mod provider;
mod qp_attr;
mod receivers;
mod recv_queue;
mod registration;
mod revocable;
mod shared;
#[cfg(rgni_kunit)]
pub mod stand_in;
mod table;
mod trace;
mod user;
mod wc;
mod wqe;
mod wr;

pub use ah_attr::AhAttr;
pub use attr::{DeviceAttr, DeviceCap, IbMtu, IbQpType, QpInitAttr, QueueCap};
pub use bh_work::{BhWork, Run, Runner};
pub use fast_mr::{FastMr, FastReg};
pub use handlers::{CqHandlers, QpEvent, QpHandlers, SrqHandlers};
pub use kernel_qp::KernelQp;
pub use locked_memory::LockedMemory;
pub use memory::{PageList, PinnedMemory};
pub use net::{
    crc32, filters_loopback, Backlog, Batch, Datagrams, FlowKey, Frame, FrameWriter, Interface,
    McastGroup, Namespace, NetDevice, Packet, Route, Transmitted,
};
pub use provider::*;
pub use qp_attr::{IbQpState, QpAttr, QpModify};
pub use recv_queue::RecvQueue;
pub use registration::Registration;
pub use revocable::{PerCpuLocks, Revocable};
pub use shared::SharedMemory;
pub use table::{Entry, Number, Table};
pub use trace::trace_recovery;
pub use user::User;
pub use wc::{Cqe, IbWcOpcode, IbWcStatus, Wc, WcArray, WcEx, WcSource};
pub use wqe::{IbSge, DMA_LKEY};
pub use wr::{AtomicWr, IbWrOpcode, RdmaWr, RecvWrs, SendWr, SendWrs, UdWr};

const __LOG_PREFIX: &[u8] = b"rdma_rroce\0";
