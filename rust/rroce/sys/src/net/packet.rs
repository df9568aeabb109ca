// SPDX-License-Identifier: GPL-2.0

//! The IP packets that we make.

use core::ptr::NonNull;
use core::slice;

use super::frame::{padded, HEADROOM};
use crate::lock::interrupts_are_on;
use crate::{bindings, Frame};

const UDP: u8 = 17;
pub(super) const UDP_HEADER: usize = 8;

/// A reference to an `sk_buff`.
pub(super) struct Skb(pub(super) NonNull<bindings::sk_buff>);

// SAFETY: It belongs to no thread.
unsafe impl Send for Skb {}

impl Drop for Skb {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::rgni_consume_skb(self.0.as_ptr()) }
    }
}

/// That of the IP header, if these are one and a UDP header.
#[inline]
fn ip_size(headers: &[u8]) -> Option<usize> {
    let size = match headers {
        [0x45, _, _, _, _, _, _, _, _, UDP, ..] => 20,
        [0x60..=0x6f, _, _, _, _, _, UDP, ..] => 40,
        _ => return None,
    };
    (headers.len() == size + UDP_HEADER).then_some(size)
}

/// A UDP packet with a payload.
///
/// # Invariants
///
/// `skb` is shared with nothing, and has `len` bytes. It starts with an IP header of `ip` bytes
/// and a UDP header, with [`HEADROOM`] for these and a link header. Its first `linear` bytes lie at
/// `start`, and any others in one fragment.
pub struct Packet {
    pub(super) skb: Skb,
    start: *const u8,
    linear: usize,
    pub(super) ip: usize,
    pub(super) len: usize,
}

// SAFETY: Its bytes belong to no thread.
unsafe impl Send for Packet {}

impl Packet {
    /// Puts IP and UDP headers before a frame, if they are such and there is memory. A `copy`
    /// does not keep the frame's large page in use.
    #[inline]
    pub fn new(headers: &[u8], mut frame: Frame, copy: bool) -> Option<Self> {
        let (ip, payload) = (ip_size(headers)?, usize::from(frame.len));
        // SAFETY: It is callable from any context.
        let may_build = || interrupts_are_on() && unsafe { bindings::rgni_in_softirq() };
        let builds = frame.is_padded && !copy && may_build();
        let copies = copy || (frame.is_padded && !builds);
        // OVERFLOW: The headers are shorter than their room, and the payload's size has 16 bits.
        let linear = headers.len() + if builds || copies { payload } else { 0 };
        let headroom = HEADROOM - headers.len();
        // SAFETY: A padded frame is laid out as a head, and the `sk_buff` takes its reference to
        // the page; softirqs are off for the cache that this uses. Either head has room for the
        // linear part, all of which is written. A fragment takes the reference too.
        unsafe {
            let skb = Skb(NonNull::new(match builds {
                true => bindings::napi_build_skb(
                    frame.start.sub(HEADROOM).cast(),
                    padded(frame.len) as u32,
                ),
                false => bindings::rgni_alloc_skb((headroom + linear) as u32),
            })?);
            let raw = skb.0.as_ptr();
            let start =
                bindings::rgni_skb_put_packet(raw, headroom as u32, linear as u32, ip as i32);
            start.copy_from_nonoverlapping(headers.as_ptr(), headers.len());
            if builds {
                frame.page.into_raw();
            } else if copies {
                let to = start.add(headers.len());
                to.copy_from_nonoverlapping(frame.bytes().as_ptr(), payload);
            } else {
                let (offset, page) = (frame.offset as i32, frame.page.into_raw());
                bindings::rgni_skb_add_frag(raw, page, offset, payload as i32);
            }
            Some(Self {
                skb,
                start,
                linear,
                ip,
                len: headers.len() + payload,
            })
        }
    }

    /// Its bytes, unless it was made of a frame that was neither padded nor copied.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: By the invariants.
        (self.linear == self.len).then(|| unsafe { slice::from_raw_parts(self.start, self.len) })
    }
}
