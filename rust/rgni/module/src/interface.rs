// SPDX-License-Identifier: GPL-2.0

//! One service on one network interface: what its workers, its owner and the status files share.

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed, Release};
use kernel::sync::Arc;
use kernel::task::Pid;
use rgni_hal::{Address, Destination};
use rgni_transport::{Counters, Objects, PeerAction, PeerSnapshot};
use rgni_util::{must, Instant, Span};
use rgni_verbs::{kernel_error, DmaWords, HalOptions, IbClient, OpenError, PortInfo};

use crate::ack_timeout::AckTimeout;
use crate::config::{IfaceSettings, Name};
use crate::quiesce::Quiesce;
use crate::shard::Shard;
use crate::status::DeviceState;
use crate::{now, ports, KernelTransport};

/// A position in the list of an interface's peers. The default is its start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    pub(crate) index: u32,
    shard: usize,
    within: u32,
}

/// What is settled when an interface is opened.
pub(crate) struct IfaceParts {
    pub(crate) name: Name,
    pub(crate) options: HalOptions,
    pub(crate) ack_timeout: AckTimeout,
    pub(crate) incarnation: u64,
    pub(crate) words: Option<Arc<DmaWords>>,
    /// Never empty.
    pub(crate) shards: KVec<Pin<KBox<Shard>>>,
    /// Last, so that it outlasts the verbs objects.
    pub(crate) verbs: IbClient,
}

pub(crate) struct Iface {
    parts: IfaceParts,
    /// Changed under the node's `registry`.
    quiesce: Quiesce,
    started: Atomic<u32>,
    shut_down: Atomic<u32>,
    resets_asked: Atomic<u64>,
}

impl Iface {
    pub(crate) fn new(parts: IfaceParts) -> Result<Arc<Self>> {
        let interface = Self {
            parts,
            quiesce: Quiesce::new(),
            started: Atomic::new(0),
            shut_down: Atomic::new(0),
            resets_asked: Atomic::new(0),
        };
        Ok(Arc::new(interface, GFP_KERNEL)?)
    }

    /// Lets the workers call the client.
    pub(crate) fn start(&self) {
        self.started.store(1, Release);
        self.shards().for_each(Shard::wake);
    }

    pub(crate) fn shutdown(&self) {
        self.shut_down.store(1, Relaxed);
        for shard in self.shards() {
            shard.drive(KernelTransport::shutdown);
            shard.wake();
        }
    }

    pub(crate) fn configure(&self, settings: &rgni_server::Settings) -> Result {
        let settings = IfaceSettings::new(&self.parts.name, settings, self.parts.shards.len())?;
        (self.parts.ack_timeout).follow(self.name(), settings.transport.timeout);
        for shard in self.shards() {
            shard.lock().settings = settings;
            shard.drive(|transport, now| transport.configure(settings.transport, now));
            shard.wake();
        }
        Ok(())
    }

    pub(crate) fn clear_stats(&self) {
        for shard in self.shards() {
            shard.lock().transport.clear_counters();
        }
    }

    pub(crate) fn quiesce(&self) -> &Quiesce {
        &self.quiesce
    }

    /// Starts a quiesce or moves its end, and does not wait for it. `None` resumes.
    pub(crate) fn set_quiesce(&self, ends: Option<Instant>) {
        self.quiesce.set_end(ends);
        for shard in self.shards() {
            shard.drive(|transport, now| match ends {
                Some(ends) => transport.quiesce(ends.since(now), now),
                None => transport.resume(now),
            });
            shard.wake();
        }
    }

    /// Waits until a quiesce has drained or ended. A worker must not call this.
    pub(crate) fn await_drain(&self) {
        for shard in self.shards() {
            shard.wait_until(|state| {
                let drained = state.transport.is_drained() && state.status.quiesced;
                drained || !state.transport.is_quiesced() || self.quiesce.left() == Span::ZERO
            });
        }
    }

