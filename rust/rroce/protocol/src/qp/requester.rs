// SPDX-License-Identifier: GPL-2.0

//! The half of a QP that works through the send queue.

mod congestion;
mod recovery;
mod repair;
mod responses;
mod round_trip;
mod scoreboard;
mod transmit;

use super::context::QpContext;
use super::ooo_queue::OooQueue;
use super::send_wqes::SendWqes;
use super::tx_budget::TxBudget;
use crate::position::Position;
use crate::{
    Completion, Counter, Heap, Host, Mtu, Operation, Psn, QpInit, State, Transmit, WcStatus,
};
use congestion::Congestion;
use repair::Recovery;
use rgni_util::{must, Instant, Span};

/// Shorter time-outs count as this one, 17 ms, since software answers later than an adapter.
const SHORTEST_TIMEOUT: u8 = 12;

/// rxe never runs out of the most retries that can be asked for, and programs count on that when a
/// VM pauses. Here they last at least this long.
const MOST_RETRIES: u8 = 7;
const PATIENCE: Span = Span::millis(10_000);

/// A connection with fewer answered packets is not worth the packets that agree on extensions.
const WORTH_EXTENDING: u32 = 8;

/// A stream begins when so many posts have waited for one answer, and ends when no more than so many.
const LONG_STREAM: u8 = 24;
const SHORT_STREAM: u8 = 2;

/// Where the requester is. In sequence: `unacknowledged`, `next`, `unsent`.
#[derive(Default)]
struct Progress {
    /// The oldest packet that the peer has not answered.
    unacknowledged: Psn,
    /// The bytes that have come of that packet's response.
    partial: u32,
    /// All that have been answered, until that saturates.
    answered: u32,
    /// The posts that have been left to an answer, and whether those have lately been many.
    corked: u8,
    streams: bool,
    /// Something has come for it since the last intake.
    stirred: bool,
    /// The next packet to send, for the first time or again.
    next: Psn,
    /// The first packet that was never sent.
    unsent: Psn,
    /// The index of the WQE that `next` is in, or of a local one before it.
    cursor: u32,
    /// The unanswered reads and atomics before `next`.
    pulls: u32,
    /// Packets since the last that asked for an acknowledgement.
    unasked: u32,
    /// It has acted on a gap, and the peer has answered nothing new since.
    recovering: bool,
    timeouts: u8,
    /// When the first of those was.
    silent_since: Option<Instant>,
    not_ready: u8,
    /// The read responses that have come a second time since the last new answer.
    duplicates: u16,
    /// When the wait for an answer ends.
    timeout: Option<Instant>,
    /// Its length has been changed, so that wait starts again.
    retimed: bool,
    /// When the wait for the peer to post a receive ends.
    paused: Option<Instant>,
    recovery: Recovery,
}

pub(super) struct Requester<M: Heap> {
    wqes: SendWqes<M>,
    ooo: OooQueue<M>,
    congestion: Congestion,
    at: Progress,
}

impl<M: Heap> Requester<M> {
    pub(super) fn new(init: &QpInit, wqes: SendWqes<M>) -> Self {
        Self {
            wqes,
            ooo: OooQueue::new(),
            congestion: Congestion::new(init, Mtu::default()),
            at: Progress::default(),
        }
    }

    pub(super) fn footprint(&self) -> usize {
        self.wqes.footprint()
    }

    pub(super) fn reset(&mut self, init: &QpInit) {
        self.set_mtu(init, Mtu::default());
        self.wqes.clear();
        self.start(Psn::default());
    }

    pub(super) fn set_mtu(&mut self, init: &QpInit, mtu: Mtu) {
        self.congestion = Congestion::new(init, mtu);
    }

    pub(super) fn start(&mut self, psn: Psn) {
        self.ooo.clear();
        self.at = Progress {
            unacknowledged: psn,
            next: psn,
            unsent: psn,
            ..Progress::default()
        };
    }

    pub(super) fn retime(&mut self) {
        self.at.retimed = true;
    }

    pub(super) fn next_psn(&self) -> Psn {
        self.at.unsent
    }

    pub(super) fn is_idle(&self) -> bool {
        self.wqes.len() == 0
    }

    /// Where the next response starts.
    pub(super) fn due(&self) -> Position {
        Position {
            psn: self.at.unacknowledged,
            offset: self.at.partial,
        }
    }

    pub(super) fn take_stirred(&mut self) -> bool {
        core::mem::take(&mut self.at.stirred)
    }

    pub(super) fn has_had_answers(&self) -> bool {
        self.at.answered >= WORTH_EXTENDING
    }

    /// Whether a request has been posted that it has not begun.
    pub(super) fn has_new_work(&self, context: &QpContext<'_, impl Host>) -> bool {
        context.is_reliable()
            && context.attributes.state == State::ReadyToSend
            && context.host.peek_send(self.wqes.len(), &mut [])
    }

    pub(super) fn make_room(&mut self, host: &impl Host, now: Instant) {
        self.wqes.make_room(host, now);
    }

    pub(super) fn room_expires(&self) -> Instant {
        self.wqes.room_expires()
    }

    /// Frees the room for WQEs that has long been idle. Returns when to call again.
    pub(super) fn expire_room(&mut self, now: Instant) -> Instant {
        self.wqes.expire_room(now);
        self.room_expires()
    }

    fn in_flight(&self) -> u32 {
        self.at.next.since(self.at.unacknowledged)
    }

