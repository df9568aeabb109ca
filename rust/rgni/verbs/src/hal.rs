// SPDX-License-Identifier: GPL-2.0

//! The kernel's [`Hal`].

use crate::{
    channel::Subscription,
    client::IbClient,
    commands::{Blueprint, CommandBox, QpResult, SlowCommands, VerbResult},
    datagrams::DatagramQueue,
    error::{engine_error, OpenError},
    event::{CONTROL, FATAL, PATH, QP_ERROR, SHORTAGE},
    mad_sender::check_class_passes,
    memory::{Mappings, MrTable},
    options::HalOptions,
    platform::{slow_verbs, ClientPayload, Hooks, Kernel, SlowVerbs},
    port::{IbPort, MtuGauge},
    qp_table::{QpPhase, QpTable},
    receives::ReceiveSide,
    sender::UdSender,
    work::SendSide,
};
use kernel::{
    alloc::{flags::GFP_KERNEL, KBox},
    page::PAGE_SIZE,
    sync::{atomic::Full, Arc},
};
use rgni_base::waker::{EventMask, Waker};
use rgni_hal::{
    Atomicity, Connection, Datagram, Destination, Direction, Hal, HalEvent, Limits, MappingId,
    MrId, Priority, QpEvent, QpId, Remote, Work,
};
use rgni_ib::{Chain, Cq, CqPoller, DmaBuffer, DmaWords, MappedWords, Pd, StoppedQp};
use rgni_mad::MadPacket;
use rgni_util::{must, Error, Result, Unaccepted};

type KernelEvent = HalEvent<DmaBuffer>;

/// How often in one call the CQ may be polled without an event. A driver that keeps claiming
/// completions and has none must not hold the thread.
const MAX_FUTILE_POLLS: u32 = 16;

/// What [`Hal::poll`] does next, once it has reported the completions that it has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PollStep {
    /// Nothing, while the waker's generation is the one that was seen.
    Sleep,
    Poll,
    /// It acts on the news. That waits until the CQ has been emptied once since they came, since
    /// a completion says more about a failure than an event does, may vanish with its QP, and may
    /// name an old QP that had the address of a new one.
    Control,
    Arm,
}

/// All that does not depend on the [`Hooks`].
struct HalState {
    step: PollStep,
    waker: Arc<Waker>,
    seen: u64,
    /// The events that [`PollStep::Control`] has yet to act on.
    news: u32,
    /// The completions that may still be older than those.
    backlog: u32,
    /// `None` until the device fails, and then whether that has been reported.
    fatal: Option<bool>,
    poller: CqPoller,
    cq_entries: u32,
    qps: QpTable,
    sends: SendSide,
    receives: ReceiveSide,
    mrs: MrTable,
    words: Option<Arc<DmaWords>>,
    /// The same, if the device can act on them.
    mapped_words: Option<Arc<MappedWords>>,
    options: HalOptions,
    events: Arc<EventMask>,
    // These come last. They hold the registration, whose end waits for all that is on a device.
    datagrams: DatagramQueue,
    commands: SlowCommands,
    subscription: Subscription,
}

