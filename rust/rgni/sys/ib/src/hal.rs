// SPDX-License-Identifier: GPL-2.0

//! The kernel's [`Hal`].

mod memory;
mod options;
mod qp_table;
mod queues;
pub(crate) mod srq_account;
mod wr_table;

pub use options::HalOptions;

use crate::{
    client::IbClient,
    cm::Origin,
    cq::BATCH,
    device::{Mtu, Pd},
    dma::DmaRange,
    error::{engine_error, OpenError},
    event_mask::{EventBit, EventMask, Wake, Waker},
    interface::{IbPort, MtuGauge},
    mailbox::Label,
    platform::{ClientPayload, DmaBuffer, Hooks, Kernel},
    qp::Agreement,
    registry::Subscription,
    routes::{RouteState, Routes},
    sender::Sender,
    words::{DmaWords, MappedWords},
};
use kernel::{
    alloc::{flags::GFP_KERNEL, KBox},
    sync::{atomic::Full, Arc},
};
use queues::Queues;
use rgni_hal::{
    Address, Atomicity, Connection, Datagram, Destination, Direction, Hal, HalEvent, Limits,
    MappingId, MrId, NewQp, QpId, Remote, Work,
};
use rgni_mad::MadPacket;
use rgni_util::{Error, Result, Unaccepted};

/// QP numbers and PSNs have 24 bits.
const MASK_24: u32 = 0xff_ffff;

/// What the CQ needs next.
#[derive(Clone, Copy)]
enum Need {
    Poll,
    Arm,
    Interrupt,
}

struct HalState<T> {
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
    _client: IbClient,
}

/// A share of a port of a verbs device.
///
/// [`Hal::poll`] arms the CQ before it returns `None`, so the owner may
/// then sleep until its waker is called.
pub struct Verbs<H: Hooks>(KBox<HalState<H::Token>>);

