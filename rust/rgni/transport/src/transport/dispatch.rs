// SPDX-License-Identifier: GPL-2.0

//! Routes timers, completions and datagrams to their peers.

use super::Transport;
use crate::shared::{count, tally, SendError};
use crate::{handshake, Cause, Delivery, Notice, Outcome, Refusal, TransportEvent};
use rgni_fabric::{EventSource, PostEvent, Smsg};
use rgni_hal::{Address, Datagram, Failure, Hal, PayloadOf};
use rgni_util::{add, must, Fault, Id, Instant, Platform};
use rgni_wire::datagram::{Handshake, HandshakeBody};

/// The steps that one poll takes without an event for the owner.
const STEP_LIMIT: u32 = 256;
/// The completions after which datagrams get a turn.
const DATAGRAM_TURN: u32 = 64;

impl<H: Hal> Transport<H> {
    /// Works until there is an event for the owner, or nothing more to do for now.
    pub fn poll(&mut self, now: Instant) -> Option<TransportEvent<H::Platform>> {
        self.shared.now = now;
        self.run_shared_timers(now);
        for _ in 0..STEP_LIMIT {
            if let Some(event) = self.take_event() {
                return Some(event);
            }
            if let Some(id) = self.timers.expire(now) {
                self.with_peer(id, |peer, shared| peer.tick(shared));
                continue;
            }
            self.shared.poll_again = false;
            let domain = self.shared.domain.as_mut()?;
            let turn = self.since_datagram >= DATAGRAM_TURN;
            if let Some(event) = (!turn).then(|| domain.poll()).flatten() {
                self.since_datagram = add!(self.since_datagram, 1);
                self.device_failed |= H::Platform::fault(Fault::DeviceFatal);
                self.shared.poll_again = true;
                match self.dispatch(event) {
                    Some(delivery) => return Some(TransportEvent::Delivery(delivery)),
                    None => continue,
                }
            }
            self.since_datagram = 0;
            match domain.probe_datagram(now) {
                Some(PostEvent::Matched(_, datagram)) => self.take_datagram(&datagram),
                None if !turn => return None,
                _ => {}
            }
            self.shared.poll_again = true;
        }
        self.shared.poll_again = true;
        None
    }

    fn run_shared_timers(&mut self, now: Instant) {
        if self.shared.quiesce.is_some_and(|q| q.until <= now) {
            self.resume(now);
        }
        if self.starved_retry <= now {
            self.starved_retry = Instant::NEVER;
            while let Some(id) = self.starved.pop(&mut self.peers) {
                self.ready.push(&mut self.peers, id);
            }
        }
    }

    fn take_event(&mut self) -> Option<TransportEvent<H::Platform>> {
        while let Some(id) = self.news.pop(&mut self.peers) {
            self.acquaint(id);
            let news = self.with_peer(id, |peer, _| {
                let notice = peer.history.take_news()?;
                Some(TransportEvent::Notice(peer.address, notice))
            });
            if let Some(event) = news.flatten() {
                return Some(event);
            }
        }
        if let Some(operation) = self.shared.operations.take_done() {
            let atomics = &mut self.shared.atomic_counters;
            match operation.outcome {
                Some(Outcome::Applied(old)) => atomics.local.count(old.is_some()),
                _ => tally(&mut atomics.errors, operation.is_atomic().into()),
            }
            let (payload, outcome) = must!(operation.payload.zip(operation.outcome))?;
            if let Outcome::NotSent(cause) | Outcome::Unknown(cause) = outcome {
                let counters = &mut self.shared.counters;
                count(&mut counters.failures);
                tally(&mut counters.timeouts, (cause == Cause::TimedOut).into());
            }
            return Some(TransportEvent::Completed(payload, outcome));
        }
        if let Some((address, reason)) = self.refusal.take() {
            return Some(TransportEvent::Notice(address, Notice::Refused(reason)));
        }
        if let Some((address, lack)) = self.shared.lack.take() {
            return Some(TransportEvent::Notice(address, Notice::Lacking(lack)));
        }
        core::mem::take(&mut self.device_failed).then_some(TransportEvent::DeviceFailed)
    }

    pub(super) fn dispatch(
        &mut self,
        event: rgni_fabric::FabricEvent<H::Platform>,
    ) -> Option<Delivery<H::Platform>> {
        use rgni_fabric::FabricEvent as Fabric;

        match event {
            Fabric::Message(source, frame) => return self.take_frame(source, frame),
            Fabric::Sent {
                source,
                token,
                buffer,
                result,
            } => {
                let frame = self.shared.restore_frame(Id::from_bits(token), buffer);
                self.take_result(source, result, Some(frame));
            }
            Fabric::Moved {
                source,
                token,
                payload,
                result,
            }
            | Fabric::Deregistered {
                source,
                token,
                payload,
                result,
            } => self.take_payload(source, Id::from_bits(token), payload, result),
            Fabric::Fetched {
                source,
                token,
                result,
            } => {
                let peer = self.peers.get_mut(Id::from_bits(source.owner));
                if let Some(session) = peer.and_then(|peer| peer.session.as_mut()) {
                    session.atomic_fetched(&mut self.shared, Id::from_bits(token), result);
                }
                self.take_result(source, result.map(drop), None);
            }
            Fabric::Ready(source) => self.take_result(source, Ok(()), None),
            Fabric::Broken(source, failure) => self.take_result(source, Err(failure), None),
            Fabric::Route(address) => drop(self.wake(address)),
            Fabric::Fatal => self.device_failed = true,
        }
        None
    }

