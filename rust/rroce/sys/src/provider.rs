// SPDX-License-Identifier: GPL-2.0

//! What a provider implements.
//!
//! Each object is dropped when it is destroyed, after all that was made from it. A call may sleep
//! unless it says otherwise, and calls on one object can overlap.

use core::net::Ipv6Addr;

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_roce::{Access, Attributes, Path, QpType};

use crate::{
    CqHandlers, FastMr, Interface, KernelQp, PinnedMemory, QpHandlers, QpModify, RecvQueue,
    RecvWrs, SendWrs, SharedMemory, SrqHandlers, User, WcArray,
};

/// The most of each thing that a device has.
#[allow(missing_docs)]
pub struct Limits {
    pub pds: u32,
    pub qps: u32,
    pub cqs: u32,
    pub srqs: u32,
    pub ahs: u32,
    /// MRs and MWs together.
    pub keys: u32,
    /// In all, and of one QP.
    pub memberships: u32,
    /// In one queue.
    pub requests: u32,
    pub cqes: u32,
    pub sges: u32,
    /// In a fast-registration MR.
    pub pages: u32,
}

/// The size of a send or a receive queue.
#[derive(Clone, Copy, Default)]
pub struct QueueCap {
    /// Requests.
    pub depth: u32,
    /// SGEs in each.
    pub sges: u32,
}

/// What a QP is asked to be, and later is.
#[derive(Clone, Copy)]
pub struct QpInitAttr {
    /// Its type.
    pub qp_type: QpType,
    /// It is QP1.
    pub gsi: bool,
    /// Every request completes visibly.
    pub signal_all: bool,
    /// Its send queue.
    pub sends: QueueCap,
    /// Its receive queue.
    pub receives: QueueCap,
    /// The most bytes in an inline request.
    pub inline: u32,
}

/// What a new QP stands on.
pub struct QpParts<'a, P: Provider> {
    /// Its PD.
    pub pd: &'a P::Pd,
    /// Where its send requests complete.
    pub send_cq: &'a P::Cq,
    /// Where its receives complete.
    pub recv_cq: &'a P::Cq,
    /// Where its receives come from, if not from a queue of its own.
    pub srq: Option<&'a P::Srq>,
    /// Its owner.
    pub handlers: QpHandlers,
    /// The record of its requests, if that is a kernel client. It has no room yet.
    pub kernel: Option<Arc<KernelQp>>,
}

/// What an MR opens.
pub enum Backing {
    /// A process's memory, as so many bytes from that address.
    Pinned(PinnedMemory, u64, u64),
    /// Pages that a kernel client maps and registers later.
    Fast(Arc<FastMr>),
}

/// Who makes an SRQ.
pub enum SrqOwner<'a, P> {
    /// A process.
    User(User<'a, P>),
    /// A kernel client, whose receives go in there. It has no room yet.
    Kernel(Arc<RecvQueue>),
}

/// A device with one port.
pub trait Provider: Sized + Send + Sync + 'static {
    /// The type in `rdma link add`.
    const LINK_TYPE: &'static CStr;
    /// What it advertises.
    const LIMITS: Limits;

    /// What takes a device's packets. It may outlive the device, and be dropped in a softirq.
    type Receiver: Receiver;
    /// A process that has the device open.
    type Context: ContextOps;
    /// A PD.
    type Pd: Send + Sync;
    /// An AH. It is made and dropped in any context.
    type Ah: AhOps;
    /// A CQ.
    type Cq: CqOps<Self>;
    /// An SRQ.
    type Srq: SrqOps<Self>;
    /// A QP.
    type Qp: QpOps;
    /// An MR.
    type Mr: MrOps;
    /// An MW.
    type Mw: Keyed;

    /// A device on that Ethernet port.
    fn new(port: Interface) -> Result<Self>;
    /// Where the packets of its Ethernet port go.
    fn receiver(&self) -> Arc<Self::Receiver>;
    /// The value of a [`rgni_roce::Counter`].
    fn counter(&self, index: usize) -> u64;

    /// Makes a context.
    fn context(&self) -> Result<Self::Context>;
    /// Makes a PD.
    fn pd(&self, user: Option<&User<'_, Self>>) -> Result<Self::Pd>;
    /// Makes an AH. It may sleep only if the flags say so.
    fn ah(&self, pd: &Self::Pd, path: Path, flags: Flags) -> Result<Self::Ah>;
    /// Makes a CQ of at least that size.
    fn cq(
        &self,
        size: u32,
        handlers: CqHandlers,
        user: Option<&User<'_, Self>>,
    ) -> Result<Self::Cq>;
    /// Makes an SRQ of at least that size.
    fn srq(
        &self,
        pd: &Self::Pd,
        capacity: QueueCap,
        handlers: SrqHandlers,
        owner: SrqOwner<'_, Self>,
    ) -> Result<Self::Srq>;
    /// Makes a QP of at least that size.
    fn qp(
        &self,
        parts: QpParts<'_, Self>,
        options: QpInitAttr,
        user: Option<&User<'_, Self>>,
    ) -> Result<Self::Qp>;
    /// Makes an MR.
    fn mr(&self, pd: &Self::Pd, backing: Backing, access: Access) -> Result<Self::Mr>;
    /// Makes an MW: of type 2, which serves one QP, or else of type 1.
    fn mw(&self, pd: &Self::Pd, type2: bool) -> Result<Self::Mw>;
}

