// SPDX-License-Identifier: GPL-2.0

//! The checker: it knows every message, and what may be said about it.

use rgni_sim::{pattern, Pages, Retired, Shape};
use rgni_transport::{BulkOp, Outcome, SendOptions};
use rgni_util::{Instant, Payload, Span};
use std::collections::{BTreeMap, VecDeque};

/// The payloads that are watched after they came back.
const WATCHED: usize = 32;

/// What a test asks a node to send, and how the receiver treats it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(crate) verb: BulkOp,
    pub(crate) len: u32,
    pub(crate) shape: Shape,
    pub(crate) header_len: u32,
    pub(crate) options: SendOptions,
    pub(crate) answer: Answer,
    pub(crate) answer_after: Span,
    pub(crate) answer_shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// With a payload of this size.
    Accept(u32),
    Refuse,
    Ignore,
}

impl Plan {
    pub(crate) fn new(verb: BulkOp, len: u32) -> Self {
        Self {
            verb,
            len,
            shape: Shape::default(),
            header_len: 72,
            options: SendOptions::default(),
            answer: Answer::Accept(len),
            answer_after: Span::ZERO,
            answer_shape: Shape::default(),
        }
    }

    pub(crate) fn put(len: u32) -> Self {
        Self::new(BulkOp::Put, len)
    }

    pub(crate) fn get(len: u32) -> Self {
        Self::new(BulkOp::Get, len)
    }

    /// A small message that completes only once the receiver has it.
    pub(crate) fn ping() -> Self {
        let mut plan = Self::put(16);
        plan.options.confirm = true;
        plan
    }

    pub(crate) fn answered(self, answer: Answer) -> Self {
        Self { answer, ..self }
    }
}

/// One node's part in a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// It holds no payload.
    None,
    /// It gave its transport a payload at this time.
    Waiting(Instant),
    Ended(Outcome, Span),
    /// The node died with the payload.
    Crashed,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) plan: Plan,
    pub(crate) submitted: Instant,
    pub(crate) initiator: Part,
    pub(crate) responder: Part,
    pub(crate) arrived: bool,
    pub(crate) immediate: bool,
    pub(crate) refused: bool,
    /// The sink came back with the right bytes.
    sink_filled: bool,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) entries: Vec<Entry>,
    /// The payloads that transports hold.
    pub(crate) waiting: usize,
    /// The wire lies, so only the handling of payloads can be checked.
    pub(crate) garbled: bool,
    latest_arrival: BTreeMap<(usize, usize), usize>,
    /// When a session between two nodes last ended, on either of them.
    session_ends: BTreeMap<(usize, usize), Instant>,
    watched: VecDeque<Retired>,
}

pub(crate) fn header(id: usize, plan: &Plan) -> Vec<u8> {
    let mut header = pattern(!id as u64, plan.header_len.max(4));
    header[..4].copy_from_slice(&(id as u32).to_le_bytes());
    header
}

pub(crate) fn payload(id: usize, plan: &Plan, responder: Option<u32>) -> Pages {
    let (len, shape) = responder.map_or((plan.len, plan.shape), |len| (len, plan.answer_shape));
    let content = match (plan.verb == BulkOp::Put) == responder.is_none() {
        true => pattern(id as u64, len),
        false => vec![0; len as usize],
    };
    let tag = 2 * id as u64 + u64::from(responder.is_some());
    Pages::new(tag, shape, &content)
}

impl Ledger {
    pub(crate) fn submit(&mut self, from: usize, to: usize, plan: Plan, now: Instant) {
        self.waiting += 1;
        self.entries.push(Entry {
            from,
            to,
            plan,
            submitted: now,
            initiator: Part::Waiting(now),
            responder: Part::None,
            arrived: false,
            immediate: false,
            refused: false,
            sink_filled: false,
        });
    }

    /// Notes an arrival, with the data if it is immediate, and returns the message's id.
    pub(crate) fn arrive(
        &mut self,
        path: (usize, usize),
        head: &[u8],
        data: Option<&[u8]>,
    ) -> usize {
        let id = u32::from_le_bytes(*head.first_chunk().expect("a short header")) as usize;
        let entry = self.entries.get_mut(id).expect("nobody sent this message");
        assert_eq!((entry.from, entry.to), path, "{id} went astray");
        assert_eq!(head, header(id, &entry.plan), "{id} has a wrong header");
        assert!(!entry.arrived, "{id} arrived twice");
        let previous = self.latest_arrival.insert(path, id);
        assert!(previous < Some(id), "{id} arrived after {previous:?}");
        if let Some(data) = data {
            let plan = &entry.plan;
            assert!(
                plan.verb == BulkOp::Put && !plan.options.bulk,
                "{id} is immediate"
            );
            assert!(data == pattern(id as u64, plan.len), "{id} has wrong data");
        }
        (entry.arrived, entry.immediate) = (true, data.is_some());
        id
    }

    /// The message that a garbled header still names, if it has not arrived before.
    pub(crate) fn guess(&mut self, to: usize, head: &[u8]) -> Option<usize> {
        let id = u32::from_le_bytes(*head.first_chunk()?) as usize;
        let entry = self.entries.get_mut(id).filter(|entry| entry.to == to)?;
        (!std::mem::replace(&mut entry.arrived, true)).then_some(id)
    }

