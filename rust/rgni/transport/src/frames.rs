// SPDX-License-Identifier: GPL-2.0

//! Outgoing frames. Numbered ones are kept until acknowledged, and are sent again on a new
//! connection.
//!
//! A frame's id is the token of its send. A message that is sent directly has no other record
//! than its frame.

use crate::buffers::SendBuffers;
use crate::Outcome;
use rgni_util::{add, must, sub, Id, Instant, List, ListItem, ListNode, Payload, Platform};
use rgni_util::{Result, Slab};

/// Slots at the start, so that frames can be made when allocations fail.
const FIRST_SLOTS: u32 = 32;
/// The slots that numbered frames leave free.
const UNNUMBERED_SLOTS: u32 = 4;

/// The list kind of frames whose message has ended.
const ENDED: u8 = 1;

/// What is known of a frame before its header is written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Contents {
    pub(crate) len: u32,
    /// Zero for a frame that ends with its connection.
    pub(crate) sequence: u64,
    pub(crate) repeated: bool,
    pub(crate) ack_now: bool,
    pub(crate) close: bool,
    pub(crate) idle: bool,
    pub(crate) invalidate: Option<u32>,
}

pub(crate) struct Frame<P: Platform> {
    /// `None` while the device has it.
    pub(crate) buffer: Option<P::Buffer>,
    pub(crate) contents: Contents,
    /// That of the message that was sent directly in it, until the owner has it back.
    payload: Option<P::Payload>,
    /// How that message ended.
    outcome: Option<Outcome>,
    /// It only waits for its buffer, or for the owner.
    discarded: bool,
    place: ListNode,
    ended: ListNode,
}

impl<P: Platform> ListItem for Frame<P> {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.place
    }
}

impl<P: Platform> ListItem<ENDED> for Frame<P> {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.ended
    }
}

/// Where the buffers of discarded frames go. Without a device they are freed.
pub(crate) type Recycler<'a, P> = Option<&'a mut SendBuffers<P>>;

/// All frames of a transport.
pub(crate) struct Frames<P: Platform> {
    pub(crate) all: Slab<P, Frame<P>>,
    /// How many of them hold a payload.
    pub(crate) payloads: u32,
    ended: List<ENDED>,
}

impl<P: Platform> Frames<P> {
    pub(crate) fn new() -> Result<Self> {
        let mut all = Slab::new(u32::MAX);
        all.reserve(FIRST_SLOTS)?;
        Ok(Self {
            all,
            payloads: 0,
            ended: List::default(),
        })
    }

    /// Reserves a slot, as long as that leaves some for frames that are not kept.
    pub(crate) fn reserve_numbered(&mut self) -> Result {
        self.all.reserve(UNNUMBERED_SLOTS + 1)
    }

    /// Makes a frame, for which the caller has reserved a slot.
    #[inline(always)]
    fn insert(&mut self, buffer: P::Buffer, contents: Contents) -> Option<Id> {
        let frame = Frame {
            buffer: Some(buffer),
            contents,
            payload: None,
            outcome: None,
            discarded: false,
            place: ListNode::default(),
            ended: ListNode::default(),
        };
        must!(self.all.insert(frame)).ok()
    }

    #[inline(always)]
    fn discard(&mut self, id: Id, buffers: Recycler<'_, P>) {
        let Some(frame) = must!(self.all.get_mut(id)) else {
            return;
        };
        frame.discarded = true;
        if frame.payload.is_some() {
            return;
        }
        if let Some(buffer) = frame.buffer.take() {
            self.all.remove(id);
            if let Some(buffers) = buffers {
                buffers.give(buffer);
            }
        }
    }

    /// Takes a frame's buffer back from the device, and returns the frame's number.
    #[inline]
    pub(crate) fn restore(&mut self, id: Id, buffer: P::Buffer, to: Recycler<'_, P>) -> u64 {
        let Some(frame) = must!(self.all.get_mut(id)) else {
            return 0;
        };
        frame.buffer = Some(buffer);
        let sequence = frame.contents.sequence;
        if frame.discarded {
            self.discard(id, to);
        }
        sequence
    }

    fn sequence_of(&self, frame: Id) -> u64 {
        must!(self.all.get(frame)).map_or(0, |frame| frame.contents.sequence)
    }

    #[inline]
    fn take_payload(&mut self, id: Id) -> Option<P::Payload> {
        self.payloads = sub!(self.payloads, 1);
        must!(self.all.get_mut(id).and_then(|frame| frame.payload.take()))
    }

    pub(crate) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// A message that was sent directly, and ended otherwise than with its send.
    pub(crate) fn take_ended(&mut self, buffers: Recycler<'_, P>) -> Option<(P::Payload, Outcome)> {
        let id = self.ended.pop(&mut self.all)?;
        let payload = self.take_payload(id)?;
        let frame = must!(self.all.get(id))?;
        let outcome = frame.outcome.unwrap_or(Outcome::Delivered(payload.size()));
        if frame.discarded {
            self.discard(id, buffers);
        }
        Some((payload, outcome))
    }

