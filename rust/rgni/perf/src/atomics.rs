// SPDX-License-Identifier: GPL-2.0

//! A run of atomics. Like any run, it advances only in the tool's own task.
//!
//! The peer's first word is for all runs to add to, and its second hands out blocks of the rest.
//! A run keeps a model of its block, which predicts every old value and the final ones.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::errno::{ECANCELED, ESTALE};
use rgni_base::{random_u64, time::now_us};
use rgni_client::{Atomic, AtomicFailure, AtomicOp, ByteOrder, Cell, Type, MAX_WORDS};
use rgni_util::must;

use crate::faults::Violation;
use crate::mailbox::{Ending, Inbox};
use crate::port::Lease;
use crate::run::{RunPhase, RunResult};

const SHARED_WORD: u32 = 0;
const TICKET_WORD: u32 = 1;
/// The words of one run.
const BLOCK: u32 = 16;
const BLOCKS: u32 = MAX_WORDS / BLOCK - 1;

pub(crate) struct AtomicPlan {
    pub(crate) peer: u32,
    /// Taken in turn.
    pub(crate) cells: KVec<Cell>,
    /// Add one to the shared word each time, in place of using a block.
    pub(crate) shared: bool,
    pub(crate) depth: u32,
    pub(crate) microseconds: u64,
    pub(crate) count: u64,
    pub(crate) keep_going: bool,
    /// Change a word behind the model's back.
    pub(crate) inject: bool,
}

#[derive(Clone, Copy, Default)]
struct Word {
    value: Option<u64>,
    /// Counts the failures that made its value unknown.
    doubts: u32,
}

#[derive(Clone, Copy)]
struct PendingAtomic {
    atomic: Atomic,
    expected: Option<u64>,
    doubts: u32,
    /// Its position in the plan's cells, unless it only serves the run.
    cell: Option<usize>,
}

pub(crate) struct AtomicRun {
    iface: Lease,
    plan: AtomicPlan,
    id: u32,
    mailbox: Arc<Inbox<Ending>>,
    endings: KVec<Ending>,
    flights: KVec<Option<PendingAtomic>>,
    /// The places in `flights` that are free.
    free: KVec<u32>,
    /// The peer's, when it handed out the block.
    incarnation: Option<u64>,
    first_word: u32,
    words: [Word; BLOCK as usize],
    /// The words that the closing check has asked for.
    checked: u32,
    started: u64,
    last_delivery: u64,
    /// For each of the plan's cells, whether one took effect.
    applied: KVec<bool>,
    pub(crate) contended: u64,
    /// The shared word at the end.
    pub(crate) total: u64,
    pub(crate) phase: RunPhase,
    pub(crate) outcome: RunResult,
}

fn on_word(op: AtomicOp, word: u32, operand: u64) -> Result<Atomic> {
    let (target, fetch) = (Type::U64, true);
    // OVERFLOW: There are few words.
    Atomic::new(Cell { op, target, fetch }, 8 * word, [operand, 0]).map_err(|_| EINVAL)
}

impl AtomicRun {
    pub(crate) fn new(iface: Lease, plan: AtomicPlan) -> Result<Self> {
        let depth = plan.depth as usize;
        let mut free = KVec::with_capacity(depth, GFP_KERNEL)?;
        (0..plan.depth).try_for_each(|place| free.push(place, GFP_KERNEL))?;
        let (endings, mailbox) = (KVec::with_capacity(depth, GFP_KERNEL)?, Inbox::new(depth)?);
        Ok(Self {
            flights: KVec::from_elem(None, depth, GFP_KERNEL)?,
            applied: KVec::from_elem(false, plan.cells.len(), GFP_KERNEL)?,
            id: iface.handler().subscribe(mailbox.clone())?,
            iface,
            mailbox,
            endings,
            free,
            incarnation: None,
            first_word: SHARED_WORD,
            words: Default::default(),
            checked: 0,
            started: 0,
            last_delivery: 0,
            contended: 0,
            total: 0,
            phase: RunPhase::Beginning,
            outcome: RunResult::default(),
            plan,
        })
    }

    pub(crate) fn cells_applied(&self) -> u64 {
        self.applied.iter().filter(|&&it| it).count() as u64
    }

    pub(crate) fn stop(&mut self) {
        match self.phase {
            RunPhase::Beginning => self.give_up(EINTR),
            RunPhase::Streaming => self.phase = RunPhase::Draining,
            _ => {}
        }
    }

