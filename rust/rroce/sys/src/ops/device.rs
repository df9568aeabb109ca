// SPDX-License-Identifier: GPL-2.0

//! What a device and its port say of themselves.

use kernel::prelude::*;
use kernel::types::ScopeGuard;
use rgni_base::errno::EOPNOTSUPP;

use super::objects::{provider, require, status};
use crate::bindings::{self, ib_device, ib_udata, rdma_hw_stats};
use crate::device::DeviceState;
use crate::net::listeners::Listener;
use crate::{NetDevice, Provider};

/// How long the core may show counters that it has read before.
const COUNTERS_LAST_MS: c_ulong = 0;

pub(super) unsafe extern "C" fn query<P: Provider>(
    device: *mut ib_device,
    to: *mut bindings::ib_device_attr,
    _: *mut ib_udata,
) -> c_int {
    /// The limits have a sign in some kernels.
    fn int<T: TryFrom<u32> + Default>(limit: u32) -> T {
        T::try_from(limit.min(c_int::MAX as u32)).unwrap_or_default()
    }
    let (attr, reads) = (P::ATTR, u32::from(P::ATTR.max_qp_rd_atom));
    let attributes = bindings::ib_device_attr {
        // SAFETY: By the core's contract.
        sys_image_guid: unsafe { (*device).node_guid },
        vendor_id: attr.vendor_id,
        max_mr_size: u64::MAX,
        // From 4 KiB, whatever the CPU's pages are.
        page_size_cap: 0xffff_f000,
        device_cap_flags: attr.caps.iter().fold(0, |flags, cap| flags | *cap as u64),
        kernel_cap_flags: (bindings::IBK_ALLOW_USER_UNREG | bindings::IBK_LOCAL_DMA_LKEY).into(),
        atomic_cap: bindings::IB_ATOMIC_GLOB,
        max_pd: int(attr.max_pd),
        max_qp: int(attr.max_qp),
        max_qp_wr: int(attr.max_qp_wr),
        max_send_sge: int(attr.max_sge),
        max_recv_sge: int(attr.max_sge),
        max_sge_rd: int(attr.max_sge),
        max_qp_rd_atom: int(reads),
        max_qp_init_rd_atom: int(reads),
        max_res_rd_atom: int(attr.max_qp.saturating_mul(reads)),
        max_cq: int(attr.max_cq),
        max_cqe: int(attr.max_cqe),
        max_srq: int(attr.max_srq),
        max_srq_wr: int(attr.max_qp_wr),
        max_srq_sge: int(attr.max_sge),
        max_mr: int(attr.max_mr),
        max_mw: int(attr.max_mr),
        max_fast_reg_page_list_len: attr.max_fast_reg_page_list_len,
        max_ah: int(attr.max_ah),
        max_mcast_grp: int(attr.max_mcast_grp),
        max_mcast_qp_attach: int(attr.max_mcast_qp_attach),
        max_total_mcast_qp_attach: int(attr.max_total_mcast_qp_attach),
        max_pkeys: 1,
        local_ca_ack_delay: attr.local_ca_ack_delay,
        ..Default::default()
    };
    // SAFETY: By the core's contract.
    unsafe { to.write(attributes) };
    0
}

