// SPDX-License-Identifier: GPL-2.0

//! The memory behind an MR. Its owner may use it meanwhile, so it is only ever copied.

use core::ops::{Deref, Range};
use core::ptr::NonNull;

use kernel::alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
use kernel::device::Device;
use kernel::error::from_err_ptr;
use kernel::page::{PAGE_SHIFT, PAGE_SIZE};
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use kernel::sync::atomic::{Atomic, Full, Relaxed};

use crate::invariant::must;
use crate::{bindings, FrameWriter};

/// A processor that keeps changing the word must not hold up an atomic for ever.
const ATOMIC_ATTEMPTS: usize = 1 << 16;

/// Copies `from` so that whoever sees one of its last bytes also sees all before that.
///
/// # Safety
///
/// As many bytes at `to` are writable.
#[inline]
pub(crate) unsafe fn copy_in_order(to: *mut c_void, from: &[u8]) {
    // SAFETY: By the requirements.
    unsafe { bindings::rgni_copy_in_order(to, from.as_ptr().cast(), from.len()) }
}

/// Bytes that lie in blocks of one size.
///
/// # Invariants
///
/// `length` bytes, from `offset` in the first of `blocks` on, were handed to the device. They may
/// be written if `writable`. They are valid whenever the list is lent outside this crate.
pub struct PageList {
    blocks: KVVec<usize>,
    shift: u32,
    offset: u64,
    length: u64,
    writable: bool,
}

impl PageList {
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            blocks: KVVec::with_capacity(capacity, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?,
            shift: PAGE_SHIFT as u32,
            offset: 0,
            length: 0,
            writable: false,
        })
    }

    pub(crate) fn clear(&mut self) {
        self.length = 0;
        self.blocks.clear();
    }

    pub(crate) fn push(&mut self, block: usize) -> Result {
        self.blocks.push_within_capacity(block).map_err(|_| ENOMEM)
    }

    /// # Safety
    ///
    /// The values must fulfil the invariants for the blocks that were pushed.
    pub(crate) unsafe fn open(&mut self, shift: u32, offset: u64, length: u64, writable: bool) {
        (self.shift, self.offset, self.length, self.writable) = (shift, offset, length, writable);
    }

    /// Makes it the same bytes as `other`, if it has room.
    ///
    /// # Safety
    ///
    /// They must fulfil the invariants for this list too.
    pub(crate) unsafe fn copy_from(&mut self, other: &Self) -> Result {
        self.clear();
        other
            .blocks
            .iter()
            .try_for_each(|block| self.push(*block))?;
        // SAFETY: By the requirements.
        unsafe { self.open(other.shift, other.offset, other.length, other.writable) };
        Ok(())
    }

    /// Visits the pieces of `length` bytes at `offset`, each with its place among those bytes.
    #[inline]
    fn walk(
        &self,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(*mut c_void, Range<usize>),
    ) -> Option<()> {
        (length as u64 <= self.length.checked_sub(offset)?).then_some(())?;
        let start = usize::try_from(self.offset.checked_add(offset)?).ok()?;
        let block_size = 1usize.checked_shl(self.shift)?;
        let (mut within, mut done) = (start & (block_size - 1), 0);
        let mut blocks = self.blocks.get(start >> self.shift..)?.iter();
        // OVERFLOW: `within < block_size` and `done < length`.
        while done < length {
            let piece = (block_size - within).min(length - done);
            visit(
                blocks.next()?.wrapping_add(within) as *mut c_void,
                done..done + piece,
            );
            (within, done) = (0, done + piece);
        }
        Some(())
    }

    /// Adds `length` bytes from `offset` to the open frame, if the list has them.
    #[inline]
    pub fn read(&self, offset: u64, length: usize, to: &mut FrameWriter) -> Option<()> {
        let mut fitted = Some(());
        // SAFETY: The piece is readable by the invariants, and no frame is handed to the device.
        let copy = |from: *mut c_void, place: Range<usize>| unsafe {
            fitted = fitted.and_then(|()| to.append_from(from, place.len()));
        };
        self.walk(offset, length, copy).and(must!(fitted))
    }

    /// Copies `from` to `offset`, if the list has those bytes and they may be written.
    #[inline]
    pub fn write(&self, offset: u64, from: &[u8]) -> Option<()> {
        self.writable.then_some(())?;
        let copy = |to, place: Range<usize>| {
            // SAFETY: The piece is writable by the invariants, and its place lies within `from`.
            unsafe { copy_in_order(to, from.get_unchecked(place)) }
        };
        self.walk(offset, from.len(), copy)
    }

    /// Replaces eight aligned bytes, indivisibly also for processors. Returns what they were.
    pub fn update(&self, offset: u64, change: impl Fn(u64) -> u64) -> Option<u64> {
        let mut found = None;
        self.walk(offset, 8, |at, place| {
            found = found.or((place.len() == 8).then_some(at.cast::<u64>()))
        });
        let at = found.filter(|at| self.writable && *at as usize % 8 == 0)?;
        // SAFETY: It is aligned, and writable by the invariants.
        let word = unsafe { Atomic::from_ptr(at) };
        let attempt = |_| {
            let old = word.load(Relaxed);
            word.cmpxchg(old, change(old), Full).ok()
        };
        (0..ATOMIC_ATTEMPTS).find_map(attempt)
    }
}

