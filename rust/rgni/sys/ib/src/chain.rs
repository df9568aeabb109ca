// SPDX-License-Identifier: GPL-2.0

//! Work requests, gathered for one doorbell.

use crate::{bindings, cq::WrId, quiet};
use kernel::prelude::*;

/// Every kind starts with a plain `ib_send_wr`.
#[repr(C)]
pub(crate) union SendWr {
    pub(crate) plain: bindings::ib_send_wr,
    pub(crate) rdma: bindings::ib_rdma_wr,
    pub(crate) atomic: bindings::ib_atomic_wr,
    pub(crate) register: bindings::ib_reg_wr,
    pub(crate) datagram: bindings::ib_ud_wr,
}

/// Room for the requests that wait for a doorbell. Many QPs can share it, one at a time.
///
/// # Invariants
///
/// Both arrays are empty, and only their capacity is used. The first `requests` requests are
/// initialised and linked, and name the first `sges` SGEs.
pub struct Chain {
    request_room: KVVec<SendWr>,
    sge_room: KVVec<bindings::ib_sge>,
    requests: usize,
    sges: usize,
    /// The queue that the requests are for, or zero.
    queue: u32,
}

// SAFETY: The pointers are only followed by the QP that added the requests.
unsafe impl Send for Chain {}

impl Chain {
    /// Room for so many requests, with so many SGEs each.
    pub fn new(requests: u32, sges_each: u32) -> Result<Self> {
        let sges = requests as usize * sges_each as usize;
        Ok(Self {
            request_room: KVVec::with_capacity(requests as usize, quiet())?,
            sge_room: KVVec::with_capacity(sges, quiet())?,
            requests: 0,
            sges: 0,
            queue: 0,
        })
    }

    #[inline]
    pub(crate) fn restart(&mut self, queue: u32) {
        (self.requests, self.sges, self.queue) = (0, 0, queue);
    }

    /// Whether it has requests of this queue.
    #[inline]
    pub(crate) fn serves(&self, queue: u32) -> bool {
        self.queue == queue && self.requests != 0
    }

    #[inline]
    pub(crate) fn has_room(&self, requests: u32, sges: u32) -> bool {
        self.request_room.capacity().wrapping_sub(self.requests) >= requests as usize
            && self.sge_room.capacity().wrapping_sub(self.sges) >= sges as usize
    }

    /// Appends a request, which `complete` makes from its plain part.
    ///
    /// # Safety
    ///
    /// There must be room for it and its SGEs, and `complete` must keep the pointers.
    #[inline(always)]
    pub(crate) unsafe fn push(
        &mut self,
        id: WrId,
        opcode: bindings::ib_wr_opcode,
        sges: impl IntoIterator<Item = bindings::ib_sge>,
        complete: impl FnOnce(bindings::ib_send_wr) -> SendWr,
    ) {
        let (first, mut count) = (self.sge_room.as_mut_ptr().wrapping_add(self.sges), 0);
        for sge in sges {
            // SAFETY: By the caller's promise.
            unsafe { first.add(count).write(sge) };
            count = count.wrapping_add(1);
        }
        let mut plain = bindings::ib_send_wr {
            sg_list: first,
            num_sge: count as c_int,
            opcode,
            ..Default::default()
        };
        plain.__bindgen_anon_1.wr_id = id.0;
        // SAFETY: By the caller's promise, and the invariant.
        unsafe {
            let request = self.request_room.as_mut_ptr().add(self.requests);
            request.write(complete(plain));
            if self.requests != 0 {
                (*request.sub(1)).plain.next = request.cast();
            }
        }
        self.requests = self.requests.wrapping_add(1);
        self.sges = self.sges.wrapping_add(count);
    }

    /// Asks for a completion of the last request, and returns the first.
    ///
    /// # Safety
    ///
    /// There must be a request.
    #[inline]
    pub(crate) unsafe fn finish(&mut self) -> *const bindings::ib_send_wr {
        let last = self.requests.wrapping_sub(1);
        let first = self.request_room.as_mut_ptr();
        // SAFETY: By the caller's promise, and the invariant.
        unsafe { (*first.add(last)).plain.send_flags |= bindings::IB_SEND_SIGNALED as c_int };
        first.cast()
    }
}
