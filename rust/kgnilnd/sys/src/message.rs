// SPDX-License-Identifier: GPL-2.0

//! Messages that LNet has handed to the LND.

use core::mem::ManuallyDrop;
use core::ptr;

use kernel::prelude::*;
use rgni_client::{Access, FailFast, Loan, Pages};

use crate::bindings;
use crate::header::WireHeader;
use crate::nid::NetId;
use crate::route;

/// Who is to blame for the end of a message, and whether LNet may send it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum LnetHealth {
    /// Nobody. With an error, LNet neither changes a health value nor resends.
    Ok = bindings::LNET_MSG_STATUS_OK,
    /// This node, and it may be sent again.
    LocalDropped = bindings::LNET_MSG_STATUS_LOCAL_DROPPED,
    /// Likewise, because the interface is going away.
    LocalAborted = bindings::LNET_MSG_STATUS_LOCAL_ABORTED,
    /// Likewise, after too long a wait.
    LocalTimeout = bindings::LNET_MSG_STATUS_LOCAL_TIMEOUT,
    /// This node, and it must not be sent again.
    LocalError = bindings::LNET_MSG_STATUS_LOCAL_ERROR,
    /// The peer, and it may be sent again.
    RemoteDropped = bindings::LNET_MSG_STATUS_REMOTE_DROPPED,
    /// The peer, and it must not be sent again.
    RemoteError = bindings::LNET_MSG_STATUS_REMOTE_ERROR,
    /// Likewise, after too long a wait.
    RemoteTimeout = bindings::LNET_MSG_STATUS_REMOTE_TIMEOUT,
}

/// What happens to a message's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Its payload leaves.
    Source = 0,
    /// Its payload arrives.
    Sink = 1,
    /// It is a GET, and its memory descriptor is filled with no REPLY on the wire.
    Fetch = 2,
}

/// The bits of a token that hold the [`Role`].
pub(crate) const ROLE_BITS: usize = 3;

kernel::static_assert!(core::mem::align_of::<bindings::lnet_msg>() > ROLE_BITS);

/// A message and its pages. Dropping it fails it.
///
/// # Invariants
///
/// We owe `raw` one call of `lnet_finalize`, until which LNet leaves its header, its pages and
/// its ends alone. `role` says what may be done to the pages. With [`Role::Fetch`] it is an
/// outgoing GET that involves no router.
pub struct LnetMsg {
    raw: *mut bindings::lnet_msg,
    role: Role,
}

// SAFETY: Any thread may finalize a message.
unsafe impl Send for LnetMsg {}

impl LnetMsg {
    /// # Safety
    ///
    /// The arguments must meet the type's invariants.
    pub(crate) unsafe fn from_raw(raw: *mut bindings::lnet_msg, role: Role) -> Self {
        Self { raw, role }
    }

    /// The bytes that are to move. For a GET it is the most that may.
    pub(crate) fn len(&self) -> u32 {
        // SAFETY: The message is ours, and an outgoing GET has a memory descriptor.
        unsafe {
            match self.role {
                Role::Source => (*self.raw).msg_len,
                Role::Sink => (*self.raw).msg_wanted,
                Role::Fetch => (*(*self.raw).msg_md).md_length,
            }
        }
    }

    /// Whether the pages are a GPU's, which the CPU must not touch.
    pub(crate) fn is_device_memory(&self) -> bool {
        // SAFETY: The message is ours.
        unsafe { bindings::rgni_lnet_msg_is_gpu(self.raw) }
    }

    /// Ends the message, of which `len` bytes moved.
    pub fn succeed(self, len: u32) {
        // LNet asserts that a reply fits its sink, and takes any other payload to be whole.
        let plausible = match self.role {
            Role::Source => true,
            Role::Sink => len == self.len(),
            Role::Fetch => len <= self.len(),
        };
        match plausible {
            true => self.finish(Ok(len), LnetHealth::Ok as u32),
            false => self.fail(EIO, LnetHealth::RemoteError),
        }
    }

