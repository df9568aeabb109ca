// SPDX-License-Identifier: GPL-2.0

//! A QP: its state machine, over a requester and a responder.

mod arrival;
mod context;
mod intake;
mod ooo_queue;
mod packer;
mod peer;
mod receives;
mod requester;
mod resources;
mod responder;
mod scatter;
mod send_wqes;
mod tx_budget;

pub use intake::Intake;

use crate::envelope::IpHeader;
use crate::extension::Offer;
use crate::packet::Body;
use crate::{
    Attributes, Changes, Counter, Event, Heap, Host, Path, QpInit, QpType, State, Transmit,
};
use arrival::Arrival;
use context::{QpContext, BUDGET};
use peer::Peer;
use requester::Requester;
use responder::Responder;
use rgni_util::{add, Instant};
use tx_budget::{Pressure, TxBudget};

/// One QP of any type.
///
/// Only [`QpEngine::run`] sends. So the owner can give a whole batch of packets to an [`Intake`]
/// first, and one acknowledgement answers them all.
pub struct QpEngine<M: Heap> {
    init: QpInit,
    attributes: Attributes,
    requester: Requester<M>,
    responder: Responder<M>,
    peer: Peer,
    pressure: Pressure,
    /// The events that come once have come.
    established: bool,
    left_srq: bool,
}

impl<M: Heap> QpEngine<M> {
    /// A QP in the reset state, if there is memory for it.
    #[inline(never)]
    pub fn new(init: QpInit) -> Option<Self> {
        // What can fail comes first, so that the large parts need no copy on the stack.
        let wqes = send_wqes::SendWqes::new(&init)?;
        let receive = receives::Receive::new(&init)?;
        let resources = resources::Resources::new(&init)?;
        Some(Self {
            init,
            attributes: Attributes::default(),
            requester: Requester::new(&init, wqes),
            responder: Responder::new(receive, resources),
            peer: Peer::default(),
            pressure: Pressure::default(),
            established: false,
            left_srq: false,
        })
    }

    /// The most bytes that its arrays grow to.
    pub fn footprint(&self) -> usize {
        add!(self.requester.footprint(), self.responder.footprint())
    }

    /// Its state.
    #[inline]
    pub fn state(&self) -> State {
        self.attributes.state
    }

    /// Its settings, with the sequence numbers as they are now.
    pub fn attributes(&self) -> Attributes {
        Attributes {
            sq_psn: self.requester.next_psn(),
            rq_psn: self.responder.expected(),
            ..self.attributes
        }
    }

    /// Whether requests that were begun before a drain are still unfinished.
    pub fn is_draining(&self) -> bool {
        self.state() == State::SendDrain && !self.requester.is_idle()
    }

    /// Applies changes that are in range and that the state allows. Follow it with `run`.
    ///
    /// A reset forgets all work, so the owner must empty the queues with it.
    pub fn modify(&mut self, changes: &Changes, host: &impl Host) {
        let (init, attributes, now) = (&self.init, &mut self.attributes, Instant(0));
        let mut context = QpContext {
            host,
            init,
            attributes,
            now,
        };
        if changes.state == Some(State::Reset) {
            // The request belongs to the queue, whose other users would miss its buffer.
            if init.uses_srq {
                self.responder.flush(&mut context);
            }
            self.attributes = Attributes::default();
            self.requester.reset(init);
            self.responder.reset();
            self.peer = Peer::default();
            (self.established, self.left_srq) = (false, false);
            return;
        }
        if context.attributes.state == State::SendError {
            // What was posted in that state must not be sent after it.
            self.requester.flush(&mut context, init.send_depth);
        }
        self.attributes.apply(changes);
        if let Some(mtu) = changes.mtu {
            self.requester.set_mtu(init, mtu);
        }
        if changes.timeout.is_some() {
            self.requester.retime();
        }
        if let Some(psn) = changes.sq_psn {
            self.requester.start(psn);
        }
        if let Some(psn) = changes.rq_psn {
            self.responder.start(psn);
        }
    }

    /// Makes room to begin all the requests that have been posted, if there is memory. Call it for
    /// each post, as the poster if that is to pay. Without it, only a few are in flight at once.
    #[inline]
    pub fn make_room(&mut self, host: &impl Host, now: Instant) {
        self.requester.make_room(host, now);
    }

    fn admits(&self, ip: &IpHeader<'_>, namespace: u32) -> bool {
        let from_peer = |path: Path| {
            ip.ends() == (path.destination, path.source) && namespace == path.namespace
        };
        self.state().receives()
            && (self.init.qp_type == QpType::Ud || self.attributes.path.is_some_and(from_peer))
    }

    fn take_offer(&mut self, offer: &Offer, host: &impl Host) -> Result<(), Counter> {
        let ends = (self.attributes.dest_qpn, self.init.number);
        if self.init.qp_type != QpType::Rc || (offer.from, offer.to) != ends {
            return Err(Counter::Misdirected);
        }
        self.peer.take_offer(offer, &self.init, host);
        Ok(())
    }

