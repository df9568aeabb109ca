// SPDX-License-Identifier: GPL-2.0

//! A range of bytes in another module's pages.
//!
//! C header: [`include/linux/bvec.h`](srctree/include/linux/bvec.h)

use core::ptr::NonNull;
use core::slice;

use kernel::prelude::*;

use crate::bindings::{self, bio_vec, page};

// CAST: No architecture has pages of 4 GiB.
const PAGE_SIZE: u32 = kernel::page::PAGE_SIZE as u32;

/// A range of bytes in an array of `bio_vec`.
///
/// # Invariants
///
/// `entries` points at `count` entries that hold at least `offset + len` bytes, and none ends
/// beyond `u32::MAX`. They and their pages are valid for the life of the value.
pub struct BvecRange {
    entries: NonNull<bio_vec>,
    count: u32,
    offset: u32,
    len: u32,
    device_memory: bool,
}

// SAFETY: Pages and their descriptions belong to no thread.
unsafe impl Send for BvecRange {}

/// A part of [`BvecRange`] that lies within one page.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The page.
    pub page: *mut page,
    /// Where in it the bytes begin.
    pub offset: u32,
    /// How many they are; never zero.
    pub len: u32,
}

impl Piece {
    /// Whether it begins at the start of its page.
    #[inline]
    pub fn starts_page(&self) -> bool {
        self.offset == 0
    }

    /// Whether it reaches the end of its page.
    #[inline]
    pub fn ends_page(&self) -> bool {
        self.offset.checked_add(self.len) == Some(PAGE_SIZE)
    }
}

impl BvecRange {
    /// No bytes.
    pub const EMPTY: Self = Self {
        entries: NonNull::dangling(),
        count: 0,
        offset: 0,
        len: 0,
        device_memory: false,
    };

    /// The `len` bytes at `offset` in the entries. `EINVAL` if those do not hold them.
    ///
    /// # Safety
    ///
    /// `entries` must be null or point at `count` entries. For the life of the result these must
    /// not change, and the bytes in the range must be valid and be reached through no reference.
    #[inline(always)]
    pub unsafe fn new(
        entries: *const bio_vec,
        count: u32,
        offset: u32,
        len: u32,
        device_memory: bool,
    ) -> Result<Self> {
        if len == 0 {
            return Ok(Self::EMPTY);
        }
        let first = NonNull::new(entries.cast_mut()).ok_or(EINVAL)?;
        let end = offset.checked_add(len).ok_or(EINVAL)?;
        // SAFETY: By the caller's promise.
        let count = match unsafe { slice::from_raw_parts(entries, count as usize) } {
            [entry, ..] if entry.bv_len >= end && is_valid(entry) => 1,
            entries => count_holding(entries, end).ok_or(EINVAL)?,
        };
        // INVARIANT: So many entries were checked, and they hold the range.
        Ok(Self {
            entries: first,
            count,
            offset,
            len,
            device_memory,
        })
    }

    /// Whether it has the bytes that [`Self::new`] would find with these arguments.
    pub fn is(&self, entries: *const bio_vec, offset: u32, len: u32) -> bool {
        let start = (self.entries.as_ptr().cast_const(), self.offset);
        self.len == len && (len == 0 || start == (entries, offset))
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the CPU must leave the bytes alone.
    #[inline]
    pub fn is_device_memory(&self) -> bool {
        self.device_memory
    }

    /// The pieces that hold the bytes from `offset` to the end.
    #[inline]
    pub fn pieces(&self, offset: u32) -> impl Iterator<Item = Piece> + '_ {
        Pieces {
            // SAFETY: By the type's invariant.
            entries: unsafe { slice::from_raw_parts(self.entries.as_ptr(), self.count as usize) },
            skip: self.offset.saturating_add(offset),
            left: self.len.saturating_sub(offset),
        }
    }

