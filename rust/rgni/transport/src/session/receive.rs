// SPDX-License-Identifier: GPL-2.0

//! Takes in a session's frames. A frame counts whole or not at all.

use super::{complete_up_to, Session};
use crate::backlog::Backlog;
use crate::history::History;
use crate::report::{count, tally};
use crate::shared::{SendError, Shared, PROTOCOL_ERROR};
use crate::{Cause, Notice, MAX_HEADER, MAX_PAYLOAD};
use rgni_hal::{Hal, Remote};
use rgni_util::{add, sub, Span};
use rgni_wire::frame::{self, FrameHeader, FrameRecord, Records};

/// How long an acknowledgement waits for a frame to ride on.
const ACK_DELAY: Span = Span::millis(50);
/// The frames after which it waits no longer.
const ACK_EVERY: u64 = 16;

/// What a frame has for the owner, and for our words.
#[derive(Default)]
struct Census {
    immediates: u32,
    requests: u32,
    errands: u32,
    counts: u32,
    /// Records of any kind but immediate.
    control: u32,
}

#[inline]
fn census(bytes: &[u8], numbered: bool) -> Result<Census, SendError> {
    let mut census = Census::default();
    for record in Records::of_frame(bytes) {
        let record = record.map_err(|_| PROTOCOL_ERROR)?;
        let control = !matches!(record, FrameRecord::Immediate { .. });
        census.control = add!(census.control, u32::from(control));
        let (counter, header, len) = match record {
            _ if record.is_numbered() && !numbered => return Err(PROTOCOL_ERROR),
            // Our own device would refuse each verb, and seem to be at fault.
            FrameRecord::Words { address, .. } if address % 8 != 0 => return Err(PROTOCOL_ERROR),
            FrameRecord::Immediate { header, .. } => (&mut census.immediates, header, 0),
            FrameRecord::Request { header, len, .. } => (&mut census.requests, header, len),
            FrameRecord::Errand(..) => (&mut census.errands, &[][..], 0),
            FrameRecord::Count { .. } => (&mut census.counts, &[][..], 0),
            _ => continue,
        };
        if header.len() > MAX_HEADER || len > MAX_PAYLOAD {
            return Err(PROTOCOL_ERROR);
        }
        *counter = add!(*counter, 1);
    }
    Ok(census)
}

impl<H: Hal> Session<H> {
    /// Returns how many new messages the frame holds for the owner.
    pub(crate) fn receive(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        backlog: &mut Backlog,
        bytes: &[u8],
    ) -> Result<u32, SendError> {
        let header = self.check(shared, history, bytes)?;
        count(&mut shared.counters.frames_received);
        let pause = if header.congested { 0 } else { header.pause };
        self.hear(shared, history, header.timeout, pause);
        if core::mem::replace(&mut self.peer_congested, header.congested) {
            // The peer lives, and the wait was its wish.
            self.clock_floor = self.clock_floor.max(shared.now);
        }
        self.take_acknowledgement(shared, header.ack);
        if header.close {
            return Err(SendError::Session(Cause::PeerClosed));
        }
        self.announce |= header.ack_now && self.ack_sent < self.received;
        if (1..=self.received).contains(&header.sequence) {
            count(&mut shared.counters.frames_duplicate);
            return Ok(0);
        }

        let census = census(bytes, header.sequence != 0)?;
        if census.immediates > 0 && backlog.is_overrun() {
            // The frame is not acknowledged, so it comes again on the next connection.
            return Err(SendError::Conn(Cause::Protocol));
        }
        if census.control > 0 {
            self.take_control(shared, history, (bytes, &header), &census)?;
        }
        if header.sequence != 0 {
            self.received = header.sequence;
            self.ack_due = self.ack_due.min(shared.now.after(ACK_DELAY));
            self.announce |= header.ack_now || sub!(self.received, self.ack_sent) >= ACK_EVERY;
        }
        if census.immediates > 0 {
            backlog.took_frame();
        }
        tally(&mut shared.counters.immediate_received, census.immediates);
        Ok(add!(census.immediates, census.requests))
    }