    /// A packet has been admitted.
    fn note_packet(&mut self, ip: &IpHeader<'_>, host: &impl Host, now: Instant) {
        let connected = self.init.qp_type != QpType::Ud;
        if connected && self.state() == State::ReadyToReceive && !self.established {
            self.established = true;
            host.raise(Event::Established);
        }
        if ip.is_marked() {
            host.count(Counter::Marked);
            if self.init.qp_type == QpType::Rc {
                self.responder.note_mark(now);
            }
        }
    }

    /// Whether it is what its half waits for.
    fn is_due(&self, arrival: &Arrival<'_>) -> bool {
        match arrival.header.body.is_response() {
            true => arrival.start() == self.requester.due(),
            false => arrival.start() == self.responder.due(),
        }
    }

    fn receive(&mut self, arrival: &Arrival<'_>, host: &impl Host, now: Instant) {
        // Something before it in the same frame may have stopped the QP.
        if !self.state().receives() {
            return host.count(Counter::Misdirected);
        }
        let (init, attributes) = (&self.init, &mut self.attributes);
        let mut context = QpContext {
            host,
            init,
            attributes,
            now,
        };
        match arrival.header.body {
            Body::Congestion => {
                host.count(Counter::Congestion);
                self.requester.slow_down();
            }
            Body::Probe => self.peer.take_probe(arrival.header.psn),
            Body::ProbeAnswer => self.peer.take_probe_answer(arrival.header.psn, now),
            body if body.is_response() => self.requester.receive(&mut context, arrival),
            _ => self
                .responder
                .receive(&mut context, &mut self.peer, arrival),
        }
    }

    fn deadline_after_intake(&mut self, host: &impl Host, now: Instant) -> Instant {
        let state = self.state();
        let stirred = self.requester.take_stirred()
            // After the last answer there is nothing to send, and no time-out to set.
            && (state != State::ReadyToSend
                || !self.requester.is_idle()
                || host.peek_send(0, &mut []));
        if stirred {
            host.count(Counter::AckDeferred);
        }
        if stirred || state == State::Error || self.peer.has_work() {
            return now;
        }
        let due = self.responder.deadline(&self.peer, now);
        due.min(self.requester.room_expires())
    }

    /// Sends what is due, and completes what is finished. Returns when it must run again at the
    /// latest; that is in the past if it has more to do now.
    pub fn run(&mut self, host: &impl Host, link: &mut impl Transmit, now: Instant) -> Instant {
        let (init, attributes) = (&self.init, &mut self.attributes);
        let context = &mut QpContext {
            host,
            init,
            attributes,
            now,
        };
        let mut next = Instant::NEVER;
        if context.attributes.state.receives() {
            let mut tx = TxBudget::new(link, &mut self.pressure, &mut self.peer);
            let replies = self.requester.has_new_work(context);
            next = next.min(self.responder.run(context, &mut tx, replies));
            if matches!(
                context.attributes.state,
                State::ReadyToSend | State::SendDrain
            ) {
                // Each half has a budget of its own, so that neither starves the other.
                tx.renew();
                self.requester.run(context, &mut tx);
                next = next.min(self.requester.deadline(now));
            }
            next = next.min(tx.finish(context, self.requester.has_had_answers()));
        }
        let state = context.attributes.state;
        match state {
            State::SendDrain if context.attributes.report_drain && self.requester.is_idle() => {
                context.attributes.report_drain = false;
                host.raise(Event::Drained);
            }
            State::SendError if !self.requester.flush(context, BUDGET) => return Instant(0),
            State::Error => {
                let flushed = self.requester.flush(context, BUDGET) & self.responder.flush(context);
                if init.uses_srq && !core::mem::replace(&mut self.left_srq, true) {
                    host.raise(Event::LastReceive);
                }
                self.requester.expire_room(Instant::NEVER);
                return if flushed { Instant::NEVER } else { Instant(0) };
            }
            _ => {}
        }
        next.min(self.requester.expire_room(now))
    }

    /// Whether a request that was just posted can be left to the `run` that an answer will bring.
    /// That is so if at least so many `requests` are out, or any in a long stream of them.
    pub fn corks(&mut self, requests: u32) -> bool {
        self.state() == State::ReadyToSend && self.requester.corks(requests)
    }

    /// Sends the acknowledgement that is still owed, before the QP stops.
    pub fn settle(&mut self, host: &impl Host, link: &mut impl Transmit, now: Instant) {
        let (init, attributes) = (&self.init, &mut self.attributes);
        if attributes.state.receives() {
            let context = &mut QpContext {
                host,
                init,
                attributes,
                now,
            };
            let mut tx = TxBudget::new(link, &mut self.pressure, &mut self.peer);
            self.responder.release_ack();
            self.responder.run(context, &mut tx, false);
            tx.finish(context, false);
        }
    }
}
