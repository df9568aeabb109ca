// SPDX-License-Identifier: GPL-2.0

//! The commands of `/dev/rgni_perf`.
//!
//! A command is a verb and then `name=value` pairs. A reply has a name and a value on each line;
//! if the name is `problem`, the value says why the command was refused.
//!
//! | Verb | Does |
//! |---|---|
//! | `serve`, `stop` | Starts and stops serving on an interface |
//! | `run` | Sets up this file's run, which ends when the file is closed |
//! | `drive` | Works on it for some milliseconds, and tells how it stands |
//! | `halt` | Has it send no more data |

use core::fmt::Write;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::types::ScopeGuard;
use rgni_client::{AtomicOp, Cell, Type};

use crate::atomics::{self, AtomicRun};
use crate::faults::{Violation, Violations};
use crate::mailbox::BufferUser;
use crate::params;
use crate::pool::Pool;
use crate::port::{Location, Ports};
use crate::protocol::PerfShape;
use crate::run::{Plan, Run, RunKind, RunPhase, RunResult};
use crate::server::MAX_MEMORY;

pub(crate) struct PerfService(pub(crate) Arc<Ports>);

impl rgni_command::CommandService for PerfService {
    fn open(&self) -> Result<Arc<dyn rgni_command::CommandSession>> {
        let session = pin_init!(PerfSession {
            ports: self.0.clone(),
            busy: Atomic::new(0),
            run <- new_mutex!(None),
        });
        Ok(Arc::pin_init(session, GFP_KERNEL)?)
    }
}

enum Job {
    Messages(KBox<Run>),
    Atomics(KBox<AtomicRun>),
}

#[pin_data]
struct PerfSession {
    ports: Arc<Ports>,
    /// Set during a call.
    busy: Atomic<u32>,
    #[pin]
    run: Mutex<Option<Job>>,
}

// A run is large. Neither function is inlined, so that only one kind is on the stack.
impl PerfSession {
    #[inline(never)]
    fn start_messages(
        &self,
        arguments: &Arguments<'_>,
        reply: &mut dyn Write,
    ) -> Result<Option<Job>> {
        let plan = arguments.plan()?;
        if explain_excess(&plan, reply)? {
            return Ok(None);
        }
        let run = Run::new(self.ports.lease(arguments.location()?)?, plan)?;
        Ok(Some(Job::Messages(KBox::new(run, GFP_KERNEL)?)))
    }

    #[inline(never)]
    fn start_atomics(
        &self,
        arguments: &Arguments<'_>,
        reply: &mut dyn Write,
    ) -> Result<Option<Job>> {
        let plan = arguments.atomic_plan()?;
        if plan.cells.is_empty() {
            writeln!(reply, "problem there is no such cell; see rgni-perf(8)")?;
            return Ok(None);
        }
        let run = AtomicRun::new(self.ports.lease(arguments.location()?)?, plan)?;
        Ok(Some(Job::Atomics(KBox::new(run, GFP_KERNEL)?)))
    }
}

impl rgni_command::CommandSession for PerfSession {
    fn call(&self, command: &str, reply: &mut dyn Write) -> Result {
        let (verb, arguments) = command.split_once(' ').unwrap_or((command, ""));
        let arguments = Arguments(arguments);
        // Another thread may be driving the run for as long as it likes.
        if self.busy.xchg(1, Relaxed) != 0 {
            return Err(EBUSY);
        }
        let _idle = ScopeGuard::new(|| self.busy.store(0, Relaxed));
        let mut run = self.run.lock();
        match (verb, &mut *run) {
            ("serve", _) => self.ports.serve(arguments.location()?)?,
            ("stop", _) => {
                let totals = self.ports.stop(arguments.location()?);
                writeln!(reply, "runs {}\nmessages {}", totals.runs, totals.messages)?;
                print_faults(&totals.faults, reply)?;
            }
            ("run", None) if arguments.text("op")? == "atomic" => {
                *run = self.start_atomics(&arguments, reply)?;
            }
            ("run", None) => *run = self.start_messages(&arguments, reply)?,
            ("drive", Some(Job::Messages(run))) => {
                run.drive(arguments.turn()?);
                print_run(run.phase, &run.outcome, reply)?;
            }
            ("drive", Some(Job::Atomics(run))) => {
                run.drive(arguments.turn()?);
                print_run(run.phase, &run.outcome, reply)?;
                writeln!(
                    reply,
                    "atomic.cells {}\natomic.total {}",
                    run.cells_applied(),
                    run.total
                )?;
                writeln!(reply, "atomic.contended {}", run.contended)?;
            }
            ("halt", Some(Job::Messages(run))) => run.stop(),
            ("halt", Some(Job::Atomics(run))) => run.stop(),
            _ => return Err(EINVAL),
        }
        Ok(())
    }
}

