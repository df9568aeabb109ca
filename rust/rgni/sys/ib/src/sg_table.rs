// SPDX-License-Identifier: GPL-2.0

//! Lent pages that are mapped for a device.
//!
//! C header: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h)

use crate::{bindings, buffer::DmaDirection, device::Device, owned::Owned, quiet};
use core::ptr;
use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};
use rgni_base::{BvecRange, Lent};

/// The longest merged segment; half of what a bounce buffer can take.
const MAX_SEGMENT: u32 = 128 << 10;
/// Whether pages whose descriptors are neighbours are neighbours in memory too.
const FLAT_MEMMAP: bool = cfg!(any(CONFIG_SPARSEMEM_VMEMMAP, CONFIG_FLATMEM));

/// `sg_dma_len`, without a call for each page.
#[inline]
pub(crate) fn dma_len(entry: &bindings::scatterlist) -> u32 {
    #[cfg(CONFIG_NEED_SG_DMA_LENGTH)]
    return entry.dma_length;
    #[cfg(not(CONFIG_NEED_SG_DMA_LENGTH))]
    return entry.length;
}

/// Why pages were not mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapError {
    /// The range is empty, too long or too scattered, or may not be written; or the table is mapped.
    Invalid,
    /// Memory or DMA addresses ran out.
    NoMemory,
    /// A software device cannot reach another device's memory.
    NeedsAdapter,
    /// The pages' own DMA operations failed with this result.
    Refused(i32),
}

/// # Invariants
///
/// If `lent` is set, `list` names `len` of its bytes, and is mapped in `direction` on `device`,
/// by its DMA operations if it has any. That gave `segments` segments. Otherwise those are zero.
pub(crate) struct SgState<T> {
    list: KVVec<bindings::scatterlist>,
    segments: usize,
    pub(crate) len: u32,
    pub(crate) direction: DmaDirection,
    lent: Option<Lent<T>>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: The entries name pages, which belong to no thread.
unsafe impl<T: Send> Send for SgState<T> {}

fn dma_ops<T>(lent: &Lent<T>) -> *const c_void {
    lent.dma_ops().map_or(ptr::null(), |ops| ops.as_ptr())
}

impl<T> SgState<T> {
    /// The entries that hold the segments.
    #[inline]
    pub(crate) fn entries(&self) -> &[bindings::scatterlist] {
        self.list.get(..self.segments).unwrap_or_default()
    }