    /// Applies a command to one peer, or to all. A worker must not wait for sessions to close.
    pub(crate) fn control(&self, peer: Option<Address>, command: PeerAction, wait: bool) -> Result {
        let only = peer.map(|peer| self.shard_of(peer)).transpose()?;
        let concerned = || {
            self.shards()
                .filter(|&shard| only.map_or(true, |only| core::ptr::eq(shard, only)))
        };
        for shard in concerned() {
            match shard.drive(|transport, now| transport.control(peer, command, now)) {
                Err(rgni_util::Error::NoMatch) if peer.is_none() => {}
                result => result.map_err(kernel_error)?,
            }
        }
        let closes = matches!(
            command,
            PeerAction::Disconnect | PeerAction::Delete | PeerAction::MarkDown
        );
        if closes && wait {
            concerned().for_each(|shard| shard.wait_until(|state| !state.transport.is_closing()));
        }
        Ok(())
    }

    pub(crate) fn name(&self) -> &str {
        self.parts.name.as_str()
    }

    pub(crate) fn local(&self) -> Destination {
        Destination {
            address: self.parts.options.interface.address,
            service: self.parts.options.service,
        }
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.parts.incarnation
    }

    pub(crate) fn shared_words(&self) -> Option<&Arc<DmaWords>> {
        self.parts.words.as_ref()
    }

    pub(crate) fn add_numbers(&self, counters: &mut Counters, objects: &mut Objects) {
        for shard in self.shards() {
            let state = shard.lock();
            counters.merge(state.transport.counters());
            objects.merge(&state.transport.objects());
        }
    }

    pub(crate) fn verbs(&self) -> &IbClient {
        &self.parts.verbs
    }

    pub(crate) fn port(&self) -> Result<PortInfo, OpenError> {
        ports::follow(self.verbs(), self.parts.options.interface)
    }

    pub(crate) fn ack_timeout(&self) -> u8 {
        self.parts.ack_timeout.get()
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.parts.shards.iter().map(|shard| &**shard)
    }

    pub(crate) fn shard_of(&self, peer: Address) -> Result<&Shard> {
        let index = rgni_mad::shard_of(peer, self.parts.options.shards) as usize;
        must!(self.parts.shards.get(index))
            .map(|shard| &**shard)
            .ok_or(EINVAL)
    }

    pub(crate) fn is_started(&self) -> bool {
        // ORDERING: The client's pointer to the interface was stored before.
        self.started.load(Acquire) != 0
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.shut_down.load(Relaxed) != 0
    }

    pub(crate) fn has_thread(&self, pid: Pid) -> bool {
        self.shards().any(|shard| shard.worker() == pid)
    }

    /// Wakes the worker that reports for the whole interface.
    pub(crate) fn wake_speaker(&self) {
        self.shards().take(1).for_each(Shard::wake);
    }

    pub(crate) fn resets_asked(&self) -> u64 {
        self.resets_asked.load(Relaxed)
    }

    pub(crate) fn ask_reset(&self) {
        self.resets_asked.fetch_add(1, Full);
        self.shards().for_each(Shard::wake);
    }

    /// Waits for the resets that were asked, and tells whether they left verbs objects.
    pub(crate) fn await_reset(&self) -> Result {
        let (request, mut result) = (self.resets_asked(), Ok(()));
        for shard in self.shards() {
            shard.wait_until(|state| state.status.reset >= request);
            let status = shard.lock().status;
            match (status.device, status.trouble) {
                (DeviceState::NoDevice, _) => result = Err(ENODEV),
                (DeviceState::Failed, _) | (DeviceState::Down, Some(_)) => result = Err(EIO),
                (DeviceState::Up | DeviceState::Resetting | DeviceState::Down, _) => {}
            }
        }
        result
    }

    /// A worker must not call this.
    pub(crate) fn reset(&self) -> Result {
        self.ask_reset();
        self.await_reset()
    }

    /// Whether every shard has carried out the request with this number.
    pub(crate) fn has_reset(&self, request: u64) -> bool {
        self.shards().all(|it| it.lock().status.reset >= request)
    }

    pub(crate) fn peer(&self, address: Address) -> Option<PeerSnapshot> {
        let shard = self.shard_of(address).ok()?;
        shard.lock().transport.peer(address, now())
    }

    pub(crate) fn next_peer(&self, cursor: &mut Cursor) -> Option<PeerSnapshot> {
        loop {
            let mut state = self.parts.shards.get(cursor.shard)?.lock();
            if let Some(peer) = state.transport.next_peer(&mut cursor.within, now()) {
                cursor.index = cursor.index.saturating_add(1);
                return Some(peer);
            }
            // OVERFLOW: It was an index.
            (cursor.shard, cursor.within) = (cursor.shard + 1, 0);
        }
    }
}
