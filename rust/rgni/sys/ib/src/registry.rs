// SPDX-License-Identifier: GPL-2.0

//! The devices that are present, and who wants to hear of them.

use crate::{
    channel::{self, MadChannel, Veto},
    client::IbClient,
    device::{Device, DeviceKey, DeviceRef, PortKey},
    error::{kernel_error, OpenError},
    event_mask::{EventBit, EventMask},
    mailbox::{self, Label, Mailbox, CAPACITY},
};
use kernel::{prelude::*, sync::Arc};
use rgni_base::noio;
use rgni_hal::Datagram;
use rgni_mad::{envelope, ChannelShape, MadFilter, MadKind, MadRecord};

/// A device, with the agent's number of each port that has one.
struct DeviceEntry {
    device: Arc<Device>,
    agents: KVec<(u32, u32)>,
}

/// # Invariants
///
/// None of `devices` has been retired.
struct Registry {
    devices: KVec<DeviceEntry>,
    mailboxes: KVec<Mailbox>,
    watches: KVec<Arc<EventMask>>,
}

// Callbacks take this lock under the RTNL and the RDMA core's locks: call neither while holding it.
kernel::sync::global_lock! {
    // SAFETY: Everything here is reached through an `IbClient`, which first calls `init`.
    unsafe(uninit) static REGISTRY: Mutex<Registry> = Registry::EMPTY;
}

impl Registry {
    const EMPTY: Self = Self {
        devices: KVec::new(),
        mailboxes: KVec::new(),
        watches: KVec::new(),
    };

    fn device(&self, key: DeviceKey) -> Option<&DeviceEntry> {
        self.devices.iter().find(|entry| entry.device.key() == key)
    }

    fn announce(&self, signal: EventBit, concerns: impl Fn(&Label) -> bool) {
        for mailbox in self.mailboxes.iter().filter(|m| concerns(&m.label)) {
            mailbox.event_mask.raise(signal);
        }
        for watch in &self.watches {
            watch.raise(EventBit::Port);
        }
    }
}

/// # Safety
///
/// Call it once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By the caller's promise.
    unsafe {
        REGISTRY.init();
        channel::init();
    }
}

/// Frees the tables, once they are empty.
pub(crate) fn release() {
    *REGISTRY.lock() = Registry::EMPTY;
    channel::release();
}

/// # Safety
///
/// Call [`remove_device`] before retiring the device.
pub(crate) unsafe fn add_device(device: Arc<Device>, agents: KVec<(u32, u32)>) -> Result {
    let mut registry = REGISTRY.lock();
    noio::scope(|| {
        registry
            .devices
            .push(DeviceEntry { device, agents }, GFP_KERNEL)
    })?;
    registry.announce(EventBit::Port, |_| false);
    Ok(())
}

/// Hides the device, and tells its users to let go of it.
pub(crate) fn remove_device(key: DeviceKey) {
    let mut registry = REGISTRY.lock();
    registry.devices.retain(|entry| entry.device.key() != key);
    registry.announce(EventBit::Fatal, |label| label.port.device == key);
}

pub(crate) fn device(key: DeviceKey) -> Option<DeviceRef> {
    let registry = REGISTRY.lock();
    // SAFETY: By the invariant, and the lock keeps the device listed.
    Some(unsafe { DeviceRef::new(&registry.device(key)?.device) })
}

/// The ports of all devices, counted in the order in which those came.
pub(crate) fn port_at(index: u32) -> Option<(DeviceRef, u32)> {
    let (registry, mut left) = (REGISTRY.lock(), index as usize);
    registry.devices.iter().find_map(|entry| {
        // SAFETY: By the invariant, and the lock keeps the device listed.
        let device = unsafe { DeviceRef::new(&entry.device) };
        let port = device.ports().nth(left);
        left = left.saturating_sub(device.ports().count());
        Some((device, port?))
    })
}

/// See [`Agent::number`](crate::mad::Agent::number).
pub(crate) fn agent(port: PortKey) -> Option<u32> {
    let registry = REGISTRY.lock();
    let mut agents = registry.device(port.device)?.agents.iter();
    agents.find(|it| it.0 == port.number).map(|it| it.1)
}

/// Raises `signal` for the hals that it `concerns`, and tells every watch.
pub(crate) fn announce(signal: EventBit, concerns: impl Fn(&Label) -> bool) {
    REGISTRY.lock().announce(signal, concerns);
}

pub(crate) fn deliver(port: PortKey, record: &MadRecord) {
    let chosen = mailbox::choose(&REGISTRY.lock().mailboxes, port, &record.mad.datagram);
    channel::dispatch(record, chosen);
}

pub(crate) fn add_watch(event_mask: Arc<EventMask>) -> Result {
    Ok(noio::scope(|| {
        REGISTRY.lock().watches.push(event_mask, GFP_KERNEL)
    })?)
}

pub(crate) fn remove_watch(event_mask: &Arc<EventMask>) {
    let mut registry = REGISTRY.lock();
    registry
        .watches
        .retain(|other| !Arc::ptr_eq(other, event_mask));
}

/// A hal's channel for connection datagrams, and its news of its device.
pub(crate) struct Subscription {
    pub(crate) label: Label,
    event_mask: Arc<EventMask>,
    channel: MadChannel,
}

impl Subscription {
    pub(crate) fn new(
        client: &IbClient,
        label: Label,
        event_mask: Arc<EventMask>,
    ) -> Result<Self, OpenError> {
        let shape = ChannelShape {
            depth: CAPACITY,
            reserved: CAPACITY,
            place: None,
            takes_unclaimed: false,
        };
        let (service, shard) = (label.destination.service, label.shard);
        let channel = MadChannel::open(
            client,
            fmt!("connect/{service:#x}/{shard}"),
            shape,
            event_mask.clone(),
        );
        let channel = channel.map_err(kernel_error)?;
        let filter = MadFilter {
            kind: Some(MadKind::External),
            veto: Some(Veto::Chosen),
            ..MadFilter::of(envelope::SEND, envelope::CONNECTION)
        };
        channel.add_filter(filter).map_err(kernel_error)?;

        let mut registry = REGISTRY.lock();
        // A removal that has begun would wait for a hal that it never told.
        if registry.device(label.port.device).is_none() {
            return Err(OpenError::NoDevice);
        }
        if registry.mailboxes.iter().any(|m| m.label.collides(&label)) {
            return Err(OpenError::InUse);
        }
        let mailbox = Mailbox {
            label,
            event_mask: event_mask.clone(),
            channel: channel.id(),
        };
        noio::scope(|| registry.mailboxes.push(mailbox, GFP_KERNEL))?;
        Ok(Self {
            label,
            event_mask,
            channel,
        })
    }

    pub(crate) fn receive(&self) -> Option<Datagram> {
        Some(self.channel.poll()?.mad.datagram)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let id = self.channel.id();
        REGISTRY.lock().mailboxes.retain(|m| m.channel != id);
        self.event_mask.disconnect();
    }
}
