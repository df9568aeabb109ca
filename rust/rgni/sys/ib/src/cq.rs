// SPDX-License-Identifier: GPL-2.0

//! CQs, their entries, and the ids that tie those to work requests.

use crate::{bindings, created, device::Pd, event};
use core::ptr::NonNull;
use kernel::{
    alloc::flags::__GFP_ZERO,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use rgni_base::waker::EventMask;

/// The id of a work request: a queue, an index and a count. It is never a pointer, so a late or
/// repeated completion finds nothing.
#[derive(Clone, Copy)]
pub(crate) struct WrId(pub(crate) u64);

impl WrId {
    /// The number of indices.
    pub(crate) const INDICES: u32 = 1 << 20;
    /// The bits of a count that are kept.
    pub(crate) const COUNT_MASK: u32 = 0xfff;

    /// A number for a new queue. It is odd for receives, never zero, and does not soon come again.
    pub(crate) fn new_queue(receives: bool) -> u32 {
        static NEXT: Atomic<u32> = Atomic::new(2);
        NEXT.fetch_add(2, Relaxed).max(2) | u32::from(receives)
    }

    #[inline]
    pub(crate) fn new(queue: u32, index: u32, count: u32) -> Self {
        Self((u64::from(queue) << 32) | u64::from((index << 12) | (count & Self::COUNT_MASK)))
    }

    #[inline]
    pub(crate) fn queue(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    pub(crate) fn index(self) -> u32 {
        self.0 as u32 >> 12
    }

    #[inline]
    pub(crate) fn count(self) -> u32 {
        self.0 as u32 & Self::COUNT_MASK
    }
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcError {
    /// The QP was already lost.
    Flushed,
    /// The peer did not answer.
    RetryExceeded,
    /// The peer had no receive buffer.
    RnrRetryExceeded,
    /// The peer refused the key, the range or the request.
    Remote,
    /// This device refused the request.
    Local,
}

/// The end of a work request.
///
/// # Invariants
///
/// The driver of `device` filled `raw` in. It sets the id, the status and the QP, and for a
/// successful receive also the opcode, the length, the flags and the key that those announce.
pub struct Wc<'a> {
    raw: &'a bindings::ib_wc,
    pub(crate) device: *const bindings::ib_device,
}

impl Wc<'_> {
    #[inline]
    pub(crate) fn id(&self) -> WrId {
        // SAFETY: Any bits are a valid number.
        WrId(unsafe { self.raw.__bindgen_anon_1.wr_id })
    }

    /// The index of the [`Qp`](crate::Qp) that the work was posted to. `None` for a receive.
    #[inline]
    pub fn qp_index(&self) -> Option<u32> {
        (self.id().queue() & 1 == 0).then_some(self.id().index())
    }

    /// The same for a receive on a queue of a QP's own.
    #[inline]
    pub fn receiver_index(&self) -> u32 {
        self.id().index()
    }

    /// The address of the QP, which may no longer exist.
    #[inline]
    pub(crate) fn qp_address(&self) -> usize {
        self.raw.qp as usize
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Result<(), WcError> {
        match self.raw.status {
            bindings::IB_WC_SUCCESS => Ok(()),
            _ => Err(self.error()),
        }
    }

    #[cold]
    fn error(&self) -> WcError {
        match self.raw.status {
            bindings::IB_WC_WR_FLUSH_ERR | bindings::IB_WC_FATAL_ERR => WcError::Flushed,
            bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RESP_TIMEOUT_ERR => {
                WcError::RetryExceeded
            }
            bindings::IB_WC_RNR_RETRY_EXC_ERR => WcError::RnrRetryExceeded,
            bindings::IB_WC_REM_INV_REQ_ERR
            | bindings::IB_WC_REM_ACCESS_ERR
            | bindings::IB_WC_REM_OP_ERR
            | bindings::IB_WC_REM_ABORT_ERR
            | bindings::IB_WC_BAD_RESP_ERR => WcError::Remote,
            _ => WcError::Local,
        }
    }

    /// For a successful receive, the bytes in the buffer. An RDMA write with immediate data uses
    /// up a buffer too, but puts no message in it.
    #[inline]
    pub(crate) fn message_len(&self) -> Option<u32> {
        (self.raw.opcode == bindings::IB_WC_RECV).then_some(self.raw.byte_len)
    }

    /// For a successful receive, the key that the sender invalidated.
    #[inline]
    pub fn invalidated(&self) -> Option<u32> {
        let flagged = self.raw.wc_flags as u32 & bindings::IB_WC_WITH_INVALIDATE != 0;
        // SAFETY: Any bits are a valid number.
        let key = unsafe { self.raw.ex.invalidate_rkey };
        (flagged && self.status().is_ok() && self.qp_index().is_none()).then_some(key)
    }
}

/// The one reader of a CQ, with the completions of its last poll.
///
/// There is no second one, and a [`Wc`] borrows this one. So none can be kept until its id comes
/// round again.
///
/// # Invariants
///
/// The driver of `cq` filled in the first `len` entries.
pub struct CqPoller {
    next: usize,
    len: usize,
    entries: KBox<[bindings::ib_wc; Self::BATCH]>,
    cq: Arc<Cq>,
}

// SAFETY: None of the entries' pointers is ever followed.
unsafe impl Send for CqPoller {}

impl CqPoller {
    /// The most completions that one poll returns.
    pub const BATCH: usize = 16;

    fn new(cq: Arc<Cq>) -> Result<Self> {
        let entries = KBox::new_uninit(crate::quiet() | __GFP_ZERO)?;
        Ok(Self {
            next: 0,
            len: 0,
            // SAFETY: Zeroes are a value of each field.
            entries: unsafe { entries.assume_init() },
            cq,
        })
    }

    /// What to create queues on.
    #[inline]
    pub fn cq(&self) -> &Arc<Cq> {
        &self.cq
    }

    /// Fetches a new batch, and says whether that emptied the CQ.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        let (room, first) = (Self::BATCH as c_int, self.entries.as_mut_ptr());
        // SAFETY: The CQ is live, and there is room for that many entries.
        let count = unsafe { bindings::rgni_ib_poll_cq(self.cq.raw.as_ptr(), room, first) };
        (self.next, self.len) = (0, count.max(0) as usize);
        (count >= 0).then_some(count < room).ok_or(EIO)
    }

    /// Takes out the oldest completion of the batch.
    #[inline]
    pub fn pop(&mut self) -> Option<Wc<'_>> {
        (self.next < self.len).then_some(())?;
        let raw = self.entries.get(self.next)?;
        self.next += 1;
        let device = self.cq.pd.device().as_raw();
        Some(Wc { raw, device })
    }
}

