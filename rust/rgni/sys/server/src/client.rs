// SPDX-License-Identifier: GPL-2.0

//! The callbacks of the module that opened an interface, and the tokens of its calls.

use core::ptr;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full};
use kernel::sync::{self, Arc};
use rgni_base::Lent;

use crate::arguments::{self, RawTicket};
use crate::bindings::*;

/// What is known of a message that ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum MessageFate {
    /// The peer has it.
    Delivered = RGNI_DELIVERED,
    /// It surely never left.
    NotSent = RGNI_NOT_SENT,
    /// The peer turned it down.
    Refused = RGNI_REFUSED,
    /// The peer may have taken it.
    Unknown = RGNI_UNKNOWN,
}

/// How a message ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MessageEnd {
    /// What is known of it.
    pub fate: MessageFate,
    /// The bytes moved, or the error.
    pub result: Result<u32>,
    /// The cause lies with this node or its link.
    pub local_fault: bool,
    /// What an atomic fetched.
    pub value: u64,
}

impl MessageEnd {
    /// The end of one that moved `len` bytes, or of an atomic that fetched `value`.
    #[inline]
    pub fn delivered(len: u32, value: u64) -> Self {
        Self {
            fate: MessageFate::Delivered,
            result: Ok(len),
            local_fault: false,
            value,
        }
    }
}

/// A change that the client hears of.
#[derive(Clone, Copy)]
pub enum ClientEvent {
    /// A session began.
    PeerUp(u32),
    /// It expired, or none could be started.
    PeerDown(u32, Error),
    /// The interface and its verbs device work again.
    LinkUp,
    /// One of them does not.
    LinkDown,
    /// A quiesce began.
    Quiesced,
    /// It ended.
    Resumed,
    /// The device failed, and a reset follows.
    DeviceError,
    /// A reset ended.
    ResetDone,
}

/// What outlasts a client.
#[pin_data]
pub(crate) struct ClientRecord {
    /// Completed when its last clone and its last [`Token`] are gone.
    #[pin]
    pub(crate) released: sync::Completion,
    /// A bit for each kind of event that nobody has asked about.
    pub(crate) events: Atomic<u32>,
}

/// # Invariants
///
/// The functions may be called with `context` until the record's `released` is completed.
struct CallbackTable {
    receive: unsafe extern "C" fn(*mut c_void, *const rgni_message),
    complete: unsafe extern "C" fn(*mut c_void, *mut c_void, *const rgni_completion),
    event: Option<unsafe extern "C" fn(*mut c_void, rgni_event, u32, c_int)>,
    atomic: Option<unsafe extern "C" fn(*mut c_void, u64, *const rgni_atomic_result)>,
    context: *mut c_void,
    record: Arc<ClientRecord>,
}

// SAFETY: The header says that callbacks run in rgni's threads, of which there are several.
unsafe impl Send for CallbackTable {}
// SAFETY: Likewise.
unsafe impl Sync for CallbackTable {}

impl Drop for CallbackTable {
    fn drop(&mut self) {
        self.record.released.complete_all();
    }
}

/// The right to call the module that opened an interface.
#[derive(Clone)]
pub struct ApiClient(Arc<CallbackTable>);

impl ApiClient {
    /// # Safety
    ///
    /// The callbacks must be callable with `context` until the record's `released` is completed.
    pub(crate) unsafe fn new(
        ops: &rgni_ops,
        context: *mut c_void,
    ) -> Result<(Self, Arc<ClientRecord>)> {
        let record = pin_init!(ClientRecord {
            released <- sync::Completion::new(),
            events: Atomic::new(0),
        });
        let record = Arc::pin_init(record, GFP_KERNEL)?;
        // INVARIANT: By the caller's promise.
        let callbacks = CallbackTable {
            receive: ops.receive.ok_or(EINVAL)?,
            complete: ops.complete.ok_or(EINVAL)?,
            event: ops.event,
            atomic: ops.atomic,
            context,
            record: record.clone(),
        };
        Ok((Self(Arc::new(callbacks, GFP_KERNEL)?), record))
    }

    /// Shows it a message that brought its payload.
    #[inline]
    pub fn receive(&self, peer: u32, header: &[u8], data: &[u8]) {
        // CAST: A longer payload is shown in part.
        let (kind, len) = (RGNI_ARRIVED_IMMEDIATE, data.len() as u32);
        self.show(
            peer,
            header,
            kind,
            data.as_ptr(),
            len,
            rgni_ticket { opaque: [0; 3] },
        );
    }

    /// Shows it a request to move `len` bytes.
    #[inline]
    pub fn receive_request(&self, header: &[u8], len: u32, ticket: RawTicket) {
        let kind = if ticket.get {
            RGNI_ARRIVED_GET
        } else {
            RGNI_ARRIVED_PUT
        };
        self.show(ticket.peer, header, kind, ptr::null(), len, ticket.to_c());
    }

