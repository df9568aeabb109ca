// SPDX-License-Identifier: GPL-2.0

//! QPs: reliable ones on an SRQ, and unreliable ones that only send.

use crate::{
    bindings,
    chain::{Chain, GSI_QKEY},
    cm::Path,
    cq::Cq,
    device::Mtu,
    error::created,
    event_mask::{EventBit, EventMask},
    platform::quiet,
    srq::Srq,
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    error::to_result,
    impl_has_work, new_work,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
    time::msecs_to_jiffies,
    types::Opaque,
    workqueue::{Work, WorkItem},
};
use rgni_hal::Failure;

/// How long a peer waits after it found no receive buffer: 0.64 ms.
const RNR_TIMER: u8 = 12;
/// How long a working device may take to flush a QP.
const FLUSH_TIMEOUT_MS: u32 = 200;

/// Tells the QPs that exist at one time apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QpKey(usize);

impl QpKey {
    pub(crate) fn of(qp: *const bindings::ib_qp) -> Self {
        Self(qp as usize)
    }
}

/// The size of a send queue.
#[derive(Clone, Copy)]
pub(crate) struct QpCap {
    pub(crate) depth: u32,
    pub(crate) sges: u32,
    pub(crate) inline: u32,
}

/// When a reliable QP gives up.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    pub(crate) count: u8,
    pub(crate) rnr_count: u8,
    pub(crate) ack_timeout: u8,
}

/// What both ends of a connection agreed on.
pub(crate) struct Agreement {
    pub(crate) number: u32,
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    pub(crate) mtu: Mtu,
    pub(crate) reads: u8,
    /// The peer may be given a key to our words.
    pub(crate) atomics: bool,
}

/// What a QP's event handler shares with its owner.
#[pin_data]
struct Events {
    state: Atomic<u32>,
    /// Done once the QP is in error and takes no more receive buffers.
    #[pin]
    flushed: Opaque<kernel::bindings::completion>,
    event_mask: Arc<EventMask>,
}

impl Events {
    const WORKING: u32 = 0;
    const LOST: u32 = 1;
    const REFUSED: u32 = 2;

    fn new(event_mask: Arc<EventMask>) -> Result<Pin<KBox<Self>>> {
        let events = pin_init!(Self {
            state: Atomic::new(Self::WORKING),
            // SAFETY: The slot is valid for writing, and pinned.
            flushed <- Opaque::ffi_init(|slot| unsafe { kernel::bindings::init_completion(slot) }),
            event_mask,
        });
        KBox::pin_init(events, quiet())
    }

    /// Keeps the first cause, and says whether this was it.
    fn record(&self, state: u32) -> bool {
        self.state.cmpxchg(Self::WORKING, state, Full).is_ok()
    }
}

/// # Safety
///
/// `event` must be valid, and `context` point to live [`Events`].
unsafe extern "C" fn qp_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the caller's promise.
    let (event, events) = unsafe { ((*event).event, &*context.cast::<Events>()) };
    let state = match event {
        bindings::IB_EVENT_QP_REQ_ERR | bindings::IB_EVENT_QP_ACCESS_ERR => Events::REFUSED,
        bindings::IB_EVENT_QP_FATAL => Events::LOST,
        bindings::IB_EVENT_QP_LAST_WQE_REACHED => {
            // SAFETY: The completion was initialised.
            unsafe { kernel::bindings::complete(events.flushed.get()) };
            Events::LOST
        }
        _ => return,
    };
    if events.record(state) {
        events.event_mask.raise(EventBit::NewQp);
    }
}

/// # Invariants
///
/// `raw` is a live QP on `cq` and `_srq`, and its context is `events`.
struct Object {
    raw: NonNull<bindings::ib_qp>,
    events: ManuallyDrop<Pin<KBox<Events>>>,
    cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
}

// SAFETY: Any thread may use and destroy a QP, and complete a completion.
unsafe impl Send for Object {}
// SAFETY: Only `Qp` uses the QP, and changes it only through `&mut self`.
unsafe impl Sync for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        match unsafe { bindings::rgni_ib_destroy_qp(self.raw.as_ptr()) } {
            // SAFETY: The handler can no longer run, and the field is not used again.
            0 => unsafe { ManuallyDrop::drop(&mut self.events) },
            error => pr_err!("destroying a queue pair failed with error {}\n", error),
        }
    }
}

