// SPDX-License-Identifier: GPL-2.0

use core::ptr;

use kernel::bindings::{self, bio_vec};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use rgni_base::BvecRange;

const PAGE: u32 = PAGE_SIZE as u32;
const ORDER: u32 = 2;

/// Four contiguous pages of zeroes.
struct Memory(*mut bindings::page);

impl Memory {
    fn new() -> Result<Self> {
        // SAFETY: We may sleep.
        let first =
            unsafe { bindings::alloc_pages(bindings::GFP_KERNEL | bindings::__GFP_ZERO, ORDER) };
        (!first.is_null()).then(|| Self(first)).ok_or(ENOMEM)
    }

    /// Shows `test` a range in entries that are given as offsets and lengths.
    fn view<const N: usize, R>(
        &self,
        entries: [(u32, u32); N],
        (offset, len): (u32, u32),
        device_memory: bool,
        test: impl FnOnce(BvecRange) -> Result<R>,
    ) -> Result<R> {
        let entries = entries.map(|(bv_offset, bv_len)| bio_vec {
            bv_page: self.0,
            bv_len,
            bv_offset,
        });
        // SAFETY: No test keeps the view, or copies through an entry that leaves our pages.
        test(unsafe { BvecRange::new(entries.as_ptr(), N as u32, offset, len, device_memory) }?)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: They are ours.
        unsafe { bindings::__free_pages(self.0, ORDER) };
    }
}

#[kunit_tests(rgni_base_pages)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_split_at_page_boundaries() -> Result {
        let memory = Memory::new()?;
        let entries = [(0, 5), (9, 0), (PAGE - 3, PAGE + 10), (3 * PAGE + 1, 50)];
        memory.view(entries, (6, PAGE + 29), false, |pages| {
            let found = |from| pages.pieces(from).map(|it| (it.page, it.offset, it.len));
            let expected = [(0, PAGE - 2, 2), (1, 0, PAGE), (2, 0, 7), (3, 1, 20)]
                .map(|(page, offset, len)| (memory.0.wrapping_add(page), offset, len));
            assert!(found(0).eq(expected));
            assert!(found(PAGE + 2).eq(expected.into_iter().skip(2)));
            assert_eq!(found(PAGE + 29).count() + found(u32::MAX).count(), 0);
            let edges = pages.pieces(0).map(|it| (it.starts_page(), it.ends_page()));
            assert!(edges.eq([(false, true), (true, true), (true, false), (false, false)]));
            Ok(())
        })
    }

    #[test]
    fn whole_pages_are_cut_to_the_range() -> Result {
        let memory = Memory::new()?;
        let entries = [(0, PAGE), (0, PAGE), (0, 7), (0, PAGE), (0, PAGE)];
        let lengths = |range, expected: &[u32]| {
            memory.view(entries, range, false, |pages| {
                Ok(pages
                    .pieces(0)
                    .map(|it| it.len)
                    .eq(expected.iter().copied()))
            })
        };
        assert!(lengths((0, 2 * PAGE), &[PAGE, PAGE])?);
        assert!(lengths((1, 3 * PAGE + 8), &[PAGE - 1, PAGE, 7, PAGE, 2])?);
        assert!(lengths((2 * PAGE, 2 * PAGE + 7), &[7, PAGE, PAGE])?);
        assert_eq!(lengths((0, 4 * PAGE + 8), &[]), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn a_copy_reads_only_the_range() -> Result {
        let memory = Memory::new()?;
        for (page, offset, value) in [(0, PAGE - 1, 1), (1, 0, 2), (1, 1, 3), (1, 2, 8), (1, 4, 4)]
        {
            // SAFETY: The page is ours, and the offset lies in it.
            unsafe {
                let start = bindings::kmap_local_page(memory.0.wrapping_add(page));
                start.cast::<u8>().add(offset as usize).write(value);
                bindings::kunmap_local(start);
            }
        }
        let mut found = [9; 5];
        memory.view([(PAGE - 2, 4), (PAGE + 4, 3)], (1, 5), false, |pages| {
            assert_eq!(pages.read(1, &mut found), Err(EINVAL));
            assert_eq!(pages.read(6, &mut []), Err(EINVAL));
            pages.read(0, &mut found)
        })?;
        assert_eq!(found, [1, 2, 3, 4, 0]);
        Ok(())
    }

    #[test]
    fn a_range_must_lie_in_its_entries() -> Result {
        let memory = Memory::new()?;
        let check = |entry, range| memory.view([entry], range, false, |_| Ok(()));
        assert_eq!(check((0, 8), (1, 7)), Ok(()));
        assert_eq!(check((0, 8), (1, 8)), Err(EINVAL));
        assert_eq!(check((0, 8), (u32::MAX, 2)), Err(EINVAL));
        assert_eq!(check((u32::MAX, 8), (0, 1)), Err(EINVAL));
        // SAFETY: Null is allowed.
        assert!(unsafe { BvecRange::new(ptr::null(), 1, 0, 1, false) }.is_err());
        let no_page = bio_vec {
            bv_page: ptr::null_mut(),
            bv_len: PAGE,
            bv_offset: 0,
        };
        // SAFETY: There is one entry, and no result.
        assert!(unsafe { BvecRange::new(&no_page, 1, 0, PAGE, false) }.is_err());
        Ok(())
    }

    #[test]
    fn device_memory_is_not_copied() -> Result {
        Memory::new()?.view([(0, 8)], (0, 8), true, |pages| {
            assert_eq!(pages.read(0, &mut [0]), Err(EFAULT));
            Ok(())
        })
    }
}
