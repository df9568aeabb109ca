// SPDX-License-Identifier: GPL-2.0

//! Transports on a simulated network, each driven as its owner would: only when it is
//! woken, or its deadline has come.

use crate::ledger::{self, Answer, Ledger, Part, Plan};
use rgni_hal::{Address, Destination, Limits, Waiter};
use rgni_sim::{host, Network, Pages, Shape, Sim, SimHal, ROOMY};
use rgni_transport::handshake::Keys;
use rgni_transport::{AtomicRequest, Capabilities, HoldLimits};
use rgni_transport::{
    BulkTicket, Counters, Outcome, PeerSnapshot, SendRequest, Transport, TransportSettings,
};
use rgni_transport::{
    Delivery, Dialect, Incoming, Notice, Objects, PeerAction, TransportConfig, TransportEvent,
};
use rgni_util::{Error, Instant, Random, Span, Unaccepted};
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::FrameHeader;
use std::collections::VecDeque;

pub(crate) const A: usize = 0;
pub(crate) const B: usize = 1;
pub(crate) const C: usize = 2;

pub(crate) const TIMEOUT: Span = Span::secs(10);
pub(crate) const MAX_IMMEDIATE: u32 = 2048;
pub(crate) const KEYS: Keys = Keys {
    cookie: 7,
    pkey: 0x8001,
};
/// The payloads of atomics have tags from here on.
const FIRST_ATOMIC: u64 = 1 << 40;
const FIRST_ADDRESS: u32 = 0xc000_0201;
/// The events that one round takes.
const BUDGET: usize = 16;

pub(crate) fn address(node: usize) -> Address {
    Address(FIRST_ADDRESS + node as u32)
}

fn node_at(address: Address) -> usize {
    address.0.wrapping_sub(FIRST_ADDRESS) as usize
}

/// How a node is set up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) config: TransportConfig,
    pub(crate) settings: TransportSettings,
    pub(crate) limits: Limits,
    pub(crate) mtu: u16,
    /// The longest that its worker is busy after a round.
    pub(crate) lag: Span,
}

impl Setup {
    fn new(node: usize) -> Self {
        let (address, service) = (address(node), 1);
        Self {
            config: TransportConfig {
                local: Destination { address, service },
                keys: KEYS,
                incarnation: 0,
                dialect: Dialect::CURRENT,
                max_immediate: MAX_IMMEDIATE,
                transfers: 8,
                handshakes: 16,
                atomics: Capabilities::default(),
            },
            settings: TransportSettings {
                timeout: TIMEOUT,
                ..TransportSettings::default()
            },
            limits: ROOMY,
            mtu: 4096,
            lag: Span::ZERO,
        }
    }
}

pub(crate) struct Node {
    pub(crate) setup: Setup,
    transport: Option<Transport<SimHal>>,
    pub(crate) notices: Vec<(usize, Notice)>,
    /// Its worker does not run before this.
    pub(crate) busy_until: Instant,
    /// It keeps deliveries, and with them the senders' credits.
    pub(crate) hoard: Option<Vec<Delivery<Sim>>>,
    /// With these it holds each immediate message.
    pub(crate) hold_limits: Option<HoldLimits>,
    /// The senders of those, oldest first.
    pub(crate) held: VecDeque<Address>,
    /// Bulk requests, and when to answer them.
    pub(crate) tickets: Vec<(Instant, usize, BulkTicket)>,
    attach_at: Instant,
    woken: bool,
}

pub(crate) struct Cluster {
    pub(crate) network: Network,
    pub(crate) nodes: Vec<Node>,
    pub(crate) ledger: Ledger,
    /// How each atomic ended, once it has.
    pub(crate) atomics: Vec<Option<Outcome>>,
    pub(crate) random: Random,
    memory_at_start: usize,
}

impl Cluster {
    pub(crate) fn pair() -> Self {
        Self::new(0, 2, |_, _| {})
    }

    /// Two nodes with a session, and nothing under way.
    pub(crate) fn connected() -> Self {
        let mut cluster = Self::pair();
        cluster.ping(A, B);
        cluster.run(Span::millis(100));
        cluster
    }

