// SPDX-License-Identifier: GPL-2.0

//! MRs for fast registration.

use crate::{bindings, device::Pd, error::created};
use core::ptr::{self, NonNull};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rgni_base::random_u64;
use rgni_hal::Remote;

/// The part of a key that names the MR. The rest is a tag that changes with each use.
pub(crate) fn key_index(key: u32) -> u32 {
    key >> 8
}

/// The key of the same MR with any other tag.
fn next_key(last: u32, random: u64) -> u32 {
    last ^ (1 + (random % 255) as u32)
}

/// The address under which a peer reaches bytes at `dma_address`.
///
/// Peers are not to learn DMA addresses, which on a software device are the kernel's own. And a
/// key has only eight bits that we choose, so it is the address that nobody can guess.
fn hidden_address(dma_address: u64, random: u64) -> u64 {
    const OFFSET: u64 = PAGE_SIZE as u64 - 1;
    // Without the top bit, no MR wraps around.
    ((random >> 1) & !OFFSET) | (dma_address & OFFSET)
}

/// Dropping an MR closes its key.
///
/// # Invariants
///
/// `raw` is a live MR in `_pd`, for `pages` pages.
pub(crate) struct Mr {
    raw: NonNull<bindings::ib_mr>,
    pages: u32,
    last_key: u32,
    _pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy an MR.
unsafe impl Send for Mr {}

impl Mr {
    pub(crate) fn new(pd: &Arc<Pd>, pages: u32) -> Result<Self> {
        // SAFETY: The PD is live.
        let raw =
            unsafe { bindings::ib_alloc_mr(pd.as_raw(), bindings::IB_MR_TYPE_MEM_REG, pages) };
        Ok(Self {
            raw: created(raw)?,
            pages,
            last_key: 0,
            _pd: pd.clone(),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_mr {
        self.raw.as_ptr()
    }

    pub(crate) fn key(&self) -> u32 {
        // SAFETY: The MR is live, and only `bind` changes the field.
        unsafe { (*self.as_raw()).rkey }
    }

    /// The key from before the last [`Mr::bind`].
    pub(crate) fn last_key(&self) -> u32 {
        self.last_key
    }

    /// Prepares the next registration: the `len` bytes of `entries`, under a fresh key. `None` if
    /// they have a gap or are too long.
    ///
    /// # Safety
    ///
    /// The MR's key must be closed, and the entries be mapped for the MR's device.
    pub(crate) unsafe fn bind(
        &mut self,
        entries: &[bindings::scatterlist],
        len: u32,
    ) -> Option<Remote> {
        let start = entries.first()?.dma_address as usize % PAGE_SIZE;
        if (start + len as usize).div_ceil(PAGE_SIZE) > self.pages as usize {
            return None;
        }
        let raw = self.as_raw();
        let count = entries.len() as c_int;
        // SAFETY: The device does not use a closed MR. The entries are mapped, and only read.
        unsafe {
            let list = entries.as_ptr().cast_mut();
            let taken =
                bindings::ib_map_mr_sg(raw, list, count, ptr::null_mut(), PAGE_SIZE as c_uint);
            if taken != count || (*raw).length != u64::from(len) {
                return None;
            }
            self.last_key = (*raw).rkey;
            let key = next_key(self.last_key, random_u64());
            bindings::rgni_ib_update_fast_reg_key(raw, key as u8);
            let address = hidden_address((*raw).iova, random_u64());
            (*raw).iova = address;
            Some(Remote { address, key })
        }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Whoever posted work on the MR kept it until that ended.
        let error = unsafe { bindings::rgni_ib_dereg_mr(self.as_raw()) };
        if error != 0 {
            pr_err!("destroying a memory region failed with error {}\n", error);
        }
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_mr)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_has_the_same_index_and_another_tag() {
        for random in (0..512).map(|it| u64::MAX - it) {
            let key = next_key(0x1234_56ff, random);
            assert!(key_index(key) == 0x12_3456 && key != 0x1234_56ff);
        }
    }

    #[test]
    fn an_address_gives_away_only_the_offset() {
        assert_eq!(hidden_address(0xffff_8880_1230_0018, 0), 0x18);
        let highest = hidden_address(0x18, u64::MAX);
        assert!(highest % PAGE_SIZE as u64 == 0x18 && highest >> 62 == 1);
    }
}
