// SPDX-License-Identifier: GPL-2.0

//! Frames: a header and any number of records, in one short message.

use crate::checksum::Sum;
use crate::cursor::{flag, padded, Reader, Writer};
use crate::{Malformed, NoRoom};
use rgni_util::{add, sub};

/// The start of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameHeader {
    /// The agreed protocol version.
    pub version: u8,
    /// The frame was made for an earlier connection, so its offers and reports are void.
    pub repeated: bool,
    /// The sender waits for an acknowledgement.
    pub ack_now: bool,
    /// The session ends here.
    pub close: bool,
    /// The checksum covers immediate data too.
    pub sums_data: bool,
    /// The pause is no quiesce: the sender holds too many of the receiver's messages.
    pub congested: bool,
    /// The checksum, or zero.
    pub checksum: u16,
    /// The low bits of the receiver's nonce for this connection.
    pub conn: u32,
    /// The frame's number in the session, from one; zero if it need not survive the connection.
    pub sequence: u64,
    /// The number of the last frame that the sender has taken in.
    pub ack: u64,
    /// The milliseconds for which the sender may stay quiesced, or zero.
    pub pause: u32,
    /// The sender's time-out in seconds.
    pub timeout: u16,
}

impl FrameHeader {
    /// Its size on the wire.
    pub const SIZE: usize = 32;

    const REPEATED: u8 = 1;
    const ACK_NOW: u8 = 2;
    const CLOSE: u8 = 4;
    const SUMS_DATA: u8 = 8;
    const CONGESTED: u8 = 16;

    /// Writes the start of `frame`.
    #[inline]
    pub fn emit(&self, frame: &mut [u8]) -> Result<(), NoRoom> {
        let flags = flag(self.repeated, Self::REPEATED)
            | flag(self.ack_now, Self::ACK_NOW)
            | flag(self.close, Self::CLOSE)
            | flag(self.sums_data, Self::SUMS_DATA)
            | flag(self.congested, Self::CONGESTED);
        let to = &mut Writer(frame.get_mut(..Self::SIZE).ok_or(NoRoom)?);
        to.u8(self.version)?.u8(flags)?.u16(self.checksum)?;
        to.u32(self.conn)?.u64(self.sequence)?.u64(self.ack)?;
        to.u32(self.pause)?.u16(self.timeout)?.u16(0)?;
        Ok(())
    }

    /// Reads the start of `frame`.
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<Self, Malformed> {
        let from = &mut Reader(frame.get(..Self::SIZE).ok_or(Malformed)?);
        let (version, flags) = (from.u8()?, from.u8()?);
        Ok(Self {
            version,
            repeated: flags & Self::REPEATED != 0,
            ack_now: flags & Self::ACK_NOW != 0,
            close: flags & Self::CLOSE != 0,
            sums_data: flags & Self::SUMS_DATA != 0,
            congested: flags & Self::CONGESTED != 0,
            checksum: from.u16()?,
            conn: from.u32()?,
            sequence: from.u64()?,
            ack: from.u64()?,
            pause: from.u32()?,
            timeout: from.u16()?,
        })
    }
}

/// The checksum of a frame without its checksum field, and without immediate data
/// unless `sums_data`.
pub fn checksum(frame: &[u8], sums_data: bool) -> u16 {
    let mut sum = Sum::default();
    sum.add(frame.get(..2).unwrap_or_default());
    sum.add(frame.get(4..FrameHeader::SIZE).unwrap_or_default());
    let mut records = Records::of_frame(frame);
    loop {
        let rest = records.0 .0;
        let covered = match records.next() {
            None => return sum.finish(),
            Some(Ok(FrameRecord::Immediate { header, .. })) if !sums_data => {
                immediate_size(header.len(), 0)
            }
            Some(_) => sub!(rest.len(), records.0 .0.len()),
        };
        sum.add(rest.get(..covered).unwrap_or_default());
    }
}

/// Who moves a bulk payload, and which way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The initiator writes.
    Put = 0,
    /// The responder writes.
    Get = 1,
    /// The responder reads.
    ReversePut = 2,
    /// The initiator reads.
    ReverseGet = 3,
}

