// SPDX-License-Identifier: GPL-2.0

//! The devices that are present, and who wants to hear of them.

use crate::{
    device::{Device, DeviceKey, DeviceRef, PortKey},
    error::OpenError,
    mailbox::{self, Label, Mailbox},
    signals::{Signal, Signals},
};
use kernel::{prelude::*, sync::Arc};
use rgni_base::noio;
use rgni_hal::Datagram;

/// # Invariants
///
/// None of `devices` has been retired.
struct Registry {
    devices: KVec<Arc<Device>>,
    mailboxes: KVec<Arc<Mailbox>>,
    watches: KVec<Arc<Signals>>,
}

// Callbacks take this lock under the RTNL and the RDMA core's locks: call neither while holding it.
kernel::sync::global_lock! {
    // SAFETY: Everything here is reached through a `Client`, which first calls `init`.
    unsafe(uninit) static REGISTRY: Mutex<Registry> = Registry::EMPTY;
}

impl Registry {
    const EMPTY: Self = Self {
        devices: KVec::new(),
        mailboxes: KVec::new(),
        watches: KVec::new(),
    };

    fn device(&self, key: DeviceKey) -> Option<&Arc<Device>> {
        self.devices.iter().find(|device| device.key() == key)
    }

    fn announce(&self, signal: Signal, concerns: impl Fn(&Label) -> bool) {
        for mailbox in self.mailboxes.iter().filter(|m| concerns(&m.label)) {
            mailbox.signals.raise(signal);
        }
        for watch in &self.watches {
            watch.raise(Signal::Port);
        }
    }
}

/// # Safety
///
/// Call it once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By the caller's promise.
    unsafe { REGISTRY.init() };
}

/// Frees the tables, once they are empty.
pub(crate) fn release() {
    *REGISTRY.lock() = Registry::EMPTY;
}

/// # Safety
///
/// Call [`remove_device`] before retiring the device.
pub(crate) unsafe fn add_device(device: Arc<Device>) -> Result {
    let mut registry = REGISTRY.lock();
    noio::scope(|| registry.devices.push(device, GFP_KERNEL))?;
    registry.announce(Signal::Port, |_| false);
    Ok(())
}

/// Hides the device, and tells its users to let go of it.
pub(crate) fn remove_device(key: DeviceKey) {
    let mut registry = REGISTRY.lock();
    registry.devices.retain(|device| device.key() != key);
    registry.announce(Signal::Fatal, |label| label.port.device == key);
}

pub(crate) fn device(key: DeviceKey) -> Option<DeviceRef> {
    let registry = REGISTRY.lock();
    // SAFETY: By the invariant, and the lock keeps the device listed.
    Some(unsafe { DeviceRef::new(registry.device(key)?) })
}

/// Raises `signal` for the hals that it `concerns`, and tells every watch.
pub(crate) fn announce(signal: Signal, concerns: impl Fn(&Label) -> bool) {
    REGISTRY.lock().announce(signal, concerns);
}

pub(crate) fn deliver(port: PortKey, datagram: &Datagram) {
    mailbox::dispatch(&REGISTRY.lock().mailboxes, port, datagram);
}

pub(crate) fn add_watch(signals: Arc<Signals>) -> Result {
    Ok(noio::scope(|| {
        REGISTRY.lock().watches.push(signals, GFP_KERNEL)
    })?)
}

pub(crate) fn remove_watch(signals: &Arc<Signals>) {
    let mut registry = REGISTRY.lock();
    registry
        .watches
        .retain(|other| !Arc::ptr_eq(other, signals));
}

/// A mailbox that receives datagrams and news of its device.
pub(crate) struct Subscription(Arc<Mailbox>);

impl Subscription {
    pub(crate) fn new(mailbox: Arc<Mailbox>) -> Result<Self, OpenError> {
        let mut registry = REGISTRY.lock();
        let label = &mailbox.label;
        // A removal that has begun would wait for a hal that it never told.
        if registry.device(label.port.device).is_none() {
            return Err(OpenError::NoDevice);
        }
        if registry.mailboxes.iter().any(|m| m.label.collides(label)) {
            return Err(OpenError::InUse);
        }
        noio::scope(|| registry.mailboxes.push(mailbox.clone(), GFP_KERNEL))?;
        Ok(Self(mailbox))
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        &self.0
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        registry.mailboxes.retain(|m| !Arc::ptr_eq(m, &self.0));
        drop(registry);
        self.0.signals.disconnect();
    }
}