    pub(crate) fn new(seed: u64, count: usize, mut adjust: impl FnMut(usize, &mut Setup)) -> Self {
        let nodes = (0..count).map(|node| {
            let mut setup = Setup::new(node);
            adjust(node, &mut setup);
            Node {
                setup,
                transport: None,
                notices: Vec::new(),
                busy_until: Instant(0),
                hoard: None,
                hold_limits: None,
                held: VecDeque::new(),
                tickets: Vec::new(),
                attach_at: Instant::NEVER,
                woken: false,
            }
        });
        let mut cluster = Self {
            network: Network::new(seed),
            nodes: nodes.collect(),
            ledger: Ledger::default(),
            atomics: Vec::new(),
            random: Random::new(seed.rotate_left(32) ^ 1),
            memory_at_start: host::memory().bytes,
        };
        (0..count).for_each(|node| cluster.boot(node));
        cluster
    }

    pub(crate) fn now(&self) -> Instant {
        self.network.now()
    }

    pub(crate) fn is_up(&self, node: usize) -> bool {
        self.nodes[node].transport.is_some()
    }

    pub(crate) fn transport(&mut self, node: usize) -> &mut Transport<SimHal> {
        self.nodes[node].transport.as_mut().expect("it is down")
    }

    /// Makes a call from outside the worker.
    pub(crate) fn call<T>(
        &mut self,
        node: usize,
        call: impl FnOnce(&mut Transport<SimHal>, Instant) -> T,
    ) -> T {
        let now = self.now();
        let result = call(self.transport(node), now);
        self.transport(node).transmit(now);
        result
    }

    pub(crate) fn boot(&mut self, node: usize) {
        let setup = &mut self.nodes[node].setup;
        setup.config.incarnation = self.random.nonce();
        self.network
            .add_port(address(node), setup.limits, setup.mtu);
        let transport = std::iter::repeat_with(|| Transport::new(setup.config, setup.settings))
            .find(|result| !matches!(result, Err(Error::NoMemory)));
        self.nodes[node].transport = Some(transport.unwrap().unwrap());
        self.attach(node);
    }

    /// Stops a node without a word to anybody.
    pub(crate) fn crash(&mut self, node: usize) {
        let (now, state) = (self.now(), &mut self.nodes[node]);
        (state.transport, state.hoard, state.attach_at) = (None, None, Instant::NEVER);
        state.tickets.clear();
        state.held.clear();
        self.ledger.crash(node);
        (0..self.nodes.len()).for_each(|peer| self.ledger.end_session(node, peer, now));
    }

    pub(crate) fn reboot(&mut self, node: usize) {
        self.crash(node);
        self.boot(node);
    }

    fn attach(&mut self, node: usize) {
        let hal = self.network.open(self.nodes[node].setup.config.local);
        self.nodes[node].attach_at = match self.call(node, |t, now| t.attach(hal, now)) {
            Ok(()) => Instant::NEVER,
            Err(_) => self.now().after(Span::millis(100)),
        };
    }

    /// Takes the device away for `span`.
    pub(crate) fn detach(&mut self, node: usize, span: Span) {
        self.call(node, Transport::detach);
        self.nodes[node].attach_at = self.now().after(span);
    }

    pub(crate) fn reset(&mut self, node: usize) {
        self.call(node, Transport::detach);
        self.attach(node);
    }

    pub(crate) fn set_link(&mut self, node: usize, up: bool) {
        self.network.set_link(address(node), up);
        self.call(node, |transport, now| transport.set_link(up, now));
    }

    pub(crate) fn configure(&mut self, node: usize, change: impl FnOnce(&mut TransportSettings)) {
        change(&mut self.nodes[node].setup.settings);
        let settings = self.nodes[node].setup.settings;
        self.call(node, |transport, now| transport.configure(settings, now));
    }

    pub(crate) fn control(
        &mut self,
        node: usize,
        peer: usize,
        command: PeerAction,
    ) -> Result<(), Error> {
        self.call(node, |t, now| t.control(Some(address(peer)), command, now))
    }

    pub(crate) fn quiesce(&mut self, node: usize, longest: Span) {
        self.call(node, |transport, now| transport.quiesce(longest, now));
    }

    pub(crate) fn peer(&mut self, node: usize, peer: usize) -> PeerSnapshot {
        let now = self.now();
        let info = self.transport(node).peer(address(peer), now);
        info.expect("no such peer")
    }