/// A CQ, which its [`CqPoller`] reads.
///
/// # Invariants
///
/// `raw` is a live CQ on the device of `pd`, and its context is `events`.
pub struct Cq {
    pub(crate) raw: NonNull<bindings::ib_cq>,
    pub(crate) events: Arc<EventMask>,
    pub(crate) pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy a CQ.
unsafe impl Send for Cq {}
// SAFETY: Drivers lock around polling and arming.
unsafe impl Sync for Cq {}

impl Cq {
    /// Creates one for the QPs of `pd`. They and it report to `events`.
    pub fn create(
        pd: Arc<Pd>,
        entries: u32,
        vector: u32,
        events: Arc<EventMask>,
    ) -> Result<CqPoller> {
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
                Arc::as_ptr(&events).cast_mut().cast(),
                &attributes,
            )
        })?;
        CqPoller::new(Arc::new(Self { raw, events, pd }, GFP_KERNEL)?)
    }

    /// Asks for a wake-up at the next completion. False if one came too early for that.
    #[inline]
    pub fn arm(&self) -> Result<bool> {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The CQ is live.
        let missed = unsafe { bindings::rgni_ib_req_notify_cq(self.raw.as_ptr(), flags) };
        (missed >= 0).then_some(missed == 0).ok_or(EIO)
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: Every QP on the CQ holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_destroy_cq(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// `context` must point to a live [`EventMask`].
unsafe extern "C" fn completed(_cq: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    unsafe { &*context.cast::<EventMask>() }.waker().wake();
}

/// Handles the events of a CQ or an SRQ.
///
/// # Safety
///
/// `raw` must be valid, and `context` point to a live [`EventMask`].
pub(crate) unsafe extern "C" fn failed(raw: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    let (kind, events) = unsafe { ((*raw).event, &*context.cast::<EventMask>()) };
    if let bindings::IB_EVENT_CQ_ERR | bindings::IB_EVENT_SRQ_ERR = kind {
        events.raise(event::FATAL);
    }
}
