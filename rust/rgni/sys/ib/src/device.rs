// SPDX-License-Identifier: GPL-2.0

//! Verbs devices and PDs.

use crate::{bindings, error::created};
use core::{fmt, ptr::NonNull};
use kernel::{
    error::to_result,
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    workqueue::Queue,
};
use rgni_hal::Atomicity;
use rgni_mad::Place;

/// One of a device's limits, which have a sign in some kernels.
pub(crate) fn most(limit: impl TryInto<u32>) -> u32 {
    limit.try_into().unwrap_or(0)
}

/// Tells registered devices apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceKey(pub(crate) usize);

impl DeviceKey {
    pub(crate) fn of(device: *const bindings::ib_device) -> Self {
        Self(device as usize)
    }
}

/// Tells ports apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PortKey {
    pub(crate) device: DeviceKey,
    pub(crate) number: u32,
}

/// A device's name, such as `mlx5_0`.
#[derive(Clone, Copy)]
pub struct DeviceName([u8; 64]);

impl DeviceName {
    /// Its bytes, without the NUL.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.as_bytes().iter()).try_for_each(|&byte| write!(f, "{}", char::from(byte)))
    }
}

/// A device, from the client's `add` callback to its `remove` callback.
///
/// # Invariants
///
/// `raw` is registered, and `disposal` is a live workqueue, until [`Device::retire`] returns.
#[pin_data]
pub(crate) struct Device {
    raw: NonNull<bindings::ib_device>,
    disposal: NonNull<kernel::bindings::workqueue_struct>,
    /// The number of [`DeviceRef`]s.
    #[pin]
    users: Mutex<usize>,
    #[pin]
    unused: CondVar,
}

// SAFETY: Any thread may use a verbs device and a workqueue.
unsafe impl Send for Device {}
// SAFETY: Several may do so at once.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// `raw` must stay registered until the caller has called [`Device::retire`].
    pub(crate) unsafe fn new(raw: NonNull<bindings::ib_device>) -> Result<Arc<Self>> {
        // SAFETY: The name is a C string, and is copied.
        let queue =
            unsafe { bindings::rgni_alloc_unbound_workqueue(c"rgni_dispose".as_char_ptr()) };
        let disposal = created(queue)?.cast();
        let device = pin_init!(Self {
            raw,
            disposal,
            users <- new_mutex!(0),
            unused <- new_condvar!(),
        });
        Arc::pin_init(device, GFP_KERNEL).inspect_err(|_| {
            // SAFETY: Nothing else knows the queue.
            unsafe { kernel::bindings::destroy_workqueue(disposal.as_ptr()) }
        })
    }

    pub(crate) fn key(&self) -> DeviceKey {
        DeviceKey::of(self.raw.as_ptr())
    }

    /// Waits until nothing stands on the device.
    ///
    /// # Safety
    ///
    /// Call it once, after the last [`DeviceRef::new`].
    pub(crate) unsafe fn retire(&self) {
        let mut users = self.users.lock();
        while *users != 0 {
            self.unused.wait(&mut users);
        }
        drop(users);
        // SAFETY: Only a `DeviceRef` reaches the queue, and there will be none again.
        unsafe { kernel::bindings::destroy_workqueue(self.disposal.as_ptr()) };
    }
}

/// Holds up the removal of a device.
///
/// # Invariants
///
/// The value counts in [`Device::users`], so the device has not been retired.
pub(crate) struct DeviceRef(Arc<Device>);

