// SPDX-License-Identifier: GPL-2.0

//! Address vectors and AHs.

use core::net::Ipv6Addr;

use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::rcu;
use kernel::transmute::AsBytes;
use rgni_base::errno::ENETUNREACH;
use rgni_roce::Path;

use super::{provider, require, status, AhObject, PdObject, User};
use crate::bindings::{self, ib_ah, rdma_ah_attr};
use crate::net::NetDevice;
use crate::{AhOps, Provider};

pub(super) fn address(gid: &bindings::ib_gid) -> Ipv6Addr {
    // SAFETY: Every member of the union is plain bytes.
    unsafe { gid.raw }.into()
}

/// # Safety
///
/// The vector's `sgid_attr` is null, or held by the caller.
pub(super) unsafe fn from_vector(vector: &rdma_ah_attr) -> Result<Path> {
    let route = &vector.grh;
    require(
        vector.type_ == bindings::RDMA_AH_ATTR_TYPE_ROCE && !route.sgid_attr.is_null(),
        EINVAL,
    )?;
    let _rcu = rcu::read_lock();
    // SAFETY: The entry is held, its device is valid under RCU, and the vector is one for RoCE.
    let (source, device, mac) = unsafe {
        let device = from_err_ptr(bindings::rdma_read_gid_attr_ndev_rcu(route.sgid_attr))?;
        (
            address(&(*route.sgid_attr).gid),
            NetDevice::from_raw(device),
            vector.__bindgen_anon_1.roce.dmac,
        )
    };
    let destination = address(&route.dgid);
    require(
        source.to_ipv4_mapped().is_some() == destination.to_ipv4_mapped().is_some(),
        EINVAL,
    )?;
    Ok(Path {
        source,
        destination,
        interface: device.and_then(NetDevice::interface).ok_or(ENETUNREACH)?.0,
        mac: rgni_roce::envelope::multicast_mac(destination).unwrap_or(mac),
        sgid_index: route.sgid_index,
        sl: vector.sl,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
    })
}

pub(super) fn to_vector(path: &Path) -> rdma_ah_attr {
    let mut vector = rdma_ah_attr {
        grh: bindings::ib_global_route {
            dgid: bindings::ib_gid {
                raw: path.destination.octets(),
            },
            flow_label: path.flow_label,
            sgid_index: path.sgid_index,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            ..Default::default()
        },
        sl: path.sl,
        port_num: 1,
        ah_flags: bindings::IB_AH_GRH as u8,
        type_: bindings::RDMA_AH_ATTR_TYPE_ROCE,
        ..Default::default()
    };
    vector.__bindgen_anon_1.roce = bindings::roce_ah_attr { dmac: path.mac };
    vector
}

pub(super) unsafe extern "C" fn create_ah<P: Provider>(
    ah: *mut ib_ah,
    wanted: *mut bindings::rdma_ah_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        let may_sleep = (*wanted).flags & bindings::RDMA_CREATE_AH_SLEEPABLE != 0;
        let flags = if may_sleep { GFP_KERNEL } else { GFP_ATOMIC };
        let (pd, path) = (
            PdObject::<P>::state((*ah).pd),
            from_vector(&*(*wanted).ah_attr)?,
        );
        let made = provider::<P>((*ah).device).ah(pd, path, flags)?;
        if let Some(user) = User::<P>::new(udata) {
            user.respond(AsBytes::as_bytes(&[made.number(), 0]))?;
        }
        AhObject::<P>::install(ah, made);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_ah<P: Provider>(
    ah: *mut ib_ah,
    to: *mut rdma_ah_attr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe { to.write(to_vector(&AhObject::<P>::state(ah).path())) };
    0
}
