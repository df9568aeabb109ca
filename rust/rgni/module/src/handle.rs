// SPDX-License-Identifier: GPL-2.0

//! An interface as its owner holds it: its threads, and the exported functions that act on it.

use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::Atomic;
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::errno::{EDEADLK, ESTALE};
use rgni_base::thread::{self, Thread};
use rgni_base::{numa, Lent};
use rgni_hal::Address;
use rgni_server::{abi, ApiClient, RawConfig, RawRequest, RawTicket, Returned, Token};
use rgni_transport::{AtomicTotals, HoldLimits};
use rgni_util::{Instant, Unaccepted};
use rgni_verbs::{kernel_error, ClientPayload, DmaWords, HalOptions};

use crate::ack_timeout::AckTimeout;
use crate::config::{self, IfaceSettings, Name};
use crate::health::IfaceHealth;
use crate::interface::{Cursor, Iface, IfaceParts};
use crate::node::Node;
use crate::shard::{Shard, WorkerPhase};
use crate::worker::Worker;
use crate::{convert, device, now, ports, report, KernelTransport};

#[pin_data]
pub(crate) struct IfaceHandle {
    #[pin]
    threads: Mutex<KVec<Thread>>,
    /// Where `peer_at` left off, so that listing all peers takes linear time.
    #[pin]
    cursor: Mutex<Cursor>,
    iface: Arc<Iface>,
    node: Arc<Node>,
}

