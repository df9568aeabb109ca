// SPDX-License-Identifier: GPL-2.0

//! Packets.

use core::ptr::NonNull;
use core::slice;

use crate::bindings;

/// The stack copies a batch's link header, with any VLAN tags, in front of each packet unchecked.
const HEADROOM: u32 = 128;

/// An IP packet of our own. Drop it only with interrupts on.
///
/// # Invariants
///
/// It owns a reference to a linear `sk_buff`, whose data starts at the IP header and is shared
/// with nothing. Only a [`crate::Batch`] adds to it, and then lets nothing else reach it.
pub struct Frame(NonNull<bindings::sk_buff>);

// SAFETY: A packet belongs to no thread.
unsafe impl Send for Frame {}

impl Frame {
    /// A packet of `length` bytes, which `fill` may write. `None` if there is no memory.
    #[inline]
    pub fn new<R>(length: u16, fill: impl FnOnce(&mut [u8]) -> R) -> Option<(Self, R)> {
        // SAFETY: The packet is new, and has room for both parts. Its bytes are zeroed.
        unsafe {
            let frame = Self(NonNull::new(bindings::rgni_alloc_skb(
                HEADROOM + u32::from(length),
            ))?);
            bindings::rgni_skb_lay_out(frame.0.as_ptr(), HEADROOM, length.into());
            let filled = fill(slice::from_raw_parts_mut(
                bindings::rgni_skb_data(frame.0.as_ptr()),
                length.into(),
            ));
            Some((frame, filled))
        }
    }

    pub(super) fn as_raw(&self) -> *mut bindings::sk_buff {
        self.0.as_ptr()
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let packet = self.0.as_ptr();
        // SAFETY: By the invariants.
        unsafe {
            slice::from_raw_parts(
                bindings::rgni_skb_data(packet),
                bindings::rgni_skb_len(packet) as usize,
            )
        }
    }

    /// A copy, if there is memory for one.
    pub fn copy(&self) -> Option<Self> {
        let bytes = self.bytes();
        Some(
            Self::new(bytes.len().try_into().ok()?, |room| {
                room.copy_from_slice(bytes)
            })?
            .0,
        )
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::consume_skb(self.0.as_ptr()) }
    }
}
