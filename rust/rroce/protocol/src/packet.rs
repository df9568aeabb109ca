// SPDX-License-Identifier: GPL-2.0

//! The transport headers: the BTH, and those that its opcode calls for.

mod middle;

pub(crate) use middle::Middle;

use crate::cursor::{put, take, Room};
use crate::{Atomic, Extra, Pieces, Psn, QpType, RemoteAddr, MULTICAST_QPN};
use rgni_util::add;

pub(crate) const BTH: usize = 12;
/// The BTH and an atomic's.
pub const LONGEST_HEADERS: usize = BTH + 28;
const CONGESTION_NOTIFICATION: u8 = 0x81;
/// From here on the opcodes are a manufacturer's own.
const RECORDS: u8 = 0xc0;
const SACK: u8 = 0xc1;
const PROBE: u8 = 0xc2;
const PROBE_ANSWER: u8 = 0xc3;
/// With no alternate path, a QP is always in the migrated state.
const MIGRATED: u8 = 0x40;
/// The syndrome of an ACK that says nothing about credits.
const NO_CREDITS: u8 = 0x1f;

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// None came before it.
    pub first: bool,
    /// None follows.
    pub last: bool,
}

impl Place {
    /// The whole of a message.
    pub const ONLY: Self = Self {
        first: true,
        last: true,
    };
}

/// A range of the responder's memory: the RETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    /// Its start.
    pub remote: RemoteAddr,
    /// Its size.
    pub length: u32,
}

/// What an acknowledgement says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// All up to this packet was executed.
    Ack,
    /// This packet found no receive. The code says how long to wait.
    NotReady(u8),
    /// This packet is missing.
    Gap,
    /// This packet broke the protocol.
    InvalidRequest,
    /// This packet's key did not allow it.
    AccessViolation,
    /// The responder failed at this packet.
    Failed,
}

impl Syndrome {
    fn parse(byte: u8) -> Option<Self> {
        Some(match byte {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::NotReady(byte & 0x1f),
            0x60 => Self::Gap,
            0x61 => Self::InvalidRequest,
            0x62 => Self::AccessViolation,
            0x63 => Self::Failed,
            _ => return None,
        })
    }

    fn byte(self) -> u8 {
        match self {
            Self::Ack => NO_CREDITS,
            Self::NotReady(code) => 0x20 | code & 0x1f,
            Self::Gap => 0x60,
            Self::InvalidRequest => 0x61,
            Self::AccessViolation => 0x62,
            Self::Failed => 0x63,
        }
    }
}

/// A packet's meaning, with its extension headers. `messages` is the responder's MSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Body {
    /// The extra counts only in the last packet.
    Send {
        place: Place,
        extra: Extra,
    },
    /// The first packet has the range, and only the last can have an immediate.
    Write {
        range: Option<Range>,
        last: bool,
        immediate: Option<[u8; 4]>,
    },
    Read(Range),
    Atomic(RemoteAddr, Atomic),
    AtomicWrite(Range),
    Flush {
        range: Range,
        selector: u8,
    },
    ReadResponse {
        place: Place,
        messages: u32,
    },
    Acknowledge {
        syndrome: Syndrome,
        messages: u32,
    },
    AtomicResponse {
        original: u64,
        messages: u32,
    },
    Datagram {
        qkey: u32,
        source: u32,
        immediate: Option<[u8; 4]>,
    },
    /// The CNP: packets of the receiver's were marked on their way.
    Congestion,
    /// An extension: the payload is a list of records.
    Records,
    /// Only as a record: a NAK for a gap, whose payload says what was kept behind that.
    Sack,
    /// Only as a record: it tries a kind of frame on the path, which its PSN describes.
    Probe,
    /// Only as a record: the PSN describes the probes that have come.
    ProbeAnswer,
}

/// All of a packet's transport headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The service that the opcode belongs to.
    pub qp_type: QpType,
    /// The receiver is to get an event.
    pub solicited: bool,
    /// The P_Key.
    pub partition: u16,
    /// The QP that it goes to.
    pub destination: u32,
    /// The sender wants an acknowledgement.
    pub wants_ack: bool,
    /// Its number.
    pub psn: Psn,
    /// The rest.
    pub body: Body,
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}

fn take_remote(bytes: &mut &[u8]) -> Option<RemoteAddr> {
    let (address, key) = (take_u64(bytes)?, take_u32(bytes)?);
    Some(RemoteAddr { address, key })
}

