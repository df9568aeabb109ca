// SPDX-License-Identifier: GPL-2.0

//! The values that pass through [`Hal`](crate::Hal).

use core::fmt;
use rgni_atomic::Verb;
use rgni_util::{Id, Result};

/// The most that a datagram carries.
pub const DATAGRAM_SIZE: usize = 128;

/// An IPv4 address, in host byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub u32);

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        core::net::Ipv4Addr::from(self.0).fmt(f)
    }
}

/// One user of the transport on one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// The interface.
    pub address: Address,
    /// Tells the users of an address apart, as a port number does.
    pub service: u32,
}

/// A datagram that arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// Who sent it.
    pub from: Destination,
    /// Whom it was meant for.
    pub to: Destination,
    /// How many of the bytes count.
    pub len: u8,
    /// The payload, then padding.
    pub bytes: [u8; DATAGRAM_SIZE],
}

impl Datagram {
    /// The payload.
    pub fn payload(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }
}

/// How much depends on a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// A handshake waits for it.
    Normal,
    /// Its address may be forged. It is dropped in silence rather than take what others need.
    Low,
}

/// What a back end's queues can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Unreported work on one QP.
    pub send_depth: u32,
    /// Unreported work on all QPs together.
    pub work: u32,
    /// Buffers in the SRQ.
    pub receives: u32,
    /// Messages that may arrive on one QP before the first of them is reported.
    pub window: u16,
    /// Segments in one write.
    pub write_sges: u32,
    /// Segments in one read.
    pub read_sges: u32,
    /// Fragments in one mapping.
    pub fragments: u32,
    /// Pages in one MR, no more than `fragments`.
    pub mr_pages: u32,
    /// Reads in flight on one QP, in each direction.
    pub reads: u8,
    /// It takes [`Work::Invalidate`]. Otherwise only a peer or the end of its MR closes a key.
    pub local_invalidate: bool,
    /// What its atomics are worth.
    pub atomics: Atomicity,
    /// The 64-bit words that it can open to them. They outlive the back end.
    pub words: u32,
    /// The NUMA node that buffers should be on.
    pub node: Option<u32>,
}

/// What a device's atomics are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomicity {
    /// It has none.
    None,
    /// Its own other atomics.
    Device,
    /// Those of the CPUs too.
    Global,
}

/// Names a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpId(pub Id);

/// Names a DMA mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MappingId(pub Id);

/// Names an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MrId(pub Id);

/// What connects a QP to another.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// The peer's interface. It may be our own, and the QP this very one.
    pub peer: Address,
    /// The peer's QP.
    pub number: u32,
    /// The first PSN that we send.
    pub send_psn: u32,
    /// The first one that we expect.
    pub receive_psn: u32,
    /// The path MTU in bytes.
    pub mtu: u16,
    /// Reads in flight, in each direction.
    pub reads: u8,
}

/// Which way mapped bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The device reads them.
    ToDevice,
    /// The device writes them.
    FromDevice,
}

/// Registered memory as a peer names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address of the first byte.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
}

/// Neighbouring segments of a mapping, and the remote bytes that they pair with.
#[derive(Clone, Copy, Debug)]
pub struct Rdma {
    /// The local bytes.
    pub mapping: MappingId,
    /// The first segment.
    pub first: u32,
    /// The number of segments, at least one.
    pub count: u32,
    /// The remote bytes.
    pub remote: Remote,
}

/// A work request.
pub enum Work<B> {
    /// Sends the start of a buffer.
    Send {
        /// It comes back in the completion.
        buffer: B,
        /// How many bytes.
        len: u32,
        /// A key of the peer's that the arrival invalidates.
        invalidate: Option<u32>,
    },
    /// Writes from a [`Direction::ToDevice`] mapping.
    Write(Rdma),
    /// Reads into a [`Direction::FromDevice`] mapping.
    Read(Rdma),
    /// Acts on a word of the peer's. It counts as a read against [`Connection::reads`].
    Atomic {
        /// An aligned word.
        word: Remote,
        /// What to do.
        verb: Verb,
    },
    /// Opens the key of a bound MR.
    Register(MrId),
    /// Closes it.
    Invalidate(MrId),
}

/// Why work failed. Any failure costs the QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The QP was already lost.
    Flushed,
    /// The peer did not answer.
    Unreachable,
    /// The peer had no receive buffer.
    ReceiverNotReady,
    /// The peer refused the key, the range or the request.
    Remote,
    /// This device refused the request.
    Local,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Flushed => "queue pair flushed",
            Self::Unreachable => "no answer from the peer's device",
            Self::ReceiverNotReady => "peer had no receive buffer",
            Self::Remote => "peer's device refused a request",
            Self::Local => "local device refused a request",
        })
    }
}

/// The kind of work that a completion is for, with what comes back from it.
pub enum WcOpcode<B> {
    /// The buffer's contents are intact.
    Send(B),
    /// A write or a read.
    Rdma,
    /// The word as it was before, if the work succeeded.
    Atomic(u64),
    /// See [`Work::Register`].
    Register,
    /// See [`Work::Invalidate`].
    Invalidate,
}

/// A step in the life of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    /// It exists.
    Created {
        /// Its name on the wire.
        number: u32,
        /// The port's active MTU in bytes: a power of two from 256 to 4096.
        mtu: u16,
    },
    /// It can receive and send.
    Connected,
    /// It could not be created or connected, or it broke, with or without work on it. Destroy it.
    /// This may be reported again.
    Failed(Failure),
    /// It is gone, and all its work has been reported.
    Destroyed,
}

/// Something that happened in a back end.
pub enum HalEvent<B> {
    /// Posted work ended. A failure does not say that it had no effect.
    Completed {
        /// Where it was posted.
        qp: QpId,
        /// As given to [`Hal::create_qp`](crate::Hal::create_qp).
        owner: u64,
        /// As given to [`Hal::post`](crate::Hal::post).
        token: u64,
        /// What it was.
        opcode: WcOpcode<B>,
        /// How it ended.
        result: Result<(), Failure>,
    },
    /// A message arrived on a QP whose [`QpEvent::Connected`] has been reported, and which is not
    /// being destroyed.
    Received {
        /// Where it arrived.
        qp: QpId,
        /// As given to [`Hal::create_qp`](crate::Hal::create_qp).
        owner: u64,
        /// It holds the message.
        buffer: B,
        /// The message's length, within the buffer.
        len: u32,
        /// The MR whose key the sender invalidated.
        invalidated: Option<MrId>,
    },
    /// A receive buffer comes back empty, since a lost QP had taken it.
    Unused(B),
    /// A QP changed.
    Qp {
        /// Which.
        qp: QpId,
        /// As given to [`Hal::create_qp`](crate::Hal::create_qp).
        owner: u64,
        /// How.
        event: QpEvent,
    },
    /// A call of [`Hal::create_mr`](crate::Hal::create_mr) has ended.
    MrCreated(Result<MrId>),
    /// The MR with this token is gone.
    MrDestroyed(u64),
    /// This node lacked something to send a datagram of normal priority to this address.
    DatagramFailed(Address),
    /// The device or a shared queue failed. Drop the back end and open another.
    Fatal,
}
