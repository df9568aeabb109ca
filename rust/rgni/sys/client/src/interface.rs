// SPDX-License-Identifier: GPL-2.0

//! One service on one network interface.

use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::types::Opaque;

use crate::bindings;
use crate::callbacks::{Callbacks, Handler};
use crate::config::{Config, Settings};
use crate::loan::{Access, Loan, Rejected};
use crate::message::{FailFast, Hold, Op, Request, Ticket};
use crate::peer::{PeerCommand, PeerInfo};

static NEXT_SERIAL: Atomic<u64> = Atomic::new(0);

/// The status files that the transport can print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Report {
    /// Counters.
    Stats = bindings::RGNI_REPORT_STATS,
    /// Peers.
    Peers = bindings::RGNI_REPORT_PEERS,
    /// Sessions.
    Sessions = bindings::RGNI_REPORT_SESSIONS,
}

/// An open interface and its handler.
///
/// # Invariants
///
/// Wherever a reference is visible outside this file, `raw` holds an open `rgni_iface` whose
/// callbacks are those of `H`, and does not change.
#[pin_data]
pub struct Interface<H> {
    #[pin]
    raw: Opaque<*mut bindings::rgni_iface>,
    pub(crate) serial: u64,
    #[pin]
    handler: H,
}

// SAFETY: An `rgni_iface` may be used and closed by any thread.
unsafe impl<H: Send> Send for Interface<H> {}
// SAFETY: The transport does its own locking, and `raw` is only read.
unsafe impl<H: Sync> Sync for Interface<H> {}

impl<H: Handler> Interface<H> {
    pub(crate) fn raw(&self) -> *mut bindings::rgni_iface {
        // SAFETY: By the invariant it is set, and nobody writes it.
        unsafe { *self.raw.get() }
    }

    /// The handler that the interface was opened with.
    pub fn handler(&self) -> &H {
        &self.handler
    }

    /// Sends a header, and puts or gets the loan's payload. Connects if need be.
    ///
    /// On success [`Handler::complete`] follows in bounded time, perhaps before the return.
    pub fn submit(&self, request: &Request<'_>, loan: H::Loan) -> Result<(), Rejected<H::Loan>> {
        self.submit_with(request, FailFast::default(), loan)
    }

    /// Like [`submit`](Self::submit), for a caller that has a way around only some faults.
    pub fn submit_with(
        &self,
        request: &Request<'_>,
        fail_fast: FailFast,
        loan: H::Loan,
    ) -> Result<(), Rejected<H::Loan>> {
        let access = match request.op {
            Op::Put => Access::Source,
            Op::Get => Access::Sink,
        };
        let Some(payload) = loan.pages(access).map(|pages| pages.raw) else {
            let error = EINVAL;
            return Err(Rejected { error, loan });
        };
        let request = request.to_c(fail_fast, payload);
        let token = loan.into_token();
        // SAFETY: The interface is open, and the header outlives the call. `Loan` keeps the pages
        // fit for this access until the token is taken back.
        let status = unsafe { bindings::rgni_submit(self.raw(), &request, token) };
        // SAFETY: `status` is the answer to `token`.
        unsafe { Self::take_back_if_failed(status, token) }
    }

    /// Gives the sink of a peer's PUT or the source of its GET, which may be shorter than asked.
    ///
    /// Completes like [`submit`](Self::submit). Fails with `ESTALE` if the request has ended.
    pub fn accept(&self, ticket: Ticket, loan: H::Loan) -> Result<(), Rejected<H::Loan>> {
        let access = match ticket.op {
            Op::Put => Access::Sink,
            Op::Get => Access::Source,
        };
        let payload = loan.pages(access).map(|pages| pages.raw);
        let Some(payload) = payload.filter(|_| ticket.issuer == self.serial) else {
            self.refuse(ticket);
            let error = EINVAL;
            return Err(Rejected { error, loan });
        };
        let token = loan.into_token();
        // SAFETY: The interface is open and issued the ticket, so `access` is what it will do.
        // `Loan` keeps the pages fit for that until the token is taken back.
        let status = unsafe { bindings::rgni_accept(self.raw(), &ticket.raw, &payload, token) };
        // SAFETY: `status` is the answer to `token`.
        unsafe { Self::take_back_if_failed(status, token) }
    }

