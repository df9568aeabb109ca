// SPDX-License-Identifier: GPL-2.0

//! From a run of packets to frames: one for each packet, or frames of records.

use super::scatter;
use crate::extension::Record;
use crate::packet::{Body, Header, Middle, Place, BTH, LONGEST_HEADERS};
use crate::position::Position;
use crate::{Access, Counter, Host, Mtu, Psn, RemoteAddr, Transmit};
use rgni_util::{add, must, sub};

/// A frame with less room than this for a part of a payload is not worth the record.
const SHORTEST_PART: usize = 64;

/// Where a payload comes from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Inline(&'a [u8]),
    /// From that offset in a list of SGEs.
    Sges(&'a [u8], u32),
    /// What the peer reads.
    Read(RemoteAddr),
}

/// Packets that follow each other in a message, or any single one.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    /// As if they were one. Only the last asks for an acknowledgement.
    pub(super) header: Header,
    pub(super) length: u32,
    pub(super) source: Source<'a>,
}

impl<'a> Run<'a> {
    #[inline]
    pub(super) fn inline(header: Header, payload: &'a [u8]) -> Self {
        Self {
            header,
            length: payload.len() as u32,
            source: Source::Inline(payload),
        }
    }
}

/// How a run goes on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Form {
    /// As records, in frames of up to that size.
    pub(super) records: Option<usize>,
    pub(super) uso: bool,
}

impl Form {
    pub(super) const STANDARD: Self = Self {
        records: None,
        uso: false,
    };
}

/// Why a run did not go whole. Its first frames may still leave.
pub(super) enum Broken {
    NoMemory,
    Denied,
}

struct Frame {
    form: Form,
    /// The bytes of its whole records, or of its whole packet.
    len: usize,
    markable: bool,
}

/// The frame that is open, which only a frame of records stays between runs.
#[derive(Default)]
pub(super) struct Packer(Option<Frame>);

impl Packer {
    /// Ends the open frame.
    #[inline]
    pub(super) fn end(&mut self, host: &impl Host, link: &mut impl Transmit) {
        if let Some(frame) = self.0.take() {
            let has_records = frame.form.records.is_some();
            if has_records && frame.len == BTH {
                return link.end(0, false);
            }
            if has_records {
                host.count(Counter::SentRecords);
            }
            link.end(frame.len, frame.markable);
        }
    }

    /// Ends the open frame of records, at its full size.
    pub(super) fn end_full(&mut self, host: &impl Host, link: &mut impl Transmit) {
        if let Some(frame) = &mut self.0 {
            let size = frame.form.records.unwrap_or(frame.len);
            must!(link.append_zeros(sub!(size, frame.len)));
            frame.len = size;
        }
        self.end(host, link);
    }

    pub(super) fn send<L: Transmit>(
        &mut self,
        (host, link): (&impl Host, &mut L),
        run: &Run<'_>,
        (mtu, form): (Mtu, Form),
    ) -> Result<(), Broken> {
        if self.0.as_ref().is_some_and(|frame| frame.form != form) {
            self.end(host, link);
        }
        let mut cutter = Cutter {
            packer: self,
            host,
            run,
            mtu,
            form,
            done: 0,
            part: 0,
            left: 0,
            starved: false,
            middle: None,
        };
        let copied = cutter.copy(link);
        let broken = match cutter.starved {
            true => Broken::NoMemory,
            false => Broken::Denied,
        };
        // What is left of a broken record is cut off with the frame's end.
        if copied.is_none() || form.records.is_none() {
            self.end(host, link);
        }
        copied.ok_or(broken)
    }
}

/// Cuts one run into parts, as its payload is copied.
struct Cutter<'a, H> {
    packer: &'a mut Packer,
    host: &'a H,
    run: &'a Run<'a>,
    mtu: Mtu,
    form: Form,
    /// The payload before the current part's end.
    done: usize,
    /// The size of that part with its headers, and the bytes of its payload that are to come.
    part: usize,
    left: usize,
    starved: bool,
    middle: Option<Middle>,
}

