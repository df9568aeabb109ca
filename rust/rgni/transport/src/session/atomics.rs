// SPDX-License-Identifier: GPL-2.0

//! The atomics that a session has started.
//!
//! No verb is posted twice: one whose connection fails ends with an unknown outcome. A request to
//! the peer's CPU is numbered like a message, so it takes effect once whatever happens to the
//! connection.

use super::Session;
use crate::atomic::{way, Way};
use crate::atomic_progress::{AtomicProgress, AtomicStep};
use crate::frames::Contents;
use crate::operation::{Queue, Stage};
use crate::report::count;
use crate::shared::Shared;
use crate::{AtomicRequest, Cause, Outcome};
use rgni_atomic::{Atomic, ByteOrder};
use rgni_hal::{Failure, Hal, Remote};
use rgni_util::{add, must, Error, Id, Result};
use rgni_wire::frame::{Builder, Errand, ErrandResult, FrameRecord};

/// The most that one side has under way in a session.
pub(super) const ACTIVE_LIMIT: u32 = 64;
/// The compare-swaps after which a loop reports contention.
pub(super) const TRIES: u32 = 128;

fn progress<H: Hal>(shared: &mut Shared<H>, id: Id) -> Option<&mut AtomicProgress> {
    match shared.operations.all.get_mut(id).filter(|it| !it.orphan) {
        Some(operation) => match &mut operation.stage {
            Stage::Atomic(progress) => Some(progress),
            _ => None,
        },
        None => None,
    }
}

impl<H: Hal> Session<H> {
    /// The first active atomic that `wanted` picks.
    fn find_atomic(
        &self,
        shared: &mut Shared<H>,
        wanted: impl Fn(&AtomicProgress) -> bool,
    ) -> Option<(Id, AtomicProgress)> {
        let mut id = self.atomics.first()?;
        loop {
            match progress(shared, id) {
                Some(found) if wanted(found) => return Some((id, *found)),
                _ => id = self.atomics.next(&mut shared.operations.all, id)?,
            }
        }
    }

    fn end_atomic(&mut self, shared: &mut Shared<H>, id: Id, how: Outcome) {
        self.atomics.remove(&mut shared.operations.all, id);
        shared.operations.end(id, how);
    }

    /// Whether nothing may start. A fenced atomic is alone, so it is the first.
    pub(super) fn is_fenced(&self, shared: &mut Shared<H>) -> bool {
        let first = self.atomics.first();
        first.is_some_and(|id| progress(shared, id).is_some_and(|first| first.fence))
    }

    /// Returns whether the atomic left the queue.
    pub(super) fn start_atomic(
        &mut self,
        shared: &mut Shared<H>,
        queue: &mut Queue,
        (id, request): (Id, AtomicRequest),
        builder: &mut Builder<'_>,
    ) -> Result<bool> {
        let AtomicRequest { atomic, fence, .. } = request;
        let theirs = self.conn()?.peer_words;
        let way = match way(&atomic, &shared.words(), &theirs) {
            Ok(way) => way,
            Err(cause) => {
                queue.remove(&mut shared.operations, id);
                shared.operations.end(id, Outcome::NotSent(cause));
                return Ok(true);
            }
        };
        let conflicts =
            |it: &AtomicProgress| it.atomic.word() == atomic.word() && it.may_be_overtaken(way);
        if self.atomics.len() >= ACTIVE_LIMIT
            || (fence && (!self.atomics.is_empty() || self.initiated > 0))
            || self.find_atomic(shared, conflicts).is_some()
        {
            return Ok(false);
        }
        let step = match way {
            Way::Cpu if builder.push(&errand(self.next_errand, &atomic)).is_err() => {
                return Ok(false)
            }
            Way::Cpu => AtomicStep::Asked(self.next_errand, self.next_sequence()),
            Way::Verb | Way::Loop => AtomicStep::Due,
        };
        self.next_errand = self.next_errand.wrapping_add(1);
        let (last_word, last_value) = self.last_seen;
        queue.remove(&mut shared.operations, id);
        let operation = must!(shared.operations.all.get_mut(id)).ok_or(Error::NoMatch)?;
        operation.stage = Stage::Atomic(AtomicProgress {
            atomic,
            fence,
            way,
            step,
            order: match theirs.big_endian {
                true => ByteOrder::Big,
                false => ByteOrder::Little,
            },
            counted: theirs.counted,
            guess: if last_word == atomic.word() {
                last_value
            } else {
                0
            },
            tries: 0,
        });
        self.atomics.push(&mut shared.operations.all, id);
        Ok(true)
    }

    /// Posts the verbs that are due, in order.
    pub(super) fn post_atomics(&mut self, shared: &mut Shared<H>) -> Result {
        let Some(words) = self.conn()?.peer_words_key else {
            return Ok(());
        };
        let mut next = self.atomics.first();
        while let Some(id) = next {
            next = self.atomics.next(&mut shared.operations.all, id);
            let due = match progress(shared, id) {
                Some(it) if it.step == AtomicStep::Due => *it,
                _ => continue,
            };
            // The peer chose the address, and its device checks it.
            let address = (words.address).wrapping_add(u64::from(due.atomic.word()) << 3);
            let word = Remote { address, ..words };
            self.conn()?.post_atomic(shared, id, word, due.verb())?;
            count(&mut shared.counters.atomic_verbs);
            must!(progress(shared, id)).ok_or(Error::NoMatch)?.step = AtomicStep::Posted;
        }
        Ok(())
    }

