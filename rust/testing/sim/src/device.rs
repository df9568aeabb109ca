// SPDX-License-Identifier: GPL-2.0

//! The state of one open back end.

use crate::payload::Dma;
use crate::table::Table;
use crate::{Buffer, Pages};
use rgni_atomic::Verb;
use rgni_hal::{
    Address, Connection, Datagram, Destination, Direction, Failure, HalEvent, Limits, MappingId,
    MrId, QpEvent, QpId, Remote, WcOpcode,
};
use rgni_util::{Error, Id, Instant};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

pub(crate) type Words = Rc<Vec<Cell<u64>>>;
/// The address and service of each back end that has news.
pub(crate) type Woken = Rc<RefCell<BTreeSet<(Address, u32)>>>;

pub(crate) struct Mapping {
    pub(crate) payload: Pages,
    pub(crate) dma: Dma,
    pub(crate) direction: Direction,
    pub(crate) segments: Vec<u32>,
    /// It has no inner gap, and fits an MR.
    pub(crate) registrable: bool,
    /// The bytes before the gap that bounce buffers made, or else all.
    pub(crate) bindable: u32,
    /// Unreported work, and bound MRs.
    pub(crate) users: u32,
}

/// What a key opens.
#[derive(Clone)]
pub(crate) struct Window {
    pub(crate) remote: Remote,
    pub(crate) dma: Dma,
    pub(crate) direction: Direction,
}

#[derive(Default)]
pub(crate) struct MrSlot {
    /// What the caller has been told.
    pub(crate) bound: Option<(MappingId, Window)>,
    /// What the adapter goes by.
    pub(crate) open: Option<Window>,
    /// It is bound to the words instead, and whether that key is open.
    pub(crate) words: Option<(Remote, bool)>,
    /// The key that was last registered.
    pub(crate) key: u32,
    /// The QP of each unreported work request that names it.
    pub(crate) users: Vec<QpId>,
    /// The token with which it is being destroyed.
    pub(crate) dying: Option<u64>,
    pub(crate) destroyed: bool,
}

impl MrSlot {
    pub(crate) fn is_unbound(&self) -> bool {
        self.bound.is_none() && self.words.is_none()
    }
}

pub(crate) enum Operation {
    /// With the bytes as they go on the wire, and a key to invalidate.
    Send(Buffer, Vec<u8>, Option<u32>),
    Write(Dma, Remote),
    Read(Dma, Remote),
    /// With the old value, once it is known.
    Atomic(u64, Remote, Verb),
    OpenWords(MrId),
    /// The window moves to the MR when the work runs.
    Register(MrId, Option<Window>),
    Invalidate(MrId, u32),
}

/// What a work request keeps busy until it is reported.
#[derive(Clone, Copy)]
pub(crate) enum Hold {
    Nothing,
    Mapping(MappingId),
    Registering(MrId),
    Invalidating(MrId),
    /// An MR that is gone.
    Destroyed(MrId),
}

pub(crate) struct Request {
    pub(crate) token: u64,
    pub(crate) operation: Operation,
    pub(crate) hold: Hold,
    pub(crate) len: u32,
    /// The packets of its QP that it takes, counted from the first ever.
    pub(crate) packets: std::ops::Range<u64>,
    pub(crate) rung: bool,
    pub(crate) signalled: bool,
    pub(crate) started: bool,
}

#[derive(Default)]
pub(crate) struct SimQp {
    pub(crate) owner: u64,
    /// Zero until it is created.
    pub(crate) number: u32,
    /// The last step that the caller has been told of.
    pub(crate) reported: Option<QpEvent>,
    /// What it is to be connected to, once it is `routed`.
    pub(crate) wanted: Option<Connection>,
    pub(crate) routed: bool,
    /// It is being destroyed, and works on until that is done.
    pub(crate) dying: bool,
    pub(crate) connection: Option<Connection>,
    pub(crate) broken: bool,
    pub(crate) requests: VecDeque<Request>,
    pub(crate) unreported: u32,
    /// The packets that were posted, sent and acknowledged.
    pub(crate) posted: u64,
    pub(crate) sent: u64,
    pub(crate) acknowledged: u64,
    pub(crate) retries: u32,
    pub(crate) not_ready: u32,
    pub(crate) retry_at: Option<Instant>,
    pub(crate) expected_psn: u32,
    pub(crate) gap_reported: bool,
    /// The receive buffer of a message that has partly arrived.
    pub(crate) filling: Option<Buffer>,
    /// What recent atomics found, by sequence number, for when they are repeated.
    pub(crate) fetched: VecDeque<(u32, Vec<u8>)>,
}