impl<H: Host> Cutter<'_, H> {
    fn copy<L: Transmit>(&mut self, link: &mut L) -> Option<()> {
        let length = self.run.length as usize;
        self.begin_part(link)?;
        match self.run.source {
            _ if length == 0 => {}
            Source::Inline(mut bytes) => {
                while !bytes.is_empty() {
                    let portion = self.portion(link, bytes.len())?;
                    must!(bytes.get(..portion).and_then(|now| link.append(now)))?;
                    bytes = must!(bytes.get(portion..))?;
                }
            }
            Source::Sges(list, offset) => scatter::walk(list, offset, length, |from, place| {
                let portion = |link: &mut L, left| self.portion(link, left);
                link.append_memory(from, Access::LOCAL_READ, place.len(), portion)
            })
            .ok()?,
            Source::Read(from) => {
                let portion = |link: &mut L, left| self.portion(link, left);
                link.append_memory(from, Access::REMOTE_READ, length, portion)?
            }
        }
        if length % 4 != 0 {
            must!(link.append_zeros(length.wrapping_neg() % 4))?;
        }
        self.end_part()
    }

    /// How many of the next bytes go in the frame that is then open.
    #[inline]
    fn portion(&mut self, link: &mut impl Transmit, bytes: usize) -> Option<usize> {
        if self.left == 0 {
            self.end_part()?;
            if !self.begin_middle(link)? {
                self.begin_part(link)?;
            }
        }
        let portion = bytes.min(self.left);
        self.left = sub!(self.left, portion);
        Some(portion)
    }

    #[inline]
    fn end_part(&mut self) -> Option<()> {
        let frame = must!(self.packer.0.as_mut())?;
        frame.len = add!(frame.len, self.part);
        frame.markable |= !self.run.header.body.is_control();
        Some(())
    }

    /// That of the next part.
    #[inline]
    fn header(&self, psn: Psn, last: bool) -> Header {
        let (whole, first) = (&self.run.header, self.done == 0);
        Header {
            psn,
            wants_ack: whole.wants_ack && last,
            solicited: whole.solicited && last,
            body: whole.body.part(Place { first, last }),
            ..*whole
        }
    }

    #[inline]
    fn begin_frame(&mut self, link: &mut impl Transmit, size: usize) -> Option<()> {
        self.starved = link.begin(size, self.form.uso).is_none();
        (!self.starved).then_some(())?;
        self.packer.0 = Some(Frame {
            form: self.form,
            len: 0,
            markable: false,
        });
        Some(())
    }

    /// Begins the next part, which is not the first, if it is not the last and fills a frame.
    #[inline]
    fn begin_middle(&mut self, link: &mut impl Transmit) -> Option<bool> {
        let (headers, size) = match self.form.records {
            Some(size) => (Middle::RECORD_HEADERS, size),
            None => (BTH, add!(self.mtu.bytes() as usize, BTH)),
        };
        let (length, open) = (sub!(size, headers), must!(self.packer.0.as_ref())?);
        let is_full = self.form.records.map_or(true, |size| open.len == size);
        if !is_full || add!(self.done, length) >= self.run.length as usize {
            return Some(false);
        }
        self.packer.end(self.host, link);
        self.begin_frame(link, size)?;
        let middle = *self
            .middle
            .get_or_insert_with(|| Middle::of(&self.run.header));
        let start = Position::from(self.run.header.psn).plus(self.done as u32, self.mtu);
        let record = self.form.records.map(|size| sub!(size, BTH) as u16);
        must!(link.append(middle.emit(start, record).get(..headers)?))?;
        (self.part, self.left, self.done) = (size, length, add!(self.done, length));
        Some(true)
    }

    /// Writes the headers of the next part, in a new frame if it needs one.
    #[inline(never)]
    fn begin_part(&mut self, link: &mut impl Transmit) -> Option<()> {
        let rest = sub!(self.run.length as usize, self.done);
        let start = Position::from(self.run.header.psn).plus(self.done as u32, self.mtu);
        let (header, length) = if let Some(size) = self.form.records {
            let (header, length) = self.fit_record(link, size, start, rest)?;
            (
                must!(Record::header(&header, start.offset, length))?,
                length,
            )
        } else {
            let length = match self.run.header.body.place() {
                Some(_) => rest.min(self.mtu.bytes() as usize),
                None => rest,
            };
            let header = self.header(start.psn, length == rest);
            self.packer.end(self.host, link);
            self.begin_frame(link, header.size(length))?;
            (header, length)
        };
        (self.part, self.left) = (header.size(length), length);
        self.done = add!(self.done, length);
        append_headers(link, &header, length)
    }

    /// The header and the length of the next record, which fits the frame that is then open.
    #[inline]
    fn fit_record(
        &mut self,
        link: &mut impl Transmit,
        size: usize,
        start: Position,
        rest: usize,
    ) -> Option<(Header, usize)> {
        if let Some(frame) = &self.packer.0 {
            if let Some(record) = self.fitting(sub!(size, frame.len), start, rest) {
                return Some(record);
            }
            // A device cuts only frames of one size.
            match self.form.uso && frame.len != size {
                true => self.packer.end_full(self.host, link),
                false => self.packer.end(self.host, link),
            }
        }
        self.begin_frame(link, size)?;
        let frame = Header {
            solicited: false,
            wants_ack: false,
            psn: start.psn,
            body: Body::Records,
            ..self.run.header
        };
        append_headers(link, &frame, 0)?;
        must!(self.packer.0.as_mut())?.len = BTH;
        must!(self.fitting(sub!(size, BTH), start, rest))
    }

    #[inline]
    fn fitting(&self, room: usize, start: Position, rest: usize) -> Option<(Header, usize)> {
        if rest < room {
            let header = self.header(start.psn, true);
            if header.size(rest) <= room {
                return Some((header, rest));
            }
        }
        self.run.header.body.place()?;
        let header = self.header(start.psn, false);
        let room = room.checked_sub(header.size_alone())?;
        let length = room.min(rest.checked_sub(1)?) & !3;
        (length >= SHORTEST_PART).then_some((header, length))
    }
}

#[inline]
fn append_headers(link: &mut impl Transmit, header: &Header, payload: usize) -> Option<()> {
    let mut bytes = [0; LONGEST_HEADERS];
    must!(header
        .emit(payload, &mut bytes)
        .and_then(|it| link.append(it)))
}