    /// Acts on the end of some work; `frame` has the number of a frame that it sent.
    fn take_result(
        &mut self,
        source: EventSource,
        result: Result<(), Failure>,
        frame: Option<u64>,
    ) {
        self.with_peer(Id::from_bits(source.owner), |peer, shared| {
            let endpoint = Some(source.endpoint);
            let current = peer.endpoint() == endpoint;
            let attempted = peer.attempt_endpoint() == endpoint;
            match (result, frame, &mut peer.session) {
                (Ok(()), Some(frame), Some(session)) if current => {
                    session.frame_sent(shared, frame)
                }
                (Ok(()), ..) => {}
                (Err(failure), ..) if current => peer.suspend(shared, Cause::Conn(failure)),
                (Err(_), ..) if attempted => peer.drop_attempt(shared),
                (Err(_), ..) => {}
            }
        });
    }

    fn take_payload(
        &mut self,
        source: EventSource,
        operation: Id,
        payload: PayloadOf<H>,
        result: Result<(), Failure>,
    ) {
        if self.shared.operations.restore(operation, payload) {
            self.with_peer(Id::from_bits(source.owner), |peer, shared| {
                if let Some(session) = must!(peer.session.as_mut()) {
                    let history = &mut peer.history;
                    let done = session.payload_returned(shared, history, operation, result.is_ok());
                    peer.handle_error(shared, done.map_err(SendError::from));
                }
            });
        }
        self.take_result(source, result, None);
    }

    fn take_frame(
        &mut self,
        source: EventSource,
        frame: Smsg<H::Platform>,
    ) -> Option<Delivery<H::Platform>> {
        let id = Id::from_bits(source.owner);
        let fresh = self.with_peer(id, |peer, shared| {
            // Only our reply told the peer of this endpoint, so a frame is as good as a
            // confirmation.
            if peer.attempt_endpoint() == Some(source.endpoint) {
                peer.commit(shared);
            }
            let current = peer.endpoint() == Some(source.endpoint);
            let session = peer.session.as_mut().filter(|_| current)?;
            let tag = session.tag;
            let (history, backlog) = (&mut peer.history, &mut peer.backlog);
            let result = session.receive(shared, history, backlog, frame.bytes());
            peer.handle_error(shared, result.map(drop));
            (result == Ok(true)).then_some((peer.address, tag))
        });
        let Some((address, session)) = fresh.flatten() else {
            must!(self.shared.domain.as_mut())?.release(frame);
            return None;
        };
        Some(Delivery {
            address,
            peer: id,
            session,
            attachment: self.attachment,
            frame,
        })
    }

    fn take_datagram(&mut self, datagram: &Datagram) {
        let shared = &mut self.shared;
        let Ok(handshake) = Handshake::parse(datagram.payload()) else {
            return count(&mut shared.counters.protocol_errors);
        };
        let (from, config) = (datagram.from, shared.config);
        let ours = datagram.to == config.local && from.service == config.local.service;
        let checked = match handshake.body {
            HandshakeBody::Request(_) if !ours => Err(Refusal::Destination),
            // Whoever else had the port may have answered in the subject's place.
            HandshakeBody::Refuse { subject, .. } => Ok(Address(subject)),
            _ if !ours => return,
            HandshakeBody::Request(_) if shared.shutting_down => Err(Refusal::Shutdown),
            HandshakeBody::Request(hello) | HandshakeBody::Reply(hello) => {
                handshake::agree(config.dialect, config.keys, &hello).map(|_| from.address)
            }
            HandshakeBody::Confirm | HandshakeBody::Disown | HandshakeBody::Busy => {
                Ok(from.address)
            }
        };
        let address = match checked {
            Ok(address) => address,
            Err(_) if !self.may_answer(from.address) => {
                return count(&mut self.shared.counters.handshakes_deferred);
            }
            Err(reason) => {
                let (shared, subject) = (&mut self.shared, datagram.to.address.0);
                shared.answer(from, &handshake, HandshakeBody::Refuse { reason, subject });
                count(&mut shared.counters.refusals_sent);
                self.refusal = (reason != Refusal::Shutdown).then_some((from.address, reason));
                return;
            }
        };
        let id = match (self.by_address.get(address.0), handshake.body) {
            (Some(id), _) => Some(id),
            (None, HandshakeBody::Request(hello)) => {
                self.admit_unconfirmed(address).or_else(|| {
                    self.shared.put_off(address, &handshake, &hello);
                    None
                })
            }
            (None, HandshakeBody::Reply(_) | HandshakeBody::Confirm)
                if self.may_answer(address) =>
            {
                return self.shared.answer(from, &handshake, HandshakeBody::Disown);
            }
            (None, _) => None,
        };
        if let Some(id) = id {
            self.with_peer(id, |peer, shared| {
                peer.take_datagram(shared, id, &handshake)
            });
        }
    }
}
