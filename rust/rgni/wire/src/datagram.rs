// SPDX-License-Identifier: GPL-2.0

//! The datagrams of the handshake. Later versions may only append fields.

use crate::cursor::{flag, Reader, Writer};
use crate::{Malformed, NoRoom};
use core::fmt;
use rgni_util::must;

const MAGIC: u32 = u32::from_le_bytes(*b"RGNI");

/// The size of a datagram.
pub const SIZE: usize = 80;

/// Why a connection request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The job keys differ.
    Cookie,
    /// The version ranges do not overlap.
    Version,
    /// Nobody has that address and service open.
    Destination,
    /// The requester's limits are unusable.
    Limits,
    /// The service is shutting down.
    Shutdown,
    /// The P_Keys name different partitions.
    Partition,
    /// A reason from a later version.
    Other(u8),
}

impl Refusal {
    fn code(self) -> u8 {
        match self {
            Self::Cookie => 1,
            Self::Version => 2,
            Self::Destination => 3,
            Self::Limits => 4,
            Self::Shutdown => 5,
            Self::Partition => 6,
            Self::Other(code) => code,
        }
    }

    fn from_code(code: u8) -> Self {
        match code {
            1 => Self::Cookie,
            2 => Self::Version,
            3 => Self::Destination,
            4 => Self::Limits,
            5 => Self::Shutdown,
            6 => Self::Partition,
            _ => Self::Other(code),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cookie => "wrong cookie (pkey must be the same on both nodes)",
            Self::Version => "no common protocol version",
            Self::Destination => "wrong destination (no such net on that address)",
            Self::Limits => "unusable limits",
            Self::Shutdown => "shutting down",
            Self::Partition => "wrong partition (the P_Key must be the same on both nodes)",
            Self::Other(code) => return write!(f, "reason {code}"),
        })
    }
}

/// What a side says about itself and about the endpoint that it has made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// The oldest version that it speaks.
    pub oldest: u8,
    /// The newest.
    pub newest: u8,
    /// Its feature bits.
    pub features: u32,
    /// The job key.
    pub cookie: u32,
    /// Names this run of the node.
    pub incarnation: u64,
    /// Names its side of the session. The same as before means "resume".
    pub session: u64,
    /// Its QP.
    pub number: u32,
    /// The first PSN that it sends.
    pub psn: u32,
    /// The largest frame that it can receive.
    pub frame_size: u32,
    /// The milliseconds for which it may stay quiesced, or zero.
    pub pause: u32,
    /// Its time-out in seconds.
    pub timeout: u16,
    /// The bulk transfers that the other side may have in progress.
    pub transfers: u16,
    /// Its port's MTU in bytes.
    pub mtu: u16,
    /// The RDMA reads in flight that it supports.
    pub reads: u8,
    /// What it does about atomics.
    pub words: AtomicCaps,
    /// The P_Key that it was opened with, or zero.
    pub pkey: u16,
}

/// A side's capabilities for atomics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicCaps {
    /// How many 64-bit words it has open.
    pub count: u32,
    /// It posts atomic verbs, and so needs a key to the other side's words.
    pub initiates: bool,
    /// Its words may be changed.
    pub writable: bool,
    /// They may be fetched.
    pub readable: bool,
    /// It wants to hear of each verb that took effect.
    pub counted: bool,
    /// Its device carries out verbs.
    pub by_device: bool,
    /// Its CPU carries out errands.
    pub by_cpu: bool,
    /// Its byte order.
    pub big_endian: bool,
}

impl AtomicCaps {
    fn flags(&self) -> u8 {
        flag(self.initiates, 1)
            | flag(self.writable, 2)
            | flag(self.readable, 4)
            | flag(self.counted, 8)
            | flag(self.by_device, 16)
            | flag(self.by_cpu, 32)
            | flag(self.big_endian, 64)
    }

    fn new(flags: u8, count: u32) -> Self {
        Self {
            count,
            initiates: flags & 1 != 0,
            writable: flags & 2 != 0,
            readable: flags & 4 != 0,
            counted: flags & 8 != 0,
            by_device: flags & 16 != 0,
            by_cpu: flags & 32 != 0,
            big_endian: flags & 64 != 0,
        }
    }
}

