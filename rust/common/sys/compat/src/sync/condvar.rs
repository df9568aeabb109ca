// SPDX-License-Identifier: GPL-2.0

//! Waiting under one of our locks.

use core::ptr;

use super::lock::{key_ptr, Backend, Guard};
use super::{CondVarTimeoutResult, LockClassKey};
use crate::prelude::*;
use crate::task::{MAX_SCHEDULE_TIMEOUT, TASK_INTERRUPTIBLE, TASK_NORMAL, TASK_UNINTERRUPTIBLE};
use crate::{bindings, time::Jiffies, types::Opaque};

/// Makes the initialiser of a [`CondVar`], with a lock class of its own.
#[macro_export]
macro_rules! new_condvar {
    ($($name:literal)?) => {
        $crate::sync::CondVar::new($crate::optional_name!($($name)?), $crate::static_lock_class!())
    };
}

/// A condition variable. Any wait can end early.
#[pin_data]
pub struct CondVar {
    #[pin]
    queue: Opaque<bindings::wait_queue_head>,
}

// SAFETY: It belongs to no thread.
unsafe impl Send for CondVar {}
// SAFETY: The queue has a lock of its own.
unsafe impl Sync for CondVar {}

impl CondVar {
    /// Use [`new_condvar!`].
    pub fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid and pinned, and the name and the key are static.
            queue <- Opaque::ffi_init(|slot| unsafe {
                bindings::__init_waitqueue_head(slot, name.as_char_ptr(), key_ptr(key))
            }),
        })
    }

    /// Returns the jiffies that are left.
    fn sleep<T, B: Backend>(
        &self,
        guard: &mut Guard<'_, T, B>,
        state: c_int,
        jiffies: c_long,
    ) -> c_long {
        let entry = Opaque::<bindings::wait_queue_entry>::uninit();
        // SAFETY: The entry stays in place, and `finish_wait` takes it off the queue.
        unsafe {
            bindings::init_wait(entry.get());
            bindings::prepare_to_wait_exclusive(self.queue.get(), entry.get(), state);
            let left = guard.unlocked(|| bindings::schedule_timeout(jiffies));
            bindings::finish_wait(self.queue.get(), entry.get());
            left
        }
    }

    /// Sleeps without the lock until it is notified.
    pub fn wait<T, B: Backend>(&self, guard: &mut Guard<'_, T, B>) {
        self.sleep(guard, TASK_UNINTERRUPTIBLE, MAX_SCHEDULE_TIMEOUT);
    }

    /// The same, or until a signal comes. Returns whether one did.
    #[must_use]
    pub fn wait_interruptible<T, B: Backend>(&self, guard: &mut Guard<'_, T, B>) -> bool {
        self.sleep(guard, TASK_INTERRUPTIBLE, MAX_SCHEDULE_TIMEOUT);
        current!().signal_pending()
    }

    /// The same, for at most so long.
    #[must_use]
    pub fn wait_interruptible_timeout<T, B: Backend>(
        &self,
        guard: &mut Guard<'_, T, B>,
        jiffies: Jiffies,
    ) -> CondVarTimeoutResult {
        let longest = c_long::try_from(jiffies).unwrap_or(MAX_SCHEDULE_TIMEOUT);
        let jiffies = self
            .sleep(guard, TASK_INTERRUPTIBLE, longest)
            .unsigned_abs();
        if current!().signal_pending() {
            CondVarTimeoutResult::Signal { jiffies }
        } else if jiffies == 0 {
            CondVarTimeoutResult::Timeout
        } else {
            CondVarTimeoutResult::Woken { jiffies }
        }
    }

    /// Zero means all.
    fn wake(&self, sleepers: c_int) {
        // SAFETY: The queue is initialised.
        unsafe { bindings::__wake_up(self.queue.get(), TASK_NORMAL, sleepers, ptr::null_mut()) };
    }

    /// Wakes one sleeper.
    pub fn notify_one(&self) {
        self.wake(1);
    }

    /// Wakes all.
    pub fn notify_all(&self) {
        self.wake(0);
    }
}
