// SPDX-License-Identifier: GPL-2.0

//! Carries completions from the transport's thread to the task that drives a run.

use kernel::prelude::*;
use kernel::sync::{new_condvar, new_mutex, Arc, CondVar, CondVarTimeoutResult, Mutex};
use kernel::time::msecs_to_jiffies;
use rgni_client::{AtomicFailure, Buffer, Completion, Op};

/// Who is waiting for a buffer.
#[derive(Default)]
pub(crate) enum BufferUser {
    #[default]
    None,
    /// A run of ours, for the message with this number.
    Own(Arc<Inbox>, u64),
    Served(ServedBulk),
}

/// A bulk message that is being served.
#[derive(Clone, Copy)]
pub(crate) struct ServedBulk {
    pub(crate) record: u64,
    pub(crate) number: u64,
    pub(crate) op: Op,
}

/// An atomic that has ended, by its place among those in flight.
pub(crate) type Ending = (u32, Result<u64, AtomicFailure>);

pub(crate) struct Letter {
    pub(crate) number: u64,
    pub(crate) buffer: Buffer<BufferUser>,
    pub(crate) completion: Completion,
}

#[pin_data]
pub(crate) struct Inbox<T = Letter> {
    /// Has room for every message that can be in flight.
    #[pin]
    letters: Mutex<KVec<T>>,
    #[pin]
    posted: CondVar,
}

/// The waiting task has a signal to handle.
pub(crate) struct Interrupted;

impl<T> Inbox<T> {
    pub(crate) fn new(depth: usize) -> Result<Arc<Self>> {
        let letters = KVec::with_capacity(depth, GFP_KERNEL)?;
        let mailbox = pin_init!(Self {
            letters <- new_mutex!(letters),
            posted <- new_condvar!(),
        });
        Arc::pin_init(mailbox, GFP_KERNEL)
    }

    pub(crate) fn post(&self, letter: T) {
        if self.letters.lock().push_within_capacity(letter).is_err() {
            pr_err!("more completions than messages\n");
        }
        self.posted.notify_one();
    }

    /// Waits up to `microseconds` for letters, and swaps them for `empty`, which has as much room.
    pub(crate) fn collect(
        &self,
        empty: &mut KVec<T>,
        microseconds: u64,
    ) -> Result<(), Interrupted> {
        let mut letters = self.letters.lock();
        if letters.is_empty() {
            let milliseconds = microseconds.div_ceil(1000).try_into().unwrap_or(u32::MAX);
            let jiffies = msecs_to_jiffies(milliseconds);
            let woken = self
                .posted
                .wait_interruptible_timeout(&mut letters, jiffies);
            if matches!(woken, CondVarTimeoutResult::Signal { .. }) {
                return Err(Interrupted);
            }
        }
        core::mem::swap(&mut *letters, empty);
        Ok(())
    }
}
