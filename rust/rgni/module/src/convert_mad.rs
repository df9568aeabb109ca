// SPDX-License-Identifier: GPL-2.0

//! Between the types of `include/rgni_channel.h` and those of the MAD engine.

use ::rgni_mad::{envelope, MadCounters, MadFilter, MadHeader, MadKind, MadPacket, MadRecord};
use kernel::prelude::*;
use rgni_hal::Destination;
use rgni_server::abi::*;
use rgni_server::{Admit, RawFilter};

use crate::convert;

static_assert!(RGNI_MAD_DATA as usize == rgni_hal::DATAGRAM_SIZE);
static_assert!(RGNI_FIRST_ATTRIBUTE == envelope::FIRST_FREE_ATTRIBUTE as u32);
static_assert!(RGNI_MAD_UNSUPPORTED == envelope::UNSUPPORTED as u32);

const DEFAULT_DEPTH: u32 = 512;

/// A channel's depth and its reserved buffers, where zero asks for the default.
pub(crate) fn depths(depth: u32, reserved: u32) -> Result<(u32, u32)> {
    let or = |value, default| if value == 0 { default } else { value };
    match or(depth, DEFAULT_DEPTH) {
        depth @ ..=RGNI_MAX_CHANNEL_DEPTH => Ok((depth, or(reserved, depth))),
        _ => Err(EINVAL),
    }
}

fn header(header: rgni_mad_header) -> MadHeader {
    MadHeader(header.to_bytes())
}

pub(crate) fn filter(asked: RawFilter) -> Result<MadFilter<Admit>> {
    let flag = |bit| asked.flags & bit != 0;
    if flag(!(RGNI_FILTER_DEVICE | RGNI_FILTER_PORT | RGNI_FILTER_QP | RGNI_FILTER_ONCE)) {
        return Err(EINVAL);
    }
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
        veto: asked.admit,
        once: flag(RGNI_FILTER_ONCE),
    })
}

/// The MAD has no source yet.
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
            header: rgni_mad_header::from_bytes(record.mad.header.0),
            source: datagram.from.address.0,
            destination: datagram.to.address.0,
            len: datagram.len.into(),
            data: datagram.bytes,
        },
    }
}

pub(crate) fn counters(counters: MadCounters) -> rgni_channel_counters {
    rgni_channel_counters {
        matched: counters.matched,
        queued: counters.queued,
        overflowed: counters.overflowed,
        no_buffer: counters.no_buffer,
        waiting: counters.waiting,
        high_water: counters.high_water,
    }
}
