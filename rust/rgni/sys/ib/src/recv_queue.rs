// SPDX-License-Identifier: GPL-2.0

//! The buffers of an SRQ.
//!
//! When rxe loses a QP in the middle of a message, the buffer gets no completion. It
//! takes buffers in the order of posting, and each QP completes them in that order. So a
//! buffer that is older than one which has completed was taken, and it is lost once every live QP
//! has moved past it. Adapters complete what they take, and promise no such order.

use crate::{
    bindings,
    buffer::{DmaBuffer, DmaDirection},
    cq::{Cq, Wc, WcError, WrId},
    owned::Owned,
    qp::{Qp, StoppedQp},
    quiet,
    receivers::{SrqReceiver, SrqReceivers},
    srq::Srq,
};
use kernel::{prelude::*, sync::Arc};

/// The buffers of an SRQ, numbered in the order of posting.
#[derive(Default)]
struct SrqOrder {
    /// The number of the next buffer.
    next: u64,
    /// All buffers before this one have been taken.
    taken: u64,
    /// No buffer from this one on can have been lost.
    trusted: u64,
}

impl SrqOrder {
    #[inline]
    fn completed(&mut self, sequence: u64) {
        self.taken = self.taken.max(sequence.wrapping_add(1));
    }

    /// Notes the end of a QP that may have swallowed a buffer.
    fn suspect(&mut self) {
        self.trusted = self.next;
    }

    /// Whether an uncompleted buffer is lost, provided that no live QP has it.
    #[inline]
    fn is_missing(&self, sequence: u64) -> bool {
        sequence < self.taken.min(self.trusted)
    }
}

/// Those with a buffer form a circle in the order of posting, which slot 0 closes. The others are
/// linked through `next`, up to a zero.
#[derive(Default)]
struct RecvSlot {
    buffer: Option<DmaBuffer>,
    sequence: u64,
    previous: u32,
    next: u32,
    /// How often it was emptied.
    uses: u32,
}

/// A buffer that the device has completed.
pub struct Arrival {
    /// It has the message, if there is one.
    pub buffer: DmaBuffer,
    /// That of the QP, unless it has been detached.
    pub tag: Option<u64>,
    /// The length of the message, within the buffer.
    pub len: Result<u32, WcError>,
}

/// An SRQ, with the buffers that have been posted to it.
///
/// # Invariants
///
/// Each buffer that the device may write is in `slots`, under the index in its request's id. Each
/// QP that can receive from the SRQ keeps `slots` in use, and is in `receivers`.
pub struct RecvQueue {
    slots: Owned<KVVec<RecvSlot>>,
    first_free: u32,
    len: u32,
    number: u32,
    order: SrqOrder,
    receivers: SrqReceivers,
    srq: Arc<Srq>,
}

impl RecvQueue {
    /// Creates an SRQ for `depth` buffers, whose QPs complete on `cq`.
    pub fn new(cq: Arc<Cq>, depth: u32) -> Result<Self> {
        let mut slots = KVVec::new();
        slots.push(RecvSlot::default(), GFP_KERNEL)?;
        Ok(Self {
            slots: Owned::new(slots)?,
            first_free: 0,
            len: 0,
            number: WrId::new_queue(true),
            order: SrqOrder::default(),
            receivers: SrqReceivers::default(),
            srq: Srq::new(cq, depth)?,
        })
    }

    /// What to create QPs on.
    pub fn srq(&self) -> &Arc<Srq> {
        &self.srq
    }

    /// The buffers that have been posted and not taken out.
    #[inline]
    pub fn posted(&self) -> u32 {
        self.len
    }

    /// Those that are newer than all which have completed.
    pub fn untaken(&self) -> u64 {
        self.order.next - self.order.taken
    }

