// SPDX-License-Identifier: GPL-2.0

//! Kernel threads for the write-back path.
//!
//! C header: [`include/linux/kthread.h`](srctree/include/linux/kthread.h)

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use kernel::cpumask::Cpumask;
use kernel::error::{from_err_ptr, to_result};
use kernel::fmt;
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use kernel::task::Task;
use kernel::types::ScopeGuard;

use crate::alarm::Alarm;
use crate::waker::Waker;
use crate::{bindings, noio, numa};

/// How a thread is scheduled.
#[derive(Clone, Copy, Default)]
pub struct ThreadOptions<'a> {
    /// From -20 to 19.
    pub nice: i32,
    /// Where it runs while any of these is online. `None` is anywhere, or on `node`.
    pub cpus: Option<&'a Cpumask>,
    /// Where its stack is, and where it runs without `cpus`.
    pub node: Option<u32>,
}

/// A thread whose allocations start no I/O. Dropping it asks it to stop, and waits for that.
///
/// # Invariants
///
/// `task` is a kthread that nobody else stops. `body` is its argument, which `free` releases.
pub struct Thread {
    task: ARef<Task>,
    body: *mut c_void,
    free: unsafe fn(*mut c_void),
}

// SAFETY: Any thread may stop it, and the body is `Send`.
unsafe impl Send for Thread {}
// SAFETY: A shared reference only reaches the task, which is `Sync`.
unsafe impl Sync for Thread {}

impl Thread {
    /// Starts a thread. If it is dropped before it was scheduled, `body` is dropped unrun.
    pub fn spawn<F>(name: fmt::Arguments<'_>, options: ThreadOptions<'_>, body: F) -> Result<Self>
    where
        F: FnOnce(&Current) + Send + 'static,
    {
        if !(-20..=19).contains(&options.nice) || options.cpus.is_some_and(Cpumask::empty) {
            return Err(EINVAL);
        }
        let node = options
            .node
            .and_then(|node| Some((node, numa::cpus(node)?)));
        let name = kernel::str::CString::try_from_fmt(name)?;
        let start: Start<F> = (Some(body), MaybeUninit::uninit());
        let body = KBox::into_raw(KBox::new(start, GFP_KERNEL)?).cast();
        // SAFETY: It only runs if no thread got the body.
        let unused = ScopeGuard::new(|| unsafe { free::<F>(body) });
        // SAFETY: The node exists, the name is a C string, and
        // `drop` keeps the body until the thread has ended.
        let task = from_err_ptr(unsafe {
            bindings::kthread_create_on_node(
                Some(run::<F>),
                body,
                node.map_or(bindings::NUMA_NO_NODE, |(node, _)| node as c_int),
                c"%s".as_char_ptr(),
                name.as_char_ptr(),
            )
        })?;
        unused.dismiss();
        // INVARIANT: The thread was just made with this body.
        let thread = Self {
            // SAFETY: It has not started, so it exists. `Task` is a transparent `task_struct`.
            task: ARef::from(unsafe { NonNull::new_unchecked(task).cast::<Task>().as_ref() }),
            body,
            free: free::<F>,
        };
        // SAFETY: The task exists, and the value is in range.
        unsafe { bindings::set_user_nice(task, options.nice as c_long) };
        if let Some(cpus) = options.cpus.or(node.map(|(_, cpus)| cpus)) {
            // SAFETY: It is a kthread that has not been woken. The mask is copied.
            to_result(unsafe { bindings::kthread_affine_preferred(task, cpus.as_raw()) })?;
        }
        thread.task.wake_up();
        Ok(thread)
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: It is a kthread, and our reference keeps it even if it has returned.
        unsafe { bindings::kthread_stop(self.task.as_ptr()) };
        // SAFETY: The thread has ended, so the body is ours alone.
        unsafe { (self.free)(self.body) };
    }
}

/// The argument of a kthread.
type Start<F> = (Option<F>, MaybeUninit<Alarm>);

/// # Safety
///
/// `body` must be a raw `KBox<Start<F>>` that nothing uses again.
unsafe fn free<F>(body: *mut c_void) {
    // SAFETY: By the caller's promise.
    drop(unsafe { KBox::from_raw(body.cast::<Start<F>>()) });
}

/// # Safety
///
/// The caller must be a kthread that has the `Start<F>` at `body` to itself.
unsafe extern "C" fn run<F: FnOnce(&Current)>(body: *mut c_void) -> c_int {
    // SAFETY: By the caller's promise.
    let (body, room) = unsafe { &mut *body.cast::<Start<F>>() };
    if let Some(body) = body.take() {
        Alarm::scope(room, |alarm| noio::scope(|| body(&Current(alarm.into()))));
    }
    0
}

/// What a [`Thread`] can do to itself.
///
/// # Invariants
///
/// It only exists on a kthread, within the scope of that thread's alarm.
pub struct Current(NonNull<Alarm>);

impl Current {
    /// Whether the [`Thread`] is being dropped.
    #[inline]
    pub fn should_stop(&self) -> bool {
        // SAFETY: This is a kthread, by the type's invariant.
        unsafe { bindings::kthread_should_stop() }
    }

    /// Sleeps until the generation of `waker` is not `seen`, the thread should stop, or
    /// [`now_us`](crate::time::now_us) reaches `deadline_us`; perhaps less. It does not count
    /// towards the load average.
    #[inline]
    pub fn wait(&self, waker: &Waker, seen: u64, deadline_us: u64) {
        if waker.generation() == seen {
            waker.sleep(seen, bindings::RGNI_SLEEP_IDLE, || {
                if !self.should_stop() {
                    // SAFETY: By the type's invariant.
                    unsafe { self.0.as_ref() }.ring_by(deadline_us);
                    // SAFETY: We may sleep.
                    unsafe { bindings::schedule() };
                }
            });
        }
    }
}

/// Lets other tasks run, if any is due.
#[inline]
pub fn relax() {
    // SAFETY: Callable wherever sleeping is allowed.
    unsafe { bindings::rgni_cond_resched() };
}