pub(crate) struct Device {
    pub(crate) local: Destination,
    pub(crate) limits: Limits,
    pub(crate) words: Words,
    pub(crate) qps: Table<SimQp>,
    pub(crate) by_number: BTreeMap<u32, Id>,
    pub(crate) mappings: Table<Mapping>,
    pub(crate) regions: Table<MrSlot>,
    pub(crate) receives: VecDeque<Buffer>,
    /// Receive buffers that have not come back.
    pub(crate) lent: u32,
    pub(crate) unreported: u32,
    pub(crate) events: VecDeque<(HalEvent<Buffer>, Hold)>,
    /// The events that a fatal error took with it, if there was one.
    pub(crate) lost: Option<Vec<(HalEvent<Buffer>, Hold)>>,
    pub(crate) datagrams: VecDeque<Datagram>,
    /// It hands out no datagram before this.
    pub(crate) next_datagram: Instant,
    /// It will be woken then.
    pub(crate) backlogged: bool,
    pub(crate) routes: BTreeSet<Address>,
    /// When its last slow verb ends.
    pub(crate) busy_until: Instant,
    woken: Woken,
}

impl Device {
    pub(crate) fn new(local: Destination, limits: Limits, words: Words, woken: Woken) -> Self {
        Self {
            local,
            limits,
            words,
            qps: Table::default(),
            by_number: BTreeMap::new(),
            mappings: Table::default(),
            regions: Table::default(),
            receives: VecDeque::new(),
            lent: 0,
            unreported: 0,
            events: VecDeque::new(),
            lost: None,
            datagrams: VecDeque::new(),
            routes: BTreeSet::new(),
            next_datagram: Instant(0),
            backlogged: false,
            busy_until: Instant(0),
            woken,
        }
    }

    pub(crate) fn wake(&self) {
        let Destination { address, service } = self.local;
        self.woken.borrow_mut().insert((address, service));
    }

    pub(crate) fn take_wake_up(&self) -> bool {
        let Destination { address, service } = self.local;
        self.woken.borrow_mut().remove(&(address, service))
    }

    pub(crate) fn report(&mut self, event: HalEvent<Buffer>, hold: Hold) {
        match &mut self.lost {
            Some(lost) => lost.push((event, hold)),
            None => {
                self.events.push_back((event, hold));
                self.wake();
            }
        }
    }

    pub(crate) fn report_qp(&mut self, id: Id, event: QpEvent) {
        if let Ok(&mut SimQp {
            owner,
            dying: false,
            ..
        }) = self.qps.get(id)
        {
            let qp = QpId(id);
            self.report(HalEvent::Qp { qp, owner, event }, Hold::Nothing);
        }
    }

    /// Ends the oldest request of a QP.
    pub(crate) fn complete(&mut self, id: Id, result: Result<(), Failure>) -> Option<()> {
        let qp = self.qps.get(id).ok()?;
        let request = qp.requests.pop_front()?;
        let event = HalEvent::Completed {
            qp: QpId(id),
            owner: qp.owner,
            token: request.token,
            result,
            opcode: match request.operation {
                Operation::Send(buffer, ..) => WcOpcode::Send(buffer),
                Operation::Write(..) | Operation::Read(..) => WcOpcode::Rdma,
                Operation::Atomic(old, ..) => WcOpcode::Atomic(old),
                Operation::OpenWords(_) | Operation::Register(..) => WcOpcode::Register,
                Operation::Invalidate(..) => WcOpcode::Invalidate,
            },
        };
        self.report(event, request.hold);
        Some(())
    }

    /// Puts a QP in the error state. Even acknowledged work fails if it was unsignalled.
    pub(crate) fn fail(&mut self, id: Id, failure: Failure) {
        let Ok(qp_id) = self.qps.get(id) else {
            return;
        };
        let rung = qp_id.requests.iter().filter(|work| work.rung).count();
        let mut cause = Some(failure).filter(|_| !qp_id.broken);
        qp_id.broken = true;
        qp_id.retry_at = None;
        let broken = QpEvent::Failed(cause.unwrap_or(Failure::Flushed));
        for _ in 0..rung {
            self.complete(id, Err(cause.take().unwrap_or(Failure::Flushed)));
        }
        self.report_qp(id, broken);
    }

    /// Loses the events that are queued, and all that follow.
    pub(crate) fn fail_fatally(&mut self) {
        if self.lost.is_some() {
            return;
        }
        let (kept, lost) = self.events.drain(..).partition(|(event, _)| match event {
            HalEvent::Completed { qp, .. } | HalEvent::Qp { qp, .. } => self.qps.get(qp.0).is_err(),
            event => matches!(event, HalEvent::MrDestroyed(_)),
        });
        self.events = kept;
        self.report(HalEvent::Fatal, Hold::Nothing);
        self.lost = Some(lost.into());
    }