    pub(crate) fn accept(&mut self, id: usize, now: Instant) {
        self.entries[id].responder = Part::Waiting(now);
        self.waiting += 1;
    }

    pub(crate) fn complete(&mut self, payload: Pages, outcome: Outcome, now: Instant) {
        let (id, responder) = (payload.tag as usize / 2, payload.tag % 2 == 1);
        let entry = &mut self.entries[id];
        let part = match responder {
            true => &mut entry.responder,
            false => &mut entry.initiator,
        };
        let Part::Waiting(since) = *part else {
            panic!("{id} completed twice");
        };
        *part = Part::Ended(outcome, now.since(since));
        self.waiting -= 1;

        assert!(payload.guards_intact(), "bytes around {id} changed");
        let content = payload.content();
        if (entry.plan.verb == BulkOp::Put) != responder {
            assert!(
                content == pattern(id as u64, payload.size()),
                "source {id} changed"
            );
        } else if !self.garbled {
            let len = match entry.plan.answer {
                Answer::Accept(len) => len.min(payload.size()),
                _ => 0,
            };
            let (filled, rest) = content.split_at(len as usize);
            assert!(*rest == vec![0; rest.len()], "too much was written to {id}");
            entry.sink_filled = filled == pattern(id as u64, len);
        }
        let retired = payload.retire();
        self.watched.push_back(retired);
        self.inspect_retired(WATCHED);
    }

    fn inspect_retired(&mut self, keep: usize) {
        while self.watched.len() > keep {
            let retired = self.watched.pop_front().unwrap();
            assert!(
                retired.is_untouched(),
                "a payload changed after it came back"
            );
            assert!(
                !retired.is_reachable(),
                "a device can reach a returned payload"
            );
        }
    }

    pub(crate) fn end_session(&mut self, one: usize, other: usize, now: Instant) {
        self.session_ends.insert((one, other), now);
        self.session_ends.insert((other, one), now);
    }

    pub(crate) fn crash(&mut self, node: usize) {
        for entry in &mut self.entries {
            let parts = [
                (entry.from, &mut entry.initiator),
                (entry.to, &mut entry.responder),
            ];
            for (owner, part) in parts {
                if owner == node && matches!(part, Part::Waiting(_)) {
                    *part = Part::Crashed;
                    self.waiting -= 1;
                }
            }
        }
    }

    /// Checks, once all is quiet, that each payload came back within `bound` with a true outcome.
    pub(crate) fn audit(&mut self, bound: Span) {
        self.inspect_retired(0);
        for (id, entry) in self.entries.iter().enumerate() {
            let require = |holds: bool, claim: &str| assert!(holds, "{id} {claim}: {entry:?}");
            for part in [entry.initiator, entry.responder] {
                require(!matches!(part, Part::Waiting(_)), "never completed");
                let Part::Ended(outcome, took) = part else {
                    continue;
                };
                require(took <= bound, "took too long");
                if self.garbled {
                    continue;
                }
                if let (Outcome::Delivered(len), true) = (outcome, entry.responder != Part::None) {
                    let crashed = [entry.initiator, entry.responder].contains(&Part::Crashed);
                    let sink_is_gone = crashed && entry.sink() == Part::Crashed;
                    require(entry.plan.answer == Answer::Accept(len), "has a wrong size");
                    require(entry.sink_filled || sink_is_gone, "has wrong data");
                }
            }
            let (Part::Ended(outcome, _), false) = (entry.initiator, self.garbled) else {
                continue;
            };
            match outcome {
                Outcome::NotSent(_) => require(!entry.arrived, "arrived though not sent"),
                Outcome::Refused => require(entry.refused, "was not refused"),
                Outcome::Delivered(len) if entry.responder == Part::None => {
                    let Plan { verb, options, .. } = entry.plan;
                    let ended = self.session_ends.get(&(entry.from, entry.to));
                    let may_be_lost = (verb == BulkOp::Put && !options.confirm && !options.bulk)
                        && ended.is_some_and(|end| *end >= entry.submitted);
                    require(entry.immediate || may_be_lost && !entry.arrived, "was lost");
                    require(len == entry.plan.len, "has a wrong size");
                }
                Outcome::Applied(_) => require(false, "is no atomic"),
                Outcome::Delivered(_) | Outcome::Unknown(_) => {}
            }
        }
    }

    /// The messages that did not end as their plan has it.
    pub(crate) fn failures(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.went_well())
    }
}

impl Entry {
    fn sink(&self) -> Part {
        match self.plan.verb {
            BulkOp::Put => self.responder,
            BulkOp::Get => self.initiator,
        }
    }

    pub(crate) fn went_well(&self) -> bool {
        let delivered = |part| matches!(part, Part::Ended(Outcome::Delivered(_), _));
        match self.plan.answer {
            _ if self.immediate => delivered(self.initiator),
            Answer::Accept(_) => delivered(self.initiator) && delivered(self.responder),
            _ => matches!(self.initiator, Part::Ended(Outcome::Refused, _)),
        }
    }
}
