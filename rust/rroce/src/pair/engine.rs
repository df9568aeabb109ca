// SPDX-License-Identifier: GPL-2.0

//! Who runs a queue pair's engine, and when.
//!
//! A poster sends from its own call, and the receive softirq places data. Acknowledgements wait
//! for the trigger, which runs after that softirq's batch. No thread is woken on the way.

use core::cell::Cell;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_engine::Instant;
use rgni_provider::lock::{interrupts_are_on, BhLock};
use rgni_provider::{new_bh_lock, Receiver, Run, Runner, Trigger};
use rgni_roce::{abi, Arrival, Attributes, Changes, Heap, QueuePair, Service, Shape, State};

use super::host::{Events, Queues, Source, View};
use crate::heap::Kernel;
use crate::params::CORK;
use crate::require;
use crate::wire::{Flow, Looped, Wire};

struct Engine {
    pair: QueuePair<Kernel>,
    events: Cell<Events>,
    service: Service,
    flow: Flow,
    /// When the trigger's timer fires. It is only ever brought forward, which is seldom needed.
    alarm: Instant,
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
            pair: QueuePair::new(shape).ok_or(ENOMEM)?,
            events: Cell::default(),
            service: shape.service,
            flow: Flow::new(),
            alarm: Instant::NEVER,
        };
        let slot = if shape.privileged {
            abi::SEND_HEADER.saturating_add(shape.send_room)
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
        let (mut guard, now) = (self.engine.lock(), now());
        let (engine, queues) = (&mut *guard, &self.queues);
        let before = engine.pair.state();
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
        let next = action(&mut engine.pair, &view, &mut wire, now);
        wire.finish();

        // After a change it runs once more, for what was posted under the old state meanwhile.
        let changed = engine.pair.state() != before;
        if changed {
            self.posting.lock().state = engine.pair.state();
        }
        if changed || next <= now || engine.events.get().any() || !engine.flow.looped.is_empty() {
            self.trigger.pull();
        } else if next != Instant::NEVER && (next < engine.alarm || engine.alarm <= now) {
            engine.alarm = next;
            self.trigger.pull_at(next.0);
        }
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
        let looped = core::mem::take(&mut self.engine.lock().flow.looped);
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
        let engine = self.engine.lock();
        (engine.pair.attributes(), engine.pair.is_draining())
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
        let mut posting = self.posting.lock();
        posting.state = State::Reset;
        self.queues.sends.clear();
        if let Source::Own(ring) = &self.queues.source {
            ring.clear();
        }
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
