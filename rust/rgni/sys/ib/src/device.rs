// SPDX-License-Identifier: GPL-2.0

//! Verbs devices and PDs.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::{bindings, created, quirks::Quirks};
use core::{fmt, net::Ipv6Addr, ptr::NonNull};
use kernel::{error::to_result, page::PAGE_SIZE, prelude::*, sync::Arc};
use rgni_base::{waker::Waker, workqueue::WorkQueue};

/// One of a device's limits, which have a sign in some kernels.
fn most(limit: impl TryInto<u32>) -> u32 {
    limit.try_into().unwrap_or(0)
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

/// What a device says that its atomics are atomic against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtomicCap {
    /// It has none.
    None,
    /// Its own other atomics.
    Hca,
    /// Those of the CPUs too.
    Global,
}

/// The largest of `sizes`, a bit for each, into which a page of the CPU's divides.
fn fitting_page_size(sizes: u64, cpu_page: usize) -> Option<u32> {
    let fitting = sizes & ((cpu_page as u64) << 1).wrapping_sub(1);
    1u32.checked_shl(fitting.checked_ilog2()?)
}

/// The fields of `struct ib_device_attr`, under their own names.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct DeviceAttr {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_send_sge: u32,
    pub max_sge_rd: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_ah: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_qp_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_fast_reg_page_list_len: u32,
    pub mem_mgt_extensions: bool,
    pub atomic_cap: AtomicCap,
}

/// The fields of `struct ib_port_attr`.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct PortAttr {
    pub active: bool,
    pub active_mtu: Option<Mtu>,
    pub max_mtu: Option<Mtu>,
    pub lid: u32,
    pub gid_tbl_len: i32,
    pub pkey_tbl_len: u16,
    /// Zero if it is unknown.
    pub rate_mbps: u32,
}

/// Wakes the removal of a device when it is dropped.
pub(crate) struct ReleaseNotice(pub(crate) Arc<Waker>);

impl Drop for ReleaseNotice {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// A verbs device. Its removal waits until the last reference is dropped.
///
/// # Invariants
///
/// `raw` is registered for as long as the value exists.
pub struct Device {
    raw: NonNull<bindings::ib_device>,
    software: bool,
    quirks: Quirks,
    /// Where QPs are destroyed if that may take long.
    pub(crate) disposal: Arc<WorkQueue>,
    // Dropped last.
    _notice: ReleaseNotice,
}

// SAFETY: Any thread may use a verbs device.
unsafe impl Send for Device {}
// SAFETY: Several may do so at once.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// `raw` must stay registered until `notice` has been dropped.
    pub(crate) unsafe fn new(
        raw: NonNull<bindings::ib_device>,
        disposal: Arc<WorkQueue>,
        notice: ReleaseNotice,
    ) -> Self {
        Self {
            raw,
            // SAFETY: The device is registered.
            software: unsafe { bindings::rgni_ib_uses_virt_dma(raw.as_ptr()) },
            // SAFETY: The device is registered.
            quirks: Quirks::of(unsafe { bindings::rgni_ib_driver_id(raw.as_ptr()) }),
            disposal,
            _notice: notice,
        }
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_device {
        self.raw.as_ptr()
    }

    /// The RDMA core's number for it.
    pub fn index(&self) -> u32 {
        // SAFETY: The device is registered, and the field is constant.
        unsafe { (*self.as_raw()).index }
    }

    /// Its present name.
    pub fn name(&self) -> DeviceName {
        // SAFETY: The device is registered. A concurrent rename can only garble the copy.
        DeviceName(unsafe { (&raw const (*self.as_raw()).name).read_volatile() })
    }

    /// Those of its driver.
    #[inline]
    pub fn quirks(&self) -> &Quirks {
        &self.quirks
    }

    /// The size of the pages in its MRs. irdma takes one that it does not know for 4 KiB.
    pub(crate) fn mr_page_size(&self) -> Option<u32> {
        // SAFETY: The device is registered, and its attributes were set before that.
        fitting_page_size(unsafe { (*self.as_raw()).attrs.page_size_cap }, PAGE_SIZE)
    }

    /// How many of those make a page of the CPU's. `None` if all are larger.
    pub fn mr_pages_per_page(&self) -> Option<u32> {
        (PAGE_SIZE as u32).checked_div(self.mr_page_size()?)
    }

    /// Its limits.
    pub fn attr(&self) -> DeviceAttr {
        // SAFETY: The device is registered, and its attributes were set before that.
        let raw = unsafe { &(*self.as_raw()).attrs };
        let extensions = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
        DeviceAttr {
            max_qp: most(raw.max_qp),
            max_qp_wr: most(raw.max_qp_wr),
            max_send_sge: most(raw.max_send_sge),
            max_sge_rd: most(raw.max_sge_rd),
            max_cqe: most(raw.max_cqe),
            max_mr: most(raw.max_mr),
            max_ah: most(raw.max_ah),
            max_srq: most(raw.max_srq),
            max_srq_wr: most(raw.max_srq_wr),
            max_qp_rd_atom: most(raw.max_qp_rd_atom),
            max_qp_init_rd_atom: most(raw.max_qp_init_rd_atom),
            max_fast_reg_page_list_len: raw.max_fast_reg_page_list_len,
            mem_mgt_extensions: raw.device_cap_flags & extensions != 0,
            atomic_cap: match raw.atomic_cap {
                bindings::IB_ATOMIC_HCA => AtomicCap::Hca,
                bindings::IB_ATOMIC_GLOB => AtomicCap::Global,
                _ => AtomicCap::None,
            },
        }
    }

    /// Its NUMA node. A software device has none.
    pub fn numa_node(&self) -> Option<u32> {
        // SAFETY: The device is registered.
        let node = unsafe { bindings::rgni_ibdev_to_node(self.as_raw()) };
        node.try_into().ok()
    }

    /// The NUMA node of the network adapter under a port.
    pub fn netdev_numa_node(&self, port: u32) -> Option<u32> {
        // SAFETY: The device is registered, and the callee checks the port.
        let node = unsafe { bindings::rgni_ib_port_netdev_to_node(self.as_raw(), port) };
        node.try_into().ok()
    }

    pub(crate) fn completion_vectors(&self) -> u32 {
        // SAFETY: The device is registered, and the field is constant.
        most(unsafe { (*self.as_raw()).num_comp_vectors }).max(1)
    }

    /// The online CPUs, nearest first. Drivers give their completion vectors to them in this order.
    pub fn cpus(&self) -> impl Iterator<Item = u32> + '_ {
        // SAFETY: It has no requirements.
        let count = unsafe { bindings::rgni_online_cpu_count() };
        // SAFETY: The device is registered, and any index wraps around.
        (0..count).map(|index| unsafe { bindings::rgni_ibdev_nth_cpu(self.as_raw(), index) })
    }

