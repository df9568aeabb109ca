// SPDX-License-Identifier: GPL-2.0

//! Who runs a queue pair's engine, and when.
//!
//! A poster sends from its own call, and the receive softirq places data. Acknowledgements wait
//! for the trigger, which runs after that softirq's batch. No thread is woken on the way.

use core::cell::Cell;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_provider::lock::{interrupts_are_on, BhLock};
use rgni_provider::{new_bh_lock, Receiver, Run, Runner, Trigger};
use rgni_roce::{abi, Arrival, Attributes, Changes, Heap, QueuePair, Service, Shape, State};
use rgni_util::{add, Instant, Span};

use super::host::{Events, Queues, Source, View};
use crate::heap::Kernel;
use crate::params::CORK;
use crate::receives::Receives;
use crate::require;
use crate::ring::Ring;
use crate::wire::{Flow, Looped, Wire};

/// The bounds of the wait between two looks at the receive ring of a process's pair in error.
const SHORTEST_LOOK: Span = Span::millis(1);
const LONGEST_LOOK: Span = Span::millis(500);

struct Engine {
    /// Apart, since each step of making a `Core` has a copy of its fields on the stack.
    pair: KBox<QueuePair<Kernel>>,
    events: Cell<Events>,
    service: Service,
    flow: Flow,
    /// When the trigger's timer fires. It is only ever brought forward, which is seldom needed.
    alarm: Instant,
    /// When the state last changed, or a receive was last found in the error state.
    quiet_since: Instant,
}

/// What a kernel client needs to post, which it may do with interrupts off.
pub(super) struct Posting {
    /// A copy of the engine's.
    pub(super) state: State,
    pub(super) slot: KVVec<u8>,
}

/// The part of a queue pair that packets and timers reach.
#[pin_data]
pub(crate) struct Core {
    #[pin]
    engine: BhLock<Engine>,
    #[pin]
    pub(super) posting: IrqLock<Posting>,
    pub(super) queues: Queues,
    pub(super) trigger: Arc<Trigger<Self>>,
}

fn now() -> Instant {
    Instant(rgni_base::time::now_us())
}

#[inline(never)]
fn new_pair(shape: Shape) -> Result<KBox<QueuePair<Kernel>>> {
    Ok(KBox::new(QueuePair::new(shape).ok_or(ENOMEM)?, GFP_KERNEL)?)
}

/// Sends what was just posted, unless a stream of requests can share the next doorbell.
fn run_posted(
    pair: &mut QueuePair<Kernel>,
    view: &View<'_>,
    wire: &mut Wire<'_>,
    now: Instant,
) -> Instant {
    match CORK.get() {
        cork @ 1.. if pair.awaits_answer(cork) => Instant::NEVER,
        _ => pair.run(view, wire, now),
    }
}

impl Core {
    pub(super) fn start(shape: Shape, queues: Queues) -> Result<Runner<Self>> {
        let engine = Engine {
            pair: new_pair(shape)?,
            events: Cell::default(),
            service: shape.service,
            flow: Flow::new(),
            alarm: Instant::NEVER,
            quiet_since: Instant(0),
        };
        let slot = if shape.privileged {
            add!(abi::SEND_HEADER, shape.send_room)
        } else {
            0
        };
        let posting = Posting {
            state: State::Reset,
            slot: Kernel::array(slot, 0).ok_or(ENOMEM)?,
        };
        let trigger = Trigger::new()?;
        let core = pin_init!(Self {
            engine <- new_bh_lock!(engine),
            posting <- new_irq_lock!(posting),
            queues,
            trigger,
        });
        let core = Arc::pin_init(core, GFP_KERNEL)?;
        Runner::new(core.trigger.clone(), core)
    }

