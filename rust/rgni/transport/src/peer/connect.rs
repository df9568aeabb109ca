// SPDX-License-Identifier: GPL-2.0

//! Runs the [`handshake`](crate::handshake) with one peer.

use super::{Absence, Peer};
use crate::conn::Conn;
use crate::handshake::{self, Reaction};
use crate::report::count;
use crate::session::{Session, Terms};
use crate::shared::Shared;
use crate::{Cause, Dialect, Lack, Notice, Refusal};
use rgni_hal::{Address, Connection, Destination, Failure, Hal, Priority, QpEvent, QpId};
use rgni_util::{add, must, sub, Error, Fault, Id, Instant, Platform, Result, Span, TracePoint};
use rgni_wire::datagram::{self, Handshake, HandshakeBody, Hello};

/// The least time between two attempts, so that no fault and no peer can make a storm of them.
const PACE: Span = Span::millis(10);
/// The first wait for an answer.
const FIRST_RETRY: Span = Span::millis(50);
/// The longest wait while a session is suspended. Jitter takes it to half a second.
const RESUME_RETRY: Span = Span::millis(400);
/// The longest wait while messages wait for a new session.
const CONNECT_RETRY: Span = Span::secs(1);
/// The most QPs that our own attempts have in the making, and half of the most for all attempts.
/// A device's other commands wait behind those.
pub(crate) const CREATION_LIMIT: u32 = 32;
/// How long an attempt that has heard the peer may take for each further step.
const BOUND_LIFE: Span = Span::secs(3);
/// After so long without our QP the delay counts as ours, and a caller is told that we are busy.
const SLOW_QP: Span = Span::secs(1);
/// A service is absent for a moment while it is reset, so the first refusals do not count.
const ABSENCE_GRACE: Span = Span::secs(1);

/// One try at making a connection.
pub(crate) struct Attempt {
    conn: Conn,
    /// The QP's number and the port's MTU, once the QP exists.
    created: Option<(u32, u16)>,
    psn: u32,
    started: Instant,
    /// When it heard the peer, or its QP took the last step.
    stepped: Instant,
    /// It counts against the limit on handshakes that others start.
    is_unconfirmed: bool,
    call: Option<Call>,
    bound: Option<Bound>,
}

/// A request or a reply, which is sent again and again until something changes.
struct Call {
    to: Destination,
    bytes: [u8; datagram::SIZE],
    due: Instant,
    /// The next pause. Each is twice the last, up to `longest`.
    pause: Span,
    longest: Span,
}

/// The attempt of the peer's that ours answers.
#[derive(Clone, Copy)]
struct Bound {
    nonce: u64,
    hello: Hello,
    since: Instant,
    /// The peer has echoed our nonce.
    echoed: bool,
    /// Our QP is connected to the peer's.
    connected: bool,
}

impl Attempt {
    pub(super) fn next_datagram(&self) -> Instant {
        self.call.as_ref().map_or(Instant::NEVER, |call| call.due)
    }

    fn into_conn<H: Hal>(self, shared: &mut Shared<H>) -> Conn {
        shared.unconfirmed = sub!(shared.unconfirmed, u32::from(self.is_unconfirmed));
        shared.creating = sub!(shared.creating, u32::from(self.created.is_none()));
        self.conn
    }
}

impl Call {
    fn send<H: Hal>(&mut self, shared: &mut Shared<H>) -> Result {
        // Up to a quarter more, so that many callers do not keep in step.
        let jitter = H::Platform::random()
            .checked_rem(self.pause.0 / 4)
            .unwrap_or(0);
        self.due = shared.now.after(self.pause).after(Span(jitter));
        self.pause = self.pause.plus(self.pause).min(self.longest);
        (shared.device()?).send_datagram(self.to, &self.bytes, Priority::Normal)
    }
}

