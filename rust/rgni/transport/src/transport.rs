// SPDX-License-Identifier: GPL-2.0

//! The transport as its owner drives it.

mod completions;
mod control;
mod dispatch;
mod unconfirmed;

use crate::device::AttachedDevice;
use crate::operation::Waiting;
use crate::peer::{Peer, CREATION_LIMIT, DEFERRED, NEWS, READY, STARVED, UNCONFIRMED};
use crate::report::count;
use crate::shared::Shared;
use crate::{
    AtomicRequest, AtomicTotals, BulkOp, BulkTicket, Cause, Counters, Delivery, HoldLimits,
    Objects, Outcome, PeerSnapshot, Refusal, SendRequest, TransportConfig, TransportSettings,
    ATOMIC_LIMIT, MAX_IMMEDIATE, MAX_PAYLOAD,
};
use rgni_hal::{Address, Hal, PayloadOf};
use rgni_util::{
    add, must, sub, Error, Id, Index, Instant, List, Payload, Platform, Result, Slab, Span, Timers,
    TracePoint, Unaccepted,
};
use unconfirmed::Allowance;

/// The most peers of one transport.
const PEER_LIMIT: u32 = 1 << 16;
/// How soon a peer that lacked something shared tries again.
const STARVED_RETRY: Span = Span::millis(5);

/// The peers that one thread serves on one interface.
///
/// The owner calls [`Transport::poll`] until it is empty and then [`Transport::transmit`],
/// whenever the back end has news or [`Transport::next_deadline`] has come. All other
/// calls may queue work, so follow them with `transmit`.
pub struct Transport<H: Hal> {
    shared: Shared<H>,
    peers: Slab<H::Platform, Peer<H>>,
    by_address: Index<H::Platform>,
    timers: Timers<H::Platform>,
    ready: List<READY>,
    starved: List<STARVED>,
    starved_retry: Instant,
    news: List<NEWS>,
    unconfirmed: List<UNCONFIRMED>,
    deferred: List<DEFERRED>,
    allowance: Allowance,
    /// A refusal of ours that the owner has not heard of. Its sender need not be a peer.
    refusal: Option<(Address, Refusal)>,
    device_failed: bool,
    /// Counts the devices that we have had.
    attachment: u64,
    /// Completions since the last look for datagrams.
    since_datagram: u32,
    /// The last poll stopped before the back end was empty.
    poll_again: bool,
    /// The messages in deliveries that have not been recycled.
    delivering: u32,
}

impl<H: Hal> Transport<H> {
    /// A transport that has no device yet.
    pub fn new(config: TransportConfig, settings: TransportSettings) -> Result<Self> {
        if config.max_immediate > MAX_IMMEDIATE
            || config.transfers == 0
            || config.handshakes == 0
            || config.dialect.oldest > config.dialect.newest
        {
            return Err(Error::InvalidArgument);
        }
        Ok(Self {
            shared: Shared::new(config, settings)?,
            peers: Slab::new(PEER_LIMIT),
            by_address: Index::default(),
            timers: Timers::default(),
            ready: List::default(),
            starved: List::default(),
            starved_retry: Instant::NEVER,
            news: List::default(),
            unconfirmed: List::default(),
            deferred: List::default(),
            allowance: Allowance::default(),
            refusal: None,
            device_failed: false,
            attachment: 0,
            since_datagram: 0,
            poll_again: false,
            delivering: 0,
        })
    }

    /// Sends or queues a message, and connects if need be. It ends in one
    /// [`TransportEvent::Completed`](crate::TransportEvent::Completed).
    pub fn submit(
        &mut self,
        request: &SendRequest<'_>,
        payload: PayloadOf<H>,
        now: Instant,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        self.shared.now = now;
        match self.send_direct(request, payload) {
            Ok(()) => Ok(()),
            Err(payload) => self.enqueue_message(request, payload),
        }
    }

