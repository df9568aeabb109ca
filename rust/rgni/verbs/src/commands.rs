// SPDX-License-Identifier: GPL-2.0

//! Runs the slow verbs of QPs and MRs in a workqueue.
//!
//! Each QP and each MR has one job from its creation on, so starting a command cannot fail. The
//! object moves into the job, and comes back with the result.

use crate::{client::IbClient, event::CONTROL, platform::SlowVerbs, port::MtuGauge};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use rgni_base::{
    time::now_us,
    waker::EventMask,
    workqueue::{WorkBox, WorkFn},
};
use rgni_ib::{ConnectAttr, InUse, Mr, Mtu, Path, Pd, Qp, QpCap, ReceiveSource, StoppedQp};
use rgni_util::{bug, sub, Id, Instant, Span};

/// How long a working device may take to flush a QP.
const FLUSH_TIMEOUT: Span = Span::millis(200);

pub(crate) enum SlowVerb {
    CreateQp,
    ConnectQp(Qp, Arc<Path>, ConnectAttr),
    FlushQp(Qp),
    /// `None` if it could not be created.
    StopQp(Option<Qp>),
    CreateMr,
    /// With the token to report, if any.
    DestroyMr(Mr, Option<u64>),
}

pub(crate) enum QpResult {
    Created(Result<(Qp, Mtu)>),
    Connected(Qp, Result),
    Flushed(Qp),
    Stopped(Option<StoppedQp>),
}

pub(crate) enum VerbResult {
    Qp(QpResult),
    MrCreated(Result<Mr>),
    /// The MR's mapping stays in use until this has been reported.
    MrDestroyed(Option<u64>, Option<InUse>),
}

enum JobState {
    Idle,
    Queued(SlowVerb, Arc<CommandContext>),
    Ended(VerbResult),
}

pub(crate) struct CommandJob {
    /// The QP or the MR.
    pub(crate) id: Id,
    state: JobState,
    below: Option<CommandBox>,
}

pub(crate) type CommandBox = WorkBox<CommandJob>;

impl CommandJob {
    pub(crate) fn boxed() -> rgni_util::Result<CommandBox> {
        let job = Self {
            id: Id::from_bits(0),
            state: JobState::Idle,
            below: None,
        };
        let job = WorkBox::new(kernel::new_work!(), job);
        job.map_err(|_| rgni_util::Error::NoMemory)
    }

    fn take_state(&mut self) -> JobState {
        core::mem::replace(&mut self.state, JobState::Idle)
    }
}

impl WorkFn for CommandJob {
    fn run(mut job: CommandBox) {
        let JobState::Queued(verb, context) = job.take_state() else {
            return bug!("a job ran without a command");
        };
        job.state = JobState::Ended(context.execute(job.id, verb));
        context.ended.lock().push(job);
        context.events.raise(CONTROL);
    }
}

/// Each object has one job, so their order does not matter.
#[derive(Default)]
struct JobStack {
    top: Option<CommandBox>,
    len: u32,
}

impl JobStack {
    fn push(&mut self, mut job: CommandBox) {
        job.below = self.top.take();
        (self.top, self.len) = (Some(job), self.len + 1);
    }

    fn pop(&mut self) -> Option<CommandBox> {
        let mut job = self.top.take()?;
        (self.top, self.len) = (job.below.take(), self.len - 1);
        Some(job)
    }
}