/// Lets a workqueue destroy a QP.
#[pin_data]
struct Disposable {
    object: Object,
    #[pin]
    work: Work<Disposable>,
}

impl_has_work! {
    impl HasWork<Self> for Disposable { self.work }
}

impl WorkItem for Disposable {
    type Pointer = Arc<Self>;

    fn run(last_reference: Arc<Self>) {
        drop(last_reference);
    }
}

/// A QP. Once it is dropped, it touches no memory and adds no completion.
pub(crate) struct Qp {
    /// The only reference.
    shared: ManuallyDrop<Arc<Disposable>>,
    started: bool,
    inline: u32,
}

impl Qp {
    pub(crate) fn reliable(cq: &Arc<Cq>, srq: &Arc<Srq>, port: u32, shape: QpCap) -> Result<Self> {
        Self::new(cq, Some(srq), port, shape)
    }

    /// A QP that is ready to send management datagrams in the partition of `path`.
    pub(crate) fn unreliable(cq: &Arc<Cq>, path: &Path, shape: QpCap) -> Result<Self> {
        let mut qp = Self::new(cq, None, path.port(), shape)?;
        let mut attributes = bindings::ib_qp_attr {
            port_num: path.port(),
            pkey_index: path.pkey_index(),
            // A device sends a privileged key only if it is the QP's own.
            qkey: GSI_QKEY,
            ..Default::default()
        };
        let init = bindings::IB_QP_PORT | bindings::IB_QP_PKEY_INDEX | bindings::IB_QP_QKEY;
        qp.modify(bindings::IB_QPS_INIT, &mut attributes, init)?;
        qp.modify(bindings::IB_QPS_RTR, &mut attributes, 0)?;
        qp.modify(
            bindings::IB_QPS_RTS,
            &mut attributes,
            bindings::IB_QP_SQ_PSN,
        )?;
        qp.started = true;
        Ok(qp)
    }