impl HalState {
    /// Not inlined, to keep the parts off the stack of a caller that goes on. Nor are the larger
    /// constructors that it calls.
    #[inline(never)]
    fn open(
        client: &IbClient,
        (options, port): (&HalOptions, &IbPort),
        words: Option<Arc<DmaWords>>,
        (waker, slow): (Arc<Waker>, SlowVerbs),
    ) -> Result<KBox<Self>, OpenError> {
        let (device, events) = (&port.device, EventMask::new(waker.clone())?);
        let subscription = Subscription::new(client, options, port, &events)?;
        let gauge = MtuGauge::new(port)?;
        gauge.read(device)?;
        let mut caps = HalOptions::caps(port);
        let wanted = words.clone().filter(|_| caps.atomics != Atomicity::None);
        let mapped_words = match wanted.map(|it| subscription.map_words(device, it)) {
            Some(Ok(None)) => {
                // The CPU then serves all atomics.
                caps.atomics = Atomicity::None;
                None
            }
            mapped => mapped.transpose()?.flatten(),
        };
        let all = words.as_deref().map_or(&[][..], DmaWords::all);
        let limits = Limits {
            words: all.len() as u32,
            ..options.limits(port, &caps)?
        };
        if size_of_val(all).div_ceil(PAGE_SIZE) > limits.mr_pages as usize {
            return Err(OpenError::Unsupported("regions as large as atomic_bytes"));
        }

        let (pd, cq_entries) = (Pd::new(device.clone())?, caps.completions(&limits));
        let vector = device.vector_of(options.cpu);
        let poller = Cq::create(pd.clone(), cq_entries, vector, events.clone())?;
        let (receives, source) = ReceiveSide::new(poller.cq(), &caps, &limits)?;
        let cap = HalOptions::probe_qp(port, &source, &limits)?;
        let blueprint = Blueprint {
            pd: pd.clone(),
            source,
            port: port.number,
            cap,
            gauge,
            mr_pages: limits.mr_pages,
        };
        let sender = UdSender::new(options.origin(port), pd, slow, events.clone());
        let chain = Chain::new(cap.depth, cap.sges)?;
        let datagrams = DatagramQueue::new(client, sender)?;
        if device.has_administrator(port.number) {
            subscription.report_paths(datagrams.listener(options.origin(port), events.clone()));
        }
        let commands = SlowCommands::new(client, blueprint, slow, events.clone())?;
        let attr = device.attr();
        let max_qp = attr.max_qp.min(caps.most_qps(&limits).unwrap_or(u32::MAX));
        // Nothing fails from here on, so the state need not be built on the stack first.
        let room = KBox::new_uninit(GFP_KERNEL)?;
        let state = Self {
            step: PollStep::Poll,
            seen: waker.generation(),
            waker,
            news: 0,
            backlog: 0,
            fatal: None,
            poller,
            cq_entries,
            qps: QpTable::new(max_qp, events.clone()),
            sends: SendSide::new(limits, chain),
            receives,
            mrs: MrTable::new(attr.max_mr),
            words,
            mapped_words,
            options: *options,
            datagrams,
            commands,
            events,
            subscription,
        };
        Ok(KBox::write(room, state))
    }

    fn connect(&mut self, id: QpId, connection: &Connection) -> Result {
        let slot = self.qps.live(id)?;
        match slot.phase {
            QpPhase::Created | QpPhase::Routing => {}
            QpPhase::Connecting => return Ok(()),
            _ => return Err(Error::InvalidState),
        }
        if slot.peer.is_none() {
            let (limits, size) = (&self.sends.limits, self.receives.buffer_size());
            let attributes = self.options.connect_attr(connection, limits, size)?;
            let qp = must!(slot.qp.as_mut()).ok_or(Error::InvalidState)?;
            self.receives.attach(qp, id).map_err(engine_error)?;
            slot.peer = Some((connection.peer, attributes));
        }
        let peer = slot.peer.map_or(connection.peer, |it| it.0);
        let path = self
            .datagrams
            .update(|routes, now| routes.path(peer, now))?;
        self.qps.connect(id.0, path, &mut self.commands);
        Ok(())
    }

    fn finish_commands(&mut self) {
        self.commands.set_closing(true);
        (self.commands).finish(|id, result| self.qps.follow_up(id, result));
        self.commands.set_closing(self.fatal.is_some());
    }

    /// Leaves [`PollStep::Sleep`] if there was a wake-up.
    #[inline]
    fn is_awake(&mut self) -> bool {
        if self.step == PollStep::Sleep {
            let generation = self.waker.generation();
            if core::mem::replace(&mut self.seen, generation) == generation {
                return false;
            }
            self.step = PollStep::Poll;
        }
        true
    }

