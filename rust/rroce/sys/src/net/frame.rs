// SPDX-License-Identifier: GPL-2.0

//! Packets that we make.

use core::ptr::NonNull;
use core::slice;

use kernel::prelude::*;

use crate::bindings;

/// The stack copies a batch's link header, with any VLAN tags, in front of each packet unchecked.
const HEADROOM: u32 = 128;

/// A reference to an `sk_buff`.
pub(super) struct Packet(pub(super) NonNull<bindings::sk_buff>);

impl Drop for Packet {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::rgni_consume_skb(self.0.as_ptr()) }
    }
}

/// An IP packet that grows at its end, so that no byte needs clearing and none is left unwritten.
///
/// # Invariants
///
/// `packet` is empty and shared with nothing. It has `capacity` bytes of room at `start`, of which
/// the first `len` have been written.
pub struct Frame {
    packet: Packet,
    start: *mut u8,
    len: usize,
    capacity: usize,
}

// SAFETY: A packet belongs to no thread.
unsafe impl Send for Frame {}

impl Frame {
    /// An empty one, if there is memory.
    #[inline]
    pub fn with_capacity(capacity: u16) -> Option<Self> {
        // SAFETY: The packet is new, and has room for both parts.
        unsafe {
            let packet = Packet(NonNull::new(bindings::rgni_alloc_skb(
                HEADROOM + u32::from(capacity),
            ))?);
            let start = bindings::rgni_skb_reserve(packet.0.as_ptr(), HEADROOM);
            Some(Self {
                packet,
                start,
                len: 0,
                capacity: capacity.into(),
            })
        }
    }

    /// Where `length` more bytes go, if they fit.
    ///
    /// # Safety
    ///
    /// The caller writes them all before the frame is used again.
    #[inline]
    unsafe fn grow(&mut self, length: usize) -> Option<*mut u8> {
        let end = self.start.wrapping_add(self.len);
        self.len = self
            .len
            .checked_add(length)
            .filter(|len| *len <= self.capacity)?;
        Some(end)
    }

    /// # Safety
    ///
    /// `length` bytes at `from` are readable, and outside the frame. They may change meanwhile.
    #[inline]
    pub(crate) unsafe fn append_from(&mut self, from: *const c_void, length: usize) -> Option<()> {
        // SAFETY: By the requirements, and the copy writes all that it has grown by.
        unsafe { bindings::rgni_copy(self.grow(length)?.cast(), from, length) };
        Some(())
    }

    /// Adds bytes, if they fit.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Option<()> {
        // SAFETY: They are borrowed apart from the frame.
        unsafe { self.append_from(bytes.as_ptr().cast(), bytes.len()) }
    }

    /// Adds zeros, if they fit.
    #[inline]
    pub fn append_zeros(&mut self, length: usize) -> Option<()> {
        // SAFETY: It writes all that it has grown by.
        unsafe { self.grow(length)?.write_bytes(0, length) };
        Some(())
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: By the invariants.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// The linear packet of these bytes, with its transport header so far from its start.
    #[inline]
    pub(super) fn finish(self, header: usize) -> Packet {
        // SAFETY: By the invariants it has room for them. The header is only noted.
        unsafe {
            bindings::rgni_skb_put_packet(self.packet.0.as_ptr(), self.len as u32, header as c_int)
        };
        self.packet
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_frame)]
mod tests {
    use super::*;

    #[test]
    fn it_shows_only_what_was_written_and_takes_only_what_fits() -> Result {
        let mut frame = Frame::with_capacity(4).ok_or(ENOMEM)?;
        assert!(frame.bytes().is_empty() && frame.append_zeros(1).is_some());
        assert!(frame.append(&[7; 4]).is_none() && frame.append_zeros(usize::MAX).is_none());
        assert!(frame.append(&[7; 3]).is_some() && frame.bytes() == [0, 7, 7, 7]);
        Ok(())
    }
}