    /// Acts on the records that are not for the owner alone.
    #[inline(never)]
    fn take_control(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        (bytes, header): (&[u8], &FrameHeader),
        census: &Census,
    ) -> Result<(), SendError> {
        self.make_room_for_requests(shared, census.requests)?;
        self.make_room_for_errands(census.errands)?;
        for record in Records::of_frame(bytes).flatten() {
            if record.is_numbered() || !header.repeated {
                self.apply(shared, history, record)?;
            }
        }
        // Only now is it sure that the frame will not come again.
        if census.errands > 0 || census.counts > 0 {
            for record in Records::of_frame(bytes).flatten() {
                self.serve(shared, record);
            }
        }
        Ok(())
    }

    fn check(
        &self,
        shared: &mut Shared<H>,
        history: &mut History,
        bytes: &[u8],
    ) -> Result<FrameHeader, SendError> {
        let header = FrameHeader::parse(bytes).map_err(|_| PROTOCOL_ERROR)?;
        if header.checksum != 0 {
            if header.checksum != frame::checksum(bytes, header.sums_data) {
                count(&mut shared.counters.checksum_errors);
                let start = bytes.first_chunk().copied().unwrap_or_default();
                history.note(shared.now, Notice::Corrupt(start));
                // The peer has a copy, and sends it again on the next connection.
                return Err(SendError::Conn(Cause::Checksum));
            }
            count(&mut shared.counters.checksums_verified);
        }
        // A stray packet of an older connection can hit a reused QP number.
        if self.conn.as_ref().map(|conn| conn.nonces.own as u32) != Some(header.conn) {
            return Err(SendError::Conn(Cause::Protocol));
        }
        if header.version != self.terms.version
            || header.ack > self.sent
            || header.sequence > add!(self.received, 1)
        {
            return Err(PROTOCOL_ERROR);
        }
        Ok(header)
    }

    fn take_acknowledgement(&mut self, shared: &mut Shared<H>, ack: u64) {
        if ack > self.acknowledged.0 {
            self.acknowledged = (ack, shared.now);
            let (frames, buffers) = shared.frames();
            self.outbox.acknowledge(frames, buffers, ack);
            complete_up_to(&mut self.framed, shared, ack);
            complete_up_to(&mut self.confirming, shared, ack);
            if !self.atomics.is_empty() {
                self.counts_acknowledged(shared, ack);
            }
        }
    }

    fn make_room_for_requests(
        &mut self,
        shared: &mut Shared<H>,
        requests: u32,
    ) -> Result<(), SendError> {
        if requests == 0 {
            return Ok(());
        }
        // Transfers linger here after the peer is done with them, but not this many.
        let limit = add!(u32::from(self.terms.transfers), 2) << 3;
        let open = add!(self.transfers.len(), self.verdicts.len() as u32);
        if add!(open, requests) > limit {
            return Err(PROTOCOL_ERROR);
        }
        // Without memory the frame is dropped with the connection, and comes again.
        self.reserve_verdicts(requests)
            .and_then(|()| shared.operations.all.reserve(requests))
            .map_err(|_| SendError::Conn(Cause::Memory))
    }

    fn apply(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        record: FrameRecord<'_>,
    ) -> Result<(), SendError> {
        match record {
            FrameRecord::Immediate { .. } | FrameRecord::Errand(..) | FrameRecord::Count { .. } => {
                Ok(())
            }
            FrameRecord::Words { address, key } => {
                self.take_key(Remote { address, key });
                Ok(())
            }
            FrameRecord::Answer(number, answer) => {
                self.take_answer(shared, number, answer);
                Ok(())
            }
            FrameRecord::Request {
                transfer,
                flow,
                len,
                ..
            } => self.take_request(shared, transfer, flow, len),
            FrameRecord::Offer(transfer, offer) => self.take_offer(shared, transfer, offer),
            FrameRecord::Report(transfer, report) => {
                self.take_report(shared, history, transfer, report)
            }
            FrameRecord::Finish(transfer, verdict) => self.take_verdict(shared, transfer, verdict),
        }
    }
}