    /// Fills `to` with the bytes at `offset`.
    ///
    /// `EINVAL` if there are too few, and `EFAULT` for device memory.
    pub fn read(&self, offset: u32, to: &mut [u8]) -> Result {
        match self.len.checked_sub(offset) {
            Some(room) if to.len() <= room as usize && self.device_memory => return Err(EFAULT),
            Some(room) if to.len() <= room as usize => {}
            _ => return Err(EINVAL),
        }
        let mut rest = to;
        let mut pieces = self.pieces(offset);
        while !rest.is_empty() {
            let piece = pieces.next().ok_or(EINVAL)?;
            let part;
            (part, rest) = rest.split_at_mut(rest.len().min(piece.len as usize));
            // SAFETY: The piece is valid, lies in one page, and is no shorter than `part`.
            unsafe {
                let to = part.as_mut_ptr().cast();
                bindings::rgni_memcpy_from_page(to, piece.page, piece.offset as usize, part.len());
            }
        }
        Ok(())
    }
}

#[inline]
fn is_valid(entry: &bio_vec) -> bool {
    let has_page = !entry.bv_page.is_null() || entry.bv_len == 0;
    has_page && entry.bv_offset.checked_add(entry.bv_len).is_some()
}

/// How many entries it takes to hold `missing` bytes, if those are all valid.
#[inline(never)]
fn count_holding(entries: &[bio_vec], mut missing: u32) -> Option<u32> {
    let mut rest = entries;
    while missing != 0 {
        let (entry, after) = rest.split_first().filter(|it| is_valid(it.0))?;
        missing = missing.saturating_sub(entry.bv_len);
        // Bulk is nearly all whole pages, which need fewer tests.
        let is_other = |entry: &bio_vec| !is_whole_page(entry) || entry.bv_page.is_null();
        let wanted = after.get(..(missing / PAGE_SIZE) as usize).unwrap_or(after);
        let whole = wanted.iter().position(is_other).unwrap_or(wanted.len());
        // CAST, OVERFLOW: They hold no more than is missing.
        missing -= whole as u32 * PAGE_SIZE;
        rest = after.get(whole..)?;
    }
    // OVERFLOW: `rest` is a part of the entries.
    (entries.len() - rest.len()).try_into().ok()
}

#[inline]
fn is_whole_page(entry: &bio_vec) -> bool {
    // One comparison for both fields.
    ((u64::from(entry.bv_offset) << 32) | u64::from(entry.bv_len)) == u64::from(PAGE_SIZE)
}

/// The `left` bytes that begin `skip` bytes into the entries of a [`BvecRange`].
struct Pieces<'a> {
    entries: &'a [bio_vec],
    skip: u32,
    left: u32,
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    #[inline]
    fn next(&mut self) -> Option<Piece> {
        while self.left != 0 {
            let (entry, rest) = self.entries.split_first()?;
            if self.skip == 0 && self.left >= PAGE_SIZE && is_whole_page(entry) {
                (self.entries, self.left) = (rest, self.left - PAGE_SIZE);
                let (page, offset, len) = (entry.bv_page, 0, PAGE_SIZE);
                return Some(Piece { page, offset, len });
            }
            if let Some(beyond) = self.skip.checked_sub(entry.bv_len) {
                (self.entries, self.skip) = (rest, beyond);
                continue;
            }
            // OVERFLOW: `skip` is within the entry, which ends within `u32`.
            let start = entry.bv_offset + self.skip;
            let offset = start % PAGE_SIZE;
            let len = (entry.bv_len - self.skip).min(PAGE_SIZE - offset);
            let len = len.min(self.left);
            self.skip += len;
            self.left -= len;
            if self.skip == entry.bv_len {
                (self.entries, self.skip) = (rest, 0);
            }
            // The descriptors of physically contiguous pages in one entry are contiguous too.
            let page = entry.bv_page.wrapping_add((start / PAGE_SIZE) as usize);
            return Some(Piece { page, offset, len });
        }
        None
    }
}