    fn poll(&mut self) -> Option<KernelEvent> {
        let mut polls = 0;
        loop {
            if let event @ Some(_) = self.sends.next_ended(&mut self.qps, &mut self.mrs) {
                return event;
            }
            if let Some(wc) = self.poller.pop() {
                if let Some(index) = wc.qp_index() {
                    self.sends.complete(&wc, index, &mut self.qps);
                } else if let event @ Some(_) =
                    self.receives.complete(&wc, &mut self.qps, &mut self.mrs)
                {
                    return event;
                }
                polls = 0;
                continue;
            }
            match self.step {
                PollStep::Sleep => self.is_awake().then_some(())?,
                PollStep::Poll => {
                    polls += 1;
                    self.poll_cq();
                }
                PollStep::Control => match self.control() {
                    None => (self.news, self.step) = (0, PollStep::Arm),
                    event => return event,
                },
                PollStep::Arm => {
                    if let Some(buffer) = self.receives.reclaim() {
                        return Some(HalEvent::Unused(buffer));
                    }
                    let armed = self.poller.cq().arm().unwrap_or_else(|_| self.lose_cq());
                    self.step = if armed {
                        PollStep::Sleep
                    } else {
                        PollStep::Poll
                    };
                    if !armed && polls >= MAX_FUTILE_POLLS {
                        self.waker.wake();
                        return None;
                    }
                }
            }
        }
    }

    #[inline]
    fn poll_cq(&mut self) {
        if self.news == 0 {
            self.news = self.events.take();
            if self.news != 0 {
                self.hear();
            }
        }
        let drained = self.poller.poll().unwrap_or_else(|_| self.lose_cq());
        // Under a steady load the CQ may never be empty, but it can only have held so many.
        self.backlog = self.backlog.saturating_sub(CqPoller::BATCH as u32);
        if self.news != 0 && (drained || self.backlog == 0) {
            self.step = PollStep::Control;
        } else if drained {
            self.step = PollStep::Arm;
        }
    }

    /// Returns true, since a CQ that fails counts as empty and as armed.
    #[cold]
    fn lose_cq(&mut self) -> bool {
        if self.fatal.is_none() {
            self.events.raise(FATAL);
        }
        true
    }

    /// Acts on those of the news that do not have to wait for [`PollStep::Control`].
    #[cold]
    fn hear(&mut self) {
        self.backlog = self.cq_entries;
        if self.news & FATAL != 0 {
            self.fatal.get_or_insert(false);
            self.commands.set_closing(true);
        }
        self.datagrams.hear(self.news);
        if self.news & PATH != 0 {
            let routes = self.datagrams.routes();
            (self.qps).connect_routed(|peer| routes.peek(peer), &mut self.commands);
        }
        if self.news & CONTROL != 0 {
            self.commands.collect();
        }
    }

    #[cold]
    fn control(&mut self) -> Option<KernelEvent> {
        if self.fatal == Some(false) {
            self.fatal = Some(true);
            return Some(HalEvent::Fatal);
        }
        if self.news & QP_ERROR != 0 {
            self.news &= !QP_ERROR;
            self.qps.collect_failures();
        }
        if let event @ Some(_) = self.qps.next_broken() {
            return event;
        }
        while let Some((job, result)) = self.commands.next() {
            match self.qps.follow_up(job.id, result) {
                Ok(verb) => self.commands.start(job, verb),
                Err(result) => match self.command_ended(job, result) {
                    None => {}
                    event => return event,
                },
            }
        }
        let short = (self.news & SHORTAGE != 0).then(|| self.datagrams.routes().next_shortage());
        short.flatten().map(HalEvent::DatagramFailed)
    }

    fn command_ended(&mut self, job: CommandBox, result: VerbResult) -> Option<KernelEvent> {
        match result {
            VerbResult::Qp(QpResult::Stopped(stopped)) => self.qp_stopped(job, stopped),
            VerbResult::Qp(result) => self.qps.settle(job, result),
            VerbResult::MrCreated(mr) => Some(HalEvent::MrCreated(self.mrs.created(
                job,
                mr,
                &mut self.commands,
            ))),
            VerbResult::MrDestroyed(token, _memory) => token.map(HalEvent::MrDestroyed),
        }
    }

