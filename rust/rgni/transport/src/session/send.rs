// SPDX-License-Identifier: GPL-2.0

//! Packs a session's work into frames, and sends them.

use super::{complete_up_to, Session, Transfer};
use crate::frames::Contents;
use crate::history::History;
use crate::operation::{Queue, Stage};
use crate::shared::{count, tally, SendError, Shared, MAX_TIMEOUT};
use crate::{BulkOp, Cause, Checksum, Outcome};
use rgni_fabric::{EndpointId, SmsgOptions, HEADER};
use rgni_hal::{Failure, Hal};
use rgni_util::{
    add, bug, must, sub, Error, Fault, Id, Instant, Payload, Platform, Storage, Unaccepted,
};
use rgni_wire::frame::{self, Builder, Flow, FrameHeader, FrameRecord};
use rgni_wire::NoRoom;

/// The most frames kept for a peer that returns credits but acknowledges nothing.
pub(crate) const OUTBOX_LIMIT: u32 = 64;

impl<P: Platform> Session<P> {
    /// Sends all that credits and queues allow, under one doorbell.
    pub(crate) fn transmit<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
    ) -> Result<(), SendError> {
        let Some(endpoint) = self.conn.as_ref().map(|conn| conn.endpoint) else {
            return self
                .closing()
                .map_or(Ok(()), |c| Err(SendError::Session(c)));
        };
        let result = self.send_all(shared, history, queue, endpoint);
        if let Err(SendError::Conn(_) | SendError::Session(_)) = result {
            return result;
        }
        shared.domain()?.flush(endpoint)?;
        match (self.closing, &self.conn) {
            (Some(closing), Some(conn))
                if closing.announced
                    && conn.in_flight == 0
                    && self.outbox.next_unsent().is_none() =>
            {
                Err(SendError::Session(closing.cause))
            }
            _ => result,
        }
    }

    fn send_all<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
        endpoint: EndpointId,
    ) -> Result<(), SendError> {
        // While a frame is in flight, small messages wait to share the next. Its
        // completion is due within a round trip, and sends them.
        let gathering = self.conn.as_ref().is_some_and(|conn| conn.in_flight > 0);
        let mut blocked = Ok(());
        loop {
            while let Some(frame) = self.outbox.next_unsent() {
                self.send_frame(shared, endpoint, frame)?;
            }
            self.post_atomics(shared)?;
            let messages = self.may_start(shared)
                && !queue.list().is_empty()
                && (!gathering || queue.bytes() >= self.terms.frame_size.into());
            let header_due = self.announce || shared.domain()?.credits(endpoint)?.update_due();
            let records = messages
                || self.owes_reply()
                || !self.due.is_empty()
                || self.owes_key()
                || self.has_uncounted(shared);
            let close = self.must_announce_close(shared.now);
            if self.closing.is_some_and(|c| c.announced) || !(records || header_due || close) {
                return blocked;
            }
            shared.domain()?.can_send(endpoint)?;
            if close {
                self.make_close_frame(shared)?;
                continue;
            }
            let (verdicts, atomics) = (self.verdicts.len(), self.atomics.len());
            blocked = self.make_frame(shared, history, queue, endpoint, header_due);
            let progress = self.outbox.next_unsent().is_some()
                || self.verdicts.len() > verdicts
                || self.atomics.len() > atomics;
            match blocked {
                Err(SendError::Conn(_) | SendError::Session(_)) => return blocked,
                _ if progress => {}
                // A step that made no record can leave its transfer due for the next.
                Ok(()) if !self.due.is_empty() => {}
                _ => return blocked,
            }
        }
    }

    fn may_start<H: Hal<Platform = P>>(&self, shared: &Shared<H>) -> bool {
        let paused = shared.quiesce.is_some() || self.peer_quiesced || self.peer_congested;
        !paused && self.closing.is_none()
    }

    fn must_announce_close(&self, now: Instant) -> bool {
        let finished = !self.has_operations() && !self.owes_reply();
        self.closing.is_some_and(|c| finished || c.deadline <= now)
    }

    fn make_close_frame<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
    ) -> Result<(), SendError> {
        if P::fault(Fault::BreakAtClose) {
            return Err(SendError::Conn(Cause::Conn(Failure::Flushed)));
        }
        shared.frames.reserve(1)?;
        let buffer = shared.domain()?.urgent_buffer()?;
        let contents = Contents {
            len: FrameHeader::SIZE as u32,
            close: !P::fault(Fault::WithholdClose),
            ..Contents::default()
        };
        self.outbox.push(shared, buffer, contents);
        if let Some(closing) = &mut self.closing {
            closing.announced = true;
        }
        Ok(())
    }

    /// Queues one frame, unless there is nothing to put in it. An error says what
    /// held the rest back; the frame may have been queued all the same.
    fn make_frame<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
        endpoint: EndpointId,
        header_due: bool,
    ) -> Result<(), SendError> {
        // A numbered frame keeps its memory until it is acknowledged. So it must not take
        // the last, or two sides that are short could not acknowledge each other.
        let (mut buffer, mut result) = match shared.room_for_numbered_frame() {
            Ok(buffer) => (buffer, Ok(())),
            Err(error) => {
                shared.frames.reserve(1)?;
                (shared.domain()?.urgent_buffer()?, Err(error.into()))
            }
        };
        let room = buffer
            .get_mut(HEADER..)
            .and_then(|room| room.get_mut(..self.terms.frame_size as usize));
        let mut builder = Builder::new(must!(room).ok_or(Error::InvalidArgument)?);
        let mut contents = Contents::default();

        let keyed = self.pack_key(shared, &mut builder).map_err(SendError::from);
        if result.is_ok() && self.outbox.len() < OUTBOX_LIMIT {
            // Verdicts go first: they make room at the peer for the requests behind them.
            self.pack_verdicts(&mut builder);
            self.pack_answers(&mut builder);
            self.pack_counts(shared, &mut builder, &mut contents);
            if self.may_start(shared) && self.verdicts.is_empty() {
                result = self.pack_messages(shared, queue, &mut builder, &mut contents);
            }
        }
        let stepped = self.step_transfers(shared, history, endpoint, &mut builder, &mut contents);

        contents.len = builder.size() as u32;
        let empty = builder.size() == FrameHeader::SIZE;
        contents.idle = empty && self.idle;
        if builder.is_numbered() {
            if self.acknowledged.0 == self.sent {
                self.acknowledged.1 = shared.now;
            }
            self.sent = self.next_sequence();
            contents.sequence = self.sent;
        }
        if empty && !header_due {
            shared.domain()?.recycle(buffer);
        } else {
            self.outbox.push(shared, buffer, contents);
        }
        // What ends the connection outranks what only holds work back.
        let results = [stepped, result, keyed];
        let grave = |result: &_| matches!(result, Err(SendError::Conn(_) | SendError::Session(_)));
        (results.into_iter().find(grave)).unwrap_or(stepped.and(result).and(keyed))
    }

    pub(super) fn next_sequence(&self) -> u64 {
        add!(self.sent, 1)
    }

    fn pack_verdicts(&mut self, builder: &mut Builder<'_>) {
        while let Some(&(transfer, verdict)) = self.verdicts.last() {
            if builder
                .push(&FrameRecord::Finish(transfer, verdict))
                .is_err()
            {
                return;
            }
            self.verdicts.pop();
        }
    }

    fn pack_messages<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        queue: &mut Queue,
        builder: &mut Builder<'_>,
        contents: &mut Contents,
    ) -> Result<(), SendError> {
        while let Some(id) = queue.list().first().filter(|_| !self.is_fenced(shared)) {
            let atomic = shared
                .operations
                .all
                .get(id)
                .and_then(|it| match &it.stage {
                    Stage::Waiting(waiting) => waiting.atomic,
                    _ => None,
                });
            let packed = if let Some(atomic) = atomic {
                self.start_atomic(shared, queue, (id, atomic), builder)?
            } else if self.fits_immediate(shared, id) {
                self.pack_immediate(shared, queue, id, builder, contents)?
            } else {
                self.pack_request(shared, queue, id, builder)?
            };
            if !packed {
                break;
            }
        }
        Ok(())
    }

    fn fits_immediate<H: Hal<Platform = P>>(&self, shared: &Shared<H>, id: Id) -> bool {
        shared.operations.all.get(id).is_some_and(|operation| {
            let (Stage::Waiting(waiting), Some(payload)) = (&operation.stage, &operation.payload)
            else {
                return false;
            };
            let record = frame::immediate_size(waiting.header().len(), operation.size as usize);
            waiting.verb == BulkOp::Put
                && !waiting.options.bulk
                && operation.size <= shared.config.max_immediate
                && add!(record, FrameHeader::SIZE) <= self.terms.frame_size as usize
                && (operation.size == 0 || payload.cpu_accessible())
        })
    }

    /// Returns whether the message left the queue.
    fn pack_immediate<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        queue: &mut Queue,
        id: Id,
        builder: &mut Builder<'_>,
        contents: &mut Contents,
    ) -> Result<bool, Error> {
        let operations = &mut shared.operations;
        let operation = must!(operations.all.get(id)).ok_or(Error::NoMatch)?;
        let (Stage::Waiting(waiting), Some(payload)) = (&operation.stage, &operation.payload)
        else {
            bug!("a queue holds a message that has left");
            return Err(Error::InvalidState);
        };
        let (size, confirm) = (operation.size, waiting.options.confirm);
        let copied = builder.immediate(waiting.header(), size as usize, |room| match size {
            0 => Ok(()),
            _ => payload.read(0, room),
        });
        let Ok(copied) = copied else {
            return Ok(false);
        };
        queue.remove(operations, id);
        if copied.is_err() {
            operations.end(id, Outcome::NotSent(Cause::Memory));
            return Ok(true);
        }
        must!(operations.all.get_mut(id))
            .ok_or(Error::NoMatch)?
            .stage = Stage::Framed(self.next_sequence());
        contents.ack_now |= confirm;
        let list = if confirm {
            &mut self.confirming
        } else {
            &mut self.framed
        };
        list.push(&mut operations.all, id);
        count(&mut shared.counters.immediate_sent);
        tally(&mut shared.counters.immediate_bytes, size);
        Ok(true)
    }

    /// Returns whether the message left the queue.
    fn pack_request<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        queue: &mut Queue,
        id: Id,
        builder: &mut Builder<'_>,
    ) -> Result<bool, Error> {
        if self.initiated >= self.terms.transfers.into() {
            return Ok(false);
        }
        self.reserve_verdicts(1)?;
        let operations = &mut shared.operations;
        let operation = must!(operations.all.get(id)).ok_or(Error::NoMatch)?;
        let Stage::Waiting(waiting) = &operation.stage else {
            bug!("a queue holds a message that has left");
            return Err(Error::InvalidState);
        };
        let (settings, counters) = (&shared.settings, &mut shared.counters);
        let (flow, counter) = match waiting.verb {
            BulkOp::Put if settings.reverse_put => (Flow::ReversePut, &mut counters.reverse_puts),
            BulkOp::Get if settings.reverse_get => (Flow::ReverseGet, &mut counters.reverse_gets),
            BulkOp::Put => (Flow::Put, &mut counters.puts),
            BulkOp::Get => (Flow::Get, &mut counters.gets),
        };
        let (number, len) = (self.next_transfer, operation.size);
        let request = FrameRecord::Request {
            transfer: number,
            flow,
            len,
            header: waiting.header(),
        };
        if let Err(NoRoom) = builder.push(&request) {
            return Ok(false);
        }
        count(counter);
        self.next_transfer = number.wrapping_add(1);
        self.initiated = add!(self.initiated, 1);
        queue.remove(operations, id);
        must!(operations.all.get_mut(id))
            .ok_or(Error::NoMatch)?
            .stage = Stage::Transfer(Transfer::initiate(number, flow, len));
        self.transfers.push(&mut operations.all, id);
        self.due.push(&mut operations.all, id);
        Ok(true)
    }

    /// Writes the header of the next unsent frame, and posts it.
    fn send_frame<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        endpoint: EndpointId,
        id: Id,
    ) -> Result<(), SendError> {
        shared.domain()?.can_send(endpoint)?;
        let frame = must!(shared.frames.get_mut(id)).ok_or(Error::NoMatch)?;
        let contents = frame.contents;
        // The last connection may not have given it back yet.
        let mut buffer = frame.buffer.take().ok_or(SendError::Wait)?;
        let bytes = buffer
            .get_mut(HEADER..)
            .and_then(|bytes| bytes.get_mut(..contents.len as usize));
        let outgoing = SmsgOptions {
            len: contents.len,
            token: id.to_bits(),
            invalidate: contents.invalidate,
            idle: contents.idle,
        };
        let sealed = self.seal(shared, &contents, bytes.unwrap_or_default());
        let sent = match (must!(sealed), must!(shared.domain())) {
            (Ok(()), Ok(domain)) => domain.send(endpoint, buffer, outgoing),
            _ => Err(Unaccepted(Error::InvalidState, buffer)),
        };
        if let Err(Unaccepted(error, buffer)) = sent {
            shared.restore_frame(id, buffer);
            return Err(error.into());
        }

        self.outbox.posted(shared);
        if let Some(conn) = must!(self.conn.as_mut()) {
            conn.in_flight = add!(conn.in_flight, 1);
        }
        (self.announce, self.idle) = (false, false);
        (self.ack_sent, self.ack_due) = (self.received, Instant::NEVER);
        self.last_sent = shared.now;
        count(&mut shared.counters.frames_sent);
        tally(
            &mut shared.counters.frames_repeated,
            contents.repeated.into(),
        );
        tally(&mut shared.counters.keepalives, contents.idle.into());
        Ok(())
    }

    fn seal<H: Hal<Platform = P>>(
        &self,
        shared: &Shared<H>,
        contents: &Contents,
        bytes: &mut [u8],
    ) -> Result<(), NoRoom> {
        let level = shared.settings.checksum;
        let peer_nonce = self.conn.as_ref().and_then(|conn| conn.nonces.peer);
        let congested = self.congested && shared.quiesce.is_none();
        let pause = match congested {
            // A peer that does not know the flag takes it for a quiesce, which each keepalive
            // renews.
            true => (self.timeout(shared).min(MAX_TIMEOUT).as_millis() / 2) as u32,
            false => shared.wire_pause(),
        };
        let mut header = FrameHeader {
            version: self.terms.version,
            repeated: contents.repeated,
            ack_now: contents.ack_now || shared.quiesce.is_some() || self.closing.is_some(),
            close: contents.close,
            sums_data: level >= Checksum::Immediate,
            congested,
            checksum: 0,
            conn: peer_nonce.unwrap_or(0) as u32,
            sequence: contents.sequence,
            ack: self.received,
            pause,
            timeout: shared.wire_timeout(),
        };
        header.emit(bytes)?;
        let spoil = P::fault(Fault::SpoilFrame);
        if level >= Checksum::Headers || spoil {
            header.checksum = super::spoiled_if(spoil, frame::checksum(bytes, header.sums_data));
            header.emit(bytes)?;
        }
        Ok(())
    }

    /// Notes that the peer's device has the frame with this number.
    pub(crate) fn frame_sent<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>, frame: u64) {
        if let Some(conn) = must!(self.conn.as_mut()) {
            conn.in_flight = sub!(conn.in_flight, 1);
        }
        complete_up_to(&mut self.framed, shared, frame);
    }
}
