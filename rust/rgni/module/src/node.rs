// SPDX-License-Identifier: GPL-2.0

//! All interfaces of the node, and what acts on them together: quiesce and reset.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::waker::Waker;
use rgni_util::{Instant, Span};

use crate::channels::Channels;
use crate::fault::Patcher;
use crate::interface::Iface;
use crate::quiesce::Quiesce;
use crate::{now, KernelTransport};

/// The open interfaces, each with a number that is higher than those before it.
#[derive(Default)]
struct IfaceList {
    entries: KVec<(u64, Arc<Iface>)>,
    last_number: u64,
}

#[pin_data]
pub(crate) struct Node {
    #[pin]
    pub(crate) channels: Channels,
    /// Wakes the responder.
    pub(crate) waker: Arc<Waker>,
    pub(crate) started: Instant,
    /// For an address on which no interface is open.
    pub(crate) incarnation: u64,
    pub(crate) port_changes: Arc<Waker>,
    pub(crate) patcher: Arc<Patcher>,
    _port_watch: rgni_verbs::Watch,
    verbs: rgni_verbs::IbClient,
    /// Callbacks take this lock, so nobody waits for a worker while holding it.
    #[pin]
    registry: Mutex<IfaceList>,
    /// Changed under `registry`.
    pub(crate) quiesce: Arc<Quiesce>,
}

impl Node {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let verbs = rgni_verbs::IbClient::register()?;
        let (verbs, waker, port_changes) = (&verbs, Waker::shared()?, Waker::shared()?);
        let node = try_pin_init!(Self {
            channels <- Channels::new(verbs, waker.clone()),
            waker,
            started: now(),
            incarnation: crate::incarnation(),
            _port_watch: verbs.watch(port_changes.clone())?,
            port_changes,
            patcher: Patcher::new()?,
            verbs: verbs.clone(),
            registry <- new_mutex!(IfaceList::default()),
            quiesce: Arc::new(Quiesce::new(), GFP_KERNEL)?,
        });
        Arc::pin_init(node, GFP_KERNEL)
    }

    pub(crate) fn verbs(&self) -> &rgni_verbs::IbClient {
        &self.verbs
    }

    /// Lists an interface, which joins a quiesce in progress.
    pub(crate) fn add(&self, interface: Arc<Iface>) -> Result {
        let mut registry = self.registry.lock();
        if let Some(ends) = self.quiesce.ends().filter(|&ends| now() < ends) {
            quiesce_until(&interface, ends);
        }
        registry.last_number = registry.last_number.wrapping_add(1);
        let entry = (registry.last_number, interface);
        Ok(registry.entries.push(entry, GFP_KERNEL)?)
    }

    pub(crate) fn remove(&self, interface: &Iface) {
        let mut registry = self.registry.lock();
        let entries = &mut registry.entries;
        entries.retain(|entry| !core::ptr::eq(&*entry.1, interface));
    }

    /// The interfaces that are open now. The lock is not held between items.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = Arc<Iface>> + '_ {
        let (mut seen, last) = (0, self.registry.lock().last_number);
        core::iter::from_fn(move || {
            let registry = self.registry.lock();
            let (number, interface) = registry.entries.iter().find(|entry| entry.0 > seen)?;
            seen = *number;
            (seen <= last).then(|| interface.clone())
        })
    }

    /// Whether the caller is one of our workers, which must not wait for any of them.
    pub(crate) fn in_callback(&self) -> bool {
        let pid = current!().pid();
        let registry = self.registry.lock();
        registry.entries.iter().any(|entry| entry.1.has_thread(pid))
    }

    pub(crate) fn quiesce_left(&self) -> Span {
        self.quiesce.left()
    }

    /// Starts a quiesce on every interface, and does not wait for it.
    pub(crate) fn begin_quiesce(&self, span: Span) {
        let registry = self.registry.lock();
        let ends = now().after(span);
        self.quiesce.set_end(Some(ends));
        for (_, interface) in &registry.entries {
            quiesce_until(interface, ends);
        }
    }

    pub(crate) fn end_quiesce(&self) {
        let registry = self.registry.lock();
        self.quiesce.set_end(None);
        for shard in registry.entries.iter().flat_map(|entry| entry.1.shards()) {
            shard.drive(KernelTransport::resume);
            shard.wake();
        }
    }
}

fn quiesce_until(interface: &Iface, ends: Instant) {
    for shard in interface.shards() {
        shard.drive(|transport, now| transport.quiesce(ends.since(now), now));
        shard.wake();
    }
}
