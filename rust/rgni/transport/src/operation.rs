// SPDX-License-Identifier: GPL-2.0

//! Messages, transfers and atomics, from their start to their one completion.

use crate::atomic_progress::AtomicProgress;
use crate::transfer::{RdmaProgress, Transfer};
use crate::{AtomicRequest, BulkOp, Outcome, SendOptions, SendRequest, SpareRails, MAX_HEADER};
use rgni_util::{
    add, bug, must, sub, Error, Id, Instant, List, ListItem, ListNode, Payload, Platform, Result,
    Slab, Unaccepted,
};
use rgni_wire::frame;

/// The most unfinished operations of one transport.
const LIMIT: u32 = 1 << 18;
/// Slots at the start, so that ordinary loads never allocate.
const RESERVE: u32 = 256;

/// The list kind of transfers that can take a step.
pub(crate) const DUE: u8 = 1;

/// A message that has not left.
pub(crate) struct Waiting {
    pub(crate) verb: BulkOp,
    pub(crate) options: SendOptions,
    /// It is no message, but this.
    pub(crate) atomic: Option<AtomicRequest>,
    /// The most that it adds to a frame.
    packed_size: u32,
    header_len: usize,
    header: [u8; MAX_HEADER],
}

impl Waiting {
    /// `inline` is the size of the payload, if that may travel in the frame.
    pub(crate) fn new(request: &SendRequest<'_>, inline: u32) -> Result<Self> {
        let mut header = [0; MAX_HEADER];
        let room = header.get_mut(..request.header.len());
        room.ok_or(Error::InvalidArgument)?
            .copy_from_slice(request.header);
        let len = request.header.len();
        let rendezvous = add!(frame::request_size(len), frame::CONTROL_SIZE);
        Ok(Self {
            packed_size: frame::immediate_size(len, inline as usize).max(rendezvous) as u32,
            verb: request.verb,
            options: request.options,
            atomic: None,
            header_len: len,
            header,
        })
    }

    pub(crate) fn atomic(request: &AtomicRequest) -> Self {
        Self {
            verb: BulkOp::Put,
            options: SendOptions {
                fail_fast: SpareRails::both(request.fail_fast),
                ..SendOptions::default()
            },
            atomic: Some(*request),
            packed_size: frame::CONTROL_SIZE as u32,
            header_len: 0,
            header: [0; MAX_HEADER],
        }
    }

    pub(crate) fn header(&self) -> &[u8] {
        self.header.get(..self.header_len).unwrap_or_default()
    }
}

pub(crate) enum Stage {
    Waiting(Waiting),
    /// An immediate message in the frame with this number.
    Framed(u64),
    Transfer(Transfer),
    Atomic(AtomicProgress),
}

pub(crate) struct Operation<P: Platform> {
    /// `None` before a request is accepted, and while the device has it.
    pub(crate) payload: Option<P::Payload>,
    pub(crate) size: u32,
    pub(crate) started: Instant,
    pub(crate) stage: Stage,
    /// Once set, the operation only waits for its payload.
    pub(crate) outcome: Option<Outcome>,
    /// No peer or session knows it any more.
    pub(crate) orphan: bool,
    place: ListNode,
    due: ListNode,
}

impl<P: Platform> ListItem for Operation<P> {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.place
    }
}

impl<P: Platform> ListItem<DUE> for Operation<P> {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.due
    }
}

impl<P: Platform> Operation<P> {
    pub(crate) fn new(stage: Stage, size: u32, started: Instant) -> Self {
        Self {
            payload: None,
            size,
            started,
            stage,
            outcome: None,
            orphan: false,
            place: ListNode::default(),
            due: ListNode::default(),
        }
    }

    /// Whether it is a peer's request that the owner has not answered.
    pub(crate) fn is_unanswered(&self) -> bool {
        matches!(&self.stage, Stage::Transfer(transfer) if transfer.is_unanswered())
    }

    pub(crate) fn is_atomic(&self) -> bool {
        match &self.stage {
            Stage::Waiting(waiting) => waiting.atomic.is_some(),
            stage => matches!(stage, Stage::Atomic(_)),
        }
    }

    /// Whether a device may be using the payload.
    pub(crate) fn is_busy(&self) -> bool {
        self.payload.is_none() && !self.is_unanswered()
    }
}

/// All operations of a transport.
pub(crate) struct Operations<P: Platform> {
    pub(crate) all: Slab<P, Operation<P>>,
    /// How many of them are atomics.
    pub(crate) atomics: u32,
    done: List,
}

impl<P: Platform> Operations<P> {
    pub(crate) fn new() -> Result<Self> {
        let mut all = Slab::new(LIMIT);
        all.reserve(RESERVE)?;
        Ok(Self {
            all,
            atomics: 0,
            done: List::default(),
        })
    }

    #[inline]
    pub(crate) fn get(&mut self, id: Id) -> Result<&mut Operation<P>> {
        must!(self.all.get_mut(id)).ok_or(Error::NoMatch)
    }

    #[inline]
    pub(crate) fn transfer(&mut self, id: Id) -> Result<&mut Transfer> {
        match &mut self.get(id)?.stage {
            Stage::Transfer(transfer) => Ok(transfer),
            _ => {
                bug!("an operation is no transfer");
                Err(Error::InvalidState)
            }
        }
    }