    /// The completion vector that interrupts `cpu`, if the device has enough of them.
    pub fn vector_of(&self, cpu: u32) -> u32 {
        let rank = self.cpus().position(|it| it == cpu);
        rank.unwrap_or(0) as u32 % self.completion_vectors()
    }

    /// Whether the CPU does the device's work, so that it has no DMA.
    #[inline]
    pub fn is_software(&self) -> bool {
        self.software
    }

    /// The most requests that one piece of work becomes.
    ///
    /// Where [`Quirks::repeats_registrations`], each registration follows an invalidation of the
    /// MR's last key. That waits for all earlier work, so nothing is left to retransmit.
    #[inline]
    pub fn requests_per_work(&self) -> u32 {
        1 + u32::from(self.quirks.repeats_registrations)
    }

    pub(crate) fn max_segment(&self) -> u32 {
        // SAFETY: The device is registered.
        unsafe { bindings::rgni_ib_dma_max_seg_size(self.as_raw()) }
    }

    /// The numbers of its ports.
    pub fn ports(&self) -> core::ops::RangeInclusive<u32> {
        // SAFETY: The device is registered, and the field is constant.
        1..=unsafe { (*self.as_raw()).phys_port_cnt }
    }

    fn has_port(&self, port: u32) -> bool {
        self.ports().contains(&port)
    }

