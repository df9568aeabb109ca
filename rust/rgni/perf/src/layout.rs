// SPDX-License-Identifier: GPL-2.0

//! Where a payload lies in its buffer.
//!
//! A buffer is a guard page, one page for each fragment, and another guard page.

use core::ops::Range;

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use rgni_client::{Buffer, MAX_PAYLOAD};

use crate::pattern::GUARD;

pub(crate) const MAX_OFFSET: u64 = 64 << 20;

/// # Invariants
///
/// `size` and `offset` are within their limits, so that no position in the buffer overflows.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    size: usize,
    offset: usize,
    gaps: bool,
    /// The fragment that holds the first byte, and how far into it that is.
    first: usize,
    skip: usize,
    fragments: usize,
}

impl Layout {
    /// `size` bytes that start `offset` bytes into the fragments, which are whole pages unless
    /// there are `gaps`.
    pub(crate) fn new(size: u64, offset: u64, gaps: bool) -> Option<Self> {
        if size > MAX_PAYLOAD as u64 || offset > MAX_OFFSET {
            return None;
        }
        // INVARIANT: Checked above.
        let mut layout = Self {
            size: size as usize,
            offset: offset as usize,
            gaps,
            first: 0,
            skip: 0,
            fragments: 0,
        };
        (layout.first, layout.skip) = layout.locate(layout.offset);
        layout.fragments = layout
            .locate(layout.offset + layout.size.saturating_sub(1))
            .0
            + 1;
        Some(layout)
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The size of the whole buffer.
    pub(crate) fn footprint(&self) -> usize {
        (self.fragments + 2) * PAGE_SIZE
    }

    /// With gaps, fragments take turns at having one on both sides, before, nowhere and after.
    fn fragment(&self, index: usize) -> Range<usize> {
        let (before, after) = match (self.gaps, index % 4) {
            (true, 0) => (1 + index * 7 % 61, 1 + index * 11 % 67),
            (true, 1) => (1 + index * 13 % 251, 0),
            (true, 3) => (0, 1 + index * 17 % 509),
            _ => (0, 0),
        };
        let page = (index + 1) * PAGE_SIZE;
        page + before..page + PAGE_SIZE - after
    }

    fn locate(&self, mut position: usize) -> (usize, usize) {
        let mut index = 0;
        while let Some(rest) = position.checked_sub(self.fragment(index).len()) {
            position = rest;
            index += 1;
        }
        (index, position)
    }

    /// The parts of the buffer that make up the payload, in order. There is at least one.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let (mut skip, mut left) = (self.skip, self.size);
        (self.first..self.fragments).map(move |index| {
            let fragment = self.fragment(index);
            let start = fragment.start + core::mem::take(&mut skip);
            let len = left.min(fragment.end - start);
            left -= len;
            start..start + len
        })
    }

    /// A buffer that holds only guard bytes.
    pub(crate) fn allocate<T>(&self, tag: T) -> Result<Buffer<T>> {
        let fragments = (0..self.fragments).map(|index| self.fragment(index));
        let (offset, size) = (self.offset.try_into()?, self.size.try_into()?);
        Buffer::new(self.footprint(), GUARD, fragments, offset, size, tag)
    }

    /// The payload of a buffer of this layout, if it has no gaps.
    pub(crate) fn contiguous<'a>(&self, bytes: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let start = PAGE_SIZE + self.offset;
        bytes
            .get_mut(start..start + self.size)
            .filter(|_| !self.gaps)
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_layout)]
mod tests {
    use super::*;

    #[test]
    fn an_unaligned_mib_takes_one_more_page() -> Result {
        let pieces = |offset| Some(Layout::new(1 << 20, offset, false)?.pieces().count());
        assert!(pieces(0) == Some((1 << 20) / PAGE_SIZE));
        assert!(pieces(1) == Some((1 << 20) / PAGE_SIZE + 1));
        Ok(())
    }

    #[test]
    fn pieces_add_up_and_lie_between_the_guard_pages() -> Result {
        for size in [0, 1, 4095, 4096, 4097, 1 << 20] {
            for (offset, gaps) in [(0, false), (0, true), (4095, true), (3 << 20, false)] {
                let layout = Layout::new(size, offset, gaps).ok_or(EINVAL)?;
                let (mut total, mut end) = (0, PAGE_SIZE);
                for piece in layout.pieces() {
                    assert!(piece.start >= end);
                    total += piece.len() as u64;
                    end = piece.end;
                }
                assert!(total == size && end + PAGE_SIZE <= layout.footprint());
                layout.allocate(())?;
            }
        }
        Ok(())
    }

    #[test]
    fn limits_hold() {
        assert!(Layout::new((1 << 20) + 1, 0, false).is_none());
        assert!(Layout::new(0, MAX_OFFSET + 1, false).is_none());
    }
}