    /// Gives the payload back unless the peer is idle and has a credit.
    #[inline]
    fn send_direct(
        &mut self,
        request: &SendRequest<'_>,
        payload: PayloadOf<H>,
    ) -> Result<(), PayloadOf<H>> {
        // An owner with several messages in hand is about to answer them all, in one frame.
        let id = self
            .by_address
            .get(request.peer.0)
            .filter(|_| self.delivering <= 1);
        let Some((id, peer)) = id.and_then(|id| Some((id, self.peers.get_mut(id)?))) else {
            return Err(payload);
        };
        let shared = &mut self.shared;
        let Some(session) = peer
            .session
            .as_mut()
            .filter(|_| peer.queue.list().is_empty())
        else {
            return Err(payload);
        };
        let Some(frame) = session.pack_direct(shared, request, &payload) else {
            return Err(payload);
        };
        let result = session.send_direct(shared, frame, payload);
        H::Platform::trace(TracePoint::Turn, || peer.sample(shared));
        if result.is_err() {
            self.with_peer(id, |peer, shared| peer.handle_error(shared, result));
        }
        Ok(())
    }

    #[inline(never)]
    fn enqueue_message(
        &mut self,
        request: &SendRequest<'_>,
        payload: PayloadOf<H>,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        let size = payload.size();
        let small = request.verb == BulkOp::Put && size <= self.shared.config.max_immediate;
        let waiting = Waiting::new(request, if small { size } else { 0 });
        self.enqueue(request.peer, waiting, payload, self.shared.now)
    }

    /// Queues an atomic behind the peer's messages, like [`Transport::submit`]. The payload is not
    /// used, and comes back in the completion. `NoResource` past [`ATOMIC_LIMIT`].
    ///
    /// Our atomics on one word take effect in the order in which they were queued.
    pub fn post_atomic(
        &mut self,
        request: &AtomicRequest,
        payload: PayloadOf<H>,
        now: Instant,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        if self.shared.operations.atomics >= ATOMIC_LIMIT {
            return Err(Unaccepted(Error::NoResource, payload));
        }
        self.enqueue(request.peer, Ok(Waiting::atomic(request)), payload, now)
    }

    fn enqueue(
        &mut self,
        peer: Address,
        waiting: Result<Waiting>,
        payload: PayloadOf<H>,
        now: Instant,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        self.shared.now = now;
        let (waiting, id) = match self.admit(peer, waiting, payload.size()) {
            Ok(admitted) => admitted,
            Err(error) => return Err(Unaccepted(error, payload)),
        };
        let rights = self.shared.config.atomics.local;
        let forbidden = waiting.atomic.is_some_and(|it| !rights.allow(&it.atomic));
        self.ready.push(&mut self.peers, id);
        let Some(peer) = must!(self.peers.get_mut(id)) else {
            return Err(Unaccepted(Error::NoMatch, payload));
        };
        let first = peer.queue.list().is_empty() && !waiting.options.fail_fast.remote;
        let operations = &mut self.shared.operations;
        let operation = peer.queue.push(operations, waiting, payload, now)?;
        if forbidden {
            peer.queue.remove(operations, operation);
            operations.end(operation, Outcome::NotSent(Cause::Forbidden));
        }
        peer.keep(now);
        match peer.absence.back_off(now) {
            _ if peer.marked_down => peer.fail_queue(&mut self.shared, Cause::MarkedDown),
            Some((_, cause)) => peer.fail_queue(&mut self.shared, cause),
            None if first => peer.hurry(),
            None => {}
        }
        Ok(())
    }

    fn admit(
        &mut self,
        peer: Address,
        waiting: Result<Waiting>,
        size: u32,
    ) -> Result<(Waiting, Id)> {
        if self.shared.shutting_down {
            return Err(Error::InvalidState);
        }
        if size > MAX_PAYLOAD {
            return Err(Error::InvalidArgument);
        }
        Ok((waiting?, self.find_or_add(peer)?))
    }