    fn new(cq: &Arc<Cq>, srq: Option<&Arc<Srq>>, port: u32, shape: QpCap) -> Result<Self> {
        let events = Events::new(cq.event_mask().clone())?;
        // Some devices cannot do without a receive queue.
        let receives = u32::from(srq.is_none());
        let mut attributes = bindings::ib_qp_init_attr {
            event_handler: Some(qp_event),
            qp_context: core::ptr::from_ref::<Events>(&events).cast_mut().cast(),
            send_cq: cq.as_raw(),
            recv_cq: cq.as_raw(),
            srq: srq.map_or(core::ptr::null_mut(), |srq| srq.as_raw()),
            cap: bindings::ib_qp_cap {
                max_send_wr: shape.depth,
                max_send_sge: shape.sges,
                max_inline_data: shape.inline,
                max_recv_wr: receives,
                max_recv_sge: receives,
                ..Default::default()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: srq.map_or(bindings::IB_QPT_UD, |_| bindings::IB_QPT_RC),
            port_num: port,
            ..Default::default()
        };
        // SAFETY: `Object` keeps the queues and the handler's context alive.
        let raw = unsafe { bindings::rgni_ib_create_qp(cq.pd().as_raw(), &mut attributes) };
        let object = Object {
            raw: created(raw)?,
            events: ManuallyDrop::new(events),
            cq: cq.clone(),
            _srq: srq.cloned(),
        };
        let shared = pin_init!(Disposable {
            object,
            work <- new_work!("rgni::Disposable"),
        });
        Ok(Self {
            shared: ManuallyDrop::new(Arc::pin_init(shared, quiet())?),
            started: false,
            inline: attributes.cap.max_inline_data.min(shape.inline),
        })
    }

    fn as_raw(&self) -> *mut bindings::ib_qp {
        self.shared.object.raw.as_ptr()
    }

    fn events(&self) -> &Events {
        &self.shared.object.events
    }

    pub(crate) fn key(&self) -> QpKey {
        QpKey::of(self.as_raw())
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The QP is live, and the field is constant.
        unsafe { (*self.as_raw()).qp_num }
    }

    /// The inline bytes that the device granted.
    pub(crate) fn inline(&self) -> u32 {
        self.inline
    }

    /// What the device reported outside the CQ.
    pub(crate) fn failure(&self) -> Option<Failure> {
        match self.events().state.load(Relaxed) {
            Events::WORKING => None,
            Events::REFUSED => Some(Failure::Local),
            _ => Some(Failure::Flushed),
        }
    }

    fn modify(
        &mut self,
        state: bindings::ib_qp_state,
        attributes: &mut bindings::ib_qp_attr,
        fields: bindings::ib_qp_attr_mask,
    ) -> Result {
        attributes.qp_state = state;
        let fields = (fields | bindings::IB_QP_STATE) as c_int;
        // SAFETY: The QP is live. The one pointer among the attributes is a
        // path's GID, which the caller borrows.
        to_result(unsafe { bindings::ib_modify_qp(self.as_raw(), attributes, fields) })
    }

    pub(crate) fn connect(&mut self, path: &Path, peer: &Agreement, retries: Retries) -> Result {
        use bindings::*;

        let atomics = if peer.atomics {
            IB_ACCESS_REMOTE_ATOMIC
        } else {
            0
        };
        let mut attributes = ib_qp_attr {
            port_num: path.port(),
            pkey_index: path.pkey_index(),
            qp_access_flags: (IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE | atomics) as c_int,
            ah_attr: path.attributes(),
            path_mtu: path.limit(peer.mtu).as_raw(),
            dest_qp_num: peer.number,
            rq_psn: peer.receive_psn,
            max_dest_rd_atomic: peer.reads,
            min_rnr_timer: RNR_TIMER,
            sq_psn: peer.send_psn,
            max_rd_atomic: peer.reads,
            timeout: retries.ack_timeout,
            retry_cnt: retries.count,
            rnr_retry: retries.rnr_count,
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
        self.modify(IB_QPS_INIT, &mut attributes, init)?;
        self.modify(IB_QPS_RTR, &mut attributes, receive)?;
        self.started = true;
        self.modify(IB_QPS_RTS, &mut attributes, send)
    }

    /// Posts the chain. After an error, its first requests may run all the same.
    ///
    /// # Safety
    ///
    /// The requests must suit the QP's type, shape and PD, and inline bytes must
    /// still be valid. The mappings, MRs and AHs that they name must stay
    /// until that request or a later one has completed, or the QP is dropped. A
    /// registered mapping must stay until its key is closed.
    pub(crate) unsafe fn post(&mut self, chain: &mut Chain) -> Result {
        let Some(first) = chain.link() else {
            return Ok(());
        };
        // SAFETY: The QP is live, the chain is linked, and the caller vouches for the rest.
        to_result(unsafe { bindings::rgni_ib_post_send(self.as_raw(), first) })
    }

    /// Fails a reliable QP, and waits until the device has completed the receives
    /// that it took. An adapter would lose those from the shared queue otherwise.
    pub(crate) fn flush(&mut self) {
        self.events().record(Events::LOST);
        let mut attributes = bindings::ib_qp_attr::default();
        // rxe oopses if a QP enters the error state while it completes a receive of
        // several packets. The reset in `drop` is enough there.
        if self.started
            && !self.shared.object.cq.pd().device().is_software()
            && self
                .modify(bindings::IB_QPS_ERR, &mut attributes, 0)
                .is_ok()
        {
            let (flushed, timeout) = (&self.events().flushed, msecs_to_jiffies(FLUSH_TIMEOUT_MS));
            // SAFETY: The completion was initialised.
            unsafe { kernel::bindings::wait_for_completion_timeout(flushed.get(), timeout) };
        }
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // A reset stops all work at once. Destruction on a software device also waits
        // for the packets that were sent, which may sit in an ARP queue for seconds.
        let mut attributes = bindings::ib_qp_attr::default();
        let in_background = self.started
            && self.shared.object.cq.pd().device().is_software()
            && self
                .modify(bindings::IB_QPS_RESET, &mut attributes, 0)
                .is_ok();
        // SAFETY: The field is not used again.
        let shared = unsafe { ManuallyDrop::take(&mut self.shared) };
        if in_background {
            let pd = shared.object.cq.pd().clone();
            // This is the item's one turn, so it cannot be queued already.
            let _ = pd.device().disposal().enqueue(shared);
        }
    }
}
