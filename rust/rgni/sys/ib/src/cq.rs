// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    device::Pd,
    error::created,
    event_mask::{EventBit, EventMask},
    qp::QpKey,
};
use core::{mem::MaybeUninit, ptr::NonNull, slice};
use kernel::{prelude::*, sync::Arc};
use rgni_hal::Failure;

/// The most completions that one poll returns.
pub(crate) const BATCH: usize = 16;

/// The end of a work request.
///
/// # Invariants
///
/// A driver filled it in. It sets the id, the status and the QP, and for a
/// successful receive also the length, the flags and the key that those announce.
#[repr(transparent)]
pub(crate) struct Wc(MaybeUninit<bindings::ib_wc>);

/// Room for one poll.
pub(crate) struct Batch([Wc; BATCH]);

// SAFETY: The pointers in a completion are never followed.
unsafe impl Send for Batch {}

impl Batch {
    pub(crate) fn new() -> Result<KBox<Self>> {
        let batch = KBox::<Self>::new_uninit(GFP_KERNEL | kernel::alloc::flags::__GFP_ZERO)?;
        // SAFETY: The array holds only `MaybeUninit`s.
        Ok(unsafe { batch.assume_init() })
    }
}

impl Wc {
    fn raw(&self) -> &bindings::ib_wc {
        // SAFETY: Completions live in a batch, which starts as zeros: a valid `ib_wc`.
        unsafe { self.0.assume_init_ref() }
    }

    /// As given when the work was posted.
    pub(crate) fn id(&self) -> u64 {
        // SAFETY: Any bits are a valid number.
        unsafe { self.raw().__bindgen_anon_1.wr_id }
    }

    /// The QP, which may no longer exist.
    pub(crate) fn qp_id(&self) -> QpKey {
        QpKey::of(self.raw().qp)
    }

    pub(crate) fn result(&self) -> Result<(), Failure> {
        Err(match self.raw().status {
            bindings::IB_WC_SUCCESS => return Ok(()),
            bindings::IB_WC_WR_FLUSH_ERR | bindings::IB_WC_FATAL_ERR => Failure::Flushed,
            bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RESP_TIMEOUT_ERR => {
                Failure::Unreachable
            }
            bindings::IB_WC_RNR_RETRY_EXC_ERR => Failure::ReceiverNotReady,
            bindings::IB_WC_REM_INV_REQ_ERR
            | bindings::IB_WC_REM_ACCESS_ERR
            | bindings::IB_WC_REM_OP_ERR
            | bindings::IB_WC_REM_ABORT_ERR
            | bindings::IB_WC_BAD_RESP_ERR => Failure::Remote,
            _ => Failure::Local,
        })
    }

    /// For a successful receive, the bytes in the buffer. An RDMA write with
    /// immediate data uses up a buffer too, but puts no message in it.
    pub(crate) fn message_len(&self) -> Option<u32> {
        (self.raw().opcode == bindings::IB_WC_RECV).then_some(self.raw().byte_len)
    }

    /// For a successful receive, the key that the sender invalidated.
    pub(crate) fn invalidated(&self) -> Option<u32> {
        // SAFETY: Any bits are a valid number.
        let key = unsafe { self.raw().ex.invalidate_rkey };
        (self.raw().wc_flags as u32 & bindings::IB_WC_WITH_INVALIDATE != 0).then_some(key)
    }
}

/// A CQ that its owner polls.
///
/// # Invariants
///
/// `raw` is a live queue on the device of `pd`, and its context is `event_mask`.
pub(crate) struct Cq {
    raw: NonNull<bindings::ib_cq>,
    event_mask: Arc<EventMask>,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy a queue.
unsafe impl Send for Cq {}
// SAFETY: Drivers lock around polling and arming.
unsafe impl Sync for Cq {}

impl Cq {
    pub(crate) fn new(
        pd: Arc<Pd>,
        entries: u32,
        vector: u32,
        event_mask: Arc<EventMask>,
    ) -> Result<Arc<Self>> {
        let attributes = bindings::ib_cq_init_attr {
            cqe: entries,
            comp_vector: vector % pd.device().completion_vectors(),
            ..Default::default()
        };
        // SAFETY: The device is registered, and `Self` keeps the handlers' context alive.
        let raw = created(unsafe {
            bindings::rgni_ib_create_cq(
                pd.device().as_raw(),
                Some(completed),
                Some(failed),
                Arc::as_ptr(&event_mask).cast_mut().cast(),
                &attributes,
            )
        })?;
        Ok(Arc::new(
            Self {
                raw,
                event_mask,
                pd,
            },
            GFP_KERNEL,
        )?)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_cq {
        self.raw.as_ptr()
    }

    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    pub(crate) fn event_mask(&self) -> &Arc<EventMask> {
        &self.event_mask
    }

    /// Takes completions out; fewer than [`BATCH`] if the queue ran empty.
    /// A failure raises [`EventBit::Fatal`].
    pub(crate) fn poll<'a>(&self, batch: &'a mut Batch) -> &'a [Wc] {
        let first = batch.0.as_mut_ptr();
        // SAFETY: The queue is live, and the batch has room for that many `ib_wc`s.
        let count =
            unsafe { bindings::rgni_ib_poll_cq(self.as_raw(), BATCH as c_int, first.cast()) };
        let Ok(count) = usize::try_from(count) else {
            self.event_mask.raise(EventBit::Fatal);
            return &[];
        };
        // SAFETY: The driver filled in `count` entries, no more than it was asked for.
        unsafe { slice::from_raw_parts(first, count) }
    }

    /// Asks for [`EventBit::Completion`] at the next completion. False if one came too early for
    /// that.
    pub(crate) fn arm(&self) -> bool {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The queue is live.
        let missed = unsafe { bindings::rgni_ib_req_notify_cq(self.as_raw(), flags) };
        if missed < 0 {
            self.event_mask.raise(EventBit::Fatal);
        }
        missed <= 0
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: Every QP on the queue holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_destroy_cq(self.as_raw()) };
    }
}

/// # Safety
///
/// `context` must point to live [`EventMask`].
unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    unsafe { &*context.cast::<EventMask>() }.raise(EventBit::Completion);
}

/// Handles the events of a CQ or an SRQ.
///
/// # Safety
///
/// `event` must be valid, and `context` point to live [`EventMask`].
pub(crate) unsafe extern "C" fn failed(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    let (event, event_mask) = unsafe { ((*event).event, &*context.cast::<EventMask>()) };
    if let bindings::IB_EVENT_CQ_ERR | bindings::IB_EVENT_SRQ_ERR = event {
        event_mask.raise(EventBit::Fatal);
    }
}
