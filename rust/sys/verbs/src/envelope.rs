// SPDX-License-Identifier: GPL-2.0

//! A datagram as a vendor-class management datagram (MAD). Numbers are big-endian.
//!
//! | Byte | Size | Content                                        |
//! |------|------|------------------------------------------------|
//! | 0    | 4    | Base version, class, class version and method  |
//! | 16   | 2    | Attribute                                      |
//! | 37   | 3    | OUI                                            |
//! | 40   | 1    | Envelope version                               |
//! | 41   | 1    | Payload length                                 |
//! | 44   | 8    | Source address and service                     |
//! | 52   | 8    | Destination address and service                |
//! | 60   | 128  | Payload                                        |
//!
//! All other bytes are sent as zero and ignored on arrival.

#![forbid(unsafe_code)]

use core::ops::Range;
use rgni_hal::{Address, Datagram, Destination, DATAGRAM_SIZE};

pub(crate) const MAD_SIZE: usize = 256;
pub(crate) const CLASS: u8 = 0x47;
pub(crate) const CLASS_VERSION: u8 = 1;
pub(crate) const METHOD_SEND: u8 = 3;
/// Locally administered, so that it is no vendor's.
pub(crate) const OUI: [u8; 3] = [0x02, 0x67, 0x6e];

const BASE_VERSION: u8 = 1;
const ATTRIBUTE: u16 = 0x0010;
const ENVELOPE_VERSION: u8 = 1;

/// The bytes that are the same in every datagram, with their offsets.
const FIXED: [(usize, &[u8]); 4] = [
    (0, &[BASE_VERSION, CLASS, CLASS_VERSION, METHOD_SEND]),
    (16, &ATTRIBUTE.to_be_bytes()),
    (37, &OUI),
    (40, &[ENVELOPE_VERSION]),
];
const LEN: usize = 41;
const FROM: usize = 44;
const TO: usize = 52;
const PAYLOAD: Range<usize> = 60..60 + DATAGRAM_SIZE;

/// A datagram that carries `payload`, unless that is too long.
pub(crate) fn datagram(from: Destination, to: Destination, payload: &[u8]) -> Option<Datagram> {
    let mut bytes = [0; DATAGRAM_SIZE];
    bytes.get_mut(..payload.len())?.copy_from_slice(payload);
    Some(Datagram {
        from,
        to,
        len: payload.len().try_into().ok()?,
        bytes,
    })
}

pub(crate) fn emit(datagram: &Datagram) -> [u8; MAD_SIZE] {
    let mut mad = [0; MAD_SIZE];
    let mut put = |at: usize, bytes: &[u8]| mad[at..at + bytes.len()].copy_from_slice(bytes);
    for (at, bytes) in FIXED {
        put(at, bytes);
    }
    put(LEN, &[datagram.len]);
    for (at, end) in [(FROM, datagram.from), (TO, datagram.to)] {
        put(at, &end.address.0.to_be_bytes());
        put(at + 4, &end.service.to_be_bytes());
    }
    put(PAYLOAD.start, datagram.payload());
    mad
}

pub(crate) fn parse(mad: &[u8; MAD_SIZE]) -> Option<Datagram> {
    let word = |at: usize| u32::from_be_bytes([mad[at], mad[at + 1], mad[at + 2], mad[at + 3]]);
    let end = |at: usize| Destination {
        address: Address(word(at)),
        service: word(at + 4),
    };
    if !FIXED
        .iter()
        .all(|&(at, bytes)| mad[at..].starts_with(bytes))
    {
        return None;
    }
    datagram(end(FROM), end(TO), mad[PAYLOAD].get(..mad[LEN].into())?)
}
