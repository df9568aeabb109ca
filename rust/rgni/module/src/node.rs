// SPDX-License-Identifier: GPL-2.0

//! All interfaces of the node, and what acts on them together: quiesce and reset.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::waker::Waker;
use rgni_util::{Instant, Span};

use crate::channels::Channels;
use crate::fault::Patcher;
use crate::interface::Iface;
use crate::now;
use crate::quiesce::Quiesce;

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
    quiesce: Quiesce,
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
            quiesce: Quiesce::new(),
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
            interface.set_quiesce(Some(ends));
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

    /// Starts a quiesce of the node, and does not wait for it. `None` resumes every interface.
    pub(crate) fn set_quiesce(&self, span: Option<Span>) {
        let registry = self.registry.lock();
        let ends = span.map(|span| now().after(span));
        self.quiesce.set_end(ends);
        for (_, interface) in &registry.entries {
            interface.set_quiesce(ends);
        }
    }

    /// The same for one interface. `EBUSY` during a quiesce of the node, which leaves none out.
    pub(crate) fn set_quiesce_of(&self, interface: &Iface, span: Option<Span>) -> Result {
        let _registry = self.registry.lock();
        if self.quiesce_left() != Span::ZERO {
            return Err(EBUSY);
        }
        interface.set_quiesce(span.map(|span| now().after(span)));
        Ok(())
    }
}