    /// From here on the caller hears only of the QP's work, and of its end.
    pub(crate) fn doom_qp(&mut self, id: QpId) -> rgni_util::Result {
        self.live_qp(id)?.dying = true;
        for (event, hold) in std::mem::take(&mut self.events) {
            match event {
                HalEvent::Qp { qp, .. } if qp == id => {}
                HalEvent::Received { qp, buffer, .. } if qp == id => {
                    self.events.push_back((HalEvent::Unused(buffer), hold))
                }
                event => self.events.push_back((event, hold)),
            }
        }
        Ok(())
    }

    pub(crate) fn live_qp(&mut self, id: QpId) -> rgni_util::Result<&mut SimQp> {
        let qp = self.qps.get(id.0)?;
        (!qp.dying).then_some(qp).ok_or(Error::NoMatch)
    }

    pub(crate) fn live_mr(&mut self, id: MrId) -> rgni_util::Result<&mut MrSlot> {
        let mr = self.regions.get(id.0)?;
        mr.dying.is_none().then_some(mr).ok_or(Error::NoMatch)
    }

    pub(crate) fn destroy_qp(&mut self, id: QpId) -> rgni_util::Result {
        let swallowed = self.qps.get(id.0)?.filling.take();
        while self.complete(id.0, Err(Failure::Flushed)).is_some() {}
        let SimQp { number, owner, .. } = self.qps.remove(id.0)?;
        self.by_number.remove(&number);
        if let Some(lost) = &mut self.lost {
            for (mut event, hold) in std::mem::take(lost) {
                match &mut event {
                    HalEvent::Completed { qp, result, .. } if *qp == id => {
                        *result = Err(Failure::Flushed);
                        self.events.push_back((event, hold));
                    }
                    _ => lost.push((event, hold)),
                }
            }
        }
        if let Some(buffer) = swallowed {
            self.report(HalEvent::Unused(buffer), Hold::Nothing);
        }
        let (qp, event) = (id, QpEvent::Destroyed);
        self.report_end(HalEvent::Qp { qp, owner, event }, Hold::Nothing);
        Ok(())
    }

    /// Closes the key. The slot goes when the caller is told.
    pub(crate) fn destroy_mr(&mut self, id: MrId) -> rgni_util::Result {
        let mr = self.regions.get(id.0)?;
        let token = mr.dying.filter(|_| !mr.destroyed).ok_or(Error::NoMatch)?;
        (mr.open, mr.words, mr.destroyed) = (None, None, true);
        self.report_end(HalEvent::MrDestroyed(token), Hold::Destroyed(id));
        Ok(())
    }

    /// Not even a fatal error loses these.
    fn report_end(&mut self, event: HalEvent<Buffer>, hold: Hold) {
        self.events.push_back((event, hold));
        self.wake();
    }

    pub(crate) fn unbind(&mut self, mr_id: MrId) {
        let mr_id = self.regions.get(mr_id.0).ok();
        if let Some((mapping, _)) = mr_id.and_then(|mr_id| mr_id.bound.take()) {
            self.release(mapping);
        }
    }

    fn release(&mut self, mapping: MappingId) {
        self.mappings.get(mapping.0).expect("it is in use").users -= 1;
    }

    /// The next event. Only now is what it held free.
    pub(crate) fn poll(&mut self) -> Option<HalEvent<Buffer>> {
        let (event, hold) = self.events.pop_front()?;
        match event {
            HalEvent::Completed { qp, result, .. } => {
                self.unreported -= 1;
                if let Ok(live) = self.qps.get(qp.0) {
                    live.unreported -= 1;
                }
                self.let_go(hold, qp, result.is_ok());
            }
            HalEvent::Received { invalidated, .. } => {
                self.lent -= 1;
                if let Some(mr_id) = invalidated {
                    self.unbind(mr_id);
                }
            }
            HalEvent::Unused(_) => self.lent -= 1,
            HalEvent::Qp {
                event: QpEvent::Failed(_) | QpEvent::Destroyed,
                ..
            } => {}
            HalEvent::Qp { qp, event, .. } => self.qps.get(qp.0).ok()?.reported = Some(event),
            HalEvent::MrDestroyed(_) => {
                let Hold::Destroyed(mr) = hold else {
                    unreachable!("it names its MR");
                };
                self.unbind(mr);
                self.regions.remove(mr.0).ok()?;
            }
            _ => {}
        }
        Some(event)
    }

    fn let_go(&mut self, hold: Hold, qp_id: QpId, succeeded: bool) {
        match hold {
            Hold::Nothing | Hold::Destroyed(_) => {}
            Hold::Mapping(mapping) => self.release(mapping),
            Hold::Registering(id) | Hold::Invalidating(id) => {
                if let Ok(MrSlot { users, .. }) = self.regions.get(id.0) {
                    let user = users.iter().position(|user| *user == qp_id);
                    users.swap_remove(user.expect("the work was counted"));
                }
                if succeeded && matches!(hold, Hold::Invalidating(_)) {
                    self.unbind(id);
                }
            }
        }
    }
}
