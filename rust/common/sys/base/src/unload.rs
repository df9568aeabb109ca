// SPDX-License-Identifier: GPL-2.0

//! News of other modules that are being unloaded.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

use crate::bindings;

/// A module whose exit has run or whose start has failed. Its code is still in place.
///
/// # Invariants
///
/// The pointer is valid for the life of the value.
pub struct Leaving(*const bindings::module);

impl Leaving {
    /// Whether `address` lies in its code or its data.
    pub fn contains(&self, address: usize) -> bool {
        // SAFETY: By the type's invariant.
        unsafe { bindings::rgni_within_module(address, self.0) }
    }
}

/// `block` comes first, so that a pointer to it is a pointer to the whole.
#[repr(C)]
struct Notifier {
    block: Opaque<bindings::notifier_block>,
    listener: fn(&Leaving),
}

/// Tells of each module that leaves. Dropping it waits for a call in progress.
///
/// # Invariants
///
/// The block is registered.
pub struct UnloadWatch(Pin<KBox<Notifier>>);

// SAFETY: Any thread may unregister the block.
unsafe impl Send for UnloadWatch {}
// SAFETY: A shared reference allows nothing.
unsafe impl Sync for UnloadWatch {}

impl UnloadWatch {
    /// `listener` may sleep, and the module stays until it returns.
    pub fn new(listener: fn(&Leaving)) -> Result<Self> {
        let block = Opaque::new(bindings::notifier_block {
            notifier_call: Some(changed),
            ..pin_init::zeroed()
        });
        let notifier = KBox::pin(Notifier { block, listener }, GFP_KERNEL)?;
        // SAFETY: The block is pinned until `drop` unregisters it.
        to_result(unsafe { bindings::register_module_notifier(notifier.block.get()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(notifier))
    }
}

impl Drop for UnloadWatch {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::unregister_module_notifier(self.0.block.get()) };
    }
}

/// # Safety
///
/// Only the module loader may call it, for the block of an [`UnloadWatch`].
unsafe extern "C" fn changed(
    block: *mut bindings::notifier_block,
    state: c_ulong,
    module: *mut c_void,
) -> c_int {
    if state == bindings::module_state_MODULE_STATE_GOING as c_ulong {
        // SAFETY: The block heads a `Notifier`, whose removal waits for this call.
        let listener = unsafe { (*block.cast::<Notifier>()).listener };
        // INVARIANT: The loader frees the module only afterwards.
        listener(&Leaving(module.cast()));
    }
    bindings::NOTIFY_DONE as c_int
}