impl Flow {
    /// Whether the bytes start at the initiator.
    pub fn initiator_is_source(self) -> bool {
        matches!(self, Self::Put | Self::ReversePut)
    }

    /// Whether the initiator is the side that offers keys.
    pub fn initiator_offers(self) -> bool {
        matches!(self, Self::Get | Self::ReversePut)
    }
}

/// Names a transfer from the point of view of a record's sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId {
    /// The initiator's number for it.
    pub number: u64,
    /// The sender is the initiator.
    pub initiator: bool,
}

/// A key for one piece of a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Where the piece starts in the payload.
    pub offset: u32,
    /// Its size.
    pub len: u32,
    /// Its remote address.
    pub address: u64,
    /// The key.
    pub key: u32,
    /// The report should carry a checksum.
    pub wants_checksum: bool,
}

/// Says that the start of an offered piece was moved. The key is used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceReport {
    /// As in the offer.
    pub offset: u32,
    /// How many bytes.
    pub len: u32,
    /// Their checksum, or zero.
    pub checksum: u16,
    /// The sender's payload ends here.
    pub last: bool,
}

/// How a transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// So many bytes were moved.
    Moved(u32),
    /// The responder did not want it.
    Declined,
    /// A piece failed its checksum.
    Corrupt,
    /// The sender gave up.
    Aborted,
}

/// An atomic for the receiver's CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errand {
    /// The number of the operation.
    pub op: u8,
    /// The number of the type.
    pub target: u8,
    /// The answer is to hold the old value.
    pub fetch: bool,
    /// Where in the receiver's words, in bytes.
    pub offset: u32,
    /// With what.
    pub operands: [u64; 2],
}

/// What became of an errand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrandResult {
    /// It took effect. This is the old value, or zero.
    Applied(u64),
    /// It is not allowed, and had no effect.
    Forbidden,
    /// The word kept changing, and it had no effect.
    Contended,
}

/// One entry of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameRecord<'a> {
    /// A message with its payload.
    Immediate {
        /// The application's header.
        header: &'a [u8],
        /// The payload.
        data: &'a [u8],
    },
    /// A message whose payload moves by RDMA.
    Request {
        /// The initiator's number for the transfer.
        transfer: u64,
        /// Who moves it.
        flow: Flow,
        /// The size of the initiator's payload.
        len: u32,
        /// The application's header.
        header: &'a [u8],
    },
    /// Good on this connection only.
    Offer(TransferId, Offer),
    /// Good on this connection only.
    Report(TransferId, PieceReport),
    /// The end of a transfer.
    Finish(TransferId, Verdict),
    /// Opens the sender's words to atomic verbs, on this connection only.
    Words {
        /// The remote address of the first.
        address: u64,
        /// The key.
        key: u32,
    },
    /// With the sender's number for it.
    Errand(u64, Errand),
    /// With the errand's number.
    Answer(u64, ErrandResult),
    /// An atomic verb of the sender's has taken effect.
    Count {
        /// It was of a fetching form.
        fetched: bool,
    },
}

const IMMEDIATE: u8 = 1;
const REQUEST: u8 = 2;
const OFFER: u8 = 3;
const REPORT: u8 = 4;
const FINISH: u8 = 5;
const WORDS: u8 = 6;
const ERRAND: u8 = 7;
const ANSWER: u8 = 8;
const COUNT: u8 = 9;

const INITIATOR: u8 = 1;
const WANTS_CHECKSUM: u8 = 2;
const LAST: u8 = 2;
const FETCH: u8 = 1;

/// The size of the largest record that has no header or data: an offer or an errand.
pub const CONTROL_SIZE: usize = 32;

/// The size of an immediate record.
#[inline]
pub const fn immediate_size(header: usize, data: usize) -> usize {
    padded(header)
        .saturating_add(padded(data))
        .saturating_add(8)
}

/// The size of a request record.
#[inline]
pub const fn request_size(header: usize) -> usize {
    padded(header).saturating_add(16)
}

impl FrameRecord<'_> {
    /// Whether it must arrive exactly once, and so needs a numbered frame.
    #[inline]
    pub fn is_numbered(&self) -> bool {
        !matches!(
            self,
            Self::Offer(..) | Self::Report(..) | Self::Words { .. }
        )
    }
}