    /// # Safety
    ///
    /// `status` must be what the transport returned when it was given `token`, an `H::Loan`.
    unsafe fn take_back_if_failed(
        status: c_int,
        token: *mut c_void,
    ) -> Result<(), Rejected<H::Loan>> {
        to_result(status).map_err(|error| Rejected {
            error,
            // SAFETY: After an error the transport has kept nothing, and no completion follows.
            loan: unsafe { H::Loan::from_token(token) },
        })
    }

    /// Turns a peer's request down.
    pub fn refuse(&self, ticket: Ticket) {
        if ticket.issuer == self.serial {
            // SAFETY: The interface is open.
            unsafe { bindings::rgni_refuse(self.raw(), &ticket.raw) };
        }
    }

    /// Says, in [`Handler::receive`], that an immediate message was copied aside and cannot be
    /// used yet.
    ///
    /// With `limit` held, the peer starts no more messages until half are released. `spare` more
    /// may come if it has paused us too, and nothing moves. `None` if the peer is not listed.
    pub fn hold(&self, peer: u32, limit: u32, spare: u32) -> Option<Hold> {
        // SAFETY: The interface is open.
        let status = unsafe { bindings::rgni_hold(self.raw(), peer, limit, spare) };
        let issuer = self.serial;
        (status == 0).then_some(Hold { peer, issuer })
    }

    /// Says that the message has been used.
    pub fn release(&self, hold: Hold) {
        if hold.issuer == self.serial {
            // SAFETY: The interface is open.
            unsafe { bindings::rgni_release(self.raw(), hold.peer) };
        }
    }

    /// Closes all sessions, fails what waits and refuses more, also during a quiesce.
    pub fn shutdown(&self) {
        // SAFETY: The interface is open.
        unsafe { bindings::rgni_shutdown(self.raw()) };
    }

    /// Changes the settings.
    pub fn configure(&self, settings: &Settings) -> Result {
        // SAFETY: The interface is open.
        to_result(unsafe { bindings::rgni_configure(self.raw(), &settings.to_c()) })
    }

    /// The peer at `index`, unless that is past the last.
    pub fn peer_at(&self, index: u32) -> Option<PeerInfo> {
        let mut info = bindings::rgni_peer_info::default();
        // SAFETY: The interface is open.
        let status = unsafe { bindings::rgni_peer_at(self.raw(), index, &mut info) };
        (status == 0).then(|| PeerInfo::from_c(&info))
    }

    /// Acts on one peer or on all. Outside a callback, waits until their sessions have closed.
    pub fn peer_control(&self, peer: Option<u32>, command: PeerCommand) -> Result {
        // Address 0 would mean every peer.
        if peer == Some(bindings::RGNI_ALL_PEERS) {
            return Err(ENOENT);
        }
        let peer = peer.unwrap_or(bindings::RGNI_ALL_PEERS);
        // SAFETY: The interface is open.
        to_result(unsafe { bindings::rgni_peer_control(self.raw(), peer, command as u32) })
    }

    /// Prints this interface's part of a status file, for one peer or for all.
    pub fn report(&self, report: Report, peer: Option<u32>, file: &SeqFile) {
        let peer = peer.unwrap_or(bindings::RGNI_ALL_PEERS);
        // CAST: `SeqFile` is a transparent wrapper of an `Opaque<seq_file>`.
        let file = ptr::from_ref(file).cast_mut().cast();
        // SAFETY: The interface is open, and a `&SeqFile` is the right to print to the file.
        unsafe { bindings::rgni_report(self.raw(), report as u32, peer, file) };
    }

    /// Sets the counters to zero.
    pub fn clear_stats(&self) {
        // SAFETY: The interface is open.
        unsafe { bindings::rgni_clear_stats(self.raw()) };
    }
}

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
        let init = try_pin_init!(Interface::<H> {
            raw: Opaque::new(ptr::null_mut()),
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            handler <- handler,
        });
        let boxed = KBox::pin_init(init, GFP_KERNEL)?;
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
