// SPDX-License-Identifier: GPL-2.0

//! Message buffers, which are mapped for DMA once.

use crate::{bindings, device::Device, quiet};
use core::ops::{Deref, DerefMut};
use kernel::{prelude::*, sync::Arc};

/// Which way mapped bytes move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DmaDirection {
    /// The device reads them.
    ToDevice,
    /// The device writes them.
    FromDevice,
}

impl DmaDirection {
    #[inline]
    pub(crate) fn as_raw(self) -> bindings::dma_data_direction {
        match self {
            Self::ToDevice => bindings::DMA_TO_DEVICE,
            Self::FromDevice => bindings::DMA_FROM_DEVICE,
        }
    }
}

/// # Invariants
///
/// `len` bytes at `address` are a live single mapping in `direction` on `device`.
struct SingleMapping {
    address: u64,
    len: usize,
    direction: bindings::dma_data_direction,
    needs_sync: bool,
    device: Arc<Device>,
}

impl Drop for SingleMapping {
    fn drop(&mut self) {
        let (device, len) = (self.device.as_raw(), self.len);
        // SAFETY: By the invariant.
        unsafe {
            bindings::rgni_ib_dma_unmap_single_synced(device, self.address, len, self.direction)
        };
    }
}

struct BufferState {
    // Dropped before the bytes, all of which it maps.
    mapping: Option<SingleMapping>,
    bytes: KVec<u8>,
}

/// Bytes from `kmalloc`, behind one pointer.
///
/// The buffer is mapped when it is first posted. From then on it holds up the removal of that
/// device, until it is dropped or [unmapped](DmaBuffer::unmap).
///
/// # Invariants
///
/// A device may reach the bytes only while one of this crate's queues owns the value.
pub struct DmaBuffer(KBox<BufferState>);

impl DmaBuffer {
    /// Allocates `len` zeroes, on `node` if that has memory.
    pub fn new(len: u32, node: Option<u32>) -> Result<Self> {
        let (mapping, bytes) = (None, rgni_base::numa::zeroed(len as usize, node)?);
        Ok(Self(KBox::new(BufferState { mapping, bytes }, quiet())?))
    }

    /// Ends the mapping, if there is one. The bytes stay as they are.
    pub fn unmap(&mut self) {
        self.0.mapping = None;
    }

    /// Whether it is mapped for any device.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.0.mapping.is_some()
    }

    /// Maps it now, so that posting it as a receive on `device` cannot fail for want of room.
    #[inline]
    pub fn map_for_receiving(&mut self, device: &Arc<Device>) -> Result {
        self.give(device, DmaDirection::FromDevice, 0).map(drop)
    }

    /// Whether it is mapped through a bounce buffer, or for a device that does not see the caches.
    pub(crate) fn needs_sync(&self) -> bool {
        self.0.mapping.as_ref().is_some_and(|it| it.needs_sync)
    }

    /// The length, without borrowing bytes that a device may be writing.
    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.0.bytes.len() as u32
    }

    /// Hands the first `len` bytes to `device`, and returns their DMA address.
    #[inline]
    pub(crate) fn give(
        &mut self,
        device: &Arc<Device>,
        direction: DmaDirection,
        len: u32,
    ) -> Result<u64> {
        let serves = |it: &SingleMapping| {
            let fits = [direction.as_raw(), bindings::DMA_BIDIRECTIONAL].contains(&it.direction);
            fits && Arc::ptr_eq(&it.device, device)
        };
        let Some(it) = self.0.mapping.as_ref().filter(|it| serves(it)) else {
            return self.map(device, direction);
        };
        if it.needs_sync && len != 0 {
            let (device, len) = (device.as_raw(), it.len.min(len as usize));
            // SAFETY: The bytes lie in the mapping.
            unsafe {
                bindings::rgni_ib_dma_sync_single_for_device(device, it.address, len, it.direction)
            };
        }
        Ok(it.address)
    }

    /// Takes back the first `len` bytes, which the device has written.
    #[inline]
    pub(crate) fn take_back(&mut self, len: u32) {
        if let Some(it) = self.0.mapping.as_ref().filter(|it| it.needs_sync) {
            let (device, len) = (it.device.as_raw(), it.len.min(len as usize));
            // SAFETY: The bytes lie in the mapping.
            unsafe {
                bindings::rgni_ib_dma_sync_single_for_cpu(device, it.address, len, it.direction)
            };
        }
    }

    /// A buffer that turns out to serve both directions is mapped for both.
    #[cold]
    fn map(&mut self, device: &Arc<Device>, direction: DmaDirection) -> Result<u64> {
        let direction = match self.0.mapping.take() {
            Some(old) if Arc::ptr_eq(&old.device, device) => bindings::DMA_BIDIRECTIONAL,
            _ => direction.as_raw(),
        };
        let (raw, len, mut address) = (device.as_raw(), self.0.bytes.len(), 0);
        if len == 0 {
            return Err(EINVAL);
        }
        let bytes = self.0.bytes.as_mut_ptr().cast();
        // SAFETY: The bytes come from `kmalloc`, and outlive the mapping.
        if unsafe { bindings::rgni_ib_dma_map_single(raw, bytes, len, direction, &mut address) }
            != 0
        {
            return Err(ENOMEM);
        }
        self.0.mapping = Some(SingleMapping {
            address,
            len,
            direction,
            // SAFETY: The address is mapped on this device.
            needs_sync: unsafe { bindings::rgni_ib_dma_need_sync(raw, address) },
            device: device.clone(),
        });
        Ok(address)
    }
}

impl Deref for DmaBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl DerefMut for DmaBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.bytes
    }
}