    /// Reports the work that a QP has left, one piece at a time, and then its end.
    fn qp_stopped(
        &mut self,
        job: CommandBox,
        mut stopped: Option<StoppedQp>,
    ) -> Option<KernelEvent> {
        let (qp, owner) = (QpId(job.id), must!(self.qps.slots.get(job.id))?.owner);
        if let Some(ended) = stopped.as_mut().and_then(StoppedQp::pop_ended) {
            (self.commands).put_back(job, VerbResult::Qp(QpResult::Stopped(stopped)));
            return Some(self.sends.report(qp, owner, ended, &mut self.mrs));
        }
        if let Some(stopped) = &stopped {
            self.receives.detach(stopped);
        }
        self.qps.slots.remove(qp.0);
        let event = QpEvent::Destroyed;
        Some(HalEvent::Qp { qp, owner, event })
    }
}

impl Drop for HalState {
    /// Each object would destroy itself, but one after the other.
    fn drop(&mut self) {
        self.commands.set_closing(true);
        let mut cursor = 0;
        while let Some(id) = self.qps.slots.advance(&mut cursor) {
            self.qps.destroy(QpId(id), &mut self.commands);
        }
        self.finish_commands();
        // The QPs' work lets go of its MRs.
        self.commands.discard();
        self.mrs.destroy_all(&mut self.commands);
        self.finish_commands();
        self.commands.discard();
    }
}

/// A share of a port of a verbs device.
///
/// [`Hal::poll`] arms the CQ before it returns `None`, so the owner may then sleep until its waker
/// is woken.
pub struct Verbs<H: Hooks> {
    // The state keeps in use what the device can still reach. It is dropped last, since it holds
    // the registration.
    mappings: Mappings<H::Token>,
    state: KBox<HalState>,
}

impl<H: Hooks> Verbs<H> {
    /// Opens a hal, which wakes `waker` when it has an event or a datagram.
    ///
    /// When its device is removed it reports [`HalEvent::Fatal`], and the removal waits until it
    /// is dropped.
    pub fn open(
        client: &IbClient,
        options: &HalOptions,
        words: Option<Arc<DmaWords>>,
        waker: Arc<Waker>,
    ) -> Result<Self, OpenError> {
        options.check()?;
        let port = IbPort::find(client.registry(), options.interface)?;
        if let Some(pkey) = options.pkey {
            let index = port.device.pkey_index(port.number, pkey);
            index.map_err(|_| OpenError::NoPartition(pkey))?;
        }
        if port.device.quirks().filters_mads {
            check_class_passes(client, &port)?;
        }
        Ok(Self {
            mappings: Mappings::new(port.device.clone(), &client.0.reserve)?,
            state: HalState::open(client, (options, &port), words, (waker, slow_verbs::<H>))?,
        })
    }
}

#[cfg(rgni_kunit)]
impl<H: Hooks> Verbs<H> {
    pub(crate) fn mapped_words(&self) -> Option<&Arc<MappedWords>> {
        self.state.mapped_words.as_ref()
    }

    pub(crate) fn path_to(&self, peer: rgni_hal::Address) -> Option<Arc<rgni_ib::Path>> {
        self.state.datagrams.routes().peek(peer)
    }
}

impl<H: Hooks> Hal for Verbs<H> {
    type Platform = Kernel<H>;

    #[inline]
    fn limits(&self) -> Limits {
        self.state.sends.limits
    }

    fn send_datagram(&mut self, to: Destination, payload: &[u8], priority: Priority) -> Result {
        let mad = MadPacket::connection(self.state.options.destination(), to, payload);
        let mad = mad.ok_or(Error::InvalidArgument)?;
        (self.state.datagrams).update(|routes, now| routes.send(&mad, priority, now))
    }