struct Arguments<'a>(&'a str);

impl Arguments<'_> {
    fn text(&self, name: &str) -> Result<&str> {
        let mut pairs = self.0.split(' ').filter_map(|pair| pair.split_once('='));
        Ok(pairs.find(|pair| pair.0 == name).ok_or(EINVAL)?.1)
    }

    fn get<T: TryFrom<i128>>(&self, name: &str) -> Result<T> {
        rgni_control::integer(self.text(name)?).ok_or(EINVAL)
    }

    fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get::<u8>(name)? != 0)
    }

    fn location(&self) -> Result<Location> {
        Ok(Location {
            ifindex: self.get("ifindex")?,
            address: self.get("address")?,
        })
    }

    /// How long to drive, in microseconds.
    fn turn(&self) -> Result<u64> {
        Ok(1000 * u64::from(self.get::<u16>("milliseconds")?))
    }

    fn atomic_plan(&self) -> Result<atomics::AtomicPlan> {
        let (named, shared) = (self.text("cell")?.split_once(':'), self.flag("shared")?);
        let wanted = |cell: &Cell| {
            let adds = cell.op == AtomicOp::Sum && !matches!(cell.target, Type::F32 | Type::F64);
            let is_named = |name| cell.fetch && name == (cell.op.name(), cell.target.name());
            (adds || !shared) && named.map_or(true, is_named)
        };
        let mut cells = KVec::new();
        Cell::all()
            .filter(wanted)
            .try_for_each(|cell| cells.push(cell, GFP_KERNEL))?;
        Ok(atomics::AtomicPlan {
            peer: self.get("peer")?,
            cells,
            shared,
            depth: Some(self.get("depth")?)
                .filter(|it| (1..=1024).contains(it))
                .ok_or(EINVAL)?,
            microseconds: self.get("microseconds")?,
            count: self.get("count")?,
            keep_going: self.flag("keep_going")?,
            inject: self.text("inject")? == "content",
        })
    }

    fn plan(&self) -> Result<Plan> {
        let shape = PerfShape {
            size: self.get("size")?,
            offset: self.get("offset")?,
            gaps: self.flag("gaps")?,
            depth: self.get("depth")?,
        };
        let (layout, depth) = shape.check().ok_or(EINVAL)?;
        Ok(Plan {
            peer: self.get("peer")?,
            kind: match self.text("op")? {
                "smsg" => RunKind::Smsg,
                "put" => RunKind::Put,
                "get" => RunKind::Get,
                _ => return Err(EINVAL),
            },
            layout,
            depth,
            peer_shape: PerfShape {
                offset: self.get("peer_offset")?,
                ..shape
            },
            microseconds: self.get("microseconds")?,
            count: self.get("count")?,
            confirm: self.flag("confirm")?,
            keep_going: self.flag("keep_going")?,
            inject: match self.text("inject")? {
                "none" => None,
                "content" => Some(Violation::Content),
                "order" => Some(Violation::Order),
                "loss" => Some(Violation::Loss),
                "duplicate" => Some(Violation::Duplicate),
                _ => return Err(EINVAL),
            },
        })
    }
}

