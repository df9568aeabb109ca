// SPDX-License-Identifier: GPL-2.0

//! A session: what two nodes remember of each other, whatever happens to their connection.

mod atomics;
mod direct;
mod receive;
mod send;
mod transfer;
mod words;

pub(crate) use send::OUTBOX_LIMIT;

use crate::backlog::Backlog;
use crate::conn::Conn;
use crate::device::VecOf;
use crate::frames::Outbox;
use crate::history::History;
use crate::operation::{Stage, DUE};
use crate::report::tally;
use crate::shared::{SendError, Shared, MAX_TIMEOUT};
use crate::{Cause, Notice, Outcome, PeerSnapshot};
use rgni_hal::{Hal, QpId};
use rgni_util::{Error, Fault, Instant, List, Platform, Span};
use rgni_wire::datagram::Hello;
use rgni_wire::frame::{TransferId, Verdict};
use words::Service;

/// How often time-outs are checked while anything waits.
pub(crate) const TICK: Span = Span::millis(250);
/// How long a close waits for unfinished work, and then again for its own notice.
const CLOSE_WAIT: Span = Span::millis(500);

/// What the two sides agreed on.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) version: u8,
    pub(crate) features: u32,
    pub(crate) frame_size: u32,
    pub(crate) transfers: u16,
}

#[derive(Clone, Copy)]
struct Closing {
    cause: Cause,
    deadline: Instant,
    /// The last frame has been made.
    announced: bool,
}

pub(crate) struct Session<H: Hal> {
    /// Ours alone, and never reused, unlike the ids on the wire.
    pub(crate) tag: u64,
    /// The peer's id for it.
    pub(crate) remote: u64,
    terms: Terms,
    pub(crate) conn: Option<Conn>,
    suspended_at: Option<Instant>,
    closing: Option<Closing>,

    outbox: Outbox,
    /// The number of the last frame made.
    sent: u64,
    /// The last that the peer acknowledged, and since when we have waited for the next.
    acknowledged: (u64, Instant),
    /// The number of the last frame taken in.
    received: u64,
    /// The last that we acknowledged.
    ack_sent: u64,
    pub(crate) ack_due: Instant,
    /// A header must go out, even with no record behind it.
    announce: bool,
    /// That header is a keepalive.
    idle: bool,

    /// Immediate messages that complete when their frame is sent or acknowledged.
    framed: List,
    /// Those that complete only when it is acknowledged.
    confirming: List,
    transfers: List,
    due: List<DUE>,
    /// Of the transfers, those that we started.
    initiated: u32,
    next_transfer: u64,
    /// Verdicts to send. It has room for one from each transfer.
    verdicts: VecOf<H, (TransferId, Verdict)>,

    atomics: List,
    next_errand: u64,
    /// The index and value of the word that a verb last reached.
    last_seen: (u32, u64),
    /// Answers to send, oldest first.
    answers: VecOf<H, (u64, Service)>,
    /// A QP that is being destroyed, on which the peer had a key to our words. Until it is gone
    /// an old verb can still arrive, so newer atomics wait.
    pub(crate) stale_words: Option<QpId>,

    peer_timeout: Span,
    last_heard: Instant,
    last_sent: Instant,
    peer_quiesced: bool,
    /// The peer holds too many of our messages, and takes no more for now.
    peer_congested: bool,
    /// The same of us.
    congested: bool,
    /// When the peer's last quiesce ended, or will end at the latest.
    clock_floor: Instant,
}

impl<H: Hal> Session<H> {
    pub(crate) fn new(shared: &mut Shared<H>, hello: &Hello, terms: Terms) -> Self {
        let now = shared.now;
        Self {
            tag: H::Platform::nonce(),
            remote: hello.session,
            terms,
            conn: None,
            suspended_at: None,
            closing: None,
            outbox: Outbox::default(),
            sent: 0,
            acknowledged: (0, now),
            received: 0,
            ack_sent: 0,
            ack_due: Instant::NEVER,
            announce: false,
            idle: false,
            framed: List::default(),
            confirming: List::default(),
            transfers: List::default(),
            due: List::default(),
            initiated: 0,
            next_transfer: H::Platform::random(),
            verdicts: Default::default(),
            atomics: List::default(),
            next_errand: 0,
            last_seen: (0, 0),
            answers: Default::default(),
            stale_words: None,
            peer_timeout: Span::ZERO,
            last_heard: now,
            last_sent: now,
            peer_quiesced: false,
            peer_congested: false,
            congested: false,
            clock_floor: now,
        }
    }

    #[inline]
    fn conn(&mut self) -> Result<&mut Conn, Error> {
        self.conn.as_mut().ok_or(Error::InvalidState)
    }

    /// Starts to run over a connection. Returns how long the session was suspended.
    pub(crate) fn gain_conn(&mut self, conn: Conn, now: Instant) -> Option<Span> {
        self.conn = Some(conn);
        self.announce = true;
        self.suspended_at.take().map(|since| now.since(since))
    }

