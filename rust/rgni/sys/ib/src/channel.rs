// SPDX-License-Identifier: GPL-2.0

//! The node's management channels: one [`KernelDemux`], which every agent feeds.

use crate::{
    client::IbClient,
    event_mask::Waker,
    platform::{Kernel, Plain},
};
use core::{fmt, pin::Pin};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    Arc,
};
use kernel::{alloc::flags::GFP_KERNEL, pr_warn, str::CString};
use rgni_base::{noio, time::now_us};
use rgni_mad::{
    Allotment, ChannelId, ChannelShape, DemuxHost, DemuxLimits, MadCounters, MadDelivery,
    MadFilter, MadFilterId, MadLoss, MadRecord,
};
use rgni_util::{Error, Instant, Result};

const LIMITS: DemuxLimits = DemuxLimits {
    channels: 4096,
    filters: 16384,
    buffers: 5 * 512,
    calls: 1024,
};

/// A filter's last test. It runs under the lock of all channels.
pub trait Predicate: Send + Sync {
    /// Whether the record may pass.
    fn admits(&self, record: &MadRecord) -> bool;

    /// The same for two predicates that do the same.
    fn identity(&self) -> [usize; 2];
}

/// What has the last word in a filter.
pub enum Veto {
    /// The channel must be the one that was chosen for a connection datagram.
    Chosen,
    /// A user's own test.
    Custom(Arc<dyn Predicate>),
}

impl PartialEq for Veto {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Chosen, Self::Chosen) => true,
            (Self::Custom(one), Self::Custom(other)) => one.identity() == other.identity(),
            _ => false,
        }
    }
}

struct ChannelOwner {
    name: CString,
    /// Not zero if a record may wait. Changes under the lock; finding it zero needs none.
    has_mail: Atomic<u32>,
    waker: Waker,
}

type KernelDemux = rgni_mad::MadDemux<Kernel<Plain>, Veto, Arc<ChannelOwner>>;

// Taken after the registry's lock, and before that of a waker.
kernel::sync::global_lock! {
    // SAFETY: Everything here is reached through an `IbClient`, which first calls `init`.
    unsafe(uninit) static DEMUX: Mutex<Option<KernelDemux>> = None;
}

/// # Safety
///
/// Call it once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By the caller's promise.
    unsafe { DEMUX.init() };
}

/// Frees the tables, once no channel is left.
pub(crate) fn release() {
    *DEMUX.lock() = None;
}

fn with<R>(action: impl FnOnce(&mut KernelDemux) -> R) -> R {
    noio::scope(|| action(DEMUX.lock().get_or_insert_with(|| KernelDemux::new(LIMITS))))
}

fn now() -> Instant {
    Instant(now_us())
}

/// Holds the channel that [`Veto::Chosen`] admits.
struct ChosenChannel(Option<ChannelId>);

impl DemuxHost<Veto, Arc<ChannelOwner>> for ChosenChannel {
    fn admits(&self, channel: ChannelId, veto: &Veto, record: &MadRecord) -> bool {
        match veto {
            Veto::Chosen => self.0 == Some(channel),
            Veto::Custom(predicate) => predicate.admits(record),
        }
    }

    fn wake(&mut self, owner: &Arc<ChannelOwner>) {
        owner.has_mail.store(1, Relaxed);
        owner.waker.wake();
    }

    fn complain(
        &mut self,
        owner: &Arc<ChannelOwner>,
        loss: MadLoss,
        filter: Option<MadFilterId>,
        it: &MadRecord,
    ) {
        let cause = match loss {
            MadLoss::Overflow => "is full",
            MadLoss::NoBuffer => "has no buffer",
        };
        let (header, source) = (it.mad.header, it.mad.datagram.from.address);
        pr_warn!(
            "channel {} {}: dropped method {:#x}, attribute {:#x}, filter {}, from {}, TID {:#x}\n",
            &*owner.name,
            cause,
            header.method(),
            header.attribute(),
            filter.map_or(0, |filter| filter.0),
            format_args!("{source}"),
            header.tid()
        );
    }
}

pub(crate) fn dispatch(record: &MadRecord, chosen: Option<ChannelId>) -> MadDelivery {
    with(|demux| demux.dispatch(record, now(), &mut ChosenChannel(chosen)))
}

pub(crate) fn expect(question: MadRecord, deadline: Instant) -> Result {
    with(|demux| demux.expect(question, deadline))
}

pub(crate) fn expire() -> Instant {
    with(|demux| demux.expire(now(), &mut ChosenChannel(None)))
}

