// SPDX-License-Identifier: GPL-2.0

//! Open management channels.

use crate::{
    client::IbClient,
    datagrams::PathListener,
    demux::{now, ChannelOwner, ChosenChannel, NodeDemux, Veto},
    error::{kernel_error, OpenError},
    options::HalOptions,
    port::IbPort,
    registry::HalEntry,
};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    Arc,
};
use kernel::{alloc::flags::GFP_KERNEL, prelude::fmt, str::CString};
use rgni_base::waker::{EventMask, Waker};
use rgni_hal::Datagram;
use rgni_ib::{Device, DmaWords, MappedWords};
use rgni_mad::{
    envelope, ChannelId, ChannelShape, MadCounters, MadDelivery, MadFilter, MadFilterId, MadKind,
    MadRecord,
};
use rgni_util::{Error, Instant, Result};

/// The connection datagrams that wait for a hal: as many as QP1 itself holds.
const HAL_DEPTH: u32 = 512;

/// An open channel, which holds the registration that all agents stand on.
///
/// Once it is closed, every call fails with `NoMatch`.
pub struct MadChannel {
    id: ChannelId,
    owner: Arc<ChannelOwner>,
    client: IbClient,
}

impl MadChannel {
    /// `waker` is woken whenever a record was meant for the channel, and when it is closed.
    pub fn open(
        client: &IbClient,
        name: kernel::fmt::Arguments<'_>,
        shape: ChannelShape,
        waker: Arc<Waker>,
    ) -> Result<Self> {
        let owner = ChannelOwner {
            name: CString::try_from_fmt(name).map_err(|_| Error::NoMemory)?,
            has_mail: Atomic::new(0),
            waker,
        };
        let owner = Arc::new(owner, GFP_KERNEL).map_err(|_| Error::NoMemory)?;
        Ok(Self {
            id: client
                .registry()
                .demux
                .with(|demux| demux.open(shape, owner.clone()))?,
            owner,
            client: client.clone(),
        })
    }

    fn demux(&self) -> &NodeDemux {
        &self.client.registry().demux
    }

    /// On return no predicate of its filters runs any more.
    pub fn close(&self) {
        if self.demux().with(|demux| demux.close(self.id)).is_ok() {
            self.owner.waker.wake();
        }
    }

    /// See [`rgni_mad::MadDemux::add_filter`].
    pub fn add_filter(&self, filter: MadFilter<Veto>) -> Result<MadFilterId> {
        self.demux().with(|demux| demux.add_filter(self.id, filter))
    }

    /// See [`rgni_mad::MadDemux::remove_filter`].
    pub fn remove_filter(&self, filter: MadFilterId, purge: bool) -> Result {
        self.demux()
            .with(|demux| demux.remove_filter(self.id, filter, purge, &ChosenChannel(None)))
    }

    /// Whether a filter has a predicate whose [identity](Predicate::identity) passes `test`.
    pub fn has_predicate(&self, test: impl Fn([usize; 2]) -> bool) -> bool {
        let passes = |veto: &Veto| matches!(veto, Veto::Custom(it) if test(it.identity()));
        self.demux().with(|demux| demux.vetoes(self.id).any(passes))
    }

    /// See [`rgni_mad::MadDemux::receive`].
    pub fn receive(&self, deadline: Instant) -> Result<MadRecord> {
        self.demux().with(|demux| {
            let record = demux.receive(self.id, now(), deadline);
            self.owner.has_mail.store(record.is_ok().into(), Relaxed);
            record
        })
    }

    /// The oldest record. It takes no lock if there is none.
    #[inline]
    pub fn poll(&self) -> Option<MadRecord> {
        // ORDERING: A record that this load misses is followed by a wake-up.
        (self.owner.has_mail.load(Relaxed) != 0).then(|| self.receive(Instant(0)).ok())?
    }

    /// What has happened to it.
    pub fn counters(&self) -> Result<MadCounters> {
        self.demux()
            .with(|demux| demux.channel(self.id).map(|(_, _, counters)| *counters))
    }

    /// Gives a record of this node's own to all channels that want it.
    pub fn inject(&self, record: &MadRecord) -> MadDelivery {
        self.demux().dispatch(record, None)
    }
}

impl Drop for MadChannel {
    fn drop(&mut self) {
        self.close();
    }
}

/// A hal's channel for connection datagrams, and its news of its device.
pub(crate) struct Subscription(MadChannel);

impl Subscription {
    #[inline(never)]
    pub(crate) fn new(
        client: &IbClient,
        options: &HalOptions,
        port: &IbPort,
        events: &Arc<EventMask>,
    ) -> Result<Self, OpenError> {
        let shape = ChannelShape {
            depth: HAL_DEPTH,
            reserved: HAL_DEPTH,
            place: None,
            takes_unclaimed: false,
        };
        let mailbox = options.mailbox(port);
        let (service, shard) = (mailbox.destination.service, mailbox.shard);
        let waker = events.waker().clone();
        let channel = MadChannel::open(client, fmt!("connect/{service:#x}/{shard}"), shape, waker);
        let channel = channel.map_err(kernel_error)?;
        let filter = MadFilter {
            kind: Some(MadKind::External),
            veto: Some(Veto::Chosen),
            ..MadFilter::of(envelope::SEND, envelope::CONNECTION)
        };
        channel.add_filter(filter).map_err(kernel_error)?;
        client.registry().add_hal(HalEntry {
            mailbox,
            options: *options,
            events: events.clone(),
            channel: channel.id,
            words: None,
            paths: None,
        })?;
        Ok(Self(channel))
    }

    /// See [`Registry::map_words`](crate::registry::Registry::map_words).
    pub(crate) fn map_words(
        &self,
        device: &Arc<Device>,
        words: Arc<DmaWords>,
    ) -> kernel::error::Result<Option<Arc<MappedWords>>> {
        self.0.client.registry().map_words(self.0.id, device, words)
    }

    /// From now on `listener` hears where each datagram came from.
    pub(crate) fn report_paths(&self, listener: PathListener) {
        self.0.client.registry().report_paths(self.0.id, listener);
    }

    #[inline]
    pub(crate) fn receive(&self) -> Option<Datagram> {
        Some(self.0.poll()?.mad.datagram)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.client.registry().remove_hal(self.0.id);
    }
}
