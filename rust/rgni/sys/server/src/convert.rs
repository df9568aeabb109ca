// SPDX-License-Identifier: GPL-2.0

//! Between the header's types and the transport's.

use core::slice;

use kernel::prelude::*;
use rgni_base::BvecRange;
use rgni_hal::Address;
use rgni_transport::{
    AtomicRights, BulkOp, BulkTicket, Capabilities, PeerAction, PeerSnapshot, PeerStatus,
    SendOptions, SendRequest, SpareRails,
};

use crate::bindings::*;
use crate::{RawConfig, StatusPart};

static_assert!(RGNI_MAX_HEADER as usize == rgni_transport::MAX_HEADER);
static_assert!(RGNI_MAX_PAYLOAD == rgni_transport::MAX_PAYLOAD);
static_assert!(RGNI_MAX_IMMEDIATE == rgni_transport::MAX_IMMEDIATE);

const FAIL_FAST_LOCAL: u32 = RGNI_FAIL_FAST | RGNI_FAIL_FAST_LOCAL;
const FAIL_FAST_REMOTE: u32 = RGNI_FAIL_FAST | RGNI_FAIL_FAST_REMOTE;

/// A C array, which may be null if it is empty.
///
/// # Safety
///
/// `first` must be null, or point at `len` values that stay unchanged for `'a`.
unsafe fn array<'a, T>(first: *const T, len: u32) -> Result<&'a [T]> {
    match (len, first.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(EINVAL),
        // SAFETY: By the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(first, len as usize) }),
    }
}

/// # Safety
///
/// Each pointer in `config` must be null or as the header describes it, while that is borrowed.
pub(crate) unsafe fn config(config: &rgni_config) -> Result<RawConfig<'_>> {
    // SAFETY: By the caller's promise.
    let (name, device) = unsafe { (text(config.name), text(config.device)) };
    Ok(RawConfig {
        name: name.ok_or(EINVAL)?,
        ifindex: config.ifindex,
        address: Address(config.address),
        service: config.service,
        cookie: config.cookie,
        max_immediate: config.max_immediate,
        transfers: config.transfers,
        handshakes: config.handshakes,
        queue_entries: config.queue_entries,
        // SAFETY: By the caller's promise. An optional reference is laid out as a pointer, and a
        // `Cpumask` as a `struct cpumask`.
        thread_cpus: unsafe { array(config.thread_cpus.cast(), config.threads) }?,
        nice: config.nice,
        tos: config.tos,
        retry_count: config.retry_count,
        rnr_retry_count: config.rnr_retry_count,
        ack_timeout: config.ack_timeout,
        settings: config.settings,
        device,
        port: config.port,
        pkey: config.pkey,
        service_level: match config.service_level {
            0 => None,
            level => Some(level.checked_sub(RGNI_SL_SET as u8).ok_or(EINVAL)?),
        },
        atomics: capabilities(config.atomic_caps).ok_or(EINVAL)?,
        atomic_bytes: config.atomic_bytes,
    })
}

fn capabilities(bits: u32) -> Option<Capabilities> {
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

/// # Safety
///
/// `first` must be null, or a C string that stays unchanged for `'a`.
pub(crate) unsafe fn text<'a>(first: *const c_char) -> Option<&'a CStr> {
    // SAFETY: By the caller's promise.
    (!first.is_null()).then(|| unsafe { CStr::from_char_ptr(first) })
}

/// In microseconds, and never early.
pub(crate) fn deadline(nanoseconds: u64) -> u64 {
    nanoseconds.div_ceil(1000)
}

/// # Safety
///
/// The header must be null or have its stated length, while `request` is borrowed.
pub(crate) unsafe fn request(request: &rgni_request) -> Result<SendRequest<'_>> {
    let known_flags = RGNI_BULK | RGNI_CONFIRM | FAIL_FAST_LOCAL | FAIL_FAST_REMOTE;
    if request.flags & !known_flags != 0 || request.header_len > RGNI_MAX_HEADER {
        return Err(EINVAL);
    }
    Ok(SendRequest {
        peer: peer(request.peer).ok_or(EINVAL)?,
        verb: match request.op {
            RGNI_PUT => BulkOp::Put,
            RGNI_GET => BulkOp::Get,
            _ => return Err(EINVAL),
        },
        // SAFETY: By the caller's promise.
        header: unsafe { array(request.header.cast(), request.header_len) }?,
        options: SendOptions {
            bulk: request.flags & RGNI_BULK != 0,
            fail_fast: SpareRails {
                local: request.flags & FAIL_FAST_LOCAL != 0,
                remote: request.flags & FAIL_FAST_REMOTE != 0,
            },
            confirm: request.flags & RGNI_CONFIRM != 0,
        },
    })
}

/// # Safety
///
/// As for [`BvecRange::new`]. The DMA operations must be null or valid.
pub(crate) unsafe fn pages(payload: &rgni_payload) -> Result<BvecRange> {
    let rgni_payload {
        bvec,
        count,
        offset,
        len,
        device_memory,
        dma_ops,
    } = *payload;
    // SAFETY: By the caller's promise.
    let dma_ops = unsafe { dma_ops.as_ref() };
    let usable = |ops: &rgni_dma_ops| device_memory && ops.map.is_some() && ops.unmap.is_some();
    if len > RGNI_MAX_PAYLOAD || !dma_ops.map_or(true, usable) {
        return Err(EINVAL);
    }
    // SAFETY: By the caller's promise.
    unsafe { BvecRange::new(bvec, count, offset, len, device_memory) }
}

pub(crate) fn peer(address: u32) -> Option<Address> {
    (address != RGNI_ALL_PEERS).then_some(Address(address))
}

pub(crate) fn command(command: rgni_peer_command) -> Result<PeerAction> {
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

pub(crate) fn report(report: rgni_report) -> Option<StatusPart> {
    match report {
        RGNI_REPORT_STATS => Some(StatusPart::Stats),
        RGNI_REPORT_PEERS => Some(StatusPart::Peers),
        RGNI_REPORT_SESSIONS => Some(StatusPart::Sessions),
        _ => None,
    }
}

/// In a ticket's first word, above the peer's address.
const TICKET_GET: u64 = 1 << 32;

impl From<BulkTicket> for rgni_ticket {
    fn from(ticket: BulkTicket) -> Self {
        let verb = match ticket.verb {
            BulkOp::Put => 0,
            BulkOp::Get => TICKET_GET,
        };
        Self {
            opaque: [
                u64::from(ticket.peer.0) | verb,
                ticket.session,
                ticket.transfer,
            ],
        }
    }
}

pub(crate) fn ticket(ticket: &rgni_ticket) -> BulkTicket {
    let [first, session, transfer] = ticket.opaque;
    BulkTicket {
        // CAST: The address is the lower half.
        peer: Address(first as u32),
        session,
        transfer,
        verb: match first & TICKET_GET {
            0 => BulkOp::Put,
            _ => BulkOp::Get,
        },
    }
}

impl From<PeerSnapshot> for rgni_peer_info {
    fn from(peer: PeerSnapshot) -> Self {
        Self {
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
}
