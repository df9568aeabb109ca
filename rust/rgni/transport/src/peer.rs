// SPDX-License-Identifier: GPL-2.0

//! A peer: its waiting messages, its session, and what to do when that goes wrong.

mod absence;
mod connect;

pub use absence::{BUSY_WAIT, CONNECT_WAIT};
pub(crate) use connect::CREATION_LIMIT;

use crate::backlog::{Backlog, HoldLimits};
use crate::conn::Conn;
use crate::history::History;
use crate::operation::Queue;
use crate::report::count;
use crate::session::{Session, OUTBOX_LIMIT, TICK};
use crate::shared::{SendError, Shared};
use crate::{Cause, Notice, Outcome, PeerAction, PeerSnapshot, PeerStatus};
use absence::Absence;
use connect::Attempt;
use rgni_hal::{Address, Failure, Hal, QpId};
use rgni_util::{add, Id, Instant, ListItem, ListNode, Platform, Result, Sample, Span, TracePoint};

/// The list kind of peers that may have something to send.
pub(crate) const READY: u8 = 0;
/// Of peers that wait for something shared.
pub(crate) const STARVED: u8 = 1;
/// Of peers with notices for the owner.
pub(crate) const NEWS: u8 = 2;
/// Of peers that called us, and of which the owner has never heard.
pub(crate) const UNCONFIRMED: u8 = 3;
/// Of peers whose attempts wait until fewer QPs are being created.
pub(crate) const DEFERRED: u8 = 4;

/// How long a peer without a session stays listed.
const LINGER: Span = Span::secs(600);

pub(crate) struct Peer<H: Hal> {
    pub(crate) address: Address,
    /// Our id for the present or the next session.
    pub(crate) session_id: u64,
    pub(crate) incarnation: u64,
    /// The path MTU of the last connection.
    mtu: u16,
    pub(crate) session: Option<Session<H>>,
    pub(crate) attempt: Option<Attempt>,
    pub(crate) queue: Queue,
    pub(crate) backlog: Backlog,
    pub(crate) history: History,
    /// Left by the last session for the next: see [`Session::stale_words`].
    stale_words: Option<QpId>,
    /// Its next attempt waits until fewer QPs are being created.
    pub(crate) is_deferred: bool,
    /// No attempt of ours starts before this.
    pub(crate) retry_at: Instant,
    /// No request of the peer's starts an attempt before this.
    pub(crate) listen_at: Instant,
    pub(crate) absence: Absence,
    /// Start a session even with nothing to send.
    pub(crate) eager: bool,
    pub(crate) marked_down: bool,
    /// When to forget it, once it has no session and no work.
    pub(crate) forget_at: Instant,
    ready: ListNode,
    starved: ListNode,
    news: ListNode,
    unconfirmed: ListNode,
    deferred: ListNode,
}

macro_rules! list_items {
    ($($kind:ident: $field:ident),*) => {$(
        impl<H: Hal> ListItem<$kind> for Peer<H> {
            fn list_node(&mut self) -> &mut ListNode {
                &mut self.$field
            }
        }
    )*};
}
list_items!(READY: ready, STARVED: starved, NEWS: news, UNCONFIRMED: unconfirmed, DEFERRED: deferred);

impl<H: Hal> Peer<H> {
    pub(crate) fn new(shared: &mut Shared<H>, address: Address) -> Self {
        Self {
            address,
            session_id: H::Platform::nonce(),
            incarnation: 0,
            mtu: 0,
            session: None,
            attempt: None,
            queue: Queue::default(),
            backlog: Backlog::default(),
            history: History::default(),
            stale_words: None,
            is_deferred: false,
            retry_at: Instant(0),
            listen_at: Instant(0),
            absence: Absence::default(),
            eager: false,
            marked_down: false,
            forget_at: shared.now.after(LINGER),
            ready: ListNode::default(),
            starved: ListNode::default(),
            news: ListNode::default(),
            unconfirmed: ListNode::default(),
            deferred: ListNode::default(),
        }
    }

