// SPDX-License-Identifier: GPL-2.0

//! The room that the node keeps back in the pool of bounce buffers.
//!
//! All devices share that pool. If each hal kept its own room, then one would fill with keys what
//! another had just given up for a transfer.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rgni_hal::sizing::SMALL_MAPPING;
use rgni_ib::{BounceReserve, Device};

/// Bounce buffers round each fragment up, and the frames need room too.
const SIZE: u32 = 2 * SMALL_MAPPING.0;

#[pin_data]
pub(crate) struct NodeReserve {
    /// `None` until a device needs it.
    #[pin]
    room: Mutex<Option<BounceReserve>>,
}

impl NodeReserve {
    /// Lockdep compares names by address, so the mutex's must not be copied into other crates.
    #[inline(never)]
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(pin_init!(Self { room <- new_mutex!(None) }), GFP_KERNEL)
    }
}

/// A hal's use of the [`NodeReserve`].
pub(crate) struct ReserveShare {
    reserve: Arc<NodeReserve>,
    device: Arc<Device>,
}

impl ReserveShare {
    /// `None` if the device reaches memory directly.
    pub(crate) fn new(reserve: &Arc<NodeReserve>, device: &Arc<Device>) -> Result<Option<Self>> {
        if !BounceReserve::is_needed(device)? {
            return Ok(None);
        }
        if reserve.room.lock().is_none() {
            // Write-back takes the lock, so nothing is allocated under it.
            let made = BounceReserve::new(SIZE)?;
            reserve.room.lock().get_or_insert(made);
        }
        let (reserve, device) = (reserve.clone(), device.clone());
        Ok(Some(Self { reserve, device }))
    }

    /// Must succeed before a mapping may stay for long. `ENOMEM` if the pool is too full.
    pub(crate) fn hold(&self) -> Result {
        let room = &mut *self.reserve.room.lock();
        room.as_mut().ok_or(ENOMEM)?.hold(&self.device)
    }

    /// Leaves the room to mappings that end by themselves.
    pub(crate) fn release(&self) {
        if let Some(room) = &mut *self.reserve.room.lock() {
            room.release();
        }
    }
}

impl Drop for ReserveShare {
    /// The room may be held through this device, which may be going.
    fn drop(&mut self) {
        self.release();
    }
}
