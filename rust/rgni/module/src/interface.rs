// SPDX-License-Identifier: GPL-2.0

//! One service on one network interface.

use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed, Release};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::task::Pid;
use rgni_base::errno::{EDEADLK, ESTALE};
use rgni_base::thread::{self, Thread};
use rgni_base::{numa, Lent};
use rgni_hal::{Address, Destination};
use rgni_server::{ApiClient, RawConfig, Returned, StatusPart, Token};
use rgni_transport::{
    AtomicRequest, AtomicTotals, BulkTicket, Counters, HoldLimits, Objects, PeerAction,
    PeerSnapshot, SendRequest,
};
use rgni_util::{must, Instant, Unaccepted};
use rgni_verbs::{kernel_error, ClientPayload, DmaWords, HalOptions, OpenError, PortInfo};

use crate::ack_timeout::AckTimeout;
use crate::config::{self, IfaceSettings, Name};
use crate::device::{self, DeviceState};
use crate::health::IfaceHealth;
use crate::node::Node;
use crate::shard::{Shard, WorkerPhase};
use crate::worker::Worker;
use crate::{now, ports, report, KernelTransport};

/// A position in the list of an interface's peers. The default is its start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    index: u32,
    shard: usize,
    within: u32,
}

#[pin_data]
pub(crate) struct Iface {
    name: Name,
    node: Arc<Node>,
    options: HalOptions,
    ack_timeout: AckTimeout,
    incarnation: u64,
    words: Option<Arc<DmaWords>>,
    /// Never empty.
    shards: KVec<Pin<KBox<Shard>>>,
    /// Each holds a reference to the interface, so only `close` or a failed `open` frees it.
    #[pin]
    threads: Mutex<KVec<Thread>>,
    started: Atomic<u32>,
    shut_down: Atomic<u32>,
    resets_asked: Atomic<u64>,
    /// Where `peer_at` left off, so that listing all peers takes linear time.
    #[pin]
    cursor: Mutex<Cursor>,
}

impl Iface {
    pub(crate) fn open(
        node: Arc<Node>,
        config: &RawConfig<'_>,
        client: ApiClient,
    ) -> Result<Arc<Self>> {
        let name = Name::new(config.name)?;
        let settings = IfaceSettings::new(&name, &config.settings, config.thread_cpus.len())?;
        let (found, port) = ports::locate(node.verbs(), &name, config)?;
        let mut options = config::device(&name, config, found)?;
        let ack_timeout = AckTimeout::new(name.as_str(), &options, settings.transport.timeout);
        options.ack_timeout = ack_timeout.get();
        let incarnation = crate::incarnation();
        let engine = config::transport(&name, config, found.address, incarnation)?;
        let words = match config::words(&name, config)? {
            0 => None,
            count => Some(DmaWords::new(count, port.node)?),
        };

        let mut shards = KVec::new();
        let mut workers = KVec::new();
        for shard in 0..options.shards {
            let options = HalOptions { shard, ..options };
            let made = numa::run_on(port.node, || {
                let shard = Shard::new(engine, settings).inspect_err(|error| {
                    pr_err!(
                        "{}: cannot create the transport: {error:?}\n",
                        name.as_str()
                    )
                })?;
                device::attach(node.verbs(), &options, words.as_ref(), &shard).inspect_err(
                    |error| pr_err!("{}: {}\n", name.as_str(), format_args!("{error}")),
                )?;
                Ok::<_, Error>((
                    Worker::new(client.clone(), node.verbs(), options, &shard)?,
                    shard,
                ))
            });
            let (worker, shard) = made.ok_or(EIO)??;
            workers.push(worker, GFP_KERNEL)?;
            shards.push(shard, GFP_KERNEL)?;
        }

        let interface = pin_init!(Self {
            name,
            node,
            options,
            ack_timeout,
            incarnation,
            words,
            shards,
            threads <- new_mutex!(KVec::new()),
            started: Atomic::new(0),
            shut_down: Atomic::new(0),
            resets_asked: Atomic::new(0),
            cursor <- new_mutex!(Cursor::default()),
        });
        let interface = Arc::pin_init(interface, GFP_KERNEL)?;
        let threads = Self::spawn(&interface, config, port.node, workers)?;
        interface.node.add(interface.clone())?;
        *interface.threads.lock() = threads;
        Ok(interface)
    }