    /// Keeps the peer listed for a good while yet.
    pub(crate) fn keep(&mut self, now: Instant) {
        self.forget_at = self.forget_at.max(now.after(LINGER));
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.conn.is_some())
    }

    /// The session's connection, if it is on this QP.
    #[inline]
    pub(crate) fn conn_on(&mut self, qp: QpId) -> Option<&mut Conn> {
        (self.session.as_mut()?.conn.as_mut()).filter(|conn| conn.qp == qp)
    }

    /// Whether [`Peer::advance`] must run after an event on its connection.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        (self.session.as_ref()).map_or(true, |session| session.has_work(&self.queue))
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.session.is_none() && !self.is_wanted() && self.backlog.held() == 0 && !self.marked_down
    }

    fn is_wanted(&self) -> bool {
        self.attempt.is_some() || !self.queue.list().is_empty() || self.keeps_calling()
    }

    /// Whether it is called even with nothing to send.
    pub(crate) fn keeps_calling(&self) -> bool {
        self.eager || self.absence.calling_until.is_some()
    }

    pub(crate) fn can_be_forgotten(&self, now: Instant) -> bool {
        self.is_unused() && self.forget_at <= now
    }

    /// Whether an attempt should start, once [`Peer::retry_at`] has come.
    pub(crate) fn wants_attempt(&self, shared: &Shared<H>) -> bool {
        let wants_conn = match &self.session {
            Some(session) => session.conn.is_none() && session.closing().is_none(),
            None => {
                (self.keeps_calling() || !self.queue.list().is_empty()) && shared.quiesce.is_none()
            }
        };
        wants_conn && self.attempt.is_none() && !self.is_deferred && shared.can_call()
    }

    /// Connects and sends as far as possible. Returns whether something shared ran short.
    pub(crate) fn advance(&mut self, shared: &mut Shared<H>, id: Id) -> bool {
        let mut starved = self.connect(shared, id).is_err();
        if let Some(session) = &mut self.session {
            let result = session.transmit(shared, &mut self.history, &mut self.queue);
            starved |= result == Err(SendError::Starved);
            self.handle_error(shared, result);
            H::Platform::trace(TracePoint::Turn, || self.sample(shared));
        }
        if self.queue.has_fail_fast() && !self.is_connected() && shared.quiesce.is_none() {
            self.fail_fast(shared);
        }
        starved
    }

    pub(crate) fn hold(&mut self, shared: &mut Shared<H>, limits: HoldLimits) -> Result {
        let session = self.session.as_ref();
        let window = session.map_or(0, Session::frames_in_flight);
        // A new connection brings the frames that the last one lost, paused or not.
        let in_flight = add!(window, OUTBOX_LIMIT);
        self.backlog.hold(limits, in_flight, shared.now)?;
        self.follow_backlog(shared);
        Ok(())
    }

    pub(crate) fn release(&mut self, shared: &mut Shared<H>) -> Result {
        self.backlog.release(shared.now)?;
        self.follow_backlog(shared);
        Ok(())
    }

    pub(crate) fn follow_backlog(&mut self, shared: &mut Shared<H>) {
        if let Some(session) = &mut self.session {
            session.follow(shared, &self.backlog);
        }
    }

    /// Acts on what went wrong in the session.
    #[inline(never)]
    pub(crate) fn handle_error(&mut self, shared: &mut Shared<H>, result: Result<(), SendError>) {
        if let Err(SendError::Conn(Cause::Protocol) | SendError::Session(Cause::Protocol)) = result
        {
            count(&mut shared.counters.protocol_errors);
        }
        match result {
            Ok(()) | Err(SendError::Wait | SendError::Starved) => {}
            Err(SendError::Conn(cause)) => self.suspend(shared, cause),
            Err(SendError::Session(cause)) => self.end_session(shared, cause),
        }
    }

    /// Gives up the connection, and keeps the session.
    pub(crate) fn suspend(&mut self, shared: &mut Shared<H>, cause: Cause) {
        let Some(session) = self.session.as_mut().filter(|s| s.conn.is_some()) else {
            return;
        };
        if session.closing().is_some() {
            return self.end_session(shared, cause);
        }
        session.lose_conn(shared, &mut self.history);
        self.absence.doubtful = cause == Cause::Conn(Failure::Unreachable);
        self.history.note(shared.now, Notice::Suspended(cause));
        count(&mut shared.counters.links_lost);
    }

    /// Ends the session, and returns the reason that counts. Our id stays.
    pub(crate) fn drop_session(&mut self, shared: &mut Shared<H>, cause: Cause) -> Option<Cause> {
        let session = self.session.take()?;
        let cause = session.closing().unwrap_or(cause);
        self.stale_words = session.end(shared, &mut self.history, cause);
        Some(cause)
    }

    pub(crate) fn end_session(&mut self, shared: &mut Shared<H>, cause: Cause) {
        let closing = self.session.as_ref().and_then(Session::closing);
        let timed_out = cause == Cause::TimedOut && closing.is_none();
        let Some(cause) = self.drop_session(shared, self.blame(shared, cause)) else {
            return;
        };
        // The peer may still hold the old id, and must not take the next session for it.
        self.session_id = H::Platform::nonce();
        self.drop_attempt(shared);
        if cause != Cause::Disconnected {
            self.keep(shared.now);
        }
        if timed_out {
            self.marked_down |= shared.settings.wait_for_peer;
            self.eager = shared.settings.reconnect_when_idle && !self.marked_down;
            self.give_up(shared, cause);
        } else {
            self.history.note(shared.now, Notice::Closed(cause));
        }
    }

    pub(crate) fn fail_queue(&mut self, shared: &mut Shared<H>, cause: Cause) {
        let outcome = Outcome::NotSent(cause);
        self.queue
            .fail(&mut shared.operations, outcome, |_, _| true);
    }

    /// Fails what waits, and closes the session in good order.
    pub(crate) fn disconnect(&mut self, shared: &mut Shared<H>, why: Cause) {
        (self.eager, self.absence.calling_until) = (false, None);
        self.drop_attempt(shared);
        self.fail_queue(shared, why);
        if let Some(session) = &mut self.session {
            session.close(why, shared.now);
        }
    }

    pub(crate) fn obey(&mut self, shared: &mut Shared<H>, command: PeerAction) {
        match command {
            PeerAction::Add => self.forget_at = Instant::NEVER,
            PeerAction::Connect => self.call(shared),
            PeerAction::Disconnect => {
                self.keep(shared.now);
                self.disconnect(shared, Cause::Disconnected);
            }
            PeerAction::Delete => {
                (self.forget_at, self.marked_down) = (shared.now, false);
                self.absence.down = None;
                self.disconnect(shared, Cause::Disconnected);
            }
            PeerAction::MarkDown => {
                self.marked_down = true;
                self.disconnect(shared, Cause::MarkedDown);
            }
            PeerAction::MarkUp | PeerAction::ClearBackoff => {
                self.marked_down &= command != PeerAction::MarkUp;
                self.end_back_off();
            }
        }
    }

    fn is_in_mutual_pause(&self) -> bool {
        self.backlog.pauses_peer()
            && (self.session.as_ref()).is_some_and(Session::is_peer_congested)
    }

    /// Does what the time calls for.
    pub(crate) fn tick(&mut self, shared: &mut Shared<H>) {
        if let Some(session) = &mut self.session {
            let result = session.tick(shared, &mut self.history);
            self.handle_error(shared, result);
        }
        if self.is_in_mutual_pause() {
            self.backlog.break_stalemate(shared.now);
            self.follow_backlog(shared);
        }
        self.expire_attempt(shared);
        while let Some(id) = self.queue.list().first() {
            let started = shared.operations.oldest(self.queue.list());
            let started = started.unwrap_or(shared.now);
            match &self.session {
                Some(session) if session.has_expired(shared, started) => {
                    self.queue.remove(&mut shared.operations, id);
                    let cause = self.blame(shared, Cause::TimedOut);
                    shared.operations.end(id, Outcome::NotSent(cause));
                }
                None if self.has_waited(shared, started) => {
                    self.give_up(shared, Cause::Unreachable);
                }
                _ => break,
            }
        }
    }

    /// When [`Peer::tick`] and [`Peer::advance`] must run next.
    pub(crate) fn next_tick(&self, shared: &Shared<H>) -> Instant {
        let mut next = match &self.session {
            Some(session) => session.next_tick(shared),
            None if self.is_unused() => self.forget_at,
            None => self.absence.calling_until.unwrap_or(Instant::NEVER),
        };
        // No message times out in a quiesce, and its end looks at every peer.
        let ageing = !self.queue.list().is_empty() && shared.quiesce.is_none();
        if self.attempt.is_some() || ageing || self.is_in_mutual_pause() {
            next = next.min(shared.now.after(TICK));
        }
        if let Some(attempt) = &self.attempt {
            next = next.min(attempt.next_datagram());
        }
        if self.wants_attempt(shared) {
            next = next.min(self.retry_at);
        }
        next
    }

    fn state(&self, now: Instant) -> PeerStatus {
        match &self.session {
            Some(session) if session.closing().is_some() => PeerStatus::Closing,
            Some(session) if session.is_peer_quiesced() => PeerStatus::Quiesced,
            Some(session) if session.conn.is_some() => PeerStatus::Connected,
            Some(_) => PeerStatus::Suspended,
            None if self.marked_down => PeerStatus::MarkedDown,
            None if self.absence.back_off(now).is_some() => PeerStatus::BackingOff,
            None if self.is_wanted() => PeerStatus::Connecting,
            None => PeerStatus::Idle,
        }
    }

    #[cold]
    pub(crate) fn sample(&self, shared: &Shared<H>) -> Sample {
        let info = self.describe(shared);
        Sample {
            local: shared.config.local.address.0,
            peer: info.address.0,
            credits: info.credits.into(),
            window: info.window.into(),
            queued: info.queued,
            frames: info.unacknowledged,
            transfers: info.transfers,
        }
    }

    pub(crate) fn describe(&self, shared: &Shared<H>) -> PeerSnapshot {
        let now = shared.now;
        let waiting_since = shared.operations.oldest(self.queue.list());
        let mut info = PeerSnapshot {
            address: self.address,
            state: self.state(now),
            incarnation: self.incarnation,
            version: 0,
            features: 0,
            timeout: shared.settings.timeout,
            sent: 0,
            received: 0,
            queued: self.queue.list().len(),
            unacknowledged: 0,
            transfers: 0,
            credits: 0,
            window: 0,
            held: self.backlog.held(),
            paused: self.backlog.pauses_peer(),
            congested: false,
            oldest: now.since(waiting_since.unwrap_or(now)),
            silent: Span::ZERO,
            backoff: (self.absence.back_off(now)).map_or(Span::ZERO, |(until, _)| until.since(now)),
            mtu: self.session.as_ref().map_or(0, |_| self.mtu),
            down: (self.absence.down).map(|(since, cause)| (now.since(since), cause)),
            lack: match self.blame(shared, Cause::Unreachable) {
                Cause::Lacking(lack) => Some(lack),
                _ => None,
            },
            last_error: self.history.last_error,
            history: self.history.entries,
        };
        if let Some(session) = &self.session {
            session.describe(shared, &mut info);
        }
        info
    }
}
