// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, by number.

use core::ptr::NonNull;

use kernel::sync::rcu;

use super::listeners::View;
use crate::bindings;

/// The number of a network namespace. It holds no reference, so the namespace may be gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Namespace(pub u32);

impl Namespace {
    /// # Safety
    ///
    /// `net` is valid.
    #[inline]
    pub(crate) unsafe fn of(net: *mut bindings::net) -> Self {
        // SAFETY: By the requirements.
        Self(unsafe { bindings::rgni_net_number(net) })
    }

    /// It is whole while RCU is locked. `None` once its end has begun, or if no device has ever
    /// had an address in it.
    #[inline]
    pub(super) fn as_raw(self, rcu: &rcu::Guard) -> Option<*mut bindings::net> {
        View::of(self, rcu).map(View::net)
    }

    pub(crate) fn hold(self) -> Option<HeldNamespace> {
        let rcu = rcu::read_lock();
        // SAFETY: It is valid while RCU is locked.
        unsafe { HeldNamespace::new(self.as_raw(&rcu)?) }
    }
}

/// Keeps a namespace's end from beginning.
pub(crate) struct HeldNamespace(NonNull<bindings::net>);

// SAFETY: Any thread may give the reference up.
unsafe impl Send for HeldNamespace {}

impl HeldNamespace {
    /// The one that the machine has booted with.
    pub(crate) fn initial() -> Option<Self> {
        // SAFETY: It never ends.
        unsafe { Self::new(&raw mut bindings::init_net) }
    }

    /// `None` if its end has begun.
    ///
    /// # Safety
    ///
    /// `net` is valid.
    pub(super) unsafe fn new(net: *mut bindings::net) -> Option<Self> {
        // SAFETY: By the requirements.
        NonNull::new(unsafe { bindings::rgni_maybe_get_net(net) }).map(Self)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::net {
        self.0.as_ptr()
    }

    pub(crate) fn number(&self) -> Namespace {
        // SAFETY: It is held.
        unsafe { Namespace::of(self.as_raw()) }
    }
}

impl Drop for HeldNamespace {
    fn drop(&mut self) {
        // SAFETY: The reference is ours. The namespace's end is left to a work item.
        unsafe { bindings::rgni_put_net(self.as_raw()) }
    }
}
