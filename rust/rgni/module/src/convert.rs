// SPDX-License-Identifier: GPL-2.0

//! Between the types of `include/rgni.h` and those of the engines.
//!
//! What is out of range gets `EINVAL`.

use ::rgni_atomic::{Atomic, Cell, Invalid, Op, Type};
use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;
use rgni_hal::Address;
use rgni_server::abi::*;
use rgni_server::{ApiClient, RawRequest, RawTicket};
use rgni_transport::{
    AtomicRequest, AtomicRights, AtomicTotals, BulkOp, BulkTicket, Capabilities, Incoming,
    PeerAction, PeerSnapshot, PeerStatus, SendOptions, SendRequest, SpareRails,
};

static_assert!(RGNI_MAX_HEADER as usize == rgni_transport::MAX_HEADER);
static_assert!(RGNI_MAX_PAYLOAD == rgni_transport::MAX_PAYLOAD);
static_assert!(RGNI_MAX_IMMEDIATE == rgni_transport::MAX_IMMEDIATE);

const FAIL_FAST_LOCAL: u32 = RGNI_FAIL_FAST | RGNI_FAIL_FAST_LOCAL;
const FAIL_FAST_REMOTE: u32 = RGNI_FAIL_FAST | RGNI_FAIL_FAST_REMOTE;

/// `None` is all peers.
pub(crate) fn peer(address: u32) -> Option<Address> {
    (address != RGNI_ALL_PEERS).then_some(Address(address))
}

fn verb(get: bool) -> BulkOp {
    match get {
        true => BulkOp::Get,
        false => BulkOp::Put,
    }
}

#[inline(always)]
pub(crate) fn request<'a>(request: &RawRequest<'a>) -> Result<SendRequest<'a>> {
    let flag = |bits| request.flags & bits != 0;
    if flag(!(RGNI_BULK | RGNI_CONFIRM | FAIL_FAST_LOCAL | FAIL_FAST_REMOTE)) {
        return Err(EINVAL);
    }
    Ok(SendRequest {
        peer: peer(request.peer).ok_or(EINVAL)?,
        verb: verb(request.get),
        header: request.header,
        options: SendOptions {
            bulk: flag(RGNI_BULK),
            fail_fast: SpareRails {
                local: flag(FAIL_FAST_LOCAL),
                remote: flag(FAIL_FAST_REMOTE),
            },
            confirm: flag(RGNI_CONFIRM),
        },
    })
}

/// Shows a client a message that arrived.
#[inline(always)]
pub(crate) fn deliver(client: &ApiClient, from: Address, incoming: Incoming<'_>) {
    match incoming {
        Incoming::Immediate { header, data } => client.receive(from.0, header, data),
        Incoming::Bulk {
            header,
            len,
            ticket,
            ..
        } => {
            let (peer, get) = (ticket.peer.0, ticket.verb == BulkOp::Get);
            let id = [ticket.session, ticket.transfer];
            client.receive_request(header, len, RawTicket { peer, get, id });
        }
    }
}

pub(crate) fn ticket(ticket: RawTicket) -> BulkTicket {
    let [session, transfer] = ticket.id;
    BulkTicket {
        peer: Address(ticket.peer),
        session,
        transfer,
        verb: verb(ticket.get),
    }
}

pub(crate) fn command(command: u32) -> Result<PeerAction> {
    Ok(match command {
        RGNI_ADD_PEER => PeerAction::Add,
        RGNI_DISCONNECT => PeerAction::Disconnect,
        RGNI_DELETE_PEER => PeerAction::Delete,
        RGNI_CLEAR_BACKOFF => PeerAction::ClearBackoff,
        RGNI_MARK_DOWN => PeerAction::MarkDown,
        RGNI_MARK_UP => PeerAction::MarkUp,
        _ => return Err(EINVAL),
    })
}

pub(crate) fn peer_info(peer: PeerSnapshot) -> rgni_peer_info {
    rgni_peer_info {
        address: peer.address.0,
        state: match peer.state {
            PeerStatus::Idle => RGNI_PEER_IDLE,
            PeerStatus::Connecting => RGNI_PEER_CONNECTING,
            PeerStatus::Connected => RGNI_PEER_CONNECTED,
            PeerStatus::Suspended => RGNI_PEER_SUSPENDED,
            PeerStatus::Quiesced => RGNI_PEER_QUIESCED,
            PeerStatus::Closing => RGNI_PEER_CLOSING,
            PeerStatus::BackingOff => RGNI_PEER_BACKING_OFF,
            PeerStatus::MarkedDown => RGNI_PEER_MARKED_DOWN,
        },
        incarnation: peer.incarnation,
        sent: peer.sent,
        received: peer.received,
        queued: peer.queued,
        unacknowledged: peer.unacknowledged,
        transfers: peer.transfers,
        credits: peer.credits.into(),
    }
}

pub(crate) fn capabilities(bits: u32) -> Option<Capabilities> {
    let rights = |write, read| AtomicRights {
        write: bits & write != 0,
        read: bits & read != 0,
    };
    (bits < 2 * RGNI_CAP_REMOTE_COUNT).then_some(Capabilities {
        local: rights(RGNI_CAP_WRITE, RGNI_CAP_READ),
        remote: rights(RGNI_CAP_REMOTE_WRITE, RGNI_CAP_REMOTE_READ),
        count_remote: bits & RGNI_CAP_REMOTE_COUNT != 0,
    })
}

pub(crate) fn cell(op: u32, target: u32, fetch: bool) -> Option<Cell> {
    let (op, target) = Op::from_code(op).zip(Type::from_code(target))?;
    Some(Cell { op, target, fetch })
}

pub(crate) fn atomic(asked: &rgni_atomic) -> Result<AtomicRequest> {
    let flag = |bits| asked.flags & bits != 0;
    if flag(!(RGNI_ATOMIC_FETCH | RGNI_ATOMIC_FENCE | RGNI_ATOMIC_QUIET | RGNI_ATOMIC_FAIL_FAST)) {
        return Err(EINVAL);
    }
    let cell = cell(asked.op, asked.type_, flag(RGNI_ATOMIC_FETCH)).ok_or(EOPNOTSUPP)?;
    let atomic = Atomic::new(cell, asked.offset, [asked.operand, asked.second]);
    Ok(AtomicRequest {
        peer: peer(asked.peer).ok_or(EINVAL)?,
        atomic: atomic.map_err(|invalid| match invalid {
            Invalid::Unsupported => EOPNOTSUPP,
            Invalid::Misaligned => EINVAL,
        })?,
        fence: flag(RGNI_ATOMIC_FENCE),
        fail_fast: flag(RGNI_ATOMIC_FAIL_FAST),
    })
}

pub(crate) fn atomic_counters(sum: &AtomicTotals) -> rgni_atomic_counters {
    rgni_atomic_counters {
        writes: sum.local.writes,
        reads: sum.local.reads,
        errors: sum.errors,
        remote_writes: sum.remote.writes,
        remote_reads: sum.remote.reads,
    }
}
