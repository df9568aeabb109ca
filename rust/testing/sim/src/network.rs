// SPDX-License-Identifier: GPL-2.0

//! What a test can do to the network, and learn from it.

use crate::device::{Device, Words};
use crate::world::{Port, World};
use crate::{host, Dice, SimHal};
use rgni_hal::{Address, Atomicity, Datagram, Destination, Failure, Limits, Waiter};
use rgni_util::{Instant, Span};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The limits of a generous adapter.
pub const ROOMY: Limits = Limits {
    send_depth: 128,
    work: 4096,
    receives: 4096,
    window: u16::MAX,
    write_sges: 30,
    read_sges: 30,
    fragments: 257,
    mr_pages: 257,
    reads: 16,
    local_invalidate: true,
    atomics: Atomicity::Device,
    words: 64,
    node: None,
};

/// Limits that all but the lightest traffic runs into.
pub const SMALL: Limits = Limits {
    send_depth: 8,
    work: 16,
    receives: 32,
    window: u16::MAX,
    write_sges: 2,
    read_sges: 1,
    fragments: 6,
    mr_pages: 4,
    reads: 1,
    local_invalidate: true,
    atomics: Atomicity::Device,
    words: 64,
    node: None,
};

/// How the wire treats what it carries. Shares are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// The time from port to port.
    pub latency: Span,
    /// Lost requests of reliable connections.
    pub packet_loss: u32,
    /// Lost acknowledgements and read responses.
    pub answer_loss: u32,
    /// Lost datagrams.
    pub datagram_loss: u32,
    /// Datagrams that are sent twice.
    pub datagram_repeat: u32,
    /// The longest extra delay of a datagram, which lets others overtake it.
    pub datagram_delay: Span,
    /// The longest look-up of a route.
    pub route_delay: Span,
    /// The longest creation, change or destruction of a QP or an MR.
    pub verb_delay: Span,
    /// Mappings in which bounce buffers leave a gap.
    pub bounced: u32,
}

impl Weather {
    /// Nothing is lost.
    pub const FAIR: Self = Self {
        latency: Span(50),
        packet_loss: 0,
        answer_loss: 0,
        datagram_loss: 0,
        datagram_repeat: 0,
        datagram_delay: Span::ZERO,
        route_delay: Span::millis(1),
        verb_delay: Span(100),
        bounced: 0,
    };

    /// Much is lost, repeated or late, yet traffic gets through.
    pub const FOUL: Self = Self {
        packet_loss: 5,
        answer_loss: 5,
        datagram_loss: 20,
        datagram_repeat: 30,
        datagram_delay: Span::millis(300),
        route_delay: Span::millis(100),
        verb_delay: Span::millis(20),
        bounced: 20,
        ..Self::FAIR
    };
}

/// What has happened on all ports together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Sends posted.
    pub sends: u64,
    /// Writes posted.
    pub writes: u64,
    /// Reads posted.
    pub reads: u64,
    /// Atomic verbs posted.
    pub atomics: u64,
    /// Invalidations posted.
    pub local_invalidations: u64,
    /// Chains handed to a device.
    pub doorbells: u64,
    /// Packets of reliable connections.
    pub packets: u64,
    /// Datagrams sent.
    pub datagrams: u64,
    /// Datagrams that met a full queue.
    pub datagram_overflows: u64,
    /// Sends that found no receive buffer.
    pub not_ready: u64,
    /// QPs that gave up for want of an answer.
    pub retries_exhausted: u64,
    /// Requests refused for their key, range, access or size.
    pub remote_errors: u64,
    /// Registrations of an open MR, and invalidations of a key never registered.
    pub local_errors: u64,
    /// Calls that broke a rule.
    pub breaches: u64,
}

/// A handle on the simulated network. As a [`Waiter`] it moves the clock.
#[derive(Clone)]
pub struct Network(pub(crate) Rc<RefCell<World>>);

impl Network {
    /// A network without ports, in fair weather.
    pub fn new(seed: u64) -> Self {
        host::reseed(!seed);
        Self(Rc::new(RefCell::new(World::new(seed))))
    }

    /// Adds a port. Doing it again is a reboot: QP numbers start over.
    pub fn add_port(&self, address: Address, limits: Limits, mtu: u16) {
        let mut world = self.0.borrow_mut();
        let used = (world.ports.get(&address)).is_some_and(|port| !port.devices.is_empty());
        assert!(!used, "{address} is in use");
        let port = Port {
            limits,
            mtu,
            up: true,
            last_number: 1,
            busy_until: Instant(0),
            words: Words::new(vec![Cell::new(0); limits.words as usize]),
            datagram_time: Span::ZERO,
            devices: Vec::new(),
        };
        world.ports.insert(address, port);
    }

    /// Opens a back end.
    pub fn open(&self, local: Destination) -> SimHal {
        let mut world = self.0.borrow_mut();
        assert!(
            world.device_of(local).is_none(),
            "{local:?} is open already"
        );
        let (serial, woken) = (world.serial(), world.woken.clone());
        let port = world.port(local.address);
        let device = Device::new(local, port.limits, port.words.clone(), woken);
        let id = world.devices.insert(serial, device);
        world.port(local.address).devices.push(id);
        let network = self.clone();
        SimHal { network, id }
    }

