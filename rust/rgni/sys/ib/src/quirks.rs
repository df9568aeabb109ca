// SPDX-License-Identifier: GPL-2.0

//! What a driver does that its devices' attributes do not tell.
//!
//! The places are under `drivers/infiniband` in Linux 7.0.

#![forbid(unsafe_code)]

use crate::bindings::{self, rdma_driver_id};

/// The ways in which a driver departs from the usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quirks {
    /// A retransmission runs every registration behind it again, which fails the QP or reopens a
    /// closed key.
    pub repeats_registrations: bool,
    /// A QP must be reset instead of flushed, and may take a buffer of its SRQ along. Buffers are
    /// taken in the order of posting. Destroying a QP waits for the packets that it has sent.
    pub resets_to_stop: bool,
    /// One failed transmit ends a QP for good, and QP1 cannot be rebuilt.
    pub fragile_gsi: bool,
    /// The length of an arrival on QP1 leaves out the room for the route header.
    pub gsi_omits_grh: bool,
    /// In some modes QP1 drops a vendor's class of MADs.
    pub filters_mads: bool,
    /// It announces atomics, and refuses them on a kernel client's QP.
    pub no_kernel_atomics: bool,
    /// It refuses `IB_WR_LOCAL_INV`.
    pub no_local_invalidate: bool,
    /// Nothing tells when a failed QP has given back all the buffers that it took from an SRQ.
    pub no_last_wqe_event: bool,
    /// It may grant more inline bytes than this, and then refuses them.
    pub max_inline: Option<u32>,
}

impl Quirks {
    pub(crate) fn of(driver: rdma_driver_id) -> Self {
        let mut it = Self::default();
        match driver {
            // rroce bears this id too.
            bindings::RDMA_DRIVER_RXE => {
                (it.repeats_registrations, it.resets_to_stop) = (true, true);
                it.fragile_gsi = true;
            }
            // hw/mlx5/wr.c, handle_qpt_rc()
            bindings::RDMA_DRIVER_MLX5 => it.no_kernel_atomics = true,
            // hw/mlx4/mad.c, with SR-IOV
            bindings::RDMA_DRIVER_MLX4 => it.filters_mads = true,
            // hw/bnxt_re/ib_verbs.c, bnxt_re_copy_inline_data()
            bindings::RDMA_DRIVER_BNXT_RE => it.max_inline = Some(96),
            bindings::RDMA_DRIVER_IRDMA => it.no_last_wqe_event = true,
            // hw/qedr/qedr_roce_cm.c, qedr_gsi_poll_cq()
            bindings::RDMA_DRIVER_QEDR => (it.no_last_wqe_event, it.gsi_omits_grh) = (true, true),
            // hw/hns/hns_roce_hw_v2.c, set_rc_opcode()
            bindings::RDMA_DRIVER_HNS => it.no_local_invalidate = true,
            _ => {}
        }
        it
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_quirks)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_without_dma_is_not_taken_for_rxe() {
        assert!(Quirks::of(bindings::RDMA_DRIVER_RXE).repeats_registrations);
        assert_eq!(Quirks::of(bindings::RDMA_DRIVER_HFI1), Quirks::default());
    }
}