    pub(crate) fn try_send(&mut self, from: usize, to: usize, plan: Plan) -> Result<usize, Error> {
        let id = self.ledger.entries.len();
        let request = SendRequest {
            peer: address(to),
            verb: plan.verb,
            header: &ledger::header(id, &plan),
            options: plan.options,
        };
        let payload = ledger::payload(id, &plan, None);
        self.call(from, |transport, now| {
            transport.submit(&request, payload, now)
        })?;
        self.ledger.submit(from, to, plan, self.now());
        Ok(id)
    }

    pub(crate) fn send(&mut self, from: usize, to: usize, plan: Plan) -> usize {
        self.try_send(from, to, plan).unwrap()
    }

    pub(crate) fn try_post(
        &mut self,
        from: usize,
        request: &AtomicRequest,
    ) -> Result<usize, Error> {
        let id = self.atomics.len();
        let payload = Pages::new(FIRST_ATOMIC + id as u64, Shape::default(), &[]);
        self.call(from, |transport, now| {
            transport.post_atomic(request, payload, now)
        })?;
        self.atomics.push(None);
        Ok(id)
    }

    /// Runs until the message completes at its sender.
    #[track_caller]
    pub(crate) fn outcome(&mut self, id: usize) -> (Outcome, Span) {
        let part = |cluster: &Self| cluster.ledger.entries[id].initiator;
        self.run_until(Span::secs(600), |c| matches!(part(c), Part::Ended(..)));
        match part(self) {
            Part::Ended(outcome, took) => (outcome, took),
            part => panic!("{id} is {part:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn exchange(&mut self, from: usize, to: usize, plan: Plan) -> (Outcome, Span) {
        let id = self.send(from, to, plan);
        self.outcome(id)
    }

    /// Checks that a message gets through, and tells how long it took.
    #[track_caller]
    pub(crate) fn ping(&mut self, from: usize, to: usize) -> Span {
        let (outcome, took) = self.exchange(from, to, Plan::ping());
        assert_eq!(outcome, Outcome::Delivered(16), "from {from} to {to}");
        took
    }

    /// Sends small and large messages of both verbs, both ways.
    pub(crate) fn load(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            for plan in [
                Plan::put(100),
                Plan::put(40_000),
                Plan::ping(),
                Plan::get(30_000),
            ] {
                self.send(from, to, plan);
            }
        }
    }

    pub(crate) fn run(&mut self, span: Span) {
        self.run_until(span, |_| false);
    }

    /// Runs for `span` or until `done`, and tells whether that came true.
    pub(crate) fn run_until(
        &mut self,
        span: Span,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = self.now().after(span);
        let (mut instant, mut rounds) = (self.now(), 0);
        while !done(self) {
            let now = self.now();
            let mut next = end;
            for node in 0..self.nodes.len() {
                let due = self.due(node);
                if due <= now {
                    rounds = if instant == now { rounds + 1 } else { 0 };
                    instant = now;
                    assert!(rounds < 10_000, "node {node} spins");
                    self.serve(node);
                }
                next = next.min(due);
            }
            if next > now {
                self.network.wait(next);
            } else if now >= end {
                return done(self);
            }
        }
        true
    }

    fn due(&mut self, node: usize) -> Instant {
        let state = &mut self.nodes[node];
        let Some(transport) = &state.transport else {
            return Instant::NEVER;
        };
        state.woken |= self.network.take_wake_up(state.setup.config.local);
        let answers = state.tickets.iter().map(|(when, ..)| *when);
        let due = answers.fold(transport.next_deadline().min(state.attach_at), Instant::min);
        state
            .busy_until
            .max(if state.woken { Instant(0) } else { due })
    }

    /// One round of a node's worker.
    fn serve(&mut self, node: usize) {
        let now = self.now();
        if self.nodes[node].attach_at <= now {
            self.attach(node);
        }
        let transport = self.transport(node);
        let events = Vec::from_iter(std::iter::from_fn(|| transport.poll(now)).take(BUDGET));
        self.nodes[node].woken = events.len() == BUDGET;
        for event in events {
            match event {
                TransportEvent::Delivery(delivery) => self.deliver(node, delivery),
                TransportEvent::Completed(payload, outcome) if payload.tag >= FIRST_ATOMIC => {
                    let ending = &mut self.atomics[(payload.tag - FIRST_ATOMIC) as usize];
                    assert_eq!(ending.replace(outcome), None, "an atomic ended twice");
                }
                TransportEvent::Completed(payload, outcome) => {
                    self.ledger.complete(payload, outcome, now)
                }
                TransportEvent::Notice(peer, notice) => {
                    if matches!(notice, Notice::Down(_) | Notice::Closed(_)) {
                        self.ledger.end_session(node, node_at(peer), now);
                    }
                    self.nodes[node].notices.push((node_at(peer), notice));
                }
                TransportEvent::DeviceFailed => self.detach(node, Span::millis(1)),
            }
        }
        let tickets = std::mem::take(&mut self.nodes[node].tickets);
        for (when, id, ticket) in tickets {
            match when <= now {
                true => self.answer(node, id, ticket),
                false => self.nodes[node].tickets.push((when, id, ticket)),
            }
        }
        self.transport(node).transmit(now);
        let state = &mut self.nodes[node];
        state.busy_until = now.after(Span(self.random.below(state.setup.lag.0)));
    }

    fn deliver(&mut self, node: usize, delivery: Delivery<Sim>) {
        let (path, now) = ((node_at(delivery.peer()), node), self.now());
        for message in delivery.messages() {
            match message {
                Incoming::Immediate { .. } if self.ledger.garbled => {}
                Incoming::Bulk { header, ticket, .. } if self.ledger.garbled => {
                    let id = self.ledger.guess(node, header);
                    self.nodes[node]
                        .tickets
                        .extend(id.map(|id| (now, id, ticket)));
                }
                Incoming::Immediate { header, data } => {
                    self.ledger.arrive(path, header, Some(data));
                    if let Some(limits) = self.nodes[node].hold_limits {
                        let peer = delivery.peer();
                        if self.transport(node).hold(peer, limits, now).is_ok() {
                            self.nodes[node].held.push_back(peer);
                        }
                    }
                }
                Incoming::Bulk {
                    header,
                    verb,
                    len,
                    ticket,
                } => {
                    let id = self.ledger.arrive(path, header, None);
                    let plan = self.ledger.entries[id].plan;
                    assert_eq!((verb, len), (plan.verb, plan.len));
                    let when = match plan.answer {
                        Answer::Ignore => Instant::NEVER,
                        _ => now.after(plan.answer_after),
                    };
                    self.nodes[node].tickets.push((when, id, ticket));
                }
            }
        }
        match &mut self.nodes[node].hoard {
            Some(hoard) => hoard.push(delivery),
            None => self.transport(node).recycle(delivery),
        }
    }

    fn answer(&mut self, node: usize, id: usize, ticket: BulkTicket) {
        let (plan, now) = (self.ledger.entries[id].plan, self.now());
        if let Answer::Accept(len) = plan.answer {
            let payload = ledger::payload(id, &plan, Some(len));
            match self.transport(node).accept(ticket, payload, now) {
                Ok(()) => self.ledger.accept(id, now),
                Err(Unaccepted(Error::NoMatch, _)) => {}
                Err(Unaccepted(error, _)) => {
                    assert_eq!(error, Error::InvalidArgument);
                    assert!(len > plan.len || self.ledger.garbled);
                    self.ledger.entries[id].refused = true;
                }
            }
        } else {
            self.transport(node).refuse(ticket, now);
            self.ledger.entries[id].refused = true;
        }
    }

    /// Lets `change` alter each frame on the wire, given its sender.
    pub(crate) fn rewrite_frames(&self, mut change: impl FnMut(usize, &mut [u8]) + 'static) {
        self.network.on_send(move |from, message| {
            let frame = &mut message[CreditHeader::SIZE..];
            if !frame.is_empty() {
                change(node_at(from), frame);
            }
        });
    }

    /// Likewise each header, in a way that no checksum gives away.
    pub(crate) fn rewrite_headers(
        &self,
        mut change: impl FnMut(usize, &mut FrameHeader) + 'static,
    ) {
        self.rewrite_frames(move |from, frame| {
            let mut header = FrameHeader::parse(frame).unwrap();
            change(from, &mut header);
            header.checksum = 0;
            header.emit(frame).unwrap();
        });
    }

    pub(crate) fn counters(&mut self, node: usize) -> Counters {
        *self.transport(node).counters()
    }

    /// Lets go of the oldest held messages.
    pub(crate) fn release(&mut self, node: usize, most: usize) {
        let held = &mut self.nodes[node].held;
        for peer in Vec::from_iter(held.drain(..most.min(held.len()))) {
            self.call(node, |it, now| it.release(peer, now)).unwrap();
        }
    }

    pub(crate) fn release_hoard(&mut self, node: usize) {
        for delivery in self.nodes[node].hoard.take().into_iter().flatten().rev() {
            self.call(node, |transport, _| transport.recycle(delivery));
        }
    }

    fn dump(&mut self) {
        let now = self.now();
        for Node {
            setup, transport, ..
        } in &mut self.nodes
        {
            let Some(transport) = transport else {
                continue;
            };
            println!("at {now:?}: {setup:?}\n  {:?}", transport.counters());
            let mut cursor = 0;
            while let Some(peer) = transport.next_peer(&mut cursor, now) {
                println!("  {peer:?}");
            }
        }
    }

    /// Runs until every payload is back.
    #[track_caller]
    pub(crate) fn drain(&mut self, span: Span) {
        if !self.run_until(span, |cluster| cluster.ledger.waiting == 0) {
            self.dump();

            self.ledger.audit(Span(u64::MAX));
        }
    }

    #[track_caller]
    pub(crate) fn assert_no_failure(&self) {
        if let Some(failure) = self.ledger.failures().next() {
            panic!("a message failed: {failure:?}");
        }
    }

    pub(crate) fn saw(&self, node: usize, wanted: impl Fn(Notice) -> bool) -> usize {
        let notices = self.nodes[node].notices.iter();
        notices.filter(|(_, notice)| wanted(*notice)).count()
    }

    /// Checks that a cluster without traffic soon holds only its links, with no credit missing.
    #[track_caller]
    pub(crate) fn check_idle(&mut self) {
        let count = self.nodes.len();
        let is_idle = |cluster: &mut Self, node| {
            let objects = cluster.transport(node).objects();
            let held = objects.operations + objects.frames + objects.regions + objects.rdmas;
            held == 0 && objects.endpoints == objects.sessions
        };
        // A keepalive may be under way at any one moment.
        let settled = (0..100).any(|_| {
            self.run(Span::millis(110));
            (0..count).all(|node| is_idle(self, node) && self.credits_add_up(node))
        });
        let objects = Vec::from_iter((0..count).map(|node| self.transport(node).objects()));
        assert!(settled, "objects or credits are astray: {objects:#?}");
    }

    fn credits_add_up(&mut self, node: usize) -> bool {
        let (now, mut cursor, mut windows) = (self.now(), 0, 0);
        while let Some(ours) = self.transport(node).next_peer(&mut cursor, now) {
            let theirs = self
                .transport(node_at(ours.address))
                .peer(address(node), now);
            let credits = theirs.map_or(0, |theirs| theirs.credits);
            // A receiver keeps credits to itself only while the sender has as many.
            if !(credits..=2 * credits).contains(&ours.window) {
                return false;
            }
            windows += u64::from(ours.window);
        }
        windows == self.transport(node).objects().receive_credits
    }

    /// Like [`Cluster::finish`], for a test in which no message may fail.
    #[track_caller]
    pub(crate) fn finish_clean(mut self) {
        self.drain(Span::secs(600));
        self.run(Span::secs(2));
        self.assert_no_failure();
        self.finish();
    }

    #[track_caller]
    pub(crate) fn finish(self) {
        self.finish_within(Span::secs(600));
    }

    /// Audits all messages, shuts down, and checks that nothing is left.
    #[track_caller]
    pub(crate) fn finish_within(mut self, bound: Span) {
        self.drain(bound);
        self.run(Span::secs(2));
        let up = Vec::from_iter((0..self.nodes.len()).filter(|node| self.is_up(*node)));
        for &node in &up {
            self.release_hoard(node);
            self.call(node, Transport::shutdown);
        }
        let finished = |c: &mut Self| up.iter().all(|node| c.transport(*node).is_finished());
        assert!(
            self.run_until(Span::millis(1100), finished),
            "shutdown hangs"
        );
        self.ledger.audit(bound);
        for &node in &up {
            let objects = self.transport(node).objects();
            assert_eq!(
                Objects {
                    peers: 0,
                    ..objects
                },
                Objects::default()
            );
        }
        let network = &self.network;
        assert_eq!(
            (network.qps(), network.mappings(), network.open_keys()),
            (0, 0, 0)
        );
        let overrun = network.stats().not_ready > 0 && !self.ledger.garbled;
        assert!(!overrun, "a receiver was overrun");
        assert_eq!(network.stats().local_errors, 0, "a key was out of step");
        self.nodes.clear();
        assert_eq!(host::memory().bytes, self.memory_at_start);
    }
}