    /// Makes each back end of a port take so long for a datagram, while the others queue up.
    pub fn set_datagram_time(&self, address: Address, time: Span) {
        self.0.borrow_mut().port(address).datagram_time = time;
    }

    /// The words that all back ends of a port open to atomics.
    pub fn words(&self, address: Address) -> Rc<Vec<Cell<u64>>> {
        self.0.borrow_mut().port(address).words.clone()
    }

    /// Lets a call that breaks a rule return its error, instead of failing the test.
    pub fn tolerate_breaches(&self) {
        self.0.borrow_mut().lenient = true;
    }

    /// Lets this port lie about its MTU and its reads. A request that does not fit the responder's
    /// view of such a path is refused, as by an adapter, instead of failing the test.
    pub fn distrust(&self, address: Address) {
        self.0.borrow_mut().distrusted = Some(address);
    }

    /// Changes the weather.
    pub fn set_weather(&self, weather: Weather) {
        self.0.borrow_mut().weather = weather;
    }

    /// Raises or drops the link of a port.
    pub fn set_link(&self, address: Address, up: bool) {
        self.0.borrow_mut().port(address).up = up;
    }

    /// Loses all that goes from one port to another, in that direction only.
    pub fn cut(&self, from: Address, to: Address) {
        self.0.borrow_mut().cuts.insert((from, to));
    }

    /// Loses all that goes between two ports.
    pub fn partition(&self, one: Address, other: Address) {
        self.cut(one, other);
        self.cut(other, one);
    }

    /// Mends all cuts.
    pub fn heal(&self) {
        self.0.borrow_mut().cuts.clear();
    }

    fn each_device(&self, address: Address, mut act: impl FnMut(&mut Device, bool)) {
        let world = &mut *self.0.borrow_mut();
        let ids = world.ports.get(&address).map(|port| port.devices.clone());
        for id in ids.unwrap_or_default() {
            let device = world.devices.get(id).expect("it is listed");
            act(device, world.random.chance(50));
        }
    }

    /// Puts the connected QPs of a port in the error state.
    pub fn break_qps(&self, address: Address) {
        self.each_device(address, |device, _| break_all(device));
    }

    /// Raises a fatal event on a port, and loses the completions that are queued.
    /// Half of the time the adapter carries on, so that peers notice nothing.
    pub fn fail_device(&self, address: Address) {
        self.each_device(address, |device, halts| {
            device.fail_fatally();
            if halts {
                break_all(device);
            }
        });
    }

    /// Makes a port look its routes up again.
    pub fn forget_routes(&self, address: Address) {
        self.each_device(address, |device, _| device.routes.clear());
    }

    /// Starts or stops keeping sent datagrams for [`Network::take_datagrams`].
    pub fn hold_datagrams(&self, hold: bool) {
        self.0.borrow_mut().held = hold.then(Vec::new);
    }

    /// The datagrams that were held since the last call.
    pub fn take_datagrams(&self) -> Vec<Datagram> {
        let held = &mut self.0.borrow_mut().held;
        held.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Makes a datagram arrive now.
    pub fn deliver(&self, datagram: Datagram) {
        self.0.borrow_mut().receive_datagram(datagram);
    }

    /// Lets `tamper` see and change each message on the wire, given its sender's address.
    pub fn on_send(&self, tamper: impl FnMut(Address, &mut [u8]) + 'static) {
        self.0.borrow_mut().tamper = Some(Box::new(tamper));
    }

    /// Whether a back end has had news since the last call.
    pub fn take_wake_up(&self, local: Destination) -> bool {
        let world = self.0.borrow();
        let mut woken = world.woken.borrow_mut();
        woken.remove(&(local.address, local.service))
    }

    /// Any back end for which [`Network::take_wake_up`] is true, and is so no more.
    pub fn next_wake_up(&self) -> Option<Destination> {
        let (address, service) = self.0.borrow().woken.borrow_mut().pop_first()?;
        Some(Destination { address, service })
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        self.0.borrow().stats
    }

    fn total(&self, count: impl Fn(&Device) -> usize) -> usize {
        let devices = &self.0.borrow().devices;
        devices.iter().map(|(_, device)| count(device)).sum()
    }

    /// The QPs that exist.
    pub fn qps(&self) -> usize {
        self.total(|device| device.qps.iter().count())
    }

    /// The mappings that exist.
    pub fn mappings(&self) -> usize {
        self.total(|device| device.mappings.iter().count())
    }

    /// The MRs that exist, bound or not.
    pub fn regions(&self) -> usize {
        self.total(|device| device.regions.iter().count())
    }

    /// The keys that open memory.
    pub fn open_keys(&self) -> usize {
        self.total(|device| {
            let regions = device.regions.iter();
            (regions.filter(|(_, it)| it.open.is_some() || it.words.is_some())).count()
        })
    }
}

fn break_all(device: &mut Device) {
    while let Some(id) = (device.qps).find(|pair| pair.connection.is_some() && !pair.broken) {
        device.fail(id, Failure::Flushed);
    }
}

impl Waiter for Network {
    fn now(&self) -> Instant {
        self.0.borrow().now
    }

    fn wait(&mut self, deadline: Instant) {
        self.0.borrow_mut().step(deadline);
    }
}
