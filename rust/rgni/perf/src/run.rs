// SPDX-License-Identifier: GPL-2.0

//! The initiator's end of a run. It advances only inside [`Run::drive`], in the tool's own task.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::errno::{EBADMSG, ENOBUFS};
use rgni_base::time::now_us;
use rgni_client::{Buffer, Completion, Fate, Op, PeerCommand, Rejected, Request};

use crate::faults::Violation;
use crate::layout::Layout;
use crate::ledger::Claims;
use crate::mailbox::{BufferUser, Inbox, Letter};
use crate::params;
use crate::pattern::Pattern;
use crate::pool::Pool;
use crate::port::Lease;
use crate::protocol::{self, PerfHeader, PerfShape, PerfVerb};

/// The pause after a failure, and between requests for a report that is not ready.
const PAUSE_US: u64 = 100_000;
/// Control messages may be repeated, and one can fall victim to a session that had gone stale.
const CONTROL_TRIES: u32 = 3;
/// The message that an injected fault spoils.
const VICTIM: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunKind {
    Smsg,
    Put,
    Get,
}

pub(crate) struct Plan {
    pub(crate) peer: u32,
    pub(crate) kind: RunKind,
    pub(crate) layout: Layout,
    pub(crate) depth: usize,
    pub(crate) peer_shape: PerfShape,
    pub(crate) microseconds: u64,
    pub(crate) count: u64,
    pub(crate) confirm: bool,
    /// Carry on after a message has failed.
    pub(crate) keep_going: bool,
    /// A fault to commit on purpose, which shows that the checks work.
    pub(crate) inject: Option<Violation>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunPhase {
    Beginning,
    Streaming,
    Draining,
    Reporting,
    Ending,
    Done,
}

/// How a run has gone so far. Times are in microseconds.
#[derive(Default)]
pub(crate) struct RunResult {
    pub(crate) claims: Claims,
    pub(crate) submitted: u64,
    /// Messages that the transport would not take.
    pub(crate) rejected: u64,
    pub(crate) bytes: u64,
    pub(crate) elapsed: u64,
    pub(crate) longest_stall: u64,
    pub(crate) began: bool,
    /// The claims were held against the peer's notes.
    pub(crate) verified: bool,
    /// Why the first data message failed.
    pub(crate) data_error: Option<Error>,
    /// Why the run did not begin, or was not verified.
    pub(crate) control_error: Option<Error>,
}

pub(crate) struct Run {
    iface: Lease,
    plan: Plan,
    id: u64,
    pool: Pool<BufferUser>,
    mailbox: Arc<Inbox>,
    letters: KVec<Letter>,
    in_flight: usize,
    /// The sink of control messages.
    control: Layout,
    tries: u32,
    phase_began: u64,
    last_delivery: u64,
    paused_until: u64,
    started: u64,
    pub(crate) phase: RunPhase,
    pub(crate) outcome: RunResult,
}

impl Run {
    pub(crate) fn new(iface: Lease, plan: Plan) -> Result<Self> {
        let mut pool = Pool::new(plan.layout, plan.depth)?;
        pool.prime()?;
        Ok(Self {
            iface,
            id: rgni_base::random_u64(),
            pool,
            mailbox: Inbox::new(plan.depth)?,
            letters: KVec::with_capacity(plan.depth, GFP_KERNEL)?,
            in_flight: 0,
            control: Layout::new(protocol::MAX_REPORT, 0, false).ok_or(EINVAL)?,
            tries: 0,
            phase_began: now_us(),
            last_delivery: 0,
            paused_until: 0,
            started: 0,
            phase: RunPhase::Beginning,
            outcome: RunResult::default(),
            plan,
        })
    }

    /// Sends no more data. What is in flight is still waited for and verified.
    pub(crate) fn stop(&mut self) {
        match self.phase {
            RunPhase::Beginning => self.give_up(EINTR),
            RunPhase::Streaming => self.enter(RunPhase::Draining),
            _ => {}
        }
    }

