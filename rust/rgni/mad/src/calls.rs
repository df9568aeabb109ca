// SPDX-License-Identifier: GPL-2.0

//! Our questions that wait for their answers.

use crate::envelope::GET_RESPONSE;
use crate::{MadKind, MadPacket, MadRecord};
use rgni_util::{Instant, Platform, Result, Slab, Timers};

pub(crate) struct Calls<P: Platform> {
    questions: Slab<P, MadRecord>,
    timers: Timers<P>,
}

impl<P: Platform> Calls<P> {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            questions: Slab::new(limit),
            timers: Timers::default(),
        }
    }

    pub(crate) fn add(&mut self, question: MadRecord, deadline: Instant) -> Result {
        let id = self.questions.insert(question)?;
        if let Err(error) = self.timers.add(id) {
            self.questions.remove(id);
            return Err(error);
        }
        self.timers.set(id, deadline);
        Ok(())
    }

    /// Forgets the question that `answer` is for, if it is one.
    pub(crate) fn settle(&mut self, answer: &MadPacket) {
        let gist = |mad: &MadPacket| (mad.header.tid(), mad.header.attribute());
        let asked = |question: &MadRecord| {
            gist(&question.mad) == gist(answer)
                && question.mad.datagram.to.address == answer.datagram.from.address
        };
        if answer.header.method() != GET_RESPONSE {
            return;
        }
        let mut cursor = 0;
        let mut ids = core::iter::from_fn(|| self.questions.advance(&mut cursor));
        if let Some(id) = ids.find(|&id| self.questions.get(id).is_some_and(asked)) {
            self.timers.remove(id);
            self.questions.remove(id);
        }
    }

    pub(crate) fn next_deadline(&self) -> Instant {
        self.timers.next()
    }

    /// The error record of a question whose time is up.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<MadRecord> {
        let id = self.timers.expire(now)?;
        self.timers.remove(id);
        let kind = MadKind::Error;
        (self.questions.remove(id)).map(|question| MadRecord { kind, ..question })
    }
}
