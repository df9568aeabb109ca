// SPDX-License-Identifier: GPL-2.0

//! The kernel's [`Hal`].

mod ledger;
mod memory;
mod options;
mod pairs;
mod queues;
pub(crate) mod stock;

pub use options::Options;

use crate::{
    client::Client,
    cm::Origin,
    cq::BATCH,
    device::{Mtu, Pd},
    dma::Range,
    error::{engine_error, OpenError},
    interface::{MtuGauge, Port},
    mailbox::Label,
    platform::{Buffer, Host, Kernel, Payload},
    qp::Agreement,
    registry::Subscription,
    routes::{Answer, Routes},
    sender::Sender,
    signals::{Signal, Signals, Wake, Waker},
    words::{MappedWords, Words},
};
use kernel::{
    alloc::{flags::GFP_KERNEL, KBox},
    sync::{atomic::Full, Arc},
};
use queues::Queues;
use rgni_hal::{
    Address, Atomicity, Connection, Datagram, Destination, Direction, Event, Hal, Limits,
    MappingId, QueuePair, QueuePairId, RegionId, Remote, Work,
};
use rgni_mad::Mad;
use rgni_util::{Error, Rejected, Result};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MASK_24: u32 = 0xff_ffff;

/// What the completion queue needs next.
#[derive(Clone, Copy)]
enum Need {
    Poll,
    Arm,
    Interrupt,
}

struct State<T> {
    queues: Queues<T>,
    routes: Routes,
    sender: Sender,
    subscription: Subscription,
    need: Need,
    gauge: MtuGauge,
    /// Forgotten when the port changes.
    mtu: Option<Mtu>,
    fatal: bool,
    // Dropped last, since the end of the registration waits for all that stands on a device.
    _client: Client,
}

/// A share of a port of a verbs device.
///
/// [`Hal::poll`] arms the completion queue before it returns `None`, so the owner may
/// then sleep until its waker is called.
pub struct Verbs<H: Host>(KBox<State<H::Token>>);

impl<H: Host> Verbs<H> {
    pub(crate) fn open(
        client: &Client,
        options: &Options,
        words: Option<Arc<Words>>,
        waker: Waker,
    ) -> Result<Self, OpenError> {
        options.check()?;
        let interface = options.interface;
        let found = Port::find(client, interface)?;
        let (port, number, node, device) = (found.key(), found.number, found.node, found.device);
        if let Some(pkey) = options.pkey {
            (device.pkey_index(number, pkey)).map_err(|_| OpenError::NoPartition(pkey))?;
        }
        let label = Label {
            port,
            ifindex: interface.ifindex,
            destination: Destination {
                address: interface.address,
                service: options.service,
            },
            shard: options.shard,
            shards: options.shards,
        };
        let origin = Origin {
            interface,
            port,
            tos: options.tos,
            service_level: options.service_level,
            pkey: options.pkey,
        };
        let signals = Signals::new(waker)?;
        let subscription = Subscription::new(client, label, signals.clone())?;
        let gauge = MtuGauge::new(&device, number, interface.ifindex)?;
        let mtu = gauge.read(&device)?;
        let pd = Pd::new(device)?;
        let words = words.map(|it| MappedWords::new(&pd, it)).transpose()?;
        let state = State {
            queues: Queues::new(&pd, (number, node), options, words, &signals)?,
            routes: Routes::new(origin, pd.clone(), signals.clone()),
            sender: Sender::new(pd, signals),
            subscription,
            need: Need::Arm,
            gauge,
            mtu: Some(mtu),
            fatal: false,
            _client: client.clone(),
        };
        Ok(Self(KBox::new(state, GFP_KERNEL)?))
    }
}

impl<T> State<T> {
    fn label(&self) -> &Label {
        &self.subscription.label
    }

    fn mtu(&mut self) -> Result<Mtu> {
        let device = self.queues.cq.pd().device();
        let mtu = match self.mtu {
            Some(mtu) => mtu,
            None => self.gauge.read(device).map_err(engine_error)?,
        };
        Ok(*self.mtu.insert(mtu))
    }

    fn send(&mut self, mad: Mad) -> Result {
        (self.sender).send(&mut self.routes, mad, &mut self.queues.batch)
    }

    fn send_optional(&mut self, mad: Mad) -> Result {
        (self.sender).send_optional(&mut self.routes, mad, &mut self.queues.batch)
    }

    fn take_signals(&mut self) {
        let raised = self.queues.cq.signals().take();
        if !raised.any() {
            return;
        }
        if raised.has(Signal::Completion) {
            self.need = Need::Poll;
        }
        if raised.has(Signal::QueuePair) {
            // A completion says more about the cause than an event does.
            self.queues.reap_all();
            self.queues.ledger.pairs.collect_failures();
        }
        if raised.has(Signal::Port) {
            self.mtu = None;
            self.routes.forget();
        }
        if raised.has(Signal::Route) {
            self.routes.collect();
        }
        self.fatal |= raised.has(Signal::Fatal);
    }

    /// Sends the datagrams that waited for a route, up to a peer that a connection waited for.
    fn next_route(&mut self) -> Option<Address> {
        loop {
            let (address, waiting) = self.routes.next_found()?;
            if let Some(mad) = waiting.mad {
                // It may be lost like any other.
                let _ = self.send(mad);
            }
            if waiting.connection {
                return Some(address);
            }
        }
    }

