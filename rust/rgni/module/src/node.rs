// SPDX-License-Identifier: GPL-2.0

//! All interfaces of the node, and what acts on them together: quiesce and reset.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::errno::EDEADLK;
use rgni_base::limited;
use rgni_hal::Address;
use rgni_server::{ApiClient, NodeOps, RawConfig};
use rgni_util::{Instant, Span};

use crate::channels::{Channels, Gong};
use crate::interface::Iface;
use crate::shard::Bell;
use crate::{fault, now, ports, KernelTransport, QUIESCE_LIMIT};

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
    pub(crate) bell: Arc<Bell>,
    pub(crate) started: Instant,
    /// For an address on which no interface is open.
    pub(crate) incarnation: u64,
    port_changes: Arc<Gong>,
    _port_watch: rgni_verbs::Watch,
    verbs: rgni_verbs::IbClient,
    /// Callbacks take this lock, so nobody waits for a worker while holding it.
    #[pin]
    registry: Mutex<IfaceList>,
    /// When the last quiesce ends or ended, or zero after a resume. Changed under `registry`.
    quiesce_ends: Atomic<u64>,
}

impl Node {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let verbs = rgni_verbs::IbClient::register()?;
        let (verbs, bell, port_changes) = (&verbs, Bell::new()?, Gong::new()?);
        let node = try_pin_init!(Self {
            channels <- Channels::new(verbs, bell.clone()),
            bell,
            started: now(),
            incarnation: crate::incarnation(),
            _port_watch: verbs.watch(port_changes.clone())?,
            port_changes,
            verbs: verbs.clone(),
            registry <- new_mutex!(IfaceList::default()),
            quiesce_ends: Atomic::new(0),
        });
        Arc::pin_init(node, GFP_KERNEL)
    }

    pub(crate) fn verbs(&self) -> &rgni_verbs::IbClient {
        &self.verbs
    }

    /// Lists an interface, which joins a quiesce in progress.
    pub(crate) fn add(&self, interface: Arc<Iface>) -> Result {
        let mut registry = self.registry.lock();
        if let Some(ends) = self.quiesce_ends().filter(|&ends| now() < ends) {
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

    /// When the last quiesce ends or ended, unless it was resumed.
    pub(crate) fn quiesce_ends(&self) -> Option<Instant> {
        Some(self.quiesce_ends.load(Relaxed))
            .filter(|&ends| ends != 0)
            .map(Instant)
    }

    pub(crate) fn quiesce_left(&self) -> Span {
        self.quiesce_ends()
            .map_or(Span::ZERO, |ends| ends.since(now()))
    }
}

fn quiesce_until(interface: &Iface, ends: Instant) {
    for shard in interface.shards() {
        shard.drive(|transport, now| transport.quiesce(ends.since(now), now));
        shard.wake();
    }
}

impl NodeOps for Node {
    fn interface_node(&self, ifindex: i32, address: Address) -> Result<i32> {
        let port = self.verbs.find(rgni_verbs::NetAddress { ifindex, address });
        port.map(|port| ports::node_number(port.node))
            .map_err(|error| {
                pr_err!("{}\n", format_args!("{address}: {error}"));
                error.into()
            })
    }

    fn open(
        self: Arc<Self>,
        config: &RawConfig<'_>,
        client: ApiClient,
    ) -> Result<Arc<dyn rgni_server::IfaceOps>> {
        Ok(Iface::open(self, config, client)?)
    }

    fn quiesce_limit(&self) -> u32 {
        QUIESCE_LIMIT.get()
    }

    fn quiesce(&self, seconds: u32) -> Result {
        let limit = self.quiesce_limit();
        if !(1..=limit).contains(&seconds) {
            limited!(pr_err!(
                "a quiesce of {seconds} s is refused: the range is 1 to quiesce_limit, {limit}\n"
            ));
            return Err(EINVAL);
        }
        if self.in_callback() {
            return Err(EDEADLK);
        }
        let registry = self.registry.lock();
        let ends = now().after(Span::secs(seconds.into()));
        self.quiesce_ends.store(ends.0, Relaxed);
        for (_, interface) in &registry.entries {
            quiesce_until(interface, ends);
        }
        drop(registry);

        for interface in self.interfaces() {
            for shard in interface.shards() {
                shard.wait_until(|state| {
                    let drained = state.transport.is_drained() && state.status.quiesced;
                    drained || !state.transport.is_quiesced() || !self.is_quiesced()
                });
            }
        }
        Ok(())
    }

    fn resume(&self) {
        let registry = self.registry.lock();
        self.quiesce_ends.store(0, Relaxed);
        for shard in registry.entries.iter().flat_map(|entry| entry.1.shards()) {
            shard.drive(KernelTransport::resume);
            shard.wake();
        }
    }

    fn is_quiesced(&self) -> bool {
        self.quiesce_left() != Span::ZERO
    }

    fn reset(&self) -> Result {
        if self.in_callback() {
            return Err(EDEADLK);
        }
        self.interfaces().for_each(|it| it.ask_reset());
        let mut result = Ok(());
        for interface in self.interfaces() {
            result = interface.await_reset().and(result);
        }
        result
    }

    fn port_at(&self, index: u32) -> Result<rgni_server::Port> {
        self.verbs.port_at(index).map(|port| ports::to_c(&port))
    }

    fn wait_ports(&self, seen: u64, deadline_us: u64) -> Result<u64> {
        self.port_changes.generation.wait(seen, deadline_us)
    }

    fn channels(&self) -> &dyn rgni_server::ChannelOps {
        &self.channels
    }

    fn set_fault_hooked(&self, hooked: bool) {
        fault::POINTS.set_hooked(hooked);
    }
}