impl IfaceHandle {
    pub(crate) fn open(
        node: Arc<Node>,
        config: &RawConfig<'_>,
        client: ApiClient,
    ) -> Result<Arc<Self>> {
        node.patcher.refresh();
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
        for (shard, &cpus) in (0..options.shards).zip(config.thread_cpus) {
            let cpu = node.verbs().quiet_cpu(&port, cpus);
            let options = HalOptions {
                shard,
                cpu,
                ..options
            };
            let made = numa::run_on(port.node, || {
                let shard =
                    Shard::new(engine, settings, node.patcher.clone()).inspect_err(|error| {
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

        let iface = Iface::new(IfaceParts {
            name,
            options,
            ack_timeout,
            incarnation,
            words,
            shards,
            verbs: node.verbs().clone(),
        })?;
        let threads = Self::spawn(&iface, config, port.node, workers)?;
        let handle = pin_init!(Self {
            threads <- new_mutex!(threads),
            cursor <- new_mutex!(Cursor::default()),
            iface,
            node,
        });
        let handle = Arc::pin_init(handle, GFP_KERNEL)?;
        handle.node.add(handle.iface.clone())?;
        Ok(handle)
    }

    fn spawn(
        iface: &Arc<Iface>,
        config: &RawConfig<'_>,
        node: Option<u32>,
        workers: KVec<KBox<Worker>>,
    ) -> Result<KVec<Thread>> {
        let mut threads = KVec::with_capacity(workers.len(), GFP_KERNEL)?;
        for (index, (mut worker, &cpus)) in workers.into_iter().zip(config.thread_cpus).enumerate()
        {
            let (name, nice, interface) = (iface.name(), config.nice, iface.clone());
            let body = move |me: &thread::Current| {
                if let Some(shard) = interface.shards().nth(index) {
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

    /// Gives pages to the peer's engine.
    #[inline(always)]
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
        match self.iface.shard_of(peer) {
            Ok(shard) => shard
                .drive(|transport, now| call(transport, ClientPayload(lent), now))
                .map_err(|Unaccepted(error, ClientPayload(lent))| Returned(errno(error), lent)),
            Err(error) => Err(Returned(error, lent)),
        }
    }
}

impl rgni_server::IfaceOps for IfaceHandle {
    fn start(&self) {
        self.iface.start();
    }

    fn shutdown(&self) {
        self.iface.shutdown();
    }

    fn close(&self) -> Result {
        if self.node.in_callback() {
            pr_err!(
                "{}: an interface cannot be closed in a callback\n",
                self.iface.name()
            );
            return Err(EDEADLK);
        }
        self.shutdown();
        for shard in self.iface.shards() {
            shard.wait_until(|state| state.transport.is_finished());
        }
        // Each thread ends its round first, and with it the last callbacks.
        let threads = core::mem::take(&mut *self.threads.lock());
        drop(threads);
        for shard in self.iface.shards() {
            let mut state = shard.lock();
            state.transport.detach(now());
            shard.enter(&mut state, WorkerPhase::Stopped);
        }
        self.node.remove(&self.iface);
        Ok(())
    }

    fn configure(&self, settings: &rgni_server::Settings) -> Result {
        self.iface.configure(settings)
    }

    fn submit(&self, request: &RawRequest<'_>, lent: Lent<Token>) -> Result<(), Returned> {
        match convert::request(request) {
            Ok(request) => self.lend(
                request.peer,
                lent,
                kernel_error,
                |transport, payload, now| transport.submit(&request, payload, now),
            ),
            Err(error) => Err(Returned(error, lent)),
        }
    }

    fn accept(&self, ticket: RawTicket, lent: Lent<Token>) -> Result<(), Returned> {
        let ticket = convert::ticket(ticket);
        let errno = |error| match error {
            rgni_util::Error::NoMatch => ESTALE,
            _ => kernel_error(error),
        };
        self.lend(ticket.peer, lent, errno, |transport, payload, now| {
            transport.accept(ticket, payload, now)
        })
    }

    fn hold(&self, peer: u32, limit: u32, spare: u32) -> Result {
        let (peer, limits) = (Address(peer), HoldLimits { limit, spare });
        self.iface
            .shard_of(peer)?
            .drive(|transport, now| transport.hold(peer, limits, now))
            .map_err(kernel_error)
    }

    fn release(&self, peer: u32) -> Result {
        self.iface
            .shard_of(Address(peer))?
            .drive(|transport, now| transport.release(Address(peer), now))
            .map_err(kernel_error)
    }

    fn refuse(&self, ticket: RawTicket) {
        let ticket = convert::ticket(ticket);
        if let Ok(shard) = self.iface.shard_of(ticket.peer) {
            shard.drive(|transport, now| transport.refuse(ticket, now));
        }
    }

    fn peer_at(&self, index: u32) -> Option<abi::rgni_peer_info> {
        let mut cursor = self.cursor.lock();
        // A search that finds nothing leaves no position behind.
        let mut at = core::mem::take(&mut *cursor);
        if at.index != index {
            at = Cursor::default();
        }
        while at.index < index {
            self.iface.next_peer(&mut at)?;
        }
        let peer = self.iface.next_peer(&mut at)?;
        *cursor = at;
        Some(convert::peer_info(peer))
    }

    fn peer_control(&self, peer: u32, command: u32) -> Result {
        let (peer, command) = (convert::peer(peer), convert::command(command)?);
        self.iface.control(peer, command, !self.node.in_callback())
    }

    fn report(&self, report: u32, peer: u32, file: &SeqFile) {
        let peers = |wanted| report::peers(&self.iface, convert::peer(peer), file, wanted);
        match report {
            abi::RGNI_REPORT_STATS => report::stats(&self.iface, file),
            abi::RGNI_REPORT_PEERS => peers(|_| true),
            abi::RGNI_REPORT_SESSIONS => peers(|peer| peer.version != 0),
            _ => {}
        }
    }

    fn clear_stats(&self) {
        self.iface.clear_stats();
    }

    fn atomic(&self, atomic: &abi::rgni_atomic, lent: Lent<Token>) -> Result<(), Returned> {
        let request = match convert::atomic(atomic) {
            Ok(request) => request,
            Err(error) => return Err(Returned(error, lent)),
        };
        let errno = |error| match error {
            rgni_util::Error::NoResource => ENOSPC,
            _ => kernel_error(error),
        };
        self.lend(request.peer, lent, errno, |transport, payload, now| {
            transport.post_atomic(&request, payload, now)
        })
    }

    fn words(&self) -> &[Atomic<u64>] {
        self.iface.shared_words().map_or(&[], |words| words.all())
    }

    fn atomic_counters(&self) -> abi::rgni_atomic_counters {
        let mut sum = AtomicTotals::default();
        for shard in self.iface.shards() {
            sum.merge(shard.lock().transport.atomic_counters());
        }
        convert::atomic_counters(&sum)
    }

    fn ailments(&self, reason: &mut dyn core::fmt::Write) -> u32 {
        let health = IfaceHealth::of(&self.iface);
        // A reason that is cut short still says much.
        let _ = write!(reason, "{health}");
        health.ailments()
    }

    fn reset(&self) -> Result {
        if self.node.in_callback() {
            return Err(EDEADLK);
        }
        self.iface.reset()
    }
}