    fn poll(&mut self) -> Option<Event<Buffer>> {
        if let Some(event) = self.queues.ledger.report() {
            return Some(event);
        }
        self.take_signals();
        if core::mem::take(&mut self.fatal) {
            return Some(Event::Fatal);
        }
        if let Some(address) = self.next_route() {
            return Some(Event::Route(address));
        }
        // A driver that keeps claiming completions and has none must not hold the thread.
        for _ in 0..BATCH {
            if let Some(event) = self.queues.ledger.report() {
                return Some(event);
            }
            if let Some((queue_pair, failure)) = self.queues.ledger.pairs.next_broken() {
                return Some(Event::Broken(queue_pair, failure));
            }
            self.need = match self.need {
                Need::Poll if self.queues.reap() < BATCH => Need::Arm,
                Need::Arm if self.queues.cq.arm() => Need::Interrupt,
                Need::Poll | Need::Arm => Need::Poll,
                Need::Interrupt => return None,
            };
        }
        self.queues.cq.signals().wake();
        None
    }
}

impl<H: Host> Hal for Verbs<H> {
    type Platform = Kernel<H>;

    fn limits(&self) -> Limits {
        self.0.queues.limits
    }

    fn send_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        let mad = Mad::connection(self.0.label().destination, to, payload);
        self.0.send(mad.ok_or(Error::InvalidArgument)?)
    }

    fn send_optional_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        let mad = Mad::connection(self.0.label().destination, to, payload);
        self.0.send_optional(mad.ok_or(Error::InvalidArgument)?)
    }

    fn receive_datagram(&mut self) -> Option<Datagram> {
        self.0.subscription.receive()
    }

    fn create_queue_pair(&mut self) -> Result<QueuePair> {
        let mtu = self.0.mtu()?.bytes();
        let (id, number) = self.0.queues.create()?;
        Ok(QueuePair { id, number, mtu })
    }

    fn connect(&mut self, queue_pair: QueuePairId, connection: &Connection) -> Result {
        let State { queues, routes, .. } = &mut *self.0;
        let pair = queues.ledger.pairs.get(queue_pair).ok_or(Error::NoMatch)?;
        if pair.reads.is_some() {
            return Err(Error::InvalidState);
        }
        if connection.number > MASK_24 || connection.reads > queues.limits.reads {
            return Err(Error::InvalidArgument);
        }
        let peer = Agreement {
            number: connection.number,
            send_psn: connection.send_psn & MASK_24,
            receive_psn: connection.receive_psn & MASK_24,
            mtu: Mtu::from_bytes(connection.mtu).ok_or(Error::InvalidArgument)?,
            reads: connection.reads,
            atomics: queues.limits.words > 0 && queues.limits.atomics != Atomicity::None,
        };
        match routes.get(connection.peer)? {
            Answer::Known(path) => return queues.connect(queue_pair, path, &peer),
            Answer::Searching(waiting) => waiting.connection = true,
            Answer::Unreachable => {}
        }
        Err(Error::NotYet)
    }

    fn destroy_queue_pair(&mut self, queue_pair: QueuePairId) {
        self.0.queues.stop(queue_pair);
        self.0.queues.ledger.pairs.remove(queue_pair);
    }

    fn post_receive(&mut self, buffer: Buffer) -> Result<(), Rejected<Buffer>> {
        self.0.queues.post_receive(buffer)
    }

    fn map(
        &mut self,
        payload: Payload<H::Token>,
        offset: u32,
        len: u32,
        direction: Direction,
    ) -> Result<MappingId, Rejected<Payload<H::Token>>> {
        let range = Range {
            offset,
            len,
            fragments: self.limits().fragments,
        };
        self.0.queues.ledger.memory.map(payload, range, direction)
    }

    fn segment_len(&self, mapping: MappingId, segment: u32) -> Option<u32> {
        self.0.queues.ledger.memory.segment_len(mapping, segment)
    }

    fn unmap(&mut self, mapping: MappingId) -> Result<Payload<H::Token>> {
        self.0.queues.ledger.memory.unmap(mapping)
    }

    fn create_region(&mut self) -> Result<RegionId> {
        let pages = self.limits().region_pages;
        self.0.queues.ledger.memory.create_region(pages)
    }

    fn bind_region(&mut self, region: RegionId, mapping: MappingId) -> Result<Remote> {
        self.0.queues.ledger.memory.bind(region, mapping)
    }

    fn bind_words(&mut self, region: RegionId) -> Result<Remote> {
        if self.limits().atomics == Atomicity::None {
            return Err(Error::InvalidState);
        }
        self.0.queues.ledger.memory.bind_words(region)
    }

    fn swap_word(&self, index: u32, expected: u64, new: u64) -> Option<u64> {
        let words = self.0.queues.ledger.memory.words();
        let word = words
            .get(index as usize)
            .filter(|_| self.limits().atomics != Atomicity::Device)?;
        let (Ok(old) | Err(old)) = word.cmpxchg(expected, new, Full);
        Some(old)
    }

    fn destroy_region(&mut self, region: RegionId) -> Result {
        self.0.queues.ledger.memory.destroy_region(region)
    }

    fn post(
        &mut self,
        queue_pair: QueuePairId,
        token: u64,
        work: Work<Buffer>,
    ) -> Result<(), Rejected<Work<Buffer>>> {
        self.0.queues.post(queue_pair, token, work)
    }

    fn ring(&mut self, queue_pair: QueuePairId) {
        self.0.queues.ring(queue_pair);
    }

    fn poll(&mut self) -> Option<Event<Buffer>> {
        self.0.poll()
    }
}
