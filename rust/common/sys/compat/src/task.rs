// SPDX-License-Identifier: GPL-2.0

//! The running task.

use core::ops::Deref;

pub use kernel::task::*;

use crate::bindings;
use crate::mm::MmWithUser;
use crate::types::NotThreadSafe;

/// The number of a process or thread.
pub type Pid = bindings::pid_t;

/// The task that runs the caller.
#[repr(transparent)]
pub struct CurrentTask(Task, NotThreadSafe);

impl CurrentTask {
    /// Use [`current!`](crate::current).
    ///
    /// # Safety
    ///
    /// The result must not outlive the caller's function.
    #[inline]
    pub unsafe fn get() -> impl Deref<Target = Self> {
        // SAFETY: The task lives while it runs, and `Self` is transparent.
        unsafe { &*bindings::get_current().cast::<Self>() }
    }

    /// Its address space. A kernel thread has none of its own.
    pub fn mm(&self) -> Option<&MmWithUser> {
        // SAFETY: Only this task changes these fields, and it keeps its address space.
        unsafe {
            let task = self.0.as_ptr();
            let is_process = (*task).flags & bindings::PF_KTHREAD == 0;
            is_process.then(|| (*task).mm.cast::<MmWithUser>().as_ref())?
        }
    }
}

impl Deref for CurrentTask {
    type Target = Task;

    #[inline]
    fn deref(&self) -> &Task {
        &self.0
    }
}

/// Borrows the [`CurrentTask`].
#[macro_export]
macro_rules! current {
    () => {
        // SAFETY: The reference borrows a temporary of the caller's.
        unsafe { &*$crate::task::CurrentTask::get() }
    };
}

/// Marks a place that may sleep.
#[inline]
pub fn might_sleep() {
    // SAFETY: It checks its context by itself.
    unsafe { bindings::rgni_compat_might_sleep() }
}
