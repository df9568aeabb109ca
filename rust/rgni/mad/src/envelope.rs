// SPDX-License-Identifier: GPL-2.0

//! The bytes of our vendor-class MADs. Numbers are big-endian.

use rgni_hal::{Address, Datagram, Destination, DATAGRAM_SIZE};

/// The size of a MAD.
pub const SIZE: usize = 256;
/// Our management class.
pub const CLASS: u8 = 0x47;
/// Its version.
pub const CLASS_VERSION: u8 = 1;
/// Locally administered, so that it is no vendor's.
pub const OUI: [u8; 3] = [0x02, 0x67, 0x6e];

/// The method that asks for a value.
pub const GET: u8 = 1;
/// The method that changes one.
pub const SET: u8 = 2;
/// The method that wants no answer.
pub const SEND: u8 = 3;
/// The answer to a Get or a Set.
pub const GET_RESPONSE: u8 = 0x81;
/// The status of an answer to a method and attribute that nobody serves.
pub const UNSUPPORTED: u16 = 0x000c;

/// The attribute of connection datagrams.
pub const CONNECTION: u16 = 0x0010;
/// Of the question whether a node lives.
pub const PING: u16 = 0x0011;
/// Of the question for its counters.
pub const INFO: u16 = 0x0012;
/// Attributes from here on are for other modules.
pub const FIRST_FREE_ATTRIBUTE: u16 = 0x0100;

const BASE_VERSION: u8 = 1;
const ENVELOPE_VERSION: u8 = 1;

const METHOD: usize = 3;
const STATUS: usize = 4;
const TID: usize = 8;
const ATTRIBUTE: usize = 16;
const RMPP: usize = 24;
const LEN: usize = 41;
const CAPACITY: usize = 42;
const FROM: usize = 44;
const TO: usize = 52;
const PAYLOAD: usize = 60;

/// The bytes that are the same in every MAD, with their offsets.
const FIXED: [(usize, &[u8]); 3] = [
    (0, &[BASE_VERSION, CLASS, CLASS_VERSION]),
    (37, &OUI),
    (40, &[ENVELOPE_VERSION]),
];
/// An RMPP header for data that is the first and last segment, with its 220 bytes.
///
/// `ib_mad` passes on no other response to a request that did not leave through QP1.
const ONLY_SEGMENT: [u8; 12] = [1, 1, 0b111, 0, 0, 0, 0, 1, 0, 0, 0, 220];

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
    field.copied().unwrap_or([0; N])
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    for (place, byte) in bytes.iter_mut().skip(at).zip(value) {
        *place = *byte;
    }
}

/// Notes in a MAD the MTU and the rate of the path that it takes, coded as in a path record.
pub fn set_path_capacity(mad: &mut [u8; SIZE], capacity: [u8; 2]) {
    put(mad, CAPACITY, &capacity);
}

/// What its sender noted there. Zeroes if nothing.
pub fn path_capacity(mad: &[u8; SIZE]) -> [u8; 2] {
    field(mad, CAPACITY)
}

/// The common header of all MADs, in wire order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MadHeader(pub [u8; 24]);

impl MadHeader {
    fn with(mut self, at: usize, value: &[u8]) -> Self {
        put(&mut self.0, at, value);
        self
    }

    /// The method.
    pub fn method(&self) -> u8 {
        u8::from_be_bytes(field(&self.0, METHOD))
    }

    /// The status.
    pub fn status(&self) -> u16 {
        u16::from_be_bytes(field(&self.0, STATUS))
    }

    /// The transaction id. Its upper half names the asker's agent.
    pub fn tid(&self) -> u64 {
        u64::from_be_bytes(field(&self.0, TID))
    }

    /// The attribute.
    pub fn attribute(&self) -> u16 {
        u16::from_be_bytes(field(&self.0, ATTRIBUTE))
    }

    /// With another method.
    pub fn with_method(self, method: u8) -> Self {
        self.with(METHOD, &[method])
    }

    /// With another status.
    pub fn with_status(self, status: u16) -> Self {
        self.with(STATUS, &status.to_be_bytes())
    }

    /// With another transaction id.
    pub fn with_tid(self, tid: u64) -> Self {
        self.with(TID, &tid.to_be_bytes())
    }

    /// With another attribute.
    pub fn with_attribute(self, attribute: u16) -> Self {
        self.with(ATTRIBUTE, &attribute.to_be_bytes())
    }

    /// Whether the sender waits for an answer.
    pub fn is_question(&self) -> bool {
        matches!(self.method(), GET | SET)
    }
}

/// A MAD of our class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadPacket {
    /// What it is about.
    pub header: MadHeader,
    /// Its two ends and its payload.
    pub datagram: Datagram,
}

impl MadPacket {
    /// Fills in the header's versions and class. `None` if the payload is too long.
    pub fn new(
        header: MadHeader,
        from: Destination,
        to: Destination,
        payload: &[u8],
    ) -> Option<Self> {
        let mut bytes = [0; DATAGRAM_SIZE];
        bytes.get_mut(..payload.len())?.copy_from_slice(payload);
        let len = payload.len().try_into().ok()?;
        Some(Self {
            header: header.with(0, &[BASE_VERSION, CLASS, CLASS_VERSION]),
            datagram: Datagram {
                from,
                to,
                len,
                bytes,
            },
        })
    }

    /// A connection datagram.
    pub fn connection(from: Destination, to: Destination, payload: &[u8]) -> Option<Self> {
        let header = MadHeader::default().with_method(SEND);
        Self::new(header.with_attribute(CONNECTION), from, to, payload)
    }

    /// Whether it is one.
    pub fn is_connection(&self) -> bool {
        (self.header.method(), self.header.attribute()) == (SEND, CONNECTION)
    }

    /// The answer to a Get or a Set. Nothing else has one, so no two nodes can bounce a MAD.
    pub fn answer(&self, status: u16, payload: &[u8]) -> Option<Self> {
        let header = self.header.with_method(GET_RESPONSE).with_status(status);
        let Datagram { from, to, .. } = self.datagram;
        Self::new(header, to, from, payload).filter(|_| self.header.is_question())
    }

    /// The wire form.
    pub fn emit(&self) -> [u8; SIZE] {
        let (mut mad, datagram) = ([0; SIZE], &self.datagram);
        put(&mut mad, 0, &self.header.0);
        for (at, bytes) in FIXED {
            put(&mut mad, at, bytes);
        }
        if self.header.method() == GET_RESPONSE {
            put(&mut mad, RMPP, &ONLY_SEGMENT);
        }
        put(&mut mad, LEN, &[datagram.len]);
        for (at, end) in [(FROM, datagram.from), (TO, datagram.to)] {
            let bits = (u64::from(end.address.0) << 32) | u64::from(end.service);
            put(&mut mad, at, &bits.to_be_bytes());
        }
        put(&mut mad, PAYLOAD, datagram.payload());
        mad
    }

    /// `None` for a MAD that is not ours, or has too long a payload.
    pub fn parse(mad: &[u8; SIZE]) -> Option<Self> {
        let end = |at| {
            let bits = u64::from_be_bytes(field(mad, at));
            Destination {
                address: Address((bits >> 32) as u32),
                service: bits as u32,
            }
        };
        for (at, bytes) in FIXED {
            mad.get(at..)?.starts_with(bytes).then_some(())?;
        }
        let payload = mad.get(PAYLOAD..)?.get(..usize::from(*mad.get(LEN)?))?;
        Self::new(MadHeader(field(mad, 0)), end(FROM), end(TO), payload)
    }
}
