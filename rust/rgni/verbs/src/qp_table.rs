// SPDX-License-Identifier: GPL-2.0

//! The life of RC QPs, from creation to destruction.

use crate::{
    commands::{CommandBox, CommandJob, QpResult, SlowCommands, SlowVerb, VerbResult},
    event::CONTROL,
    platform::Table,
};
use kernel::sync::Arc;
use rgni_base::waker::EventMask;
use rgni_hal::{Address, Failure, HalEvent, QpEvent, QpId};
use rgni_ib::{ConnectAttr, DmaBuffer, Path, Qp, QpError};
use rgni_util::{must, Error, Id, List, ListItem, ListNode, Result};

/// The kinds of list that a slot can be in.
const ROUTING: u8 = 0;
const BROKEN: u8 = 1;

/// What the caller has asked for and been told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QpPhase {
    Creating,
    Created,
    /// It waits for the path to its peer.
    Routing,
    Connecting,
    Connected,
    /// It could not be created or connected.
    Failed,
    Destroying,
}

pub(crate) struct QpSlot {
    pub(crate) owner: u64,
    pub(crate) phase: QpPhase,
    /// While a command runs, that has both.
    pub(crate) qp: Option<Qp>,
    job: Option<CommandBox>,
    pub(crate) peer: Option<(Address, ConnectAttr)>,
    failure: Option<Failure>,
    routing: ListNode,
    broken: ListNode,
}

impl ListItem<ROUTING> for QpSlot {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.routing
    }
}

impl ListItem<BROKEN> for QpSlot {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.broken
    }
}

/// The first step in destroying a QP. Some drivers discard a QP's completions along with it, so
/// the CQ is polled between the flush and the next.
fn teardown(qp: Option<Qp>) -> SlowVerb {
    match qp {
        Some(qp) if qp.needs_flush() => SlowVerb::FlushQp(qp),
        qp => SlowVerb::StopQp(qp),
    }
}

fn failure_of(qp: &Qp) -> Option<Failure> {
    qp.error().map(|error| match error {
        QpError::Lost => Failure::Flushed,
        QpError::Refused => Failure::Local,
    })
}

pub(crate) struct QpTable {
    pub(crate) slots: Table<QpSlot>,
    routing: List<ROUTING>,
    /// Those whose failure has yet to be reported.
    broken: List<BROKEN>,
    events: Arc<EventMask>,
}

impl QpTable {
    pub(crate) fn new(limit: u32, events: Arc<EventMask>) -> Self {
        Self {
            slots: Table::new(limit),
            routing: List::default(),
            broken: List::default(),
            events,
        }
    }

    /// The slot of a QP that the caller may still name.
    #[inline]
    pub(crate) fn live(&mut self, id: QpId) -> Result<&mut QpSlot> {
        let slot = self.slots.get_mut(id.0);
        (slot.filter(|slot| slot.phase != QpPhase::Destroying)).ok_or(Error::NoMatch)
    }

    pub(crate) fn create(&mut self, owner: u64, commands: &mut SlowCommands) -> Result<QpId> {
        let mut job = CommandJob::boxed()?;
        let id = self.slots.insert(QpSlot {
            owner,
            phase: QpPhase::Creating,
            qp: None,
            job: None,
            peer: None,
            failure: None,
            routing: ListNode::default(),
            broken: ListNode::default(),
        })?;
        job.id = id;
        commands.start(job, SlowVerb::CreateQp);
        Ok(QpId(id))
    }

    /// Connects a QP that has its peer, now or in [`QpTable::connect_routed`].
    pub(crate) fn connect(&mut self, id: Id, path: Option<Arc<Path>>, commands: &mut SlowCommands) {
        let Some(slot) = must!(self.slots.get_mut(id)) else {
            return;
        };
        let Some(path) = path else {
            slot.phase = QpPhase::Routing;
            return self.routing.push(&mut self.slots, id);
        };
        let parts = slot.job.take().zip(slot.qp.take()).zip(slot.peer);
        if let Some(((job, qp), (_, peer))) = must!(parts) {
            slot.phase = QpPhase::Connecting;
            commands.start(job, SlowVerb::ConnectQp(qp, path, peer));
        }
        self.routing.remove(&mut self.slots, id);
    }