    fn unmap(&mut self) -> Option<Lent<T>> {
        let lent = self.lent.take()?;
        self.segments = 0;
        // SAFETY: By the invariant.
        unsafe {
            bindings::rgni_ib_dma_unmap_sg(
                self.device.as_raw(),
                self.list.as_mut_ptr(),
                self.list.len() as c_int,
                self.direction.as_raw(),
                dma_ops(&lent),
            );
        }
        Some(lent)
    }
}

impl<T> Drop for SgState<T> {
    fn drop(&mut self) {
        self.unmap();
    }
}

/// Lists `len` bytes at `offset`, and merges pages that are neighbours, up to `longest` bytes.
///
/// It runs for each page, so it calls nothing, and fails with `NoMemory` if `list` is too small.
fn fill(
    list: &mut KVVec<bindings::scatterlist>,
    pages: &BvecRange,
    (offset, len, fragments): (u32, u32, u32),
    longest: u32,
) -> Result<(), MapError> {
    list.clear();
    let mut room = list.spare_capacity_mut().iter_mut();
    let (mut missing, mut count) = (len, 0usize);
    // The length of the last entry, which at first is full, and where a piece would continue it.
    let mut full = longest;
    let (mut last, mut sequel) = (&mut full, 0);
    for piece in pages.pieces(offset).take(fragments as usize) {
        let length = piece.len.min(missing);
        // Up to a constant, this is the physical address if the memory map is flat.
        let frame = (piece.page as usize / size_of::<kernel::bindings::page>()) as u64;
        let start = (frame << PAGE_SHIFT).wrapping_add(piece.offset.into());
        if FLAT_MEMMAP && start == sequel && last.wrapping_add(length) <= longest {
            *last = last.wrapping_add(length);
        } else {
            let Some(entry) = room.next() else {
                return Err(MapError::NoMemory);
            };
            // This is `sg_set_page` on a zeroed entry.
            let entry = entry.write(bindings::scatterlist {
                page_link: piece.page as c_ulong,
                offset: piece.offset,
                length,
                ..Default::default()
            });
            (last, count) = (&mut entry.length, count.wrapping_add(1));
        }
        (sequel, missing) = (
            start.wrapping_add(length.into()),
            missing.wrapping_sub(length),
        );
        if missing == 0 {
            break;
        }
    }
    // SAFETY: So many entries were written.
    unsafe { list.inc_len(count) };
    let last = list.last_mut().filter(|_| missing == 0 && len != 0);
    // SAFETY: The entry is valid.
    unsafe { bindings::rgni_sg_mark_end(last.ok_or(MapError::Invalid)?) };
    Ok(())
}

/// The bytes at the start of `segments`, each an address and a length, that lie in `pages` pages
/// with no gap between them.
fn gapless_len(segments: impl Iterator<Item = (u64, u32)>, pages: u32) -> u32 {
    const PAGE: u64 = PAGE_SIZE as u64;
    let (mut start, mut len) = (None, 0u32);
    for (address, length) in segments {
        let offset = *start.get_or_insert(address % PAGE);
        if len != 0 && (address % PAGE != 0 || (offset + u64::from(len)) % PAGE != 0) {
            break;
        }
        len = len.saturating_add(length);
    }
    let room = (u64::from(pages) * PAGE).saturating_sub(start.unwrap_or(0));
    room.min(len.into()) as u32
}

/// A flat scatter list, which keeps its memory from one mapping to the next.
///
/// While it is mapped it owns the pages, so the CPU cannot touch them.
pub struct SgTable<T>(pub(crate) Owned<SgState<T>>);

impl<T: Send + 'static> SgTable<T> {
    /// A table that maps nothing yet.
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let state = SgState {
            list: KVVec::new(),
            segments: 0,
            len: 0,
            direction: DmaDirection::ToDevice,
            lent: None,
            device: device.clone(),
        };
        Owned::new(state).map(Self)
    }

    /// Maps `len` bytes at `offset`: at least one, in at most `fragments` pieces of pages.
    pub fn map(
        &mut self,
        lent: Lent<T>,
        (offset, len, fragments): (u32, u32, u32),
        direction: DmaDirection,
    ) -> Result<(), (MapError, Lent<T>)> {
        let (state, pages, ops) = (&mut *self.0, lent.pages(), dma_ops(&lent));
        if state.lent.is_some() || (direction == DmaDirection::FromDevice && !lent.is_writable()) {
            return Err((MapError::Invalid, lent));
        }
        // In the build for tests, a software device stands in for an adapter where a stand-in for
        // the GPU's driver gives it addresses.
        let stands_in = cfg!(rgni_kunit) && !ops.is_null();
        if pages.is_device_memory() && state.device.is_software() && !stands_in {
            return Err((MapError::NeedsAdapter, lent));
        }
        // Neighbouring pages of device memory may belong to different devices.
        let longest = match pages.is_device_memory() {
            true => 0,
            false => state.device.max_segment().min(MAX_SEGMENT),
        };
        // A list that is too small is doubled, which ends at twice `fragments`.
        while let Err(error) = fill(&mut state.list, pages, (offset, len, fragments), longest) {
            let room = (state.list.capacity() * 2).max(16);
            if error != MapError::NoMemory || state.list.reserve(room, quiet()).is_err() {
                return Err((error, lent));
            }
        }
        // SAFETY: The list is complete. Its pages, and the operations that are meant for them,
        // outlive the mapping.
        let segments = unsafe {
            bindings::rgni_ib_dma_map_sg(
                state.device.as_raw(),
                state.list.as_mut_ptr(),
                state.list.len() as c_int,
                direction.as_raw(),
                ops,
            )
        };
        match segments {
            1.. => state.segments = segments as usize,
            _ if ops.is_null() => return Err((MapError::NoMemory, lent)),
            _ => return Err((MapError::Refused(segments), lent)),
        }
        (state.len, state.direction, state.lent) = (len, direction, Some(lent));
        Ok(())
    }

    /// The length of a segment; `None` past the last.
    #[inline]
    pub fn segment_len(&self, index: u32) -> Option<u32> {
        self.0.entries().get(index as usize).map(dma_len)
    }

    /// How many of its first bytes an MR of so many pages can take. Pieces that adjoin in the CPU's
    /// pages need not do so in bounce buffers.
    pub fn bindable_len(&self, pages: u32) -> u32 {
        let segments = self.0.entries().iter();
        gapless_len(segments.map(|it| (it.dma_address, dma_len(it))), pages)
    }

    /// Ends the mapping. `None` while work or an MR uses it, or if there is none.
    pub fn unmap(&mut self) -> Option<Lent<T>> {
        (!self.0.is_in_use()).then(|| self.0.unmap())?
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_sg_table)]
mod tests {
    use super::*;

    #[test]
    fn an_mr_ends_at_the_first_gap_or_with_its_pages() {
        const PAGE: u32 = PAGE_SIZE as u32;
        let len = |first: (u32, u32), second: u32, pages| {
            let segments = [
                (first.0.into(), first.1),
                (u64::from(8 * PAGE + second), PAGE),
            ];
            gapless_len(segments.into_iter(), pages)
        };
        assert_eq!(len((PAGE - 6, 6), 0, 2), PAGE + 6);
        assert_eq!(len((0, 6), 0, 2), 6);
        assert_eq!(len((PAGE - 6, 6), 2048, 3), 6);
        assert_eq!(len((2048, 2 * PAGE), 0, 2), 2 * PAGE - 2048);
    }
}