    #[inline]
    fn receive_datagram(&mut self) -> Option<Datagram> {
        self.state.subscription.receive()
    }

    fn create_qp(&mut self, owner: u64) -> Result<QpId> {
        // Its own receive buffers, if it has any, stay mapped.
        self.mappings.hold_reserve()?;
        let state = &mut *self.state;
        state.qps.create(owner, &mut state.commands)
    }

    fn connect(&mut self, qp: QpId, connection: &Connection) -> Result {
        self.state.connect(qp, connection)
    }

    fn destroy_qp(&mut self, qp: QpId) {
        let state = &mut *self.state;
        state.qps.destroy(qp, &mut state.commands);
    }

    #[inline(always)]
    fn post_receive(&mut self, mut buffer: DmaBuffer) -> Result<(), Unaccepted<DmaBuffer>> {
        if !buffer.is_mapped() {
            if let Err(error) = self.mappings.map_receive(&mut buffer) {
                return Err(Unaccepted(error, buffer));
            }
        }
        self.state.receives.post(buffer)
    }

    fn map(
        &mut self,
        payload: ClientPayload<H::Token>,
        offset: u32,
        len: u32,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<ClientPayload<H::Token>>> {
        let range = (offset, len, self.limits().fragments);
        self.mappings.map(payload, range, direction)
    }

    #[inline]
    fn sge_len(&self, mapping: MappingId, segment: u32) -> Option<u32> {
        self.mappings.mapped.get(mapping.0)?.segment_len(segment)
    }

    fn bindable_len(&mut self, mapping: MappingId) -> Result<u32> {
        self.mappings.bindable_len(mapping, self.limits().mr_pages)
    }

    fn unmap(&mut self, mapping: MappingId) -> Result<ClientPayload<H::Token>> {
        self.mappings.unmap(mapping)
    }

    fn create_mr(&mut self) -> Result {
        let state = &mut *self.state;
        state.mrs.create(&mut state.commands)
    }

    fn bind_mr(&mut self, mr: MrId, mapping: MappingId) -> Result<Remote> {
        let table = self.mappings.mapped.get(mapping.0).ok_or(Error::NoMatch)?;
        self.state.mrs.bind(mr, |mr| mr.bind(table))
    }

    fn bind_words(&mut self, mr: MrId) -> Result<Remote> {
        let state = &mut *self.state;
        let words = state.mapped_words.as_ref().ok_or(Error::InvalidState)?;
        state.mrs.bind(mr, |mr| mr.bind_words(words))
    }

    fn swap_word(&self, index: u32, expected: u64, new: u64) -> Option<u64> {
        let word = self.state.words.as_ref()?.all().get(index as usize);
        let word = word.filter(|_| self.limits().atomics != Atomicity::Device)?;
        let (Ok(old) | Err(old)) = word.cmpxchg(expected, new, Full);
        Some(old)
    }

    fn destroy_mr(&mut self, mr: MrId, token: u64) -> Result {
        let state = &mut *self.state;
        state.mrs.destroy(mr, token, &mut state.commands)
    }

    #[inline(always)]
    fn post(
        &mut self,
        qp: QpId,
        token: u64,
        work: Work<DmaBuffer>,
    ) -> Result<(), Unaccepted<Work<DmaBuffer>>> {
        let state = &mut *self.state;
        let tables = (&mut state.qps, &mut state.mrs, &self.mappings);
        let posted = state.sends.post(tables, qp, token, work);
        posted.inspect_err(|refused| self.mappings.make_room(refused.0))
    }

    #[inline]
    fn ring(&mut self, qp: QpId) {
        let state = &mut *self.state;
        state.sends.ring(&mut state.qps, qp);
    }

    fn finish_destroying(&mut self) {
        self.state.finish_commands();
    }

    #[inline]
    fn poll(&mut self) -> Option<KernelEvent> {
        self.state.is_awake().then(|| self.state.poll())?
    }
}
