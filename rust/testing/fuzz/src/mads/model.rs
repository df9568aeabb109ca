// SPDX-License-Identifier: GPL-2.0

//! What a switch should hold, in plain lists.

use super::LIMITS;
use rgni_mad::envelope::GET_RESPONSE;
use rgni_mad::{
    ChannelId, ChannelShape, MadDelivery, MadFilter, MadFilterId, MadKind, MadPacket, MadRecord,
};
use rgni_util::Instant;
use std::collections::VecDeque;

fn matches(filter: &MadFilter<u8>, record: &MadRecord) -> bool {
    let header = record.mad.header;
    let kind_suits = match filter.kind {
        Some(kind) => kind == record.kind,
        None => record.kind != MadKind::Error,
    };
    (0..header.0.len()).all(|at| (header.0[at] ^ filter.value.0[at]) & filter.mask.0[at] == 0)
        && kind_suits
        && [None, Some(record.place.device)].contains(&filter.device)
        && [None, Some(record.place.port)].contains(&filter.port)
        && filter.veto != Some(header.method())
}

pub(super) struct Channel {
    pub(super) id: ChannelId,
    pub(super) queue: VecDeque<MadRecord>,
    shape: ChannelShape,
    /// Oldest first, each with its users.
    filters: Vec<(MadFilterId, MadFilter<u8>, u32)>,
}

impl Channel {
    pub(super) fn new(id: ChannelId, shape: ChannelShape) -> Self {
        Self {
            id,
            queue: VecDeque::new(),
            shape,
            filters: Vec::new(),
        }
    }

    pub(super) fn users(&self) -> impl Iterator<Item = (MadFilterId, u32)> + '_ {
        self.filters.iter().map(|&(id, _, users)| (id, users))
    }

    pub(super) fn add_filter(&mut self, id: MadFilterId, filter: MadFilter<u8>) {
        match self.filters.iter_mut().find(|it| it.0 == id) {
            Some((_, _, users)) => *users += 1,
            None => self.filters.push((id, filter, 1)),
        }
    }

    pub(super) fn remove_filter(&mut self, id: MadFilterId, purge: bool) -> bool {
        let Some(entry) = self.filters.iter_mut().find(|it| it.0 == id) else {
            return false;
        };
        entry.2 -= 1;
        let filter = entry.1;
        self.filters.retain(|it| it.2 > 0);
        let wanted = |record: &MadRecord| self.filters.iter().any(|it| matches(&it.1, record));
        (self.queue).retain(|record| !purge || !matches(&filter, record) || wanted(record));
        true
    }

    fn hears(&self, record: &MadRecord) -> bool {
        [None, Some(record.place)].contains(&self.shape.place)
    }
}

pub(super) struct Question {
    pub(super) record: MadRecord,
    pub(super) deadline: Instant,
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) channels: Vec<Channel>,
    questions: Vec<Question>,
}

impl Model {
    /// Channels, filters and shared buffers.
    pub(super) fn in_use(&self) -> [u32; 3] {
        let sum =
            |count: fn(&Channel) -> usize| self.channels.iter().map(count).sum::<usize>() as u32;
        let borrowed = |it: &Channel| it.queue.len().saturating_sub(it.shape.reserved as usize);
        [sum(|_| 1), sum(|it| it.filters.len()), sum(borrowed)]
    }

    /// Whether an answer to `record` would fit a question that waits. Askers avoid that.
    pub(super) fn is_asked(&self, record: &MadRecord) -> bool {
        let answer = record.mad.answer(0, &[]);
        answer.is_some_and(|answer| self.answered_by(&answer).is_some())
    }

    pub(super) fn ask(&mut self, question: Question) {
        assert!(question.record.mad.header.is_question());
        self.questions.push(question);
    }

    fn offer(&mut self, index: usize, record: &MadRecord) -> bool {
        let [.., borrowed] = self.in_use();
        let Channel { queue, shape, .. } = &mut self.channels[index];
        let waiting = queue.len() as u32;
        let fits = waiting < shape.depth && (waiting < shape.reserved || borrowed < LIMITS.buffers);
        queue.extend(fits.then_some(*record));
        fits
    }

    fn answered_by(&self, answer: &MadPacket) -> Option<usize> {
        let (header, from) = (answer.header, answer.datagram.from.address);
        self.questions.iter().position(|Question { record, .. }| {
            let asked = record.mad.header;
            (
                GET_RESPONSE,
                asked.tid(),
                asked.attribute(),
                record.mad.datagram.to.address,
            ) == (header.method(), header.tid(), header.attribute(), from)
        })
    }

    pub(super) fn dispatch(
        &mut self,
        record: &MadRecord,
        lacked_memory: impl Fn(&Channel) -> bool,
    ) -> MadDelivery {
        if let Some(index) = self.answered_by(&record.mad) {
            self.questions.remove(index);
        }
        // The last buffer goes to the channel that the switch comes to first.
        self.channels.sort_by_key(|channel| channel.id.0.slot());
        let mut delivery = MadDelivery::default();
        for index in 0..self.channels.len() {
            let channel = &self.channels[index];
            let newest = channel.filters.iter().rfind(|it| matches(&it.1, record));
            let Some(&(id, filter, _)) = newest.filter(|_| channel.hears(record)) else {
                continue;
            };
            delivery.matched += 1;
            if !lacked_memory(channel) && self.offer(index, record) {
                delivery.copies += 1;
                if filter.once {
                    self.channels[index].remove_filter(id, false);
                }
            }
        }
        if delivery.matched == 0
            && record.kind == MadKind::External
            && record.mad.header.is_question()
        {
            let takes = |it: &Channel| it.shape.takes_unclaimed && it.hears(record);
            let index = self.channels.iter().position(takes);
            if let Some(index) = index.filter(|&index| !lacked_memory(&self.channels[index])) {
                self.offer(index, record);
            }
        }
        delivery
    }

    /// Returns the next deadline.
    pub(super) fn expire(&mut self, now: Instant) -> Instant {
        self.questions.sort_by_key(|question| question.deadline);
        while self.questions.first().is_some_and(|it| it.deadline <= now) {
            let (record, kind) = (self.questions.remove(0).record, MadKind::Error);
            self.dispatch(&MadRecord { kind, ..record }, |_| false);
        }
        self.questions
            .first()
            .map_or(Instant::NEVER, |it| it.deadline)
    }
}
