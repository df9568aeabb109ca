// SPDX-License-Identifier: GPL-2.0

//! What a provider implements.
//!
//! Each object is dropped when it is destroyed, after all that was made from it. A call may sleep
//! unless it says otherwise, and calls on one object can overlap.

use core::net::Ipv6Addr;

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::Arc;

use crate::{
    AhAttr, CqHandlers, Datagrams, DeviceAttr, FastMr, IbMtu, Interface, KernelQp, Namespace,
    NetDevice, PinnedMemory, QpAttr, QpHandlers, QpInitAttr, QpModify, QueueCap, RecvQueue,
    RecvWrs, SendWrs, SharedMemory, SrqHandlers, User, WcArray,
};

/// What a new QP stands on.
pub struct QpParts<'a, Pd, Cq, Srq> {
    /// Its PD.
    pub pd: &'a Pd,
    /// Where its send requests complete.
    pub send_cq: &'a Cq,
    /// Where its receives complete.
    pub recv_cq: &'a Cq,
    /// Where its receives come from, if not from a queue of its own.
    pub srq: Option<&'a Srq>,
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
pub enum SrqOwner<'a, C> {
    /// A process.
    User(User<'a, C>),
    /// A kernel client, whose receives go in there. It has no room yet.
    Kernel(Arc<RecvQueue>),
}

/// A device with one port.
pub trait Provider: Sized + Send + Sync + 'static {
    /// The type in `rdma link add`.
    const LINK_TYPE: &'static CStr;
    /// What it advertises.
    const ATTR: DeviceAttr;
    /// The version of the commands and queues that it shares with rdma-core's rxe library.
    const USER_ABI_VERSION: u32;
    /// The names of its port's counters.
    const COUNTERS: &'static [&'static CStr];

    /// What all its devices have in common.
    type Common: Send + Sync;
    /// What takes a device's packets. It may outlive the device, and be dropped in a softirq.
    type Receiver: Receiver;
    /// A process that has the device open.
    type Context: ContextOps;
    /// A PD.
    type Pd: Send + Sync;
    /// An AH. It is made and dropped in any context.
    type Ah: AhOps;
    /// A CQ.
    type Cq: CqOps<Self::Context>;
    /// An SRQ.
    type Srq: SrqOps<Self::Context>;
    /// A QP.
    type Qp: QpOps;
    /// An MR.
    type Mr: MrOps;
    /// An MW.
    type Mw: Keyed;

    /// Fails, with the reason for the log, if it cannot serve that network device.
    fn check_port(port: &NetDevice) -> Result<(), &'static str>;
    /// The MTU that it offers on a network device with that one.
    fn active_mtu(netdev_mtu: u32) -> IbMtu;
    /// Makes that, once for the registration.
    fn common() -> Result<Self::Common>;
    /// A device on a port that it can serve.
    fn new(common: &Self::Common, port: Interface) -> Result<Self>;
    /// Where its packets go.
    fn receiver(&self) -> Arc<Self::Receiver>;
    /// Its port has become active or has stopped being so, or stays as it was. RTNL is held.
    fn note_port_state(&self, is_active: bool);
    /// The value of the counter at that place in [`Self::COUNTERS`].
    fn counter(&self, index: usize) -> u64;

    /// Makes a context.
    fn context(&self) -> Result<Self::Context>;
    /// Makes a PD.
    fn pd(&self, user: Option<&User<'_, Self::Context>>) -> Result<Self::Pd>;
    /// Makes an AH. It may sleep only if the flags say so.
    fn ah(
        &self,
        pd: &Self::Pd,
        attr: AhAttr,
        flags: Flags,
        user: Option<&User<'_, Self::Context>>,
    ) -> Result<Self::Ah>;
    /// Makes a CQ of at least that size.
    fn cq(
        &self,
        size: u32,
        handlers: CqHandlers,
        user: Option<&User<'_, Self::Context>>,
    ) -> Result<Self::Cq>;
    /// Makes an SRQ of at least that size.
    fn srq(
        &self,
        pd: &Self::Pd,
        capacity: QueueCap,
        handlers: SrqHandlers,
        owner: SrqOwner<'_, Self::Context>,
    ) -> Result<Self::Srq>;
    /// Makes a QP of at least that size.
    fn qp(
        &self,
        parts: QpParts<'_, Self::Pd, Self::Cq, Self::Srq>,
        init_attr: QpInitAttr,
        user: Option<&User<'_, Self::Context>>,
    ) -> Result<Self::Qp>;
    /// Makes an MR, with the bits of `ib_access_flags`.
    fn mr(&self, pd: &Self::Pd, backing: Backing, access: u32) -> Result<Self::Mr>;
    /// Makes an MW: of type 2, which serves one QP, or else of type 1.
    fn mw(&self, pd: &Self::Pd, type2: bool) -> Result<Self::Mw>;
}

/// What takes a device's packets.
pub trait Receiver: Send + Sync + 'static {
    /// Whether GRO is to join the packets of a flow, for all devices.
    fn aggregates() -> bool;
    /// Whether a packet names something of its own. That decides between devices which listen on
    /// one network device, such as those on the ports of a bridge.
    fn recognises(&self, head: &[u8], rest: &[&[u8]]) -> bool;
    /// Takes packets of one flow, which have come together to the port or a network device above
    /// it. In the receive softirq, which a verb can have set off only where its caller allows
    /// softirqs.
    fn receive<'a>(
        &self,
        packets: &mut impl Datagrams<'a>,
        namespace: Namespace,
        vlan: Option<u16>,
    );
    /// A packet for it was dropped for lack of memory.
    fn note_drop(&self);
    /// A packet for one of its addresses was dropped, since it came by another network device.
    fn note_stray(&self);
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
    fn attr(&self) -> AhAttr;
}

/// A CQ, on a device whose contexts are `C`.
pub trait CqOps<C>: Send + Sync {
    /// The completions that it can hold.
    fn capacity(&self) -> u32;
    /// Changes its size, and keeps its content.
    fn resize(&self, size: u32, user: Option<&User<'_, C>>) -> Result;
    /// Moves completions out, in order. In any context.
    fn poll(&self, to: &mut WcArray<'_>);
    /// Asks for one notification, and returns whether it holds a completion. In any context.
    fn arm(&self, solicited_only: bool) -> bool;
}

/// An SRQ, on a device whose contexts are `C`.
pub trait SrqOps<C>: Send + Sync {
    /// Its size, and the level below which it reports.
    fn query(&self) -> (QueueCap, u32);
    /// Changes its depth, its limit or both.
    fn modify(&self, depth: Option<u32>, limit: Option<u32>, user: Option<&User<'_, C>>) -> Result;
}

/// A QP.
pub trait QpOps: Send + Sync {
    /// Its number.
    fn number(&self) -> u32;
    /// What it is.
    fn init_attr(&self) -> QpInitAttr;
    /// Its settings, and whether it is still draining.
    fn query(&self) -> (QpAttr, bool);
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
