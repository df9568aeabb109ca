// SPDX-License-Identifier: GPL-2.0

//! What waits between `lnet_parse` and LNet's call for the payload, `lnd_recv`.
//!
//! That call nearly always comes from inside `lnet_parse`. Then no other thread sees the slot, so
//! nothing is locked, counted or allocated. But it can come at any later time and on any thread,
//! and then the two sides meet under the slot's mutex.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;

use kernel::cpu::CpuId;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard};
use kernel::task::Task;

use crate::call::LndCall;

const NOBODY: usize = 0;

#[inline]
fn this_task() -> usize {
    Task::current_raw() as usize
}

struct SlotContents<P> {
    lent: Option<NonNull<[u8]>>,
    private: Option<P>,
    direct_get: bool,
}

/// What the cookie of a message points to.
///
/// # Invariants
///
/// `parser` names a task only while that is inside the `lnet_parse` that got the cookie, or while
/// LNet has no cookie. Only that task writes it.
///
/// LNet gives a cookie back once. If it does so to the parser, that task has `contents` to itself.
/// Otherwise `lock` guards them. The `lent` bytes are valid: the parser takes them back before
/// they end.
#[pin_data]
struct RxSlot<P> {
    parser: Atomic<usize>,
    contents: UnsafeCell<SlotContents<P>>,
    #[pin]
    lock: Mutex<()>,
}

/// Neither inlined nor generic, since lockdep compares the address of the name, which each copy
/// would have.
#[inline(never)]
fn new_slot_lock() -> impl PinInit<Mutex<()>> {
    new_mutex!(())
}

/// A slot that the parser has not shared with another thread.
///
/// # Invariants
///
/// It owns two references of an `Arc`, so that one can go to LNet without being counted.
pub(crate) struct OwnSlot<P>(NonNull<RxSlot<P>>);

impl<P> OwnSlot<P> {
    #[cold]
    #[inline(never)]
    fn new() -> Option<Self> {
        let slot = pin_init!(RxSlot::<P> {
            parser: Atomic::new(NOBODY),
            contents: UnsafeCell::new(SlotContents {
                lent: None,
                private: None,
                direct_get: false,
            }),
            lock <- new_slot_lock(),
        });
        let slot = Arc::pin_init(slot, GFP_KERNEL).ok()?;
        // INVARIANT: These are the two references.
        core::mem::forget(slot.clone());
        NonNull::new(slot.into_raw().cast_mut()).map(Self)
    }

    fn slot(&self) -> &RxSlot<P> {
        // SAFETY: By the type's invariant.
        unsafe { self.0.as_ref() }
    }

    /// Fills the slot, and gives the cookie for one `lnet_parse` of this task.
    ///
    /// # Safety
    ///
    /// Right after that call must come [`Self::withdraw`] if it failed, and otherwise
    /// [`Self::leave`] unless [`Self::was_claimed`]. `lent` must stay valid until those are done.
    #[inline(always)]
    pub(crate) unsafe fn offer(
        &mut self,
        lent: Option<&[u8]>,
        private: &mut Option<P>,
        direct_get: bool,
    ) -> *mut c_void {
        // SAFETY: LNet has no cookie yet.
        let contents = unsafe { &mut *self.slot().contents.get() };
        (contents.lent, contents.direct_get) = (lent.map(NonNull::from), direct_get);
        if lent.is_none() {
            contents.private = private.take();
        }
        self.slot().parser.store(this_task(), Relaxed);
        self.0.as_ptr().cast()
    }

    /// Empties the slot.
    ///
    /// # Safety
    ///
    /// LNet must have turned the cookie down.
    pub(crate) unsafe fn withdraw(&mut self) -> Option<P> {
        // SAFETY: By the caller's promise nobody else reaches the slot.
        let contents = unsafe { &mut *self.slot().contents.get() };
        contents.lent = None;
        contents.private.take()
    }

    /// Whether LNet gave the cookie back to this task, which makes the slot free for another.
    #[inline]
    pub(crate) fn was_claimed(&self) -> bool {
        self.slot().parser.load(Relaxed) == NOBODY
    }

    /// Leaves the slot to a later call, and returns whether that will find the payload.
    ///
    /// # Safety
    ///
    /// LNet must have taken the cookie, and not given it back to this task.
    #[cold]
    pub(crate) unsafe fn leave(
        self,
        mut keep: impl FnMut(&[u8]) -> Option<P>,
        mut wait: impl FnMut() -> bool,
    ) -> bool {
        // SAFETY: One of the two references is ours, and the cookie has the other.
        let slot = unsafe { Arc::from_raw(ManuallyDrop::new(self).0.as_ptr()) };
        slot.parser.store(NOBODY, Relaxed);
        let mut last_try = false;
        loop {
            let guard = slot.lock.lock();
            // SAFETY: The lock guards them now.
            let contents = unsafe { &mut *slot.contents.get() };
            let Some(lent) = contents.lent else {
                return true;
            };
            // SAFETY: The bytes are valid until we return.
            contents.private = keep(unsafe { lent.as_ref() });
            if contents.private.is_some() || last_try {
                contents.lent = None;
                return contents.private.is_some();
            }
            // LNet may come for the lent bytes meanwhile.
            drop(guard);
            last_try = !wait();
        }
    }
}

impl<P> Drop for OwnSlot<P> {
    #[cold]
    fn drop(&mut self) {
        for _ in 0..2 {
            // SAFETY: By the type's invariant.
            drop(unsafe { Arc::from_raw(self.0.as_ptr()) });
        }
    }
}

