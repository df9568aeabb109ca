// SPDX-License-Identifier: GPL-2.0

//! What needs no open interface, or acts on all of them.

use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::Atomic;

use crate::bindings;

/// The NUMA node of the verbs device behind an interface, or the error that opening it would give.
pub fn interface_node(ifindex: i32, address: u32) -> Result<i32> {
    let mut node = 0;
    // SAFETY: `node` may be written.
    to_result(unsafe { bindings::rgni_interface_node(ifindex, address, &mut node) })?;
    Ok(node)
}

/// The longest quiesce, in seconds. Does not sleep.
pub fn quiesce_limit() -> u32 {
    // SAFETY: No preconditions.
    unsafe { bindings::rgni_quiesce_limit() }
}

/// Drains and pauses, for 1 to [`quiesce_limit`] seconds.
pub fn quiesce(seconds: u32) -> Result {
    // SAFETY: The callee checks the range.
    to_result(unsafe { bindings::rgni_quiesce(seconds) })
}

/// Ends a quiesce.
pub fn resume() {
    // SAFETY: No preconditions.
    unsafe { bindings::rgni_resume() }
}

/// Whether a quiesce is in force.
pub fn is_quiesced() -> bool {
    // SAFETY: No preconditions.
    unsafe { bindings::rgni_is_quiesced() }
}

/// Rebuilds all verbs objects, and waits for that. Sessions carry on.
pub fn reset() -> Result {
    // SAFETY: No preconditions.
    to_result(unsafe { bindings::rgni_reset() })
}

/// A second facility that arms fault points.
pub trait FaultSource {
    /// Whether the point with this number fails now. Must not sleep.
    fn hit(point: u32) -> bool;
}

/// The node's one hook for a [`FaultSource`]. Dropping it removes the hook and waits for its calls.
pub struct FaultHook(());

impl FaultHook {
    /// Has each fault point ask `F` while `armed` is not zero.
    pub fn watch<F: FaultSource>(armed: &'static Atomic<c_ulong>) -> Self {
        // SAFETY: It is readable for as long as the module is loaded.
        unsafe { Self::install::<F>(armed.as_ptr()) }
    }

    /// The same, for a word of C's.
    ///
    /// # Safety
    ///
    /// `armed` must stay readable until the result is dropped or the module is unloaded.
    pub unsafe fn install<F: FaultSource>(armed: *const c_ulong) -> Self {
        extern "C" fn hit<F: FaultSource>(point: u32) -> bool {
            F::hit(point)
        }

        // SAFETY: The caller keeps both valid until `drop` has removed them.
        unsafe { bindings::rgni_set_fault_hook(armed, Some(hit::<F>)) };
        Self(())
    }
}

impl Drop for FaultHook {
    fn drop(&mut self) {
        // SAFETY: Removing the hook has no preconditions.
        unsafe { bindings::rgni_set_fault_hook(ptr::null(), None) };
    }
}
