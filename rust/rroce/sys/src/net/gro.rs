// SPDX-License-Identifier: GPL-2.0

//! Packets of one flow that a network device hands over together pass IP and UDP as one list.
//!
//! UDP's own GRO would need a checksum, one size for all, and a socket without our hook. It would
//! also drop the IP headers, which the ICRCs cover.

use core::ptr;
use core::slice;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};

use super::arrival::can_lend;
use crate::bindings::{self, sk_buff};

const MOST_PACKETS: u16 = 64;
const MOST_BYTES: u32 = u16::MAX as u32;

static GIVEN_UP: Atomic<u32> = Atomic::new(0);

/// Something has merged the packets of a list, and would do so to all.
#[cold]
pub(super) fn give_up() {
    if GIVEN_UP.xchg(1, Relaxed) == 0 {
        pr_warn!("a filter rewrites whole GRO lists, so packets are no longer joined\n");
    }
}

/// Whether the second IP header is what splitting a list would make for the packet after `count`
/// others, but for its length. The stack has compared the addresses.
fn follows(first: &[u8], second: &[u8], count: u16) -> bool {
    let same = |at: usize| first.get(at) == second.get(at);
    match (first, second) {
        ([0x45, _, _, _, a, b, ..], [0x45, _, _, _, c, d, ..]) => {
            let id = u16::from_be_bytes([*a, *b]).wrapping_add(count);
            id == u16::from_be_bytes([*c, *d]) && [1, 6, 8].into_iter().all(same)
        }
        ([0x60..=0x6f, ..], _) => [0, 1, 2, 3, 6, 7].into_iter().all(same),
        _ => false,
    }
}

/// Holds `packet` or adds it to the list of its flow, if it `may` be. Returns the list if that is to go up the stack first.
///
/// # Safety
///
/// The pointers are the arguments of a tunnel's `gro_receive`, which returns the result.
#[inline]
pub(crate) unsafe fn receive(
    held: *mut bindings::list_head,
    packet: *mut sk_buff,
    may: bool,
) -> *mut sk_buff {
    // SAFETY: Both are GRO's, and ours during the call. Their headers up to GRO's offset are
    // linear once they are prepared or held. Neither is cloned or came with a list, since each
    // has passed this check.
    unsafe {
        let list = bindings::rgni_gro_held(held, packet);
        let is_fit = may
            && GIVEN_UP.load(Relaxed) == 0
            && bindings::rgni_gro_prepare(packet)
            && can_lend(&bindings::rgni_skb_layout(packet));
        if !is_fit {
            bindings::rgni_gro_flush(packet);
            return list;
        }
        if list.is_null() {
            return list;
        }
        let first = bindings::rgni_gro_packet(list);
        let second = bindings::rgni_gro_packet(packet);
        let ip = |it: &bindings::rgni_gro_packet| slice::from_raw_parts(it.ip, it.headers as usize);
        let fits = first.count < MOST_PACKETS && first.len.saturating_add(second.len) <= MOST_BYTES;
        let is_alike =
            first.same_flow && first.headers == second.headers && first.unsummed == second.unsummed;
        // A router checks only the first packet against its MTU.
        let fits = fits && second.first_payload <= first.first_payload;
        if !fits || !is_alike || !follows(ip(&first), ip(&second), first.count) {
            return list;
        }
        bindings::rgni_gro_append(list, packet);
    }
    ptr::null_mut()
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rroce_gro)]
mod tests {
    use super::*;

    #[test]
    fn only_the_next_id_with_the_same_marks_follows() {
        let first = [0x45, 2, 1, 0, 0xff, 0xff, 0x40, 0, 64];
        let second = [0x45, 2, 2, 0, 0, 1, 0x40, 0, 64];
        assert!(follows(&first, &second, 2) && !follows(&first, &second, 1));
        for at in [0, 1, 6, 8] {
            let mut other = second;
            other[at] ^= 1;
            assert!(!follows(&first, &other, 2));
        }
        let ipv6 = |class| [0x60, class, 0, 0, 0, class, 17, 64];
        assert!(follows(&ipv6(0), &ipv6(0), 1) && !follows(&ipv6(0), &ipv6(0x30), 1));
    }
}
