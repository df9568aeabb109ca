// SPDX-License-Identifier: GPL-2.0

//! The way into a QP: the checks of each packet, the records in a frame, and runs.
//!
//! Packets of one message that come together and in order are joined, and placed as one.

use super::arrival::Arrival;
use super::QpEngine;
use crate::envelope::{self, Crc, Icrc, IpHeader, Opened, Recipient};
use crate::extension::{Offer, Record, LARGEST_FRAME};
use crate::packet::{Body, Header, Middle};
use crate::position::Position;
use crate::{Counter, Extra, Heap, Host, Ingress, Pieces, QpType, DEFAULT_PKEY};
use rgni_util::{add, must, Instant};

/// They lie on the stack.
const PIECES: usize = 32;
/// A host may hold interrupts off while it places a run.
const LONGEST_RUN: usize = 1 << 16;

/// The start of a run whose payload is still being collected.
struct Run<'a> {
    first: Arrival<'a>,
    middle: Middle,
    end: Position,
    length: usize,
    pieces: usize,
}

impl<'a> Run<'a> {
    #[inline]
    fn has_room(&self, payload: &Pieces<'_, '_>) -> bool {
        add!(self.pieces, payload.count()) <= PIECES
            && add!(self.length, payload.len()) <= LONGEST_RUN
    }

    #[inline]
    fn append(&mut self, to: &mut [&'a [u8]; PIECES], payload: &Pieces<'a, '_>) -> Option<()> {
        self.length = add!(self.length, payload.len());
        must!(payload.try_each(|_, piece| {
            *to.get_mut(self.pieces)? = piece;
            self.pieces = add!(self.pieces, 1);
            Some(())
        }))
    }
}

/// Takes in the packets that have come for a QP together. It must be finished.
#[must_use]
pub struct Intake<'a, 'qp, M: Heap, H> {
    qp: &'qp mut QpEngine<M>,
    host: &'qp H,
    ingress: Ingress,
    now: Instant,
    icrc: Icrc,
    /// What the first packet claimed, sound or not, since the QP was found by that.
    recipient: Option<Option<Recipient>>,
    run: Option<Run<'a>>,
    pieces: [&'a [u8]; PIECES],
}

/// Extends the body of a run by the next one, if that continues its message. An immediate or an
/// invalidation can be refused, and the NAK must then name its own packet.
#[inline]
fn join(run: &mut Body, next: &Body) -> Option<()> {
    let place = next.place().filter(|place| !place.first)?;
    match (run, next) {
        (
            Body::Send { place: run, .. },
            Body::Send {
                extra: Extra::None, ..
            },
        )
        | (Body::ReadResponse { place: run, .. }, Body::ReadResponse { .. }) => {
            run.last = place.last
        }
        (
            Body::Write { last, .. },
            Body::Write {
                immediate: None, ..
            },
        ) => *last = place.last,
        _ => return None,
    }
    Some(())
}

impl<'a, 'qp, M: Heap, H: Host> Intake<'a, 'qp, M, H> {
    /// For packets that came in there.
    #[inline]
    pub fn new(
        qp: &'qp mut QpEngine<M>,
        host: &'qp H,
        ingress: Ingress,
        crc: Crc,
        now: Instant,
    ) -> Self {
        Self {
            qp,
            host,
            ingress,
            now,
            icrc: Icrc::new(crc),
            recipient: None,
            run: None,
            pieces: [&[]; PIECES],
        }
    }

    /// Takes a UDP packet in, or counts why not. Its head has its IP and UDP headers. Returns
    /// false, and does neither, if it is sound and has another [`Recipient`] than the first.
    #[inline]
    pub fn take(&mut self, head: &'a [u8], rest: &[&'a [u8]]) -> bool {
        let is_first = self.recipient.is_none();
        let ours = *self
            .recipient
            .get_or_insert_with(|| envelope::recipient(head, rest));
        let taken = match Opened::new(head, rest, &mut self.icrc) {
            Ok(packet) if self.continue_run(&packet).is_some() => return true,
            Ok(_) if !is_first && envelope::recipient(head, rest) != ours => return false,
            Ok(packet) => self.unpack(packet),
            Err(damage) => Err(damage.into()),
        };
        if let Err(why) = taken {
            // The next packet may follow this one, but that says nothing of where it is from.
            self.end_run();
            self.host.count(why);
        }
        true
    }

