// SPDX-License-Identifier: GPL-2.0

//! Memory regions for fast registration.

use crate::{bindings, device::Pd, error::created};
use core::ptr::{self, NonNull};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rgni_hal::Remote;

/// The part of a key that names the region. The rest is a tag that changes with each use.
pub(crate) fn key_index(key: u32) -> u32 {
    key >> 8
}

/// Dropping a region closes its key.
///
/// # Invariants
///
/// `raw` is a live region in `_pd`, for `pages` pages.
pub(crate) struct Mr {
    raw: NonNull<bindings::ib_mr>,
    pages: u32,
    last_key: u32,
    _pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy a region.
unsafe impl Send for Mr {}

impl Mr {
    pub(crate) fn new(pd: &Arc<Pd>, pages: u32) -> Result<Self> {
        // SAFETY: The domain is live.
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
        // SAFETY: The region is live, and only `bind` changes the field.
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
    /// The region's key must be closed, and the entries be mapped for the region's device.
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
        // SAFETY: The device does not use a closed region. The entries are mapped, and only read.
        unsafe {
            let list = entries.as_ptr().cast_mut();
            let taken =
                bindings::ib_map_mr_sg(raw, list, count, ptr::null_mut(), PAGE_SIZE as c_uint);
            if taken != count || (*raw).length != u64::from(len) {
                return None;
            }
            self.last_key = (*raw).rkey;
            let key = bindings::rgni_ib_inc_rkey(self.last_key);
            bindings::rgni_ib_update_fast_reg_key(raw, key as u8);
            // Peers are not to learn DMA addresses, which on a software device are the
            // kernel's own. Only the offset in the first page has to stay.
            let address = (u64::from(key) << 32) | ((*raw).iova % PAGE_SIZE as u64);
            (*raw).iova = address;
            Some(Remote { address, key })
        }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Whoever posted work on the region kept it until that ended.
        let error = unsafe { bindings::rgni_ib_dereg_mr(self.as_raw()) };
        if error != 0 {
            pr_err!("destroying a memory region failed with error {}\n", error);
        }
    }
}
