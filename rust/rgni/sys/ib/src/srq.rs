// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use crate::{bindings, cq, device::Pd, dma::Sge, error::created, event_mask::EventMask};
use core::ptr::NonNull;
use kernel::{error::to_result, prelude::*, sync::Arc};

/// # Invariants
///
/// `raw` is a live queue in `pd`, and its context is `_event_mask`.
pub(crate) struct Srq {
    raw: NonNull<bindings::ib_srq>,
    _event_mask: Arc<EventMask>,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy a queue.
unsafe impl Send for Srq {}
// SAFETY: Drivers lock around posting.
unsafe impl Sync for Srq {}

impl Srq {
    pub(crate) fn new(pd: Arc<Pd>, depth: u32, event_mask: Arc<EventMask>) -> Result<Arc<Self>> {
        let mut attributes = bindings::ib_srq_init_attr {
            event_handler: Some(cq::failed),
            srq_context: Arc::as_ptr(&event_mask).cast_mut().cast(),
            attr: bindings::ib_srq_attr {
                max_wr: depth,
                max_sge: 1,
                srq_limit: 0,
            },
            srq_type: bindings::IB_SRQT_BASIC,
            ..Default::default()
        };
        // SAFETY: The PD is live, and `Self` keeps the handler's context alive.
        let raw = created(unsafe { bindings::rgni_ib_create_srq(pd.as_raw(), &mut attributes) })?;
        let srq = Self {
            raw,
            _event_mask: event_mask,
            pd,
        };
        Ok(Arc::new(srq, GFP_KERNEL)?)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_srq {
        self.raw.as_ptr()
    }

    /// # Safety
    ///
    /// The buffer must be mapped for this device to write. After success it must stay so
    /// until its completion, or until no QP can have it or take it any more.
    pub(crate) unsafe fn post(&self, id: u64, buffer: Sge) -> Result {
        let mut element = buffer.element(self.pd.local_key());
        let mut request = bindings::ib_recv_wr {
            sg_list: &mut element,
            num_sge: 1,
            ..Default::default()
        };
        request.__bindgen_anon_1.wr_id = id;
        // SAFETY: The queue is live, the request is copied, and the caller vouches for the buffer.
        to_result(unsafe { bindings::rgni_ib_post_srq_recv(self.as_raw(), &request) })
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: Every QP on the queue holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_destroy_srq(self.as_raw()) };
    }
}