    /// Whether the port speaks RoCE.
    pub fn is_roce(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_protocol_roce(self.as_raw(), port) }
    }

    /// Whether the port's paths come from a subnet administrator.
    pub fn has_administrator(&self, port: u32) -> bool {
        #[cfg(rgni_kunit)]
        if crate::testing::AsInfiniBand::is_on() {
            return true;
        }
        !self.is_roce(port)
    }

    /// Whether the port speaks iWARP.
    pub fn is_iwarp(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_protocol_iwarp(self.as_raw(), port) }
    }

    /// Whether the port has a QP1.
    pub fn has_gsi(&self, port: u32) -> bool {
        // SAFETY: The device is registered and has the port.
        self.has_port(port) && unsafe { bindings::rgni_rdma_cap_ib_cm(self.as_raw(), port) }
    }

    /// Whether the port is active, by the RDMA core's cache.
    pub fn is_active(&self, port: u32) -> bool {
        let mut state = bindings::IB_PORT_DOWN;
        // SAFETY: The device is registered. A bad port leaves `state` as it is.
        unsafe { bindings::ib_get_cached_port_state(self.as_raw(), port, &mut state) };
        state == bindings::IB_PORT_ACTIVE
    }

    /// Asks the driver about a port. Some take the RTNL to answer.
    pub fn query_port(&self, port: u32) -> Result<PortAttr> {
        let mut raw = bindings::ib_port_attr::default();
        // SAFETY: The device is registered, and the callee checks the port.
        to_result(unsafe { bindings::ib_query_port(self.as_raw(), port, &mut raw) })?;
        let mut speed = bindings::ib_port_speed_info::default();
        // SAFETY: Both are valid. After a failure the rate is still zero.
        unsafe { bindings::ib_port_attr_to_speed_info(&mut raw, &mut speed) };
        Ok(PortAttr {
            active: raw.state == bindings::IB_PORT_ACTIVE,
            active_mtu: Mtu::from_raw(raw.active_mtu),
            max_mtu: Mtu::from_raw(raw.max_mtu),
            lid: raw.lid,
            gid_tbl_len: raw.gid_tbl_len,
            pkey_tbl_len: raw.pkey_tbl_len,
            rate_mbps: most(speed.rate).saturating_mul(100),
        })
    }

    /// An entry of the port's GID table.
    pub fn gid(&self, port: u32, index: i32) -> Result<Ipv6Addr> {
        let mut gid = bindings::ib_gid::default();
        // SAFETY: The device is registered, and the callee checks the port and the index.
        to_result(unsafe { bindings::rdma_query_gid(self.as_raw(), port, index, &mut gid) })?;
        // SAFETY: Any GID is sixteen bytes.
        Ok(Ipv6Addr::from(unsafe { gid.raw }))
    }

    /// An entry of the port's P_Key table, if it is valid.
    pub fn pkey(&self, port: u32, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: The device is registered, and the callee checks the port and the index.
        unsafe { bindings::ib_get_cached_pkey(self.as_raw(), port, index.into(), &mut pkey) };
        (pkey & 0x7fff != 0).then_some(pkey)
    }

    /// Where the port's table has this partition, as a full member if it can.
    pub fn pkey_index(&self, port: u32, pkey: u16) -> Result<u16> {
        let mut index = 0;
        // SAFETY: The device is registered, and the callee checks the port.
        to_result(unsafe { bindings::ib_find_cached_pkey(self.as_raw(), port, pkey, &mut index) })?;
        Ok(index)
    }
}

/// A path MTU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(pub(crate) bindings::ib_mtu);

impl Mtu {
    const ALL: core::ops::RangeInclusive<bindings::ib_mtu> =
        bindings::IB_MTU_256..=bindings::IB_MTU_4096;

    pub(crate) fn from_raw(raw: bindings::ib_mtu) -> Option<Self> {
        Self::ALL.contains(&raw).then_some(Self(raw))
    }

    /// `None` unless `bytes` is a power of two from 256 to 4096.
    pub fn from_bytes(bytes: u16) -> Option<Self> {
        Self::ALL.map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// Its size.
    pub fn bytes(self) -> u16 {
        128 << self.0
    }
}

/// A PD. It has no global remote key.
///
/// # Invariants
///
/// `raw` is a live PD of `device`.
pub struct Pd {
    raw: NonNull<bindings::ib_pd>,
    device: Arc<Device>,
}

// SAFETY: Any thread may use and free a PD.
unsafe impl Send for Pd {}
// SAFETY: Several may use it at once.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates one.
    pub fn new(device: Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: The device is registered.
        let raw = created(unsafe { bindings::rgni_ib_alloc_pd(device.as_raw()) })?;
        Ok(Arc::new(Self { raw, device }, GFP_KERNEL)?)
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_pd {
        self.raw.as_ptr()
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The local key for DMA addresses.
    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: The PD is live, and the field is constant.
        unsafe { (*self.raw.as_ptr()).local_dma_lkey }
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: Every object in the PD holds a reference to it, so none is left.
        unsafe { bindings::rgni_ib_dealloc_pd(self.as_raw()) };
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_device)]
mod tests {
    use super::*;

    #[test]
    fn an_mr_has_the_largest_pages_that_both_sides_know() {
        let irdma = (1 << 12) | (1 << 21) | (1 << 30);
        assert_eq!(fitting_page_size(irdma, 1 << 16), Some(1 << 12));
        assert_eq!(fitting_page_size(!0xfff, 1 << 16), Some(1 << 16));
        assert_eq!(fitting_page_size(!0xffff, 1 << 12), None);
    }
}
