// SPDX-License-Identifier: GPL-2.0

//! Our questions that wait for their answers.

use crate::envelope::GET_RESPONSE;
use crate::{Kind, Mad, Record};
use rgni_util::{Instant, Platform, Result, Slab, Timers};

pub(crate) struct Calls<P: Platform> {
    questions: Slab<P, Record>,
    timers: Timers<P>,
}

impl<P: Platform> Calls<P> {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            questions: Slab::new(limit),
            timers: Timers::default(),
        }
    }

    pub(crate) fn add(&mut self, question: Record, deadline: Instant) -> Result {
        let id = self.questions.insert(question)?;
        if let Err(error) = self.timers.add(id) {
            self.questions.remove(id);
            return Err(error);
        }
        self.timers.set(id, deadline);
        Ok(())
    }

    /// Forgets the question that `answer` is for, if it is one.
    pub(crate) fn settle(&mut self, answer: &Mad) {
        let gist = |mad: &Mad| (mad.header.tid(), mad.header.attribute());
        let asked = |question: &Record| {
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
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Record> {
        let id = self.timers.expire(now)?;
        self.timers.remove(id);
        let kind = Kind::Error;
        (self.questions.remove(id)).map(|question| Record { kind, ..question })
    }
}