pub(super) unsafe extern "C" fn modify(
    device: *mut ib_device,
    mask: c_int,
    wanted: *mut bindings::ib_device_modify,
) -> c_int {
    status(|| {
        require(
            mask == bindings::IB_DEVICE_MODIFY_NODE_DESC as c_int,
            EOPNOTSUPP,
        )?;
        // SAFETY: By the core's contract. Readers take the text without a lock, as for any driver.
        unsafe { (&raw mut (*device).node_desc).write_volatile((*wanted).node_desc) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn add_gid<P: Provider>(
    gid: *const bindings::ib_gid_attr,
    context: *mut *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: By the core's contract, which holds the GID's network device, and deletes all
        // GIDs before the device's end. `delete_gid` gets the context.
        unsafe {
            let on = NetDevice::from_raw((*gid).ndev).ok_or(ENODEV)?;
            let listener = DeviceState::<P>::of((*gid).device).listener.also(on)?;
            context.write(KBox::into_raw(KBox::new(listener, GFP_KERNEL)?).cast());
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn delete_gid(
    _: *const bindings::ib_gid_attr,
    context: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core calls this once for each `add_gid` that has succeeded, with its context.
    drop(unsafe { KBox::from_raw(context.read().cast::<Listener>()) });
    0
}

pub(super) unsafe extern "C" fn query_port<P: Provider>(
    device: *mut ib_device,
    number: u32,
    to: *mut bindings::ib_port_attr,
) -> c_int {
    status(|| {
        // SAFETY: By the core's contract. The reference to the port is ours until the guard drops.
        let (port, _put, to) = unsafe {
            let port = bindings::ib_device_get_netdev(device, number);
            let put = ScopeGuard::new(move || bindings::rgni_dev_put(port));
            (NetDevice::from_raw(port).ok_or(ENODEV)?, put, &mut *to)
        };
        to.state = port.port_state();
        to.phys_state = match to.state {
            bindings::IB_PORT_ACTIVE => bindings::IB_PORT_PHYS_STATE_LINK_UP,
            _ if port.is_running() => bindings::IB_PORT_PHYS_STATE_POLLING,
            _ => bindings::IB_PORT_PHYS_STATE_DISABLED,
        } as u8;
        (to.max_mtu, to.active_mtu) = (P::ATTR.max_mtu as u32, P::active_mtu(port.mtu()) as u32);
        (to.gid_tbl_len, to.pkey_tbl_len, to.max_vl_num) = (P::ATTR.gid_tbl_len.into(), 1, 1);
        (to.port_cap_flags, to.max_msg_sz) = (bindings::IB_UVERBS_PCF_CM_SUP, P::ATTR.max_msg_sz);
        to.set_ip_gids(1);
        // SAFETY: By the core's contract, and no lock is held.
        kernel::error::to_result(unsafe {
            bindings::ib_get_eth_speed(device, number, &mut to.active_speed, &mut to.active_width)
        })
    })
}

pub(super) unsafe extern "C" fn describe_port<P: Provider>(
    _: *mut ib_device,
    _: u32,
    to: *mut bindings::ib_port_immutable,
) -> c_int {
    let port = bindings::ib_port_immutable {
        pkey_tbl_len: 1,
        gid_tbl_len: P::ATTR.gid_tbl_len.into(),
        core_cap_flags: bindings::RGNI_PORT_ROCE_V2,
        max_mad_size: bindings::IB_MGMT_MAD_SIZE,
    };
    // SAFETY: By the core's contract.
    unsafe { to.write(port) };
    0
}

pub(super) extern "C" fn link_layer(_: *mut ib_device, _: u32) -> bindings::rdma_link_layer {
    bindings::IB_LINK_LAYER_ETHERNET
}

pub(super) unsafe extern "C" fn query_pkey<P: Provider>(
    _: *mut ib_device,
    _: u32,
    index: u16,
    to: *mut u16,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| require(index == 0, EINVAL).map(|()| unsafe { to.write(P::ATTR.pkey) }))
}

pub(super) unsafe extern "C" fn describe_counters<P: Provider>(
    device: *mut ib_device,
    _: u32,
) -> *mut rdma_hw_stats {
    // SAFETY: By the core's contract, which also stops using the names before the device's end.
    unsafe {
        let counters = &DeviceState::<P>::of(device).counters;
        bindings::rdma_alloc_hw_stats_struct(
            counters.as_ptr(),
            counters.len() as c_int,
            COUNTERS_LAST_MS,
        )
    }
}

pub(super) unsafe extern "C" fn read_counters<P: Provider>(
    device: *mut ib_device,
    to: *mut rdma_hw_stats,
    _: u32,
    _: c_int,
) -> c_int {
    // SAFETY: By the core's contract. The structure ends in `num_counters` values.
    unsafe {
        let values = (&raw mut (*to).value).cast::<u64>();
        for index in 0..(*to).num_counters as usize {
            values
                .add(index)
                .write(provider::<P>(device).counter(index));
        }
        (*to).num_counters
    }
}