    /// Takes the word that a verb found.
    pub(crate) fn atomic_fetched(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        result: Result<u64, Failure>,
    ) {
        let Some(state) = progress(shared, id) else {
            return;
        };
        let Ok(word) = result else {
            return self.end_atomic(shared, id, Outcome::Unknown(Cause::Interrupted));
        };
        let new = state.atomic.update(word, state.order);
        // An operation that would leave the word as it was found needs no swap.
        if state.way == Way::Loop && word != state.guess && word != new {
            (state.guess, state.tries) = (word, add!(state.tries, 1));
            state.step = AtomicStep::Due;
            if state.tries >= TRIES {
                self.end_atomic(shared, id, Outcome::NotSent(Cause::Contended));
            }
            return count(&mut shared.counters.atomic_retries);
        }
        self.last_seen = (state.atomic.word(), new);
        let outcome = applied(&state.atomic, state.atomic.value_in(word, state.order));
        state.step = AtomicStep::Uncounted;
        if !state.counted {
            return self.end_atomic(shared, id, outcome);
        }
        if let Some(operation) = must!(shared.operations.all.get_mut(id)) {
            operation.outcome = Some(outcome);
        }
    }

    /// Takes what the peer's CPU says. The request may have timed out meanwhile.
    pub(super) fn take_answer(
        &mut self,
        shared: &mut Shared<H>,
        number: u64,
        answer: ErrandResult,
    ) {
        if let Some((id, asked)) = self.find_atomic(
            shared,
            |it| matches!(it.step, AtomicStep::Asked(own, _) if own == number),
        ) {
            let outcome = match answer {
                ErrandResult::Applied(old) => applied(&asked.atomic, old),
                ErrandResult::Forbidden => Outcome::NotSent(Cause::Forbidden),
                ErrandResult::Contended => Outcome::NotSent(Cause::Contended),
            };
            self.end_atomic(shared, id, outcome);
        }
    }

    pub(super) fn has_uncounted(&self, shared: &mut Shared<H>) -> bool {
        let counted = self.conn.as_ref().is_some_and(|it| it.peer_words.counted);
        counted && (self.find_atomic(shared, |it| it.step == AtomicStep::Uncounted)).is_some()
    }

    /// Tells the peer of the verbs that have taken effect.
    pub(super) fn pack_counts(
        &mut self,
        shared: &mut Shared<H>,
        builder: &mut Builder<'_>,
        contents: &mut Contents,
    ) {
        let mut next = self.atomics.first();
        while let Some(id) = next {
            next = self.atomics.next(&mut shared.operations.all, id);
            let Some(state) = progress(shared, id).filter(|it| it.step == AtomicStep::Uncounted)
            else {
                continue;
            };
            let fetched = state.atomic.cell().fetch;
            if builder.push(&FrameRecord::Count { fetched }).is_err() {
                return;
            }
            state.step = AtomicStep::Counted(self.next_sequence());
            contents.ack_now = true;
        }
    }

    /// Completes the atomics whose counts are in frames up to `ack`.
    pub(super) fn counts_acknowledged(&mut self, shared: &mut Shared<H>, ack: u64) {
        let heard =
            |it: &AtomicProgress| matches!(it.step, AtomicStep::Counted(frame) if frame <= ack);
        while let Some((id, state)) = self.find_atomic(shared, heard) {
            self.end_atomic(shared, id, state.failure(Cause::Protocol));
        }
    }

    pub(super) fn expire_atomics(&mut self, shared: &mut Shared<H>) {
        while let Some((id, oldest)) = self.find_atomic(shared, |_| true) {
            // A request that the peer has yet to take in must keep holding back later atomics.
            // The session's own time-out ends that wait.
            let pending =
                matches!(oldest.step, AtomicStep::Asked(_, frame) if frame > self.acknowledged.0);
            let started = shared.operations.oldest(&self.atomics);
            if pending || !started.is_some_and(|started| self.has_expired(shared, started)) {
                break;
            }
            self.end_atomic(shared, id, oldest.failure(Cause::TimedOut));
        }
    }

    pub(super) fn fail_atomics(&mut self, shared: &mut Shared<H>, cause: Cause) {
        while let Some((id, oldest)) = self.find_atomic(shared, |_| true) {
            self.end_atomic(shared, id, oldest.failure(cause));
        }
    }
}

fn applied(atomic: &Atomic, old: u64) -> Outcome {
    let cell = atomic.cell();
    Outcome::Applied(cell.fetch.then_some(old & cell.target.mask()))
}

fn errand(number: u64, atomic: &Atomic) -> FrameRecord<'static> {
    let cell = atomic.cell();
    let errand = Errand {
        op: cell.op as u8,
        target: cell.target as u8,
        fetch: cell.fetch,
        offset: atomic.offset(),
        operands: atomic.operands(),
    };
    FrameRecord::Errand(number, errand)
}
