// SPDX-License-Identifier: GPL-2.0

//! Packs a session's work into frames, and sends them.

use super::{complete_up_to, Session};
use crate::conn::{Conn, SendAttr};
use crate::frames::Contents;
use crate::history::History;
use crate::operation::{Queue, Stage};
use crate::report::{count, tally};
use crate::shared::{SendError, Shared, MAX_TIMEOUT};
use crate::transfer::Transfer;
use crate::{BulkOp, Cause, Checksum, Outcome};
use rgni_hal::{Failure, Hal, PayloadOf};
use rgni_util::{
    add, bug, must, sub, Error, Fault, Id, Instant, Payload, Platform, Storage, Unaccepted,
};
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::{self, Builder, Flow, FrameHeader, FrameRecord, CONTROL_SIZE};
use rgni_wire::NoRoom;

/// The most frames kept for a peer that returns credits but acknowledges nothing.
pub(crate) const OUTBOX_LIMIT: u32 = 64;

impl<H: Hal> Session<H> {
    /// Whether [`Session::transmit`] could have anything to do but wait for the time to pass.
    #[inline]
    pub(crate) fn has_work(&self, queue: &Queue) -> bool {
        let conn_due = |conn: &Conn| conn.needs_flush() || conn.owes_words_key;
        self.announce
            || !queue.list().is_empty()
            || self.outbox.next_unsent().is_some()
            || self.owes_reply()
            || !self.due.is_empty()
            || !self.atomics.is_empty()
            || self.closing.is_some()
            || self.conn.as_ref().map_or(true, conn_due)
    }

    /// Sends all that credits and queues allow, under one doorbell.
    pub(crate) fn transmit(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
    ) -> Result<(), SendError> {
        if self.conn.is_none() {
            return self
                .closing()
                .map_or(Ok(()), |c| Err(SendError::Session(c)));
        }
        let result = self.send_all(shared, history, queue);
        if let Err(SendError::Conn(_) | SendError::Session(_)) = result {
            return result;
        }
        self.conn()?.flush(shared)?;
        match (self.closing, &self.conn) {
            (Some(closing), Some(conn))
                if closing.announced && conn.frames == 0 && self.outbox.next_unsent().is_none() =>
            {
                Err(SendError::Session(closing.cause))
            }
            _ => result,
        }
    }

