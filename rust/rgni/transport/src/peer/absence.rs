// SPDX-License-Identifier: GPL-2.0

//! A peer that we cannot reach: how long its messages wait, whose fault it is, and the back-off.

use super::Peer;
use crate::shared::Shared;
use crate::{Cause, Lack, Notice, Outcome};
use rgni_hal::Hal;
use rgni_util::{Instant, Span};

/// How long a peer without a session may leave our requests unanswered.
pub const CONNECT_WAIT: Span = Span::secs(5);
/// The same, once it has said that it is busy. Its full queue then loses many of our requests.
pub const BUSY_WAIT: Span = Span::secs(15);
/// How long a fail-fast message waits for a connection, when nothing says that none will come.
const PATIENCE: Span = Span::millis(1500);

/// What we know of a peer that has no connection.
#[derive(Default)]
pub(crate) struct Absence {
    /// Until then sends fail at once, for this reason.
    back_off: Option<(Instant, Cause)>,
    /// Since when it counts as down, and the latest reason.
    pub(crate) down: Option<(Instant, Cause)>,
    /// The length of the next back-off.
    next_back_off: Span,
    /// Until then we call it even with nothing to send.
    pub(crate) calling_until: Option<Instant>,
    /// The silence before this is not the peer's: it answered, or we could not ask.
    pub(crate) excused_until: Instant,
    /// Until then it counts as alive, since it said that it was busy.
    busy_until: Instant,
    /// What we last lacked for a handshake, and when.
    lack: Option<(Lack, Instant)>,
    /// The way to the peer is probably broken, not just being rebuilt.
    pub(crate) doubtful: bool,
}

impl Absence {
    /// The end and the reason of the back-off, while it lasts.
    pub(crate) fn back_off(&self, now: Instant) -> Option<(Instant, Cause)> {
        self.back_off.filter(|&(until, _)| now < until)
    }
}

impl<H: Hal> Peer<H> {
    /// Lets the next message call the peer at once.
    pub(crate) fn end_back_off(&mut self) {
        self.retry_at = Instant(0);
        let absence = &mut self.absence;
        (absence.back_off, absence.next_back_off) = (None, Span::ZERO);
        absence.doubtful = false;
    }

    /// Calls a peer without a session for long enough to hear its answer.
    pub(crate) fn call(&mut self, shared: &Shared<H>) {
        if self.session.is_none() && !self.marked_down && !shared.shutting_down {
            self.end_back_off();
            let until = Some(shared.now.after(CONNECT_WAIT));
            self.absence.calling_until = self.absence.calling_until.max(until);
        }
    }

    /// Notes that the peer has put our request off.
    pub(crate) fn hear_busy(&mut self, now: Instant) {
        self.end_back_off();
        self.absence.down = None;
        (self.absence.excused_until, self.absence.busy_until) = (now, now.after(BUSY_WAIT));
    }

    /// Notes that the handshake stands still through this node's fault.
    pub(crate) fn lacks(&mut self, shared: &mut Shared<H>, lack: Lack) {
        self.absence.lack = Some((lack, shared.now));
        self.absence.excused_until = shared.now;
        shared.report_lack(self.address, lack);
    }

    /// `cause`, unless that blames the peer for a silence that is this node's fault.
    pub(crate) fn blame(&self, shared: &Shared<H>, cause: Cause) -> Cause {
        match self.absence.lack {
            _ if !matches!(cause, Cause::TimedOut | Cause::Unreachable) => cause,
            _ if !shared.can_call() => Cause::LinkDown,
            Some((lack, at)) if shared.now < at.after(CONNECT_WAIT) => Cause::Lacking(lack),
            _ if self.is_qp_overdue(shared.now) => Cause::Lacking(Lack::NewQp),
            _ => cause,
        }
    }

    /// Whether a wait for a new session that began at `start` is over.
    pub(crate) fn has_waited(&self, shared: &Shared<H>, start: Instant) -> bool {
        let silent = start.max(self.absence.excused_until);
        let asked = shared.can_call() && !self.is_deferred && self.creating_qp_since().is_none();
        let should_answer = asked && self.absence.busy_until <= shared.now;
        shared.has_expired(start, start, shared.settings.timeout)
            || (should_answer && shared.has_expired(silent, silent, CONNECT_WAIT))
    }

    /// Gives back the messages that have another way around the fault.
    pub(crate) fn fail_fast(&mut self, shared: &mut Shared<H>) {
        let (now, hopeless) = (shared.now, self.absence.doubtful || !shared.link_up);
        let cause = self.blame(shared, Cause::Unreachable);
        let outcome = Outcome::NotSent(cause);
        let excused = match cause.is_local() {
            true => Instant(0),
            false => self.absence.excused_until,
        };
        let failed = self
            .queue
            .fail(&mut shared.operations, outcome, |options, started| {
                let waited = started.max(excused).after(PATIENCE) <= now;
                options.fail_fast.covers(cause) && (hopeless || waited)
            });
        self.absence.doubtful |= failed;
    }

    /// Declares the peer down, fails what waits for it, and backs off.
    pub(crate) fn give_up(&mut self, shared: &mut Shared<H>, cause: Cause) {
        let (now, cause) = (shared.now, self.blame(shared, cause));
        self.end_session(shared, cause);
        self.fail_queue(shared, cause);
        self.history.note(now, Notice::Down(cause));
        self.absence.doubtful = true;

        let (absence, settings) = (&mut self.absence, shared.settings);
        if cause == Cause::Unreachable {
            // The attempt goes on. So a server that is too swamped to answer gets all its
            // callers, and one that comes back ends the back-off.
            absence.calling_until = Some(now.after(settings.timeout));
            absence.next_back_off = absence.next_back_off.max(settings.min_reconnect);
        } else {
            absence.calling_until = None;
            self.drop_attempt(shared);
        }
        if !cause.is_local() {
            let (span, absence) = (self.absence.next_back_off, &mut self.absence);
            absence.down = Some((absence.down.map_or(now, |(since, _)| since), cause));
            absence.back_off = Some((now.after(span), cause));
            self.retry_at = self.retry_at.max(now.after(span));
            absence.next_back_off = (span.plus(Span(span.0 / 2)))
                .max(settings.min_reconnect)
                .min(settings.max_reconnect);
        }
    }
}