/// What a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandshakeBody {
    /// Asks for a connection. It echoes nothing.
    Request(Hello),
    /// Answers a request. The sender's endpoint is ready.
    Reply(Hello),
    /// Answers a reply. The sender uses the connection.
    Confirm,
    /// These two nonces will never make a connection, or no longer do.
    Disown,
    /// Turns a request down.
    Refuse {
        /// Why.
        reason: Refusal,
        /// The address that the request was meant for.
        subject: u32,
    },
    /// Puts a request off, and shows that the sender is alive. Only for a caller with that feature.
    Busy,
}

/// A handshake datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    /// Names the sender's attempt.
    pub nonce: u64,
    /// Names the receiver's attempt that this answers, or zero.
    pub echo: u64,
    /// The rest.
    pub body: HandshakeBody,
}

impl Handshake {
    /// The datagram that answers this one with `body`.
    pub fn answer(&self, body: HandshakeBody) -> Self {
        Self {
            nonce: self.echo,
            echo: self.nonce,
            body,
        }
    }

    /// The wire form.
    pub fn emit(&self) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        // The fields add up to `SIZE`.
        let _ = must!(self.write(&mut Writer(&mut bytes)));
        bytes
    }

    fn write(&self, to: &mut Writer<'_>) -> Result<(), NoRoom> {
        let none = Hello::default();
        let (kind, reason, subject_or_words, hello) = match self.body {
            HandshakeBody::Request(hello) => (1, 0, hello.words.count, hello),
            HandshakeBody::Reply(hello) => (2, 0, hello.words.count, hello),
            HandshakeBody::Confirm => (3, 0, 0, none),
            HandshakeBody::Disown => (4, 0, 0, none),
            HandshakeBody::Refuse { reason, subject } => (5, reason.code(), subject, none),
            HandshakeBody::Busy => (6, 0, 0, none),
        };
        to.u32(MAGIC)?.u8(kind)?.u8(reason)?;
        to.u8(hello.oldest)?.u8(hello.newest)?;
        to.u64(self.nonce)?.u64(self.echo)?;
        to.u32(hello.features)?.u32(hello.cookie)?;
        to.u64(hello.incarnation)?.u64(hello.session)?;
        to.u32(hello.number)?.u32(hello.psn)?;
        to.u32(hello.frame_size)?.u32(hello.pause)?;
        to.u16(hello.timeout)?
            .u16(hello.transfers)?
            .u16(hello.mtu)?;
        to.u8(hello.reads)?.u8(hello.words.flags())?;
        to.u32(subject_or_words)?.u16(hello.pkey)?.u16(0)?;
        Ok(())
    }

    /// Reads a datagram, and ignores what follows the fields of this version.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let from = &mut Reader(bytes);
        let (magic, kind, reason) = (from.u32()?, from.u8()?, from.u8()?);
        let (oldest, newest) = (from.u8()?, from.u8()?);
        let (nonce, echo) = (from.u64()?, from.u64()?);
        let hello = Hello {
            oldest,
            newest,
            features: from.u32()?,
            cookie: from.u32()?,
            incarnation: from.u64()?,
            session: from.u64()?,
            number: from.u32()?,
            psn: from.u32()?,
            frame_size: from.u32()?,
            pause: from.u32()?,
            timeout: from.u16()?,
            transfers: from.u16()?,
            mtu: from.u16()?,
            reads: from.u8()?,
            words: AtomicCaps::new(from.u8()?, from.u32()?),
            pkey: (from.u16()?, from.u16()?).0,
        };
        let body = match (magic, kind) {
            (MAGIC, 1) => HandshakeBody::Request(hello),
            (MAGIC, 2) => HandshakeBody::Reply(hello),
            (MAGIC, 3) => HandshakeBody::Confirm,
            (MAGIC, 4) => HandshakeBody::Disown,
            (MAGIC, 5) => HandshakeBody::Refuse {
                reason: Refusal::from_code(reason),
                subject: hello.words.count,
            },
            (MAGIC, 6) => HandshakeBody::Busy,
            _ => return Err(Malformed),
        };
        Ok(Self { nonce, echo, body })
    }
}
