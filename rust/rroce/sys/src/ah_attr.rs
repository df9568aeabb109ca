// SPDX-License-Identifier: GPL-2.0

//! Address vectors.

use core::net::Ipv6Addr;

use kernel::error::from_err_ptr;
use kernel::prelude::*;
use kernel::sync::rcu;
use rgni_base::errno::ENETUNREACH;

use crate::bindings::{self, rdma_ah_attr};
use crate::{Interface, NetDevice};

pub(crate) fn gid_address(gid: &bindings::ib_gid) -> Ipv6Addr {
    // SAFETY: Every member of the union is plain bytes.
    unsafe { gid.raw }.into()
}

/// A copy of an `rdma_ah_attr` for RoCE, and of the GID entry that it names.
#[derive(Clone, Copy)]
pub struct AhAttr {
    /// Our GID.
    pub sgid: Ipv6Addr,
    /// Its place in the GID table.
    pub sgid_index: u8,
    /// Its network device.
    pub interface: Interface,
    /// The peer's GID, or a group's.
    pub dgid: Ipv6Addr,
    /// The next hop, as the core resolved it.
    pub dmac: [u8; 6],
    /// The service level.
    pub sl: u8,
    /// Or the TTL.
    pub hop_limit: u8,
    /// Or the TOS.
    pub traffic_class: u8,
    /// Of 20 bits.
    pub flow_label: u32,
}

impl AhAttr {
    /// # Safety
    ///
    /// The vector's `sgid_attr` is null, or held by the caller.
    pub(crate) unsafe fn from_raw(vector: &rdma_ah_attr) -> Result<Self> {
        let grh = &vector.grh;
        if vector.type_ != bindings::RDMA_AH_ATTR_TYPE_ROCE || grh.sgid_attr.is_null() {
            return Err(EINVAL);
        }
        let _rcu = rcu::read_lock();
        // SAFETY: The entry is held, its device is valid under RCU, and the vector is one for RoCE.
        let (sgid, device, dmac) = unsafe {
            let device = from_err_ptr(bindings::rdma_read_gid_attr_ndev_rcu(grh.sgid_attr))?;
            (
                gid_address(&(*grh.sgid_attr).gid),
                NetDevice::from_raw(device),
                vector.__bindgen_anon_1.roce.dmac,
            )
        };
        Ok(Self {
            sgid,
            sgid_index: grh.sgid_index,
            interface: device.and_then(NetDevice::interface).ok_or(ENETUNREACH)?,
            dgid: gid_address(&grh.dgid),
            dmac,
            sl: vector.sl,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
            flow_label: grh.flow_label,
        })
    }

    pub(crate) fn to_raw(self) -> rdma_ah_attr {
        let mut vector = rdma_ah_attr {
            grh: bindings::ib_global_route {
                dgid: bindings::ib_gid {
                    raw: self.dgid.octets(),
                },
                flow_label: self.flow_label,
                sgid_index: self.sgid_index,
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
                ..Default::default()
            },
            sl: self.sl,
            port_num: 1,
            ah_flags: bindings::IB_AH_GRH as u8,
            type_: bindings::RDMA_AH_ATTR_TYPE_ROCE,
            ..Default::default()
        };
        vector.__bindgen_anon_1.roce = bindings::roce_ah_attr { dmac: self.dmac };
        vector
    }
}