    pub(crate) fn connect_routed(
        &mut self,
        path_to: impl Fn(Address) -> Option<Arc<Path>>,
        commands: &mut SlowCommands,
    ) {
        let mut next = self.routing.first();
        while let Some(id) = next {
            next = self.routing.next(&mut self.slots, id);
            let path = self.slots.get(id).and_then(|slot| path_to(slot.peer?.0));
            self.connect(id, path, commands);
        }
    }

    /// If a command runs, [`QpTable::follow_up`] takes over at its end.
    pub(crate) fn destroy(&mut self, id: QpId, commands: &mut SlowCommands) {
        let Ok(slot) = self.live(id) else {
            return;
        };
        slot.phase = QpPhase::Destroying;
        if let Some(job) = slot.job.take() {
            commands.start(job, teardown(slot.qp.take()));
        }
        self.routing.remove(&mut self.slots, id.0);
        self.broken.remove(&mut self.slots, id.0);
    }

    /// The next step for a QP that is being destroyed, or else the result again.
    pub(crate) fn follow_up(&self, id: Id, result: VerbResult) -> Result<SlowVerb, VerbResult> {
        let destroying = || (self.slots.get(id)).is_some_and(|it| it.phase == QpPhase::Destroying);
        match result {
            VerbResult::Qp(result) if destroying() => match result {
                QpResult::Created(created) => Ok(teardown(created.ok().map(|it| it.0))),
                QpResult::Connected(qp, _) => Ok(teardown(Some(qp))),
                QpResult::Flushed(qp) => Ok(SlowVerb::StopQp(Some(qp))),
                QpResult::Stopped(_) => Err(VerbResult::Qp(result)),
            },
            _ => Err(result),
        }
    }

    /// Takes back a QP whose creation or connection has ended.
    pub(crate) fn settle(
        &mut self,
        job: CommandBox,
        result: QpResult,
    ) -> Option<HalEvent<DmaBuffer>> {
        let id = job.id;
        let slot = must!(self.slots.get_mut(id))?;
        let (qp, event) = match result {
            QpResult::Created(Ok((qp, mtu))) => {
                let (number, mtu) = (qp.number(), mtu.bytes());
                (Some(qp), QpEvent::Created { number, mtu })
            }
            QpResult::Connected(qp, result) => {
                let failure = slot.failure.or(result.err().map(|_| Failure::Local));
                let failure = failure.or_else(|| failure_of(&qp));
                (
                    Some(qp),
                    failure.map_or(QpEvent::Connected, QpEvent::Failed),
                )
            }
            _ => (None, QpEvent::Failed(Failure::Local)),
        };
        slot.phase = match event {
            QpEvent::Created { .. } => QpPhase::Created,
            QpEvent::Connected => QpPhase::Connected,
            _ => QpPhase::Failed,
        };
        (slot.qp, slot.job) = (qp, Some(job));
        let (qp, owner) = (QpId(id), slot.owner);
        Some(HalEvent::Qp { qp, owner, event })
    }

    /// Queues a report of the first failure, and of a later one that tells more than a flush.
    #[cold]
    pub(crate) fn fail(&mut self, id: QpId, failure: Failure) {
        let Ok(slot) = self.live(id) else {
            return;
        };
        if slot.failure.is_none()
            || (slot.failure == Some(Failure::Flushed) && failure != Failure::Flushed)
        {
            slot.failure = Some(failure);
            self.broken.push(&mut self.slots, id.0);
            self.events.raise(CONTROL);
        }
    }

    /// Takes note of the failures that the device reported outside the CQ.
    pub(crate) fn collect_failures(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.slots.advance(&mut cursor) {
            let working = self.slots.get(id).filter(|slot| slot.failure.is_none());
            if let Some(failure) = working.and_then(|slot| failure_of(slot.qp.as_ref()?)) {
                self.fail(QpId(id), failure);
            }
        }
    }

    pub(crate) fn next_broken(&mut self) -> Option<HalEvent<DmaBuffer>> {
        let id = self.broken.pop(&mut self.slots)?;
        let slot = must!(self.slots.get(id))?;
        Some(HalEvent::Qp {
            qp: QpId(id),
            owner: slot.owner,
            event: QpEvent::Failed(must!(slot.failure)?),
        })
    }
}
