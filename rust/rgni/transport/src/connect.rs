// SPDX-License-Identifier: GPL-2.0

//! Runs the [`handshake`](crate::handshake) with one peer over the fabric.

use crate::absence::Absence;
use crate::handshake::{self, Nonces, Reaction};
use crate::peer::Peer;
use crate::session::{Exchange, Session, Terms};
use crate::shared::{count, Shared};
use crate::{Cause, Dialect, Lack, Notice, Refusal};
use rgni_fabric::{Endpoint, EndpointId, PostId, Retry};
use rgni_hal::{Address, Connection, Destination, Failure, Hal};
use rgni_util::{add, must, sub, Error, Fault, Id, Instant, Platform, Result, Span, TracePoint};
use rgni_wire::datagram::{Handshake, HandshakeBody, Hello};

/// The least time between two attempts, so that no fault and no peer can make a storm of them.
const PACE: Span = Span::millis(10);
/// The first wait for an answer.
const FIRST_RETRY: Span = Span::millis(50);
/// The longest wait while a session is suspended. Jitter takes it to half a second.
const RESUME_RETRY: Span = Span::millis(400);
/// The longest wait while messages wait for a new session.
const CONNECT_RETRY: Span = Span::secs(1);
/// How long an attempt that has heard the peer may take.
const BOUND_LIFE: Span = Span::secs(3);
/// A service is absent for a moment while it is reset, so the first refusals do not count.
const ABSENCE_GRACE: Span = Span::secs(1);

/// One try at making a connection.
pub(crate) struct Attempt {
    nonce: u64,
    endpoint: Endpoint,
    psn: u32,
    started: Instant,
    /// It counts against the limit on handshakes that others start.
    is_unconfirmed: bool,
    post: Option<PostId>,
    bound: Option<Bound>,
}

/// The attempt of the peer's that ours answers.
#[derive(Clone, Copy)]
struct Bound {
    nonce: u64,
    hello: Hello,
    since: Instant,
    /// The peer has echoed our nonce.
    echoed: bool,
    /// Our endpoint is connected to the peer's.
    connected: bool,
}

impl Attempt {
    fn nonces(&self) -> Nonces {
        Nonces {
            own: self.nonce,
            peer: self.bound.map(|bound| bound.nonce),
        }
    }

    fn cancel_post<H: Hal>(&mut self, shared: &mut Shared<H>) {
        if let Some((domain, post)) = shared.domain.as_mut().zip(self.post.take()) {
            // Our posts never expire, so it is there.
            let _ = must!(domain.cancel_datagram(post));
        }
    }

    /// Releases all but the endpoint.
    fn retire<H: Hal>(&mut self, shared: &mut Shared<H>) {
        self.cancel_post(shared);
        shared.unconfirmed = sub!(shared.unconfirmed, u32::from(self.is_unconfirmed));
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
        if let Some(domain) = &mut self.domain {
            let _ = domain.send_datagram(to, &question.answer(body).emit());
        }
    }

    /// Tells the sender of a request for which there is no room that we are alive.
    pub(crate) fn put_off(&mut self, address: Address, request: &Handshake, hello: &Hello) {
        count(&mut self.counters.handshakes_deferred);
        let understood = hello.features & self.config.dialect.features & Dialect::BUSY != 0;
        let to = self.destination(address);
        if let Some(domain) = self.domain.as_mut().filter(|_| understood) {
            let _ = domain.send_optional_datagram(to, &request.answer(HandshakeBody::Busy).emit());
        }
    }
}

impl<P: Platform> Peer<P> {
    pub(crate) fn attempt_endpoint(&self) -> Option<EndpointId> {
        self.attempt.as_ref().map(|attempt| attempt.endpoint.id)
    }

