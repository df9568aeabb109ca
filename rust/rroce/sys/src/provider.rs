// SPDX-License-Identifier: GPL-2.0

//! What a provider implements.
//!
//! Each object is dropped when it is destroyed, after all that was made from it. A call may sleep
//! unless it says otherwise, and calls on one object can overlap.

use core::net::Ipv6Addr;

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_roce::{Access, Attributes, Path, Service};

use crate::{
    CqConsumer, FastMr, Interface, KernelQp, Modification, PairConsumer, PinnedMemory, Polled,
    Receives, RecvQueue, Sends, SharedMemory, SrqConsumer, User,
};

/// The most of each thing that a device has.
#[allow(missing_docs)]
pub struct Limits {
    pub domains: u32,
    pub pairs: u32,
    pub completion_queues: u32,
    pub shared_queues: u32,
    pub address_handles: u32,
    /// Regions and windows together.
    pub keys: u32,
    /// In all, and of one pair.
    pub memberships: u32,
    /// In one queue.
    pub requests: u32,
    pub completions: u32,
    pub segments: u32,
    /// In a fast-registration region.
    pub pages: u32,
}

/// The size of a send or a receive queue.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// Requests.
    pub depth: u32,
    /// Segments in each.
    pub segments: u32,
}

/// What a queue pair is asked to be, and later is.
#[derive(Clone, Copy)]
pub struct PairOptions {
    /// Its service.
    pub service: Service,
    /// It is QP1.
    pub management: bool,
    /// Every request completes visibly.
    pub signal_all: bool,
    /// Its send queue.
    pub sends: Capacity,
    /// Its receive queue.
    pub receives: Capacity,
    /// The most bytes in an inline request.
    pub inline: u32,
}

/// What a new queue pair stands on.
pub struct PairParts<'a, P: Provider> {
    /// Its protection domain.
    pub domain: &'a P::Domain,
    /// Where its send requests complete.
    pub send_completions: &'a P::CompletionQueue,
    /// Where its receives complete.
    pub receive_completions: &'a P::CompletionQueue,
    /// Where its receives come from, if not from a queue of its own.
    pub shared_queue: Option<&'a P::SharedQueue>,
    /// Its owner.
    pub consumer: PairConsumer,
    /// The record of its requests, if that is a kernel client. It has no room yet.
    pub kernel: Option<Arc<KernelQp>>,
}

/// What a region opens.
pub enum Backing {
    /// A process's memory, as so many bytes from that address.
    Pinned(PinnedMemory, u64, u64),
    /// Pages that a kernel client maps and registers later.
    Fast(Arc<FastMr>),
}

/// Who makes a shared receive queue.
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
    type Context: Context;
    /// A protection domain.
    type Domain: Send + Sync;
    /// An address handle. It is made and dropped in any context.
    type AddressHandle: AddressHandle;
    /// A completion queue.
    type CompletionQueue: CompletionQueue<Self>;
    /// A shared receive queue.
    type SharedQueue: SharedQueue<Self>;
    /// A queue pair.
    type Pair: Pair;
    /// A memory region.
    type Region: Region;
    /// A memory window.
    type Window: Keyed;

    /// A device on that Ethernet port.
    fn new(port: Interface) -> Result<Self>;
    /// Where the packets of its Ethernet port go.
    fn receiver(&self) -> Arc<Self::Receiver>;
    /// The value of a [`rgni_roce::Counter`].
    fn counter(&self, index: usize) -> u64;

    /// Makes a context.
    fn context(&self) -> Result<Self::Context>;
    /// Makes a protection domain.
    fn domain(&self, user: Option<&User<'_, Self>>) -> Result<Self::Domain>;
    /// Makes an address handle. It may sleep only if the flags say so.
    fn address_handle(
        &self,
        domain: &Self::Domain,
        path: Path,
        flags: Flags,
    ) -> Result<Self::AddressHandle>;
    /// Makes a completion queue of at least that size.
    fn completion_queue(
        &self,
        size: u32,
        consumer: CqConsumer,
        user: Option<&User<'_, Self>>,
    ) -> Result<Self::CompletionQueue>;
    /// Makes a shared receive queue of at least that size.
    fn shared_queue(
        &self,
        domain: &Self::Domain,
        capacity: Capacity,
        consumer: SrqConsumer,
        owner: SrqOwner<'_, Self>,
    ) -> Result<Self::SharedQueue>;
    /// Makes a queue pair of at least that size.
    fn pair(
        &self,
        parts: PairParts<'_, Self>,
        options: PairOptions,
        user: Option<&User<'_, Self>>,
    ) -> Result<Self::Pair>;
    /// Makes a region.
    fn region(
        &self,
        domain: &Self::Domain,
        backing: Backing,
        access: Access,
    ) -> Result<Self::Region>;
    /// Makes a window: of type 2, which serves one queue pair, or else of type 1.
    fn window(&self, domain: &Self::Domain, for_one_pair: bool) -> Result<Self::Window>;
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
pub trait Context: Send + Sync {
    /// Gives `map` the memory that it was offered at that page of the device's file. The process's
    /// mmap lock is held.
    fn map(&self, page: usize, map: impl FnOnce(&SharedMemory) -> Result) -> Result;
}

/// The way to a datagram's receiver.
pub trait AddressHandle: Send + Sync {
    /// What requests call it. Never zero.
    fn number(&self) -> u32;
    /// What it was made with.
    fn path(&self) -> Path;
}

/// A completion queue.
pub trait CompletionQueue<P: Provider>: Send + Sync {
    /// The completions that it can hold.
    fn capacity(&self) -> u32;
    /// Changes its size, and keeps its content.
    fn resize(&self, size: u32, user: Option<&User<'_, P>>) -> Result;
    /// Moves completions out, in order. In any context.
    fn poll(&self, to: &mut Polled<'_>);
    /// Asks for one notification, and returns whether it holds a completion. In any context.
    fn arm(&self, solicited_only: bool) -> bool;
}

/// A shared receive queue.
pub trait SharedQueue<P: Provider>: Send + Sync {
    /// Its size, and the level below which it reports.
    fn query(&self) -> (Capacity, u32);
    /// Changes its depth, its limit or both.
    fn modify(&self, depth: Option<u32>, limit: Option<u32>, user: Option<&User<'_, P>>) -> Result;
}

/// A queue pair.
pub trait Pair: Send + Sync {
    /// Its number.
    fn number(&self) -> u32;
    /// What it is.
    fn options(&self) -> PairOptions;
    /// Its settings, and whether it is still draining.
    fn query(&self) -> (Attributes, bool);
    /// Changes its settings.
    fn modify(&self, modification: &Modification) -> Result;
    /// A process has added to the send queue.
    fn ring(&self) -> Result;
    /// Queues a kernel client's requests, up to the first that fails. In any context.
    fn post_sends(&self, chain: &mut Sends<'_>) -> Result;
    /// Likewise.
    fn post_receives(&self, chain: &mut Receives<'_>) -> Result;
    /// Joins a multicast group.
    fn attach(&self, group: Ipv6Addr) -> Result;
    /// Leaves it.
    fn detach(&self, group: Ipv6Addr) -> Result;
}

/// A region or a window.
pub trait Keyed: Send + Sync {
    /// The key that it starts with.
    fn key(&self) -> u32;
}

/// A memory region.
pub trait Region: Keyed {
    /// Lets no window be bound to it from now on, and fails if one is. Then it stays as it was.
    fn prepare_to_end(&self) -> Result;
}