    /// Whether some of those may have been lost with a QP.
    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.order.taken < self.order.trusted
    }

    /// Lets a QP on this SRQ be connected. Its arrivals carry `tag`.
    ///
    /// A driver may leave the completions of a destroyed QP in the CQ. Poll that until it is
    /// empty after creating this one, or they may carry its tag.
    pub fn attach(&mut self, qp: &mut Qp, tag: u64) -> Result {
        if !qp.is_on(&self.srq) || qp.receives.is_some() {
            return Err(EINVAL);
        }
        self.receivers.insert(SrqReceiver {
            address: qp.live.as_raw() as usize,
            queue: qp.queue.number,
            tag,
            horizon: self.order.taken,
        })?;
        qp.receives = Some(self.slots.start_use());
        Ok(())
    }

    /// Forgets a QP. True if it may have swallowed a buffer, which [`RecvQueue::reclaim`] finds
    /// once later arrivals prove the loss.
    pub fn detach(&mut self, qp: &StoppedQp) -> bool {
        self.receivers.remove(qp.address, qp.queue.number);
        let suspect = qp.attached && self.srq.cq.pd.device().quirks().resets_to_stop;
        if suspect {
            self.order.suspect();
        }
        suspect
    }

    #[inline]
    fn slot(&mut self, index: u32) -> Option<&mut RecvSlot> {
        self.slots.get_mut(index as usize)
    }

    #[inline]
    fn link(&mut self, earlier: u32, later: u32) {
        if let Some(slot) = self.slot(earlier) {
            slot.next = later;
        }
        if let Some(slot) = self.slot(later) {
            slot.previous = earlier;
        }
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let index = self.slots.len() as u32;
        if index >= WrId::INDICES {
            return Err(ENOSPC);
        }
        self.slots.push(RecvSlot::default(), quiet())?;
        self.first_free = index;
        Ok(())
    }

    /// Posts a buffer.
    #[inline(always)]
    pub fn post(&mut self, mut buffer: DmaBuffer) -> Result<(), (Error, DmaBuffer)> {
        if self.first_free == 0 {
            if let Err(error) = self.grow() {
                return Err((error, buffer));
            }
        }
        let (index, pd, length) = (self.first_free, &self.srq.cq.pd, buffer.size());
        let newest = self.slots.first().map_or(0, |circle| circle.previous);
        let given = buffer.give(pd.device(), DmaDirection::FromDevice, length);
        let (Ok(addr), Some(slot)) = (given, self.slots.get_mut(index as usize)) else {
            return Err((given.err().unwrap_or(EINVAL), buffer));
        };
        let lkey = pd.local_key();
        let mut sge = bindings::ib_sge { addr, length, lkey };
        let mut request = bindings::ib_recv_wr {
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        request.__bindgen_anon_1.wr_id = WrId::new(self.number, index, slot.uses).0;
        // SAFETY: The SRQ is live, and the request is copied. The buffer is mapped for the device
        // to write, and stays in its slot for as long as a QP may do so.
        match unsafe { bindings::rgni_ib_post_srq_recv(self.srq.raw.as_ptr(), &request) } {
            0 => core::mem::forget(slot.buffer.replace(buffer)),
            error => return Err((Error::from_errno(-error.saturating_abs()), buffer)),
        }
        (slot.sequence, self.first_free) = (self.order.next, slot.next);
        self.link(newest, index);
        self.link(index, 0);
        self.order.next = self.order.next.wrapping_add(1);
        self.len = self.len.wrapping_add(1);
        Ok(())
    }

    /// Empties a slot, and returns its buffer with the number of that.
    #[inline]
    fn take(&mut self, index: u32) -> Option<(DmaBuffer, u64)> {
        let slot = self.slots.get_mut(index as usize)?;
        let taken = (slot.buffer.take()?, slot.sequence);
        let (previous, next) = (slot.previous, slot.next);
        slot.next = core::mem::replace(&mut self.first_free, index);
        slot.uses = slot.uses.wrapping_add(1);
        self.link(previous, next);
        self.len = self.len.wrapping_sub(1);
        Some(taken)
    }

    /// Takes out the buffer that `wc` is for, if that is one of this SRQ's.
    #[inline]
    pub fn complete(&mut self, wc: &Wc<'_>) -> Option<Arrival> {
        let index = wc.id().index();
        let uses = self.slot(index)?.uses;
        (WrId::new(self.number, index, uses).0 == wc.id().0).then_some(())?;
        let (mut buffer, sequence) = self.take(index)?;
        self.order.completed(sequence);
        let len = wc.status().and_then(|()| {
            let len = wc.message_len().filter(|&len| len <= buffer.size());
            len.ok_or(WcError::Local)
        });
        buffer.take_back(len.unwrap_or(buffer.size()));
        let tag = self.receivers.get_mut(wc.qp_address()).map(|receiver| {
            receiver.horizon = sequence.wrapping_add(1);
            receiver.tag
        });
        Some(Arrival { buffer, tag, len })
    }

    /// Takes out a buffer that a stopped QP has swallowed.
    #[inline]
    pub fn reclaim(&mut self) -> Option<DmaBuffer> {
        (self.order.trusted != 0).then_some(())?;
        let oldest = Some(self.slot(0)?.next).filter(|&oldest| oldest != 0)?;
        let sequence = self.slot(oldest)?.sequence;
        if !self.order.is_missing(sequence) || self.receivers.may_hold(sequence) {
            return None;
        }
        Some(self.take(oldest)?.0)
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_recv_queue)]
mod tests {
    use super::*;

    #[test]
    fn only_an_overtaken_buffer_of_a_lost_queue_pair_is_missing() {
        let mut order = SrqOrder {
            next: 4,
            ..Default::default()
        };
        order.completed(1);
        assert!(!order.is_missing(0));
        order.suspect();
        assert!(order.is_missing(0) && !order.is_missing(2));
    }
}
