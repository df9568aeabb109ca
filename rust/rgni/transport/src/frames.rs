// SPDX-License-Identifier: GPL-2.0

//! A session's outgoing frames. Numbered ones are kept until acknowledged, and are
//! sent again on a new connection.

use crate::shared::Shared;
use rgni_hal::{BufferOf, Hal};
use rgni_util::{add, bug, must, Id, List, ListItem, ListNode, Platform, Result};

/// Slots at the start, so that frames can be made when allocations fail.
pub(crate) const FIRST_SLOTS: u32 = 32;
/// The slots that numbered frames leave free.
const UNNUMBERED_SLOTS: u32 = 4;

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
    /// `None` while the fabric has it.
    pub(crate) buffer: Option<P::Buffer>,
    pub(crate) contents: Contents,
    /// It only waits for its buffer.
    discarded: bool,
    list_node: ListNode,
}

impl<P: Platform> ListItem for Frame<P> {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

impl<H: Hal> Shared<H> {
    /// Reserves a slot and takes a buffer, as long as that leaves some for other frames.
    pub(crate) fn room_for_numbered_frame(&mut self) -> Result<BufferOf<H>> {
        self.frames.reserve(UNNUMBERED_SLOTS + 1)?;
        self.domain()?.buffer()
    }

    fn discard_frame(&mut self, id: Id) {
        match must!(self.frames.get_mut(id)) {
            Some(frame) if frame.buffer.is_none() => frame.discarded = true,
            _ => {
                let buffer = self.frames.remove(id).and_then(|frame| frame.buffer);
                if let Some((domain, buffer)) = self.domain.as_mut().zip(buffer) {
                    domain.recycle(buffer);
                }
            }
        }
    }

    /// Takes a frame's buffer back from the fabric, and returns the frame's number.
    pub(crate) fn restore_frame(&mut self, id: Id, buffer: BufferOf<H>) -> u64 {
        let Some(frame) = must!(self.frames.get_mut(id)) else {
            return 0;
        };
        frame.buffer = Some(buffer);
        let sequence = frame.contents.sequence;
        if frame.discarded {
            self.discard_frame(id);
        }
        sequence
    }

    fn sequence_of(&self, frame: Id) -> u64 {
        must!(self.frames.get(frame)).map_or(0, |f| f.contents.sequence)
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// Not yet posted on this connection.
    unsent: List,
    /// Posted and numbered.
    unacknowledged: List,
}

impl Outbox {
    pub(crate) fn len(&self) -> u32 {
        add!(self.unsent.len(), self.unacknowledged.len())
    }

    pub(crate) fn next_unsent(&self) -> Option<Id> {
        self.unsent.first()
    }

    /// Queues a frame, for which the caller has reserved a slot.
    pub(crate) fn push<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        buffer: BufferOf<H>,
        contents: Contents,
    ) {
        let frame = Frame {
            buffer: Some(buffer),
            contents,
            discarded: false,
            list_node: ListNode::default(),
        };
        if let Ok(id) = must!(shared.frames.insert(frame)) {
            self.unsent.push(&mut shared.frames, id);
        }
    }

    /// Notes that the next unsent frame was posted.
    pub(crate) fn posted<H: Hal>(&mut self, shared: &mut Shared<H>) {
        match self.unsent.pop(&mut shared.frames) {
            Some(id) if shared.sequence_of(id) == 0 => shared.discard_frame(id),
            Some(id) => self.unacknowledged.push(&mut shared.frames, id),
            None => bug!("a frame was posted that was not queued"),
        }
    }

    pub(crate) fn acknowledge<H: Hal>(&mut self, shared: &mut Shared<H>, ack: u64) {
        for list in [&mut self.unacknowledged, &mut self.unsent] {
            while let Some(id) = list.first() {
                if !(1..=ack).contains(&shared.sequence_of(id)) {
                    break;
                }
                list.remove(&mut shared.frames, id);
                shared.discard_frame(id);
            }
        }
    }

    /// Lines the numbered frames up for the next connection, and drops the others.
    pub(crate) fn rewind<H: Hal>(&mut self, shared: &mut Shared<H>) {
        for mut list in [&mut self.unacknowledged, &mut self.unsent].map(core::mem::take) {
            while let Some(id) = list.pop(&mut shared.frames) {
                match shared.frames.get_mut(id).map(|frame| &mut frame.contents) {
                    Some(contents) if contents.sequence != 0 => {
                        contents.repeated = true;
                        contents.invalidate = None;
                        self.unsent.push(&mut shared.frames, id);
                    }
                    _ => shared.discard_frame(id),
                }
            }
        }
    }

    pub(crate) fn clear<H: Hal>(&mut self, shared: &mut Shared<H>) {
        self.rewind(shared);
        self.acknowledge(shared, u64::MAX);
    }
}
