// SPDX-License-Identifier: GPL-2.0

//! All channels of a node, and the pools that they share.

use crate::calls::Calls;
use crate::channel::{count, ChannelState, FilterEntry};
use crate::{ChannelShape, MadCounters, MadFilter, MadFilterId, MadKind, MadLoss, MadRecord};
use rgni_util::{add, sub, Error, Id, Instant, Platform, Result, Slab, Span, Storage};

/// The least time between two complaints of one kind of [`MadLoss`].
const COMPLAINT_PACE: Span = Span::secs(5);

/// Names a channel. It goes stale when that is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelId(pub Id);

/// The sizes of a demultiplexer's pools.
#[derive(Clone, Copy, Debug)]
pub struct DemuxLimits {
    /// Channels.
    pub channels: u32,
    /// Filters of all channels.
    pub filters: u32,
    /// Buffers beyond those that channels have reserved.
    pub buffers: u32,
    /// Questions that wait for an answer.
    pub calls: u32,
}

/// The use of something that is limited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allotment {
    /// How many there are.
    pub limit: u32,
    /// How many are in use.
    pub used: u32,
    /// The most that ever were.
    pub high_water: u32,
    /// How often none was left.
    pub exhausted: u64,
}

impl Allotment {
    fn new(limit: u32) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub(crate) fn take(&mut self) -> Result {
        if self.used >= self.limit {
            count(&mut self.exhausted);
            return Err(Error::NoResource);
        }
        self.used = add!(self.used, 1);
        self.high_water = self.high_water.max(self.used);
        Ok(())
    }

    pub(crate) fn give(&mut self, amount: u32) {
        self.used = sub!(self.used, amount);
    }
}

/// What has happened to a demultiplexer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Records from the network.
    pub external: u64,
    /// Records from channels.
    pub internal: u64,
    /// Error records.
    pub errors: u64,
    /// Records of any kind that no filter matched.
    pub unclaimed: u64,
    /// The channels.
    pub channels: Allotment,
    /// The filters.
    pub filters: Allotment,
    /// The shared buffers.
    pub buffers: Allotment,
}

/// What became of a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MadDelivery {
    /// The channels with a filter that matched.
    pub matched: u32,
    /// Those of them that have a copy.
    pub copies: u32,
}

/// The host of a demultiplexer whose filters have vetoes of type `V`, and whose channels owners of
/// type `T`.
pub trait DemuxHost<V, T> {
    /// Whether a record that has passed a filter's other tests may go to `channel`.
    fn admits(&self, channel: ChannelId, veto: &V, record: &MadRecord) -> bool;

    /// A record was meant for this owner's channel, and is in its queue or counted as lost.
    fn wake(&mut self, owner: &T);

    /// It was lost. This comes at most once in five seconds for each kind of loss.
    fn complain(
        &mut self,
        owner: &T,
        loss: MadLoss,
        filter: Option<MadFilterId>,
        record: &MadRecord,
    );
}

/// Hands records to channels.
pub struct MadDemux<P: Platform, V, T> {
    channels: Slab<P, ChannelState<P, V, T>>,
    calls: Calls<P>,
    counters: Counters,
    last_filter: u64,
    quiet_of_overflow: Instant,
    quiet_of_buffers: Instant,
}

impl<P: Platform, V: PartialEq, T> MadDemux<P, V, T> {
    /// A demultiplexer without channels, which owns no memory.
    pub fn new(limits: DemuxLimits) -> Self {
        Self {
            channels: Slab::new(limits.channels),
            calls: Calls::new(limits.calls),
            counters: Counters {
                channels: Allotment::new(limits.channels),
                filters: Allotment::new(limits.filters),
                buffers: Allotment::new(limits.buffers),
                ..Counters::default()
            },
            last_filter: 0,
            quiet_of_overflow: Instant(0),
            quiet_of_buffers: Instant(0),
        }
    }

    /// Opens a channel, which has no filter yet.
    pub fn open(&mut self, shape: ChannelShape, owner: T) -> Result<ChannelId> {
        self.counters.channels.take()?;
        let opened = ChannelState::new(shape, owner).and_then(|it| Ok(self.channels.insert(it)?));
        opened
            .map(ChannelId)
            .inspect_err(|_| self.counters.channels.give(1))
    }

    /// Closes a channel, with its filters and whatever waits in it.
    pub fn close(&mut self, channel: ChannelId) -> Result<T> {
        let channel = self.channels.remove(channel.0).ok_or(Error::NoMatch)?;
        self.counters.channels.give(1);
        self.counters.filters.give(channel.filters.len() as u32);
        self.counters.buffers.give(channel.borrowed());
        Ok(channel.owner)
    }

    /// Adds a filter, or a user to an equal one of the channel's.
    pub fn add_filter(&mut self, channel: ChannelId, filter: MadFilter<V>) -> Result<MadFilterId> {
        let filters = &mut (self.channels.get_mut(channel.0).ok_or(Error::NoMatch)?).filters;
        let filter = filter.normalised()?;
        if let Some(equal) = filters.iter_mut().find(|entry| entry.filter == filter) {
            equal.users = equal.users.checked_add(1).ok_or(Error::NoResource)?;
            return Ok(equal.id);
        }
        filters.reserve(1)?;
        self.counters.filters.take()?;
        count(&mut self.last_filter);
        let id = MadFilterId(self.last_filter);
        filters.push(FilterEntry {
            id,
            filter,
            users: 1,
            matches: 0,
        })?;
        Ok(id)
    }