    /// Ends the DMA mappings of the kept frames, which would hold their device.
    pub(crate) fn unmap_all(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.all.advance(&mut cursor) {
            if let Some(buffer) = self.all.get_mut(id).and_then(|it| it.buffer.as_mut()) {
                P::unmap(buffer);
            }
        }
    }
}

/// The frames of one session.
#[derive(Default)]
pub(crate) struct Outbox {
    /// Not yet posted on this connection.
    unsent: List,
    /// Posted and numbered.
    unacknowledged: List,
    /// The frame whose message has not ended, and when that was submitted.
    direct: Option<(Id, Instant)>,
}

impl Outbox {
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        add!(self.unsent.len(), self.unacknowledged.len())
    }

    #[inline]
    pub(crate) fn next_unsent(&self) -> Option<Id> {
        self.unsent.first()
    }

    /// Queues a frame, for which the caller has reserved a slot.
    pub(crate) fn push<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        buffer: P::Buffer,
        contents: Contents,
    ) {
        if let Some(id) = frames.insert(buffer, contents) {
            self.unsent.push(&mut frames.all, id);
        }
    }

    /// Makes the frame of a message that is sent directly. Follow it with [`Outbox::place`].
    #[inline]
    pub(crate) fn make_direct<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        (buffer, contents): (P::Buffer, Contents),
        payload: P::Payload,
        now: Instant,
    ) -> Option<Id> {
        let id = frames.insert(buffer, contents)?;
        frames.all.get_mut(id)?.payload = Some(payload);
        frames.payloads = add!(frames.payloads, 1);
        self.direct = Some((id, now));
        Some(id)
    }

    /// Lists a numbered frame that is on no list.
    #[inline(always)]
    pub(crate) fn place<P: Platform>(&mut self, frames: &mut Frames<P>, id: Id, posted: bool) {
        match posted {
            true => self.unacknowledged.push(&mut frames.all, id),
            false => self.unsent.push(&mut frames.all, id),
        }
    }

    /// Notes that the next unsent frame was posted.
    pub(crate) fn posted<P: Platform>(&mut self, frames: &mut Frames<P>) {
        match must!(self.unsent.pop(&mut frames.all)) {
            // The device has its buffer.
            Some(id) if frames.sequence_of(id) == 0 => frames.discard(id, None),
            Some(id) => self.place(frames, id, true),
            None => {}
        }
    }

    /// When the message was submitted that was sent directly and has not ended.
    #[inline]
    pub(crate) fn direct_since(&self) -> Option<Instant> {
        self.direct.map(|(_, since)| since)
    }

    /// The payload of that message, if `frame` is its frame.
    #[inline]
    pub(crate) fn take_direct<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        frame: Id,
    ) -> Option<P::Payload> {
        self.direct.filter(|&(id, _)| id == frame)?;
        self.direct = None;
        frames.take_payload(frame)
    }

    /// Ends that message, as delivered unless there is a `failure`.
    pub(crate) fn end_direct<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        failure: Option<Outcome>,
    ) {
        let Some((id, _)) = self.direct.take() else {
            return;
        };
        if let Some(frame) = must!(frames.all.get_mut(id)) {
            frame.outcome = failure;
            frames.ended.push(&mut frames.all, id);
        }
    }

    #[inline(always)]
    pub(crate) fn acknowledge<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        mut buffers: Recycler<'_, P>,
        ack: u64,
    ) {
        if self
            .direct
            .is_some_and(|(id, _)| frames.sequence_of(id) <= ack)
        {
            self.end_direct(frames, None);
        }
        for list in [&mut self.unacknowledged, &mut self.unsent] {
            while let Some(id) = list.first() {
                if !(1..=ack).contains(&frames.sequence_of(id)) {
                    break;
                }
                list.remove(&mut frames.all, id);
                frames.discard(id, buffers.as_deref_mut());
            }
        }
    }

    /// Lines the numbered frames up for the next connection, and drops the others.
    pub(crate) fn rewind<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        mut buffers: Recycler<'_, P>,
    ) {
        for mut list in [&mut self.unacknowledged, &mut self.unsent].map(core::mem::take) {
            while let Some(id) = list.pop(&mut frames.all) {
                match frames.all.get_mut(id).map(|frame| &mut frame.contents) {
                    Some(contents) if contents.sequence != 0 => {
                        contents.repeated = true;
                        contents.invalidate = None;
                        self.unsent.push(&mut frames.all, id);
                    }
                    _ => frames.discard(id, buffers.as_deref_mut()),
                }
            }
        }
    }

    /// Drops all frames. A message that has not ended gets `outcome`.
    pub(crate) fn clear<P: Platform>(
        &mut self,
        frames: &mut Frames<P>,
        mut buffers: Recycler<'_, P>,
        outcome: Outcome,
    ) {
        self.end_direct(frames, Some(outcome));
        self.rewind(frames, buffers.as_deref_mut());
        self.acknowledge(frames, buffers, u64::MAX);
    }
}