    fn give_up(&mut self, error: Error) {
        self.outcome.control_error.get_or_insert(error);
        self.phase = RunPhase::Done;
    }

    fn peer_incarnation(&self) -> Option<u64> {
        let mut peers = (0..u32::MAX).map_while(|index| self.iface.peer_at(index));
        Some(peers.find(|it| it.address == self.plan.peer)?.incarnation)
    }

    /// A word is not as it should be. That is no fault if a restart has cleared it.
    fn mismatch(&mut self, fault: Violation) {
        if self.peer_incarnation() != self.incarnation {
            self.give_up(ESTALE);
        } else {
            self.outcome.claims.faults.add(fault, 1);
        }
    }

    /// Works until the run is done, the time is up or the task has a signal.
    pub(crate) fn drive(&mut self, microseconds: u64) {
        let until = now_us().saturating_add(microseconds);
        loop {
            if let Err(error) = self.advance() {
                self.give_up(error);
            }
            let left = until.saturating_sub(now_us());
            if self.phase == RunPhase::Done || left == 0 {
                return;
            }
            if self.mailbox.collect(&mut self.endings, left).is_err() {
                return;
            }
            let mut endings = core::mem::take(&mut self.endings);
            endings.drain_all().for_each(|ending| self.take(ending));
            self.endings = endings;
        }
    }

    fn in_flight(&self) -> u64 {
        self.flights.len().saturating_sub(self.free.len()) as u64
    }

