// SPDX-License-Identifier: GPL-2.0

//! What a QP keeps for its work, in a ring that grows as needed.

#![forbid(unsafe_code)]

use crate::{
    buffer::DmaBuffer,
    cm::Ah,
    cq::{WcError, WrId},
    mr::Invalidation,
    owned::InUse,
    quiet,
};
use kernel::{prelude::*, sync::Arc};

/// Half of what the count in an id can tell apart.
const MAX_DEPTH: usize = 2048;

/// What work holds while the device may use it.
pub enum WrHeld {
    /// The buffer of a send.
    Send(DmaBuffer),
    /// The buffer and the AH of a datagram.
    Datagram(DmaBuffer, Arc<Ah>),
    /// The mapping of a write or a read.
    Rdma(InUse),
    /// The buffer that an atomic leaves the old value in.
    Atomic(DmaBuffer),
    /// The MR of a registration.
    Register(InUse),
    /// That of an invalidation.
    Invalidate(Invalidation),
}

/// Work that the device is done with.
pub struct EndedWr {
    /// As given when it was posted.
    pub token: u64,
    /// How it ended. A failure does not say that it had no effect.
    pub status: Result<(), WcError>,
    /// What comes back from it.
    pub held: WrHeld,
}

/// # Invariants
///
/// The length of `ring` is zero or a power of two. The four counters run freely, and in the order
/// in which they are declared. The device is done with all work before `ended`, and has been
/// given none from `rung` on.
pub(crate) struct SendQueue {
    ring: KVec<Option<EndedWr>>,
    oldest: u32,
    ended: u32,
    rung: u32,
    next: u32,
    /// These two are in each of its ids.
    pub(crate) number: u32,
    index: u32,
}

impl SendQueue {
    pub(crate) fn new(index: u32) -> Result<Self> {
        let queue = Self {
            ring: KVec::new(),
            oldest: 0,
            ended: 0,
            rung: 0,
            next: 0,
            number: WrId::new_queue(false),
            index,
        };
        (index < WrId::INDICES).then_some(queue).ok_or(ENOSPC)
    }

    #[inline]
    fn slot(&mut self, count: u32) -> Option<&mut Option<EndedWr>> {
        let mask = self.ring.len().wrapping_sub(1);
        self.ring.get_mut(count as usize & mask)
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.next.wrapping_sub(self.oldest)
    }

    /// Whether some work waits for the doorbell.
    #[inline]
    pub(crate) fn has_staged(&self) -> bool {
        self.next != self.rung
    }

    /// Makes room for one more, and returns the id that it will have.
    #[inline]
    pub(crate) fn reserve(&mut self) -> Result<WrId> {
        if self.len() as usize == self.ring.len() {
            self.grow()?;
        }
        Ok(WrId::new(self.number, self.index, self.next))
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let (old, new) = (self.ring.len(), (self.ring.len() * 2).max(2));
        if new > MAX_DEPTH {
            return Err(ENOSPC);
        }
        let mut ring = KVec::with_capacity(new, quiet())?;
        for position in 0..new as u32 {
            // The count that will lie at this position.
            let age = position.wrapping_sub(self.oldest) % new as u32;
            let slot = self.slot(self.oldest.wrapping_add(age));
            let work = slot.filter(|_| (age as usize) < old).and_then(Option::take);
            // It cannot fail, and the device may still use what the work holds.
            core::mem::forget(ring.push_within_capacity(work));
        }
        self.ring = ring;
        Ok(())
    }

    /// Adds the work for which room was reserved.
    #[inline]
    pub(crate) fn push(&mut self, token: u64, held: WrHeld) {
        let status = Err(WcError::Flushed);
        let work = Some(EndedWr {
            token,
            status,
            held,
        });
        // The slot exists and is empty. Even if not, nothing may be freed under the device.
        match self.slot(self.next) {
            Some(slot) => core::mem::forget(core::mem::replace(slot, work)),
            None => core::mem::forget(work),
        }
        self.next = self.next.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn ring(&mut self) {
        self.rung = self.next;
    }

    /// Ends the work with this id, and all before it. False if there is none.
    #[inline(always)]
    pub(crate) fn complete(&mut self, id: WrId, status: Result<(), WcError>) -> bool {
        let earlier = id.count().wrapping_sub(self.ended) & WrId::COUNT_MASK;
        if id.queue() != self.number || earlier >= self.rung.wrapping_sub(self.ended) {
            return false;
        }
        // Work completes in order, and silently only if it succeeded. A device that is flushing
        // is not trusted that far.
        let silent = status.or_else(|error| match error {
            WcError::Flushed => status,
            _ => Ok(()),
        });
        for _ in 0..earlier {
            self.end(silent);
        }
        self.end(status);
        true
    }

    #[inline]
    fn end(&mut self, status: Result<(), WcError>) {
        if let Some(Some(work)) = self.slot(self.ended) {
            work.status = status;
            match &mut work.held {
                WrHeld::Atomic(result) => result.take_back(8),
                WrHeld::Invalidate(invalidation) => invalidation.succeeded = status.is_ok(),
                _ => {}
            }
        }
        self.ended = self.ended.wrapping_add(1);
    }

    /// Ends all work as flushed. The QP must have stopped.
    pub(crate) fn abandon(&mut self) {
        (self.ended, self.rung) = (self.next, self.next);
    }

    #[inline]
    pub(crate) fn pop_ended(&mut self) -> Option<EndedWr> {
        let oldest = Some(self.oldest).filter(|&oldest| oldest != self.ended)?;
        self.oldest = oldest.wrapping_add(1);
        self.slot(oldest)?.take()
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_send_queue)]
mod tests {
    use super::*;

    fn post(queue: &mut SendQueue, token: u64) -> Result<WrId> {
        let id = queue.reserve()?;
        queue.push(token, WrHeld::Send(DmaBuffer::new(1, None)?));
        Ok(id)
    }

    #[test]
    fn work_keeps_its_order_while_the_ring_grows_and_the_counters_wrap() -> Result {
        let mut queue = SendQueue::new(7)?;
        let start = u32::MAX - 20;
        (queue.oldest, queue.ended, queue.rung, queue.next) = (start, start, start, start);
        let (mut tokens, mut expected) = (0.., 0..);
        for burst in 1..12 {
            let mut last = None;
            for token in tokens.by_ref().take(burst) {
                last = Some(post(&mut queue, token)?);
            }
            queue.ring();
            assert!(queue.complete(last.ok_or(EIO)?, Ok(())));
            // Some stays behind, so that the ring grows while it is wrapped.
            for token in expected.by_ref().take(burst - 1) {
                assert!(queue
                    .pop_ended()
                    .is_some_and(|it| it.token == token && it.status.is_ok()));
            }
        }
        assert_eq!(queue.len(), 11);
        Ok(())
    }

    #[test]
    fn only_work_that_the_device_has_can_complete() -> Result {
        let (mut queue, mut other) = (SendQueue::new(7)?, SendQueue::new(7)?);
        let (id, foreign) = (post(&mut queue, 0)?, post(&mut other, 0)?);
        assert!(!queue.complete(id, Ok(())) && queue.pop_ended().is_none());
        queue.ring();
        assert!(!queue.complete(foreign, Ok(())) && queue.complete(id, Ok(())));
        assert!(!queue.complete(id, Ok(())));
        Ok(())
    }
}
