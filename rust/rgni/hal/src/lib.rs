// SPDX-License-Identifier: GPL-2.0

//! The one trait between the transport and a device: kernel verbs, or the simulation.
//!
//! No sequence of calls can let the device reach memory that the caller has
//! back. Buffers and payloads move into the back end while the device may use
//! them, and everything else is named by an id that the back end checks.

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

pub mod sizing;
pub mod spares;
mod types;

pub use types::*;

use rgni_util::{Instant, Platform, Result, Unaccepted};

/// The message buffer of a back end.
pub type BufferOf<H> = <<H as Hal>::Platform as Platform>::Buffer;
/// The payload of a back end.
pub type PayloadOf<H> = <<H as Hal>::Platform as Platform>::Payload;

/// A share of one device port, for one thread at a time: a PD, a
/// CQ, an SRQ or what acts like one, and a place to send and receive datagrams.
///
/// No call waits for the network. On an adapter, creating, changing or destroying a QP, an MR or
/// an AH is a slow firmware command. So calls only start that, and an event tells of its end.
///
/// A message buffer is mapped for DMA when it is first posted, and stays so until it is dropped
/// or given to [`Platform::unmap`].
///
/// Dropping the value stops the device's use of all memory first, and then frees all that it holds.
pub trait Hal {
    /// Where memory comes from.
    type Platform: Platform;

    /// What the queues can take. Constant.
    fn limits(&self) -> Limits;

    /// Queues at most [`DATAGRAM_SIZE`] bytes. They may be lost, repeated or delayed.
    ///
    /// A shortage on this node is an error, or later a [`HalEvent::DatagramFailed`].
    fn send_datagram(&mut self, to: Destination, payload: &[u8], priority: Priority) -> Result;

    /// The next datagram. The queue is bounded, and drops what does not fit.
    ///
    /// A datagram for a destination that nobody has open goes to another user of
    /// the port, so that it can be refused.
    fn receive_datagram(&mut self) -> Option<Datagram>;

    /// Starts to create an RC QP on the SRQ. All its events carry `owner`, and the first is
    /// [`QpEvent::Created`] or [`QpEvent::Failed`].
    fn create_qp(&mut self, owner: u64) -> Result<QpId>;

    /// Starts to make a created QP ready to receive and to send, which ends in
    /// [`QpEvent::Connected`] or [`QpEvent::Failed`].
    ///
    /// Neither comes without a route to the peer. Until [`Hal::poll`] has reported one of them, the
    /// call may be repeated with the same arguments, to look for a route again. A message that
    /// arrives in that time may fail the QP.
    fn connect(&mut self, qp: QpId, connection: &Connection) -> Result;

    /// Starts to destroy a QP, in any state. The caller uses the id no more.
    ///
    /// The only events that follow for it are the completions of its work, each once the device
    /// is done with that, and last [`QpEvent::Destroyed`]. They come even after [`HalEvent::Fatal`].
    fn destroy_qp(&mut self, qp: QpId);

    /// Adds a buffer to the SRQ. It comes back in an event.
    fn post_receive(&mut self, buffer: BufferOf<Self>) -> Result<(), Unaccepted<BufferOf<Self>>>;

    /// Maps `len` bytes at `offset` for DMA: at least one, in at most
    /// [`Limits::fragments`] fragments.
    fn map(
        &mut self,
        payload: PayloadOf<Self>,
        offset: u32,
        len: u32,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<PayloadOf<Self>>>;

    /// The length of a mapping's segment; `None` past the last. Neighbouring
    /// fragments may have been merged into one segment.
    fn sge_len(&self, mapping: MappingId, segment: u32) -> Option<u32>;

    /// How many of a mapping's first bytes an MR can be bound to: at least one. Bounce buffers may
    /// leave gaps between fragments that have none.
    ///
    /// `NoMemory` if it should end instead, since it leaves no room for a
    /// [`sizing::SMALL_MAPPING`]. Keys stay open until a peer has mapped its side, so two nodes
    /// whose keys took all their room would wait for each other.
    fn bindable_len(&mut self, mapping: MappingId) -> Result<u32>;

    /// Ends a mapping. `InvalidState` while a read or write that uses it has not
    /// been reported, or an MR is bound to it.
    fn unmap(&mut self, mapping: MappingId) -> Result<PayloadOf<Self>>;

    /// Starts to create an MR for fast registration, which ends in [`HalEvent::MrCreated`].
    fn create_mr(&mut self) -> Result;

    /// Binds an unbound MR to a whole mapping, under a fresh key. That is no longer than its
    /// [`Hal::bindable_len`].
    ///
    /// The key opens once [`Work::Register`] has run, for writing if the mapping is
    /// [`Direction::FromDevice`] and else for reading. The MR is unbound again when
    /// [`Hal::poll`] reports a successful [`Work::Invalidate`], or a peer's invalidation.
    fn bind_mr(&mut self, mr: MrId, mapping: MappingId) -> Result<Remote>;

    /// Binds an unbound MR to the [`Limits::words`], under a fresh key, for good. The key
    /// opens to atomics alone, once [`Work::Register`] has run.
    fn bind_words(&mut self, mr: MrId) -> Result<Remote>;

    /// A compare-swap by the CPU on one of the words, which returns the old value.
    /// `None` past the last word, or if it would not be atomic against the device.
    fn swap_word(&self, index: u32, expected: u64, new: u64) -> Option<u64>;

    /// Starts to destroy an MR, bound or not. `InvalidState` while unreported work names it.
    ///
    /// It ends in [`HalEvent::MrDestroyed`] with `token`, even after [`HalEvent::Fatal`]. Only
    /// then is its key sure to be closed, and its mapping free.
    fn destroy_mr(&mut self, mr: MrId, token: u64) -> Result;

    /// Adds work to a QP that has been connected. It starts at the next [`Hal::ring`], or sooner.
    ///
    /// Accepted work gets exactly one [`HalEvent::Completed`] with `token`, in the order
    /// of posting. Until then it counts against [`Limits::send_depth`] and [`Limits::work`];
    /// past those the result is `NoResource`.
    fn post(
        &mut self,
        qp: QpId,
        token: u64,
        work: Work<BufferOf<Self>>,
    ) -> Result<(), Unaccepted<Work<BufferOf<Self>>>>;

    /// Hands the posted work to the device as one chain, with one signalled completion.
    /// A failure is reported as [`QpEvent::Failed`].
    fn ring(&mut self, qp: QpId);

    /// Waits until every destruction that was started has ended, so that [`Hal::poll`] has
    /// their events. It is the one call that blocks, and is meant for closing down.
    fn finish_destroying(&mut self);

    /// The next event. After `None`, the owner is woken when there may be another.
    fn poll(&mut self) -> Option<HalEvent<BufferOf<Self>>>;
}

/// The clock of a back end under test. The engines themselves never wait.
pub trait Waiter {
    /// The time.
    fn now(&self) -> Instant;

    /// Returns at `deadline`, or sooner, as when the back end may have news.
    fn wait(&mut self, deadline: Instant);
}
