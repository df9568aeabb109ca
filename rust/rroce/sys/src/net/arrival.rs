// SPDX-License-Identifier: GPL-2.0

//! Packets from the network.

use core::ptr::NonNull;
use core::slice;

use kernel::error::to_result;

use super::frame::Packet;
use crate::bindings;
use crate::invariant::must;

/// A packet in more fragments than this is copied into one.
const FRAGMENTS: usize = 4;

/// # Safety
///
/// `packet` is valid.
#[inline]
unsafe fn layout(packet: *mut bindings::sk_buff) -> bindings::rgni_skb_layout {
    // SAFETY: By the requirements.
    unsafe { bindings::rgni_skb_layout(packet) }
}

/// Lends `take` a packet from its IP header on, and frees it. The first piece has at least
/// `headers` bytes from the UDP header on, or all that there are. `None` if there was no memory to
/// make it so.
///
/// # Safety
///
/// The caller owns `packet`, which is not shared, and whose network header lies before its data.
#[inline]
pub(crate) unsafe fn consume(
    packet: *mut bindings::sk_buff,
    headers: u32,
    take: impl FnOnce(&mut [u8], &[&[u8]]),
) -> Option<()> {
    let _owned = Packet(NonNull::new(packet)?);
    let mut fragments = [[].as_slice(); FRAGMENTS];
    // SAFETY: It is ours. Its head is made ours alone, and reaches back to its network header.
    // The fragments that stay are in the linear map, and nobody writes to them.
    unsafe {
        let mut found = layout(packet);
        let headers = found.len.min(headers);
        let is_odd = found.has_list || found.shares_fragments || found.unreadable;
        if is_odd || found.cloned || usize::from(found.fragments) > FRAGMENTS {
            to_result(bindings::rgni_skb_linearize_cow(packet)).ok()?;
            found = layout(packet);
        } else if found.head_len < headers {
            bindings::rgni_pskb_may_pull(packet, headers).then_some(())?;
            found = layout(packet);
        }
        let fragments = must!(fragments.get_mut(..found.fragments.into()))?;
        for (index, fragment) in fragments.iter_mut().enumerate() {
            let mut size = 0;
            let start = bindings::rgni_skb_fragment(packet, index as u32, &mut size);
            *fragment = slice::from_raw_parts(start.cast(), size as usize);
        }
        let before = must!(usize::try_from(found.network_offset.wrapping_neg()).ok())?;
        take(
            slice::from_raw_parts_mut(found.data.sub(before), before + found.head_len as usize),
            fragments,
        );
    }
    Some(())
}
