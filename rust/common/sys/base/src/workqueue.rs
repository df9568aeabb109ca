// SPDX-License-Identifier: GPL-2.0

//! Workqueues of our own, and work that can be queued again and again without allocating.
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::impl_has_work;
use kernel::prelude::*;
use kernel::workqueue::{Queue, Work, WorkItem};

use crate::{bindings, noio};

/// An unbound workqueue. Dropping it waits for all its work, so that work must not own it.
///
/// # Invariants
///
/// Owns a live workqueue.
pub struct WorkQueue(NonNull<bindings::workqueue_struct>);

// SAFETY: Any thread may use and destroy a workqueue.
unsafe impl Send for WorkQueue {}
// SAFETY: Several may use it at once.
unsafe impl Sync for WorkQueue {}

impl WorkQueue {
    /// A queue for work that write-back may wait for. It has a high priority and a rescuer, and
    /// runs at most `max_active` items at once.
    pub fn for_reclaim(name: &CStr, max_active: u8) -> Result<Self> {
        Self::new(name, true, max_active)
    }

    /// A queue for work that nothing urgent waits for.
    pub fn background(name: &CStr) -> Result<Self> {
        Self::new(name, false, 0)
    }

    fn new(name: &CStr, reclaim: bool, max_active: u8) -> Result<Self> {
        // SAFETY: The name is a C string, and is copied.
        let raw = unsafe {
            bindings::rgni_alloc_workqueue(name.as_char_ptr(), reclaim, max_active.into())
        };
        NonNull::new(raw).map(Self).ok_or(ENOMEM)
    }

    /// Has [`WorkFn::run`] called with `work`.
    pub fn enqueue<T: WorkFn>(&self, work: WorkBox<T>) {
        // SAFETY: By the invariant the queue outlives the call.
        unsafe { Queue::from_raw(self.0.as_ptr()) }.enqueue(work.0);
    }

    /// Has `work` called, unless there is no memory for it.
    #[cfg(rgni_kunit)]
    pub fn spawn(
        &self,
        flags: kernel::alloc::Flags,
        work: impl FnOnce() + Send + 'static,
    ) -> Result {
        // SAFETY: By the invariant the queue outlives the call.
        Ok(unsafe { Queue::from_raw(self.0.as_ptr()) }.try_spawn(flags, work)?)
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// What a [`WorkQueue`] can run.
pub trait WorkFn: Send + Unpin + Sized + 'static {
    /// Does the work, with reclaim I/O off. The box may be kept, and queued again.
    fn run(work: WorkBox<Self>);
}

/// What a [`WorkBox`] holds.
#[pin_data]
pub struct Workable<T: WorkFn> {
    #[pin]
    work: Work<Workable<T>>,
    value: T,
}

impl_has_work! {
    impl{T: WorkFn} HasWork<Self> for Workable<T> { self.work }
}

impl<T: WorkFn> WorkItem for Workable<T> {
    type Pointer = Pin<KBox<Self>>;

    fn run(this: Self::Pointer) {
        noio::scope(|| T::run(WorkBox(this)));
    }
}

/// A value on the heap, with all that it takes to queue it.
pub struct WorkBox<T: WorkFn>(Pin<KBox<Workable<T>>>);

impl<T: WorkFn> WorkBox<T> {
    /// Fails in silence if there is no memory. `work` is `new_work!()`, which gives each kind of
    /// work a lock class of its own.
    pub fn new(work: impl PinInit<Work<Workable<T>>>, value: T) -> Result<Self> {
        let workable = pin_init!(Workable {
            work <- work,
            value,
        });
        KBox::pin_init(workable, GFP_KERNEL | __GFP_NOWARN).map(Self)
    }
}

impl<T: WorkFn> Deref for WorkBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: WorkFn> DerefMut for WorkBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: Only `work` is pinned, and it is not moved.
        &mut unsafe { self.0.as_mut().get_unchecked_mut() }.value
    }
}
