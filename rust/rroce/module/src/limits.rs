// SPDX-License-Identifier: GPL-2.0

//! What a device advertises.

use rgni_provider::{DeviceAttr, DeviceCap, IbMtu, QueueCap};
use rgni_roce::{DEFAULT_PKEY, MAX_MESSAGE, MAX_RD_ATOMIC};

/// The numbers of objects are for all processes together, and again for the kernel's clients.
pub(crate) const LIMITS: DeviceAttr = DeviceAttr {
    vendor_id: 0xff_ffff,
    caps: &[
        DeviceCap::PortActiveEvent,
        DeviceCap::SysImageGuid,
        DeviceCap::RcRnrNakGen,
        DeviceCap::SrqResize,
        DeviceCap::MemMgtExtensions,
        DeviceCap::MemWindow,
        DeviceCap::MemWindowType2b,
        DeviceCap::FlushGlobal,
        DeviceCap::AtomicWrite,
    ],
    max_pd: 1 << 16,
    max_qp: 1 << 16,
    max_cq: 1 << 17,
    max_srq: 1 << 16,
    max_ah: 1 << 16,
    max_mr: 1 << 20,
    max_mcast_grp: 1 << 13,
    max_mcast_qp_attach: 256,
    max_total_mcast_qp_attach: 1 << 19,
    max_qp_wr: 1 << 20,
    max_cqe: (1 << 20) - 1,
    max_sge: 32,
    max_fast_reg_page_list_len: 512,
    max_qp_rd_atom: MAX_RD_ATOMIC,
    // 4.096 µs times two to this: a softirq can be that late.
    local_ca_ack_delay: 15,
    gid_tbl_len: 256,
    max_msg_sz: MAX_MESSAGE,
    max_mtu: IbMtu::Mtu4096,
    pkey: DEFAULT_PKEY,
};

/// A ring is rounded up, but a program must be able to ask again for the size that it was told.
pub(crate) fn reported(queue: QueueCap) -> QueueCap {
    QueueCap {
        depth: queue.depth.min(LIMITS.max_qp_wr),
        ..queue
    }
}
