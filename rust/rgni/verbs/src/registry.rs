// SPDX-License-Identifier: GPL-2.0

//! The devices that are present, who wants to hear of them, and where their MADs go.

use crate::{
    datagrams::PathListener,
    demux::NodeDemux,
    error::OpenError,
    event::{FATAL, PORT},
    options::HalOptions,
    reserve::NodeReserve,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rgni_base::{errno::EOPNOTSUPP, noio, waker::EventMask, workqueue::WorkQueue};
use rgni_hal::Address;
use rgni_ib::{
    Device, DeviceClient, DeviceNews, DmaWords, MadAgent, MadClass, MadHandler, MadSource,
    MappedWords,
};
use rgni_mad::{envelope, ChannelId, MadKind, MadPacket, MadRecord, Mailbox, Place};

/// The most items that each workqueue runs at once. A flush may sleep for 200 ms.
const MAX_ACTIVE: u8 = 16;

/// The MAD layer itself answers a Get or a Set that has no agent, from a QP1 that one failed
/// transmit may end for good. So ours takes those too.
const CLASS: MadClass = MadClass {
    class: envelope::CLASS,
    version: envelope::CLASS_VERSION,
    oui: envelope::OUI,
    methods: (1 << envelope::GET) | (1 << envelope::SET) | (1 << envelope::SEND),
};

struct AgentEntry {
    port: u32,
    number: u32,
    /// Some MAD of our class has arrived.
    has_heard: bool,
}

struct DeviceEntry {
    device: Arc<Device>,
    agents: KVec<AgentEntry>,
}

/// A hal, as the registry knows it.
pub(crate) struct HalEntry {
    pub(crate) mailbox: Mailbox,
    pub(crate) options: HalOptions,
    pub(crate) events: Arc<EventMask>,
    pub(crate) channel: ChannelId,
    /// With their mapping, if the device can act on them.
    pub(crate) words: Option<(Arc<DmaWords>, Option<Arc<MappedWords>>)>,
    pub(crate) paths: Option<PathListener>,
}

#[derive(Default)]
struct RegistryTables {
    devices: KVec<DeviceEntry>,
    hals: KVec<HalEntry>,
    watches: KVec<Arc<EventMask>>,
}

impl RegistryTables {
    fn device(&self, index: u32) -> Option<&DeviceEntry> {
        self.devices.iter().find(|it| it.device.index() == index)
    }

    fn agent(&mut self, place: Place) -> Option<&mut AgentEntry> {
        let mut devices = self.devices.iter_mut();
        let device = devices.find(|it| it.device.index() == place.device)?;
        device.agents.iter_mut().find(|it| it.port == place.port)
    }

    fn hal(&mut self, channel: ChannelId) -> Option<&mut HalEntry> {
        self.hals.iter_mut().find(|it| it.channel == channel)
    }

    /// Raises `bit` for the hals that it `concerns`, and tells every watch.
    fn announce(&self, bit: u32, concerns: impl Fn(&HalEntry) -> bool) {
        for hal in self.hals.iter().filter(|hal| concerns(hal)) {
            hal.events.raise(bit);
        }
        for watch in &self.watches {
            watch.raise(PORT);
        }
    }
}

#[pin_data]
pub(crate) struct Registry {
    /// Callbacks take this lock under the RTNL and the RDMA core's locks, so call neither while
    /// holding it.
    #[pin]
    tables: Mutex<RegistryTables>,
    #[pin]
    pub(crate) demux: NodeDemux,
}

impl Registry {
    pub(crate) fn device(&self, index: u32) -> Option<Arc<Device>> {
        Some(self.tables.lock().device(index)?.device.clone())
    }

    /// The ports of all devices, counted in the order in which those came.
    pub(crate) fn port_at(&self, index: u32) -> Option<(Arc<Device>, u32)> {
        let tables = self.tables.lock();
        let devices = tables.devices.iter().map(|it| &it.device);
        let mut ports = devices.flat_map(|device| device.ports().map(move |port| (device, port)));
        let found = ports.nth(index as usize);
        found.map(|(device, port)| (device.clone(), port))
    }

    /// See [`MadAgent::number`].
    pub(crate) fn agent(&self, place: Place) -> Option<u32> {
        Some(self.tables.lock().agent(place)?.number)
    }

    /// Whether a MAD of our class has ever arrived there.
    pub(crate) fn has_heard(&self, place: Place) -> bool {
        (self.tables.lock().agent(place)).is_some_and(|it| it.has_heard)
    }

    /// Those of the oldest hal on an address.
    pub(crate) fn options_on(&self, address: Address) -> Option<HalOptions> {
        let tables = self.tables.lock();
        let hal = (tables.hals.iter()).find(|it| it.mailbox.destination.address == address);
        hal.map(|it| it.options)
    }

    /// How many hals have their completions interrupt a CPU.
    pub(crate) fn hals_on(&self, cpu: u32) -> usize {
        let tables = self.tables.lock();
        tables
            .hals
            .iter()
            .filter(|it| it.options.cpu == cpu)
            .count()
    }

    /// Maps a hal's words, or returns `None` if its device cannot act on them.
    ///
    /// All hals with the same words on a device get the same answer. The DMA API forbids mappings
    /// that overlap, and the device's atomics may not be atomic against those of a CPU.
    pub(crate) fn map_words(
        &self,
        hal: ChannelId,
        device: &Arc<Device>,
        words: Arc<DmaWords>,
    ) -> Result<Option<Arc<MappedWords>>> {
        let mut tables = self.tables.lock();
        let neighbours =
            (tables.hals.iter()).filter(|it| it.mailbox.place.device == device.index());
        let mut known = neighbours.filter_map(|it| it.words.as_ref());
        let map = || {
            Ok(Arc::new(
                MappedWords::new(device, words.clone())?,
                GFP_KERNEL,
            )?)
        };
        let mapped = match known.find(|it| Arc::ptr_eq(&it.0, &words)) {
            Some((_, mapped)) => mapped.clone(),
            None => match noio::scope(map) {
                Err(EOPNOTSUPP) => None,
                mapped => Some(mapped?),
            },
        };
        tables.hal(hal).ok_or(ENOENT)?.words = Some((words, mapped.clone()));
        Ok(mapped)
    }

    pub(crate) fn report_paths(&self, hal: ChannelId, listener: PathListener) {
        if let Some(hal) = self.tables.lock().hal(hal) {
            hal.paths = Some(listener);
        }
    }

    pub(crate) fn add_watch(&self, events: Arc<EventMask>) -> Result {
        noio::scope(|| Ok(self.tables.lock().watches.push(events, GFP_KERNEL)?))
    }

    pub(crate) fn remove_watch(&self, events: &Arc<EventMask>) {
        let watches = &mut self.tables.lock().watches;
        watches.retain(|other| !Arc::ptr_eq(other, events));
    }

    pub(crate) fn add_hal(&self, hal: HalEntry) -> Result<(), OpenError> {
        let mut tables = self.tables.lock();
        // A removal that has begun would wait for a hal that it never told.
        if tables.device(hal.mailbox.place.device).is_none() {
            return Err(OpenError::NoDevice);
        }
        if (tables.hals.iter()).any(|other| other.mailbox.collides(&hal.mailbox)) {
            return Err(OpenError::InUse);
        }
        Ok(noio::scope(|| tables.hals.push(hal, GFP_KERNEL))?)
    }

    pub(crate) fn remove_hal(&self, channel: ChannelId) {
        self.tables.lock().hals.retain(|hal| hal.channel != channel);
    }
}

/// Passes a port's MADs to the channels.
pub(crate) struct PortReceiver(Arc<Registry>, Place);

impl MadHandler for PortReceiver {
    fn receive(&self, bytes: &[u8; envelope::SIZE], source: &MadSource<'_>) {
        let (Self(registry, place), Some(mad)) = (self, MadPacket::parse(bytes)) else {
            return;
        };
        let (kind, place, mut tables) = (MadKind::External, *place, registry.tables.lock());
        if let Some(agent) = tables.agent(place) {
            agent.has_heard = true;
        }
        let mailboxes = tables.hals.iter().map(|hal| (&hal.mailbox, hal.channel));
        let chosen = Mailbox::choose(mailboxes, place, &mad.datagram);
        let called = chosen.filter(|_| mad.is_connection());
        let listener = called.and_then(|hal| tables.hal(hal)?.paths.clone());
        drop(tables);
        // First, so that the answer finds the path.
        if let Some(listener) = listener {
            let peer = mad.datagram.from.address;
            listener.hear(peer, source, envelope::path_capacity(bytes));
        }
        (registry.demux).dispatch(&MadRecord { kind, place, mad }, chosen);
    }
}

/// What all users of verbs in the module share.
pub(crate) struct VerbsClient {
    pub(crate) registry: Arc<Registry>,
    pub(crate) reserve: Arc<NodeReserve>,
    /// For the commands on QPs and MRs.
    pub(crate) commands: WorkQueue,
    /// For datagrams and look-ups, which must not wait behind those.
    pub(crate) datagrams: WorkQueue,
}

impl VerbsClient {
    pub(crate) fn new() -> Result<Self> {
        let registry = pin_init!(Registry {
            tables <- new_mutex!(RegistryTables::default()),
            demux <- NodeDemux::new(),
        });
        Ok(Self {
            registry: Arc::pin_init(registry, GFP_KERNEL)?,
            reserve: NodeReserve::new()?,
            commands: WorkQueue::for_reclaim(c"rgni_commands", MAX_ACTIVE)?,
            datagrams: WorkQueue::for_reclaim(c"rgni_datagrams", MAX_ACTIVE)?,
        })
    }
}

impl DeviceClient for VerbsClient {
    const NAME: &'static CStr = c"rgni";

    type DeviceData = KVec<MadAgent<PortReceiver>>;

    fn add(&self, device: &Arc<Device>) -> Result<Self::DeviceData> {
        let (mut agents, mut numbers) = (KVec::new(), KVec::new());
        for port in device.ports().filter(|&port| device.has_gsi(port)) {
            let place = Place {
                device: device.index(),
                port,
            };
            let receiver = PortReceiver(self.registry.clone(), place);
            let agent = MadAgent::new(device, port, &CLASS, receiver).inspect_err(|error| {
                let name = device.name();
                pr_warn!(
                    "{} is unusable: receiving MADs on port {} failed with {:?}\n",
                    format_args!("{name}"),
                    port,
                    error
                );
            })?;
            let entry = AgentEntry {
                port,
                number: agent.number(),
                has_heard: false,
            };
            numbers.push(entry, GFP_KERNEL)?;
            agents.push(agent, GFP_KERNEL)?;
        }
        let entry = DeviceEntry {
            device: device.clone(),
            agents: numbers,
        };
        let mut tables = self.registry.tables.lock();
        noio::scope(|| tables.devices.push(entry, GFP_KERNEL))?;
        tables.announce(PORT, |_| false);
        Ok(agents)
    }

    fn notify(&self, news: DeviceNews) {
        let mut tables = self.registry.tables.lock();
        let is_on = |index| move |hal: &HalEntry| hal.mailbox.place.device == index;
        match news {
            DeviceNews::Removed(index) => {
                tables.devices.retain(|it| it.device.index() != index);
                tables.announce(FATAL, is_on(index));
            }
            DeviceNews::Fatal(index) => tables.announce(FATAL, is_on(index)),
            DeviceNews::Port(index) => tables.announce(PORT, is_on(index)),
            DeviceNews::Netdev(ifindex) => {
                tables.announce(PORT, |hal| hal.options.interface.ifindex == ifindex)
            }
            DeviceNews::Other => tables.announce(PORT, |_| false),
        }
    }
}
