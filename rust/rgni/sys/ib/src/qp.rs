// SPDX-License-Identifier: GPL-2.0

//! QPs: RC ones, and UD ones that only send. `post.rs` adds their work.

use crate::{
    bindings,
    cm::Path,
    cq::Cq,
    created,
    device::{Mtu, Pd},
    event,
    own_receives::OwnReceives,
    owned::InUse,
    quiet,
    send_queue::{EndedWr, SendQueue},
    srq::Srq,
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc,
    },
};
use rgni_base::{
    waker::{EventMask, Waker},
    workqueue::{WorkBox, WorkFn},
};

/// The Q_Key that QP1 asks for.
pub(crate) const GSI_QKEY: u32 = 0x8001_0000;

/// The size of a send queue.
#[derive(Clone, Copy)]
pub struct QpCap {
    /// Work requests.
    pub depth: u32,
    /// SGEs in each.
    pub sges: u32,
    /// Inline bytes in each.
    pub inline: u32,
}

/// Where an RC QP gets its receive buffers.
pub enum ReceiveSource {
    /// From an SRQ.
    Shared(Arc<Srq>),
    /// From a queue of its own, on this CQ, with so many: a power of two. See [`Qp::exchange`].
    Own(Arc<Cq>, u32),
}

/// What connects an RC QP: the fields of `struct ib_qp_attr`, under their own names.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct ConnectAttr {
    pub dest_qp_num: u32,
    pub sq_psn: u32,
    pub rq_psn: u32,
    /// The path may lower it.
    pub path_mtu: Mtu,
    /// In both directions.
    pub max_rd_atomic: u8,
    pub remote_atomic: bool,
    pub min_rnr_timer: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    /// The size and the NUMA node of the buffers, if the QP has a receive queue of its own.
    pub buffers: (u32, Option<u32>),
}

/// What a device has reported about a QP outside the CQ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QpError {
    /// It is in the error state.
    Lost = 1,
    /// It got there by refusing a peer's request.
    Refused = 2,
}

/// What a QP's event handler shares with its owner.
#[pin_data]
struct QpContext {
    /// The first [`QpError`], or zero.
    error: Atomic<u32>,
    /// Not zero once the QP is in error and takes no more receive buffers.
    last_wqe: Atomic<u32>,
    #[pin]
    flushed: Waker,
    events: Arc<EventMask>,
}

impl QpContext {
    /// Keeps the first cause, and says whether this was it.
    fn record(&self, error: QpError) -> bool {
        self.error.cmpxchg(0, error as u32, Full).is_ok()
    }
}

/// # Safety
///
/// `raw` must be valid, and `context` point to a live [`QpContext`].
unsafe extern "C" fn qp_event(raw: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    let (kind, context) = unsafe { ((*raw).event, &*context.cast::<QpContext>()) };
    let error = match kind {
        bindings::IB_EVENT_QP_REQ_ERR | bindings::IB_EVENT_QP_ACCESS_ERR => QpError::Refused,
        bindings::IB_EVENT_QP_FATAL => QpError::Lost,
        bindings::IB_EVENT_QP_LAST_WQE_REACHED => {
            context.last_wqe.store(1, Release);
            context.flushed.wake();
            QpError::Lost
        }
        _ => return,
    };
    if context.record(error) {
        context.events.raise(event::QP_ERROR);
    }
}

/// # Invariants
///
/// `raw` is a live QP on `cq` and `srq`, and its context is `context`.
struct QpObject {
    raw: NonNull<bindings::ib_qp>,
    context: ManuallyDrop<Pin<KBox<QpContext>>>,
    cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
}

// SAFETY: Any thread may use and destroy a QP.
unsafe impl Send for QpObject {}

impl Drop for QpObject {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        match unsafe { bindings::rgni_ib_destroy_qp(self.raw.as_ptr()) } {
            // SAFETY: The handler can no longer run, and the field is not used again.
            0 => unsafe { ManuallyDrop::drop(&mut self.context) },
            error => pr_err!("destroying a queue pair failed with error {}\n", error),
        }
    }
}