    /// The two callers above see to it that an immediate message has `len` bytes at `data`.
    #[inline(always)]
    fn show(
        &self,
        peer: u32,
        header: &[u8],
        kind: rgni_arrival,
        data: *const u8,
        len: u32,
        ticket: rgni_ticket,
    ) {
        let message = rgni_message {
            peer,
            kind,
            header: header.as_ptr().cast(),
            // CAST: A longer header is shown in part.
            header_len: header.len() as u32,
            data: data.cast(),
            len,
            ticket,
        };
        // SAFETY: By the invariant of `CallbackTable`. The message's pointers outlive the call.
        unsafe { (self.0.receive)(self.0.context, &message) };
    }

    pub(crate) fn hears_atomics(&self) -> bool {
        self.0.atomic.is_some()
    }

    /// Gives a caller's pages to `take`. After an error nothing can reach them.
    ///
    /// # Safety
    ///
    /// `payload` must be as the header describes it until this fails, the call has been completed,
    /// or `released` has. So long a device must be free to write the pages if they are a `sink`.
    #[inline(always)]
    pub(crate) unsafe fn lend(
        &self,
        payload: &rgni_payload,
        sink: bool,
        call: TokenPurpose,
        take: impl FnOnce(Lent<Token>) -> Result<(), Returned>,
    ) -> Result {
        // SAFETY: By the caller's promise, since each of those three ends takes the token.
        let lent = unsafe {
            let pages = arguments::pages(payload)?;
            let client = self.clone();
            Lent::new(pages, sink, payload.dma_ops.cast(), Token { call, client })
        };
        let Err(Returned(error, lent)) = take(lent) else {
            return Ok(());
        };
        let (token, pages) = (lent.token(), lent.pages());
        // Two calls that agree in all this lend the same, so either may stand for the other.
        let own = Arc::ptr_eq(&token.client.0, &self.0)
            && (token.call, lent.is_writable()) == (call, sink)
            && pages.is(payload.bvec, payload.offset, payload.len)
            && (payload.len == 0 || pages.is_device_memory() == payload.device_memory)
            && lent.dma_ops() == core::ptr::NonNull::new(payload.dma_ops.cast_mut().cast());
        if !own {
            rgni_base::limited!(pr_crit!("a call failed with the pages of another\n"));
            return Ok(());
        }
        Err(error)
    }

    /// Tells it of a change, if it cares.
    pub fn event(&self, event: ClientEvent) {
        let (event, peer, error) = match event {
            ClientEvent::PeerUp(peer) => (RGNI_PEER_UP, peer, 0),
            ClientEvent::PeerDown(peer, error) => (RGNI_PEER_DOWN, peer, error.to_errno()),
            ClientEvent::LinkUp => (RGNI_LINK_UP, 0, 0),
            ClientEvent::LinkDown => (RGNI_LINK_DOWN, 0, 0),
            ClientEvent::Quiesced => (RGNI_QUIESCED, 0, 0),
            ClientEvent::Resumed => (RGNI_RESUMED, 0, 0),
            ClientEvent::DeviceError => (RGNI_DEVICE_ERROR, 0, EIO.to_errno()),
            ClientEvent::ResetDone => (RGNI_RESET_DONE, 0, 0),
        };
        let mut events = 0;
        while let Err(found) = self
            .0
            .record
            .events
            .cmpxchg(events, events | (1 << event), Full)
        {
            events = found;
        }
        if let Some(callback) = self.0.event {
            // SAFETY: By the invariant of `CallbackTable`.
            unsafe { callback(self.0.context, event, peer, error) };
        }
    }
}

/// The caller's name for a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TokenPurpose {
    Message(*mut c_void),
    Atomic(u64),
    /// One that is reported only if it fails.
    QuietAtomic(u64),
}

/// The right to end one message or atomic. `rgni_close()` waits until each is gone.
///
/// That wait has no bound, since none would be sound: the caller goes on to free the pages and to
/// unload the callbacks that a token still reaches.
pub struct Token {
    call: TokenPurpose,
    client: ApiClient,
}

// SAFETY: The pointer is only handed back, and the header says that this happens in another thread.
unsafe impl Send for Token {}

impl Token {
    /// Gives the caller back the pages that came with this.
    #[inline]
    pub fn complete(self, end: MessageEnd) {
        let callbacks = &*self.client.0;
        let error = end.result.err().map_or(0, Error::to_errno);
        match self.call {
            TokenPurpose::Message(token) => {
                let completion = rgni_completion {
                    fate: end.fate as u32,
                    error,
                    local_fault: end.local_fault,
                    len: end.result.unwrap_or(0),
                };
                // SAFETY: By the invariant of `CallbackTable`. The token is this client's, and is
                // used once, since it cannot be copied.
                unsafe { (callbacks.complete)(callbacks.context, token, &completion) };
            }
            TokenPurpose::QuietAtomic(_) if error == 0 => {}
            TokenPurpose::Atomic(cookie) | TokenPurpose::QuietAtomic(cookie) => {
                let result = rgni_atomic_result {
                    error,
                    unknown: end.fate == MessageFate::Unknown,
                    value: end.value,
                };
                if let Some(callback) = callbacks.atomic {
                    // SAFETY: By the invariant of `CallbackTable`.
                    unsafe { callback(callbacks.context, cookie, &result) };
                }
            }
        }
    }
}

/// An error, with the pages that the failed call was given.
pub struct Returned(pub Error, pub Lent<Token>);