    /// Adds the packet to the run, if it is all middle and needs no check that the last has not had.
    #[inline]
    fn continue_run(&mut self, packet: &Opened<'a, '_>) -> Option<()> {
        let (run, mtu) = (self.run.as_mut()?, self.qp.attributes.mtu);
        (packet.follows && !packet.ip.is_marked()).then_some(())?;
        let frame = run.middle.parse(packet.transport)?;
        let payload = packet.transport.skip(frame.headers)?;
        let is_whole = match frame.is_record {
            true => self.qp.peer.takes_records() && payload.len() <= LARGEST_FRAME,
            false => payload.len() == mtu.bytes() as usize,
        };
        (is_whole && frame.start == run.end && run.has_room(&payload)).then_some(())?;
        run.first.header.wants_ack |= frame.wants_ack;
        run.end = frame.start.plus(payload.len() as u32, mtu);
        run.append(&mut self.pieces, &payload)
    }

    /// Returns when the QP must run because of the packets, which may be now or never.
    #[inline]
    pub fn finish(&mut self) -> Instant {
        self.end_run();
        self.qp.deadline_after_intake(self.host, self.now)
    }

    #[inline(never)]
    fn unpack(&mut self, packet: Opened<'a, '_>) -> Result<(), Counter> {
        let (header, mut payload) = Header::parse(packet.transport)
            .filter(|(header, _)| !header.body.is_only_a_record())
            .ok_or(Counter::Malformed)?;
        // A limited member may talk to a full one.
        if header.partition | 0x8000 != DEFAULT_PKEY {
            return Err(Counter::BadPkey);
        }
        if !self.qp.admits(&packet.ip, self.ingress.namespace) {
            return Err(Counter::Misdirected);
        }
        if header.qp_type != self.qp.init.qp_type {
            let offer = Offer::parse(&header, payload).ok_or(Counter::Misdirected)?;
            return self.qp.take_offer(&offer, self.host);
        }
        self.qp.note_packet(&packet.ip, self.host, self.now);
        if header.body != Body::Records {
            self.add(packet.ip, header, None, payload);
            return Ok(());
        }
        if !self.qp.peer.takes_records() || payload.len() > LARGEST_FRAME {
            return Err(Counter::Malformed);
        }
        while let Some(record) = Record::next(&header, &mut payload).ok_or(Counter::Malformed)? {
            if record.offset >= self.qp.attributes.mtu.bytes() {
                return Err(Counter::Malformed);
            }
            self.add(
                packet.ip,
                record.header,
                Some(record.offset),
                record.payload,
            );
        }
        Ok(())
    }

    fn add(
        &mut self,
        ip: IpHeader<'a>,
        header: Header,
        offset: Option<u32>,
        payload: Pieces<'a, '_>,
    ) {
        let blank = Arrival {
            ip,
            vlan: self.ingress.vlan,
            header,
            offset: offset.unwrap_or(0),
            any_size: offset.is_some(),
            payload: Pieces::default(),
        };
        let (arrival, mtu) = (Arrival { payload, ..blank }, self.qp.attributes.mtu);
        if ip.is_marked() && header.body.is_response() && !header.body.is_control() {
            // It is our window that holds responses back.
            self.qp.requester.slow_down();
        }
        let place = header.body.place().filter(|_| {
            header.qp_type == QpType::Rc && payload.count() <= PIECES && arrival.has_right_size(mtu)
        });
        let joined = self.run.as_mut().is_some_and(|run| {
            place.is_some()
                && run.end == arrival.start()
                && run.has_room(&payload)
                && join(&mut run.first.header.body, &header.body).is_some()
        });
        if !joined {
            self.end_run();
            if place.map_or(true, |place| place.last) || !self.qp.is_due(&arrival) {
                return self.qp.receive(&arrival, self.host, self.now);
            }
        }
        let run = self.run.get_or_insert(Run {
            first: blank,
            middle: Middle::of(&header),
            end: blank.start(),
            length: 0,
            pieces: 0,
        });
        run.first.header.wants_ack |= header.wants_ack;
        run.first.header.solicited = header.solicited;
        run.end = arrival.end(mtu);
        run.append(&mut self.pieces, &payload);
        if place.is_some_and(|place| place.last) {
            self.end_run();
        }
    }

    #[inline]
    fn end_run(&mut self) {
        if let Some(run) = &self.run {
            let pieces = must!(self.pieces.get(..run.pieces)).unwrap_or_default();
            let arrival = Arrival {
                any_size: true,
                payload: Pieces::new(&[], pieces),
                ..run.first
            };
            self.qp.receive(&arrival, self.host, self.now);
            self.run = None;
        }
    }
}
