// SPDX-License-Identifier: GPL-2.0

//! Sends the MADs of all channels, from any address of the node.
//!
//! No data waits for these, so the caller's own thread runs the verbs.

use crate::{
    client::{IbClient, Watch},
    error::{kernel_error, OpenError},
    port::{IbPort, NetAddress},
    sender::{KernelRoutes, UdSender},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::{delay::fsleep, Delta},
};
use rgni_base::{
    time::now_us,
    waker::{EventMask, Waker},
};
use rgni_hal::{Address, Destination, Priority};
use rgni_ib::{Origin, Pd};
use rgni_mad::{envelope, MadHeader, MadKind, MadPacket, MadRecord, Place};
use rgni_util::{Instant, Span};

/// How long an outlet outlives its last send.
const LINGER: Span = Span::secs(20);
/// How often a port is sent a MAD of its own, and how far apart, before it counts as deaf.
const ECHO_TRIES: u32 = 50;
const ECHO_PAUSE: Delta = Delta::from_millis(20);
/// The further tries that may find no path. They outlast a look-up.
const PATH_TRIES: u32 = 150;

/// What sending from one address takes.
struct Outlet {
    address: Address,
    place: Place,
    /// The upper half of the transaction ids whose answers come to our agent.
    agent: u32,
    routes: Pin<KBox<Mutex<KernelRoutes>>>,
    sender: UdSender,
    events: Arc<EventMask>,
    closes: Instant,
}

impl Outlet {
    fn open(client: &IbClient, port: &IbPort, waker: Arc<Waker>) -> Result<Self, OpenError> {
        let address = port.interface.address;
        // A ping says little of the data's way unless it takes the same.
        let origin = match client.registry().options_on(address) {
            Some(options) => Origin {
                pkey: None,
                ..options.origin(port)
            },
            None => port.origin(),
        };
        let (pd, events) = (Pd::new(port.device.clone())?, EventMask::new(waker)?);
        Ok(Self {
            address,
            place: port.place(),
            agent: (client.registry().agent(port.place())).ok_or(OpenError::NoDevice)?,
            routes: KBox::pin_init(new_mutex!(KernelRoutes::default()), GFP_KERNEL)?,
            sender: UdSender::new(origin, pd, |_| (), events.clone()),
            events,
            closes: Instant::NEVER,
        })
    }

    fn send(&mut self, mad: MadPacket) -> Result {
        let queued = (self.routes.lock()).send(&mad, Priority::Normal, Instant(now_us()));
        queued.and_then(|()| self.drain()).map_err(kernel_error)
    }

    /// Does all that is due, and returns the first failure.
    fn drain(&mut self) -> rgni_util::Result {
        let (sender, routes) = (&mut self.sender, &*self.routes);
        let steps = core::iter::from_fn(|| sender.send(routes).or_else(|| sender.search(routes)));
        steps.fold(Ok(()), rgni_util::Result::and)
    }

    /// Sends what waited for a route.
    fn catch_up(&mut self) {
        self.sender.hear(self.events.take(), &self.routes);
        // It may be lost like any other.
        let _ = self.drain();
    }
}

/// What came of one try.
#[derive(Clone, Copy)]
pub(crate) enum Echo {
    Heard,
    Lost,
    /// Nothing was sent, which says nothing of the port.
    NoPath,
}

pub(crate) fn is_deaf(mut attempt: impl FnMut() -> Result<Echo>) -> Result<bool> {
    let (mut lost, mut unsent) = (0, 0);
    while lost < ECHO_TRIES && unsent < PATH_TRIES {
        match attempt()? {
            Echo::Heard => return Ok(false),
            Echo::Lost => lost += 1,
            Echo::NoPath => unsent += 1,
        }
    }
    Ok(lost == ECHO_TRIES)
}

/// Fails if a working port does not hear a MAD of our class that it sends to itself.
#[inline(never)]
pub(crate) fn check_class_passes(client: &IbClient, port: &IbPort) -> Result<(), OpenError> {
    let has_heard = || client.registry().has_heard(port.place());
    if has_heard() || !port.info().up {
        return Ok(());
    }
    let mut outlet = Outlet::open(client, port, Waker::shared()?)?;
    let (address, header) = (outlet.address, MadHeader::default());
    let header = (header.with_method(envelope::SEND)).with_attribute(envelope::PING);
    let own = Destination {
        address,
        service: 0,
    };
    let echo = MadPacket::new(header, own, own, &[]).ok_or(EINVAL)?;
    let deaf = is_deaf(|| {
        let has_path = outlet.routes.lock().peek(address).is_some();
        outlet.send(echo)?;
        fsleep(ECHO_PAUSE);
        outlet.catch_up();
        Ok(match (has_heard(), has_path) {
            (true, _) => Echo::Heard,
            (false, true) => Echo::Lost,
            (false, false) => Echo::NoPath,
        })
    })?;
    match deaf && port.info().up {
        true => Err(OpenError::Unsupported(
            "a way for a vendor's management datagrams, as mlx4 does with SR-IOV",
        )),
        false => Ok(()),
    }
}

/// Its owner calls [`MadSender::tend`] whenever the waker is woken. The removal of a device waits
/// for that.
#[pin_data]
pub struct MadSender {
    #[pin]
    outlets: Mutex<KVec<Outlet>>,
    watch: Watch,
    waker: Arc<Waker>,
    client: IbClient,
}

impl MadSender {
    /// A sender that holds nothing of any device yet.
    // Lockdep compares names by address, so the mutex's must not be copied into other crates.
    #[inline(never)]
    pub fn new(client: &IbClient, waker: Arc<Waker>) -> impl PinInit<Self, Error> + '_ {
        let outlets = new_mutex!(KVec::new());
        try_pin_init!(Self {
            outlets <- outlets,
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
            let port = IbPort::find(self.client.registry(), NetAddress::with_address(from)?)?;
            let outlet = Outlet::open(&self.client, &port, self.waker.clone())?;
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
        let (demux, question) = (
            &self.client.registry().demux,
            MadRecord { kind, place, mad },
        );
        (demux.with(|demux| demux.expect(question, deadline))).map_err(kernel_error)?;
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
        closings.fold(self.client.registry().demux.expire(), Instant::min)
    }
}