fn take_range(bytes: &mut &[u8]) -> Option<Range> {
    let (remote, length) = (take_remote(bytes)?, take_u32(bytes)?);
    Some(Range { remote, length })
}

fn take_aeth(bytes: &mut &[u8]) -> Option<(Syndrome, u32)> {
    let word = take_u32(bytes)?;
    Some((Syndrome::parse((word >> 24) as u8)?, word & MULTICAST_QPN))
}

/// The AETH of a response that carries a result, which can only be an ACK.
fn take_messages(bytes: &mut &[u8]) -> Option<u32> {
    let (syndrome, messages) = take_aeth(bytes)?;
    (syndrome == Syndrome::Ack).then_some(messages)
}

/// Sends and writes each have six opcodes: first, middle, last, last with immediate, only, and
/// only with immediate.
fn place_of(step: u8) -> (Place, bool) {
    let first = matches!(step, 0 | 4 | 5);
    (
        Place {
            first,
            last: step >= 2,
        },
        matches!(step, 3 | 5),
    )
}

fn step_of(place: Place, immediate: bool) -> u8 {
    match (place.first, place.last) {
        (true, false) => 0,
        (false, false) => 1,
        (false, true) => 2 | u8::from(immediate),
        (true, true) => 4 | u8::from(immediate),
    }
}

fn take_if<T>(present: bool, take: impl FnOnce() -> Option<T>) -> Option<Option<T>> {
    if present {
        take().map(Some)
    } else {
        Some(None)
    }
}

impl Body {
    #[inline]
    fn parse(qp_type: QpType, code: u8, bytes: &mut &[u8]) -> Option<Self> {
        Some(match (qp_type, code) {
            (QpType::Ud, 4 | 5) => Self::Datagram {
                qkey: take_u32(bytes)?,
                source: take_u32(bytes)? & MULTICAST_QPN,
                immediate: take_if(code == 5, || take(bytes))?,
            },
            (QpType::Ud, _) => return None,
            (_, 0..=5) => {
                let (place, immediate) = place_of(code);
                let extra =
                    take_if(immediate, || take(bytes))?.map_or(Extra::None, Extra::Immediate);
                Self::Send { place, extra }
            }
            (_, 6..=0x0b) => {
                let (place, immediate) = place_of(code.wrapping_sub(6));
                Self::Write {
                    range: take_if(place.first, || take_range(bytes))?,
                    last: place.last,
                    immediate: take_if(immediate, || take(bytes))?,
                }
            }
            (QpType::Uc, _) => return None,
            (_, 0x0c) => Self::Read(take_range(bytes)?),
            (_, 0x0d..=0x10) => Self::ReadResponse {
                place: Place {
                    first: matches!(code, 0x0d | 0x10),
                    last: code >= 0x0f,
                },
                messages: take_if(code != 0x0e, || take_messages(bytes))?.unwrap_or(0),
            },
            (_, 0x11) => {
                let (syndrome, messages) = take_aeth(bytes)?;
                Self::Acknowledge { syndrome, messages }
            }
            (_, 0x12) => Self::AtomicResponse {
                messages: take_messages(bytes)?,
                original: take_u64(bytes)?,
            },
            (_, 0x13 | 0x14) => {
                let (remote, swap, compare) =
                    (take_remote(bytes)?, take_u64(bytes)?, take_u64(bytes)?);
                match code {
                    0x13 => Self::Atomic(remote, Atomic::CompareSwap { compare, swap }),
                    _ => Self::Atomic(remote, Atomic::FetchAdd(swap)),
                }
            }
            (_, 0x16 | 0x17) => Self::Send {
                place: Place {
                    first: code == 0x17,
                    last: true,
                },
                extra: Extra::Invalidate(take_u32(bytes)?),
            },
            (_, 0x1c) => Self::Flush {
                selector: take_u32(bytes)? as u8 & 0x3f,
                range: take_range(bytes)?,
            },
            (_, 0x1d) => Self::AtomicWrite(take_range(bytes)?),
            _ => return None,
        })
    }

