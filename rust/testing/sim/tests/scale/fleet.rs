// SPDX-License-Identifier: GPL-2.0

//! Drives many transports of one shard each, at a cost that does not depend on their number.

use crate::mail::Mail;
use rgni_hal::{Address, Destination, Limits, Waiter};
use rgni_sim::{host, Network, Pages, Sim, SimHal, ROOMY};
use rgni_transport::handshake::Keys;
use rgni_transport::{BulkOp, Cause, Notice, Outcome, SendRequest, Transport, TransportSettings};
use rgni_transport::{
    Capabilities, Counters, Dialect, Incoming, SendOptions, TransportConfig, TransportEvent,
};
use rgni_util::{Instant, Random, Span};
use std::collections::BTreeSet;
use std::ops::Range;

const FIRST_ADDRESS: u32 = 0x0a00_0001;

// The defaults of kgnilnd's parameters. `TransportSettings::default` has the others.
pub(crate) const FMA_CQ_SIZE: u32 = 32768;
const NWILDCARD: u32 = 64;
const PEER_CREDITS: u16 = 16;
const MAX_IMMEDIATE: u32 = 8192;
const LOOPS: usize = 100;

/// The most receives of a shared queue, as on rroce.
const DEVICE_RECEIVES: u32 = 32767;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) clients: usize,
    pub(crate) servers: usize,
    /// The datagrams that a node handles in a second.
    pub(crate) datagram_rate: u64,
    /// The servers' `fma_cq_size`.
    pub(crate) queue_entries: u32,
    /// A client whose first connection takes too long sends again once it stands, as Lustre does.
    pub(crate) resends: bool,
}

impl Layout {
    pub(crate) fn new(clients: usize, servers: usize) -> Self {
        let fits = clients < FMA_CQ_SIZE as usize / 4 - 2;
        Self {
            clients,
            servers,
            datagram_rate: 10_000,
            queue_entries: FMA_CQ_SIZE * if fits { 1 } else { 2 },
            resends: false,
        }
    }

    pub(crate) fn connections(&self) -> usize {
        self.clients * self.servers
    }
}

/// Divides a CQ as the kernel's back end does.
fn limits(queue_entries: u32) -> Limits {
    let work = queue_entries / 4;
    Limits {
        send_depth: 127,
        work,
        receives: (queue_entries - work).min(DEVICE_RECEIVES),
        words: 0,
        ..ROOMY
    }
}

fn address(node: usize) -> Address {
    Address(FIRST_ADDRESS + node as u32)
}

fn node_at(address: Address) -> usize {
    (address.0 - FIRST_ADDRESS) as usize
}

/// Sends a message that completes once its receiver has it.
fn submit(transport: &mut Transport<SimHal>, mail: &Mail, payload: Pages, now: Instant) {
    let (to, header) = mail.envelope(&payload);
    let request = SendRequest {
        peer: address(to),
        verb: BulkOp::Put,
        header: &header,
        options: SendOptions {
            confirm: true,
            ..SendOptions::default()
        },
    };
    assert!(transport.submit(&request, payload, now).is_ok());
}

#[derive(Default)]
pub(crate) struct Node {
    transport: Option<Box<Transport<SimHal>>>,
    deadline: Instant,
    /// Messages that got no answer in time, and wait for the news that their server is up.
    postponed: Vec<Pages>,
    /// What its engines have allocated: now, without peers, and at most.
    pub(crate) bytes: usize,
    pub(crate) bytes_at_boot: usize,
    pub(crate) most_bytes: usize,
}

/// The servers come first among the nodes.
pub(crate) struct Fleet {
    pub(crate) layout: Layout,
    pub(crate) network: Network,
    pub(crate) nodes: Vec<Node>,
    pub(crate) mail: Mail,
    /// The rounds of workers that only a deadline caused.
    pub(crate) timer_wake_ups: u64,
    deadlines: BTreeSet<(Instant, usize)>,
    random: Random,
}

impl Fleet {
    pub(crate) fn new(layout: Layout) -> Self {
        let count = layout.servers + layout.clients;
        let mut fleet = Self {
            layout,
            network: Network::new(0),
            nodes: (0..count).map(|_| Node::default()).collect(),
            mail: Mail::default(),
            timer_wake_ups: 0,
            deadlines: BTreeSet::new(),
            random: Random::new(1),
        };
        (0..count).for_each(|node| fleet.boot(node));
        fleet
    }

    pub(crate) fn servers(&self) -> Range<usize> {
        0..self.layout.servers
    }

    pub(crate) fn clients(&self) -> Range<usize> {
        self.layout.servers..self.nodes.len()
    }

    pub(crate) fn transport(&self, node: usize) -> &Transport<SimHal> {
        self.nodes[node].transport.as_ref().expect("it is down")
    }