    /// Works until the run is done, the time is up or the task has a signal.
    pub(crate) fn drive(&mut self, microseconds: u64) {
        let until = now_us().saturating_add(microseconds);
        loop {
            let now = now_us();
            self.advance(now);
            if self.phase == RunPhase::Done || now >= until {
                return;
            }
            let wake = match self.paused_until {
                paused if paused > now => paused.min(until),
                _ => until,
            };
            if self.mailbox.collect(&mut self.letters, wake - now).is_err() {
                return;
            }
            let (mut letters, now) = (core::mem::take(&mut self.letters), now_us());
            for letter in letters.drain_all() {
                self.in_flight -= 1;
                match self.phase {
                    RunPhase::Streaming | RunPhase::Draining => self.data_ended(letter, now),
                    _ => self.control_ended(letter, now),
                }
            }
            self.letters = letters;
            rgni_base::thread::relax();
        }
    }

    fn enter(&mut self, phase: RunPhase) {
        self.phase = phase;
        self.phase_began = now_us();
        self.paused_until = 0;
        self.tries = 0;
    }

    fn advance(&mut self, now: u64) {
        if matches!(self.phase, RunPhase::Streaming | RunPhase::Draining) {
            self.outcome.elapsed = now.saturating_sub(self.started);
            let stall = now.saturating_sub(self.last_delivery);
            self.outcome.longest_stall = self.outcome.longest_stall.max(stall);
        }
        while self.phase == RunPhase::Streaming {
            if self.outcome.elapsed >= self.plan.microseconds
                || self.outcome.submitted >= self.plan.count
            {
                self.enter(RunPhase::Draining);
            } else if self.in_flight == self.plan.depth || now < self.paused_until {
                return;
            } else if let Err(error) = self.send_data() {
                if error == ENOBUFS && self.in_flight > 0 {
                    return;
                }
                self.outcome.rejected += 1;
                self.data_failed(error, now);
            }
        }
        if self.in_flight > 0 {
            return;
        }
        if self.phase == RunPhase::Draining {
            self.enter(RunPhase::Reporting);
        }
        let verb = match self.phase {
            _ if now < self.paused_until => return,
            RunPhase::Beginning => PerfVerb::Begin(self.plan.peer_shape),
            RunPhase::Reporting => PerfVerb::Report,
            RunPhase::Ending => PerfVerb::End,
            _ => return,
        };
        if let Err(error) = self.send_control(verb) {
            self.give_up(error);
        }
    }

    fn submit(
        &mut self,
        verb: PerfVerb,
        kind: RunKind,
        number: u64,
        mut buffer: Buffer<BufferUser>,
    ) -> Result<(), Rejected<Buffer<BufferUser>>> {
        let mut header = [0; 48];
        let request = Request {
            peer: self.plan.peer,
            op: if kind == RunKind::Get {
                Op::Get
            } else {
                Op::Put
            },
            header: PerfHeader { run: self.id, verb }.emit(&mut header),
            bulk: kind != RunKind::Smsg,
            fail_fast: verb == PerfVerb::End,
            confirm: self.plan.confirm,
        };
        *buffer.tag() = BufferUser::Own(self.mailbox.clone(), number);
        self.iface.submit(&request, buffer)?;
        self.in_flight += 1;
        Ok(())
    }

    fn next_number(&self) -> u64 {
        let next = self.outcome.submitted;
        match self.plan.inject {
            Some(Violation::Order) if next / 2 == VICTIM => next ^ 1,
            Some(Violation::Duplicate) if next >= VICTIM => next - 1,
            Some(Violation::Loss) if next >= VICTIM => next + 1,
            _ => next,
        }
    }

    fn content(&self, number: u64) -> Pattern {
        let spoil = self.plan.inject == Some(Violation::Content) && number == VICTIM;
        Pattern::new(if spoil { !self.id } else { self.id }, number)
    }

    fn send_data(&mut self) -> Result {
        let number = self.next_number();
        let kind = self.plan.kind;
        let content = (kind != RunKind::Get).then(|| self.content(number));
        let buffer = self.pool.take(content, &mut self.outcome.claims.faults)?;
        if let Err(Rejected { error, loan }) =
            self.submit(PerfVerb::Data(number), kind, number, buffer)
        {
            self.pool
                .give_back(loan, false, &mut self.outcome.claims.faults);
            return Err(error);
        }
        if self.plan.inject == Some(Violation::Loss) && self.outcome.submitted == VICTIM {
            self.outcome.claims.note(VICTIM, Fate::Delivered);
        }
        self.outcome.submitted += 1;
        Ok(())
    }