impl<H: Hal> Shared<H> {
    pub(crate) fn destination(&self, address: Address) -> Destination {
        Destination {
            address,
            ..self.config.local
        }
    }

    /// Answers a datagram once. If the answer is lost, the question comes again.
    pub(crate) fn answer(&mut self, to: Destination, question: &Handshake, body: HandshakeBody) {
        if let Some(device) = &mut self.device {
            let _ = device.send_datagram(to, &question.answer(body).emit(), Priority::Normal);
        }
    }

    /// Tells the sender of a request for which there is no room that we are alive.
    pub(crate) fn put_off(&mut self, address: Address, request: &Handshake, hello: &Hello) {
        count(&mut self.counters.handshakes_deferred);
        let understood = hello.features & self.config.dialect.features & Dialect::BUSY != 0;
        let to = self.destination(address);
        if let Some(device) = self.device.as_mut().filter(|_| understood) {
            let busy = request.answer(HandshakeBody::Busy).emit();
            let _ = device.send_datagram(to, &busy, Priority::Low);
        }
    }
}

impl<H: Hal> Peer<H> {
    #[inline]
    pub(crate) fn is_attempt_on(&self, qp: QpId) -> bool {
        self.attempt.as_ref().is_some_and(|it| it.conn.qp == qp)
    }

    pub(super) fn creating_qp_since(&self) -> Option<Instant> {
        let attempt = self.attempt.as_ref()?;
        attempt.created.is_none().then_some(attempt.started)
    }

    pub(super) fn is_qp_overdue(&self, now: Instant) -> bool {
        (self.creating_qp_since()).is_some_and(|since| since.after(SLOW_QP) <= now)
    }

    pub(crate) fn drop_attempt(&mut self, shared: &mut Shared<H>) {
        if let Some(attempt) = self.attempt.take() {
            attempt.into_conn(shared).close(shared);
        }
    }

    /// Acts on a step in the life of one of the peer's QPs.
    pub(crate) fn take_qp_event(&mut self, shared: &mut Shared<H>, qp: QpId, event: QpEvent) {
        let in_use = self.conn_on(qp).is_some();
        match (event, self.attempt.as_mut().filter(|it| it.conn.qp == qp)) {
            (QpEvent::Created { number, mtu }, Some(attempt)) => {
                shared.creating = sub!(shared.creating, 1);
                (attempt.created, attempt.stepped) = (Some((number, mtu)), shared.now);
                self.absence.excused_until = shared.now;
            }
            (QpEvent::Connected, Some(attempt)) => {
                attempt.stepped = shared.now;
                if let Some(bound) = must!(attempt.bound.as_mut()) {
                    bound.connected = true;
                }
            }
            (QpEvent::Failed(_), Some(attempt)) => {
                if !attempt.bound.is_some_and(|bound| bound.connected) {
                    self.lacks(shared, Lack::NewQp);
                }
                self.drop_attempt(shared);
            }
            (QpEvent::Failed(failure), None) if in_use => {
                self.suspend(shared, Cause::Conn(failure))
            }
            (QpEvent::Destroyed, _) => {
                self.stale_words = self.stale_words.filter(|&stale| stale != qp);
                if let Some(session) = &mut self.session {
                    session.qp_destroyed(shared, qp);
                }
            }
            _ => {}
        }
    }

    fn begin(&mut self, shared: &mut Shared<H>, id: Id, asked: bool) -> Result {
        self.drop_attempt(shared);
        let conn = Conn::open(shared.device()?, id);
        let conn = conn.inspect_err(|_| self.lacks(shared, Lack::NewQp))?;
        let is_unconfirmed = asked && self.session.is_none();
        shared.unconfirmed = add!(shared.unconfirmed, u32::from(is_unconfirmed));
        shared.creating = add!(shared.creating, 1);
        count(&mut shared.counters.handshakes);
        self.attempt = Some(Attempt {
            conn,
            created: None,
            psn: H::Platform::random() as u32 & 0xff_ffff,
            started: shared.now,
            stepped: shared.now,
            is_unconfirmed,
            call: None,
            bound: None,
        });
        Ok(())
    }

