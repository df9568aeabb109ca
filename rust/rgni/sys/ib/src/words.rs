// SPDX-License-Identifier: GPL-2.0

//! Memory that peers reach by atomics, and this node's CPUs at the same time.

use crate::{bindings, device::Device, owned::Owned};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use rgni_base::errno::EOPNOTSUPP;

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
/// `entry` holds all of `words`, and is mapped in both directions on `device`.
pub(crate) struct WordsMapping {
    pub(crate) entry: bindings::scatterlist,
    words: Arc<DmaWords>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: The entry only names the words.
unsafe impl Send for WordsMapping {}
// SAFETY: A shared reference only reads the entry.
unsafe impl Sync for WordsMapping {}

impl Drop for WordsMapping {
    fn drop(&mut self) {
        let (device, both) = (self.device.as_raw(), bindings::DMA_BIDIRECTIONAL);
        // SAFETY: By the invariant. A bounce buffer is not copied over words that CPUs are using.
        unsafe { bindings::rgni_ib_dma_unmap_sg_synced(device, &mut self.entry, 1, both) };
    }
}

/// Words that are mapped for a device.
pub struct MappedWords(pub(crate) Owned<WordsMapping>);

impl MappedWords {
    /// Maps them. `EOPNOTSUPP` if a bounce buffer or an incoherent cache would give the device
    /// words of its own, if there is no room for such a buffer, or if they exceed its segments.
    pub fn new(device: &Arc<Device>, words: Arc<DmaWords>) -> Result<Self> {
        if size_of_val(words.all()) > device.max_segment() as usize {
            return Err(EOPNOTSUPP);
        }
        let (raw, both) = (device.as_raw(), bindings::DMA_BIDIRECTIONAL);
        let mut entry = bindings::scatterlist::default();
        // SAFETY: The bytes come from `kmalloc`, and outlive the mapping.
        let segments = unsafe {
            bindings::sg_init_one(
                &mut entry,
                words.first.cast(),
                size_of_val(words.all()) as u32,
            );
            bindings::rgni_ib_dma_map_sg(raw, &mut entry, 1, both, core::ptr::null())
        };
        if segments != 1 {
            return Err(EOPNOTSUPP);
        }
        let mapping = WordsMapping {
            entry,
            words,
            device: device.clone(),
        };
        // SAFETY: The address is mapped on this device.
        if unsafe { bindings::rgni_ib_dma_need_sync(raw, entry.dma_address) } {
            return Err(EOPNOTSUPP);
        }
        Owned::new(mapping).map(Self)
    }

    /// All of them.
    pub fn all(&self) -> &[Atomic<u64>] {
        self.0.words.all()
    }
}
