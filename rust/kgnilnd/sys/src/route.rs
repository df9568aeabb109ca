// SPDX-License-Identifier: GPL-2.0

//! The way that LNet chose for a message, and the others that it knows.

use core::marker::PhantomData;
use core::mem::offset_of;
use core::ptr::addr_of_mut;

use kernel::time::Delta;
use kernel::types::ScopeGuard;

use crate::bindings::{self, list_head, lnet_msg, lnet_ni, lnet_peer_net, lnet_peer_ni};
use crate::{nid, releases};

/// An interface of ours, and one of the next hop's on the same net.
#[derive(Clone, Copy)]
pub struct LnetPath {
    /// Ours is the one that the message uses.
    pub same_ni: bool,
    /// The peer's is.
    pub same_peer_ni: bool,
    /// LNet takes both to be up.
    pub up: bool,
}

/// What LNet has decided for a message that it is sending.
///
/// # Invariants
///
/// `raw` is an LND's to finalize for `'a`, and holds an interface at each end.
pub struct TxRoute<'a> {
    raw: *mut lnet_msg,
    _message: PhantomData<&'a ()>,
}

impl TxRoute<'_> {
    /// `None` unless the message is committed for sending.
    ///
    /// # Safety
    ///
    /// The caller must own `raw` for the life of the result.
    #[inline]
    pub(crate) unsafe fn of(raw: *mut lnet_msg) -> Option<Self> {
        // SAFETY: By the caller's promise.
        let committed = unsafe { !(*raw).msg_txni.is_null() && !(*raw).msg_txpeer.is_null() };
        let _message = PhantomData;
        committed.then_some(Self { raw, _message })
    }

    /// Whether LNet would not send it again, or would not choose its interfaces anew.
    #[inline]
    pub fn is_fixed(&self) -> bool {
        let raw = self.raw;
        // SAFETY: By the type's invariant.
        unsafe {
            (*raw).msg_no_resend || (*raw).msg_recovery || !nid::is_any((*raw).msg_src_nid_param)
        }
    }

    /// Whether there is plainly no other path. It takes no lock, and `false` proves nothing.
    #[inline]
    pub fn is_only_path(&self) -> bool {
        // SAFETY: By the type's invariant.
        unsafe { bindings::rgni_lnet_msg_has_one_path(self.raw) }
    }

    /// How often LNet has sent it again.
    pub fn retries(&self) -> i64 {
        // SAFETY: By the type's invariant.
        i64::from(unsafe { (*self.raw).msg_retry_count })
    }

    /// The time from its start to its deadline. Lustre 2.17 keeps no start, so there this is an
    /// estimate from the LND's `timeout`.
    pub fn lifetime(&self, timeout: Delta) -> Delta {
        // SAFETY: By the type's invariant.
        let nanos = unsafe {
            let start = releases::start_time(self.raw, timeout.as_nanos());
            (*self.raw).msg_deadline.wrapping_sub(start)
        };
        Delta::from_micros(nanos / 1000)
    }

    /// The kinds of path to a multi-rail next hop, each once.
    pub fn paths(&self) -> impl Iterator<Item = LnetPath> {
        let kinds = self.path_kinds();
        (0..8u8)
            .filter(move |kind| (kinds >> kind) & 1 != 0)
            .map(|kind| LnetPath {
                same_ni: kind & 1 != 0,
                same_peer_ni: kind & 2 != 0,
                up: kind & 4 != 0,
            })
    }

    /// A bit for each combination of the fields of [`LnetPath`].
    fn path_kinds(&self) -> u8 {
        let mut kinds = 0;
        // SAFETY: By the type's invariant. LNet's lock guards its nets and peers, and this thread
        // releases it.
        unsafe {
            let (used_ni, used_peer_ni) = ((*self.raw).msg_txni, (*self.raw).msg_txpeer);
            let partition = bindings::rgni_lnet_lock_current();
            let _lock = ScopeGuard::new(|| bindings::rgni_lnet_unlock(partition));
            let peer = (*(*used_peer_ni).lpni_peer_net).lpn_peer;
            if (*peer).lp_state & bindings::RGNI_PEER_MULTI_RAIL == 0 {
                return 0;
            }
            let link = offset_of!(lnet_peer_net, lpn_peer_nets);
            let peer_nets = entries::<lnet_peer_net>(addr_of_mut!((*peer).lp_peer_nets), link);
            let peer_nis = peer_nets.flat_map(|net| {
                let link = offset_of!(lnet_peer_ni, lpni_peer_nis);
                entries::<lnet_peer_ni>(addr_of_mut!((*net).lpn_peer_nis), link)
            });
            for peer_ni in peer_nis.filter(|&it| !(*it).lpni_net.is_null()) {
                let peer_up = (*peer_ni).lpni_ns_status != bindings::RGNI_NI_STATUS_DOWN;
                let nis = addr_of_mut!((*(*peer_ni).lpni_net).net_ni_list);
                for ni in entries::<lnet_ni>(nis, offset_of!(lnet_ni, ni_netlist)) {
                    let up = peer_up && !bindings::rgni_lnet_ni_is_down(ni);
                    let same = u8::from(ni == used_ni) | (u8::from(peer_ni == used_peer_ni) << 1);
                    kinds |= 1 << (same | (u8::from(up) << 2));
                }
            }
        }
        kinds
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