    /// Starts an attempt if one is wanted, and takes it as far as it can go.
    /// After an error, call again soon.
    pub(crate) fn connect(&mut self, shared: &mut Shared<H>, id: Id) -> Result {
        if self.wants_attempt(shared) && self.retry_at <= shared.now {
            self.is_deferred = shared.creating >= CREATION_LIMIT;
            if self.is_deferred {
                return Ok(());
            }
            self.retry_at = shared.now.after(PACE);
            self.begin(shared, id, false)?;
        }
        let Some(attempt) = &mut self.attempt else {
            return Ok(());
        };
        let Some((number, mtu)) = attempt.created else {
            return Ok(());
        };
        match attempt.bound {
            Some(bound) if !bound.connected => {
                let device = shared.device()?;
                let connection = Connection {
                    peer: self.address,
                    number: bound.hello.number,
                    send_psn: attempt.psn,
                    receive_psn: bound.hello.psn,
                    mtu: mtu.min(bound.hello.mtu),
                    reads: device.limits.reads.min(bound.hello.reads),
                };
                if H::Platform::fault(Fault::EndpointBind)
                    || device.hal.connect(attempt.conn.qp, &connection).is_err()
                {
                    self.lacks(shared, Lack::NewQp);
                    self.drop_attempt(shared);
                }
            }
            Some(bound) if bound.echoed => {
                let reply = Handshake {
                    nonce: bound.nonce,
                    echo: attempt.conn.nonces.own,
                    body: HandshakeBody::Reply(bound.hello),
                };
                let to = shared.destination(self.address);
                shared.answer(to, &reply, HandshakeBody::Confirm);
                self.commit(shared);
            }
            _ => {
                if attempt.call.is_none() {
                    let made = self.start_call(shared, number, mtu);
                    made.inspect_err(|_| self.lacks(shared, Lack::Datagram))?;
                }
                let call = self.attempt.as_mut().and_then(|it| it.call.as_mut());
                let due = call.filter(|call| call.due <= shared.now);
                if due.is_some_and(|call| call.send(shared).is_err()) {
                    self.lacks(shared, Lack::Datagram);
                }
            }
        }
        Ok(())
    }

    /// Makes the attempt's request or reply, for its QP with this number.
    fn start_call(&mut self, shared: &mut Shared<H>, number: u32, mtu: u16) -> Result {
        if H::Platform::fault(Fault::DatagramPost) {
            return Err(Error::NoResource);
        }
        let attempt = self.attempt.as_mut().ok_or(Error::NoMatch)?;
        let config = shared.config;
        let mut to = shared.destination(self.address);
        let mut hello = Hello {
            oldest: config.dialect.oldest,
            newest: config.dialect.newest,
            features: config.dialect.features,
            cookie: config.keys.cookie,
            pkey: config.keys.pkey,
            words: shared.words(),
            incarnation: config.incarnation,
            session: self.session_id,
            number,
            psn: attempt.psn,
            frame_size: shared.frame_size(),
            pause: shared.wire_pause(),
            timeout: shared.wire_timeout(),
            transfers: config.transfers,
            mtu,
            reads: shared.device()?.limits.reads,
        };
        let (echo, body) = match attempt.bound {
            Some(bound) => (bound.nonce, HandshakeBody::Reply(hello)),
            None => {
                if H::Platform::fault(Fault::SpoilVersion) {
                    (hello.oldest, hello.newest) = (u8::MAX, u8::MAX);
                }
                if H::Platform::fault(Fault::SpoilDestination) {
                    to.service = !to.service;
                }
                (0, HandshakeBody::Request(hello))
            }
        };
        let longest = match &self.session {
            Some(_) => RESUME_RETRY,
            None if self.eager => shared.settings.max_reconnect.max(CONNECT_RETRY),
            None => CONNECT_RETRY,
        };
        let nonce = attempt.conn.nonces.own;
        attempt.call = Some(Call {
            to,
            bytes: Handshake { nonce, echo, body }.emit(),
            due: shared.now,
            pause: FIRST_RETRY,
            longest,
        });
        Ok(())
    }

