// SPDX-License-Identifier: GPL-2.0

//! What lies behind the RDMA core's part of a device.

use kernel::prelude::*;
use kernel::sync::{Arc, Mutex};

use crate::bindings::{self, ib_device};
use crate::net::listeners::Listener;
use crate::object::Object;
use crate::{Entry, FastMr, Provider, Table};

// The state lies behind the core's part, so the two sides must agree on its size.
kernel::static_assert!(size_of::<ib_device>() == bindings::RGNI_SIZEOF_IB_DEVICE);

pub(crate) struct DeviceState<P: Provider> {
    /// On its port.
    pub(crate) listener: Listener,
    pub(crate) _receiver: Entry<P::Receiver>,
    pub(crate) provider: P,
    pub(crate) counters: KVec<bindings::rdma_stat_desc>,
    /// By the index in their keys.
    pub(crate) fast_mrs: Arc<Table<FastMr>>,
    /// Guards each QP's note of whether it is alive.
    pub(crate) queries: Pin<KBox<Mutex<()>>>,
}

impl<P: Provider> DeviceState<P> {
    /// # Safety
    ///
    /// `device` is one of `P`, and is not released during `'a`.
    pub(crate) unsafe fn of<'a>(device: *mut ib_device) -> &'a Self {
        // SAFETY: `link::add` installed it, and `link::release` takes it only after the removal.
        unsafe { Object::state(device) }
    }
}
