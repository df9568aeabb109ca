// SPDX-License-Identifier: GPL-2.0

//! The numbers of CPUs.

use crate::bindings;

/// One more than the highest number that a CPU can have.
#[inline]
pub fn nr_cpu_ids() -> u32 {
    // SAFETY: Callable from any context.
    unsafe { bindings::rgni_compat_nr_cpu_ids() }
}

/// The number of a CPU.
///
/// # Invariants
///
/// It is below [`nr_cpu_ids`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct CpuId(u32);

impl CpuId {
    /// Returns `None` if no CPU can have that number.
    #[inline]
    pub fn from_u32(number: u32) -> Option<Self> {
        (number < nr_cpu_ids()).then_some(Self(number))
    }

    /// The CPU that the caller ran on a moment ago.
    #[inline]
    pub fn current() -> Self {
        // SAFETY: Callable from any context.
        Self(unsafe { bindings::rgni_compat_processor_id() })
    }

    /// The number.
    #[inline]
    pub fn as_u32(&self) -> u32 {
        self.0
    }
}

impl From<CpuId> for u32 {
    #[inline]
    fn from(cpu: CpuId) -> Self {
        cpu.0
    }
}

impl From<CpuId> for i32 {
    #[inline]
    fn from(cpu: CpuId) -> Self {
        // CAST: `NR_CPUS` is an `int`.
        cpu.0 as Self
    }
}