    /// Whether enough WQEs are out, and the last packet has asked for an answer.
    pub(super) fn corks(&mut self, wqes: u32) -> bool {
        let enough = if self.at.streams { 1 } else { wqes };
        let corks = self.at.cursor >= enough && self.in_flight() != 0 && self.at.unasked == 0;
        self.at.corked = self.at.corked.saturating_add(corks.into());
        corks
    }

    pub(super) fn slow_down(&mut self) {
        if self.in_flight() != 0 {
            self.congestion.congested(self.in_flight());
        }
    }

    pub(super) fn deadline(&mut self, now: Instant) -> Instant {
        let timers = [
            self.at.paused.or(self.at.timeout),
            self.at.recovery.deadline(),
        ];
        timers
            .into_iter()
            .flatten()
            .fold(self.ooo.expire(now), Instant::min)
    }

    pub(super) fn run<H: Host>(
        &mut self,
        context: &mut QpContext<'_, H>,
        tx: &mut TxBudget<'_, impl Transmit>,
    ) {
        match core::mem::take(&mut self.at.corked) {
            1..=SHORT_STREAM => self.at.streams = false,
            LONG_STREAM.. => self.at.streams = true,
            _ => {}
        }
        if core::mem::take(&mut self.at.retimed) {
            self.restart_timer(context);
        }
        let is_due = |timer: Option<Instant>| timer.is_some_and(|at| context.now >= at);
        let probe_is_due = is_due(self.at.recovery.deadline());
        if is_due(self.at.paused.or(self.at.timeout)) {
            self.expire(context);
        }
        if probe_is_due {
            self.probe(context);
        }
        if !is_sending(context) || self.send_repairs(context, tx).is_none() {
            return;
        }
        while self.at.paused.is_none() && is_sending(context) && self.step(context, tx).is_some() {}
    }

    fn expire(&mut self, context: &mut QpContext<'_, impl Host>) {
        self.at.timeout = None;
        if self.at.paused.take().is_some() {
            return;
        }
        context.host.count(Counter::Timeout);
        if self.at.timeouts == 0 {
            self.at.silent_since = Some(context.now);
        }
        let (retries, since) = (context.attributes.retry_cnt, self.at.silent_since);
        let is_patient =
            retries == MOST_RETRIES && since.is_some_and(|it| context.now < it.after(PATIENCE));
        if self.at.timeouts >= retries && !is_patient {
            context.host.count(Counter::RetriesExceeded);
            return self.fail(context, WcStatus::RetriesExceeded);
        }
        context.host.count(Counter::Retry);
        self.at.timeouts = self.at.timeouts.saturating_add(1);
        self.congestion.timed_out(self.in_flight());
        self.rewind();
    }

    fn restart_timer(&mut self, context: &QpContext<'_, impl Host>) {
        let exponent = context.attributes.timeout;
        let span = Span((4096 << exponent.clamp(SHORTEST_TIMEOUT, 31)) / 1000);
        let waits = exponent != 0 && self.at.unacknowledged != self.at.unsent;
        self.at.timeout = waits.then(|| context.now.after(span));
    }

    /// Goes back to the oldest packet that has no answer.
    fn rewind(&mut self) {
        let at = &mut self.at;
        (at.next, at.cursor, at.pulls) = (at.unacknowledged, 0, 0);
        at.recovery.cancel();
    }

    /// Ends the oldest WQE. Its slot is freed first, for a program that posts when it polls.
    fn finish(&mut self, context: &mut QpContext<'_, impl Host>, status: WcStatus) {
        let Some(wqe) = must!(self.wqes.pop()) else {
            return;
        };
        // After a rewind or a failure the cursor has not passed it.
        self.at.cursor = self.at.cursor.saturating_sub(1);
        context.host.retire_send();
        let request = &wqe.request;
        if status == WcStatus::Success && matches!(request.operation, Operation::Send(_)) {
            context.host.count(Counter::Send);
        }
        if request.signalled || context.init.signal_all || status != WcStatus::Success {
            let kind = request.operation.kind();
            context.complete(&Completion::new(request.id, status, kind, wqe.length));
        }
    }

    /// Ends the oldest WQE with an error, which stops the send queue.
    fn fail(&mut self, context: &mut QpContext<'_, impl Host>, status: WcStatus) {
        // The state comes first, for a program that asks for it when it polls.
        let stopped = if context.is_reliable() {
            State::Error
        } else {
            State::SendError
        };
        context.attributes.state = stopped;
        self.finish(context, status);
    }

    /// Ends the oldest WQEs for as long as they wait for nothing more.
    fn reap(&mut self, context: &mut QpContext<'_, impl Host>) {
        while let Some(wqe) = self.wqes.get(0).filter(|_| is_sending(context)) {
            let answered = wqe.packets != 0 && wqe.end() == self.at.unacknowledged;
            match wqe.failure {
                Some(status) => self.fail(context, status),
                None if answered || wqe.executed => self.finish(context, WcStatus::Success),
                None => return,
            }
        }
    }

    /// Flushes up to `budget` requests, and returns whether that was all.
    pub(super) fn flush(&mut self, context: &mut QpContext<'_, impl Host>, budget: u32) -> bool {
        self.start(self.at.unsent);
        for _ in 0..budget {
            if self.is_idle() && self.wqes.fetch(context, self.at.unsent).is_none() {
                return true;
            }
            self.finish(context, WcStatus::Flushed);
        }
        false
    }
}

fn is_sending<H>(context: &QpContext<'_, H>) -> bool {
    matches!(
        context.attributes.state,
        State::ReadyToSend | State::SendDrain
    )
}