    /// Its opcode without the service's bits, and the size of its headers.
    #[inline]
    fn layout(&self) -> (u8, usize) {
        let four_if = |present| if present { 4 } else { 0 };
        match *self {
            Self::Send { place, extra } => match extra {
                Extra::Invalidate(_) if place.last => (0x16 | u8::from(place.first), 4),
                Extra::Immediate(_) if place.last => (step_of(place, true), 4),
                _ => (step_of(place, false), 0),
            },
            Self::Write {
                range,
                last,
                immediate,
            } => {
                let (first, immediate) = (range.is_some(), last && immediate.is_some());
                let step = step_of(Place { first, last }, immediate);
                (
                    step.wrapping_add(6),
                    if first { 16 } else { 0 } | four_if(immediate),
                )
            }
            Self::Read(_) => (0x0c, 16),
            Self::ReadResponse { place, .. } => match (place.first, place.last) {
                (true, false) => (0x0d, 4),
                (false, false) => (0x0e, 0),
                (false, true) => (0x0f, 4),
                (true, true) => (0x10, 4),
            },
            Self::Acknowledge { .. } => (0x11, 4),
            Self::AtomicResponse { .. } => (0x12, 12),
            Self::Atomic(_, Atomic::CompareSwap { .. }) => (0x13, 28),
            Self::Atomic(_, Atomic::FetchAdd(_)) => (0x14, 28),
            Self::Flush { .. } => (0x1c, 20),
            Self::AtomicWrite(_) => (0x1d, 16),
            Self::Congestion => (CONGESTION_NOTIFICATION, 16),
            Self::Records => (RECORDS, 0),
            Self::Sack => (SACK, 0),
            Self::Probe => (PROBE, 0),
            Self::ProbeAnswer => (PROBE_ANSWER, 0),
            Self::Datagram { immediate, .. } => (
                4 | u8::from(immediate.is_some()),
                8 | four_if(immediate.is_some()),
            ),
        }
    }

    #[inline]
    fn emit(&self, room: &mut Room<'_>) -> Option<()> {
        fn remote(room: &mut Room<'_>, remote: RemoteAddr) -> Option<()> {
            put(room, remote.address.to_be_bytes())?;
            put(room, remote.key.to_be_bytes())
        }
        fn reth(room: &mut Room<'_>, range: Range) -> Option<()> {
            remote(room, range.remote)?;
            put(room, range.length.to_be_bytes())
        }
        fn aeth(room: &mut Room<'_>, syndrome: Syndrome, messages: u32) -> Option<()> {
            let word = (u32::from(syndrome.byte()) << 24) | messages & MULTICAST_QPN;
            put(room, word.to_be_bytes())
        }

        match *self {
            Self::Send { place, extra } => match extra {
                Extra::Immediate(bytes) if place.last => put(room, bytes),
                Extra::Invalidate(key) if place.last => put(room, key.to_be_bytes()),
                _ => Some(()),
            },
            Self::Write {
                range,
                last,
                immediate,
            } => {
                range.map_or(Some(()), |range| reth(room, range))?;
                immediate
                    .filter(|_| last)
                    .map_or(Some(()), |bytes| put(room, bytes))
            }
            Self::Congestion => put(room, [0; 16]),
            Self::Records | Self::Sack | Self::Probe | Self::ProbeAnswer => Some(()),
            Self::Read(range) | Self::AtomicWrite(range) => reth(room, range),
            Self::Atomic(at, atomic) => {
                let (swap, compare) = match atomic {
                    Atomic::CompareSwap { compare, swap } => (swap, compare),
                    Atomic::FetchAdd(addend) => (addend, 0),
                };
                remote(room, at)?;
                put(room, swap.to_be_bytes())?;
                put(room, compare.to_be_bytes())
            }
            Self::Flush { range, selector } => {
                put(room, [0, 0, 0, selector])?;
                reth(room, range)
            }
            Self::ReadResponse { place, .. } if !place.first && !place.last => Some(()),
            Self::ReadResponse { messages, .. } => aeth(room, Syndrome::Ack, messages),
            Self::Acknowledge { syndrome, messages } => aeth(room, syndrome, messages),
            Self::AtomicResponse { original, messages } => {
                aeth(room, Syndrome::Ack, messages)?;
                put(room, original.to_be_bytes())
            }
            Self::Datagram {
                qkey,
                source,
                immediate,
            } => {
                put(room, qkey.to_be_bytes())?;
                put(room, source.to_be_bytes())?;
                immediate.map_or(Some(()), |bytes| put(room, bytes))
            }
        }
    }

    /// Its place, if it is of a kind whose messages are cut into packets.
    #[inline]
    pub fn place(&self) -> Option<Place> {
        match *self {
            Self::Send { place, .. } | Self::ReadResponse { place, .. } => Some(place),
            Self::Write { range, last, .. } => Some(Place {
                first: range.is_some(),
                last,
            }),
            _ => None,
        }
    }

