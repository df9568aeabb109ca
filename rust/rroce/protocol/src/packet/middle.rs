// SPDX-License-Identifier: GPL-2.0

//! A short cut for what most frames of a long message are: one middle packet, or one middle record.

use super::{Header, Place, BTH, MIGRATED, RECORDS};
use crate::position::Position;
use crate::{Pieces, Psn, DEFAULT_PKEY, MULTICAST_QPN};

const WANTS_ACK: u32 = 1 << 31;

/// What such frames of one message of an RC QP have in common.
#[derive(Clone, Copy)]
pub(crate) struct Middle {
    opcode: u8,
    destination: u32,
}

/// One such frame.
pub(crate) struct MiddleFrame {
    pub(crate) start: Position,
    pub(crate) is_record: bool,
    pub(crate) wants_ack: bool,
    /// The bytes before its payload.
    pub(crate) headers: usize,
}

#[inline]
fn first_word(opcode: u8, low: u16) -> u32 {
    u32::from_be_bytes([opcode, MIGRATED, 0, 0]) | u32::from(low)
}

impl Middle {
    /// Those of a frame with one record.
    pub(crate) const RECORD_HEADERS: usize = 2 * BTH;

    /// For the message of which this is a part.
    #[inline]
    pub(crate) fn of(header: &Header) -> Self {
        let (first, last) = (false, false);
        Self {
            opcode: header.body.part(Place { first, last }).layout().0,
            destination: header.destination,
        }
    }

    /// The headers of a frame whose one record has a size, or else the BTH of a packet and zeros.
    #[inline]
    pub(crate) fn emit(self, start: Position, record: Option<u16>) -> [u8; Self::RECORD_HEADERS] {
        let (psn, mut bytes) = (start.psn.get(), [0; Self::RECORD_HEADERS]);
        let opcode = record.map_or(self.opcode, |_| RECORDS);
        let inner = record.map_or([0; 3], |size| {
            [first_word(self.opcode, size), start.offset, psn]
        });
        let outer = [first_word(opcode, DEFAULT_PKEY), self.destination, psn];
        let words = [outer[0], outer[1], outer[2], inner[0], inner[1], inner[2]];
        for (room, word) in bytes.chunks_exact_mut(4).zip(words) {
            room.copy_from_slice(&word.to_be_bytes());
        }
        bytes
    }

    /// `None` for any other frame, and for some of these. The payload is not empty.
    #[inline]
    pub(crate) fn parse(self, transport: Pieces<'_, '_>) -> Option<MiddleFrame> {
        let (bytes, size) = (
            transport.start::<{ Self::RECORD_HEADERS }>()?,
            transport.len(),
        );
        let word = |index: usize| crate::cursor::get(&bytes, index << 2).map(u32::from_be_bytes);
        let is = |word: u32, opcode, low| word | first_word(0, 0) == first_word(opcode, low);
        let suits = size > Self::RECORD_HEADERS && size % 4 == 0;
        (suits && word(1)? & MULTICAST_QPN == self.destination).then_some(())?;
        let (sequence, offset, headers) = if is(word(0)?, self.opcode, DEFAULT_PKEY) {
            (word(2)?, 0, BTH)
        } else {
            let record = u16::try_from(size.checked_sub(BTH)?).ok()?;
            (is(word(0)?, RECORDS, DEFAULT_PKEY) && is(word(3)?, self.opcode, record))
                .then_some(())?;
            (word(5)?, word(4)?, Self::RECORD_HEADERS)
        };
        Some(MiddleFrame {
            start: Position {
                psn: Psn::new(sequence),
                offset,
            },
            is_record: headers != BTH,
            wants_ack: sequence & WANTS_ACK != 0,
            headers,
        })
    }
}
