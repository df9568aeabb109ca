// SPDX-License-Identifier: GPL-2.0

//! Between the types of `include/rgni_channel.h` and those of the switch.

use core::mem::transmute;

use ::rgni_mad::{envelope, MadCounters, MadFilter, MadHeader, MadKind, MadPacket, MadRecord};
use kernel::prelude::*;
use rgni_hal::{Address, Destination};

use crate::bindings::*;
use crate::convert;

static_assert!(RGNI_MAD_DATA as usize == rgni_hal::DATAGRAM_SIZE);
static_assert!(RGNI_FIRST_ATTRIBUTE == envelope::FIRST_FREE_ATTRIBUTE as u32);
static_assert!(RGNI_MAD_UNSUPPORTED == envelope::UNSUPPORTED as u32);

/// The functions that act on channels. One that does not exist gets `EBADF`.
pub trait ChannelOps {
    /// `rgni_channel_open()`.
    fn open(&self, name: &CStr, address: Address, depth: u32, reserved: u32) -> Result<u64>;
    /// `rgni_channel_close()`.
    fn close(&self, channel: u64) -> Result;
    /// Closes each channel that has a filter whose function is `gone`, and counts them.
    fn close_calling(&self, gone: &dyn Fn(usize) -> bool) -> usize;
    /// `rgni_channel_add_filter()`.
    fn add_filter(&self, channel: u64, filter: MadFilter<Admit>) -> Result<u64>;
    /// `rgni_channel_remove_filter()`.
    fn remove_filter(&self, channel: u64, filter: u64, purge: bool) -> Result;
    /// `rgni_channel_send()`. The MAD has no source yet.
    fn send(&self, channel: u64, mad: MadPacket, timeout_ms: u32) -> Result;
    /// `rgni_channel_inject()`. Likewise.
    fn inject(&self, channel: u64, mad: MadPacket) -> Result<u32>;
    /// `rgni_channel_receive()`.
    fn receive(&self, channel: u64, deadline_us: u64) -> Result<MadRecord>;
    /// `rgni_channel_counters()`.
    fn counters(&self, channel: u64) -> Result<MadCounters>;
}

/// A filter's callback. Drop it with its filter, as the header promises.
///
/// # Invariants
///
/// `function` may be called with `context`.
pub struct Admit {
    function: unsafe extern "C" fn(*mut c_void, *const rgni_record) -> bool,
    context: *mut c_void,
}

// SAFETY: The header does not say which thread calls it, so any may.
unsafe impl Send for Admit {}
// SAFETY: Likewise.
unsafe impl Sync for Admit {}

impl Admit {
    /// Asks it.
    pub fn admits(&self, found: &MadRecord) -> bool {
        // SAFETY: By the invariant. The record outlives the call.
        unsafe { (self.function)(self.context, &record(found)) }
    }

    /// The addresses of its function and its context.
    pub fn identity(&self) -> [usize; 2] {
        [self.function as usize, self.context as usize]
    }
}

fn header(header: rgni_mad_header) -> MadHeader {
    // SAFETY: It is 24 bytes of integers, which leaves no room for padding.
    MadHeader(unsafe { transmute::<rgni_mad_header, [u8; 24]>(header) })
}

/// # Safety
///
/// The callback, if any, must be callable with its context until the result is dropped.
pub(crate) unsafe fn filter(asked: &rgni_filter) -> Result<MadFilter<Admit>> {
    let flag = |bit| asked.flags & bit != 0;
    if flag(!(RGNI_FILTER_DEVICE | RGNI_FILTER_PORT | RGNI_FILTER_QP | RGNI_FILTER_ONCE)) {
        return Err(EINVAL);
    }
    let context = asked.context;
    Ok(MadFilter {
        value: header(asked.value),
        mask: header(asked.mask),
        kind: match asked.kind {
            RGNI_RECORD_ANY => None,
            RGNI_RECORD_EXTERNAL => Some(MadKind::External),
            RGNI_RECORD_INTERNAL => Some(MadKind::Internal),
            RGNI_RECORD_ERROR => Some(MadKind::Error),
            _ => return Err(EINVAL),
        },
        device: flag(RGNI_FILTER_DEVICE).then_some(asked.device),
        port: flag(RGNI_FILTER_PORT).then_some(asked.port),
        qp_id: flag(RGNI_FILTER_QP).then_some(asked.qp),
        // INVARIANT: By the caller's promise.
        veto: asked.admit.map(|function| Admit { function, context }),
        once: flag(RGNI_FILTER_ONCE),
    })
}

pub(crate) fn mad(asked: &rgni_mad) -> Result<MadPacket> {
    let header = header(asked.header);
    let known =
        header.is_question() || [envelope::SEND, envelope::GET_RESPONSE].contains(&header.method());
    if !known || header.attribute() < envelope::FIRST_FREE_ATTRIBUTE {
        return Err(EINVAL);
    }
    let to = Destination {
        address: convert::peer(asked.destination).ok_or(EINVAL)?,
        service: 0,
    };
    let payload = asked.data.get(..asked.len as usize).ok_or(EINVAL)?;
    MadPacket::new(header, Destination::default(), to, payload).ok_or(EINVAL)
}

pub(crate) fn record(record: &MadRecord) -> rgni_record {
    let datagram = &record.mad.datagram;
    rgni_record {
        kind: match record.kind {
            MadKind::External => RGNI_RECORD_EXTERNAL,
            MadKind::Internal => RGNI_RECORD_INTERNAL,
            MadKind::Error => RGNI_RECORD_ERROR,
        },
        device: record.place.device,
        port: record.place.port,
        mad: rgni_mad {
            // SAFETY: Any bytes are a header, which has only integers.
            header: unsafe { transmute::<[u8; 24], rgni_mad_header>(record.mad.header.0) },
            source: datagram.from.address.0,
            destination: datagram.to.address.0,
            len: datagram.len.into(),
            data: datagram.bytes,
        },
    }
}
