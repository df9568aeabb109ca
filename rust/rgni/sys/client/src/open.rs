// SPDX-License-Identifier: GPL-2.0

//! Opening and closing an interface, and the transport's calls in between.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::slice;

use kernel::error::to_result;
use kernel::prelude::*;
use rgni_base::loan::Loan;

use crate::bindings;
use crate::config::Config;
use crate::interface::{Handler, Interface};
use crate::message::{AtomicFailure, Body, Completion, Event, Message, Op, Ticket};

/// Owns an [`Interface`]. Dropping it closes that, and waits for every completion.
///
/// A callback cannot wait for that, so a drop there logs an error, and leaves the interface open
/// until the module is unloaded.
///
/// # Invariants
///
/// The pointer is that of a pinned `KBox`, which this value owns. It is not kept as a box because
/// callbacks use the interface at the same time.
pub struct OpenInterface<H: Handler>(NonNull<Interface<H>>);

// SAFETY: It owns an `Interface<H>`, which is `Send` since `H` is.
unsafe impl<H: Handler> Send for OpenInterface<H> {}
// SAFETY: It lends only `&Interface<H>`, which is `Sync` since `H` is.
unsafe impl<H: Handler> Sync for OpenInterface<H> {}

impl<H: Handler> OpenInterface<H> {
    /// Starts a service. Callbacks can come before the return. The log explains an error.
    pub fn open(config: &Config<'_>, handler: impl PinInit<H, Error>) -> Result<Self> {
        let config = config.to_c()?;
        let boxed = KBox::pin_init(Interface::new(handler), GFP_KERNEL)?;
        // SAFETY: The value stays where it is until it is dropped.
        let iface = NonNull::from(KBox::leak(unsafe { Pin::into_inner_unchecked(boxed) }));

        // SAFETY: What `config` points to is borrowed for the call. The context is of the type
        // that the callbacks expect, and lives until `rgni_close` has returned.
        // INVARIANT: `raw` is set before the first callback.
        let status = unsafe {
            let raw = iface.as_ref().raw.get();
            bindings::rgni_open(&config, Callbacks::<H>::OPS, iface.as_ptr().cast(), raw)
        };
        if let Err(error) = to_result(status) {
            // SAFETY: This is the box from above, and the transport has not kept it.
            drop(unsafe { KBox::from_raw(iface.as_ptr()) });
            return Err(error);
        }
        // INVARIANT: This is the box from above.
        Ok(Self(iface))
    }

    /// Passes ownership to a pointer, for a C structure to keep.
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// Takes ownership back.
    ///
    /// # Safety
    ///
    /// `raw` must come from [`into_raw`](Self::into_raw) of this type, and not be used again.
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: It came from a `NonNull`.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    /// Borrows the interface behind such a pointer.
    ///
    /// # Safety
    ///
    /// `raw` must come from [`into_raw`](Self::into_raw) of this type, and stay open for `'a`.
    pub unsafe fn borrow_raw<'a>(raw: *mut c_void) -> &'a Interface<H> {
        // SAFETY: The caller vouches for the pointer.
        unsafe { &*raw.cast() }
    }
}

impl<H: Handler> Deref for OpenInterface<H> {
    type Target = Interface<H>;

    fn deref(&self) -> &Interface<H> {
        // SAFETY: By the invariant `self` owns it.
        unsafe { self.0.as_ref() }
    }
}

impl<H: Handler> Drop for OpenInterface<H> {
    fn drop(&mut self) {
        // SAFETY: The interface is open, and only callbacks still use it, which this waits for.
        if unsafe { bindings::rgni_close(self.raw()) } != 0 {
            return;
        }
        // SAFETY: By the invariant `self` owns the box, and no callback runs any more.
        drop(unsafe { KBox::from_raw(self.0.as_ptr()) });
    }
}

struct Callbacks<H>(PhantomData<H>);

impl<H: Handler> Callbacks<H> {
    /// The context that goes with these is a pointer to an `Interface<H>`.
    const OPS: &'static bindings::rgni_ops = &bindings::rgni_ops {
        receive: Some(Self::receive),
        complete: Some(Self::complete),
        event: Some(Self::event),
        atomic: Some(Self::atomic),
    };

    /// # Safety
    ///
    /// Only for the transport to call, as `rgni_ops` describes.
    unsafe extern "C" fn atomic(
        context: *mut c_void,
        cookie: u64,
        raw: *const bindings::rgni_atomic_result,
    ) {
        // SAFETY: The interface outlives the last callback, and the result this one.
        let (iface, raw) = unsafe { (&*context.cast::<Interface<H>>(), &*raw) };
        let unknown = raw.unknown;
        let result = to_result(raw.error).map_err(|error| AtomicFailure { error, unknown });
        H::atomic(iface, cookie, result.map(|()| raw.value));
    }

    /// # Safety
    ///
    /// Only for the transport to call, as `rgni_ops` describes.
    unsafe extern "C" fn receive(context: *mut c_void, raw: *const bindings::rgni_message) {
        // SAFETY: The interface outlives the last callback, and the message this one.
        let (iface, raw) = unsafe { (&*context.cast::<Interface<H>>(), &*raw) };
        let bulk = |op| {
            Body::Bulk(Ticket {
                raw: bindings::rgni_ticket {
                    opaque: raw.ticket.opaque,
                },
                issuer: iface.serial,
                op,
                size: raw.len,
            })
        };
        let body = match raw.kind {
            bindings::RGNI_ARRIVED_PUT => bulk(Op::Put),
            bindings::RGNI_ARRIVED_GET => bulk(Op::Get),
            // SAFETY: An immediate message has `len` bytes at `data` during the callback.
            _ => Body::Immediate(unsafe { bytes(raw.data, raw.len) }),
        };
        let message = Message {
            peer: raw.peer,
            // SAFETY: The header is valid during the callback.
            header: unsafe { bytes(raw.header, raw.header_len) },
            body,
        };
        H::receive(iface, message);
    }

    /// # Safety
    ///
    /// Only for the transport to call, as `rgni_ops` describes.
    unsafe extern "C" fn complete(
        context: *mut c_void,
        token: *mut c_void,
        raw: *const bindings::rgni_completion,
    ) {
        // SAFETY: The interface outlives the last callback, and the completion this one.
        let (iface, raw) = unsafe { (&*context.cast::<Interface<H>>(), &*raw) };
        // SAFETY: An `Interface<H>` passes only tokens of `H::Loan`, and each comes back once.
        let loan = unsafe { H::Loan::from_token(token) };
        H::complete(iface, loan, Completion::from_c(raw));
    }

    /// # Safety
    ///
    /// Only for the transport to call, as `rgni_ops` describes.
    unsafe extern "C" fn event(
        context: *mut c_void,
        event: bindings::rgni_event,
        peer: u32,
        error: c_int,
    ) {
        if let Some(event) = Event::from_c(event, peer, error) {
            // SAFETY: The interface outlives the last callback.
            H::event(unsafe { &*context.cast::<Interface<H>>() }, event);
        }
    }
}

/// # Safety
///
/// Unless `len` is 0, that many bytes at `start` must stay valid and unchanged for `'a`.
#[inline]
unsafe fn bytes<'a>(start: *const c_void, len: u32) -> &'a [u8] {
    if len == 0 {
        return &[];
    }
    // SAFETY: The caller vouches for the bytes.
    unsafe { slice::from_raw_parts(start.cast(), len as usize) }
}