    fn data_ended(&mut self, letter: Letter, now: u64) {
        let Letter {
            number,
            mut buffer,
            completion,
        } = letter;
        let content = self.content(number);
        let claims = &mut self.outcome.claims;
        claims.note(number, completion.fate);

        let delivered = completion.fate == Fate::Delivered;
        if delivered {
            let whole = completion.len as usize == self.plan.layout.size();
            let intact = self.plan.kind != RunKind::Get || self.pool.holds(&mut buffer, content);
            claims.faults.expect(whole && intact, Violation::Content);
            self.outcome.bytes += u64::from(completion.len);
            let stall = now.saturating_sub(self.last_delivery);
            self.outcome.longest_stall = self.outcome.longest_stall.max(stall);
            self.last_delivery = now;
        }
        self.pool.give_back(buffer, !delivered, &mut claims.faults);

        if !delivered {
            self.data_failed(cause(&completion), now);
        }
        // A peer that refuses has forgotten the run.
        if completion.fate == Fate::Refused {
            self.stop();
        }
    }

    fn data_failed(&mut self, error: Error, now: u64) {
        self.outcome.data_error.get_or_insert(error);
        self.paused_until = now + PAUSE_US;
        if !self.plan.keep_going {
            self.stop();
        }
    }

    fn send_control(&mut self, verb: PerfVerb) -> Result {
        // An earlier failure is no reason to hold this back. An unknown peer has no back-off.
        let _ = self
            .iface
            .peer_control(Some(self.plan.peer), PeerCommand::ClearBackoff);
        let buffer = self.control.allocate(BufferUser::None)?;
        self.submit(verb, RunKind::Get, 0, buffer)
            .map_err(|rejected| rejected.error)
    }

    fn control_ended(&mut self, mut letter: Letter, now: u64) {
        let waited = now.saturating_sub(self.phase_began) / 1_000_000;
        let patient = waited < u64::from(params::settings().timeout);
        let Completion { fate, len, .. } = letter.completion;
        match (self.phase, fate) {
            (RunPhase::Beginning, Fate::Delivered) => {
                self.outcome.began = true;
                (self.started, self.last_delivery) = (now, now);
                self.enter(RunPhase::Streaming);
            }
            (RunPhase::Reporting, Fate::Delivered) if len > 0 => {
                let bytes = self.control.contiguous(letter.buffer.bytes());
                let bytes = bytes.and_then(|bytes| bytes.get(..len as usize));
                match bytes.map(protocol::parse_report) {
                    Some(Ok(arrivals)) => {
                        self.outcome.claims.reconcile(&arrivals);
                        self.outcome.verified = true;
                        self.enter(RunPhase::Ending);
                    }
                    Some(Err(ENOMEM)) => self.give_up(ENOMEM),
                    _ => self.give_up(EBADMSG),
                }
            }
            (RunPhase::Reporting, Fate::Delivered) if patient => self.paused_until = now + PAUSE_US,
            (RunPhase::Reporting, Fate::Delivered) => self.give_up(EBUSY),
            (RunPhase::Beginning | RunPhase::Reporting, Fate::NotSent | Fate::Unknown)
                if patient && self.tries + 1 < CONTROL_TRIES =>
            {
                self.tries += 1;
                self.paused_until = now + PAUSE_US;
            }
            (RunPhase::Beginning | RunPhase::Reporting, _) => {
                self.give_up(cause(&letter.completion))
            }
            _ => self.finish(),
        }
    }

    fn give_up(&mut self, error: Error) {
        if !self.outcome.verified {
            self.outcome.control_error = Some(error);
        }
        self.finish();
    }

    fn finish(&mut self) {
        self.pool.audit(&mut self.outcome.claims.faults);
        self.enter(RunPhase::Done);
    }
}

fn cause(completion: &Completion) -> Error {
    completion.result.err().unwrap_or(EIO)
}
