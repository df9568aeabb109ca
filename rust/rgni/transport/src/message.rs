// SPDX-License-Identifier: GPL-2.0

//! Messages as the owner of a transport sees them.

use crate::{Cause, Notice};
use rgni_hal::{Address, QpId};
use rgni_util::{must, Id, Platform};
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::{Flow, FrameRecord, Records};

/// Which way a payload moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BulkOp {
    /// To the peer.
    Put,
    /// From the peer.
    Get,
}

impl From<Flow> for BulkOp {
    fn from(flow: Flow) -> Self {
        match flow {
            Flow::Put | Flow::ReversePut => Self::Put,
            Flow::Get | Flow::ReverseGet => Self::Get,
        }
    }
}

/// The faults around which the caller has another way to the peer. A message does not wait
/// for those to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpareRails {
    /// Those of our own port or device.
    pub local: bool,
    /// Those of the peer's, or of the path.
    pub remote: bool,
}

impl SpareRails {
    /// The same for all faults.
    pub fn both(fail: bool) -> Self {
        Self {
            local: fail,
            remote: fail,
        }
    }

    pub(crate) fn covers(self, cause: Cause) -> bool {
        match cause.is_local() {
            true => self.local,
            false => self.remote,
        }
    }
}

/// Choices for one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendOptions {
    /// Use RDMA however small the payload is.
    pub bulk: bool,
    /// When not to wait for a connection.
    pub fail_fast: SpareRails,
    /// Complete an immediate message only when the peer's software has it.
    ///
    /// Otherwise it completes when the peer's device has it, which takes no extra
    /// packets. The session keeps a copy to repeat either way, so such a message can
    /// only be lost together with its session.
    pub confirm: bool,
}

/// A message to send.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    /// Where to.
    pub peer: Address,
    /// Which way the payload moves.
    pub verb: BulkOp,
    /// At most [`MAX_HEADER`](crate::MAX_HEADER) bytes.
    pub header: &'a [u8],
    /// How.
    pub options: SendOptions,
}

/// How a message or an accepted transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// So many payload bytes were moved.
    Delivered(u32),
    /// An atomic took effect. A fetching one has the old value.
    Applied(Option<u64>),
    /// It surely never left this node; or it is an atomic, and surely had no effect.
    NotSent(Cause),
    /// The peer saw the request and turned it down.
    Refused,
    /// The peer may have taken it.
    Unknown(Cause),
}

/// Names a peer's bulk request. It goes stale if the request ends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BulkTicket {
    /// Who asked.
    pub peer: Address,
    /// Tells this session from the peer's others.
    pub session: u64,
    /// The peer's number for the transfer.
    pub transfer: u64,
    /// What the peer asked for. It could reuse the number for the opposite, and so write
    /// pages that were given to be read.
    pub verb: BulkOp,
}

/// A message that arrived.
#[derive(Clone, Copy, Debug)]
pub enum Incoming<'a> {
    /// It brought its payload.
    Immediate {
        /// The sender's header.
        header: &'a [u8],
        /// The payload.
        data: &'a [u8],
    },
    /// It waits to be accepted or refused.
    Bulk {
        /// The sender's header.
        header: &'a [u8],
        /// What the sender does.
        verb: BulkOp,
        /// The size of the sender's payload.
        len: u32,
        /// For the answer.
        ticket: BulkTicket,
    },
}

/// A frame of messages, on loan so that it can be read without the transport's lock.
///
/// Give it to [`Transport::recycle`](crate::Transport::recycle), or the peer runs out of credits.
pub struct Delivery<P: Platform> {
    pub(crate) address: Address,
    pub(crate) peer: Id,
    pub(crate) session: u64,
    /// Tells whether the device that lent the buffer is still ours.
    pub(crate) attachment: u64,
    pub(crate) qp: QpId,
    pub(crate) buffer: P::Buffer,
    pub(crate) len: u32,
    pub(crate) messages: u32,
}

impl<P: Platform> Delivery<P> {
    /// The sender.
    pub fn peer(&self) -> Address {
        self.address
    }

    /// The messages, in the order in which they were submitted.
    pub fn messages(&self) -> impl Iterator<Item = Incoming<'_>> {
        let frame = must!(self.buffer.get(CreditHeader::SIZE..self.len as usize));
        Records::of_frame(frame.unwrap_or_default()).filter_map(|record| match record.ok()? {
            FrameRecord::Immediate { header, data } => Some(Incoming::Immediate { header, data }),
            FrameRecord::Request {
                transfer,
                flow,
                len,
                header,
            } => Some(Incoming::Bulk {
                header,
                verb: flow.into(),
                len,
                ticket: BulkTicket {
                    peer: self.address,
                    session: self.session,
                    transfer,
                    verb: flow.into(),
                },
            }),
            _ => None,
        })
    }
}

/// Something for the owner of a transport to act on.
pub enum TransportEvent<P: Platform> {
    /// Messages arrived.
    Delivery(Delivery<P>),
    /// A message, an accepted transfer or an atomic ended. No device can reach the payload.
    Completed(P::Payload, Outcome),
    /// Something changed with a peer.
    Notice(Address, Notice),
    /// The device failed: detach it and attach another.
    DeviceFailed,
}

/// What an operator can do to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAction {
    /// List it, without connecting.
    Add,
    /// Call it now, for [`CONNECT_WAIT`](crate::CONNECT_WAIT), even with nothing to send.
    Connect,
    /// Close its session and fail what waits.
    Disconnect,
    /// The same, and forget it.
    Delete,
    /// Let the next attempt to connect start at once.
    ClearBackoff,
    /// Disconnect, and fail sends until it calls or is marked up.
    MarkDown,
    /// Undo that.
    MarkUp,
}
