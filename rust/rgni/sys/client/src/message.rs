// SPDX-License-Identifier: GPL-2.0

//! What is sent, what arrives, and how it ends.

use core::mem::size_of;

use kernel::error::to_result;
use kernel::prelude::*;
use rgni_base::loan::{DmaOps, RawPages};

use crate::bindings;

/// The direction of a message's payload, as its initiator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// To the target.
    Put,
    /// From the target.
    Get,
}

/// A message to send, without its payload.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The target.
    pub peer: u32,
    /// Which way the payload goes.
    pub op: Op,
    /// At most [`MAX_HEADER`](crate::MAX_HEADER) bytes, which are copied.
    pub header: &'a [u8],
    /// Use RDMA however small the payload is.
    pub bulk: bool,
    /// While the way to the peer is down, fail as [`Fate::NotSent`] rather than wait.
    pub fail_fast: bool,
    /// Complete an immediate message when the peer's software has it, not just its device.
    pub confirm: bool,
}

/// The faults around which the caller has another way to the peer. A message that has not left
/// then fails as [`Fate::NotSent`] rather than wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FailFast {
    /// Those of this node's port or device.
    pub local: bool,
    /// Those of the peer, or of the path.
    pub remote: bool,
}

kernel::static_assert!(size_of::<DmaOps>() == size_of::<bindings::rgni_dma_ops>());

#[inline(always)]
pub(crate) fn payload(pages: RawPages) -> bindings::rgni_payload {
    bindings::rgni_payload {
        bvec: pages.bvec,
        count: pages.count,
        offset: pages.offset,
        len: pages.len,
        device_memory: pages.device_memory,
        dma_ops: pages.dma_ops.cast(),
    }
}

impl Request<'_> {
    /// The result points to the header.
    #[inline(always)]
    pub(crate) fn to_c(self, fail_fast: FailFast, pages: RawPages) -> bindings::rgni_request {
        bindings::rgni_request {
            peer: self.peer,
            op: match self.op {
                Op::Put => bindings::RGNI_PUT,
                Op::Get => bindings::RGNI_GET,
            },
            flags: crate::flags([
                (self.bulk, bindings::RGNI_BULK),
                (self.fail_fast, bindings::RGNI_FAIL_FAST),
                (fail_fast.local, bindings::RGNI_FAIL_FAST_LOCAL),
                (fail_fast.remote, bindings::RGNI_FAIL_FAST_REMOTE),
                (self.confirm, bindings::RGNI_CONFIRM),
            ]),
            header: self.header.as_ptr().cast(),
            // The transport refuses a header that is too long before it reads any.
            header_len: self.header.len().try_into().unwrap_or(u32::MAX),
            payload: payload(pages),
        }
    }
}

/// What is known of a message that ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It arrived.
    Delivered,
    /// It surely never left, so it can be sent another way.
    NotSent,
    /// The peer saw the request and turned it down.
    Refused,
    /// The peer may have taken it.
    Unknown,
}

/// The end of a message.
#[derive(Clone, Copy)]
pub struct Completion {
    /// What became of it.
    pub fate: Fate,
    /// An error unless it was delivered.
    pub result: Result,
    /// The cause lies with this node or its link.
    pub local_fault: bool,
    /// Bytes moved, no more than the payload's.
    pub len: u32,
}

impl Completion {
    #[inline]
    pub(crate) fn from_c(raw: &bindings::rgni_completion) -> Self {
        Self {
            fate: match raw.fate {
                bindings::RGNI_DELIVERED => Fate::Delivered,
                bindings::RGNI_NOT_SENT => Fate::NotSent,
                bindings::RGNI_REFUSED => Fate::Refused,
                _ => Fate::Unknown,
            },
            result: match raw.error {
                0 => Ok(()),
                error => to_result(error),
            },
            local_fault: raw.local_fault,
            len: raw.len,
        }
    }
}

/// Why an atomic failed.
#[derive(Clone, Copy)]
pub struct AtomicFailure {
    /// `EOPNOTSUPP` if it is forbidden, `ERANGE` past the peer's words, `EAGAIN` after
    /// contention, `ECANCELED` if its queue pair failed, or as for a message.
    pub error: Error,
    /// It may have taken effect all the same.
    pub unknown: bool,
}

/// A peer's bulk request. It may go stale; one that is dropped leaves the peer to time out.
#[must_use = "the peer waits until this is accepted or refused"]
pub struct Ticket {
    pub(crate) raw: bindings::rgni_ticket,
    /// The serial number of the interface. On another, `raw` could name another request.
    pub(crate) issuer: u64,
    pub(crate) op: Op,
    pub(crate) size: u32,
}

impl Ticket {
    /// What the peer does.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The bytes that the peer has, or has room for.
    pub fn size(&self) -> u32 {
        self.size
    }
}

/// Stands for a peer's message that was copied aside. Enough of them pause the peer.
#[must_use = "it counts against the peer until it is released"]
pub struct Hold {
    pub(crate) peer: u32,
    /// The serial number of the interface.
    pub(crate) issuer: u64,
}

/// The payload of a message that arrived.
pub enum Body<'a> {
    /// It came with the header.
    Immediate(&'a [u8]),
    /// It waits for our pages.
    Bulk(Ticket),
}

/// A message that arrived.
pub struct Message<'a> {
    /// Its initiator.
    pub peer: u32,
    /// Its header.
    pub header: &'a [u8],
    /// Its payload.
    pub body: Body<'a>,
}

/// A change in the state of an interface or of a peer.
#[derive(Clone, Copy)]
pub enum Event {
    /// A session with this peer began.
    PeerUp(u32),
    /// It expired, or none could be started. With `ENETDOWN` or `ENOBUFS` this node is at fault.
    PeerDown(u32, Option<Error>),
    /// The network interface and its verbs device work again.
    LinkUp,
    /// One of them does not.
    LinkDown,
    /// The node has drained and paused.
    Quiesced,
    /// The pause is over.
    Resumed,
    /// The device failed. A reset follows.
    DeviceError(Option<Error>),
    /// All verbs objects were rebuilt.
    ResetDone,
}

impl Event {
    pub(crate) fn from_c(event: bindings::rgni_event, peer: u32, error: c_int) -> Option<Self> {
        let error = to_result(error).err();
        Some(match event {
            bindings::RGNI_PEER_UP => Self::PeerUp(peer),
            bindings::RGNI_PEER_DOWN => Self::PeerDown(peer, error),
            bindings::RGNI_LINK_UP => Self::LinkUp,
            bindings::RGNI_LINK_DOWN => Self::LinkDown,
            bindings::RGNI_QUIESCED => Self::Quiesced,
            bindings::RGNI_RESUMED => Self::Resumed,
            bindings::RGNI_DEVICE_ERROR => Self::DeviceError(error),
            bindings::RGNI_RESET_DONE => Self::ResetDone,
            _ => return None,
        })
    }
}