impl WorkFn for QpObject {
    fn run(object: WorkBox<Self>) {
        drop(object);
    }
}

/// Once this is dropped, the QP touches no memory and adds no completion.
pub(crate) struct LiveQp {
    object: ManuallyDrop<WorkBox<QpObject>>,
    /// It has been ready to receive.
    started: bool,
}

impl LiveQp {
    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_qp {
        self.object.raw.as_ptr()
    }

    #[inline]
    pub(crate) fn pd(&self) -> &Arc<Pd> {
        &self.object.cq.pd
    }

    /// Reports the QP as lost, as the device would.
    #[cold]
    pub(crate) fn give_up(&self) {
        if self.object.context.record(QpError::Lost) {
            self.object.context.events.raise(event::QP_ERROR);
        }
    }

    fn modify(
        &mut self,
        state: bindings::ib_qp_state,
        attributes: &mut bindings::ib_qp_attr,
        fields: bindings::ib_qp_attr_mask,
    ) -> Result {
        attributes.qp_state = state;
        self.started |= state == bindings::IB_QPS_RTR;
        let fields = (fields | bindings::IB_QP_STATE) as c_int;
        // SAFETY: The QP is live. The one pointer among the attributes is a path's GID, which
        // the caller borrows.
        to_result(unsafe { bindings::ib_modify_qp(self.as_raw(), attributes, fields) })
    }

    fn enter(&mut self, state: bindings::ib_qp_state) -> bool {
        self.modify(state, &mut Default::default(), 0).is_ok()
    }
}

impl Drop for LiveQp {
    fn drop(&mut self) {
        // A reset stops all work at once. Destruction on rxe also waits for the packets that were
        // sent, which may sit in an ARP queue for seconds.
        let device = self.pd().device().clone();
        let resets = self.started && device.quirks().resets_to_stop;
        let reset = resets && self.enter(bindings::IB_QPS_RESET);
        // SAFETY: The field is not used again.
        let object = unsafe { ManuallyDrop::take(&mut self.object) };
        if reset {
            device.disposal.enqueue(object);
        }
    }
}

/// What a QP takes as work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// Nothing yet.
    New,
    /// Nothing, ever.
    Unusable,
    Connected,
    Datagrams,
}

/// A QP, with all that its work holds. Dropping it stops the device first.
///
/// # Invariants
///
/// All that a request names is in `queue` until the device is done with it. An RC QP has not been
/// ready to receive unless `receives` or `own_receives` is set.
pub struct Qp {
    // Dropped first.
    pub(crate) live: LiveQp,
    pub(crate) queue: SendQueue,
    /// Keeps the buffers of the SRQ.
    pub(crate) receives: Option<InUse>,
    pub(crate) own_receives: Option<OwnReceives>,
    pub(crate) readiness: Readiness,
    /// The device has refused a chain, so a later completion would not speak for all before it.
    pub(crate) jammed: bool,
    pub(crate) cap: QpCap,
    pub(crate) local_key: u32,
}

impl Qp {
    /// Creates an RC QP. The completions of its work carry `index`, which is below 2²⁰.
    pub fn new_rc(source: &ReceiveSource, port: u32, cap: QpCap, index: u32) -> Result<Self> {
        let (kind, place) = (bindings::IB_QPT_RC, (port, index));
        match source {
            ReceiveSource::Shared(srq) => Self::new(kind, &srq.cq, (Some(srq), 0), place, cap),
            ReceiveSource::Own(cq, depth) => {
                let own = OwnReceives::new(*depth, index)?;
                let mut qp = Self::new(kind, cq, (None, *depth), place, cap)?;
                qp.own_receives = Some(own);
                Ok(qp)
            }
        }
    }