    fn spawn(
        this: &Arc<Self>,
        config: &RawConfig<'_>,
        node: Option<u32>,
        workers: KVec<KBox<Worker>>,
    ) -> Result<KVec<Thread>> {
        let mut threads = KVec::with_capacity(workers.len(), GFP_KERNEL)?;
        for (index, (mut worker, &cpus)) in workers.into_iter().zip(config.thread_cpus).enumerate()
        {
            let (name, nice, interface) = (this.name(), config.nice, this.clone());
            let body = move |me: &thread::Current| {
                if let Some(shard) = interface.shards.get(index) {
                    shard.work(|| worker.run(&interface, shard, me));
                }
            };
            let options = thread::ThreadOptions { nice, cpus, node };
            let thread = Thread::spawn(fmt!("rgni/{name}/{index}"), options, body)
                .inspect_err(|error| pr_err!("{name}: cannot start thread {index}: {error:?}\n"))?;
            threads.push(thread, GFP_KERNEL)?;
        }
        Ok(threads)
    }

    pub(crate) fn name(&self) -> &str {
        self.name.as_str()
    }

    pub(crate) fn local(&self) -> Destination {
        Destination {
            address: self.options.interface.address,
            service: self.options.service,
        }
    }

    pub(crate) fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub(crate) fn shared_words(&self) -> Option<&Arc<DmaWords>> {
        self.words.as_ref()
    }

    pub(crate) fn add_numbers(&self, counters: &mut Counters, objects: &mut Objects) {
        for shard in self.shards() {
            let state = shard.lock();
            counters.merge(state.transport.counters());
            objects.merge(&state.transport.objects());
        }
    }

    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    pub(crate) fn verbs(&self) -> &rgni_verbs::IbClient {
        self.node.verbs()
    }

    pub(crate) fn port(&self) -> Result<PortInfo, OpenError> {
        ports::follow(self.verbs(), self.options.interface)
    }

    pub(crate) fn ack_timeout(&self) -> u8 {
        self.ack_timeout.get()
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().map(|shard| &**shard)
    }

    fn shard_of(&self, peer: Address) -> Result<&Shard> {
        let index = rgni_verbs::shard_of(peer, self.options.shards) as usize;
        must!(self.shards.get(index))
            .map(|shard| &**shard)
            .ok_or(EINVAL)
    }

    /// Gives pages to the peer's engine.
    fn lend(
        &self,
        peer: Address,
        lent: Lent<Token>,
        errno: fn(rgni_util::Error) -> Error,
        call: impl FnOnce(
            &mut KernelTransport,
            ClientPayload<Token>,
            Instant,
        ) -> Result<(), Unaccepted<ClientPayload<Token>>>,
    ) -> Result<(), Returned> {
        match self.shard_of(peer) {
            Ok(shard) => shard
                .drive(|transport, now| call(transport, ClientPayload(lent), now))
                .map_err(|Unaccepted(error, ClientPayload(lent))| Returned(errno(error), lent)),
            Err(error) => Err(Returned(error, lent)),
        }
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
            let mut state = self.shards.get(cursor.shard)?.lock();
            if let Some(peer) = state.transport.next_peer(&mut cursor.within, now()) {
                cursor.index = cursor.index.saturating_add(1);
                return Some(peer);
            }
            // OVERFLOW: It was an index.
            (cursor.shard, cursor.within) = (cursor.shard + 1, 0);
        }
    }
}

impl rgni_server::IfaceOps for Iface {
    fn start(&self) {
        self.started.store(1, Release);
        self.shards().for_each(Shard::wake);
    }

    fn shutdown(&self) {
        self.shut_down.store(1, Relaxed);
        for shard in self.shards() {
            shard.drive(KernelTransport::shutdown);
            shard.wake();
        }
    }

    fn close(&self) -> Result {
        if self.node.in_callback() {
            pr_err!(
                "{}: an interface cannot be closed in a callback\n",
                self.name()
            );
            return Err(EDEADLK);
        }
        self.shutdown();
        for shard in self.shards() {
            shard.wait_until(|state| state.transport.is_finished());
        }
        // Each thread ends its round first, and with it the last callbacks.
        let threads = core::mem::take(&mut *self.threads.lock());
        drop(threads);
        for shard in self.shards() {
            let mut state = shard.lock();
            state.transport.detach(now());
            shard.enter(&mut state, WorkerPhase::Stopped);
        }
        self.node.remove(self);
        Ok(())
    }