    fn advance(&mut self) -> Result {
        while !self.free.is_empty() {
            let (idle, words) = (
                self.in_flight() == 0,
                if self.plan.shared { 1 } else { BLOCK },
            );
            let timed_out = now_us().saturating_sub(self.started) >= self.plan.microseconds;
            match self.phase {
                RunPhase::Beginning if idle => {
                    self.post(on_word(AtomicOp::Sum, TICKET_WORD, 1)?, None)?
                }
                RunPhase::Streaming if timed_out => self.phase = RunPhase::Draining,
                RunPhase::Streaming if self.outcome.submitted < self.plan.count => {
                    self.post_next()?
                }
                // One that meets contention is made up for.
                RunPhase::Streaming | RunPhase::Draining if idle => {
                    self.phase = RunPhase::Reporting
                }
                RunPhase::Reporting if self.checked < words => {
                    // OVERFLOW: Both stay within the words.
                    self.post(
                        on_word(AtomicOp::Read, self.first_word + self.checked, 0)?,
                        None,
                    )?;
                    self.checked += 1;
                }
                RunPhase::Reporting if idle => {
                    (self.outcome.verified, self.phase) = (true, RunPhase::Done)
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn post_next(&mut self) -> Result {
        let turn = self.outcome.submitted;
        let position = turn
            .checked_rem(self.plan.cells.len() as u64)
            .ok_or(EINVAL)? as usize;
        let cell = *self.plan.cells.get(position).ok_or(EINVAL)?;
        let atomic = |offset, operands| Atomic::new(cell, offset, operands).map_err(|_| EINVAL);
        let atomic = if self.plan.shared {
            let low_half = ByteOrder::NATIVE == ByteOrder::Big && cell.target.size() == 4;
            atomic(if low_half { 4 } else { 0 }, [1, 0])?
        } else {
            let (dice, operand) = (random_u64(), random_u64());
            // OVERFLOW: It stays within the words.
            let word = self.first_word + dice as u32 % BLOCK;
            let Some(old) = self.model(word).and_then(|it| it.value) else {
                return self.post(on_word(AtomicOp::Write, word, operand)?, None);
            };
            let upper = cell.target.size() == 4 && dice & (1 << 32) != 0;
            let offset = 8 * word + if upper { 4 } else { 0 };
            let old = atomic(offset, [0; 2])?.value_in(old, ByteOrder::NATIVE);
            // Half of the comparisons hold, and half of the floats are near enough to round.
            let near = old ^ (operand & (cell.target.mask() >> 6));
            match dice & (1 << 33) {
                0 => atomic(offset, [near, old])?,
                _ => atomic(offset, [operand, random_u64()])?,
            }
        };
        self.post(atomic, Some(position))?;
        self.outcome.submitted = turn.saturating_add(1);
        if core::mem::take(&mut self.plan.inject) {
            let value = self.model(atomic.word()).and_then(|it| it.value.as_mut());
            value.into_iter().for_each(|value| *value = !*value);
            // The next operation on that word might hide the difference.
            self.phase = RunPhase::Draining;
        }
        Ok(())
    }

    fn model(&mut self, word: u32) -> Option<&mut Word> {
        let own = self.first_word != SHARED_WORD;
        self.words
            .get_mut(word.checked_sub(self.first_word).filter(|_| own)? as usize)
    }

    fn post(&mut self, atomic: Atomic, cell: Option<usize>) -> Result {
        let (place, order) = (self.free.pop().ok_or(ENOSPC)?, ByteOrder::NATIVE);
        let before = self.model(atomic.word()).map_or(Word::default(), |word| {
            let before = *word;
            let resets = cell.is_none() && atomic.cell().op == AtomicOp::Write;
            word.value = before
                .value
                .or(resets.then_some(0))
                .map(|it| atomic.update(it, order));
            before
        });
        let known = before.value.filter(|_| atomic.cell().fetch);
        *self.flights.get_mut(place as usize).ok_or(EINVAL)? = Some(PendingAtomic {
            atomic,
            expected: known.map(|word| atomic.value_in(word, order)),
            doubts: before.doubts,
            cell,
        });
        let cookie = (u64::from(self.id) << 32) | u64::from(place);
        (self.iface).atomic(self.plan.peer, &atomic, Default::default(), cookie)
    }

    fn take(&mut self, (place, result): Ending) {
        let Some(flight) = self.flights.get_mut(place as usize).and_then(Option::take) else {
            return self.outcome.claims.faults.add(Violation::Duplicate, 1);
        };
        // There is room for every place.
        let _ = must!(self.free.push_within_capacity(place));
        let old = match result {
            Ok(old) => old,
            Err(failure) => return self.fail(flight, failure),
        };
        let doubts = self.model(flight.atomic.word()).map(|word| word.doubts);
        if doubts == Some(flight.doubts) && flight.expected.is_some_and(|it| it != old) {
            self.mismatch(Violation::Content);
        }
        let (now, outcome) = (now_us(), &mut self.outcome);
        match (
            flight.cell.and_then(|it| self.applied.get_mut(it)),
            self.phase,
        ) {
            (Some(applied), _) => {
                *applied = true;
                outcome.claims.delivered = outcome.claims.delivered.saturating_add(1);
                outcome.bytes = outcome
                    .bytes
                    .saturating_add(flight.atomic.cell().target.size().into());
                outcome.longest_stall = outcome
                    .longest_stall
                    .max(now.saturating_sub(self.last_delivery));
                (outcome.elapsed, self.last_delivery) = (now.saturating_sub(self.started), now);
            }
            (None, RunPhase::Beginning) => {
                if !self.plan.shared {
                    // OVERFLOW: It is less than the number of words.
                    self.first_word = BLOCK * (1 + old as u32 % BLOCKS);
                }
                (self.started, self.last_delivery) = (now, now);
                (outcome.began, self.phase) = (true, RunPhase::Streaming);
                self.incarnation = self.peer_incarnation();
            }
            (None, RunPhase::Reporting) if self.plan.shared => {
                self.total = old;
                if old < outcome.claims.delivered {
                    self.mismatch(Violation::Loss);
                }
            }
            (None, _) => {}
        }
    }

    fn fail(&mut self, flight: PendingAtomic, AtomicFailure { error, unknown }: AtomicFailure) {
        match self.phase {
            // Asking again does no harm.
            RunPhase::Beginning if error == ECANCELED => return,
            RunPhase::Reporting if error == ECANCELED => return self.checked = 0,
            RunPhase::Beginning | RunPhase::Reporting => return self.give_up(error),
            _ => {}
        }
        if let Some(word) = self.model(flight.atomic.word()) {
            (word.value, word.doubts) = (None, word.doubts.wrapping_add(1));
        }
        let (outcome, counted) = (&mut self.outcome, u64::from(flight.cell.is_some()));
        if error == EAGAIN {
            outcome.submitted = outcome.submitted.saturating_sub(counted);
            return self.contended = self.contended.saturating_add(1);
        }
        let fate = match unknown {
            true => &mut outcome.claims.unknown,
            false => &mut outcome.claims.not_sent,
        };
        *fate = fate.saturating_add(1);
        outcome.data_error.get_or_insert(error);
        if !self.plan.keep_going {
            self.stop();
        }
    }
}

impl Drop for AtomicRun {
    fn drop(&mut self) {
        self.iface.handler().unsubscribe(self.id);
    }
}