    /// The sums over all nodes that are up.
    pub(crate) fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        let transports = self.nodes.iter().flat_map(|node| &node.transport);
        transports.for_each(|transport| sum.merge(transport.counters()));
        sum
    }

    pub(crate) fn boot(&mut self, node: usize) {
        let (address, service) = (address(node), 1);
        let entries = match self.servers().contains(&node) {
            true => self.layout.queue_entries,
            false => FMA_CQ_SIZE,
        };
        self.network.add_port(address, limits(entries), 4096);
        let time = Span(Span::secs(1).0 / self.layout.datagram_rate);
        self.network.set_datagram_time(address, time);
        let config = TransportConfig {
            local: Destination { address, service },
            keys: Keys { cookie: 1, pkey: 0 },
            incarnation: self.random.nonce(),
            dialect: Dialect::CURRENT,
            max_immediate: MAX_IMMEDIATE,
            transfers: PEER_CREDITS,
            handshakes: NWILDCARD,
            atomics: Capabilities::default(),
        };
        let (hal, before) = (self.network.open(config.local), host::memory().bytes);
        let transport = Transport::new(config, TransportSettings::default()).unwrap();
        self.nodes[node].transport = Some(Box::new(transport));
        self.nodes[node].bytes = host::memory().bytes - before;
        self.call(node, |transport, _, now| {
            transport.attach(hal, now).unwrap()
        });
        self.nodes[node].bytes_at_boot = self.nodes[node].bytes;
    }

    /// Stops a node without a word to anybody.
    pub(crate) fn crash(&mut self, node: usize) {
        let dead = std::mem::take(&mut self.nodes[node]);
        self.deadlines.remove(&(dead.deadline, node));
    }

    /// Gives a node work and lets it transmit. All that is allocated meanwhile is that node's.
    pub(crate) fn call(
        &mut self,
        node: usize,
        call: impl FnOnce(&mut Transport<SimHal>, &mut Mail, Instant),
    ) {
        let (now, before) = (self.network.now(), host::memory().bytes);
        let state = &mut self.nodes[node];
        let transport = state.transport.as_mut().expect("it is down");
        call(transport, &mut self.mail, now);
        transport.transmit(now);
        state.bytes = state.bytes + host::memory().bytes - before;
        state.most_bytes = state.most_bytes.max(state.bytes);
        let deadline = transport.next_deadline();
        self.set_deadline(node, deadline);
    }

    fn set_deadline(&mut self, node: usize, deadline: Instant) {
        let old = std::mem::replace(&mut self.nodes[node].deadline, deadline);
        if old != deadline {
            self.deadlines.remove(&(old, node));
        }
        self.deadlines.insert((deadline, node));
    }

    /// Has a client send each of `servers` a message that completes once the server has it.
    pub(crate) fn send(&mut self, client: usize, servers: Range<usize>) {
        self.call(client, |transport, mail, now| {
            for server in servers {
                let payload = mail.write(client, server);
                submit(transport, mail, payload, now);
            }
        });
    }

    pub(crate) fn send_from_all(&mut self, servers: Range<usize>) {
        (self.clients()).for_each(|client| self.send(client, servers.clone()));
    }

    /// One round of a node's worker.
    fn serve(&mut self, node: usize) {
        let mut events: Vec<TransportEvent<Sim>> = Vec::new();
        let (mut drained, resends) = (true, self.layout.resends);
        let mut postponed = std::mem::take(&mut self.nodes[node].postponed);
        self.call(node, |transport, mail, now| {
            events.extend(std::iter::from_fn(|| transport.poll(now)).take(LOOPS));
            drained = events.len() < LOOPS;
            for event in events {
                match event {
                    TransportEvent::Delivery(delivery) => {
                        for message in delivery.messages() {
                            let Incoming::Immediate { header, .. } = message else {
                                panic!("nobody sent bulk");
                            };
                            mail.arrive(node_at(delivery.peer()), node, header);
                        }
                        transport.recycle(delivery);
                    }
                    TransportEvent::Completed(payload, Outcome::NotSent(Cause::Unreachable))
                        if resends =>
                    {
                        postponed.push(payload);
                    }
                    TransportEvent::Notice(peer, Notice::Up) => {
                        for payload in std::mem::take(&mut postponed) {
                            match mail.envelope(&payload).0 == node_at(peer) {
                                true => submit(transport, mail, payload, now),
                                false => postponed.push(payload),
                            }
                        }
                    }
                    TransportEvent::Completed(payload, outcome) => mail.complete(&payload, outcome),
                    TransportEvent::Notice(..) => {}
                    TransportEvent::DeviceFailed => panic!("the device of {node} failed"),
                }
            }
        });
        self.nodes[node].postponed = postponed;
        if !drained {
            self.set_deadline(node, Instant(0));
        }
    }

    pub(crate) fn run(&mut self, span: Span) {
        self.run_until(span, |_| false);
    }

    /// Runs until `done`, and tells how long that took, unless it was longer than `span`.
    pub(crate) fn run_until(
        &mut self,
        span: Span,
        mut done: impl FnMut(&Self) -> bool,
    ) -> Option<Span> {
        let start = self.network.now();
        let end = start.after(span);
        while !done(self) {
            let now = self.network.now();
            let &(deadline, node) = self.deadlines.first().expect("all nodes are down");
            if let Some(woken) = self.network.next_wake_up() {
                self.serve(node_at(woken.address));
            } else if deadline <= now {
                self.timer_wake_ups += u64::from(deadline > Instant(0));
                self.serve(node);
            } else if now < end {
                self.network.wait(deadline.min(end));
            } else {
                return None;
            }
        }
        Some(self.network.now().since(start))
    }

    /// Runs until every message has been delivered, and tells how long that took.
    #[track_caller]
    pub(crate) fn deliver_all(&mut self) -> Span {
        let took = self.run_until(Span::secs(120), |fleet| fleet.mail.unfinished() == 0);
        let failures = &self.mail.failures;
        assert_eq!(failures.first(), None, "{} failed", failures.len());
        took.expect("messages hang")
    }
}
