// SPDX-License-Identifier: GPL-2.0

//! Room that is kept back in the kernel's pool of bounce buffers.

#![forbid(unsafe_code)]

use crate::{
    buffer::{DmaBuffer, DmaDirection},
    device::Device,
};
use kernel::{prelude::*, sync::Arc};

/// A mapping that serves only to be given up.
pub struct BounceReserve {
    buffer: DmaBuffer,
    device: Arc<Device>,
}

impl BounceReserve {
    /// One of `len` bytes that is not held yet. `None` if the device reaches memory directly.
    pub fn new(device: &Arc<Device>, len: u32) -> Result<Option<Self>> {
        let mut probe = DmaBuffer::new(1, None)?;
        probe.give(device, DmaDirection::ToDevice, 0)?;
        if !probe.needs_sync() {
            return Ok(None);
        }
        Ok(Some(Self {
            buffer: DmaBuffer::new(len, None)?,
            device: device.clone(),
        }))
    }

    /// Takes the room, unless it has it. `ENOMEM` if the pool is too full.
    pub fn hold(&mut self) -> Result {
        (self.buffer.give(&self.device, DmaDirection::ToDevice, 0)).map(drop)
    }

    /// Leaves the room to other mappings.
    pub fn release(&mut self) {
        self.buffer.unmap();
    }
}
