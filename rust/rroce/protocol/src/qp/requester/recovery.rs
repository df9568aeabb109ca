// SPDX-License-Identifier: GPL-2.0

//! Sending again only what is missing, and without waiting for the time-out.
//!
//! The standard lets a responder drop all that follows a gap, and has the requester go back to
//! it. A duplicate is always allowed, though. So the gap alone is sent first, and the answer
//! shows whether the peer has kept the rest. A peer that sends SACKs names all its gaps instead.

use super::repair::Repair;
use super::scoreboard::Stretch;
use super::transmit::WqeRun;
use super::Requester;
use crate::qp::context::QpContext;
use crate::qp::tx_budget::{Role, TxBudget, Unsent};
use crate::{Bytes, Counter, Heap, Host, Psn, Transmit};
use rgni_util::{add, must, Span};

/// Each waits twice as long as the last. After them, only the time-out is left.
const PROBES: u8 = 5;
/// A read is asked for again as a whole, so a needless probe costs more.
const READ_PATIENCE_SHIFT: u8 = 2;
/// After a peer has dropped what followed a gap, so many gaps are recovered by going back.
const GAPS_OF_DISTRUST: u8 = 32;
/// So that a peer which only repeats itself cannot put the time-out off for good.
const MOST_DUPLICATES: u16 = 4096;

impl<M: Heap> Requester<M> {
    fn oldest_is_push(&self) -> bool {
        self.wqes
            .get(0)
            .is_some_and(|wqe| wqe.request.operation.is_push())
    }

    /// Whether only the first responses to a read request have come, as behind a full queue.
    fn response_broke_off(&self) -> bool {
        self.wqes.get(0).is_some_and(|wqe| {
            let index = self.at.unacknowledged.since(wqe.first);
            wqe.request.operation.is_pull() && wqe.used_of_stride(index) != 0
        })
    }

    fn repair(&mut self, packets: u32, reported: bool) {
        let next = self.at.unacknowledged;
        let end = next.plus(packets.min(self.in_flight()));
        self.at.recovery.repair = Some(Repair { next, end, packets });
        self.at.recovery.reported = reported;
    }

    /// Starts the wait for the next probe.
    pub(super) fn await_answer(&mut self, context: &QpContext<'_, impl Host>) {
        let probes = self.at.recovery.probes;
        let waits = context.init.fast_recovery && probes < PROBES && self.in_flight() != 0;
        self.at.recovery.probe_at = waits.then(|| {
            let extra = if self.oldest_is_push() {
                0
            } else {
                READ_PATIENCE_SHIFT
            };
            let factor = 1 << add!(probes, extra);
            context.now.after(Span(
                self.congestion
                    .round_trip
                    .patience()
                    .0
                    .saturating_mul(factor),
            ))
        });
    }

    /// The peer is silent. This uses up no retry.
    pub(super) fn probe(&mut self, context: &QpContext<'_, impl Host>) {
        let recovery = &mut self.at.recovery;
        (recovery.probes, recovery.probe_at) = (add!(recovery.probes, 1), None);
        if self.in_flight() == 0 {
            return;
        }
        context.host.count(Counter::Probe);
        self.congestion.probed();
        // So that the next SACK has all its gaps repaired.
        self.at.recovery.scoreboard.clear();
        if !self.at.recovering && self.response_broke_off() {
            self.congestion.broke_off(self.in_flight());
        }
        if self.oldest_is_push() {
            self.repair(1, false);
            self.at.recovery.owes_tail = self.in_flight() > 1;
        } else if !self.repair_read() {
            self.rewind();
        }
    }

    /// A read was asked for again in vain. What is due now is queued behind the second copies, and
    /// asking again would only add to them.
    pub(super) fn wait_behind_duplicate(&mut self, context: &QpContext<'_, impl Host>) {
        if self.at.timeout.is_some() && self.at.duplicates < MOST_DUPLICATES {
            self.at.duplicates = add!(self.at.duplicates, 1);
            self.restart_timer(context);
            self.await_answer(context);
        }
    }

    /// Asks again for the responses before the first that is kept, if there is one.
    fn repair_read(&mut self) -> bool {
        let due = self.at.unacknowledged;
        let missing = self
            .ooo
            .first(self.due())
            .map(|start| start.round_up().since(due).max(1));
        missing.map(|packets| self.repair(packets, false)).is_some()
    }

    /// Acts once on each gap, however many packets tell of it.
    pub(super) fn recover(&mut self, context: &QpContext<'_, impl Host>) {
        let (due, latest) = (self.at.unacknowledged, self.at.recovery.repair);
        let under_way = latest.is_some_and(|repair| due.is_behind(repair.end));
        if due == self.at.unsent || self.at.recovering || self.at.paused.is_some() || under_way {
            return;
        }
        context.host.count(Counter::SequenceNak);
        context.host.count(Counter::Retry);
        self.at.recovering = true;
        self.at.recovery.scoreboard.clear();
        self.congestion.lost(self.in_flight());
        if !self.oldest_is_push() {
            if !self.repair_read() {
                self.rewind();
            }
        } else if context.init.fast_recovery && self.at.recovery.distrust == 0 {
            // A gap right after the last is part of a burst, of unknown length.
            self.repair(
                latest.map_or(1, |repair| repair.packets.saturating_mul(2)),
                true,
            );
        } else {
            self.at.recovery.distrust = self.at.recovery.distrust.saturating_sub(1);
            self.rewind();
        }
    }

