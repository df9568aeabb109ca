// SPDX-License-Identifier: GPL-2.0

//! Wakes one thread from any context.

use kernel::prelude::*;
use kernel::sync::aref::ARef;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::task::{might_sleep, Task};

use crate::lock::IrqLock;
use crate::{bindings, new_irq_lock};

/// How late a timed wait may end, so that the kernel can merge timer interrupts.
const SLACK_NS: u64 = 100_000;

/// A flag that one thread waits for.
///
/// The thread clears it, looks for work, and waits. Whoever adds work raises it afterwards.
/// No order of those steps loses a wake-up.
#[pin_data]
pub struct Signal {
    raised: Atomic<u32>,
    #[pin]
    sleeper: IrqLock<Option<ARef<Task>>>,
}

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            raised: Atomic::new(0),
            sleeper <- new_irq_lock!(None),
        })
    }

    /// Ends the current wait or the next. Costs one atomic operation if it is raised already.
    #[inline]
    pub fn raise(&self) {
        // ORDERING: Publishes the work to `clear`.
        if self.raised.xchg(1, Full) == 0 {
            self.sleeper
                .with(|sleeper| sleeper.as_deref().map(Task::wake_up));
        }
    }

    /// Lowers the flag, and says whether it was raised.
    #[inline]
    pub fn clear(&self) -> bool {
        // ORDERING: Work that the search after this misses raises the flag again.
        self.raised.xchg(0, Full) != 0
    }

    /// Sleeps until the flag is raised, until `deadline_us` or until `stop` holds; perhaps less.
    pub(crate) fn wait(&self, deadline_us: u64, stop: impl FnOnce() -> bool) {
        might_sleep();
        if self.raised.load(Relaxed) != 0 {
            return;
        }
        let task = ARef::from(&**current!());
        self.sleeper.with(|sleeper| *sleeper = Some(task));
        // SAFETY: The state is reset below, and nothing but the scheduler sleeps meanwhile.
        unsafe { bindings::rgni_set_current_idle() };
        // ORDERING: A `raise` that found no sleeper set the flag before we took the lock.
        if self.raised.load(Relaxed) == 0 && !stop() {
            match i64::try_from(deadline_us.saturating_mul(1000)) {
                // SAFETY: We may sleep, and the time outlives the call.
                Ok(mut nanos) => unsafe {
                    let mode = bindings::hrtimer_mode_HRTIMER_MODE_ABS;
                    bindings::schedule_hrtimeout_range(&mut nanos, SLACK_NS, mode);
                },
                // SAFETY: We may sleep.
                Err(_) => unsafe { bindings::schedule() },
            }
        }
        // SAFETY: Always allowed.
        unsafe { bindings::rgni_set_current_running() };
        self.sleeper.with(|sleeper| *sleeper = None);
    }
}