    /// Gives the sink or the source for a peer's request, no longer than it asked for.
    /// It ends in one [`TransportEvent::Completed`](crate::TransportEvent::Completed).
    ///
    /// `NoMatch` means that the request has ended. A payload that is too long refuses it.
    pub fn accept(
        &mut self,
        ticket: BulkTicket,
        payload: PayloadOf<H>,
        now: Instant,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        self.shared.now = now;
        let peer = self.wake(ticket.peer).and_then(|id| self.peers.get_mut(id));
        match peer.and_then(|peer| peer.session.as_mut()) {
            Some(session) if session.tag == ticket.session => {
                session.accept(&mut self.shared, ticket, payload)
            }
            _ => Err(Unaccepted(Error::NoMatch, payload)),
        }
    }

    /// Turns a peer's request down, unless it has ended.
    pub fn refuse(&mut self, ticket: BulkTicket, now: Instant) {
        self.shared.now = now;
        let peer = self.wake(ticket.peer).and_then(|id| self.peers.get_mut(id));
        let session = peer.and_then(|peer| peer.session.as_mut());
        if let Some(session) = session.filter(|session| session.tag == ticket.session) {
            // A request that has ended needs no answer.
            let _ = session.refuse(&mut self.shared, ticket);
        }
    }

    /// Takes a delivery back, which returns its sender's credit.
    pub fn recycle(&mut self, delivery: Delivery<H::Platform>) {
        self.delivering = sub!(self.delivering, delivery.messages);
        if delivery.attachment == self.attachment {
            self.release_receive(delivery.peer, delivery.qp, delivery.buffer);
        }
    }

    /// Notes that the owner keeps a message of the peer's that it cannot use yet.
    ///
    /// Call it before the delivery is recycled. It lasts until [`Transport::release`], whatever
    /// becomes of the session.
    pub fn hold(&mut self, peer: Address, limits: HoldLimits, now: Instant) -> Result {
        self.shared.now = now;
        let id = self.by_address.get(peer.0).ok_or(Error::NoMatch)?;
        self.with_peer(id, |peer, shared| peer.hold(shared, limits))
            .ok_or(Error::NoMatch)?
    }

    /// Ends one [`Transport::hold`]. `NoMatch` if there is none.
    pub fn release(&mut self, peer: Address, now: Instant) -> Result {
        self.shared.now = now;
        let id = self.by_address.get(peer.0).ok_or(Error::NoMatch)?;
        self.with_peer(id, |peer, shared| peer.release(shared))
            .ok_or(Error::NoMatch)?
    }

    /// Connects and sends for every peer that has work.
    #[inline]
    pub fn transmit(&mut self, now: Instant) {
        self.shared.now = now;
        if !self.ready.is_empty() || !self.deferred.is_empty() {
            self.advance_peers(now);
        }
        if self.shared.quiesce.is_some() {
            self.watch_drain();
        }
    }

    fn next_ready(&mut self) -> Option<Id> {
        if !self.ready.is_empty() || self.shared.creating >= CREATION_LIMIT {
            return self.ready.pop(&mut self.peers);
        }
        let id = self.deferred.pop(&mut self.peers)?;
        must!(self.peers.get_mut(id))?.is_deferred = false;
        Some(id)
    }

    #[inline(never)]
    fn advance_peers(&mut self, now: Instant) {
        while let Some(id) = self.next_ready() {
            let Some(peer) = must!(self.peers.get_mut(id)) else {
                continue;
            };
            let starved = peer.advance(&mut self.shared, id);
            self.timers.hasten(id, peer.next_tick(&self.shared));
            let (has_news, is_old) = (peer.history.has_news(), peer.can_be_forgotten(now));
            if peer.is_deferred {
                self.deferred.push(&mut self.peers, id);
            }
            if has_news {
                self.news.push(&mut self.peers, id);
            } else if is_old {
                self.forget(id);
            }
            if starved {
                if !(self.shared.device.as_ref()).is_some_and(|it| it.mrs.is_growing()) {
                    count(&mut self.shared.counters.shortages);
                }
                self.starved.push(&mut self.peers, id);
                self.starved_retry = self.starved_retry.min(now.after(STARVED_RETRY));
            }
        }
    }