impl<H: Hooks> Verbs<H> {
    pub(crate) fn open(
        client: &IbClient,
        options: &HalOptions,
        words: Option<Arc<DmaWords>>,
        waker: Waker,
    ) -> Result<Self, OpenError> {
        options.check()?;
        let interface = options.interface;
        let found = IbPort::find(client, interface)?;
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
        let event_mask = EventMask::new(waker)?;
        let subscription = Subscription::new(client, label, event_mask.clone())?;
        let gauge = MtuGauge::new(&device, number, interface.ifindex)?;
        let mtu = gauge.read(&device)?;
        let pd = Pd::new(device)?;
        let words = words.map(|it| MappedWords::new(&pd, it)).transpose()?;
        let state = HalState {
            queues: Queues::new(&pd, (number, node), options, words, &event_mask)?,
            routes: Routes::new(origin, pd.clone(), event_mask.clone()),
            sender: Sender::new(pd, event_mask),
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

impl<T> HalState<T> {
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

    fn send(&mut self, mad: MadPacket) -> Result {
        (self.sender).send(&mut self.routes, mad, &mut self.queues.batch)
    }

    fn send_optional(&mut self, mad: MadPacket) -> Result {
        (self.sender).send_optional(&mut self.routes, mad, &mut self.queues.batch)
    }

    fn take_events(&mut self) {
        let raised = self.queues.cq.event_mask().take();
        if !raised.any() {
            return;
        }
        if raised.has(EventBit::Completion) {
            self.need = Need::Poll;
        }
        if raised.has(EventBit::NewQp) {
            // A completion says more about the cause than an event does.
            self.queues.reap_all();
            self.queues.wr_table.qp_table.collect_failures();
        }
        if raised.has(EventBit::Port) {
            self.mtu = None;
            self.routes.forget();
        }
        if raised.has(EventBit::Route) {
            self.routes.collect();
        }
        self.fatal |= raised.has(EventBit::Fatal);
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

    fn poll(&mut self) -> Option<HalEvent<DmaBuffer>> {
        if let Some(event) = self.queues.wr_table.report() {
            return Some(event);
        }
        self.take_events();
        if core::mem::take(&mut self.fatal) {
            return Some(HalEvent::Fatal);
        }
        if let Some(address) = self.next_route() {
            return Some(HalEvent::Route(address));
        }
        // A driver that keeps claiming completions and has none must not hold the thread.
        for _ in 0..BATCH {
            if let Some(event) = self.queues.wr_table.report() {
                return Some(event);
            }
            if let Some((qp_id, failure)) = self.queues.wr_table.qp_table.next_broken() {
                return Some(HalEvent::Broken(qp_id, failure));
            }
            self.need = match self.need {
                Need::Poll if self.queues.reap() < BATCH => Need::Arm,
                Need::Arm if self.queues.cq.arm() => Need::Interrupt,
                Need::Poll | Need::Arm => Need::Poll,
                Need::Interrupt => return None,
            };
        }
        self.queues.cq.event_mask().wake();
        None
    }
}

impl<H: Hooks> Hal for Verbs<H> {
    type Platform = Kernel<H>;

    fn limits(&self) -> Limits {
        self.0.queues.limits
    }

    fn send_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        let mad = MadPacket::connection(self.0.label().destination, to, payload);
        self.0.send(mad.ok_or(Error::InvalidArgument)?)
    }

    fn send_optional_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        let mad = MadPacket::connection(self.0.label().destination, to, payload);
        self.0.send_optional(mad.ok_or(Error::InvalidArgument)?)
    }

    fn receive_datagram(&mut self) -> Option<Datagram> {
        self.0.subscription.receive()
    }

    fn create_qp(&mut self) -> Result<NewQp> {
        let mtu = self.0.mtu()?.bytes();
        let (id, number) = self.0.queues.create()?;
        Ok(NewQp { id, number, mtu })
    }

    fn connect(&mut self, qp_id: QpId, connection: &Connection) -> Result {
        let HalState { queues, routes, .. } = &mut *self.0;
        let slot = queues.wr_table.qp_table.get(qp_id).ok_or(Error::NoMatch)?;
        if slot.reads.is_some() {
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
            RouteState::Known(path) => return queues.connect(qp_id, path, &peer),
            RouteState::Searching(waiting) => waiting.connection = true,
            RouteState::Unreachable => {}
        }
        Err(Error::NotYet)
    }

    fn destroy_qp(&mut self, qp_id: QpId) {
        self.0.queues.stop(qp_id);
        self.0.queues.wr_table.qp_table.remove(qp_id);
    }

    fn post_receive(&mut self, buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        self.0.queues.post_receive(buffer)
    }

    fn map(
        &mut self,
        payload: ClientPayload<H::Token>,
        offset: u32,
        len: u32,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<ClientPayload<H::Token>>> {
        let range = DmaRange {
            offset,
            len,
            fragments: self.limits().fragments,
        };
        self.0.queues.wr_table.memory.map(payload, range, direction)
    }

    fn sge_len(&self, mapping: MappingId, sge: u32) -> Option<u32> {
        self.0.queues.wr_table.memory.sge_len(mapping, sge)
    }

    fn unmap(&mut self, mapping: MappingId) -> Result<ClientPayload<H::Token>> {
        self.0.queues.wr_table.memory.unmap(mapping)
    }

    fn create_mr(&mut self) -> Result<MrId> {
        let pages = self.limits().mr_pages;
        self.0.queues.wr_table.memory.create_mr(pages)
    }

    fn bind_mr(&mut self, mr_id: MrId, mapping: MappingId) -> Result<Remote> {
        self.0.queues.wr_table.memory.bind(mr_id, mapping)
    }

    fn bind_words(&mut self, mr_id: MrId) -> Result<Remote> {
        if self.limits().atomics == Atomicity::None {
            return Err(Error::InvalidState);
        }
        self.0.queues.wr_table.memory.bind_words(mr_id)
    }

    fn swap_word(&self, index: u32, expected: u64, new: u64) -> Option<u64> {
        let words = self.0.queues.wr_table.memory.words();
        let word = words
            .get(index as usize)
            .filter(|_| self.limits().atomics != Atomicity::Device)?;
        let (Ok(old) | Err(old)) = word.cmpxchg(expected, new, Full);
        Some(old)
    }

    fn destroy_mr(&mut self, mr_id: MrId) -> Result {
        self.0.queues.wr_table.memory.destroy_mr(mr_id)
    }

    fn post(
        &mut self,
        qp_id: QpId,
        token: u64,
        work: Work<DmaBuffer>,
    ) -> Result<(), Unaccepted<Work<DmaBuffer>>> {
        self.0.queues.post(qp_id, token, work)
    }

    fn ring(&mut self, qp_id: QpId) {
        self.0.queues.ring(qp_id);
    }

    fn poll(&mut self) -> Option<HalEvent<DmaBuffer>> {
        self.0.poll()
    }
}