    pub(crate) fn rdma(&mut self, id: Id) -> Result<&mut RdmaProgress> {
        must!(self.transfer(id)?.rdma.as_mut()).ok_or(Error::InvalidState)
    }

    /// Ends an operation that is on no list. An outcome that it has already stands.
    pub(crate) fn end(&mut self, id: Id, outcome: Outcome) {
        let Some(operation) = must!(self.all.get_mut(id)) else {
            return;
        };
        operation.outcome.get_or_insert(outcome);
        operation.orphan = true;
        if operation.is_unanswered() {
            self.all.remove(id);
        } else if operation.payload.is_some() {
            self.done.push(&mut self.all, id);
        }
    }

    /// Takes a payload back from the device. Returns whether a session needs to know.
    pub(crate) fn restore(&mut self, id: Id, payload: P::Payload) -> bool {
        let Some(operation) = must!(self.all.get_mut(id)) else {
            return false;
        };
        operation.payload = Some(payload);
        let orphan = operation.orphan;
        if orphan {
            self.done.push(&mut self.all, id);
        }
        !orphan
    }

    pub(crate) fn has_done(&self) -> bool {
        !self.done.is_empty()
    }

    /// The next one that has ended, and whether it is an atomic.
    pub(crate) fn take_done(&mut self) -> Option<(P::Payload, Outcome, bool)> {
        let id = self.done.pop(&mut self.all)?;
        let operation = must!(self.all.remove(id))?;
        let atomic = operation.is_atomic();
        self.atomics = sub!(self.atomics, u32::from(atomic));
        let (payload, outcome) = must!(operation.payload.zip(operation.outcome))?;
        Some((payload, outcome, atomic))
    }

    /// When the oldest operation of `list` started.
    pub(crate) fn oldest(&self, list: &List) -> Option<Instant> {
        Some(must!(self.all.get(list.first()?))?.started)
    }
}

/// A peer's messages that have not left.
#[derive(Default)]
pub(crate) struct Queue {
    list: List,
    /// Their headers and payloads, however those travel.
    bytes: u64,
    /// The most that they add to frames.
    packed_size: u64,
    fail_fast: u32,
}

impl Queue {
    pub(crate) fn list(&self) -> &List {
        &self.list
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn packed_size(&self) -> u64 {
        self.packed_size
    }

    pub(crate) fn has_fail_fast(&self) -> bool {
        self.fail_fast > 0
    }

    fn share<P: Platform>(operation: Option<&Operation<P>>) -> (u64, u64, u32) {
        match operation.map(|operation| (&operation.stage, operation.size)) {
            Some((Stage::Waiting(waiting), size)) => (
                frame::immediate_size(waiting.header_len, size as usize) as u64,
                waiting.packed_size.into(),
                (waiting.options.fail_fast != SpareRails::default()).into(),
            ),
            _ => {
                bug!("a queue holds a message that has left");
                (0, 0, 0)
            }
        }
    }

    pub(crate) fn push<P: Platform>(
        &mut self,
        operations: &mut Operations<P>,
        waiting: Waiting,
        payload: P::Payload,
        now: Instant,
    ) -> Result<Id, Unaccepted<P::Payload>> {
        let operation = Operation::new(Stage::Waiting(waiting), payload.size(), now);
        let (bytes, packed_size, fail_fast) = Self::share(Some(&operation));
        let atomic = operation.is_atomic();
        let id = match operations.all.insert(operation) {
            Ok(id) => id,
            Err(Unaccepted(error, _)) => return Err(Unaccepted(error, payload)),
        };
        operations.restore(id, payload);
        self.list.push(&mut operations.all, id);
        self.bytes = add!(self.bytes, bytes);
        self.packed_size = add!(self.packed_size, packed_size);
        self.fail_fast = add!(self.fail_fast, fail_fast);
        operations.atomics = add!(operations.atomics, u32::from(atomic));
        Ok(id)
    }

    pub(crate) fn remove<P: Platform>(&mut self, operations: &mut Operations<P>, id: Id) {
        let (bytes, packed_size, fail_fast) = Self::share(operations.all.get(id));
        self.list.remove(&mut operations.all, id);
        self.bytes = sub!(self.bytes, bytes);
        self.packed_size = sub!(self.packed_size, packed_size);
        self.fail_fast = sub!(self.fail_fast, fail_fast);
    }

    /// Ends the messages that `chosen` picks, and returns whether there were any.
    pub(crate) fn fail<P: Platform>(
        &mut self,
        operations: &mut Operations<P>,
        outcome: Outcome,
        chosen: impl Fn(&SendOptions, Instant) -> bool,
    ) -> bool {
        let before = self.list.len();
        let mut next = self.list.first();
        while let Some(id) = next {
            next = self.list.next(&mut operations.all, id);
            let picked = operations.all.get(id).is_some_and(|operation| {
                matches!(&operation.stage, Stage::Waiting(w) if chosen(&w.options, operation.started))
            });
            if picked {
                self.remove(operations, id);
                operations.end(id, outcome);
            }
        }
        self.list.len() < before
    }
}