    /// Takes a user from a filter, which goes with its last. With `purge`, so do the waiting
    /// records that it matches and no other filter of the channel does.
    pub fn remove_filter(
        &mut self,
        id: ChannelId,
        filter: MadFilterId,
        purge: bool,
        listener: &impl DemuxHost<V, T>,
    ) -> Result {
        let channel = self.channels.get_mut(id.0).ok_or(Error::NoMatch)?;
        let position = channel.filters.iter().position(|entry| entry.id == filter);
        let gone =
            channel.release_filter(position.ok_or(Error::NoMatch)?, &mut self.counters.filters);
        if let Some(gone) = gone.filter(|_| purge) {
            let admits = |veto: &V, record: &MadRecord| listener.admits(id, veto, record);
            channel.purge(&gone, &mut self.counters.buffers, admits);
        }
        Ok(())
    }

    /// Gives one copy of `record` to each channel that wants it.
    pub fn dispatch(
        &mut self,
        record: &MadRecord,
        now: Instant,
        listener: &mut impl DemuxHost<V, T>,
    ) -> MadDelivery {
        count(match record.kind {
            MadKind::External => &mut self.counters.external,
            MadKind::Internal => &mut self.counters.internal,
            MadKind::Error => &mut self.counters.errors,
        });
        self.calls.settle(&record.mad);
        let (mut delivery, mut cursor, mut last_resort) = (MadDelivery::default(), 0, None);
        while let Some(id) = self.channels.advance(&mut cursor) {
            let hears = |it: &&ChannelState<P, V, T>| {
                it.shape.place.unwrap_or(record.place) == record.place
            };
            let Some(channel) = self.channels.get(id).filter(hears) else {
                continue;
            };
            last_resort = last_resort.or(channel.shape.takes_unclaimed.then_some(id));
            let admits =
                |veto: &V, record: &MadRecord| listener.admits(ChannelId(id), veto, record);
            if let filter @ Some(_) = channel.newest_match(record, admits) {
                let queued = self.offer(id, filter, record, now, listener).is_some();
                delivery.matched = add!(delivery.matched, 1);
                delivery.copies = add!(delivery.copies, u32::from(queued));
            }
        }
        // A record that was dropped is still claimed: overload is no unsupported attribute.
        if delivery.matched == 0 {
            count(&mut self.counters.unclaimed);
            let asked = record.kind == MadKind::External && record.mad.header.is_question();
            if let Some(id) = last_resort.filter(|_| asked) {
                self.offer(id, None, record, now, listener);
            }
        }
        delivery
    }

    /// Queues a record that came through the filter at `position`. `None` if it is lost.
    fn offer(
        &mut self,
        id: Id,
        position: Option<usize>,
        record: &MadRecord,
        now: Instant,
        listener: &mut impl DemuxHost<V, T>,
    ) -> Option<()> {
        let channel = self.channels.get_mut(id)?;
        let entry = position.and_then(|position| channel.filters.get_mut(position));
        let (filter, once) = entry.map_or((None, false), |entry| {
            count(&mut entry.matches);
            (Some(entry.id), entry.filter.once)
        });
        let result = channel.push(record, &mut self.counters.buffers);
        listener.wake(&channel.owner);
        let Err(loss) = result else {
            if let Some(position) = position.filter(|_| once) {
                channel.release_filter(position, &mut self.counters.filters);
            }
            return Some(());
        };
        let quiet_until = match loss {
            MadLoss::Overflow => &mut self.quiet_of_overflow,
            MadLoss::NoBuffer => &mut self.quiet_of_buffers,
        };
        if *quiet_until <= now {
            *quiet_until = now.after(COMPLAINT_PACE);
            listener.complain(&channel.owner, loss, filter, record);
        }
        None
    }

    /// The oldest record. Without one, `NotYet` until `deadline` and then `TimedOut`.
    pub fn receive(&mut self, id: ChannelId, now: Instant, deadline: Instant) -> Result<MadRecord> {
        let channel = self.channels.get_mut(id.0).ok_or(Error::NoMatch)?;
        (channel.pop(&mut self.counters.buffers)).ok_or(match now < deadline {
            true => Error::NotYet,
            false => Error::TimedOut,
        })
    }

    /// Has an error record follow, unless `question` is answered before `deadline`.
    pub fn expect(&mut self, question: MadRecord, deadline: Instant) -> Result {
        if !question.mad.header.is_question() {
            return Err(Error::InvalidArgument);
        }
        self.calls.add(question, deadline)
    }

    /// Dispatches the error records that are due, and returns when the next may be.
    pub fn expire(&mut self, now: Instant, listener: &mut impl DemuxHost<V, T>) -> Instant {
        while let Some(record) = self.calls.expire(now) {
            self.dispatch(&record, now, listener);
        }
        self.calls.next_deadline()
    }

    /// What has happened.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The next open channel. Start with a `cursor` of zero.
    pub fn next_channel(&self, cursor: &mut u32) -> Option<ChannelId> {
        self.channels.advance(cursor).map(ChannelId)
    }

    /// A channel's owner, shape and counters.
    pub fn channel(&self, id: ChannelId) -> Result<(&T, &ChannelShape, &MadCounters)> {
        let channel = self.channels.get(id.0).ok_or(Error::NoMatch)?;
        Ok((&channel.owner, &channel.shape, &channel.counters))
    }

    /// A channel's filters, oldest first, each with its users and its matches.
    pub fn filters(&self, id: ChannelId) -> impl Iterator<Item = (MadFilterId, u32, u64)> + '_ {
        let entries = self.channels.get(id.0).map_or(&[][..], |it| &it.filters);
        (entries.iter()).map(|entry| (entry.id, entry.users, entry.matches))
    }

    /// The vetoes of a channel's filters.
    pub fn vetoes(&self, id: ChannelId) -> impl Iterator<Item = &V> {
        let entries = self.channels.get(id.0).map_or(&[][..], |it| &it.filters);
        (entries.iter()).filter_map(|entry| entry.filter.veto.as_ref())
    }
}
