// SPDX-License-Identifier: GPL-2.0

//! The node's management channels: one [`Switch`], which every agent feeds.

use crate::{
    client::Client,
    platform::{Kernel, Plain},
    signals::Waker,
};
use core::{fmt, pin::Pin};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    Arc,
};
use kernel::{alloc::flags::GFP_KERNEL, pr_warn, str::CString};
use rgni_base::{noio, time::now_us};
use rgni_mad::{
    ChannelCounters, ChannelId, Delivery, Filter, FilterId, Limits, Listener, Loss, Pool, Record,
    Shape,
};
use rgni_util::{Error, Instant, Result};

const LIMITS: Limits = Limits {
    channels: 4096,
    filters: 16384,
    buffers: 5 * 512,
    calls: 1024,
};

/// A filter's last test. It runs under the lock of all channels.
pub trait Predicate: Send + Sync {
    /// Whether the record may pass.
    fn admits(&self, record: &Record) -> bool;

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

struct Owner {
    name: CString,
    /// Not zero if a record may wait. Changes under the lock; finding it zero needs none.
    has_mail: Atomic<u32>,
    waker: Waker,
}

type Switch = rgni_mad::Switch<Kernel<Plain>, Veto, Arc<Owner>>;

// Taken after the registry's lock, and before that of a waker.
kernel::sync::global_lock! {
    // SAFETY: Everything here is reached through a `Client`, which first calls `init`.
    unsafe(uninit) static SWITCH: Mutex<Option<Switch>> = None;
}

/// # Safety
///
/// Call it once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By the caller's promise.
    unsafe { SWITCH.init() };
}

/// Frees the tables, once no channel is left.
pub(crate) fn release() {
    *SWITCH.lock() = None;
}

fn with<R>(action: impl FnOnce(&mut Switch) -> R) -> R {
    noio::scope(|| action(SWITCH.lock().get_or_insert_with(|| Switch::new(LIMITS))))
}

fn now() -> Instant {
    Instant(now_us())
}

/// Holds the channel that [`Veto::Chosen`] admits.
struct Host(Option<ChannelId>);

impl Listener<Veto, Arc<Owner>> for Host {
    fn admits(&self, channel: ChannelId, veto: &Veto, record: &Record) -> bool {
        match veto {
            Veto::Chosen => self.0 == Some(channel),
            Veto::Custom(predicate) => predicate.admits(record),
        }
    }

    fn wake(&mut self, owner: &Arc<Owner>) {
        owner.has_mail.store(1, Relaxed);
        owner.waker.wake();
    }

    fn complain(&mut self, owner: &Arc<Owner>, loss: Loss, filter: Option<FilterId>, it: &Record) {
        let cause = match loss {
            Loss::Overflow => "is full",
            Loss::NoBuffer => "has no buffer",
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

pub(crate) fn dispatch(record: &Record, chosen: Option<ChannelId>) -> Delivery {
    with(|switch| switch.dispatch(record, now(), &mut Host(chosen)))
}

pub(crate) fn expect(question: Record, deadline: Instant) -> Result {
    with(|switch| switch.expect(question, deadline))
}

pub(crate) fn expire() -> Instant {
    with(|switch| switch.expire(now(), &mut Host(None)))
}

/// Prints the pools, and each channel with its filters.
pub(crate) fn show(out: &mut impl fmt::Write) -> fmt::Result {
    with(|switch| {
        let all = switch.counters();
        write!(
            out,
            "records external={} internal={}",
            all.external, all.internal
        )?;
        writeln!(out, " errors={} unclaimed={}", all.errors, all.unclaimed)?;
        let pools = [all.channels, all.filters, all.buffers];
        for (name, pool) in ["channels", "filters", "buffers"].into_iter().zip(pools) {
            let Pool { limit, used, .. } = pool;
            write!(out, "pool name={name} limit={limit} used={used}")?;
            writeln!(
                out,
                " high_water={} exhausted={}",
                pool.high_water, pool.exhausted
            )?;
        }
        let mut cursor = 0;
        while let Some(id) = switch.next_channel(&mut cursor) {
            let (owner, shape, it) = switch.channel(id).map_err(|_| fmt::Error)?;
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
            for (FilterId(filter), users, matches) in switch.filters(id) {
                writeln!(out, "  filter id={filter} users={users} matches={matches}")?;
            }
        }
        Ok(())
    })
}

/// An open channel, which holds the registration that all agents stand on.
///
/// Once it is closed, every call fails with `NoMatch`.
pub struct Channel {
    id: ChannelId,
    owner: Arc<Owner>,
    _client: Client,
}

impl Channel {
    /// `waker` is called whenever a record was meant for the channel, and when it is closed.
    pub fn open(
        client: &Client,
        name: kernel::fmt::Arguments<'_>,
        shape: Shape,
        waker: Waker,
    ) -> Result<Self> {
        let owner = Owner {
            name: CString::try_from_fmt(name).map_err(|_| Error::NoMemory)?,
            has_mail: Atomic::new(0),
            waker,
        };
        let owner = Arc::new(owner, GFP_KERNEL).map_err(|_| Error::NoMemory)?;
        Ok(Self {
            id: with(|switch| switch.open(shape, owner.clone()))?,
            owner,
            _client: client.clone(),
        })
    }

    pub(crate) fn id(&self) -> ChannelId {
        self.id
    }

    /// On return no predicate of its filters runs any more.
    pub fn close(&self) {
        if with(|switch| switch.close(self.id)).is_ok() {
            self.owner.waker.wake();
        }
    }

    /// See [`rgni_mad::Switch::add_filter`].
    pub fn add_filter(&self, filter: Filter<Veto>) -> Result<FilterId> {
        with(|switch| switch.add_filter(self.id, filter))
    }

    /// See [`rgni_mad::Switch::remove_filter`].
    pub fn remove_filter(&self, filter: FilterId, purge: bool) -> Result {
        with(|switch| switch.remove_filter(self.id, filter, purge, &Host(None)))
    }

    /// Whether a filter has a predicate whose [identity](Predicate::identity) passes `test`.
    pub fn has_predicate(&self, test: impl Fn([usize; 2]) -> bool) -> bool {
        let passes = |veto: &Veto| matches!(veto, Veto::Custom(it) if test(it.identity()));
        with(|switch| switch.vetoes(self.id).any(passes))
    }

    /// See [`rgni_mad::Switch::receive`].
    pub fn receive(&self, deadline: Instant) -> Result<Record> {
        with(|switch| {
            let record = switch.receive(self.id, now(), deadline);
            self.owner.has_mail.store(record.is_ok().into(), Relaxed);
            record
        })
    }

    /// The oldest record. It takes no lock if there is none.
    pub fn poll(&self) -> Option<Record> {
        // ORDERING: A record that this load misses is followed by a wake-up.
        (self.owner.has_mail.load(Relaxed) != 0).then(|| self.receive(Instant(0)).ok())?
    }

    /// What has happened to it.
    pub fn counters(&self) -> Result<ChannelCounters> {
        with(|switch| switch.channel(self.id).map(|(_, _, counters)| *counters))
    }

    /// Gives a record of this node's own to all channels that want it.
    pub fn inject(&self, record: &Record) -> Delivery {
        dispatch(record, None)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close();
    }
}
