// SPDX-License-Identifier: GPL-2.0

//! Memory that peers reach by atomics, and this node's CPUs at the same time.

use crate::{bindings, device::Pd, error::OpenError};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Atomic, Arc},
};

/// Words from `kmalloc`, which start as zero.
///
/// # Invariants
///
/// `memory` has at least `count` words, and is only reached as atomics or by a device.
pub struct DmaWords {
    memory: KVec<u64>,
    first: *mut u64,
    count: usize,
}

// SAFETY: The pointer is to memory that the value owns.
unsafe impl Send for DmaWords {}
// SAFETY: By the invariant, all access is atomic.
unsafe impl Sync for DmaWords {}

impl DmaWords {
    /// The most that there can be: one DMA SGE on any device.
    pub const LIMIT: u32 = 8192;

    /// Allocates 1 to [`DmaWords::LIMIT`] words.
    pub fn new(count: u32, node: Option<u32>) -> Result<Arc<Self>> {
        if !(1..=Self::LIMIT).contains(&count) {
            return Err(EINVAL);
        }
        let count = count as usize;
        // Whole pages share no cache line with anything else.
        let room = count.next_power_of_two().max(PAGE_SIZE / size_of::<u64>());
        let mut memory = rgni_base::numa::zeroed(room, node)?;
        let first = memory.as_mut_ptr();
        let words = Self {
            memory,
            first,
            count,
        };
        Ok(Arc::new(words, GFP_KERNEL)?)
    }

    /// All of them.
    pub fn all(&self) -> &[Atomic<u64>] {
        // SAFETY: By the invariant. `Atomic<u64>` has the layout of a `u64` that is aligned to
        // its size, which a `kmalloc` of a power of two is.
        unsafe { core::slice::from_raw_parts(self.first.cast(), self.count.min(self.memory.len())) }
    }
}

/// # Invariants
///
/// `entry` holds all of `words`, and is mapped in both directions on the device of `pd`.
pub(crate) struct MappedWords {
    entry: KBox<bindings::scatterlist>,
    words: Arc<DmaWords>,
    pd: Arc<Pd>,
}

// SAFETY: The entry only names the words.
unsafe impl Send for MappedWords {}

impl MappedWords {
    pub(crate) fn new(pd: &Arc<Pd>, words: Arc<DmaWords>) -> Result<Self, OpenError> {
        let (device, both) = (pd.device().as_raw(), bindings::DMA_BIDIRECTIONAL);
        let mut entry = KBox::new(bindings::scatterlist::default(), GFP_KERNEL)?;
        let len = size_of_val(words.all()) as u32;
        // SAFETY: The bytes come from `kmalloc`, and outlive the mapping.
        let sges = unsafe {
            bindings::sg_init_one(&mut *entry, words.first.cast(), len);
            bindings::rgni_ib_dma_map_sg(device, &mut *entry, 1, both, core::ptr::null())
        };
        if sges != 1 {
            return Err(OpenError::Failed(ENOMEM));
        }
        let (address, pd) = (entry.dma_address, pd.clone());
        let mapped = Self { entry, words, pd };
        // A bounce buffer or an incoherent cache would give the device words of its own.
        // SAFETY: A device that is not software has a DMA device, on which the address is mapped.
        let incoherent = || unsafe { bindings::rgni_dma_need_sync(device, address) };
        if !mapped.pd.device().is_software() && incoherent() {
            return Err(OpenError::Unsupported("the coherent DMA that atomics need"));
        }
        Ok(mapped)
    }

    pub(crate) fn all(&self) -> &[Atomic<u64>] {
        self.words.all()
    }

    pub(crate) fn entries(&self) -> &[bindings::scatterlist] {
        core::slice::from_ref(&self.entry)
    }
}

impl Drop for MappedWords {
    fn drop(&mut self) {
        let (device, both) = (self.pd.device().as_raw(), bindings::DMA_BIDIRECTIONAL);
        // SAFETY: By the invariant.
        unsafe {
            bindings::rgni_ib_dma_unmap_sg(device, &mut *self.entry, 1, both, core::ptr::null())
        };
    }
}
