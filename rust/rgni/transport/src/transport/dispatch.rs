// SPDX-License-Identifier: GPL-2.0

//! Polls for the owner, and routes timers and datagrams to their peers.

use super::Transport;
use crate::report::{count, tally};
use crate::{handshake, Cause, Notice, Outcome, Refusal, TransportEvent};
use rgni_hal::{Address, Datagram, Hal};
use rgni_util::{add, Fault, Instant, Platform};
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
            if self.has_event() {
                if let Some(event) = self.take_event() {
                    return Some(event);
                }
            }
            if self.timers.next() <= now {
                self.tick(now);
                continue;
            }
            self.poll_again = false;
            let hal = &mut self.shared.device.as_mut()?.hal;
            let turn = self.since_datagram >= DATAGRAM_TURN;
            if let Some(event) = (!turn).then(|| hal.poll()).flatten() {
                self.since_datagram = add!(self.since_datagram, 1);
                self.device_failed |= H::Platform::fault(Fault::DeviceFatal);
                self.poll_again = true;
                match self.dispatch(event) {
                    Some(event) => return Some(event),
                    None => continue,
                }
            }
            self.since_datagram = 0;
            match hal.receive_datagram() {
                Some(_) if H::Platform::fault(Fault::DatagramReceive) => {}
                Some(datagram) => self.take_datagram(&datagram),
                None if !turn => return None,
                None => {}
            }
        }
        self.poll_again = true;
        None
    }

    #[inline(never)]
    fn tick(&mut self, now: Instant) {
        if let Some(id) = self.timers.expire(now) {
            self.with_peer(id, |peer, shared| peer.tick(shared));
        }
    }

    #[inline]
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

    /// Whether something waits for the owner that needs no poll of the device.
    #[inline]
    pub(super) fn has_event(&self) -> bool {
        let shared = &self.shared;
        !self.news.is_empty()
            || shared.frames.has_ended()
            || shared.operations.has_done()
            || self.refusal.is_some()
            || shared.lack.is_some()
            || self.device_failed
    }

    #[inline(never)]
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
        // A message that was sent directly is older than any other that can end with it.
        let (frames, buffers) = self.shared.frames();
        let direct = frames
            .take_ended(buffers)
            .map(|(payload, outcome)| (payload, outcome, false));
        if let Some((payload, outcome, atomic)) =
            direct.or_else(|| self.shared.operations.take_done())
        {
            let atomics = &mut self.shared.atomic_counters;
            match outcome {
                Outcome::Applied(old) => atomics.local.count(old.is_some()),
                _ => tally(&mut atomics.errors, atomic.into()),
            }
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

    #[inline(never)]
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
