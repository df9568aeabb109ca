// SPDX-License-Identifier: GPL-2.0

//! The short path: a small message to an idle peer goes from the caller straight into a frame.

use super::{Session, OUTBOX_LIMIT};
use crate::frames::Contents;
use crate::report::{count, tally};
use crate::shared::{SendError, Shared};
use crate::{BulkOp, SendRequest, MAX_HEADER};
use rgni_hal::{BufferOf, Hal, PayloadOf};
use rgni_util::{add, must, Payload};
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::Builder;

impl<H: Hal> Session<H> {
    /// Packs a message into a buffer of its own, if it can leave at once and overtakes nothing.
    #[inline]
    pub(crate) fn pack_direct(
        &mut self,
        shared: &mut Shared<H>,
        request: &SendRequest<'_>,
        payload: &PayloadOf<H>,
    ) -> Option<(BufferOf<H>, Contents)> {
        let plain = request.verb == BulkOp::Put
            && !request.options.bulk
            && !request.options.confirm
            && request.header.len() <= MAX_HEADER;
        // While a frame is in flight, small messages wait to share the next.
        let idle = self.conn.as_ref()?.frames == 0
            && self.outbox.next_unsent().is_none()
            && self.outbox.len() < OUTBOX_LIMIT
            && self.atomics.is_empty()
            && self.due.is_empty()
            && !self.owes_reply();
        (plain && idle && self.may_start(shared)).then_some(())?;
        let len = self.immediate_size(shared, request.header, payload)?;
        self.conn.as_mut()?.can_send(shared).ok()?;
        shared.frames.reserve_numbered().ok()?;

        let (buffers, size) = (&mut shared.device.as_mut()?.send_buffers, payload.size());
        let mut buffer = buffers.take(add!(len, CreditHeader::SIZE)).ok()?;
        let mut builder = Builder::new(must!(buffer.get_mut(CreditHeader::SIZE..))?);
        let copied = builder.immediate(request.header, size as usize, |room| match size {
            0 => Ok(()),
            _ => payload.read(0, room),
        });
        if copied != Ok(Ok(())) {
            buffers.give(buffer);
            return None;
        }
        count(&mut shared.counters.immediate_sent);
        tally(&mut shared.counters.immediate_bytes, size);
        let contents = Contents {
            len: len as u32,
            sequence: self.take_sequence(shared.now),
            ..Contents::default()
        };
        Some((buffer, contents))
    }

    /// Sends what [`Session::pack_direct`] made. After an error the frame waits like any other.
    ///
    /// It sets no timer: the one for the next keepalive comes long before any time-out.
    #[inline]
    pub(crate) fn send_direct(
        &mut self,
        shared: &mut Shared<H>,
        frame: (BufferOf<H>, Contents),
        payload: PayloadOf<H>,
    ) -> Result<(), SendError> {
        let Some(id) = (self.outbox).make_direct(&mut shared.frames, frame, payload, shared.now)
        else {
            return Ok(());
        };
        let posted = self.post_frame(shared, id);
        self.outbox.place(&mut shared.frames, id, posted.is_ok());
        if let Some((conn, device)) = self.conn.as_mut().zip(shared.device.as_mut()) {
            conn.ring(device);
        }
        posted
    }
}