impl Drop for JobStack {
    /// Without this, each job would drop the next, and overrun the kernel's stack.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

/// What new QPs and MRs are like.
pub(crate) struct Blueprint {
    pub(crate) pd: Arc<Pd>,
    pub(crate) source: ReceiveSource,
    pub(crate) port: u32,
    pub(crate) cap: QpCap,
    pub(crate) gauge: MtuGauge,
    pub(crate) mr_pages: u32,
}

#[pin_data]
struct CommandContext {
    blueprint: Blueprint,
    slow: SlowVerbs,
    /// Not zero if the SRQ is about to go, so that no flush is worth waiting for. A failed mlx5
    /// pretends to start one, and never ends it.
    closing: Atomic<u32>,
    events: Arc<EventMask>,
    #[pin]
    ended: Mutex<JobStack>,
}

impl CommandContext {
    fn execute(&self, id: Id, verb: SlowVerb) -> VerbResult {
        let it = &self.blueprint;
        (self.slow)(if let SlowVerb::ConnectQp(..) = verb {
            3
        } else {
            1
        });
        VerbResult::Qp(match verb {
            SlowVerb::CreateQp => {
                QpResult::Created(it.gauge.read(it.pd.device()).and_then(|mtu| {
                    Ok((
                        Qp::new_rc(&it.source, it.port, it.cap, id.slot() as u32)?,
                        mtu,
                    ))
                }))
            }
            SlowVerb::ConnectQp(mut qp, path, peer) => {
                let result = qp.connect(&path, &peer);
                QpResult::Connected(qp, result)
            }
            SlowVerb::FlushQp(mut qp) => {
                qp.flush(match self.closing.load(Relaxed) {
                    0 => Instant(now_us()).after(FLUSH_TIMEOUT).0,
                    _ => 0,
                });
                QpResult::Flushed(qp)
            }
            SlowVerb::StopQp(qp) => QpResult::Stopped(qp.map(Qp::stop)),
            SlowVerb::CreateMr => return VerbResult::MrCreated(Mr::new(&it.pd, it.mr_pages)),
            SlowVerb::DestroyMr(mr, token) => {
                let memory = mr.bound_memory();
                drop(mr);
                return VerbResult::MrDestroyed(token, memory);
            }
        })
    }
}

/// The commands of one hal.
pub(crate) struct SlowCommands {
    /// The results that the hal may act on.
    collected: JobStack,
    /// The jobs that have been started and not collected.
    away: u32,
    context: Arc<CommandContext>,
    client: IbClient,
}

impl SlowCommands {
    #[inline(never)]
    pub(crate) fn new(
        client: &IbClient,
        blueprint: Blueprint,
        slow: SlowVerbs,
        events: Arc<EventMask>,
    ) -> Result<Self> {
        let context = pin_init!(CommandContext {
            blueprint,
            slow,
            closing: Atomic::new(0),
            events,
            ended <- new_mutex!(JobStack::default()),
        });
        Ok(Self {
            collected: JobStack::default(),
            away: 0,
            context: Arc::pin_init(context, GFP_KERNEL)?,
            client: client.clone(),
        })
    }

    /// Its end raises [`CONTROL`].
    pub(crate) fn start(&mut self, mut job: CommandBox, verb: SlowVerb) {
        job.state = JobState::Queued(verb, self.context.clone());
        self.away += 1;
        self.client.0.commands.enqueue(job);
    }

    /// Gives [`SlowCommands::next`] the results of all commands that have ended.
    pub(crate) fn collect(&mut self) {
        let mut ended = core::mem::take(&mut *self.context.ended.lock());
        self.away = sub!(self.away, ended.len);
        while let Some(job) = ended.pop() {
            self.collected.push(job);
        }
    }

    pub(crate) fn next(&mut self) -> Option<(CommandBox, VerbResult)> {
        let mut job = self.collected.pop()?;
        match job.take_state() {
            JobState::Ended(result) => Some((job, result)),
            _ => {
                bug!("a job ended without a result");
                None
            }
        }
    }

    /// Makes this the next result again.
    pub(crate) fn put_back(&mut self, mut job: CommandBox, result: VerbResult) {
        job.state = JobState::Ended(result);
        self.collected.push(job);
    }

    /// Drops the results of all commands that have ended.
    pub(crate) fn discard(&mut self) {
        self.collect();
        self.collected = JobStack::default();
    }

    pub(crate) fn set_closing(&self, closing: bool) {
        self.context.closing.store(closing.into(), Relaxed);
    }

    /// Waits until no command runs. `follow_up` turns a result into a further command, or hands it
    /// back. Those results are then as if they had just ended.
    pub(crate) fn finish(
        &mut self,
        follow_up: impl Fn(Id, VerbResult) -> Result<SlowVerb, VerbResult>,
    ) {
        let mut kept = JobStack::default();
        while self.away != 0 || self.collected.len != 0 {
            let context = &self.context;
            let ended = || context.ended.lock().len == self.away;
            context.events.waker().wait_until(u64::MAX, ended);
            self.collect();
            while let Some((mut job, result)) = self.next() {
                match follow_up(job.id, result) {
                    Ok(verb) => self.start(job, verb),
                    Err(result) => {
                        job.state = JobState::Ended(result);
                        kept.push(job);
                    }
                }
            }
        }
        self.away = kept.len;
        *self.context.ended.lock() = kept;
        self.context.events.raise(CONTROL);
    }
}
