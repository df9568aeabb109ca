// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use core::mem::{swap, take};

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::transmute::AsBytes;
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_provider::{CqConsumer, Cqe, Polled, Run, Runner, Trigger};
use rgni_roce::{abi, Completion, Overrun, Status};
use rgni_util::must;

use crate::account::Offer;
use crate::device::{Caller, Device, LIMITS};
use crate::fifo::Fifo;
use crate::quota::Share;
use crate::require;
use crate::ring::Ring;

enum Store {
    User(Ring),
    Kernel(Fifo<Cqe>),
}

impl Store {
    fn new(size: u32, caller: Caller<'_, '_>) -> Result<(Self, Option<Offer>)> {
        require((1..=LIMITS.completions).contains(&size), EINVAL)?;
        let Some(user) = caller else {
            return Ok((Self::Kernel(Fifo::new(size as usize)?), None));
        };
        let (ring, offer) = Ring::offered(size, abi::COMPLETION, &user.context()?.0)?;
        user.respond(AsBytes::as_bytes(&offer.location()))?;
        Ok((Self::User(ring), Some(offer)))
    }

    /// As [`Ring::copy_step`].
    fn move_step(&mut self, new: &mut Self, first: &mut Option<u32>) -> Result<bool> {
        match (self, new) {
            (Self::User(old), Self::User(new)) => old.copy_step(new, first),
            (Self::Kernel(old), Self::Kernel(new)) if old.len() <= new.capacity() => {
                core::iter::from_fn(|| old.pop())
                    .try_for_each(|entry| must!(new.push(entry)).map_err(|_| EINVAL))?;
                Ok(true)
            }
            _ => Err(EINVAL),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    Solicited,
    Any,
}

struct State {
    store: Store,
    /// The queue's owner takes it out, since dropping it sleeps.
    offer: Option<Offer>,
    armed: Armed,
    /// It has overflowed, and takes nothing more.
    broken: bool,
    owes_notification: bool,
    owes_overrun: bool,
}

/// The part of a queue that its pairs hold.
#[pin_data]
pub(crate) struct Completions {
    #[pin]
    state: IrqLock<State>,
    /// Handlers run from here, never from a verb, whose caller may hold their locks.
    trigger: Arc<Trigger<Self>>,
    consumer: CqConsumer,
}

impl Completions {
    /// Adds a completion of that queue pair. A kernel client's comes as a `cqe` too.
    pub(crate) fn push(
        &self,
        completion: &Completion,
        number: u32,
        cqe: Option<Cqe>,
    ) -> Result<(), Overrun> {
        self.state.with(|state| {
            if state.broken {
                return Err(Overrun);
            }
            let stored = match &mut state.store {
                Store::User(ring) => ring
                    .push(&abi::encode_completion(completion, number))
                    .is_ok(),
                Store::Kernel(fifo) => must!(cqe).is_some_and(|cqe| fifo.push(cqe).is_ok()),
            };
            if !stored {
                (state.broken, state.owes_overrun) = (true, true);
                self.trigger.pull();
                return Err(Overrun);
            }
            let urgent = completion.solicited || completion.status != Status::Success;
            if state.armed >= if urgent { Armed::Solicited } else { Armed::Any } {
                (state.armed, state.owes_notification) = (Armed::No, true);
                self.trigger.pull();
            }
            Ok(())
        })
    }
}

impl Run for Completions {
    fn run(&self) {
        let (notification, overrun) = self.state.with(|state| {
            (
                take(&mut state.owes_notification),
                take(&mut state.owes_overrun),
            )
        });
        if notification {
            self.consumer.notify();
        }
        if overrun {
            self.consumer.report_overrun();
        }
    }
}

pub(crate) struct CompletionQueue {
    pub(crate) completions: Runner<Completions>,
    _share: Share,
}

impl CompletionQueue {
    pub(crate) fn new(
        share: Share,
        size: u32,
        consumer: CqConsumer,
        caller: Caller<'_, '_>,
    ) -> Result<Self> {
        let ((store, offer), trigger) = (Store::new(size, caller)?, Trigger::new()?);
        let state = State {
            store,
            offer,
            armed: Armed::No,
            broken: false,
            owes_notification: false,
            owes_overrun: false,
        };
        let completions =
            pin_init!(Completions { state <- new_irq_lock!(state), trigger, consumer });
        let completions = Arc::pin_init(completions, GFP_KERNEL)?;
        Ok(Self {
            completions: Runner::new(completions.trigger.clone(), completions)?,
            _share: share,
        })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        drop(self.completions.state.with(|state| state.offer.take()));
    }
}

impl rgni_provider::CompletionQueue<Device> for CompletionQueue {
    fn capacity(&self) -> u32 {
        self.completions.state.with(|state| match &state.store {
            Store::User(ring) => ring.capacity(),
            Store::Kernel(fifo) => fifo.capacity() as u32,
        })
    }

    fn resize(&self, size: u32, caller: Caller<'_, '_>) -> Result {
        // Whichever store is left over is freed after the lock.
        let ((mut store, mut offer), mut first) = (Store::new(size, caller)?, None);
        let mut step = |state: &mut State| -> Result<bool> {
            let done = state.store.move_step(&mut store, &mut first)?;
            if done {
                swap(&mut state.store, &mut store);
                swap(&mut state.offer, &mut offer);
            }
            Ok(done)
        };
        while !self.completions.state.with(&mut step)? {}
        Ok(())
    }

    fn poll(&self, to: &mut Polled<'_>) {
        self.completions.state.with(|state| {
            if let Store::Kernel(fifo) = &mut state.store {
                while let Some(cqe) = to.has_room().then(|| fifo.pop()).flatten() {
                    to.push(cqe);
                }
            }
        });
    }

    fn arm(&self, solicited_only: bool) -> bool {
        let armed = if solicited_only {
            Armed::Solicited
        } else {
            Armed::Any
        };
        self.completions.state.with(|state| {
            state.armed = state.armed.max(armed);
            match &state.store {
                Store::User(ring) => ring.unconsumed() != 0,
                Store::Kernel(fifo) => fifo.len() != 0,
            }
        })
    }
}
