// SPDX-License-Identifier: GPL-2.0

//! What two rroce ends may do beyond RoCEv2, and the formats of that.
//!
//! `Documentation/provider-extensions.md` describes both.

use crate::cursor::{get, put};
use crate::packet::{Body, Header, BTH};
use crate::{Pieces, Psn, QpType, DEFAULT_PKEY, GSI_QPN, MULTICAST_QPN};

/// The most bytes between the UDP header and the ICRC of a frame of records.
pub const LARGEST_FRAME: usize = 9216;
/// The most blocks in a SACK.
pub(crate) const SACK_BLOCKS: usize = 16;

/// A set of extensions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions(pub u8);

impl Extensions {
    /// Plain RoCEv2.
    pub const NONE: Self = Self(0);
    /// Frames are filled up to the link's MTU, with any part of any number of messages.
    pub const FULL_FRAMES: Self = Self(1);
    /// An ACK may wait for the reply to its message, and share a frame with that.
    pub const ACK_IN_REPLY: Self = Self(2);
    /// The responder says which packets it has kept behind a gap.
    pub const SELECTIVE_REPEAT: Self = Self(4);
    /// All that this version knows.
    pub const ALL: Self = Self(7);

    /// Whether it has any of `others`.
    #[inline]
    pub const fn has(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }
}

/// Towards whom a network device may cut a run into packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uso {
    /// Nobody.
    Never,
    /// A peer that has agreed to an extension, and so answers probes.
    Agreed,
    /// Any peer.
    Always,
}

/// The management datagram in which one QP offers extensions to its peer, or that answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// It is a `GetResp`, and not a `Get`.
    pub is_answer: bool,
    /// The QP that it comes from.
    pub from: u32,
    /// The one that it is for.
    pub to: u32,
    /// All that the sender takes. None if it does not know the offer, or its version.
    pub extensions: Extensions,
}

impl Offer {
    /// The size of every management datagram.
    pub const SIZE: usize = 256;

    const QKEY: u32 = 0x8001_0000;
    /// The base version, a vendor's class and its version.
    const CLASS: [u8; 3] = [1, 0x48, 1];
    const GET: u8 = 0x01;
    const GET_RESPONSE: u8 = 0x81;
    const ATTRIBUTE: [u8; 2] = [0, 0x10];
    /// Locally administered.
    const OUI: [u8; 3] = [0x02, 0x67, 0x6e];
    const VERSION: u8 = 1;

    /// The headers of its packet.
    pub const HEADER: Header = Header {
        qp_type: QpType::Ud,
        solicited: false,
        partition: DEFAULT_PKEY,
        destination: GSI_QPN,
        wants_ack: false,
        psn: Psn::new(0),
        body: Body::Datagram {
            qkey: Self::QKEY,
            source: GSI_QPN,
            immediate: None,
        },
    };

    /// The offer in what lies between a UDP header and an ICRC, if that is one.
    pub(crate) fn find(transport: Pieces<'_, '_>) -> Option<Self> {
        let (header, payload) = Header::parse(transport)?;
        Self::parse(&header, payload)
    }

    /// The offer in a packet, if that is one.
    #[inline(never)]
    pub fn parse(header: &Header, payload: Pieces<'_, '_>) -> Option<Self> {
        let is_mad = header.destination == GSI_QPN
            && matches!(header.body, Body::Datagram { qkey, .. } if qkey == Self::QKEY);
        let mut mad = [0; 42];
        (is_mad && payload.len() == Self::SIZE).then(|| payload.copy_to(0, &mut mad))??;
        let is_ours = get(&mad, 0) == Some(Self::CLASS)
            && get(&mad, 16) == Some(Self::ATTRIBUTE)
            && get(&mad, 37) == Some(Self::OUI);
        let is_answer = mad[3] == Self::GET_RESPONSE;
        (is_ours && (is_answer || mad[3] == Self::GET)).then_some(())?;
        // Any other node sends the transaction's ID back, with a status that is not zero.
        let qpn = |at| get(&mad, at).map(|word| u32::from_be_bytes(word) & MULTICAST_QPN);
        let (asker, asked) = (qpn(8)?, qpn(12)?);
        let (from, to) = if is_answer {
            (asked, asker)
        } else {
            (asker, asked)
        };
        let is_known = get(&mad, 4) == Some([0, 0]) && mad[40] == Self::VERSION;
        Some(Self {
            is_answer,
            from,
            to,
            extensions: Extensions(if is_known { mad[41] } else { 0 }),
        })
    }

    /// Its packet's payload.
    pub fn emit(&self) -> Option<[u8; Self::SIZE]> {
        let (method, asker, asked) = match self.is_answer {
            true => (Self::GET_RESPONSE, self.to, self.from),
            false => (Self::GET, self.from, self.to),
        };
        let mut mad = [0; Self::SIZE];
        let room = &mut mad.as_mut_slice();
        put(room, Self::CLASS)?;
        put(room, [method, 0, 0, 0, 0])?;
        put(room, asker.to_be_bytes())?;
        put(room, asked.to_be_bytes())?;
        put(room, Self::ATTRIBUTE)?;
        put(room, [0; 19])?;
        put(room, Self::OUI)?;
        put(room, [Self::VERSION, self.extensions.0])?;
        Some(mad)
    }
}

/// A packet inside a frame of records. Its BTH has its size in place of the P_Key, and its offset
/// in place of the QP.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a, 'list> {
    /// With the P_Key and the QP of its frame.
    pub header: Header,
    /// The bytes of the packet at its PSN that lie before its payload.
    pub offset: u32,
    /// It may end anywhere, also in a later packet.
    pub payload: Pieces<'a, 'list>,
}

impl<'a, 'list> Record<'a, 'list> {
    /// What stands before a record with that payload.
    #[inline]
    pub fn header(header: &Header, offset: u32, payload: usize) -> Option<Header> {
        Some(Header {
            partition: header.size(payload).try_into().ok()?,
            destination: offset,
            ..*header
        })
    }

    /// Takes the next record off the payload of a frame. `Some(None)` if only padding is left.
    #[inline]
    pub fn next(frame: &Header, rest: &mut Pieces<'a, 'list>) -> Option<Option<Self>> {
        let size = match rest.start() {
            None | Some([_, _, 0, 0]) => return Some(None),
            Some([_, _, high, low]) => usize::from(u16::from_be_bytes([high, low])),
        };
        let (mut header, payload) = Header::parse(rest.take(size.max(BTH))?)?;
        *rest = rest.skip(size)?;
        let offset = core::mem::replace(&mut header.destination, frame.destination);
        header.partition = frame.partition;
        let suits = size >= BTH && header.qp_type == QpType::Rc && header.body != Body::Records;
        (suits && (offset == 0 || header.body.place().is_some())).then_some(Some(Self {
            header,
            offset,
            payload,
        }))
    }
}
