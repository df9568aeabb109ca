// SPDX-License-Identifier: GPL-2.0

//! Kernel memory that counts as a process's locked memory.

use kernel::error::to_result;
use kernel::mm::Mm;
use kernel::prelude::*;
use kernel::sync::aref::ARef;

use crate::bindings;
use crate::invariant::must;

/// A part of a process's `VmLck`. Changing and dropping it sleep, and take the process's mmap lock.
///
/// # Invariants
///
/// `pages` have been added to the locked memory of `process`.
pub struct LockedMemory {
    process: ARef<Mm>,
    pages: usize,
}

impl LockedMemory {
    /// No pages of the calling process.
    pub fn new() -> Result<Self> {
        let process = ARef::from(&**current!().mm().ok_or(EINVAL)?);
        Ok(Self { process, pages: 0 })
    }

    /// Makes it so many pages. It fails to grow if the process would then have more than both
    /// `floor` and the caller's `RLIMIT_MEMLOCK`, unless the caller has `CAP_IPC_LOCK`.
    pub fn resize(&mut self, pages: usize, floor: usize) -> Result {
        if pages != self.pages {
            let (mm, change) = (self.process.as_raw().cast(), pages.abs_diff(self.pages));
            // SAFETY: The address space is held, and gets back no more than was added to it.
            to_result(unsafe {
                bindings::rgni_account_locked_vm(mm, change, pages > self.pages, floor)
            })?;
            self.pages = pages;
        }
        Ok(())
    }
}

impl Drop for LockedMemory {
    fn drop(&mut self) {
        must!(self.resize(0, 0).ok());
    }
}
