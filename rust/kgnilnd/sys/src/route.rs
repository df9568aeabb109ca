// SPDX-License-Identifier: GPL-2.0

//! Whether LNet has a second way to deliver a message.

use core::mem::offset_of;
use core::ptr::{addr_of_mut, null_mut};

use rgni_client::FailFast;

use crate::bindings::{self, list_head, lnet_msg, lnet_net, lnet_ni, lnet_peer_net, lnet_peer_ni};
use crate::ni::NetLock;
use crate::nid;
use crate::releases;

pub(crate) const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// The faults after which LNet would resend `message`, and has a working way that avoids them.
///
/// After a local fault that takes another interface of ours, and after a remote one another of
/// the peer's. The other end may stay the same.
///
/// # Safety
///
/// The caller must own `message`, which must be committed for sending.
pub(crate) unsafe fn spares(message: *mut lnet_msg) -> FailFast {
    let mut spares = FailFast::default();
    // SAFETY: By the caller's promise. LNet's lock guards its nets and peers.
    unsafe {
        if !would_be_resent(message) {
            return spares;
        }
        let (used_ni, used_peer_ni) = ((*message).msg_txni, (*message).msg_txpeer);
        let _lock = NetLock::any();
        let peer = (*(*used_peer_ni).lpni_peer_net).lpn_peer;
        if (*peer).lp_state & bindings::RGNI_PEER_MULTI_RAIL == 0 {
            return spares;
        }
        let peer_nets = addr_of_mut!((*peer).lp_peer_nets);
        let peer_nis =
            entries::<lnet_peer_net>(peer_nets, offset_of!(lnet_peer_net, lpn_peer_nets))
                .flat_map(|net| {
                    let peer_nis = addr_of_mut!((*net).lpn_peer_nis);
                    entries::<lnet_peer_ni>(peer_nis, offset_of!(lnet_peer_ni, lpni_peer_nis))
                })
                .filter(|&peer_ni| (*peer_ni).lpni_ns_status != bindings::RGNI_NI_STATUS_DOWN);
        for peer_ni in peer_nis {
            let net = (*peer_ni).lpni_net;
            spares.local |= has_working_ni(net, used_ni);
            spares.remote |= peer_ni != used_peer_ni && has_working_ni(net, null_mut());
        }
    }
    spares
}

/// Whether LNet would send `message` again, and be free to choose its interfaces.
///
/// # Safety
///
/// As for [`spares`].
unsafe fn would_be_resent(message: *mut lnet_msg) -> bool {
    // SAFETY: By the caller's promise. The message keeps its interface, and that its LND.
    unsafe {
        if (*message).msg_no_resend
            || (*message).msg_recovery
            || !nid::is_any((*message).msg_src_nid_param)
        {
            return false;
        }
        let lnd = (*(*(*message).msg_txni).ni_net).net_lnd;
        let timeout = (*lnd).lnd_get_timeout.map_or(0, |timeout| timeout());
        let timeout = i64::from(timeout) * NANOS_PER_SECOND;
        // LNet does not export its retry count, but gives a message one time-out for each attempt.
        let start = releases::start_time(message, timeout);
        let life = (*message).msg_deadline.wrapping_sub(start);
        let attempts = i64::from((*message).msg_retry_count) + 2;
        life >= timeout.saturating_mul(attempts)
    }
}

/// # Safety
///
/// LNet's lock must be held, and `net` must be null or one of its nets.
unsafe fn has_working_ni(net: *mut lnet_net, except: *mut lnet_ni) -> bool {
    if net.is_null() {
        return false;
    }
    // SAFETY: By the caller's promise.
    unsafe {
        entries::<lnet_ni>(
            addr_of_mut!((*net).net_ni_list),
            offset_of!(lnet_ni, ni_netlist),
        )
        .any(|ni| ni != except && !bindings::rgni_lnet_ni_is_down(ni))
    }
}

/// The members of a list, whose links lie `link` bytes into them.
///
/// # Safety
///
/// `head` must head such a list, which must not change while the result is in use.
unsafe fn entries<T>(head: *mut list_head, link: usize) -> impl Iterator<Item = *mut T> {
    let mut at = head;
    core::iter::from_fn(move || {
        // SAFETY: By the caller's promise, `at` is the head or a member's link.
        at = unsafe { (*at).next };
        (at != head).then(|| at.wrapping_byte_sub(link).cast())
    })
}