    /// Runs `action` under the lock. It returns when the engine must next run.
    fn enter(
        &self,
        action: impl FnOnce(&mut QueuePair<Kernel>, &View<'_>, &mut Wire<'_>, Instant) -> Instant,
    ) {
        self.engine.with(|engine| {
            let (queues, now, before) = (&self.queues, now(), engine.pair.state());
            if self
                .unwatched_ring(before)
                .is_some_and(|ring| ring.waiting() != 0)
            {
                engine.quiet_since = now;
            }
            let view = View {
                queues,
                events: &engine.events,
            };
            let mut wire = Wire::new(
                queues.port.lane(),
                &mut engine.flow,
                queues.keys(),
                engine.service,
            );
            let mut next = action(&mut engine.pair, &view, &mut wire, now);
            wire.finish();
            drop(wire);

            // After a change it runs once more, for what was posted under the old state meanwhile.
            let state = engine.pair.state();
            let changed = state != before;
            if changed {
                self.posting.with(|posting| posting.state = state);
                engine.quiet_since = now;
            }
            if self.unwatched_ring(state).is_some() {
                let wait = now
                    .since(engine.quiet_since)
                    .clamp(SHORTEST_LOOK, LONGEST_LOOK);
                next = next.min(now.after(wait));
            }
            if changed || next <= now || engine.events.get().any() || !engine.flow.looped.is_empty()
            {
                self.trigger.pull();
            } else if next != Instant::NEVER && (next < engine.alarm || engine.alarm <= now) {
                engine.alarm = next;
                self.trigger.pull_at(next.0);
            }
        });
    }

    /// A process posts receives without a system call. In the error state no packet makes us look
    /// at its ring either, so a timer does, less often the longer nothing comes.
    #[inline]
    fn unwatched_ring(&self, state: State) -> Option<&Ring> {
        match &self.queues.source {
            Source::Own(Receives::User(ring)) if state == State::Error => Some(ring),
            _ => None,
        }
    }

    /// The bytes that it takes, without its rings.
    pub(super) fn footprint(&self) -> usize {
        add!(
            size_of::<(Self, QueuePair<Kernel>)>(),
            self.engine.with(|engine| engine.pair.footprint())
        )
    }

    pub(crate) fn receive(&self, arrival: &Arrival<'_>) {
        self.enter(|pair, view, _, now| {
            if pair.receive(arrival, view, now) {
                now
            } else {
                Instant::NEVER
            }
        });
    }

    /// Sends what has been posted, at once if the caller's context allows it.
    pub(super) fn drive(&self) {
        if interrupts_are_on() {
            self.enter(run_posted);
        } else {
            self.trigger.pull();
        }
    }

    /// A lane's answer to a pair that it did not admit.
    pub(crate) fn take_turn(&self) {
        self.enter(|pair, view, wire, now| {
            wire.grant_turn();
            pair.run(view, wire, now)
        });
    }

    /// Delivers what the pair has sent to its own port. Calls must not overlap.
    pub(super) fn deliver_looped(&self) {
        let looped = self
            .engine
            .with(|engine| core::mem::take(&mut engine.flow.looped));
        self.deliver(looped);
    }

    fn deliver(&self, looped: Looped) {
        for (mut frame, vlan) in looped {
            self.queues.port.receive(frame.bytes(), &[], vlan);
        }
    }

    pub(super) fn ring(&self) -> Result {
        let mut result = Ok(());
        self.enter(|pair, view, wire, now| {
            result = require(pair.state().takes_sends(), EINVAL);
            // The process is told that they failed, so they must not be sent later.
            if result.is_err() {
                self.queues.sends.clear();
            }
            run_posted(pair, view, wire, now)
        });
        result
    }

    pub(super) fn query(&self) -> (Attributes, bool) {
        self.engine
            .with(|engine| (engine.pair.attributes(), engine.pair.is_draining()))
    }

    pub(super) fn modify(
        &self,
        changes: &Changes,
        is_allowed_from: impl FnOnce(State) -> bool,
    ) -> Result {
        let mut result = Ok(());
        self.enter(|pair, view, wire, now| {
            // First, since a NAK that was owed stops the pair.
            pair.settle(view, wire, now);
            wire.finish();
            result = require(is_allowed_from(pair.state()), EINVAL);
            if result.is_ok() {
                pair.modify(changes, view);
                if changes.state == Some(State::Reset) {
                    self.empty_queues();
                }
            }
            pair.run(view, wire, now)
        });
        result
    }

    fn empty_queues(&self) {
        self.posting.with(|posting| {
            posting.state = State::Reset;
            self.queues.sends.clear();
            // A kernel client's are taken away when the reset returns.
            if let Source::Own(Receives::User(ring)) = &self.queues.source {
                ring.clear();
            }
        });
    }
}

impl Run for Core {
    fn run(&self) {
        let (mut events, mut looped) = (Events::default(), Looped::new());
        self.enter(|pair, view, wire, now| {
            let next = pair.run(view, wire, now);
            (events, looped) = (view.events.take(), wire.take_looped());
            next
        });
        self.deliver(looped);
        events
            .iter()
            .for_each(|event| self.queues.consumer.report(event));
    }
}