/// Whether the plan exceeds a limit that the tool cannot know.
fn explain_excess(plan: &Plan, reply: &mut dyn Write) -> Result<bool> {
    let longest = params::MAX_IMMEDIATE.get();
    let (peer_layout, _) = plan.peer_shape.check().ok_or(EINVAL)?;
    let memory = |layout| Pool::<BufferUser>::footprint(layout, plan.depth);
    let memory = memory(&plan.layout).max(memory(&peer_layout));

    if plan.kind == RunKind::Smsg && plan.layout.size() > longest as usize {
        write!(
            reply,
            "problem a short message holds at most {longest} bytes; "
        )?;
        writeln!(
            reply,
            "use --op put, or load rgni_perf with a larger max_immediate"
        )?;
    } else if memory > MAX_MEMORY {
        let (needed, limit) = (memory >> 20, MAX_MEMORY >> 20);
        write!(
            reply,
            "problem the buffers could take {needed} MiB, and the limit is {limit}; "
        )?;
        writeln!(reply, "lower --depth, --size or --offset")?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

fn print_faults(faults: &Violations, reply: &mut dyn Write) -> Result {
    for fault in Violation::ALL {
        writeln!(reply, "fault.{} {}", fault.name(), faults.count(fault))?;
    }
    Ok(())
}

fn print_run(phase: RunPhase, outcome: &RunResult, reply: &mut dyn Write) -> Result {
    let claims = &outcome.claims;
    let errno = |error: Option<Error>| error.map_or(0, |error| error.to_errno().unsigned_abs());
    for (name, value) in [
        ("done", u64::from(phase == RunPhase::Done)),
        ("began", outcome.began.into()),
        ("verified", outcome.verified.into()),
        ("submitted", outcome.submitted),
        ("bytes", outcome.bytes),
        ("elapsed", outcome.elapsed),
        ("longest_stall", outcome.longest_stall),
        ("data_error", errno(outcome.data_error).into()),
        ("control_error", errno(outcome.control_error).into()),
        ("fate.delivered", claims.delivered),
        ("fate.not_sent", claims.not_sent),
        ("fate.refused", claims.refused),
        ("fate.unknown", claims.unknown),
        ("fate.rejected", outcome.rejected),
    ] {
        writeln!(reply, "{name} {value}")?;
    }
    print_faults(&claims.faults, reply)
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_perf_commands)]
mod tests {
    use super::*;
    use crate::protocol::MAX_DEPTH;
    use kernel::str::Formatter;
    use rgni_util::Random;

    const GOOD: &str =
        "op=smsg size=9 offset=1 gaps=1 depth=4 peer=7 peer_offset=2 microseconds=5 \
        count=3 confirm=0 keep_going=1 inject=none cell=all shared=0";
    const ODD: &str = "|0|-1|+1|256|1025|1048576|1048577|4294967296|18446744073709551615|\
        18446744073709551616|put|get|loss|sum:u64|:|=|\u{e9}";

    #[test]
    fn fuzzed_runs_are_refused_or_within_the_limits() -> Result {
        let (mut random, mut outcomes) = (Random::new(1), [0; 4]);
        let odd_values = ODD.split('|').count() as u64;
        for _ in 0..2000 {
            let mut bytes = [0; 512];
            let mut line = Formatter::new(&mut bytes);
            for (name, good) in GOOD.split(' ').filter_map(|pair| pair.split_once('=')) {
                let odd = ODD.split('|').nth(random.below(8 * odd_values) as usize);
                write!(line, "{name}={} ", odd.unwrap_or(good))?;
            }
            let arguments = Arguments(core::str::from_utf8(&bytes).map_err(|_| EINVAL)?);
            if let Ok(plan) = arguments.atomic_plan() {
                assert!((1..=MAX_DEPTH).contains(&plan.depth.into()));
                outcomes[0] += 1;
            }
            let mut reply = [0; 256];
            let mut reply = Formatter::new(&mut reply);
            match arguments
                .plan()
                .and_then(|plan| Ok((explain_excess(&plan, &mut reply)?, plan)))
            {
                Ok((false, plan)) => {
                    assert!(plan.layout.footprint() * plan.depth <= MAX_MEMORY);
                    outcomes[1] += 1;
                }
                Ok((true, _)) => outcomes[2] += usize::from(reply.bytes_written() > 0),
                Err(error) => outcomes[3] += usize::from(error == EINVAL),
            }
        }
        assert!(!outcomes.contains(&0) && outcomes[1..].iter().sum::<usize>() == 2000);
        Ok(())
    }
}