    fn configure(&self, settings: &rgni_server::Settings) -> Result {
        let settings = IfaceSettings::new(&self.name, settings, self.shards.len())?;
        (self.ack_timeout).follow(self.name(), settings.transport.timeout);
        for shard in self.shards() {
            shard.lock().settings = settings;
            shard.drive(|transport, now| transport.configure(settings.transport, now));
            shard.wake();
        }
        Ok(())
    }

    fn submit(&self, request: &SendRequest<'_>, lent: Lent<Token>) -> Result<(), Returned> {
        self.lend(
            request.peer,
            lent,
            kernel_error,
            |transport, payload, now| transport.submit(request, payload, now),
        )
    }

    fn accept(&self, ticket: BulkTicket, lent: Lent<Token>) -> Result<(), Returned> {
        let errno = |error| match error {
            rgni_util::Error::NoMatch => ESTALE,
            _ => kernel_error(error),
        };
        self.lend(ticket.peer, lent, errno, |transport, payload, now| {
            let accepted = transport.accept(ticket, payload, now);
            accepted.inspect_err(|_| transport.refuse(ticket, now))
        })
    }

    fn hold(&self, peer: Address, limits: HoldLimits) -> Result {
        self.shard_of(peer)?
            .drive(|transport, now| transport.hold(peer, limits, now))
            .map_err(kernel_error)
    }

    fn release(&self, peer: Address) -> Result {
        self.shard_of(peer)?
            .drive(|transport, now| transport.release(peer, now))
            .map_err(kernel_error)
    }

    fn refuse(&self, ticket: BulkTicket) {
        if let Ok(shard) = self.shard_of(ticket.peer) {
            shard.drive(|transport, now| transport.refuse(ticket, now));
        }
    }

    fn peer_at(&self, index: u32) -> Option<PeerSnapshot> {
        let mut cursor = self.cursor.lock();
        // A search that finds nothing leaves no position behind.
        let mut at = core::mem::take(&mut *cursor);
        if at.index != index {
            at = Cursor::default();
        }
        while at.index < index {
            self.next_peer(&mut at)?;
        }
        self.next_peer(&mut at).inspect(|_| *cursor = at)
    }

    fn peer_control(&self, peer: Option<Address>, command: PeerAction) -> Result {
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
        if closes && !self.node.in_callback() {
            concerned().for_each(|shard| shard.wait_until(|state| !state.transport.is_closing()));
        }
        Ok(())
    }

    fn report(&self, report: StatusPart, peer: Option<Address>, file: &SeqFile) {
        match report {
            StatusPart::Stats => report::stats(self, file),
            StatusPart::Peers => report::peers(self, peer, file, |_| true),
            StatusPart::Sessions => report::peers(self, peer, file, |peer| peer.version != 0),
        }
    }

    fn clear_stats(&self) {
        for shard in self.shards() {
            shard.lock().transport.clear_counters();
        }
    }

    fn atomic(&self, request: &AtomicRequest, lent: Lent<Token>) -> Result<(), Returned> {
        let errno = |error| match error {
            rgni_util::Error::NoResource => ENOSPC,
            _ => kernel_error(error),
        };
        self.lend(request.peer, lent, errno, |transport, payload, now| {
            transport.post_atomic(request, payload, now)
        })
    }

    fn words(&self) -> &[Atomic<u64>] {
        self.words.as_deref().map_or(&[], DmaWords::all)
    }

    fn atomic_counters(&self) -> AtomicTotals {
        let mut sum = AtomicTotals::default();
        for shard in self.shards() {
            sum.merge(shard.lock().transport.atomic_counters());
        }
        sum
    }

    fn ailments(&self, reason: &mut dyn core::fmt::Write) -> u32 {
        let health = IfaceHealth::of(self);
        // A reason that is cut short still says much.
        let _ = write!(reason, "{health}");
        health.ailments()
    }

    fn reset(&self) -> Result {
        if self.node.in_callback() {
            return Err(EDEADLK);
        }
        self.ask_reset();
        self.await_reset()
    }
}