/// The records of a frame. They end at the first error.
#[derive(Clone)]
pub struct Records<'a>(Reader<'a>);

impl<'a> Records<'a> {
    /// The records behind the header of `frame`.
    #[inline]
    pub fn of_frame(frame: &'a [u8]) -> Self {
        Self(Reader(frame.get(FrameHeader::SIZE..).unwrap_or_default()))
    }

    #[inline]
    fn parse(&mut self) -> Result<FrameRecord<'a>, Malformed> {
        let from = &mut self.0;
        let head = &mut Reader(from.padded(8)?);
        let (kind, flags, short, len) = (head.u8()?, head.u8()?, head.u16()?, head.u32()?);
        if kind == IMMEDIATE {
            return Ok(FrameRecord::Immediate {
                header: from.padded(short.into())?,
                data: from.padded(len as usize)?,
            });
        }
        self.parse_control(kind, flags, short, len)
    }

    /// Apart, so that the code for an immediate record is small enough to inline.
    fn parse_control(
        &mut self,
        kind: u8,
        flags: u8,
        short: u16,
        len: u32,
    ) -> Result<FrameRecord<'a>, Malformed> {
        let from = &mut self.0;
        let id = TransferId {
            number: from.u64()?,
            initiator: flags & INITIATOR != 0,
        };
        Ok(match kind {
            REQUEST => FrameRecord::Request {
                transfer: id.number,
                flow: *[Flow::Put, Flow::Get, Flow::ReversePut, Flow::ReverseGet]
                    .get(usize::from(flags))
                    .ok_or(Malformed)?,
                len,
                header: from.padded(short.into())?,
            },
            OFFER => FrameRecord::Offer(
                id,
                Offer {
                    address: from.u64()?,
                    key: from.u32()?,
                    offset: from.u32()?,
                    len,
                    wants_checksum: flags & WANTS_CHECKSUM != 0,
                },
            ),
            REPORT => FrameRecord::Report(
                id,
                PieceReport {
                    offset: (from.u32()?, from.u32()?).0,
                    len,
                    checksum: short,
                    last: flags & LAST != 0,
                },
            ),
            FINISH => FrameRecord::Finish(
                id,
                match short {
                    0 => Verdict::Moved(len),
                    1 => Verdict::Declined,
                    2 => Verdict::Corrupt,
                    _ => Verdict::Aborted,
                },
            ),
            WORDS => FrameRecord::Words {
                address: id.number,
                key: len,
            },
            ERRAND => FrameRecord::Errand(
                id.number,
                Errand {
                    op: short as u8,
                    target: (short >> 8) as u8,
                    fetch: flags & FETCH != 0,
                    offset: len,
                    operands: [from.u64()?, from.u64()?],
                },
            ),
            ANSWER => FrameRecord::Answer(
                id.number,
                match (short, from.u64()?) {
                    (0, old) => ErrandResult::Applied(old),
                    (2, _) => ErrandResult::Contended,
                    _ => ErrandResult::Forbidden,
                },
            ),
            COUNT => FrameRecord::Count {
                fetched: flags & FETCH != 0,
            },
            _ => return Err(Malformed),
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<FrameRecord<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0 .0.is_empty() {
            return None;
        }
        Some(self.parse().inspect_err(|_| self.0 .0 = &[]))
    }
}

/// Appends records to a frame, whose header is written last.
pub struct Builder<'a> {
    frame: &'a mut [u8],
    len: usize,
    numbered: bool,
}

impl<'a> Builder<'a> {
    /// Starts a frame that may fill `frame`.
    #[inline]
    pub fn new(frame: &'a mut [u8]) -> Self {
        Self {
            frame,
            len: FrameHeader::SIZE,
            numbered: false,
        }
    }

    /// The size of the frame so far.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The room that is left.
    #[inline]
    pub fn room(&self) -> usize {
        self.frame.len().saturating_sub(self.len)
    }

    /// Whether any record needs the frame to be numbered.
    pub fn is_numbered(&self) -> bool {
        self.numbered
    }

