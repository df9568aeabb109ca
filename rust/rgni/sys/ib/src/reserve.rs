// SPDX-License-Identifier: GPL-2.0

//! Room that is kept back in the kernel's pool of bounce buffers.

#![forbid(unsafe_code)]

use crate::{
    buffer::{DmaBuffer, DmaDirection},
    device::Device,
};
use kernel::{prelude::*, sync::Arc};

/// A mapping that serves only to be given up. While it is held, so is its device.
pub struct BounceReserve(DmaBuffer);

impl BounceReserve {
    /// False if the device reaches memory directly.
    pub fn is_needed(device: &Arc<Device>) -> Result<bool> {
        let mut probe = DmaBuffer::new(1, None)?;
        probe.give(device, DmaDirection::ToDevice, 0)?;
        Ok(probe.needs_sync())
    }

    /// One of `len` bytes that is not held yet.
    pub fn new(len: u32) -> Result<Self> {
        DmaBuffer::new(len, None).map(Self)
    }

    /// Takes the room, unless it has it through any device. `ENOMEM` if the pool is too full.
    pub fn hold(&mut self, device: &Arc<Device>) -> Result {
        if !self.0.is_mapped() {
            self.0.give(device, DmaDirection::ToDevice, 0)?;
        }
        Ok(())
    }

    /// Leaves the room to other mappings.
    pub fn release(&mut self) {
        self.0.unmap();
    }
}
