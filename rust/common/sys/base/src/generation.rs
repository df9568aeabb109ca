// SPDX-License-Identifier: GPL-2.0

//! Wakes any number of tasks from any context.

use kernel::prelude::*;
use kernel::sync::{CondVar, CondVarTimeoutResult};
use kernel::time::msecs_to_jiffies;

use crate::lock::IrqLock;
use crate::time::now_us;
use crate::{lock_class_name, new_irq_lock};

/// A number that grows whenever there is news. It is never zero.
///
/// A task reads it, looks for news, and waits for it to differ. No wake-up can be lost.
#[pin_data]
pub struct Generation {
    #[pin]
    value: IrqLock<u64>,
    #[pin]
    changed: CondVar,
}

impl Generation {
    /// The first generation.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            value <- new_irq_lock!(1),
            changed <- CondVar::new(lock_class_name!(), kernel::static_lock_class!()),
        })
    }

    /// The present value.
    pub fn get(&self) -> u64 {
        self.value.with(|value| *value)
    }

    /// Ends every wait.
    pub fn advance(&self) {
        self.value
            .with(|value| *value = value.wrapping_add(1).max(1));
        self.changed.notify_all();
    }

    /// Returns the value once it is not `seen`. Fails with `ETIMEDOUT` when
    /// [`now_us`] reaches `deadline_us`, and with `EINTR` after a signal.
    pub fn wait(&self, seen: u64, deadline_us: u64) -> Result<u64> {
        let mut value = self.value.guard();
        while *value == seen {
            let left = deadline_us.saturating_sub(now_us()).div_ceil(1000);
            if left == 0 {
                return Err(ETIMEDOUT);
            }
            let jiffies = msecs_to_jiffies(left.try_into().unwrap_or(u32::MAX));
            let woken = self.changed.wait_interruptible_timeout(&mut value, jiffies);
            if matches!(woken, CondVarTimeoutResult::Signal { .. }) {
                return Err(EINTR);
            }
        }
        Ok(*value)
    }
}