    /// When [`Transport::poll`] and [`Transport::transmit`] must run next, if the back
    /// end has no news before. It lies in the past if they must run now.
    pub fn next_deadline(&self) -> Instant {
        let shared = &self.shared;
        if self.has_event() || self.poll_again || !self.ready.is_empty() {
            return Instant(0);
        }
        let quiesce = shared.quiesce.map_or(Instant::NEVER, |quiesce| {
            quiesce
                .until
                .min(quiesce.drain_deadline.unwrap_or(Instant::NEVER))
        });
        self.timers.next().min(self.starved_retry).min(quiesce)
    }

    /// A snapshot of one peer.
    pub fn peer(&mut self, address: Address, now: Instant) -> Option<PeerSnapshot> {
        self.shared.now = now;
        let peer = self.peers.get(self.by_address.get(address.0)?)?;
        (!peer.can_be_forgotten(now)).then(|| peer.describe(&self.shared))
    }

    /// A snapshot of the next peer. Start with a `cursor` of zero.
    pub fn next_peer(&mut self, cursor: &mut u32, now: Instant) -> Option<PeerSnapshot> {
        loop {
            let address = self.peers.get(self.peers.advance(cursor)?)?.address;
            if let Some(info) = self.peer(address, now) {
                return Some(info);
            }
        }
    }

    /// What has happened since the counters were last cleared.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The atomics that have ended, which [`Transport::clear_counters`] leaves alone.
    pub fn atomic_counters(&self) -> &AtomicTotals {
        &self.shared.atomic_counters
    }

    /// Sets the counters to zero.
    pub fn clear_counters(&mut self) {
        self.shared.counters = Counters::default();
    }

    /// Counts what exists now.
    pub fn objects(&self) -> Objects {
        let shared = &self.shared;
        let of_device =
            |count: fn(&AttachedDevice<H>) -> u32| shared.device.as_ref().map_or(0, count).into();
        Objects {
            peers: self.peers.len().into(),
            sessions: self.peers.values().filter(|p| p.session.is_some()).count() as u64,
            endpoints: of_device(|device| device.qps),
            operations: add!(shared.operations.all.len(), shared.frames.payloads).into(),
            frames: shared.frames.all.len().into(),
            regions: of_device(|device| device.mrs.bound()),
            rdmas: of_device(|device| device.rdmas),
            receive_credits: of_device(|device| device.receive_buffers.reserved()),
        }
    }

    /// Has the next transmission look at the peer with this address, if there is one.
    fn wake(&mut self, address: Address) -> Option<Id> {
        let id = self.by_address.get(address.0)?;
        self.ready.push(&mut self.peers, id);
        Some(id)
    }

    /// Runs `action` on one peer, and has the next transmission look at it.
    fn with_peer<T>(
        &mut self,
        id: Id,
        action: impl FnOnce(&mut Peer<H>, &mut Shared<H>) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(id)?;
        let result = action(peer, &mut self.shared);
        if peer.history.has_news() {
            self.news.push(&mut self.peers, id);
        }
        self.ready.push(&mut self.peers, id);
        Some(result)
    }

    fn with_all_peers(&mut self, action: impl Fn(&mut Peer<H>, &mut Shared<H>)) {
        let mut cursor = 0;
        while let Some(id) = self.peers.advance(&mut cursor) {
            self.with_peer(id, &action);
        }
    }

    fn find_or_add(&mut self, address: Address) -> Result<Id> {
        if let Some(id) = self.by_address.get(address.0) {
            self.acquaint(id);
            return Ok(id);
        }
        let id = self.peers.insert(Peer::new(&mut self.shared, address))?;
        let added = self.by_address.insert(address.0, id);
        added
            .and_then(|()| self.timers.add(id))
            .inspect_err(|_| self.forget(id))?;
        Ok(id)
    }

    fn forget(&mut self, id: Id) {
        self.ready.remove(&mut self.peers, id);
        self.starved.remove(&mut self.peers, id);
        self.news.remove(&mut self.peers, id);
        self.unconfirmed.remove(&mut self.peers, id);
        self.deferred.remove(&mut self.peers, id);
        self.timers.remove(id);
        if let Some(peer) = self.peers.remove(id) {
            self.by_address.remove(peer.address.0);
        }
    }
}