/// The payload that [`Ni::parse`](crate::Ni::parse) was given, which may be waiting for this to go.
///
/// Drop it before its message ends, since that can deliver another.
pub struct LentBytes<'a> {
    bytes: &'a [u8],
    _guard: Option<MutexGuard<'a, ()>>,
}

impl Deref for LentBytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

/// Shows `deliver` the lent bytes or else the driver's value, and whether it is a direct GET.
/// An [`LndCall`] is in progress meanwhile.
///
/// # Safety
///
/// LNet must be giving back a cookie of an `OwnSlot<P>`, whose parser held an [`LndCall`].
#[inline(always)]
pub(crate) unsafe fn claim<P>(
    cookie: *mut c_void,
    deliver: impl FnOnce(Result<LentBytes<'_>, Option<P>>, bool),
) {
    let raw = cookie.cast::<RxSlot<P>>();
    // SAFETY: The cookie keeps the slot until `late` below is dropped, or its parser returns.
    let slot = unsafe { &*raw };
    let (_late, guard) = if slot.parser.load(Relaxed) == this_task() {
        slot.parser.store(NOBODY, Relaxed);
        (None, None)
    } else {
        // SAFETY: The parser will not find the slot claimed, so it leaves this reference to us.
        let late = (unsafe { Arc::from_raw(raw) }, LndCall::enter());
        (Some(late), Some(slot.lock.lock()))
    };
    // SAFETY: By the type's invariant, since we are the parser or hold the lock.
    let contents = unsafe { &mut *slot.contents.get() };
    let direct_get = contents.direct_get;
    let payload = match contents.lent.take() {
        Some(lent) => {
            // SAFETY: The parser is further up our stack, or waits for the guard.
            let (bytes, _guard) = (unsafe { lent.as_ref() }, guard);
            Ok(LentBytes { bytes, _guard })
        }
        None => {
            let private = contents.private.take();
            drop(guard);
            Err(private)
        }
    };
    deliver(payload, direct_get);
}

/// Unused slots, about one for each CPU.
pub(crate) struct Spares<P>(KVec<Spare<P>>);

/// # Invariants
///
/// The word is zero or an `OwnSlot<P>`, whose cookie LNet does not have.
#[repr(align(64))]
pub(crate) struct Spare<P>(Atomic<usize>, PhantomData<fn(P) -> P>);

impl<P> Spares<P> {
    const MOST: u32 = 256;

    pub(crate) fn new() -> Result<Self> {
        let count = kernel::cpu::nr_cpu_ids()
            .min(Self::MOST)
            .next_power_of_two() as usize;
        let mut spares = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            spares.push(Spare(Atomic::new(0), PhantomData), GFP_KERNEL)?;
        }
        Ok(Self(spares))
    }

    /// The one for this CPU. Moving to another CPU afterwards does no harm.
    #[inline]
    pub(crate) fn local(&self) -> &Spare<P> {
        // PANIC: Their number is a power of two.
        &self.0[CpuId::current().as_u32() as usize & self.0.len().wrapping_sub(1)]
    }
}

impl<P> Spare<P> {
    #[inline]
    fn swap(&self, slot: Option<OwnSlot<P>>) -> Option<OwnSlot<P>> {
        let new = slot.map_or(0, |slot| ManuallyDrop::new(slot).0.as_ptr() as usize);
        // INVARIANT: The exchange makes the old one ours.
        NonNull::new(self.0.xchg(new, Full) as *mut RxSlot<P>).map(OwnSlot)
    }

    /// `None` without memory.
    #[inline]
    pub(crate) fn take(&self) -> Option<OwnSlot<P>> {
        self.swap(None).or_else(OwnSlot::new)
    }

    #[inline]
    pub(crate) fn put(&self, slot: OwnSlot<P>) {
        self.swap(Some(slot));
    }
}

impl<P> Drop for Spare<P> {
    fn drop(&mut self) {
        self.swap(None);
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_lnet_slot)]
mod tests {
    use super::*;

    /// The first lent byte, or the driver's value.
    ///
    /// # Safety
    ///
    /// As for [`claim`].
    unsafe fn claimed(cookie: *mut c_void) -> Result<u8, Option<u8>> {
        let mut found = Err(None);
        // SAFETY: By the caller's promise.
        unsafe { claim::<u8>(cookie, |payload, _| found = payload.map(|bytes| bytes[0])) };
        found
    }

    #[test]
    fn a_payload_is_lent_kept_or_lost() -> Result {
        let new = || OwnSlot::<u8>::new().ok_or(ENOMEM);
        let (mut first, mut second, mut third) = (new()?, new()?, new()?);
        // SAFETY: Each cookie is claimed once, and its slot is left unless it was claimed.
        unsafe {
            let cookie = first.offer(Some(&[7]), &mut None, false);
            assert!(claimed(cookie) == Ok(7) && first.was_claimed());

            let cookie = first.offer(Some(&[8]), &mut None, false);
            assert!(!first.was_claimed() && first.leave(|bytes| Some(bytes[0]), || false));
            assert!(claimed(cookie) == Err(Some(8)));

            let cookie = second.offer(Some(&[9]), &mut None, false);
            assert!(second.leave(|_| None, || claimed(cookie) == Ok(9)));

            let cookie = third.offer(Some(&[10]), &mut None, false);
            assert!(!third.leave(|_| None, || false) && claimed(cookie) == Err(None));
        }
        Ok(())
    }
}