    /// Makes the attempt the session's connection, if its QP is connected.
    pub(crate) fn commit(&mut self, shared: &mut Shared<H>) {
        let bound = self.attempt.as_ref().and_then(|attempt| attempt.bound);
        let Some(Bound { hello, .. }) = bound.filter(|bound| bound.connected) else {
            return;
        };
        let config = shared.config;
        let Ok((version, features)) = handshake::agree(config.dialect, config.keys, &hello) else {
            return self.drop_attempt(shared);
        };
        if self
            .session
            .as_ref()
            .is_some_and(|s| s.remote != hello.session)
        {
            if let Some(cause) = self.drop_session(shared, Cause::PeerRestarted) {
                self.history.note(shared.now, Notice::Closed(cause));
            }
        }
        if let Some(cause) = self.session.as_ref().and_then(Session::closing) {
            return self.end_session(shared, cause);
        }
        self.suspend(shared, Cause::Replaced);
        let Some(attempt) = must!(self.attempt.take()) else {
            return;
        };
        self.mtu = attempt.created.map_or(0, |(_, mtu)| mtu.min(hello.mtu));
        let mut conn = attempt.into_conn(shared);
        conn.peer_words = hello.words;
        conn.owes_words_key = shared.words().by_device && hello.words.initiates;

        let session = self.session.get_or_insert_with(|| {
            let terms = Terms {
                version,
                features,
                frame_size: shared.frame_size().min(hello.frame_size),
                transfers: config.transfers.min(hello.transfers),
            };
            Session::new(shared, &hello, terms)
        });
        session.stale_words = session.stale_words.or(self.stale_words.take());
        let counters = &mut shared.counters;
        let suspended = session.gain_conn(conn, shared.now);
        let (notice, counter) = match suspended {
            Some(span) => (Notice::Resumed(span), &mut counters.sessions_resumed),
            None => (Notice::Up, &mut counters.sessions_started),
        };
        count(counter);
        self.history.note(shared.now, notice);
        session.hear(shared, &mut self.history, hello.timeout, hello.pause);
        self.follow_backlog(shared);

        if suspended.is_some() {
            H::Platform::trace(TracePoint::Resumed, || self.sample(shared));
        }
        self.incarnation = hello.incarnation;
        (self.absence, self.listen_at) = (Absence::default(), Instant(0));
        self.retry_at = self.retry_at.min(shared.now.after(PACE));
        (self.eager, self.marked_down) = (false, false);
        if H::Platform::fault(Fault::BreakAtConnect) {
            self.suspend(shared, Cause::Conn(Failure::Flushed));
        }
    }