    /// Creates a UD QP that is ready to send MADs, on the port and in the partition of `path`.
    pub fn new_ud(cq: &Arc<Cq>, path: &Path, cap: QpCap) -> Result<Self> {
        use bindings::*;

        let port_num = path.attributes(&cq.pd)?.port_num;
        // Some devices cannot do without a receive queue.
        let mut qp = Self::new(IB_QPT_UD, cq, (None, 1), (port_num, 0), cap)?;
        let mut attributes = ib_qp_attr {
            port_num,
            pkey_index: path.pkey_index(),
            // A device sends a privileged key only if it is the QP's own.
            qkey: GSI_QKEY,
            ..Default::default()
        };
        let init = IB_QP_PORT | IB_QP_PKEY_INDEX | IB_QP_QKEY;
        qp.live.modify(IB_QPS_INIT, &mut attributes, init)?;
        qp.live.modify(IB_QPS_RTR, &mut attributes, 0)?;
        qp.live.modify(IB_QPS_RTS, &mut attributes, IB_QP_SQ_PSN)?;
        qp.readiness = Readiness::Datagrams;
        Ok(qp)
    }

    fn new(
        qp_type: bindings::ib_qp_type,
        cq: &Arc<Cq>,
        (srq, receives): (Option<&Arc<Srq>>, u32),
        (port, index): (u32, u32),
        cap: QpCap,
    ) -> Result<Self> {
        if !cq.pd.device().ports().contains(&port) {
            return Err(EINVAL);
        }
        let queue = SendQueue::new(index)?;
        let context = pin_init!(QpContext {
            error: Atomic::new(0),
            last_wqe: Atomic::new(0),
            flushed <- Waker::new(),
            events: cq.events.clone(),
        });
        let context = KBox::pin_init(context, quiet())?;
        let mut attributes = bindings::ib_qp_init_attr {
            event_handler: Some(qp_event),
            qp_context: core::ptr::from_ref::<QpContext>(&context).cast_mut().cast(),
            send_cq: cq.raw.as_ptr(),
            recv_cq: cq.raw.as_ptr(),
            srq: srq.map_or(core::ptr::null_mut(), |srq| srq.raw.as_ptr()),
            cap: bindings::ib_qp_cap {
                max_send_wr: cap.depth,
                max_send_sge: cap.sges,
                max_inline_data: cap.inline,
                max_recv_wr: receives,
                max_recv_sge: receives.min(1),
                ..Default::default()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type,
            port_num: port,
            ..Default::default()
        };
        // SAFETY: `QpObject` keeps the queues and the handler's context alive.
        let raw = unsafe { bindings::rgni_ib_create_qp(cq.pd.as_raw(), &mut attributes) };
        let object = QpObject {
            raw: created(raw)?,
            context: ManuallyDrop::new(context),
            cq: cq.clone(),
            srq: srq.cloned(),
        };
        let object = WorkBox::new(kernel::new_work!(), object)?;
        let inline = attributes.cap.max_inline_data.min(cap.inline);
        Ok(Self {
            live: LiveQp {
                object: ManuallyDrop::new(object),
                started: false,
            },
            queue,
            receives: None,
            own_receives: None,
            readiness: Readiness::New,
            jammed: false,
            cap: QpCap { inline, ..cap },
            local_key: cq.pd.local_key(),
        })
    }

    pub(crate) fn is_on(&self, srq: &Arc<Srq>) -> bool {
        (self.live.object.srq.as_ref()).is_some_and(|own| Arc::ptr_eq(own, srq))
    }

    /// Its name on the wire.
    pub fn number(&self) -> u32 {
        // SAFETY: The QP is live, and the field is constant.
        unsafe { (*self.live.as_raw()).qp_num }
    }

    /// What the device granted.
    pub fn cap(&self) -> QpCap {
        self.cap
    }

    /// What the device reported outside the CQ. The first report raises [`event::QP_ERROR`].
    pub fn error(&self) -> Option<QpError> {
        // ORDERING: The completions that came before the report are visible from here on.
        let error = self.live.object.context.error.load(Acquire);
        [QpError::Lost, QpError::Refused]
            .into_iter()
            .find(|&it| it as u32 == error)
    }

    /// Makes an RC QP ready to receive and to send, in three commands. It gets one try. On an SRQ,
    /// it must have been [attached](crate::RecvQueue::attach).
    pub fn connect(&mut self, path: &Path, peer: &ConnectAttr) -> Result {
        use bindings::*;

        let has_buffers = self.receives.is_some() || self.own_receives.is_some();
        if self.readiness != Readiness::New || !has_buffers {
            return Err(EINVAL);
        }
        self.readiness = Readiness::Unusable;
        let atomic = peer.remote_atomic.then_some(IB_ACCESS_REMOTE_ATOMIC);
        let access = IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE | atomic.unwrap_or(0);
        let ah_attr = path.attributes(self.live.pd())?;
        let mut attributes = ib_qp_attr {
            port_num: ah_attr.port_num,
            pkey_index: path.pkey_index(),
            qp_access_flags: access as c_int,
            ah_attr,
            path_mtu: path.limit(peer.path_mtu).0,
            dest_qp_num: peer.dest_qp_num,
            rq_psn: peer.rq_psn,
            max_dest_rd_atomic: peer.max_rd_atomic,
            min_rnr_timer: peer.min_rnr_timer,
            sq_psn: peer.sq_psn,
            max_rd_atomic: peer.max_rd_atomic,
            timeout: peer.timeout,
            retry_cnt: peer.retry_cnt,
            rnr_retry: peer.rnr_retry,
            ..Default::default()
        };
        let init = IB_QP_PORT | IB_QP_PKEY_INDEX | IB_QP_ACCESS_FLAGS;
        let receive = IB_QP_AV
            | IB_QP_PATH_MTU
            | IB_QP_DEST_QPN
            | IB_QP_RQ_PSN
            | IB_QP_MAX_DEST_RD_ATOMIC
            | IB_QP_MIN_RNR_TIMER;
        let send = IB_QP_SQ_PSN
            | IB_QP_MAX_QP_RD_ATOMIC
            | IB_QP_TIMEOUT
            | IB_QP_RETRY_CNT
            | IB_QP_RNR_RETRY;
        self.live.modify(IB_QPS_INIT, &mut attributes, init)?;
        if let Some(own) = &mut self.own_receives {
            own.stock(&self.live, peer.buffers.0, peer.buffers.1)?;
        }
        self.live.modify(IB_QPS_RTR, &mut attributes, receive)?;
        self.live.modify(IB_QPS_RTS, &mut attributes, send)?;
        self.readiness = Readiness::Connected;
        Ok(())
    }

    /// Whether the SRQ may lose buffers unless the QP is flushed, and the CQ polled, before it
    /// is stopped.
    pub fn needs_flush(&self) -> bool {
        self.live.started && self.receives.is_some()
    }

    /// Fails a QP that [needs it](Qp::needs_flush), and waits until the device has completed the
    /// receives that it took. Some devices never say so, hence the deadline.
    ///
    /// On rxe it is reset instead: that oopses if a QP enters the error state while it
    /// completes a receive of several packets. The [`RecvQueue`](crate::RecvQueue) finds a buffer
    /// that such a device loses.
    pub fn flush(&mut self, deadline_us: u64) {
        self.readiness = Readiness::Unusable;
        self.live.object.context.record(QpError::Lost);
        if self.live.pd().device().quirks().resets_to_stop {
            self.live.enter(bindings::IB_QPS_RESET);
        } else if self.needs_flush() && self.live.enter(bindings::IB_QPS_ERR) {
            let context = &self.live.object.context;
            // ORDERING: The CQ is not read before the event that says it has the last receive.
            let done = || context.last_wqe.load(Acquire) != 0;
            context.flushed.wait_until(deadline_us, done);
        }
    }

    /// Destroys the QP, and keeps its work.
    pub fn stop(self) -> StoppedQp {
        let (address, mut queue) = (self.live.as_raw() as usize, self.queue);
        drop(self.live);
        queue.abandon();
        StoppedQp {
            address,
            attached: self.receives.is_some(),
            queue,
        }
    }
}

/// What is left of a QP that touches no memory and adds no completion any more.
pub struct StoppedQp {
    pub(crate) address: usize,
    pub(crate) attached: bool,
    pub(crate) queue: SendQueue,
}

impl StoppedQp {
    /// Takes out its oldest work. What had not completed counts as flushed.
    pub fn pop_ended(&mut self) -> Option<EndedWr> {
        self.queue.pop_ended()
    }
}
