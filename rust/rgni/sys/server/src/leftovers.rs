// SPDX-License-Identifier: GPL-2.0

//! Closes what would call into a module that is being unloaded.
//!
//! Safe Rust may forget an interface or a channel, so their destructors cannot be relied on.

use core::ptr;

use kernel::prelude::*;
use rgni_base::{noio, unload::Leaving};

use crate::bindings::{self, rgni_iface};
use crate::fault_hook::HOOK;
use crate::ops::SERVICE;

/// An open interface.
#[derive(Clone, Copy)]
struct OpenHandle {
    iface: usize,
    /// The address of one of its callbacks.
    code: usize,
}

kernel::sync::global_lock! {
    // SAFETY: It is only reached through a `Registration`, which first calls `init`.
    unsafe(uninit) static OPEN: Mutex<KVec<OpenHandle>> = KVec::new();
}

/// # Safety
///
/// Call it once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By the caller's promise.
    unsafe { OPEN.init() };
}

/// Keeps an interface in the list, until it is dropped.
pub(crate) struct Listing(usize);

impl Listing {
    /// # Safety
    ///
    /// There must be a service. From the return of the `rgni_open()` that calls this until the
    /// result is dropped, `iface` must be open.
    pub(crate) unsafe fn new(iface: *const rgni_iface, code: usize) -> Result<Self> {
        let iface = iface as usize;
        OPEN.lock().push(OpenHandle { iface, code }, GFP_KERNEL)?;
        Ok(Self(iface))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.retain(|entry| entry.iface != self.0);
        if open.is_empty() {
            // Nothing else frees a static's memory.
            *open = KVec::new();
        }
    }
}

pub(crate) fn close_those_of(module: &Leaving) {
    // SAFETY: Its exit has run, so only our callbacks still run its code.
    unsafe { close(&|code| module.contains(code)) };
}

/// Closes the interfaces and channels whose callbacks are `gone`, and removes such a fault hook.
///
/// # Safety
///
/// Outside those callbacks, nobody may be opening or using the interfaces, or use them again.
pub(crate) unsafe fn close(gone: &dyn Fn(usize) -> bool) {
    let Some(service) = SERVICE.read(Clone::clone) else {
        return;
    };
    let next = || OPEN.lock().iter().copied().find(|entry| gone(entry.code));
    while let Some(entry) = next() {
        pr_err!("closing an interface that its module left open\n");
        // SAFETY: It is listed and so open, and by the caller's promise this is its last use.
        if unsafe { bindings::rgni_close(entry.iface as *mut rgni_iface) } != 0 {
            break;
        }
    }
    for _ in 0..noio::scope(|| service.channels().close_calling(gone)) {
        pr_err!("closed a channel that its module left open\n");
    }
    if HOOK.read(|hook| gone(hook.hit as usize)) == Some(true) {
        // SAFETY: Removing the hook has no preconditions.
        unsafe { bindings::rgni_set_fault_hook(ptr::null(), None) };
    }
}
