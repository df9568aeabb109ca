// SPDX-License-Identifier: GPL-2.0

//! The kernel's atomics, made of those of `core`.
//!
//! The two memory models agree on x86-64: a locked instruction is a full barrier, and other
//! orderings need only restrain the compiler.

use core::sync::atomic::{self, compiler_fence};

#[cfg(not(target_arch = "x86_64"))]
compile_error!("these atomics follow the kernel's memory model only on x86-64");

/// How an operation is ordered against other accesses.
pub trait Ordering {
    #[doc(hidden)]
    const CORE: atomic::Ordering;
}

/// An ordering that a load can have.
pub trait AcquireOrRelaxed: Ordering {}

/// An ordering that a store can have.
pub trait ReleaseOrRelaxed: Ordering {}

macro_rules! orderings {
    ($($name:ident = $core:ident: $meaning:literal $(, $also:ident)*;)*) => {$(
        #[doc = $meaning]
        pub struct $name;

        impl Ordering for $name {
            const CORE: atomic::Ordering = atomic::Ordering::$core;
        }

        $(impl $also for $name {})*
    )*};
}

orderings! {
    Relaxed = Relaxed: "Not ordered.", AcquireOrRelaxed, ReleaseOrRelaxed;
    Acquire = Acquire: "Before all later accesses.", AcquireOrRelaxed;
    Release = Release: "After all earlier accesses.", ReleaseOrRelaxed;
    Full = SeqCst: "With a full barrier on either side.";
}

/// Keeps the compiler from moving any access across a [`Full`] operation.
#[inline(always)]
fn ordered<O: Ordering, R>(operation: impl FnOnce(atomic::Ordering) -> R) -> R {
    let fence = || {
        if matches!(O::CORE, atomic::Ordering::SeqCst) {
            compiler_fence(atomic::Ordering::SeqCst);
        }
    };
    fence();
    let result = operation(O::CORE);
    fence();
    result
}

/// A type that can be in an [`Atomic`].
///
/// # Safety
///
/// The methods must access the value atomically, and need no more than its own alignment.
#[allow(missing_docs, clippy::missing_safety_doc)]
pub unsafe trait AtomicType: Copy + Send {
    unsafe fn load(at: *mut Self, order: atomic::Ordering) -> Self;
    unsafe fn store(at: *mut Self, new: Self, order: atomic::Ordering);
    unsafe fn swap(at: *mut Self, new: Self, order: atomic::Ordering) -> Self;
    unsafe fn replace(
        at: *mut Self,
        old: Self,
        new: Self,
        order: atomic::Ordering,
    ) -> Result<Self, Self>;
}

/// One that can also be added to.
#[allow(missing_docs, clippy::missing_safety_doc)]
pub trait AtomicAdd: AtomicType {
    unsafe fn add(at: *mut Self, more: Self, order: atomic::Ordering) -> Self;
}

macro_rules! atomic_type {
    ($type:ty, $core:ident) => {
        // SAFETY: `core` accesses it atomically, and on x86-64 aligns it no further.
        unsafe impl AtomicType for $type {
            #[inline(always)]
            unsafe fn load(at: *mut Self, order: atomic::Ordering) -> Self {
                // SAFETY: The pointer is that of an `Atomic`.
                unsafe { atomic::$core::from_ptr(at) }.load(order)
            }

            #[inline(always)]
            unsafe fn store(at: *mut Self, new: Self, order: atomic::Ordering) {
                // SAFETY: Likewise.
                unsafe { atomic::$core::from_ptr(at) }.store(new, order)
            }

            #[inline(always)]
            unsafe fn swap(at: *mut Self, new: Self, order: atomic::Ordering) -> Self {
                // SAFETY: Likewise.
                unsafe { atomic::$core::from_ptr(at) }.swap(new, order)
            }

            #[inline(always)]
            unsafe fn replace(
                at: *mut Self,
                old: Self,
                new: Self,
                order: atomic::Ordering,
            ) -> Result<Self, Self> {
                // SAFETY: Likewise.
                let value = unsafe { atomic::$core::from_ptr(at) };
                value.compare_exchange(old, new, order, atomic::Ordering::Relaxed)
            }
        }
    };
}

macro_rules! atomic_integers {
    ($($type:ty: $core:ident),*) => {$(
        atomic_type!($type, $core);

        impl AtomicAdd for $type {
            #[inline(always)]
            unsafe fn add(at: *mut Self, more: Self, order: atomic::Ordering) -> Self {
                // SAFETY: The pointer is that of an `Atomic`.
                unsafe { atomic::$core::from_ptr(at) }.fetch_add(more, order)
            }
        }
    )*};
}

atomic_type!(bool, AtomicBool);
atomic_integers!(i32: AtomicI32, i64: AtomicI64, isize: AtomicIsize);
atomic_integers!(u32: AtomicU32, u64: AtomicU64, usize: AtomicUsize);

/// A value that threads share.
#[repr(transparent)]
pub struct Atomic<T: AtomicType>(core::cell::UnsafeCell<T>);

// SAFETY: Every shared access is atomic.
unsafe impl<T: AtomicType> Sync for Atomic<T> {}

impl<T: AtomicType> Atomic<T> {
    /// With that value.
    pub const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    /// Borrows memory as an atomic.
    ///
    /// # Safety
    ///
    /// For `'a` it must be valid and aligned, and other accesses must not race with these.
    #[inline]
    pub unsafe fn from_ptr<'a>(at: *mut T) -> &'a Self {
        // SAFETY: By the caller's promise, and `Self` is transparent.
        unsafe { &*at.cast() }
    }

    /// The value's address.
    #[inline]
    pub const fn as_ptr(&self) -> *mut T {
        self.0.get()
    }

    /// The value, while nothing else can reach it.
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }

    /// Reads it.
    #[inline(always)]
    pub fn load<O: AcquireOrRelaxed>(&self, _: O) -> T {
        // SAFETY: The pointer is ours.
        unsafe { T::load(self.as_ptr(), O::CORE) }
    }

    /// Writes it.
    #[inline(always)]
    pub fn store<O: ReleaseOrRelaxed>(&self, new: T, _: O) {
        // SAFETY: The pointer is ours.
        unsafe { T::store(self.as_ptr(), new, O::CORE) }
    }

    /// Writes it, and returns what it was.
    #[inline(always)]
    pub fn xchg<O: Ordering>(&self, new: T, _: O) -> T {
        // SAFETY: The pointer is ours.
        ordered::<O, _>(|order| unsafe { T::swap(self.as_ptr(), new, order) })
    }

    /// Writes it if it is `old`, and returns what it was. A failure orders nothing.
    #[inline(always)]
    pub fn cmpxchg<O: Ordering>(&self, old: T, new: T, _: O) -> Result<T, T> {
        // SAFETY: The pointer is ours.
        ordered::<O, _>(|order| unsafe { T::replace(self.as_ptr(), old, new, order) })
    }
}

impl<T: AtomicAdd> Atomic<T> {
    /// Adds, wrapping round, and returns what it was.
    #[inline(always)]
    pub fn fetch_add<O: Ordering>(&self, more: T, _: O) -> T {
        // SAFETY: The pointer is ours.
        ordered::<O, _>(|order| unsafe { T::add(self.as_ptr(), more, order) })
    }

    /// Adds, wrapping round.
    #[inline(always)]
    pub fn add(&self, more: T, order: Relaxed) {
        self.fetch_add(more, order);
    }
}
