// SPDX-License-Identifier: GPL-2.0

//! Calls from the transport to its user.

use core::marker::PhantomData;
use core::slice;

use kernel::error::to_result;
use kernel::prelude::*;

use crate::atomic::AtomicFailure;
use crate::bindings;
use crate::interface::Interface;
use crate::loan::Loan;
use crate::message::{Body, Completion, Event, Message, Op, Ticket};

/// The user of an interface.
///
/// The methods run in the transport's threads, with no lock held and reclaim I/O disabled. They
/// must not close the interface, quiesce or reset, and other peers wait while they block.
pub trait Handler: Send + Sync + Sized + 'static {
    /// What carries the payloads.
    type Loan: Loan;

    /// Called once for each message, in the order in which its peer submitted them.
    fn receive(iface: &Interface<Self>, message: Message<'_>);

    /// Returns each loan that [`Interface::submit`] or [`Interface::accept`] took.
    fn complete(iface: &Interface<Self>, loan: Self::Loan, completion: Completion);

    /// Reports a change of state.
    fn event(_iface: &Interface<Self>, _event: Event) {}

    /// Ends each atomic that [`Interface::atomic`] took. A fetching one has the old value.
    fn atomic(_iface: &Interface<Self>, _cookie: u64, _result: Result<u64, AtomicFailure>) {}
}

pub(crate) struct Callbacks<H>(PhantomData<H>);

impl<H: Handler> Callbacks<H> {
    /// The context that goes with these is a pointer to an `Interface<H>`.
    pub(crate) const OPS: &'static bindings::rgni_ops = &bindings::rgni_ops {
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
unsafe fn bytes<'a>(start: *const c_void, len: u32) -> &'a [u8] {
    if len == 0 {
        return &[];
    }
    // SAFETY: The caller vouches for the bytes.
    unsafe { slice::from_raw_parts(start.cast(), len as usize) }
}
