// SPDX-License-Identifier: GPL-2.0

//! What a device offers, and what its queues are made with.

use crate::c_enum::c_enum;

c_enum! {
    /// A feature that a device may advertise.
    DeviceCap: u64 {
        PortActiveEvent = IB_DEVICE_PORT_ACTIVE_EVENT,
        SysImageGuid = IB_DEVICE_SYS_IMAGE_GUID,
        RcRnrNakGen = IB_DEVICE_RC_RNR_NAK_GEN,
        SrqResize = IB_DEVICE_SRQ_RESIZE,
        MemMgtExtensions = IB_DEVICE_MEM_MGT_EXTENSIONS,
        MemWindow = IB_DEVICE_MEM_WINDOW,
        MemWindowType2b = IB_DEVICE_MEM_WINDOW_TYPE_2B,
        FlushGlobal = IB_DEVICE_FLUSH_GLOBAL,
        AtomicWrite = IB_DEVICE_ATOMIC_WRITE,
    }
}

c_enum! {
    parsed
    /// The most payload in a packet.
    IbMtu: u8 {
        Mtu256 = IB_MTU_256,
        Mtu512 = IB_MTU_512,
        Mtu1024 = IB_MTU_1024,
        Mtu2048 = IB_MTU_2048,
        Mtu4096 = IB_MTU_4096,
    }
}

c_enum! {
    parsed
    /// The type of a QP.
    IbQpType: u8 {
        Gsi = IB_QPT_GSI,
        Rc = IB_QPT_RC,
        Uc = IB_QPT_UC,
        Ud = IB_QPT_UD,
    }
}

/// What a device and its port advertise, by the names in `ib_device_attr` and `ib_port_attr`.
///
/// The provider enforces the limits.
#[allow(missing_docs)]
pub struct DeviceAttr {
    pub vendor_id: u32,
    pub caps: &'static [DeviceCap],
    pub max_pd: u32,
    pub max_qp: u32,
    pub max_cq: u32,
    pub max_srq: u32,
    pub max_ah: u32,
    /// Also for MWs.
    pub max_mr: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_total_mcast_qp_attach: u32,
    /// Also for an SRQ.
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    /// For every kind of WR.
    pub max_sge: u32,
    /// A larger fast MR is refused before the provider hears of it.
    pub max_fast_reg_page_list_len: u32,
    /// Each way.
    pub max_qp_rd_atom: u8,
    pub local_ca_ack_delay: u8,
    pub gid_tbl_len: u16,
    pub max_msg_sz: u32,
    pub max_mtu: IbMtu,
    /// The one entry of the P_Key table.
    pub pkey: u16,
}

/// The size of a send or a receive queue.
#[derive(Clone, Copy, Default)]
pub struct QueueCap {
    /// Its WRs.
    pub depth: u32,
    /// The SGEs in each.
    pub sges: u32,
}

/// What a QP is asked to be, and later is.
#[derive(Clone, Copy)]
pub struct QpInitAttr {
    /// Its type.
    pub qp_type: IbQpType,
    /// Every WR completes visibly.
    pub signal_all: bool,
    /// Its send queue.
    pub sends: QueueCap,
    /// Its receive queue.
    pub receives: QueueCap,
    /// The most bytes in an inline WR.
    pub inline: u32,
}