    pub(crate) fn drop_attempt<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>) {
        if let Some(mut attempt) = self.attempt.take() {
            attempt.retire(shared);
            shared.destroy_endpoint(attempt.endpoint.id);
        }
    }

    fn begin<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        asked: bool,
    ) -> Result {
        self.drop_attempt(shared);
        let endpoint = shared.domain()?.create_endpoint(id.to_bits());
        let endpoint = endpoint.inspect_err(|_| self.lacks(shared, Lack::NewQp))?;
        let is_unconfirmed = asked && self.session.is_none();
        shared.unconfirmed = add!(shared.unconfirmed, u32::from(is_unconfirmed));
        count(&mut shared.counters.handshakes);
        self.attempt = Some(Attempt {
            nonce: P::nonce(),
            endpoint,
            psn: P::random() as u32 & 0xff_ffff,
            started: shared.now,
            is_unconfirmed,
            post: None,
            bound: None,
        });
        Ok(())
    }

    /// Starts an attempt if one is wanted, and takes it as far as it can go.
    /// After an error, call again soon.
    pub(crate) fn connect<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
    ) -> Result {
        if self.wants_attempt(shared) && self.retry_at <= shared.now {
            self.retry_at = shared.now.after(PACE);
            self.begin(shared, id, false)?;
        }
        let Some(attempt) = &mut self.attempt else {
            return Ok(());
        };
        if let Some(bound) = attempt.bound.as_mut().filter(|bound| !bound.connected) {
            let domain = shared.domain()?;
            let connection = Connection {
                peer: self.address,
                number: bound.hello.number,
                send_psn: attempt.psn,
                receive_psn: bound.hello.psn,
                mtu: attempt.endpoint.mtu.min(bound.hello.mtu),
                reads: domain.limits().reads.min(bound.hello.reads),
            };
            match domain.bind(attempt.endpoint.id, &connection) {
                Ok(()) => bound.connected = true,
                Err(Error::NotYet) => return Ok(()),
                Err(_) => {
                    self.lacks(shared, Lack::NewQp);
                    self.drop_attempt(shared);
                    return Ok(());
                }
            }
            attempt.cancel_post(shared);
        }
        match attempt.bound {
            Some(bound) if bound.echoed => {
                let reply = Handshake {
                    nonce: bound.nonce,
                    echo: attempt.nonce,
                    body: HandshakeBody::Reply(bound.hello),
                };
                shared.answer(
                    shared.destination(self.address),
                    &reply,
                    HandshakeBody::Confirm,
                );
                self.commit(shared);
                Ok(())
            }
            _ if attempt.post.is_none() => {
                let posted = self.post(shared, id);
                posted.inspect_err(|_| self.lacks(shared, Lack::Datagram))
            }
            _ => Ok(()),
        }
    }

    /// Sends the attempt's request or reply, now and until something changes.
    fn post<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>, id: Id) -> Result {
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
            number: attempt.endpoint.number,
            psn: attempt.psn,
            frame_size: shared.frame_size(),
            pause: shared.wire_pause(),
            timeout: shared.wire_timeout(),
            transfers: config.transfers,
            mtu: attempt.endpoint.mtu,
            reads: shared.domain()?.limits().reads,
        };
        let (echo, body) = match attempt.bound {
            Some(bound) => (bound.nonce, HandshakeBody::Reply(hello)),
            None => {
                if P::fault(Fault::SpoilVersion) {
                    (hello.oldest, hello.newest) = (u8::MAX, u8::MAX);
                }
                if P::fault(Fault::SpoilDestination) {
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
        let retry = Retry {
            first: FIRST_RETRY,
            longest,
            deadline: Instant::NEVER,
        };
        let nonce = attempt.nonce;
        let (bytes, now) = (Handshake { nonce, echo, body }.emit(), shared.now);
        let domain = shared.domain()?;
        attempt.post = Some(domain.post_datagram(to, &bytes, retry, id.to_bits(), now)?);
        Ok(())
    }

    /// Makes the attempt the session's connection, if its endpoint is connected.
    pub(crate) fn commit<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>) {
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
        let Some(mut attempt) = must!(self.attempt.take()) else {
            return;
        };
        attempt.retire(shared);

        let session = self.session.get_or_insert_with(|| {
            let terms = Terms {
                version,
                features,
                frame_size: shared.frame_size().min(hello.frame_size),
                transfers: config.transfers.min(hello.transfers),
            };
            Session::new(shared, &hello, terms)
        });
        let words = Exchange::new(shared.words(), hello.words);
        let counters = &mut shared.counters;
        let suspended = session.gain_conn(attempt.endpoint.id, attempt.nonces(), words, shared.now);
        let (notice, counter) = match suspended {
            Some(span) => (Notice::Resumed(span), &mut counters.sessions_resumed),
            None => (Notice::Up, &mut counters.sessions_started),
        };
        count(counter);
        self.history.note(shared.now, notice);
        session.hear(shared, &mut self.history, hello.timeout, hello.pause);
        self.follow_backlog(shared);

        if suspended.is_some() {
            P::trace(TracePoint::Resumed, || self.sample(shared));
        }
        self.incarnation = hello.incarnation;
        (self.absence, self.listen_at) = (Absence::default(), Instant(0));
        self.retry_at = self.retry_at.min(shared.now.after(PACE));
        (self.eager, self.marked_down) = (false, false);
        if P::fault(Fault::BreakAtConnect) {
            self.suspend(shared, Cause::Conn(Failure::Flushed));
        }
    }

    /// Acts on a datagram of the peer's, whose hello has been checked.
    pub(crate) fn take_datagram<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        datagram: &Handshake,
    ) {
        let conn = self.session.as_ref().and_then(|s| s.conn.as_ref());
        let attempt = self.attempt.as_ref().map(Attempt::nonces);
        let peer = shared.destination(self.address);
        match handshake::react(conn.map(|conn| conn.nonces), attempt, datagram) {
            Reaction::Ignore => {}
            Reaction::Begin(hello) => {
                let crowded = self.session.is_none()
                    && self.attempt.is_none()
                    && shared.unconfirmed >= shared.config.handshakes;
                if crowded {
                    return shared.put_off(self.address, datagram, &hello);
                }
                let hasty = shared.now < self.listen_at;
                if hasty || self.begin(shared, id, true).is_err() {
                    return count(&mut shared.counters.handshakes_deferred);
                }
                self.listen_at = shared.now.after(PACE);
                self.bind(shared, datagram.nonce, hello, false);
            }
            Reaction::Reply(hello) => self.bind(shared, datagram.nonce, hello, false),
            Reaction::Accept(hello) => self.bind(shared, datagram.nonce, hello, true),
            Reaction::Commit => self.commit(shared),
            Reaction::Confirm => shared.answer(peer, datagram, HandshakeBody::Confirm),
            Reaction::Disown => shared.answer(peer, datagram, HandshakeBody::Disown),
            Reaction::DropAttempt => self.drop_attempt(shared),
            Reaction::DropConn => self.suspend(shared, Cause::Replaced),
            Reaction::Refused(reason) => self.refused(shared, reason),
            Reaction::Wait => self.hear_busy(shared.now),
        }
        // The peer's first frames may be right behind, so the connection cannot wait for the
        // next transmission. That one retries whatever fails here.
        let _ = self.connect(shared, id);
    }

    fn bind<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        nonce: u64,
        hello: Hello,
        echoed: bool,
    ) {
        let Some(attempt) = must!(self.attempt.as_mut()) else {
            return;
        };
        let bound = attempt.bound.get_or_insert(Bound {
            nonce,
            hello,
            since: shared.now,
            echoed,
            connected: false,
        });
        bound.echoed |= echoed;
        self.absence.excused_until = shared.now;
        // A repeated request gets its reply at once.
        attempt.cancel_post(shared);
    }

    fn refused<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>, reason: Refusal) {
        let started = self.attempt.as_ref().map_or(shared.now, |a| a.started);
        if self.endpoint().is_some() {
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
    pub(crate) fn hurry<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>) {
        if let Some(attempt) = self.attempt.as_mut().filter(|_| self.eager) {
            attempt.cancel_post(shared);
        }
    }

    pub(crate) fn expire_attempt<H: Hal<Platform = P>>(&mut self, shared: &mut Shared<H>) {
        let now = shared.now;
        let lapsed = self.absence.calling_until.is_some_and(|until| until <= now);
        if lapsed {
            self.absence.calling_until = None;
        }
        let Some(attempt) = &self.attempt else {
            return;
        };
        let (started, bound) = (attempt.started, attempt.bound);
        let post = shared.domain.as_mut().zip(attempt.post);
        if post.is_some_and(|(domain, post)| domain.take_send_failure(post)) {
            self.lacks(shared, Lack::Datagram);
        }
        // A session and a message have time-outs of their own.
        let needed = self.session.is_some() || !self.queue.list().is_empty();
        match bound {
            Some(bound) if bound.since.after(BOUND_LIFE) <= now => self.drop_attempt(shared),
            Some(_) => {}
            None if needed || self.keeps_calling() => {}
            None if lapsed => self.drop_attempt(shared),
            None if self.has_waited(shared, started) => self.give_up(shared, Cause::Unreachable),
            None => {}
        }
    }
}
