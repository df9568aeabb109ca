// SPDX-License-Identifier: GPL-2.0

//! One service on one network interface.

use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::types::Opaque;
use rgni_base::loan::{Access, Loan};

use crate::bindings;
use crate::config::Settings;
use crate::message::{
    self, AtomicFailure, Completion, Event, FailFast, Hold, Message, Op, Request, Ticket,
};
use crate::peer::{PeerCommand, PeerInfo};

static NEXT_SERIAL: Atomic<u64> = Atomic::new(0);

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

/// The transport did not take a loan. Nothing was sent, and no completion follows.
pub struct Rejected<L> {
    /// Why not.
    pub error: Error,
    /// The loan, untouched.
    pub loan: L,
}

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
/// Wherever a reference is visible outside this crate, `raw` holds an open `rgni_iface` whose
/// callbacks are those of `H`, and does not change.
#[pin_data]
pub struct Interface<H> {
    #[pin]
    pub(crate) raw: Opaque<*mut bindings::rgni_iface>,
    pub(crate) serial: u64,
    #[pin]
    handler: H,
}

// SAFETY: An `rgni_iface` may be used and closed by any thread.
unsafe impl<H: Send> Send for Interface<H> {}
// SAFETY: The transport does its own locking, and `raw` is only read.
unsafe impl<H: Sync> Sync for Interface<H> {}

impl<H: Handler> Interface<H> {
    /// One that is not open yet.
    pub(crate) fn new(handler: impl PinInit<H, Error>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            raw: Opaque::new(ptr::null_mut()),
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            handler <- handler,
        })
    }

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
    #[inline(always)]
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
        let Some(pages) = loan.pages(access).map(|pages| pages.as_raw()) else {
            let error = EINVAL;
            return Err(Rejected { error, loan });
        };
        let request = request.to_c(fail_fast, pages);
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
        let payload = loan
            .pages(access)
            .map(|pages| message::payload(pages.as_raw()));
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
        if status >= 0 {
            return Ok(());
        }
        Err(Rejected {
            error: Error::from_errno(status),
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
