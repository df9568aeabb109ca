// SPDX-License-Identifier: GPL-2.0

//! Memory that a process may map, and change at any time.

use core::ptr::NonNull;

use kernel::error::to_result;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::Atomic;

use crate::bindings;

/// Zeroed pages, charged to the caller's cgroup. They are never lent as plain bytes.
///
/// Drop it where sleeping is allowed, or in a softirq.
///
/// # Invariants
///
/// `start` is from `vmalloc`, with `size` bytes, which are whole pages.
pub struct SharedMemory {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: Any thread may free it.
unsafe impl Send for SharedMemory {}
// SAFETY: Its bytes are reached only by copies in C and through the atomics that `word` lends. The
// kernel's memory model lets those race with each other and with a process, which only garbles
// them.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// At least `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        let size = size
            .max(1)
            .checked_next_multiple_of(PAGE_SIZE)
            .ok_or(ENOMEM)?;
        // SAFETY: It only allocates.
        let start = unsafe { bindings::rgni_vzalloc_accounted(size) };
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(ENOMEM)?,
            size,
        })
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn at(&self, offset: usize, length: usize) -> Option<*mut c_void> {
        let inside = length <= self.size.checked_sub(offset)?;
        inside.then(|| self.start.as_ptr().wrapping_add(offset).cast())
    }

    /// Fills `to`, if that many bytes lie at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Option<()> {
        let from = self.at(offset, to.len())?;
        // SAFETY: Both have that many bytes.
        unsafe { bindings::rgni_copy(to.as_mut_ptr().cast(), from, to.len()) };
        Some(())
    }

    /// Copies `from`, if it fits at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Option<()> {
        let to = self.at(offset, from.len())?;
        // SAFETY: Both have that many bytes.
        unsafe { bindings::rgni_copy(to, from.as_ptr().cast(), from.len()) };
        Some(())
    }

    /// The aligned word at a fixed place in the first page.
    #[inline]
    pub fn word<const OFFSET: usize>(&self) -> &Atomic<u32> {
        build_assert!(OFFSET % 4 == 0 && OFFSET < PAGE_SIZE);
        // SAFETY: It is aligned and inside, and lives as long as `self`.
        unsafe { Atomic::from_ptr(self.start.as_ptr().add(OFFSET).cast()) }
    }

    /// Whether a process has any of its pages mapped or pinned.
    pub fn is_mapped(&self) -> bool {
        (0..self.size).step_by(PAGE_SIZE).any(|offset| {
            // SAFETY: The address is inside the allocation, which has one reference to each page.
            unsafe {
                let page = bindings::vmalloc_to_page(self.start.as_ptr().add(offset).cast());
                bindings::rgni_page_count(page) > 1
            }
        })
    }

    /// Maps the first pages. The mapping holds them itself, so it may outlive the module.
    ///
    /// # Safety
    ///
    /// `area` is being set up in an `mmap` call.
    pub(crate) unsafe fn map(&self, area: *mut bindings::vm_area_struct) -> Result {
        // SAFETY: The area is ours to set up, and `at` keeps each page inside the allocation.
        unsafe {
            let (start, pages) = (
                bindings::rgni_vma_start(area),
                bindings::rgni_vma_pages(area),
            );
            if pages > self.size / PAGE_SIZE {
                return Err(EINVAL);
            }
            bindings::rgni_vma_fix_size(area);
            // OVERFLOW: The offsets lie within both the allocation and the area.
            (0..pages * PAGE_SIZE)
                .step_by(PAGE_SIZE)
                .try_for_each(|offset| {
                    let page = bindings::vmalloc_to_page(self.at(offset, PAGE_SIZE).ok_or(EINVAL)?);
                    to_result(bindings::vm_insert_page(area, start + offset, page))
                })
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: It is from `vmalloc`, and nothing borrows it.
        unsafe { bindings::vfree(self.start.as_ptr().cast()) }
    }
}