    /// Destroys the connection and every key, and lines up all unfinished work for the next.
    pub(crate) fn lose_conn(&mut self, shared: &mut Shared<H>, history: &mut History) {
        let Some(conn) = self.conn.take() else {
            return;
        };
        if conn.words_mr.is_some() {
            self.stale_words = Some(conn.qp);
        }
        conn.close(shared);
        self.suspended_at = Some(shared.now);
        let (frames, buffers) = shared.frames();
        self.outbox.rewind(frames, buffers);
        self.rewind_transfers(shared, history);
    }

    /// Fails all that was under way. Returns [`Session::stale_words`], for the next session.
    pub(crate) fn end(
        mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        cause: Cause,
    ) -> Option<QpId> {
        self.lose_conn(shared, history);
        let (frames, buffers) = shared.frames();
        self.outbox.clear(frames, buffers, Outcome::Unknown(cause));
        self.fail_atomics(shared, cause);
        let operations = &mut shared.operations;
        while self.due.pop(&mut operations.all).is_some() {}
        for mut list in [self.framed, self.confirming, self.transfers] {
            while let Some(id) = list.pop(&mut operations.all) {
                operations.end(id, Outcome::Unknown(cause));
            }
        }
        self.stale_words
    }

    /// Begins an orderly close.
    pub(crate) fn close(&mut self, cause: Cause, now: Instant) {
        self.closing.get_or_insert(Closing {
            cause,
            deadline: now.after(CLOSE_WAIT),
            announced: false,
        });
    }

    /// Why the session is closing, if it is.
    pub(crate) fn closing(&self) -> Option<Cause> {
        self.closing.map(|closing| closing.cause)
    }

    /// Has the peer told of our present time-out and quiesce state.
    pub(crate) fn announce(&mut self) {
        self.announce = true;
    }

    pub(crate) fn is_peer_quiesced(&self) -> bool {
        self.peer_quiesced
    }

    pub(crate) fn is_peer_congested(&self) -> bool {
        self.peer_congested
    }

    /// Paces the peer by what the owner holds of its messages.
    pub(crate) fn follow(&mut self, shared: &mut Shared<H>, held: &Backlog) {
        if self.congested != held.pauses_peer() {
            (self.congested, self.announce) = (held.pauses_peer(), true);
            tally(&mut shared.counters.pauses, self.congested.into());
        }
        // What is on its way when a pause begins must be taken in, so there should be little.
        if let Some(conn) = &mut self.conn {
            conn.narrow = held.held() > 0;
        }
    }

    /// The most frames that the peer can send before it hears what we say now.
    pub(crate) fn frames_in_flight(&self) -> u32 {
        (self.conn.as_ref()).map_or(0, |conn| conn.credits.window().into())
    }

    /// Takes in the peer's time-out and quiesce state, which every header repeats.
    #[inline]
    pub(crate) fn hear(
        &mut self,
        shared: &Shared<H>,
        history: &mut History,
        timeout: u16,
        pause: u32,
    ) {
        self.peer_timeout = Span::secs(timeout.into()).min(MAX_TIMEOUT);
        self.last_heard = shared.now;
        if pause != 0 || self.peer_quiesced {
            let pause = Span::millis(pause.into()).min(shared.settings.quiesce_limit);
            self.set_peer_pause(shared.now, history, pause);
        }
    }

    fn set_peer_pause(&mut self, now: Instant, history: &mut History, pause: Span) {
        let quiesced = pause > Span::ZERO;
        if quiesced || self.peer_quiesced {
            self.clock_floor = now.after(pause);
        }
        match (
            core::mem::replace(&mut self.peer_quiesced, quiesced),
            quiesced,
        ) {
            (false, true) => history.note(now, Notice::Quiesced(pause)),
            (true, false) => history.note(now, Notice::Unquiesced),
            _ => {}
        }
    }

    fn timeout(&self, shared: &Shared<H>) -> Span {
        shared.settings.timeout.max(self.peer_timeout)
    }

    fn keepalive_due(&self, shared: &Shared<H>) -> Instant {
        let mut period = self.timeout(shared);
        if self.congested {
            // A peer that takes the pause for a quiesce sits out no more than this at a time.
            period = period.min(shared.settings.quiesce_limit);
        }
        self.last_sent.after(Span(period.0 / 4))
    }

    /// The latest time at which an outage can have begun: until its next keepalive was due, an
    /// idle peer had no reason to speak.
    fn silent_since(&self, shared: &Shared<H>) -> Instant {
        let overdue = self.last_heard.after(Span(self.timeout(shared).0 / 4));
        overdue.min(self.suspended_at.unwrap_or(Instant::NEVER))
    }

    /// Whether something that began at `start` has waited too long.
    pub(crate) fn has_expired(&self, shared: &Shared<H>, start: Instant) -> bool {
        shared.has_expired(start, self.clock_floor, self.timeout(shared))
    }

    fn operations(&self) -> [&List; 4] {
        [
            &self.framed,
            &self.confirming,
            &self.transfers,
            &self.atomics,
        ]
    }

    fn has_operations(&self) -> bool {
        self.outbox.direct_since().is_some() || self.operations().iter().any(|it| !it.is_empty())
    }