/// Prints the pools, and each channel with its filters.
pub(crate) fn show(out: &mut impl fmt::Write) -> fmt::Result {
    with(|demux| {
        let all = demux.counters();
        write!(
            out,
            "records external={} internal={}",
            all.external, all.internal
        )?;
        writeln!(out, " errors={} unclaimed={}", all.errors, all.unclaimed)?;
        let pools = [all.channels, all.filters, all.buffers];
        for (name, pool) in ["channels", "filters", "buffers"].into_iter().zip(pools) {
            let Allotment { limit, used, .. } = pool;
            write!(out, "pool name={name} limit={limit} used={used}")?;
            writeln!(
                out,
                " high_water={} exhausted={}",
                pool.high_water, pool.exhausted
            )?;
        }
        let mut cursor = 0;
        while let Some(id) = demux.next_channel(&mut cursor) {
            let (owner, shape, it) = demux.channel(id).map_err(|_| fmt::Error)?;
            let name = owner.name.to_str().unwrap_or_default();
            write!(
                out,
                "channel name={name} depth={} waiting={}",
                shape.depth, it.waiting
            )?;
            write!(
                out,
                " high_water={} matched={} queued={}",
                it.high_water, it.matched, it.queued
            )?;
            writeln!(
                out,
                " overflowed={} no_buffer={}",
                it.overflowed, it.no_buffer
            )?;
            for (MadFilterId(filter), users, matches) in demux.filters(id) {
                writeln!(out, "  filter id={filter} users={users} matches={matches}")?;
            }
        }
        Ok(())
    })
}

/// An open channel, which holds the registration that all agents stand on.
///
/// Once it is closed, every call fails with `NoMatch`.
pub struct MadChannel {
    id: ChannelId,
    owner: Arc<ChannelOwner>,
    _client: IbClient,
}

impl MadChannel {
    /// `waker` is called whenever a record was meant for the channel, and when it is closed.
    pub fn open(
        client: &IbClient,
        name: kernel::fmt::Arguments<'_>,
        shape: ChannelShape,
        waker: Waker,
    ) -> Result<Self> {
        let owner = ChannelOwner {
            name: CString::try_from_fmt(name).map_err(|_| Error::NoMemory)?,
            has_mail: Atomic::new(0),
            waker,
        };
        let owner = Arc::new(owner, GFP_KERNEL).map_err(|_| Error::NoMemory)?;
        Ok(Self {
            id: with(|demux| demux.open(shape, owner.clone()))?,
            owner,
            _client: client.clone(),
        })
    }

    pub(crate) fn id(&self) -> ChannelId {
        self.id
    }

    /// On return no predicate of its filters runs any more.
    pub fn close(&self) {
        if with(|demux| demux.close(self.id)).is_ok() {
            self.owner.waker.wake();
        }
    }

    /// See [`rgni_mad::MadDemux::add_filter`].
    pub fn add_filter(&self, filter: MadFilter<Veto>) -> Result<MadFilterId> {
        with(|demux| demux.add_filter(self.id, filter))
    }

    /// See [`rgni_mad::MadDemux::remove_filter`].
    pub fn remove_filter(&self, filter: MadFilterId, purge: bool) -> Result {
        with(|demux| demux.remove_filter(self.id, filter, purge, &ChosenChannel(None)))
    }

    /// Whether a filter has a predicate whose [identity](Predicate::identity) passes `test`.
    pub fn has_predicate(&self, test: impl Fn([usize; 2]) -> bool) -> bool {
        let passes = |veto: &Veto| matches!(veto, Veto::Custom(it) if test(it.identity()));
        with(|demux| demux.vetoes(self.id).any(passes))
    }

    /// See [`rgni_mad::MadDemux::receive`].
    pub fn receive(&self, deadline: Instant) -> Result<MadRecord> {
        with(|demux| {
            let record = demux.receive(self.id, now(), deadline);
            self.owner.has_mail.store(record.is_ok().into(), Relaxed);
            record
        })
    }

    /// The oldest record. It takes no lock if there is none.
    pub fn poll(&self) -> Option<MadRecord> {
        // ORDERING: A record that this load misses is followed by a wake-up.
        (self.owner.has_mail.load(Relaxed) != 0).then(|| self.receive(Instant(0)).ok())?
    }

    /// What has happened to it.
    pub fn counters(&self) -> Result<MadCounters> {
        with(|demux| demux.channel(self.id).map(|(_, _, counters)| *counters))
    }

    /// Gives a record of this node's own to all channels that want it.
    pub fn inject(&self, record: &MadRecord) -> MadDelivery {
        dispatch(record, None)
    }
}

impl Drop for MadChannel {
    fn drop(&mut self) {
        self.close();
    }
}
