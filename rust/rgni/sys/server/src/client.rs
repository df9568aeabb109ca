// SPDX-License-Identifier: GPL-2.0

//! The callbacks of the module that opened an interface.

use core::ptr;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full};
use kernel::sync::{self, Arc};
use rgni_hal::Address;
use rgni_transport::{BulkOp, Incoming};
use rgni_util::bug;

use crate::bindings::*;
use crate::token::{Token, TokenPurpose};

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

/// A change that the client hears of.
#[derive(Clone, Copy)]
pub enum ClientEvent {
    /// A session began.
    PeerUp(Address),
    /// It expired, or none could be started.
    PeerDown(Address, Error),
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
pub(crate) struct Trace {
    /// Completed when its last clone is gone.
    #[pin]
    pub(crate) released: sync::Completion,
    /// Completed when its last [`Token`] is gone, and no more can be made.
    #[pin]
    pub(crate) repaid: sync::Completion,
    /// A bit for each kind of event that nobody has asked about.
    pub(crate) events: Atomic<u32>,
}

/// # Invariants
///
/// The functions may be called with `context` until the trace's `released` is completed.
struct CallbackTable {
    receive: unsafe extern "C" fn(*mut c_void, *const rgni_message),
    complete: unsafe extern "C" fn(*mut c_void, *mut c_void, *const rgni_completion),
    event: Option<unsafe extern "C" fn(*mut c_void, rgni_event, u32, c_int)>,
    atomic: Option<unsafe extern "C" fn(*mut c_void, u64, *const rgni_atomic_result)>,
    context: *mut c_void,
    trace: Arc<Trace>,
}

// SAFETY: The header says that callbacks run in rgni's threads, of which there are several.
unsafe impl Send for CallbackTable {}
// SAFETY: Likewise.
unsafe impl Sync for CallbackTable {}

impl Drop for CallbackTable {
    fn drop(&mut self) {
        self.trace.released.complete_all();
    }
}

/// The right to call the module that opened an interface.
#[derive(Clone)]
pub struct ApiClient(Arc<CallbackTable>);

impl ApiClient {
    /// # Safety
    ///
    /// The callbacks must be callable with `context` until the trace's `released` is completed.
    pub(crate) unsafe fn new(ops: &rgni_ops, context: *mut c_void) -> Result<(Self, Arc<Trace>)> {
        let trace = pin_init!(Trace {
            released <- sync::Completion::new(),
            repaid <- sync::Completion::new(),
            events: Atomic::new(0),
        });
        let trace = Arc::pin_init(trace, GFP_KERNEL)?;
        // INVARIANT: By the caller's promise.
        let callbacks = CallbackTable {
            receive: ops.receive.ok_or(EINVAL)?,
            complete: ops.complete.ok_or(EINVAL)?,
            event: ops.event,
            atomic: ops.atomic,
            context,
            trace: trace.clone(),
        };
        Ok((Self(Arc::new(callbacks, GFP_KERNEL)?), trace))
    }

    /// Shows it a message.
    pub fn receive(&self, peer: Address, incoming: Incoming<'_>) {
        // CAST: Headers and immediate payloads lie in one frame, which is far below 4 GiB.
        let (header, kind, data, len, ticket) = match incoming {
            Incoming::Immediate { header, data } => {
                let (kind, ticket) = (RGNI_ARRIVED_IMMEDIATE, rgni_ticket::default());
                (header, kind, data.as_ptr(), data.len() as u32, ticket)
            }
            Incoming::Bulk {
                header,
                verb,
                len,
                ticket,
            } => {
                let kind = match verb {
                    BulkOp::Put => RGNI_ARRIVED_PUT,
                    BulkOp::Get => RGNI_ARRIVED_GET,
                };
                (header, kind, ptr::null(), len, ticket.into())
            }
        };
        let message = rgni_message {
            peer: peer.0,
            kind,
            header: header.as_ptr().cast(),
            header_len: header.len() as u32,
            data: data.cast(),
            len,
            ticket,
        };
        // SAFETY: By the invariant of `CallbackTable`. The message's pointers outlive the call.
        unsafe { (self.0.receive)(self.0.context, &message) };
    }

    /// Gives it back the pages that came with `token`.
    pub fn complete(&self, token: Token, completion: MessageEnd) {
        if !token.is_from(&self.0.trace) {
            return bug!("a completion is for another interface");
        }
        let error = completion.result.err().map_or(0, Error::to_errno);
        match (token.purpose, self.0.atomic) {
            (TokenPurpose::Message(token), _) => {
                let completion = rgni_completion {
                    fate: completion.fate as u32,
                    error,
                    local_fault: completion.local_fault,
                    len: completion.result.unwrap_or(0),
                };
                // SAFETY: By the invariant of `CallbackTable`. The token is this client's, and is
                // used once, since it cannot be copied.
                unsafe { (self.0.complete)(self.0.context, token, &completion) };
            }
            (TokenPurpose::Atomic { cookie, quiet }, Some(callback)) if !quiet || error != 0 => {
                let result = rgni_atomic_result {
                    error,
                    unknown: completion.fate == MessageFate::Unknown,
                    value: completion.value,
                };
                // SAFETY: By the invariant of `CallbackTable`.
                unsafe { callback(self.0.context, cookie, &result) };
            }
            (TokenPurpose::Atomic { .. }, _) => {}
        }
    }

    /// Tells it of a change, if it cares.
    pub fn event(&self, event: ClientEvent) {
        let (event, peer, error) = match event {
            ClientEvent::PeerUp(peer) => (RGNI_PEER_UP, peer.0, 0),
            ClientEvent::PeerDown(peer, error) => (RGNI_PEER_DOWN, peer.0, error.to_errno()),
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
            .trace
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