    /// Whether the peer waits for a verdict or an answer that is in no frame yet.
    fn owes_reply(&self) -> bool {
        !self.verdicts.is_empty() || !self.answers.is_empty()
    }

    /// Whether it has a connection, and nothing that could time out or is still to be posted.
    fn is_at_rest(&self) -> bool {
        !self.has_operations()
            && !self.announce
            && !self.owes_reply()
            && self.outbox.len() == 0
            && self.conn.is_some()
    }

    /// Whether all work is done, and the peer has all that we had to say.
    pub(crate) fn is_quiet(&self) -> bool {
        self.is_at_rest() && self.conn.as_ref().is_some_and(|conn| conn.frames == 0)
    }

    /// When [`Session::tick`] must run next.
    pub(crate) fn next_tick(&self, shared: &Shared<H>) -> Instant {
        let soon = shared.now.after(TICK);
        let routine = match self.closing {
            Some(closing) if closing.deadline > shared.now => soon.min(closing.deadline),
            None if self.is_at_rest() => {
                let silence_ends = self.silent_since(shared).after(self.timeout(shared));
                let pause_ends = self.peer_quiesced.then_some(self.clock_floor);
                self.keepalive_due(shared)
                    .min(silence_ends.max(soon))
                    .min(pause_ends.unwrap_or(Instant::NEVER))
            }
            _ => soon,
        };
        routine.min(self.ack_due)
    }

    /// Does what the time calls for.
    pub(crate) fn tick(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
    ) -> Result<(), SendError> {
        let now = shared.now;
        if self.peer_quiesced && self.clock_floor <= now {
            self.set_peer_pause(now, history, Span::ZERO);
        }
        if self.ack_due <= now {
            self.ack_due = Instant::NEVER;
            self.announce = true;
        }
        if self.keepalive_due(shared) <= now {
            self.last_sent = now;
            if !H::Platform::fault(Fault::WithholdKeepalive) {
                (self.announce, self.idle) = (true, true);
            }
        }
        if let Some(closing) = self.closing {
            let overdue = closing.deadline.after(CLOSE_WAIT) <= now;
            if overdue || self.conn.is_none() {
                return Err(SendError::Session(closing.cause));
            }
        }
        let (acknowledged, since) = self.acknowledged;
        if self.has_expired(shared, self.silent_since(shared))
            || (acknowledged < self.sent && self.has_expired(shared, since))
            || H::Platform::fault(Fault::SessionTimeout)
        {
            return Err(SendError::Session(Cause::TimedOut));
        }
        self.expire_immediates(shared);
        self.expire_atomics(shared);
        self.expire_transfers(shared)
    }

    fn expire_immediates(&mut self, shared: &mut Shared<H>) {
        let (floor, timeout) = (self.clock_floor, self.timeout(shared));
        let outcome = Outcome::Unknown(Cause::TimedOut);
        if (self.outbox.direct_since()).is_some_and(|since| self.has_expired(shared, since)) {
            self.outbox.end_direct(&mut shared.frames, Some(outcome));
        }
        for list in [&mut self.framed, &mut self.confirming] {
            while let Some((id, started)) = list.first().zip(shared.operations.oldest(list)) {
                if !shared.has_expired(started, floor, timeout) {
                    break;
                }
                list.remove(&mut shared.operations.all, id);
                shared.operations.end(id, outcome);
            }
        }
    }

    /// Fills in the session's part of a snapshot.
    pub(crate) fn describe(&self, shared: &Shared<H>, info: &mut PeerSnapshot) {
        info.version = self.terms.version;
        info.features = self.terms.features;
        info.timeout = self.timeout(shared);
        info.sent = self.sent;
        info.received = self.received;
        info.unacknowledged = self.outbox.len();
        info.transfers = self.transfers.len();
        info.congested = self.peer_congested;
        info.silent = shared.now.since(self.last_heard);
        let starts = self.operations().map(|list| shared.operations.oldest(list));
        for started in starts
            .into_iter()
            .chain([self.outbox.direct_since()])
            .flatten()
        {
            info.oldest = info.oldest.max(shared.now.since(started));
        }
        if let Some(conn) = &self.conn {
            (info.credits, info.window) = (conn.credits.available(), conn.credits.window());
        }
    }
}

/// Completes the immediate messages of `list` that are in frames up to `sequence`.
#[inline]
fn complete_up_to<H: Hal>(list: &mut List, shared: &mut Shared<H>, sequence: u64) {
    let operations = &mut shared.operations;
    while let Some((id, operation)) = list
        .first()
        .and_then(|id| Some((id, operations.all.get(id)?)))
    {
        if !matches!(operation.stage, Stage::Framed(frame) if frame <= sequence) {
            break;
        }
        let size = operation.size;
        list.remove(&mut operations.all, id);
        operations.end(id, Outcome::Delivered(size));
    }
}

/// `checksum`, or if a fault point asks for it, another one.
fn spoiled_if(spoil: bool, checksum: u16) -> u16 {
    match (spoil, checksum) {
        (false, _) => checksum,
        (true, 1) => 2,
        (true, _) => 1,
    }
}