    /// That of a part of its payload, which has that place in the whole.
    #[inline]
    pub(crate) fn part(mut self, part: Place) -> Self {
        match &mut self {
            Self::Send { place, .. } | Self::ReadResponse { place, .. } => {
                place.first &= part.first;
                place.last &= part.last;
            }
            Self::Write { range, last, .. } => {
                *range = range.filter(|_| part.first);
                *last &= part.last;
            }
            _ => {}
        }
        self
    }

    /// Whether it is sent only inside a frame of records.
    #[inline]
    pub fn is_only_a_record(&self) -> bool {
        matches!(self, Self::Sack | Self::Probe | Self::ProbeAnswer)
    }

    /// Whether it only tells the peer something, and is neither paced nor marked.
    #[inline]
    pub fn is_control(&self) -> bool {
        matches!(self, Self::Acknowledge { .. } | Self::Congestion) || self.is_only_a_record()
    }

    /// Whether it answers a request.
    #[inline]
    pub fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. }
                | Self::Acknowledge { .. }
                | Self::AtomicResponse { .. }
                | Self::Sack
        )
    }
}

impl Header {
    /// Splits what lies between the UDP header and the ICRC into headers and payload.
    /// `None` if it is too short, or of an unknown kind.
    #[inline]
    pub fn parse<'a, 'list>(all: Pieces<'a, 'list>) -> Option<(Self, Pieces<'a, 'list>)> {
        let mut spare = [0; LONGEST_HEADERS];
        let front = all.front(&mut spare)?;
        let mut bytes = front;
        let [opcode, flags] = take(&mut bytes)?;
        let qp_type = match opcode >> 5 {
            _ if matches!(opcode, CONGESTION_NOTIFICATION | RECORDS..=PROBE_ANSWER) => QpType::Rc,
            0 => QpType::Rc,
            1 => QpType::Uc,
            3 => QpType::Ud,
            _ => return None,
        };
        let partition = u16::from_be_bytes(take(&mut bytes)?);
        let destination = take_u32(&mut bytes)? & MULTICAST_QPN;
        let sequence = take_u32(&mut bytes)?;
        let header = Self {
            qp_type,
            solicited: flags & 0x80 != 0,
            partition,
            destination,
            wants_ack: sequence >> 31 != 0,
            psn: Psn::new(sequence),
            body: match opcode {
                CONGESTION_NOTIFICATION => take::<16>(&mut bytes).and(Some(Body::Congestion))?,
                RECORDS => Body::Records,
                SACK => Body::Sack,
                PROBE => Body::Probe,
                PROBE_ANSWER => Body::ProbeAnswer,
                _ => Body::parse(qp_type, opcode & 0x1f, &mut bytes)?,
            },
        };
        let (version, pad) = (flags & 0x0f, usize::from((flags >> 4) & 3));
        let payload = all.trim(front.len().checked_sub(bytes.len())?, pad)?;
        (version == 0 && all.len() % 4 == 0).then_some((header, payload))
    }

    /// The bytes before the payload.
    #[inline]
    pub fn size_alone(&self) -> usize {
        add!(self.body.layout().1, BTH)
    }

    /// The bytes of the headers, the payload and its padding.
    #[inline]
    pub fn size(&self, payload: usize) -> usize {
        let padded = add!(payload, 3) & !3;
        add!(padded, self.size_alone())
    }

    /// Writes the headers for a payload of that size, and returns them.
    #[inline]
    pub fn emit<'a>(&self, payload: usize, to: &'a mut [u8; LONGEST_HEADERS]) -> Option<&'a [u8]> {
        let mut room = to.as_mut_slice();
        let base = match self.qp_type {
            QpType::Rc => 0x00,
            QpType::Uc => 0x20,
            QpType::Ud => 0x60,
        };
        let pad = (payload.wrapping_neg() & 3) as u8;
        let flags = (u8::from(self.solicited) << 7) | MIGRATED | (pad << 4);
        put(&mut room, [base | self.body.layout().0, flags])?;
        put(&mut room, self.partition.to_be_bytes())?;
        let backward_mark = u32::from(matches!(self.body, Body::Congestion)) << 30;
        put(
            &mut room,
            (backward_mark | self.destination & MULTICAST_QPN).to_be_bytes(),
        )?;
        put(
            &mut room,
            ((u32::from(self.wants_ack) << 31) | self.psn.get()).to_be_bytes(),
        )?;
        self.body.emit(&mut room)?;
        let unused = room.len();
        to.get(..LONGEST_HEADERS.checked_sub(unused)?)
    }
}