    /// Ends the message with an error.
    pub fn fail(self, error: Error, health: LnetHealth) {
        self.finish(Err(error), health as u32);
    }

    fn finish(self, result: Result<u32>, health: u32) {
        let Self { raw, role } = *ManuallyDrop::new(self);
        let status = result.err().map_or(0, Error::to_errno);
        // SAFETY: The message is ours until it is finalized.
        // A length that comes with `Role::Fetch` fits the sink, as `succeed` checked.
        unsafe {
            (*raw).msg_health_status = health;
            match role {
                Role::Fetch => finish_get(raw, result),
                _ => bindings::lnet_finalize(raw, status),
            }
        }
    }
}

/// Finalizes a GET, and the REPLY that never crossed the wire.
///
/// The REPLY is made only now, since it uses up the memory descriptor, and a GET that goes
/// back to LNet for another rail still needs that.
///
/// # Safety
///
/// `get` must be a [`Role::Fetch`] message with its health set, which the caller gives up. A
/// length must not exceed its sink's.
unsafe fn finish_get(get: *mut bindings::lnet_msg, result: Result<u32>) {
    let status = result.err().map_or(0, Error::to_errno);
    // SAFETY: The GET is ours until it is finalized, and so is the REPLY. It is not routed.
    unsafe {
        let health = (*get).msg_health_status;
        if may_be_resent(get, health) {
            return bindings::lnet_finalize(get, status);
        }
        (*get).msg_no_resend = true;
        let ni = (*get).msg_txni;
        let reply = bindings::lnet_create_reply_msg(ni, get);
        if reply.is_null() {
            return bindings::lnet_finalize(get, result.err().unwrap_or(ENOMEM).to_errno());
        }
        // LNet leaves this blank, yet discovery sends its next message from it.
        (*reply).msg_ev.target.nid = (*ni).ni_nid;
        bindings::lnet_set_reply_msg_len(ni, reply, result.unwrap_or(0));
        // A GET that the peer turned down was still sent.
        let sent = health == bindings::LNET_MSG_STATUS_OK;
        bindings::lnet_finalize(get, if sent { 0 } else { status });
        bindings::lnet_finalize(reply, status);
    }
}

/// # Safety
///
/// The caller must own `message`, which must be committed for sending.
unsafe fn may_be_resent(message: *mut bindings::lnet_msg, health: u32) -> bool {
    // SAFETY: By the caller's promise.
    let spares = || unsafe { route::spares(message) };
    match health {
        bindings::LNET_MSG_STATUS_LOCAL_INTERRUPT
        | bindings::LNET_MSG_STATUS_LOCAL_DROPPED
        | bindings::LNET_MSG_STATUS_LOCAL_ABORTED
        | bindings::LNET_MSG_STATUS_LOCAL_NO_ROUTE
        | bindings::LNET_MSG_STATUS_LOCAL_TIMEOUT => spares().local,
        bindings::LNET_MSG_STATUS_REMOTE_DROPPED => spares().remote,
        _ => false,
    }
}

impl Drop for LnetMsg {
    fn drop(&mut self) {
        Self { ..*self }.fail(EIO, LnetHealth::LocalError);
    }
}