impl DeviceRef {
    /// # Safety
    ///
    /// [`Device::retire`] must not have been called.
    pub(crate) unsafe fn new(device: &Arc<Device>) -> Self {
        *device.users.lock() += 1;
        Self(device.clone())
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_device {
        self.0.raw.as_ptr()
    }

    pub(crate) fn key(&self) -> DeviceKey {
        self.0.key()
    }

    /// Where objects are destroyed if that may take long.
    pub(crate) fn disposal(&self) -> &Queue {
        // SAFETY: By the invariants the queue outlives `self`.
        unsafe { Queue::from_raw(self.0.disposal.as_ptr()) }
    }

    pub(crate) fn attributes(&self) -> &bindings::ib_device_attr {
        // SAFETY: The device is registered, and its attributes were set before that.
        unsafe { &(*self.as_raw()).attrs }
    }

    pub(crate) fn name(&self) -> DeviceName {
        // SAFETY: The device is registered. A concurrent rename can only garble the copy.
        DeviceName(unsafe { (&raw const (*self.as_raw()).name).read_volatile() })
    }

    pub(crate) fn place(&self, port: u32) -> Place {
        // SAFETY: The device is registered, and the field is constant.
        let device = unsafe { (*self.as_raw()).index };
        Place { device, port }
    }

    pub(crate) fn atomicity(&self) -> Atomicity {
        // SAFETY: The device is registered, and the field is constant.
        let driver = unsafe { bindings::rgni_ib_driver_id(self.as_raw()) };
        match self.attributes().atomic_cap {
            // It has atomics for user space, and refuses them on a kernel QP.
            _ if driver == bindings::RDMA_DRIVER_MLX5 => Atomicity::None,
            bindings::IB_ATOMIC_HCA => Atomicity::Device,
            bindings::IB_ATOMIC_GLOB => Atomicity::Global,
            _ => Atomicity::None,
        }
    }

    pub(crate) fn numa_node(&self) -> i32 {
        // SAFETY: The device is registered.
        unsafe { bindings::rgni_ibdev_to_node(self.as_raw()) }
    }

    pub(crate) fn completion_vectors(&self) -> u32 {
        // SAFETY: The device is registered, and the field is constant.
        let vectors = unsafe { (*self.as_raw()).num_comp_vectors };
        vectors.max(1).unsigned_abs()
    }

    /// Whether the CPU does the device's work.
    pub(crate) fn is_software(&self) -> bool {
        // SAFETY: The device is registered.
        unsafe { bindings::rgni_ib_uses_virt_dma(self.as_raw()) }
    }

    /// Whether each registration follows an invalidation of the MR's last key.
    ///
    /// A retransmission on rxe runs every registration behind it again, which fails the queue
    /// QP or reopens a closed key. An invalidation waits for all earlier work, so nothing is
    /// left to retransmit.
    pub(crate) fn fences_registrations(&self) -> bool {
        self.is_software()
    }

    /// The most requests that one piece of work becomes.
    pub(crate) fn requests_per_work(&self) -> u32 {
        1 + u32::from(self.fences_registrations())
    }

    pub(crate) fn max_segment(&self) -> u32 {
        // SAFETY: The device is registered.
        unsafe { bindings::rgni_ib_dma_max_seg_size(self.as_raw()) }
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = u32> {
        // SAFETY: The device is registered, and the field is constant.
        1..=unsafe { (*self.as_raw()).phys_port_cnt }
    }

    fn has_port(&self, port: u32) -> bool {
        self.ports().any(|number| number == port)
    }

    pub(crate) fn is_roce(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_protocol_roce(self.as_raw(), port) }
    }

    pub(crate) fn is_iwarp(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_protocol_iwarp(self.as_raw(), port) }
    }

    /// Where the port's table has this partition, as a full member if it can.
    pub(crate) fn pkey_index(&self, port: u32, pkey: u16) -> Result<u16> {
        let mut index = 0;
        // SAFETY: The device is registered, and the callee checks the port.
        to_result(unsafe { bindings::ib_find_cached_pkey(self.as_raw(), port, pkey, &mut index) })?;
        Ok(index)
    }

    /// Whether the port has a QP1.
    pub(crate) fn has_datagrams(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_cap_ib_cm(self.as_raw(), port) }
    }

    pub(crate) fn is_active(&self, port: u32) -> bool {
        let mut state = bindings::IB_PORT_DOWN;
        // SAFETY: The device is registered. A bad port leaves `state` as it is.
        unsafe { bindings::ib_get_cached_port_state(self.as_raw(), port, &mut state) };
        state == bindings::IB_PORT_ACTIVE
    }

    /// Some drivers take the RTNL to answer.
    pub(crate) fn query_port(&self, port: u32) -> Result<bindings::ib_port_attr> {
        let mut attributes = bindings::ib_port_attr::default();
        // SAFETY: The device is registered, and the callee checks the port.
        to_result(unsafe { bindings::ib_query_port(self.as_raw(), port, &mut attributes) })?;
        Ok(attributes)
    }
}

impl Drop for DeviceRef {
    fn drop(&mut self) {
        *self.0.users.lock() -= 1;
        self.0.unused.notify_all();
    }
}

/// A path MTU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mtu(bindings::ib_mtu);

impl Mtu {
    const ALL: core::ops::RangeInclusive<bindings::ib_mtu> =
        bindings::IB_MTU_256..=bindings::IB_MTU_4096;

    pub(crate) fn from_raw(raw: bindings::ib_mtu) -> Option<Self> {
        Self::ALL.contains(&raw).then_some(Self(raw))
    }

    pub(crate) fn from_bytes(bytes: u16) -> Option<Self> {
        Self::ALL.map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    pub(crate) fn as_raw(self) -> bindings::ib_mtu {
        self.0
    }

    pub(crate) fn bytes(self) -> u16 {
        128 << self.0
    }
}

/// A PD. It has no global remote key.
///
/// # Invariants
///
/// `raw` is a live PD of `device`.
pub(crate) struct Pd {
    raw: NonNull<bindings::ib_pd>,
    device: DeviceRef,
}

// SAFETY: Any thread may use and free a PD.
unsafe impl Send for Pd {}
// SAFETY: Several may use it at once.
unsafe impl Sync for Pd {}

impl Pd {
    pub(crate) fn new(device: DeviceRef) -> Result<Arc<Self>> {
        // SAFETY: The device is registered.
        let raw = created(unsafe { bindings::rgni_ib_alloc_pd(device.as_raw()) })?;
        Ok(Arc::new(Self { raw, device }, GFP_KERNEL)?)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.raw.as_ptr()
    }

    pub(crate) fn device(&self) -> &DeviceRef {
        &self.device
    }

    /// The local key for DMA addresses.
    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: The PD is live, and the field is constant.
        unsafe { (*self.as_raw()).local_dma_lkey }
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: Every object in the PD holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_dealloc_pd(self.as_raw()) };
    }
}