struct Umem(NonNull<bindings::ib_umem>);

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: It is from `ib_umem_get`, and the list of its pages goes with it.
        unsafe { bindings::ib_umem_release(self.0.as_ptr()) }
    }
}

/// A process's pages, pinned and charged to its limit of locked memory. Dropping it sleeps.
pub struct PinnedMemory {
    pages: PageList,
    _pin: Umem,
    /// Unpinning reads the device, so this goes last.
    _device: ARef<Device>,
}

// SAFETY: Any thread may release it.
unsafe impl Send for PinnedMemory {}
// SAFETY: A shared reference reaches only the list.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    /// # Safety
    ///
    /// `device` is valid, and uses virtual addresses for DMA.
    pub(crate) unsafe fn new(
        device: *mut bindings::ib_device,
        start: u64,
        length: u64,
        access: c_int,
    ) -> Result<Self> {
        // SAFETY: The device is valid, and the core checks the rest.
        let umem = from_err_ptr(unsafe {
            bindings::rgni_umem_get(device, start as usize, length as usize, access)
        })?;
        let pin = Umem(NonNull::new(umem).ok_or(EINVAL)?);
        // SAFETY: It is ours, and nothing changes it.
        let umem = unsafe { pin.0.as_ref() };
        let offset = start % PAGE_SIZE as u64;
        let count = offset
            .checked_add(length)
            .ok_or(EINVAL)?
            .div_ceil(PAGE_SIZE as u64);
        let mut pages = PageList::new(count as usize)?;
        let mut entry = umem.sgt_append.sgt.sgl;
        for _ in 0..umem.sgt_append.sgt.orig_nents {
            // SAFETY: The table has that many entries, each of whole pages in the linear map.
            let (first, bytes) = unsafe {
                (
                    bindings::rgni_sg_virt(entry) as usize,
                    (*entry).length as usize,
                )
            };
            (0..bytes)
                .step_by(PAGE_SIZE)
                .try_for_each(|within| pages.push(first.wrapping_add(within)))?;
            // SAFETY: As above.
            entry = unsafe { bindings::rgni_sg_next(entry) };
        }
        // SAFETY: They are pinned until the list is dropped, for writing if the core says so.
        unsafe { pages.open(PAGE_SHIFT as u32, offset, length, umem.writable() != 0) };
        Ok(Self {
            pages,
            _pin: pin,
            // SAFETY: It is valid, so it has a reference already.
            _device: unsafe { Device::get_device(bindings::rgni_ib_device_dev(device).cast()) },
        })
    }
}

impl Deref for PinnedMemory {
    type Target = PageList;

    fn deref(&self) -> &PageList {
        &self.pages
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_memory)]
mod tests {
    use super::*;

    #[test]
    fn an_ordered_copy_is_exact_at_every_length_and_alignment() {
        let from: [u8; 24] = core::array::from_fn(|index| index as u8 + 1);
        for (start, length) in (0..8).flat_map(|start| (0..=24).map(move |length| (start, length)))
        {
            let (mut to, mut expected) = ([0; 40], [0; 40]);
            expected[start..][..length].copy_from_slice(&from[..length]);
            // SAFETY: There is room.
            unsafe { copy_in_order(to[start..].as_mut_ptr().cast(), &from[..length]) };
            assert!(to == expected);
        }
    }
}
