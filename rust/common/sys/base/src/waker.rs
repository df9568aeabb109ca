// SPDX-License-Identifier: GPL-2.0

//! Wakes tasks from any context.
//!
//! C header: [`include/linux/wait.h`](srctree/include/linux/wait.h)

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};
use kernel::sync::Arc;
use kernel::task::might_sleep;
use kernel::types::Opaque;

use crate::alarm::SLACK_NS;
use crate::bindings;
use crate::time::now_us;

/// A wait queue with a generation: a number that grows with each wake-up, and is never zero.
///
/// A task reads the generation, looks for work, and waits for the generation to differ. Whoever
/// adds work calls [`Waker::wake`] afterwards. No order of those steps loses a wake-up.
///
/// # Invariants
///
/// `sleepers` is initialised.
#[pin_data]
pub struct Waker {
    generation: Atomic<u64>,
    #[pin]
    sleepers: Opaque<bindings::wait_queue_head>,
}

// SAFETY: A wait queue belongs to no thread.
unsafe impl Send for Waker {}
// SAFETY: It has its own lock.
unsafe impl Sync for Waker {}

impl Waker {
    /// The first generation.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            generation: Atomic::new(1),
            // SAFETY: The slot is valid for writing, and pinned.
            sleepers <- Opaque::ffi_init(|slot| unsafe { bindings::rgni_init_waitqueue_head(slot) }),
        })
    }

    /// One that several objects can hold.
    pub fn shared() -> Result<Arc<Self>> {
        Arc::pin_init(Self::new(), GFP_KERNEL)
    }

    /// The present generation.
    #[inline]
    pub fn generation(&self) -> u64 {
        // ORDERING: The work that came before this generation is visible from here on.
        self.generation.load(Acquire)
    }

    /// Ends every wait. It takes no lock if no task sleeps.
    #[inline]
    pub fn wake(&self) {
        // ORDERING: Publishes the work, and pairs with the barrier in `prepare_to_wait`.
        self.generation.fetch_add(1, Full);
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_wake_up_if_active(self.sleepers.get()) };
    }

    /// Returns the generation once it is not `seen`. Fails with `ETIMEDOUT` when [`now_us`]
    /// reaches `deadline_us`, and with `EINTR` after a signal.
    pub fn wait_interruptible(&self, seen: u64, deadline_us: u64) -> Result<u64> {
        loop {
            match self.generation() {
                generation if generation != seen => return Ok(generation),
                _ if now_us() >= deadline_us => return Err(ETIMEDOUT),
                _ if current!().signal_pending() => return Err(EINTR),
                _ => self.sleep(seen, bindings::RGNI_SLEEP_INTERRUPTIBLE, || {
                    schedule_until(deadline_us)
                }),
            }
        }
    }

    /// Waits until `done` holds or [`now_us`] reaches `deadline_us`, whatever signals come.
    /// The hung task detector sees the wait.
    pub fn wait_until(&self, deadline_us: u64, mut done: impl FnMut() -> bool) {
        loop {
            let seen = self.generation();
            if done() || now_us() >= deadline_us {
                return;
            }
            self.sleep(seen, bindings::RGNI_SLEEP_UNINTERRUPTIBLE, || {
                schedule_until(deadline_us)
            });
        }
    }

    /// Marks the task as sleeping, and calls `schedule` if the generation is still `seen`. That
    /// must sleep only in the scheduler itself.
    #[inline(always)]
    pub(crate) fn sleep(&self, seen: u64, state: bindings::rgni_sleep, schedule: impl FnOnce()) {
        might_sleep();
        let entry = Opaque::<bindings::wait_queue_entry>::uninit();
        // SAFETY: The entry stays in place until `finish_wait`, and nothing but the scheduler
        // sleeps meanwhile.
        unsafe { bindings::rgni_prepare_to_wait(self.sleepers.get(), entry.get(), state) };
        if self.generation.load(Relaxed) == seen {
            schedule();
        }
        // SAFETY: The entry was prepared on this queue.
        unsafe { bindings::finish_wait(self.sleepers.get(), entry.get()) };
    }
}

fn schedule_until(deadline_us: u64) {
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

/// Tells the owner of a [`Waker`] why it was woken, by bits that stay raised until it takes them.
pub struct EventMask {
    raised: Atomic<u32>,
    waker: Arc<Waker>,
}

impl EventMask {
    /// A mask with no bit raised.
    pub fn new(waker: Arc<Waker>) -> Result<Arc<Self>> {
        let raised = Atomic::new(0);
        Ok(Arc::new(Self { raised, waker }, GFP_KERNEL)?)
    }

    /// What it wakes.
    #[inline]
    pub fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }

    /// Raises `bits`, and wakes. Callable from any context.
    pub fn raise(&self, bits: u32) {
        let mut old = 0;
        while let Err(found) = self.raised.cmpxchg(old, old | bits, Full) {
            old = found;
        }
        self.waker.wake();
    }

    /// Lowers all bits, and returns those that were raised.
    #[inline]
    pub fn take(&self) -> u32 {
        // ORDERING: A bit that this load misses is followed by a wake-up.
        match self.raised.load(Relaxed) {
            0 => 0,
            _ => self.raised.xchg(0, Full),
        }
    }
}