    /// Acts on a datagram of the peer's, whose hello has been checked.
    pub(crate) fn take_datagram(&mut self, shared: &mut Shared<H>, id: Id, datagram: &Handshake) {
        let conn = self.session.as_ref().and_then(|s| s.conn.as_ref());
        let attempt = self.attempt.as_ref().map(|attempt| attempt.conn.nonces);
        let peer = shared.destination(self.address);
        match handshake::react(conn.map(|conn| conn.nonces), attempt, datagram) {
            Reaction::Ignore => {}
            Reaction::Begin(hello) => {
                let crowded = match (&self.attempt, &self.session) {
                    (Some(attempt), _) => attempt.created.is_none() || shared.is_crowded(0),
                    (None, None) => shared.is_crowded(shared.unconfirmed),
                    (None, Some(_)) => false,
                };
                if crowded || shared.creating >= 2 * CREATION_LIMIT {
                    return shared.put_off(self.address, datagram, &hello);
                }
                let hasty = shared.now < self.listen_at;
                if hasty || self.begin(shared, id, true).is_err() {
                    return count(&mut shared.counters.handshakes_deferred);
                }
                self.listen_at = shared.now.after(PACE);
                self.bind(shared, datagram.nonce, hello, false);
            }
            Reaction::Reply(hello) => {
                let bound = self.attempt.as_ref().and_then(|attempt| attempt.bound);
                if bound.is_some_and(|it| !it.connected && it.since.after(SLOW_QP) <= shared.now) {
                    shared.put_off(self.address, datagram, &hello);
                }
                self.bind(shared, datagram.nonce, hello, false);
            }
            Reaction::Accept(hello) => self.bind(shared, datagram.nonce, hello, true),
            Reaction::Commit => self.commit(shared),
            Reaction::Confirm => shared.answer(peer, datagram, HandshakeBody::Confirm),
            Reaction::Disown => shared.answer(peer, datagram, HandshakeBody::Disown),
            Reaction::DropAttempt => self.drop_attempt(shared),
            Reaction::DropConn => self.suspend(shared, Cause::Replaced),
            Reaction::Refused(reason) => self.refused(shared, reason),
            Reaction::Wait => self.hear_busy(shared.now),
        }
        // The next datagram may be the peer's answer to this step. The next transmission retries
        // whatever fails here.
        let _ = self.connect(shared, id);
    }

    fn bind(&mut self, shared: &mut Shared<H>, nonce: u64, hello: Hello, echoed: bool) {
        let Some(attempt) = must!(self.attempt.as_mut()) else {
            return;
        };
        if attempt.bound.is_none() {
            attempt.stepped = shared.now;
        }
        let bound = attempt.bound.get_or_insert(Bound {
            nonce,
            hello,
            since: shared.now,
            echoed,
            connected: false,
        });
        bound.echoed |= echoed;
        attempt.conn.nonces.peer = Some(bound.nonce);
        self.absence.excused_until = shared.now;
        // A repeated request gets its reply at once.
        attempt.call = None;
    }

    fn refused(&mut self, shared: &mut Shared<H>, reason: Refusal) {
        let started = self.attempt.as_ref().map_or(shared.now, |a| a.started);
        if self.is_connected() {
            return self.drop_attempt(shared);
        }
        // A session outlasts the loss of the peer's device, which looks the same.
        if reason == Refusal::Destination
            && (self.session.is_some() || shared.now < started.after(ABSENCE_GRACE))
        {
            return;
        }
        count(&mut shared.counters.refusals_received);
        self.give_up(shared, Cause::Refused(reason));
    }

    /// Has a slowly repeated request sent at once, for a message that cannot wait for the next.
    pub(crate) fn hurry(&mut self) {
        if let Some(attempt) = self.attempt.as_mut().filter(|_| self.eager) {
            attempt.call = None;
        }
    }

    pub(crate) fn expire_attempt(&mut self, shared: &mut Shared<H>) {
        let now = shared.now;
        let lapsed = self.absence.calling_until.is_some_and(|until| until <= now);
        if lapsed {
            self.absence.calling_until = None;
        }
        let Some(attempt) = &self.attempt else {
            return;
        };
        let (started, bound) = (attempt.started, attempt.bound);
        let stuck = attempt.created.is_some() && attempt.stepped.after(BOUND_LIFE) <= now;
        // A session and a message have time-outs of their own.
        let needed = self.session.is_some() || !self.queue.list().is_empty();
        match bound {
            Some(_) if stuck => self.drop_attempt(shared),
            Some(_) => {}
            None if needed || self.keeps_calling() => {}
            None if lapsed => self.drop_attempt(shared),
            None if self.has_waited(shared, started) => self.give_up(shared, Cause::Unreachable),
            None => {}
        }
    }
}
