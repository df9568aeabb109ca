// SPDX-License-Identifier: GPL-2.0

//! Methods and traits that the older `kernel` crate's own types lack.
//!
//! No other crate can add them, so `packaging/build-runtime` makes this a module of that crate.

use core::marker::{PhantomData, Unsize};
use core::ops::{CoerceUnsized, DispatchFromDyn};
use core::ptr::{self, NonNull};

use crate::alloc::{allocator::Vmalloc, AllocError, Allocator, Box, Flags, KVVec, VVec, Vec};
use crate::error::{code::EINVAL, Error};
use crate::types::{ARef, AlwaysRefCounted, Opaque};
use crate::{bindings, sync::Arc, task::Task};

impl<T: ?Sized + Unsize<U>, U: ?Sized, A: Allocator> CoerceUnsized<Box<U, A>> for Box<T, A> {}
impl<T: ?Sized + Unsize<U>, U: ?Sized, A: Allocator> DispatchFromDyn<Box<U, A>> for Box<T, A> {}

impl<T, A: Allocator> Box<T, A> {
    /// Pins what is in the box.
    pub fn into_pin(this: Self) -> core::pin::Pin<Self> {
        this.into()
    }
}

impl<T: AlwaysRefCounted> Unpin for ARef<T> {}

impl<T: ?Sized> Arc<T> {
    /// The address that `into_raw` would give.
    #[inline]
    pub fn as_ptr(this: &Self) -> *const T {
        // SAFETY: The copy is never dropped, so the count stays as it is.
        unsafe { ptr::read(this) }.into_raw()
    }
}

impl Error {
    /// The error for a constant such as `bindings::EIO`.
    pub const fn from_code(code: u32) -> Self {
        assert!(code > 0 && code <= bindings::MAX_ERRNO);
        // SAFETY: An `Error` is a negative errno and nothing else.
        unsafe { core::mem::transmute(-(code as i32)) }
    }
}

impl Flags {
    /// The `gfp_t`.
    pub fn bits(self) -> u32 {
        self.as_raw()
    }
}

impl<T> Opaque<T> {
    /// A C value whose bytes are zero.
    pub const fn zeroed() -> Self {
        // SAFETY: An `Opaque` may hold any bytes.
        unsafe { core::mem::zeroed() }
    }

    /// The wrapper of a C value.
    pub const fn cast_from(value: *const T) -> *const Self {
        value.cast()
    }

    /// The C value of a wrapper.
    pub const fn cast_into(this: *const Self) -> *mut T {
        Self::raw_get(this)
    }
}

impl Task {
    /// The running task, for C.
    #[inline]
    pub fn current_raw() -> *mut bindings::task_struct {
        // SAFETY: Callable from any context.
        unsafe { bindings::get_current() }
    }

    /// The task, for C.
    #[inline]
    pub fn as_ptr(&self) -> *mut bindings::task_struct {
        self.0.get()
    }
}

/// A page that something else owns.
pub struct BorrowedPage<'a>(*mut bindings::page, PhantomData<&'a ()>);

impl BorrowedPage<'_> {
    /// The page, for C.
    pub fn as_ptr(&self) -> *mut bindings::page {
        self.0
    }
}

impl Vmalloc {
    /// The page that holds a byte.
    ///
    /// # Safety
    ///
    /// The byte must be in an allocation of this allocator that lives for `'a`.
    pub unsafe fn to_page<'a>(byte: NonNull<u8>) -> BorrowedPage<'a> {
        // SAFETY: By the caller's promise, it is mapped.
        let page = unsafe { bindings::vmalloc_to_page(byte.as_ptr().cast()) };
        BorrowedPage(page, PhantomData)
    }
}

impl<T> Default for KVVec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Default for VVec<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// An element for which a vector had no room.
pub struct PushError<T>(pub T);

/// An index at which a vector has no element.
#[derive(Debug)]
pub struct RemoveError;

impl<T> From<PushError<T>> for Error {
    fn from(_: PushError<T>) -> Self {
        EINVAL
    }
}

impl From<RemoveError> for Error {
    fn from(_: RemoveError) -> Self {
        EINVAL
    }
}

impl<T, A: Allocator> Vec<T, A> {
    /// Takes in elements beyond the end.
    ///
    /// # Safety
    ///
    /// So many must have been initialised there.
    #[inline]
    pub unsafe fn inc_len(&mut self, more: usize) {
        // SAFETY: By the caller's promise.
        unsafe { self.set_len(self.len() + more) }
    }

    /// Appends an element without allocating.
    #[inline]
    pub fn push_within_capacity(&mut self, value: T) -> Result<(), PushError<T>> {
        let Some(slot) = self.spare_capacity_mut().first_mut() else {
            return Err(PushError(value));
        };
        slot.write(value);
        // SAFETY: It has just been initialised.
        unsafe { self.inc_len(1) };
        Ok(())
    }

    /// Inserts an element without allocating.
    pub fn insert_within_capacity(&mut self, index: usize, value: T) -> Result<(), PushError<T>> {
        if index > self.len() {
            return Err(PushError(value));
        }
        self.push_within_capacity(value)?;
        self[index..].rotate_right(1);
        Ok(())
    }

    /// Takes the last element.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let last = self.len().checked_sub(1)?;
        // SAFETY: The element is initialised, and the vector gives it up.
        unsafe {
            self.set_len(last);
            Some(self.as_ptr().add(last).read())
        }
    }

    /// Takes an element, and closes the gap.
    pub fn remove(&mut self, index: usize) -> Result<T, RemoveError> {
        let from = self.get_mut(index..).filter(|from| !from.is_empty());
        from.ok_or(RemoveError)?.rotate_left(1);
        self.pop().ok_or(RemoveError)
    }

    /// Drops the elements from `len` on.
    pub fn truncate(&mut self, len: usize) {
        if let Some(rest) = self.get_mut(len..).map(ptr::from_mut) {
            // SAFETY: They are initialised, and the vector gives them up.
            unsafe {
                self.set_len(len);
                rest.drop_in_place();
            }
        }
    }

    /// Drops all elements.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops the elements that `wanted` refuses, and keeps the others in order.
    pub fn retain(&mut self, mut wanted: impl FnMut(&mut T) -> bool) {
        let kept = (0..self.len()).fold(0, |kept, candidate| {
            self.swap(kept, candidate);
            kept + usize::from(wanted(&mut self[kept]))
        });
        self.truncate(kept);
    }

    /// Takes all elements, in order, and keeps the capacity.
    pub fn drain_all(&mut self) -> DrainAll<'_, T, A> {
        self.reverse();
        DrainAll(self)
    }
}

impl<T: Clone, A: Allocator> Vec<T, A> {
    /// Cuts it to `len` elements, or fills it up with `value`.
    pub fn resize(&mut self, len: usize, value: T, flags: Flags) -> Result<(), AllocError> {
        self.truncate(len);
        self.extend_with(len - self.len(), value, flags)
    }
}

/// The elements that are left of a vector, which has them in reverse.
pub struct DrainAll<'a, T, A: Allocator>(&'a mut Vec<T, A>);

impl<T, A: Allocator> Iterator for DrainAll<'_, T, A> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.pop()
    }
}

impl<T, A: Allocator> Drop for DrainAll<'_, T, A> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