    fn send_all(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
    ) -> Result<(), SendError> {
        // While a frame is in flight, small messages wait to share the next. Its
        // completion is due within a round trip, and sends them.
        let gathering = self.conn.as_ref().is_some_and(|conn| conn.frames > 0);
        let mut blocked = Ok(());
        loop {
            while let Some(frame) = self.outbox.next_unsent() {
                self.conn()?.can_send(shared)?;
                self.post_frame(shared, frame)?;
                self.outbox.posted(&mut shared.frames);
            }
            self.post_atomics(shared)?;
            let messages = self.may_start(shared)
                && !queue.list().is_empty()
                && (!gathering || queue.bytes() >= self.terms.frame_size.into());
            let header_due = self.announce || self.conn()?.credits.update_due();
            let records = messages
                || self.owes_reply()
                || !self.due.is_empty()
                || self.owes_key()
                || self.has_uncounted(shared);
            let close = self.must_announce_close(shared.now);
            if self.closing.is_some_and(|c| c.announced) || !(records || header_due || close) {
                return blocked;
            }
            self.conn()?.can_send(shared)?;
            if close {
                self.make_close_frame(shared)?;
                continue;
            }
            let (verdicts, atomics) = (self.verdicts.len(), self.atomics.len());
            blocked = self.make_frame(shared, history, queue, header_due);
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

    #[inline]
    pub(super) fn may_start(&self, shared: &Shared<H>) -> bool {
        let paused = shared.quiesce.is_some() || self.peer_quiesced || self.peer_congested;
        !paused && self.closing.is_none()
    }

    fn must_announce_close(&self, now: Instant) -> bool {
        let finished = !self.has_operations() && !self.owes_reply();
        self.closing.is_some_and(|c| finished || c.deadline <= now)
    }

    fn make_close_frame(&mut self, shared: &mut Shared<H>) -> Result<(), SendError> {
        if H::Platform::fault(Fault::BreakAtClose) {
            return Err(SendError::Conn(Cause::Conn(Failure::Flushed)));
        }
        shared.frames.all.reserve(1)?;
        let buffer = shared.device()?.send_buffers.take_urgent()?;
        let contents = Contents {
            len: FrameHeader::SIZE as u32,
            close: !H::Platform::fault(Fault::WithholdClose),
            ..Contents::default()
        };
        self.outbox.push(&mut shared.frames, buffer, contents);
        if let Some(closing) = &mut self.closing {
            closing.announced = true;
        }
        Ok(())
    }

    /// Queues one frame, unless there is nothing to put in it. An error says what
    /// held the rest back; the frame may have been queued all the same.
    fn make_frame(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        queue: &mut Queue,
        header_due: bool,
    ) -> Result<(), SendError> {
        // A numbered frame keeps its memory until it is acknowledged. So it must not take
        // the last, or two sides that are short could not acknowledge each other.
        let len = self.next_frame_size(shared, queue);
        let reserved = shared.frames.reserve_numbered();
        let taken = reserved.and_then(|()| shared.device()?.send_buffers.take(len));
        let (mut buffer, mut result) = match taken {
            Ok(buffer) => (buffer, Ok(())),
            Err(error) => {
                shared.frames.all.reserve(1)?;
                (
                    shared.device()?.send_buffers.take_urgent()?,
                    Err(error.into()),
                )
            }
        };
        let end = add!(self.terms.frame_size as usize, CreditHeader::SIZE).min(buffer.len());
        let room = buffer.get_mut(CreditHeader::SIZE..end);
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
        let stepped = self.step_transfers(shared, history, &mut builder, &mut contents);

        contents.len = builder.size() as u32;
        let empty = builder.size() == FrameHeader::SIZE;
        contents.idle = empty && self.idle;
        if builder.is_numbered() {
            contents.sequence = self.take_sequence(shared.now);
        }
        if empty && !header_due {
            shared.device()?.send_buffers.give(buffer);
        } else {
            self.outbox.push(&mut shared.frames, buffer, contents);
        }
        // What ends the connection outranks what only holds work back.
        let results = [stepped, result, keyed];
        let grave = |result: &_| matches!(result, Err(SendError::Conn(_) | SendError::Session(_)));
        (results.into_iter().find(grave)).unwrap_or(stepped.and(result).and(keyed))
    }

    pub(super) fn next_sequence(&self) -> u64 {
        add!(self.sent, 1)
    }

    #[inline]
    pub(super) fn take_sequence(&mut self, now: Instant) -> u64 {
        if self.acknowledged.0 == self.sent {
            self.acknowledged.1 = now;
        }
        self.sent = self.next_sequence();
        self.sent
    }

    /// The most that the next send needs for all that waits.
    fn next_frame_size(&self, shared: &Shared<H>, queue: &Queue) -> usize {
        let lists = [self.due.len() as usize, self.atomics.len() as usize];
        let replies = [self.verdicts.len(), self.answers.len()];
        // One more for the key to our words.
        let control = lists
            .into_iter()
            .chain(replies)
            .fold(1, usize::saturating_add);
        let messages = match self.may_start(shared) {
            true => queue.packed_size().min(self.terms.frame_size.into()) as usize,
            false => 0,
        };
        (control.saturating_mul(CONTROL_SIZE))
            .saturating_add(messages)
            .saturating_add(CreditHeader::SIZE + FrameHeader::SIZE)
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

    fn pack_messages(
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

    fn fits_immediate(&self, shared: &Shared<H>, id: Id) -> bool {
        match shared
            .operations
            .all
            .get(id)
            .map(|it| (&it.stage, &it.payload))
        {
            Some((Stage::Waiting(waiting), Some(payload))) => {
                waiting.verb == BulkOp::Put
                    && !waiting.options.bulk
                    && self
                        .immediate_size(shared, waiting.header(), payload)
                        .is_some()
            }
            _ => false,
        }
    }

    /// The size of a frame with only this message, if its payload may travel in one.
    #[inline]
    pub(super) fn immediate_size(
        &self,
        shared: &Shared<H>,
        header: &[u8],
        payload: &PayloadOf<H>,
    ) -> Option<usize> {
        let size = payload.size();
        let record = frame::immediate_size(header.len(), size as usize);
        let frame = record.saturating_add(FrameHeader::SIZE);
        let fits = size <= shared.config.max_immediate && frame <= self.terms.frame_size as usize;
        (fits && (size == 0 || payload.cpu_accessible())).then_some(frame)
    }

    /// Returns whether the message left the queue.
    fn pack_immediate(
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
    fn pack_request(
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

    /// Writes a frame's header and posts it, after [`Conn::can_send`].
    pub(super) fn post_frame(&mut self, shared: &mut Shared<H>, id: Id) -> Result<(), SendError> {
        let mut header = self.header(shared);
        let (device, level) = (shared.device.as_mut(), shared.settings.checksum);
        let (device, conn) = must!(device.zip(self.conn.as_mut())).ok_or(Error::InvalidState)?;
        let frame = must!(shared.frames.all.get_mut(id)).ok_or(Error::NoMatch)?;
        let contents = frame.contents;
        // The last connection may not have given it back yet.
        let buffer = frame.buffer.as_mut().ok_or(SendError::Wait)?;
        if H::Platform::fault(Fault::Send) {
            return Err(Error::Device.into());
        }
        (header.repeated, header.close) = (contents.repeated, contents.close);
        header.ack_now |= contents.ack_now;
        header.sequence = contents.sequence;
        let end = add!(contents.len as usize, CreditHeader::SIZE);
        let bytes = buffer.get_mut(CreditHeader::SIZE..end).unwrap_or_default();
        must!(seal::<H>(header, level, bytes)).map_err(|_| Error::InvalidState)?;

        let attr = SendAttr {
            token: id.to_bits(),
            len: contents.len,
            invalidate: contents.invalidate,
            idle: contents.idle,
        };
        let buffer = frame.buffer.take().ok_or(SendError::Wait)?;
        if let Err(Unaccepted(error, buffer)) = conn.send(device, buffer, &attr) {
            frame.buffer = Some(buffer);
            return Err(error.into());
        }
        conn.frames = add!(conn.frames, 1);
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

    /// What every frame says of the session as it stands now.
    #[inline]
    fn header(&self, shared: &Shared<H>) -> FrameHeader {
        let peer_nonce = self.conn.as_ref().and_then(|conn| conn.nonces.peer);
        let congested = self.congested && shared.quiesce.is_none();
        let pause = match congested {
            // A peer that does not know the flag takes it for a quiesce, which each keepalive
            // renews.
            true => (self.timeout(shared).min(MAX_TIMEOUT).as_millis() / 2) as u32,
            false => shared.wire_pause(),
        };
        FrameHeader {
            version: self.terms.version,
            ack_now: shared.quiesce.is_some() || self.closing.is_some(),
            sums_data: shared.settings.checksum >= Checksum::Immediate,
            congested,
            conn: peer_nonce.unwrap_or(0) as u32,
            ack: self.received,
            pause,
            timeout: shared.wire_timeout(),
            ..FrameHeader::default()
        }
    }

    /// Notes that the peer's device has a frame, whose number is `sequence`. Returns the payload
    /// of a message that was sent directly in it.
    #[inline]
    pub(crate) fn frame_sent(
        &mut self,
        shared: &mut Shared<H>,
        frame: Id,
        sequence: u64,
    ) -> Option<PayloadOf<H>> {
        let conn = must!(self.conn.as_mut())?;
        conn.frames = sub!(conn.frames, 1);
        complete_up_to(&mut self.framed, shared, sequence);
        self.outbox.take_direct(&mut shared.frames, frame)
    }
}

#[inline]
fn seal<H: Hal>(mut header: FrameHeader, level: Checksum, bytes: &mut [u8]) -> Result<(), NoRoom> {
    header.emit(bytes)?;
    let spoil = H::Platform::fault(Fault::SpoilFrame);
    if level >= Checksum::Headers || spoil {
        header.checksum = super::spoiled_if(spoil, frame::checksum(bytes, header.sums_data));
        header.emit(bytes)?;
    }
    Ok(())
}
