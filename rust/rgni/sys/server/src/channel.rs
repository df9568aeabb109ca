// SPDX-License-Identifier: GPL-2.0

//! The management channels of `include/rgni_channel.h`.

use core::mem::transmute;

use kernel::prelude::*;

use crate::bindings::*;

/// The functions that act on channels. One that does not exist gets `EBADF`.
pub trait ChannelOps {
    /// `rgni_channel_open()`.
    fn open(&self, name: &CStr, address: u32, depth: u32, reserved: u32) -> Result<u64>;
    /// `rgni_channel_close()`.
    fn close(&self, channel: u64) -> Result;
    /// Closes each channel that has a filter whose function is `gone`, and counts them.
    fn close_calling(&self, gone: &dyn Fn(usize) -> bool) -> usize;
    /// `rgni_channel_add_filter()`.
    fn add_filter(&self, channel: u64, filter: RawFilter) -> Result<u64>;
    /// `rgni_channel_remove_filter()`.
    fn remove_filter(&self, channel: u64, filter: u64, purge: bool) -> Result;
    /// `rgni_channel_send()`.
    fn send(&self, channel: u64, mad: &rgni_mad, timeout_ms: u32) -> Result;
    /// `rgni_channel_inject()`.
    fn inject(&self, channel: u64, mad: &rgni_mad) -> Result<u32>;
    /// `rgni_channel_receive()`.
    fn receive(&self, channel: u64, deadline_us: u64) -> Result<rgni_record>;
    /// `rgni_channel_counters()`.
    fn counters(&self, channel: u64) -> Result<rgni_channel_counters>;
}

/// A filter's callback. Drop it with its filter, as the header promises.
///
/// # Invariants
///
/// `function` may be called with `context`.
pub struct Admit {
    function: unsafe extern "C" fn(*mut c_void, *const rgni_record) -> bool,
    context: *mut c_void,
}

// SAFETY: The header does not say which thread calls it, so any may.
unsafe impl Send for Admit {}
// SAFETY: Likewise.
unsafe impl Sync for Admit {}

impl Admit {
    /// Asks it.
    pub fn admits(&self, record: &rgni_record) -> bool {
        // SAFETY: By the invariant. The record outlives the call.
        unsafe { (self.function)(self.context, record) }
    }

    /// The addresses of its function and its context.
    pub fn identity(&self) -> [usize; 2] {
        [self.function as usize, self.context as usize]
    }
}

/// A `struct rgni_filter`. The values are the caller's, and may be out of range.
#[expect(missing_docs, reason = "the header describes each field")]
pub struct RawFilter {
    pub value: rgni_mad_header,
    pub mask: rgni_mad_header,
    pub kind: u32,
    pub flags: u32,
    pub device: u32,
    pub port: u32,
    pub qp: u32,
    pub admit: Option<Admit>,
}

/// # Safety
///
/// The callback, if any, must be callable with its context until the result is dropped.
pub(crate) unsafe fn filter(asked: &rgni_filter) -> RawFilter {
    let context = asked.context;
    RawFilter {
        value: asked.value,
        mask: asked.mask,
        kind: asked.kind,
        flags: asked.flags,
        device: asked.device,
        port: asked.port,
        qp: asked.qp,
        // INVARIANT: By the caller's promise.
        admit: asked.admit.map(|function| Admit { function, context }),
    }
}

impl rgni_mad_header {
    /// The header with these bytes on the wire.
    pub fn from_bytes(bytes: [u8; 24]) -> Self {
        // SAFETY: Any bytes are a header, which has only integers.
        unsafe { transmute::<[u8; 24], Self>(bytes) }
    }

    /// Its bytes on the wire.
    pub fn to_bytes(self) -> [u8; 24] {
        // SAFETY: It is 24 bytes of integers, which leaves no room for padding.
        unsafe { transmute::<Self, [u8; 24]>(self) }
    }
}