    /// Appends an immediate record whose `len` bytes of data `fill` supplies.
    /// If that fails, nothing is appended.
    #[inline(always)]
    pub fn immediate<E>(
        &mut self,
        header: &[u8],
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Result<(), E>, NoRoom> {
        let to = &mut Writer(self.frame.get_mut(self.len..).ok_or(NoRoom)?);
        let head = &mut Writer(to.padded(8)?);
        head.u8(IMMEDIATE)?.u8(0)?.u16(narrow(header.len())?)?;
        head.u32(narrow(len)?)?;
        to.padded(header.len())?.copy_from_slice(header);
        let filled = fill(to.padded(len)?);
        if filled.is_ok() {
            self.len = add!(self.len, immediate_size(header.len(), len));
            self.numbered = true;
        }
        Ok(filled)
    }

    /// Appends a record.
    pub fn push(&mut self, record: &FrameRecord<'_>) -> Result<(), NoRoom> {
        let to = &mut Writer(self.frame.get_mut(self.len..).ok_or(NoRoom)?);
        let role = |id: TransferId| flag(id.initiator, INITIATOR);
        match *record {
            FrameRecord::Immediate { header, data } => {
                return self.immediate(header, data.len(), |room| {
                    room.copy_from_slice(data);
                    Ok(())
                })?;
            }
            FrameRecord::Request {
                transfer,
                flow,
                len,
                header,
            } => {
                to.u8(REQUEST)?.u8(flow as u8)?.u16(narrow(header.len())?)?;
                to.u32(len)?.u64(transfer)?;
                to.padded(header.len())?.copy_from_slice(header);
            }
            FrameRecord::Offer(id, offer) => {
                let flags = role(id) | flag(offer.wants_checksum, WANTS_CHECKSUM);
                to.u8(OFFER)?.u8(flags)?.u16(0)?.u32(offer.len)?;
                to.u64(id.number)?.u64(offer.address)?;
                to.u32(offer.key)?.u32(offer.offset)?;
            }
            FrameRecord::Report(id, report) => {
                let flags = role(id) | flag(report.last, LAST);
                to.u8(REPORT)?.u8(flags)?.u16(report.checksum)?;
                to.u32(report.len)?.u64(id.number)?;
                to.u32(report.offset)?.u32(0)?;
            }
            FrameRecord::Finish(id, verdict) => {
                let (status, len) = match verdict {
                    Verdict::Moved(len) => (0, len),
                    Verdict::Declined => (1, 0),
                    Verdict::Corrupt => (2, 0),
                    Verdict::Aborted => (3, 0),
                };
                to.u8(FINISH)?.u8(role(id))?.u16(status)?;
                to.u32(len)?.u64(id.number)?;
            }
            FrameRecord::Words { address, key } => {
                to.u8(WORDS)?.u8(0)?.u16(0)?.u32(key)?.u64(address)?;
            }
            FrameRecord::Errand(number, errand) => {
                let [operand, second] = errand.operands;
                to.u8(ERRAND)?.u8(flag(errand.fetch, FETCH))?;
                to.u8(errand.op)?.u8(errand.target)?.u32(errand.offset)?;
                to.u64(number)?.u64(operand)?.u64(second)?;
            }
            FrameRecord::Answer(number, answer) => {
                let (status, old) = match answer {
                    ErrandResult::Applied(old) => (0, old),
                    ErrandResult::Forbidden => (1, 0),
                    ErrandResult::Contended => (2, 0),
                };
                to.u8(ANSWER)?.u8(0)?.u16(status)?.u32(0)?;
                to.u64(number)?.u64(old)?;
            }
            FrameRecord::Count { fetched } => {
                to.u8(COUNT)?.u8(flag(fetched, FETCH))?.u16(0)?;
                to.u32(0)?.u64(0)?;
            }
        }
        let left = to.0.len();
        self.len = sub!(self.frame.len(), left);
        self.numbered |= record.is_numbered();
        Ok(())
    }
}

fn narrow<T: TryFrom<usize>>(len: usize) -> Result<T, NoRoom> {
    len.try_into().map_err(|_| NoRoom)
}
