// SPDX-License-Identifier: GPL-2.0

//! SRQs.

use crate::{
    bindings,
    cq::{self, Cq},
    created,
};
use core::ptr::NonNull;
use kernel::{prelude::*, sync::Arc};

/// An SRQ, as its QPs know it. Its one [`RecvQueue`](crate::RecvQueue) has the buffers.
///
/// # Invariants
///
/// `raw` is a live SRQ in the PD of `cq`, and its context is the event mask of that.
pub struct Srq {
    pub(crate) raw: NonNull<bindings::ib_srq>,
    /// Where all its QPs complete.
    pub(crate) cq: Arc<Cq>,
}

// SAFETY: Any thread may use and destroy an SRQ.
unsafe impl Send for Srq {}
// SAFETY: Drivers lock around posting.
unsafe impl Sync for Srq {}

impl Srq {
    pub(crate) fn new(cq: Arc<Cq>, depth: u32) -> Result<Arc<Self>> {
        let mut attributes = bindings::ib_srq_init_attr {
            event_handler: Some(cq::failed),
            srq_context: Arc::as_ptr(&cq.events).cast_mut().cast(),
            attr: bindings::ib_srq_attr {
                max_wr: depth,
                max_sge: 1,
                srq_limit: 0,
            },
            srq_type: bindings::IB_SRQT_BASIC,
            ..Default::default()
        };
        // SAFETY: The PD is live, and `Self` keeps the handler's context alive.
        let raw = unsafe { bindings::rgni_ib_create_srq(cq.pd.as_raw(), &mut attributes) };
        let raw = created(raw)?;
        Ok(Arc::new(Self { raw, cq }, GFP_KERNEL)?)
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: Every QP on the SRQ holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_destroy_srq(self.raw.as_ptr()) };
    }
}
