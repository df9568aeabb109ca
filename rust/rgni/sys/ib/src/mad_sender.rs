// SPDX-License-Identifier: GPL-2.0

//! Sends the MADs of all channels, from any address of the node.

#![forbid(unsafe_code)]

use crate::{
    channel,
    client::{IbClient, Watch},
    cm::Origin,
    cq::Batch,
    device::Pd,
    error::{kernel_error, OpenError},
    event_mask::{EventBit, EventMask, Waker},
    interface::{IbPort, NetAddress},
    registry,
    routes::Routes,
    sender::Sender,
};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{Arc, Mutex},
};
use rgni_base::{lock_class_name, time::now_us};
use rgni_hal::Address;
use rgni_mad::{MadKind, MadPacket, MadRecord, Place};
use rgni_util::{Instant, Span};

/// How long an outlet outlives its last send.
const LINGER: Span = Span::secs(20);

/// What sending from one address takes.
struct Outlet {
    address: Address,
    place: Place,
    /// The upper half of the transaction ids whose answers come to our agent.
    agent: u32,
    routes: Routes,
    sender: Sender,
    batch: KBox<Batch>,
    event_mask: Arc<EventMask>,
    closes: Instant,
}

impl Outlet {
    fn open(client: &IbClient, address: Address, waker: Waker) -> Result<Self, OpenError> {
        let interface = NetAddress::with_address(address)?;
        let port = IbPort::find(client, interface)?;
        let (key, place) = (port.key(), port.place());
        let origin = Origin {
            interface,
            port: key,
            tos: None,
            service_level: None,
            pkey: None,
        };
        let (pd, event_mask) = (Pd::new(port.device)?, EventMask::new(waker)?);
        Ok(Self {
            address,
            place,
            agent: registry::agent(key).ok_or(OpenError::NoDevice)?,
            routes: Routes::new(origin, pd.clone(), event_mask.clone()),
            sender: Sender::new(pd, event_mask.clone()),
            batch: Batch::new()?,
            event_mask,
            closes: Instant::NEVER,
        })
    }

    fn send(&mut self, mad: MadPacket) -> Result {
        let sent = self.sender.send(&mut self.routes, mad, &mut self.batch);
        sent.map_err(kernel_error)
    }

    /// Sends what waited for a route.
    fn catch_up(&mut self) {
        if self.event_mask.take().has(EventBit::Route) {
            self.routes.collect();
        }
        while let Some((_, waiting)) = self.routes.next_found() {
            // It may be lost like any other.
            let _ = waiting.mad.map(|mad| self.send(mad));
        }
    }
}

/// Its owner calls [`MadSender::tend`] whenever the waker is called. The removal of a device waits
/// for that.
#[pin_data]
pub struct MadSender {
    #[pin]
    outlets: Mutex<KVec<Outlet>>,
    watch: Watch,
    waker: Waker,
    client: IbClient,
}

impl MadSender {
    /// A sender that holds nothing of any device yet.
    pub fn new(client: &IbClient, waker: Waker) -> impl PinInit<Self, Error> + '_ {
        try_pin_init!(Self {
            outlets <- Mutex::new(KVec::new(), lock_class_name!(), static_lock_class!()),
            watch: client.watch(waker.clone())?,
            waker,
            client: client.clone(),
        })
    }

    /// Sends a MAD from its source address, once.
    ///
    /// With a `deadline`, it is a question that becomes an error record unless it is answered.
    pub fn send(&self, mut mad: MadPacket, deadline: Option<Instant>) -> Result {
        let (mut outlets, from) = (self.outlets.lock(), mad.datagram.from.address);
        self.follow_ports(&mut outlets);
        let opens = !outlets.iter().any(|outlet| outlet.address == from);
        if opens {
            let outlet = Outlet::open(&self.client, from, self.waker.clone())?;
            outlets.push(outlet, GFP_KERNEL)?;
        }
        let outlet = outlets.iter_mut().find(|outlet| outlet.address == from);
        let outlet = outlet.ok_or(ENODEV)?;
        outlet.closes = Instant(now_us()).after(LINGER);
        if opens || deadline.is_some() {
            self.waker.wake();
        }
        if mad.header.is_question() {
            let own = mad.header.tid() & u64::from(u32::MAX);
            mad.header = mad.header.with_tid((u64::from(outlet.agent) << 32) | own);
        }
        let Some(deadline) = deadline else {
            return outlet.send(mad);
        };
        let (kind, place) = (MadKind::External, outlet.place);
        channel::expect(MadRecord { kind, place, mad }, deadline).map_err(kernel_error)?;
        // From here a failure is told as a loss is, by the error record, and so only once.
        let _ = outlet.send(mad);
        Ok(())
    }

    /// Any change may be that of an outlet's port, and outlets are cheap to make again.
    fn follow_ports(&self, outlets: &mut KVec<Outlet>) {
        if self.watch.take_change() {
            outlets.clear();
        }
    }

    /// Does what is due, and returns when more may be.
    pub fn tend(&self) -> Instant {
        let (mut outlets, now) = (self.outlets.lock(), Instant(now_us()));
        self.follow_ports(&mut outlets);
        outlets.retain(|outlet| now < outlet.closes);
        outlets.iter_mut().for_each(Outlet::catch_up);
        let closings = outlets.iter().map(|outlet| outlet.closes);
        closings.fold(channel::expire(), Instant::min)
    }
}
