// SPDX-License-Identifier: GPL-2.0

//! Sets of CPUs.

use core::ops::{Deref, DerefMut};

use crate::alloc::{flags::__GFP_ZERO, AllocError, Flags, KBox};
use crate::bindings;
use crate::cpu::CpuId;
use crate::types::Opaque;

/// A `struct cpumask`, of which only the bits of possible CPUs need exist.
#[repr(transparent)]
pub struct Cpumask(Opaque<bindings::cpumask>);

impl Cpumask {
    /// Borrows a mask.
    ///
    /// # Safety
    ///
    /// It must be valid for `'a`.
    pub unsafe fn from_raw<'a>(mask: *const bindings::cpumask) -> &'a Self {
        // SAFETY: By the caller's promise, and `Self` is transparent.
        unsafe { &*mask.cast() }
    }

    /// The mask, for C.
    pub fn as_raw(&self) -> *mut bindings::cpumask {
        self.0.get()
    }

    /// Whether it has no CPU.
    pub fn empty(&self) -> bool {
        // SAFETY: The mask is valid.
        unsafe { bindings::rgni_compat_cpumask_empty(self.as_raw()) }
    }

    /// Whether it has that CPU.
    pub fn test(&self, cpu: CpuId) -> bool {
        // SAFETY: The mask is valid, and has a bit for each `CpuId`.
        unsafe { bindings::rgni_compat_cpumask_test(cpu.into(), self.as_raw()) }
    }

    /// Adds a CPU.
    pub fn set(&mut self, cpu: CpuId) {
        // SAFETY: The mask is ours to change, and has a bit for each `CpuId`.
        unsafe { bindings::rgni_compat_cpumask_set(cpu.into(), self.as_raw()) }
    }

    /// Makes `to` the same set.
    pub fn copy(&self, to: &mut Self) {
        // SAFETY: Both are valid, and `to` is ours to change.
        unsafe { bindings::rgni_compat_cpumask_copy(to.as_raw(), self.as_raw()) }
    }
}

/// An owned [`Cpumask`].
pub struct CpumaskVar(KBox<Cpumask>);

impl CpumaskVar {
    /// An empty set.
    pub fn new_zero(flags: Flags) -> Result<Self, AllocError> {
        let zeroes = KBox::new_uninit(flags | __GFP_ZERO)?;
        // SAFETY: Zeroes are the empty set.
        Ok(Self(unsafe { zeroes.assume_init() }))
    }
}

impl Deref for CpumaskVar {
    type Target = Cpumask;

    fn deref(&self) -> &Cpumask {
        &self.0
    }
}

impl DerefMut for CpumaskVar {
    fn deref_mut(&mut self) -> &mut Cpumask {
        &mut self.0
    }
}
