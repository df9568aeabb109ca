// SPDX-License-Identifier: GPL-2.0

//! The count of what waits in the node's own transmit queues.

use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;

use crate::bindings;

/// Counts packets as a socket's send buffer does. It may be dropped in a softirq, and before them.
///
/// # Invariants
///
/// It holds a reference to a `sock`, which is closed and only has packets charged to it. It is of
/// the initial namespace, which outlives them all.
pub struct Backlog(*mut bindings::sock);

// SAFETY: Any thread may give the reference up.
unsafe impl Send for Backlog {}
// SAFETY: Only its atomic count is used.
unsafe impl Sync for Backlog {}

impl Backlog {
    /// An empty one.
    pub fn new() -> Result<Self> {
        let (family, kind) = (bindings::AF_INET as c_int, bindings::SOCK_DGRAM as c_int);
        let mut socket = ptr::null_mut();
        // SAFETY: The arguments are valid, and the reference outlasts the socket that was made.
        unsafe {
            to_result(bindings::sock_create_kern(
                &raw mut bindings::init_net,
                family,
                kind,
                0,
                &mut socket,
            ))?;
            let held = Self(bindings::rgni_sock_hold(socket));
            bindings::sock_release(socket);
            Ok(held)
        }
    }

    pub(super) fn as_raw(&self) -> *mut bindings::sock {
        self.0
    }

    /// The memory of the packets that have not left yet.
    #[inline]
    pub fn bytes(&self) -> usize {
        // SAFETY: It is held.
        unsafe { bindings::rgni_sk_wmem_alloc(self.0) as usize }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        // SAFETY: The reference is ours. Each packet holds the `sock` by its charge.
        unsafe { bindings::rgni_sock_put(self.0) }
    }
}
