// SPDX-License-Identifier: GPL-2.0

//! Packets from the network.

use core::slice;

use kernel::types::ScopeGuard;

use crate::bindings;

/// Lends `take` a packet from its IP header on, and frees it.
///
/// # Safety
///
/// The caller owns `packet`, whose network header lies before its data.
pub(crate) unsafe fn consume(
    packet: *mut bindings::sk_buff,
    take: impl FnOnce(&[u8]),
) -> Option<()> {
    // SAFETY: It is ours, and the push goes back only to its network header. It is linear then,
    // and whoever shares the data copies it before writing.
    unsafe {
        let _free = ScopeGuard::new(|| bindings::consume_skb(packet));
        (bindings::rgni_skb_linearize(packet) == 0).then_some(())?;
        let headers = bindings::rgni_skb_network_offset(packet).checked_neg()?;
        let start = bindings::skb_push(packet, headers.try_into().ok()?);
        take(slice::from_raw_parts(
            start.cast(),
            bindings::rgni_skb_len(packet) as usize,
        ));
    }
    Some(())
}
