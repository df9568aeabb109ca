// SPDX-License-Identifier: GPL-2.0

//! Pages and pretences for the KUnit cases of safe crates.

use kernel::{
    bindings::bio_vec,
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rgni_base::{BvecRange, Lent};

/// Keeps lent pages and their descriptions alive.
pub struct TestPages {
    pages: KVec<Page>,
    entries: KVec<bio_vec>,
}

// SAFETY: The entries only name the pages.
unsafe impl Send for TestPages {}

impl TestPages {
    /// Lends one page for each offset and length. `fill` gets those and the whole page.
    pub fn lend(
        pieces: impl Iterator<Item = (u32, u32)>,
        mut fill: impl FnMut((u32, u32), &mut [u8]),
    ) -> Result<Lent<Self>> {
        let mut content = KVec::from_elem(0, PAGE_SIZE, GFP_KERNEL)?;
        let (mut pages, mut entries, mut total) = (KVec::new(), KVec::new(), 0);
        for (bv_offset, bv_len) in pieces {
            if bv_offset as usize + bv_len as usize > PAGE_SIZE {
                return Err(EINVAL);
            }
            fill((bv_offset, bv_len), &mut content);
            let page = Page::alloc_page(GFP_KERNEL)?;
            // SAFETY: `content` is a page long, and nothing else knows the page.
            unsafe { page.write_raw(content.as_ptr(), 0, PAGE_SIZE) }?;
            let entry = bio_vec {
                bv_page: page.as_ptr(),
                bv_len,
                bv_offset,
            };
            entries.push(entry, GFP_KERNEL)?;
            pages.push(page, GFP_KERNEL)?;
            total += bv_len;
        }
        // SAFETY: The token travels with the pages, and keeps what they name.
        Ok(unsafe {
            let range = BvecRange::new(entries.as_ptr(), entries.len() as u32, 0, total, false)?;
            Lent::new(range, true, core::ptr::null(), Self { pages, entries })
        })
    }

    /// Whether `test` holds for each whole page, with the offset and length that were lent of it.
    pub fn all(&self, test: impl Fn((u32, u32), &mut [u8]) -> bool) -> Result<bool> {
        let mut content = KVec::from_elem(0, PAGE_SIZE, GFP_KERNEL)?;
        Ok(self.pages.iter().zip(&self.entries).all(|(page, entry)| {
            // SAFETY: `content` is a page long, and pages that we can see are not mapped.
            let read = unsafe { page.read_raw(content.as_mut_ptr(), 0, PAGE_SIZE) };
            read.is_ok() && test((entry.bv_offset, entry.bv_len), &mut content)
        }))
    }
}

static AS_INFINIBAND: Atomic<u32> = Atomic::new(0);
pub(crate) static LOOKUPS: Atomic<u32> = Atomic::new(0);

/// While one exists, each port counts as one whose paths come from a subnet administrator.
pub struct AsInfiniBand(());

impl AsInfiniBand {
    /// Also starts to count look-ups.
    pub fn begin() -> Self {
        LOOKUPS.store(0, Relaxed);
        AS_INFINIBAND.store(1, Relaxed);
        Self(())
    }

    /// The look-ups since then, each of which would have been a question to the administrator.
    pub fn questions(&self) -> u32 {
        LOOKUPS.load(Relaxed)
    }

    pub(crate) fn is_on() -> bool {
        AS_INFINIBAND.load(Relaxed) != 0
    }
}

impl Drop for AsInfiniBand {
    fn drop(&mut self) {
        AS_INFINIBAND.store(0, Relaxed);
    }
}
