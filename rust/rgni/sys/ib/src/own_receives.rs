// SPDX-License-Identifier: GPL-2.0

//! The receive queue of a QP that is on no SRQ. It is kept full: each arrival is exchanged for an
//! empty buffer.

use crate::{
    bindings,
    buffer::{DmaBuffer, DmaDirection},
    cq::{Wc, WcError, WrId},
    qp::{LiveQp, Qp},
    quiet,
};
use kernel::prelude::*;

/// # Invariants
///
/// Each buffer that the device may write is in `slots`, at its request's count modulo their
/// number. That is a power of two, and less than the counts.
pub(crate) struct OwnReceives {
    /// With the count of the latest request.
    slots: KVec<(Option<DmaBuffer>, u32)>,
    number: u32,
    index: u32,
}

impl OwnReceives {
    pub(crate) fn new(depth: u32, index: u32) -> Result<Self> {
        if !depth.is_power_of_two() || depth > WrId::COUNT_MASK {
            return Err(EINVAL);
        }
        let mut slots = KVec::with_capacity(depth as usize, quiet())?;
        for count in 0..depth {
            slots.push((None, count), quiet())?;
        }
        Ok(Self {
            slots,
            number: WrId::new_queue(true),
            index,
        })
    }

    /// Posts new buffers to a QP that has none.
    pub(crate) fn stock(&mut self, qp: &LiveQp, size: u32, node: Option<u32>) -> Result {
        (0..self.slots.len()).try_for_each(|at| self.post(qp, at, DmaBuffer::new(size, node)?))
    }

    /// `qp` is the one that owns `self`.
    fn post(&mut self, qp: &LiveQp, at: usize, mut buffer: DmaBuffer) -> Result {
        let depth = self.slots.len() as u32;
        let (slot @ None, count) = self.slots.get_mut(at).ok_or(EINVAL)? else {
            return Err(EBUSY);
        };
        let (lkey, length) = (qp.pd().local_key(), buffer.size());
        let addr = buffer.give(qp.pd().device(), DmaDirection::FromDevice, length)?;
        let mut sge = bindings::ib_sge { addr, length, lkey };
        let mut request = bindings::ib_recv_wr {
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        *count = count.wrapping_add(depth);
        request.__bindgen_anon_1.wr_id = WrId::new(self.number, self.index, *count).0;
        // SAFETY: The QP is live, and the request is copied. The buffer is mapped for the device
        // to write, and stays in its slot until it completes or the QP is gone.
        match unsafe { bindings::rgni_ib_post_recv(qp.as_raw(), &request) } {
            0 => *slot = Some(buffer),
            error => return Err(Error::from_errno(-error.saturating_abs())),
        }
        Ok(())
    }

    /// Takes out the buffer that `id` is for, with the place of its slot.
    fn take(&mut self, id: WrId) -> Option<(usize, DmaBuffer)> {
        let at = (id.count() as usize).checked_rem(self.slots.len())?;
        let (slot, count) = self.slots.get_mut(at)?;
        (WrId::new(self.number, self.index, *count).0 == id.0).then_some(())?;
        Some((at, slot.take()?))
    }
}

impl Qp {
    /// Takes out the message that `wc` announces, with its length, and posts a `spare` buffer in
    /// its place. `None` if it is not for a receive queue of this QP's own.
    ///
    /// Without a spare the message is refused. If the device refuses the spare, the QP gets an
    /// [error](Qp::error).
    #[inline]
    pub fn exchange(
        &mut self,
        wc: &Wc<'_>,
        spare: impl FnOnce() -> Option<DmaBuffer>,
    ) -> Option<Result<(DmaBuffer, u32), WcError>> {
        let own = self.own_receives.as_mut()?;
        let (at, mut buffer) = own.take(wc.id())?;
        Some(wc.status().and_then(|()| {
            let len = wc.message_len().filter(|&len| len <= buffer.size());
            let len = len.ok_or(WcError::Local)?;
            if (own.post(&self.live, at, spare().ok_or(WcError::Local)?)).is_err() {
                self.live.give_up();
            }
            buffer.take_back(len);
            Ok((buffer, len))
        }))
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_own_receives)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_request_of_a_slot_takes_its_buffer_and_only_once() -> Result {
        let (mut own, other) = (OwnReceives::new(8, 5)?, OwnReceives::new(8, 5)?);
        own.slots[3] = (Some(DmaBuffer::new(16, None)?), 4096 + 11);
        let (number, id) = (own.number, |queue, count| WrId::new(queue, 5, count));
        assert!(own.take(id(number, 3)).is_none() && own.take(id(other.number, 11)).is_none());
        assert!(own.take(id(number, 11)).is_some_and(|(at, _)| at == 3));
        assert!(own.take(id(number, 11)).is_none());
        assert!(OwnReceives::new(6, 0).is_err());
        Ok(())
    }
}