/// What takes a device's packets.
pub trait Receiver: Send + Sync + 'static {
    /// Takes a UDP packet, from its IP header on, of the port or one of its VLANs. In a softirq.
    /// All its headers are in `head`.
    fn receive(&self, head: &mut [u8], rest: &[&[u8]], vlan: Option<u16>);
    /// A packet for it was dropped for lack of memory.
    fn note_drop(&self);
}

/// A process that has a device open.
pub trait ContextOps: Send + Sync {
    /// Gives `map` the memory that it was offered at that page of the device's file. The process's
    /// mmap lock is held.
    fn map(&self, page: usize, map: impl FnOnce(&SharedMemory) -> Result) -> Result;
}

/// The way to a datagram's receiver.
pub trait AhOps: Send + Sync {
    /// What requests call it. Never zero.
    fn number(&self) -> u32;
    /// What it was made with.
    fn path(&self) -> Path;
}

/// A CQ.
pub trait CqOps<P: Provider>: Send + Sync {
    /// The completions that it can hold.
    fn capacity(&self) -> u32;
    /// Changes its size, and keeps its content.
    fn resize(&self, size: u32, user: Option<&User<'_, P>>) -> Result;
    /// Moves completions out, in order. In any context.
    fn poll(&self, to: &mut WcArray<'_>);
    /// Asks for one notification, and returns whether it holds a completion. In any context.
    fn arm(&self, solicited_only: bool) -> bool;
}

/// An SRQ.
pub trait SrqOps<P: Provider>: Send + Sync {
    /// Its size, and the level below which it reports.
    fn query(&self) -> (QueueCap, u32);
    /// Changes its depth, its limit or both.
    fn modify(&self, depth: Option<u32>, limit: Option<u32>, user: Option<&User<'_, P>>) -> Result;
}

/// A QP.
pub trait QpOps: Send + Sync {
    /// Its number.
    fn number(&self) -> u32;
    /// What it is.
    fn options(&self) -> QpInitAttr;
    /// Its settings, and whether it is still draining.
    fn query(&self) -> (Attributes, bool);
    /// Changes its settings.
    fn modify(&self, modify: &QpModify) -> Result;
    /// A process has added to the send queue.
    fn doorbell(&self) -> Result;
    /// Queues a kernel client's requests, up to the first that fails. In any context.
    fn post_sends(&self, chain: &mut SendWrs<'_>) -> Result;
    /// Likewise.
    fn post_receives(&self, chain: &mut RecvWrs<'_>) -> Result;
    /// Joins a multicast group.
    fn attach(&self, group: Ipv6Addr) -> Result;
    /// Leaves it.
    fn detach(&self, group: Ipv6Addr) -> Result;
}

/// An MR or an MW.
pub trait Keyed: Send + Sync {
    /// The key that it starts with.
    fn key(&self) -> u32;
}

/// An MR.
pub trait MrOps: Keyed {
    /// Lets no MW be bound to it from now on, and fails if one is. Then it stays as it was.
    fn prepare_to_end(&self) -> Result;
}