// SAFETY: LNet keeps the pages and their array until the message is finalized, which takes the
// `LnetMsg`. A token is its pointer and its role, so `from_token` rebuilds it.
unsafe impl Loan for LnetMsg {
    fn pages(&self, access: Access) -> Option<Pages<'_>> {
        if matches!(access, Access::Source) != (self.role == Role::Source) {
            return None;
        }
        let len = self.len();
        if len == 0 {
            return Some(Pages::EMPTY);
        }
        // SAFETY: The message is ours. LNet has checked that its array covers `len` bytes from
        // the offset, and its own operations map the pages that it marks as a GPU's.
        unsafe {
            let (array, count, offset) = match self.role {
                Role::Fetch => {
                    let md = (*self.raw).msg_md;
                    (ptr::addr_of_mut!((*md).md_kiov).cast(), (*md).md_niov, 0)
                }
                _ => (
                    (*self.raw).msg_kiov,
                    (*self.raw).msg_niov,
                    (*self.raw).msg_offset,
                ),
            };
            let pages = Pages::from_raw(array, count, offset, len, self.is_device_memory());
            Some(match self.is_device_memory() {
                true => pages.mapped_by(&*bindings::rgni_lnet_gpu_dma_ops().cast()),
                false => pages,
            })
        }
    }

    fn into_token(self) -> *mut c_void {
        let this = ManuallyDrop::new(self);
        this.raw.wrapping_byte_add(this.role as usize).cast()
    }

    unsafe fn from_token(token: *mut c_void) -> Self {
        let bits = token as usize & ROLE_BITS;
        // INVARIANT: These are the fields of an `LnetMsg` that `into_token` took apart.
        Self {
            raw: token.wrapping_byte_sub(bits).cast(),
            role: match bits {
                0 => Role::Source,
                1 => Role::Sink,
                _ => Role::Fetch,
            },
        }
    }
}

/// A message to be sent. Dropping it fails it.
///
/// # Invariants
///
/// The message came to `lnd_send`, and its role is [`Role::Source`].
pub struct Outgoing(LnetMsg);

impl Outgoing {
    /// # Safety
    ///
    /// `raw` must have come to `lnd_send`, which must return 0.
    pub(crate) unsafe fn from_raw(raw: *mut bindings::lnet_msg) -> Self {
        // SAFETY: By the caller's promise it is ours to finalize, and its payload is to be read.
        Self(unsafe { LnetMsg::from_raw(raw, Role::Source) })
    }

    /// Ends the message if one of LNet's fault rules says that it is to fail.
    pub(crate) fn unless_simulated_failure(self) -> Option<Self> {
        let mut health = bindings::LNET_MSG_STATUS_OK;
        // SAFETY: The message is ours, and is committed for sending.
        if !unsafe { bindings::lnet_send_error_simulation(self.0.raw, &mut health) } {
            return Some(self);
        }
        self.0.finish(Err(EIO), health);
        None
    }

    /// The address of the next hop on `net`, which may be a router.
    pub fn next_hop(&self, net: NetId) -> Option<u32> {
        // SAFETY: The message is ours.
        net.address(unsafe { (*self.0.raw).msg_target.nid })
    }

    /// Its header, as the peer's [`Ni::parse`](crate::Ni::parse) takes it.
    pub fn header(&self) -> WireHeader {
        // SAFETY: The message is ours, and nothing changes its header meanwhile.
        WireHeader::encode(unsafe { &(*self.0.raw).msg_hdr })
    }

    /// Whether its pages are a GPU's, which the CPU must not touch.
    pub fn is_device_memory(&self) -> bool {
        self.0.is_device_memory()
    }

    /// The faults around which LNet would send it again, were it to fail unsent.
    pub fn spare_rails(&self) -> FailFast {
        // SAFETY: The message is ours, and is committed for sending.
        unsafe { route::spares(self.0.raw) }
    }

    /// The size of the sink, if this is a GET whose target can fill it directly.
    pub fn direct_sink(&self) -> Option<u32> {
        let raw = self.0.raw;
        // SAFETY: The message is ours, and a GET that is not forwarded has a memory descriptor.
        unsafe {
            ((*raw).msg_type == bindings::LNET_MSG_GET && !bindings::rgni_lnet_msg_is_routed(raw))
                .then(|| (*(*raw).msg_md).md_length)
        }
    }

    /// The message with its payload as the source. A GET has none, and is answered by a REPLY.
    pub fn into_source(self) -> LnetMsg {
        self.0
    }

    /// The message with its [direct sink](Self::direct_sink). One that has none stays a source.
    pub fn into_sink(mut self) -> LnetMsg {
        if self.direct_sink().is_some() {
            // INVARIANT: It is a GET that involves no router.
            self.0.role = Role::Fetch;
        }
        self.0
    }
}
