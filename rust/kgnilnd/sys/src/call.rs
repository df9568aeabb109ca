// SPDX-License-Identifier: GPL-2.0

//! Keeps `lnd_shutdown` from ending under a call that uses its interface.

use kernel::prelude::*;
use kernel::types::NotThreadSafe;

use crate::bindings;

/// A call in progress: a read-side section of the module's SRCU.
pub(crate) struct LndCall(c_int, NotThreadSafe);

impl LndCall {
    #[inline]
    pub(crate) fn enter() -> Self {
        // SAFETY: Always allowed.
        Self(unsafe { bindings::rgni_lnet_call_enter() }, NotThreadSafe)
    }

    /// Waits for all that have begun.
    pub(crate) fn wait_for_all() {
        // SAFETY: Allowed wherever sleeping is.
        unsafe { bindings::rgni_lnet_calls_wait() };
    }
}

impl Drop for LndCall {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: This thread got the index on entry.
        unsafe { bindings::rgni_lnet_call_leave(self.0) };
    }
}
