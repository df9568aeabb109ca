// SPDX-License-Identifier: GPL-2.0

//! The callers' structures that hold pointers, as safe code may see them.

use core::slice;

use kernel::cpumask::Cpumask;
use kernel::prelude::*;
use rgni_base::BvecRange;

use crate::bindings::*;

/// A `struct rgni_config`. The values are the caller's, and may be out of range.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the header describes each field")]
pub struct RawConfig<'a> {
    pub name: &'a CStr,
    pub ifindex: i32,
    pub address: u32,
    pub service: u32,
    pub cookie: u32,
    pub max_immediate: u32,
    pub transfers: u32,
    pub handshakes: u32,
    pub queue_entries: u32,
    pub thread_cpus: &'a [Option<&'a Cpumask>],
    pub nice: i32,
    pub tos: i32,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: u8,
    pub settings: rgni_settings,
    pub device: Option<&'a CStr>,
    pub port: u32,
    pub pkey: u16,
    pub service_level: Option<u8>,
    pub atomic_caps: u32,
    pub atomic_bytes: u32,
}

/// A `struct rgni_request`, without its payload.
pub struct RawRequest<'a> {
    /// The target.
    pub peer: u32,
    /// Whether the payload is a sink.
    pub get: bool,
    /// Of `enum rgni_flags`, if the caller kept the rules.
    pub flags: u32,
    /// At most `RGNI_MAX_HEADER` bytes.
    pub header: &'a [u8],
}

/// What a `struct rgni_ticket` holds: the name of a peer's bulk request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawTicket {
    /// Who asked.
    pub peer: u32,
    /// Whether it asked for a source.
    pub get: bool,
    /// Comes back as it was.
    pub id: [u64; 2],
}

/// A C array, which may be null if it is empty.
///
/// # Safety
///
/// `first` must be null, or point at `len` values that stay unchanged for `'a`.
#[inline]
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
        address: config.address,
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
        atomic_caps: config.atomic_caps,
        atomic_bytes: config.atomic_bytes,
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
#[inline]
pub(crate) unsafe fn request(request: &rgni_request) -> Result<RawRequest<'_>> {
    if request.header_len > RGNI_MAX_HEADER || !matches!(request.op, RGNI_PUT | RGNI_GET) {
        return Err(EINVAL);
    }
    Ok(RawRequest {
        peer: request.peer,
        get: request.op == RGNI_GET,
        flags: request.flags,
        // SAFETY: By the caller's promise.
        header: unsafe { array(request.header.cast(), request.header_len) }?,
    })
}

/// # Safety
///
/// As for [`BvecRange::new`]. The DMA operations must be null or valid.
#[inline(always)]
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

/// In a ticket's first word, above the peer's address.
const TICKET_GET: u64 = 1 << 32;

impl RawTicket {
    #[inline]
    pub(crate) fn to_c(self) -> rgni_ticket {
        let first = u64::from(self.peer) | if self.get { TICKET_GET } else { 0 };
        let opaque = [first, self.id[0], self.id[1]];
        rgni_ticket { opaque }
    }

    pub(crate) fn from_c(ticket: &rgni_ticket) -> Self {
        let [first, id @ ..] = ticket.opaque;
        // CAST: The address is the lower half.
        let (peer, get) = (first as u32, first & TICKET_GET != 0);
        Self { peer, get, id }
    }
}