    pub(super) fn take_sack(&mut self, context: &QpContext<'_, impl Host>, sack: Bytes<'_>) {
        let (start, end, in_flight) = (self.at.unacknowledged, self.at.next, self.in_flight());
        // While it goes back, all is sent again anyway.
        if self.at.paused.is_some() || end != self.at.unsent {
            return;
        }
        let lost = |before| {
            context.host.count(Counter::SequenceNak);
            context.host.count(Counter::Retry);
            match before {
                Some(packets) => self.congestion.lost_after(packets, in_flight),
                None => self.congestion.lost(in_flight),
            }
        };
        self.at
            .recovery
            .scoreboard
            .take(sack, Stretch { start, end }, lost);
    }

    /// Goes back if an ACK for the gap alone shows that the peer has dropped the rest.
    pub(super) fn judge_repair(&mut self) {
        let (due, recovery) = (self.at.unacknowledged, &mut self.at.recovery);
        let alone = recovery
            .repair
            .is_some_and(|repair| repair.packets == 1 && repair.end == due);
        if alone && recovery.reported {
            (recovery.distrust, self.at.recovering) = (GAPS_OF_DISTRUST, true);
            self.rewind();
        }
    }

    /// Sends up to `most` numbers' worth again from `psn`, and returns how many. The peer has
    /// `seen` a request there if a later response has come.
    fn resend(
        &mut self,
        context: &QpContext<'_, impl Host>,
        tx: &mut TxBudget<'_, impl Transmit>,
        (psn, most): (Psn, u32),
        seen: bool,
    ) -> Result<u32, Unsent> {
        let found = (0..self.wqes.len())
            .filter_map(|place| Some((place, self.wqes.get(place)?)))
            .find(|(_, wqe)| psn.since(wqe.first) < wqe.packets);
        let (place, wqe) = must!(found).ok_or(Unsent::Denied)?;
        let (index, pull) = (psn.since(wqe.first), wqe.request.operation.is_pull());
        // Else the peer would take a part of the request for all of it.
        if pull && !seen {
            return Err(Unsent::Denied);
        }
        let most = if pull {
            most
        } else {
            tx.run_length(context, most)
        };
        let mut run = must!(WqeRun::new(context, wqe, index, most)).ok_or(Unsent::Denied)?;
        run.header.wants_ack = true;
        self.emit(context, tx, place, &run, Role::Repeat)?;
        Ok(run.packets)
    }

    /// Repairs the gaps that SACKs have named. `None` if it has to wait.
    fn repair_gaps(
        &mut self,
        context: &QpContext<'_, impl Host>,
        tx: &mut TxBudget<'_, impl Transmit>,
    ) -> Option<()> {
        while let Some(gap) = self.at.recovery.scoreboard.next(self.at.unacknowledged) {
            match self.resend(context, tx, (gap.start, gap.len()), false) {
                Ok(packets) => {
                    let (end, unsent) = (gap.start.plus(packets), self.at.unsent);
                    self.at.recovery.scoreboard.note_repair(end, unsent);
                }
                Err(Unsent::Later) => return None,
                Err(_) => self.rewind(),
            }
            self.await_answer(context);
        }
        Some(())
    }

    /// Sends what is due out of turn. `None` if it has to wait.
    pub(super) fn send_repairs(
        &mut self,
        context: &QpContext<'_, impl Host>,
        tx: &mut TxBudget<'_, impl Transmit>,
    ) -> Option<()> {
        loop {
            let due = self
                .at
                .recovery
                .repair
                .filter(|repair| repair.next.is_behind(repair.end));
            let sent = match due {
                Some(repair) => {
                    let stretch = (repair.next, repair.end.since(repair.next));
                    self.resend(context, tx, stretch, !self.ooo.is_empty())
                }
                None if !self.at.recovery.owes_tail => return self.repair_gaps(context, tx),
                None => self.resend_tail(context, tx),
            };
            match (
                sent,
                self.at.recovery.repair.as_mut().filter(|_| due.is_some()),
            ) {
                (Ok(packets), Some(repair)) => repair.next = repair.next.plus(packets),
                (Ok(_), None) => self.at.recovery.owes_tail = false,
                (Err(Unsent::Later), _) => return None,
                // In its turn it is sent whole, or fails properly.
                (Err(_), _) => self.rewind(),
            }
            self.await_answer(context);
        }
    }

    fn resend_tail(
        &mut self,
        context: &QpContext<'_, impl Host>,
        tx: &mut TxBudget<'_, impl Transmit>,
    ) -> Result<u32, Unsent> {
        // With a read in flight, the newest number may be one of its responses'.
        if self.in_flight() == 0 || self.at.pulls != 0 {
            return Ok(0);
        }
        self.resend(context, tx, (self.at.next.previous(), 1), false)
    }
}
