// SPDX-License-Identifier: GPL-2.0

//! The node's management channels: one [`KernelDemux`], which every agent feeds.

use crate::platform::{Kernel, Plain};
use core::fmt;
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    Arc, Mutex,
};
use kernel::{new_mutex, prelude::*, str::CString};
use rgni_base::{noio, time::now_us, waker::Waker};
use rgni_mad::{
    Allotment, ChannelId, DemuxHost, DemuxLimits, MadDelivery, MadFilterId, MadLoss, MadRecord,
};
use rgni_util::Instant;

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

pub(crate) struct ChannelOwner {
    pub(crate) name: CString,
    /// Not zero if a record may wait. Changes under the lock; finding it zero needs none.
    pub(crate) has_mail: Atomic<u32>,
    pub(crate) waker: Arc<Waker>,
}

type KernelDemux = rgni_mad::MadDemux<Kernel<Plain>, Veto, Arc<ChannelOwner>>;

pub(crate) fn now() -> Instant {
    Instant(now_us())
}

/// Holds the channel that [`Veto::Chosen`] admits.
pub(crate) struct ChosenChannel(pub(crate) Option<ChannelId>);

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

#[pin_data]
pub(crate) struct NodeDemux {
    #[pin]
    demux: Mutex<KernelDemux>,
}

impl NodeDemux {
    /// Lockdep compares names by address, so the mutex's must not be copied into other crates.
    #[inline(never)]
    pub(crate) fn new() -> impl PinInit<Self> {
        let demux = new_mutex!(KernelDemux::new(LIMITS));
        pin_init!(Self { demux <- demux })
    }

    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut KernelDemux) -> R) -> R {
        noio::scope(|| action(&mut self.demux.lock()))
    }

    pub(crate) fn dispatch(&self, record: &MadRecord, chosen: Option<ChannelId>) -> MadDelivery {
        self.with(|demux| demux.dispatch(record, now(), &mut ChosenChannel(chosen)))
    }

    pub(crate) fn expire(&self) -> Instant {
        self.with(|demux| demux.expire(now(), &mut ChosenChannel(None)))
    }

    /// Prints the pools, and each channel with its filters.
    pub(crate) fn show(&self, out: &mut impl fmt::Write) -> fmt::Result {
        self.with(|demux| {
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
}
