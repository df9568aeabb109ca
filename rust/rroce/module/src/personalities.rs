// SPDX-License-Identifier: GPL-2.0

//! The adapters that a device can stand in for. Only in the build for tests.
//!
//! The places are under `drivers/infiniband` in Linux 7.0. Where a driver passes on what the
//! firmware says, the value is a usual one, or else a low one that is worth a test.

use kernel::prelude::*;
use rgni_provider::stand_in::{Datagrams, Death, Driver, Inline, Personality, SrqDepth};

const fn inline(bytes: u32) -> Inline {
    Inline {
        accepts: bytes,
        grants: bytes,
        posts: bytes,
    }
}

/// Any size is accepted, and none is granted.
const NO_INLINE: Inline = Inline {
    accepts: u32::MAX,
    ..inline(0)
};

/// The driver resets the device, and tells its clients only by the removal.
const SILENT_RESET: Death = Death {
    announced: false,
    pretends: true,
};

const MLX5: Personality = Personality {
    name: "mlx5",
    driver: Driver::Mlx5,
    dma: true,
    send_sges: 30,
    read_sges: 30,
    inline: inline(512),
    srq: SrqDepth::AtMost(32767),
    mr_pages: 512,
    page_sizes: !0xfff,
    reads: 16,
    // hw/mlx5/wr.c, handle_qpt_rc()
    atomics: false,
    local_invalidate: true,
    last_wqe_event: true,
    datagrams: Datagrams::All,
    gsi_counts_grh: true,
    // hw/mlx5/main.c, mlx5_ib_handle_internal_error(); and in mlx5_core, cmd.c
    death: Death {
        announced: true,
        pretends: true,
    },
};

/// What the others start from.
const USUAL: Personality = Personality {
    atomics: true,
    death: Death {
        announced: true,
        pretends: false,
    },
    ..MLX5
};

const MLX4: Personality = Personality {
    name: "mlx4",
    driver: Driver::Mlx4,
    send_sges: 32,
    // hw/mlx4/qp.c, set_kernel_sq_size()
    inline: NO_INLINE,
    srq: SrqDepth::AtMost(16383),
    mr_pages: 511,
    // hw/mlx4/qp.c, __mlx4_ib_modify_qp(), sets the RoCE version of QP1 and of connected QPs.
    datagrams: Datagrams::UdUnheard,
    ..USUAL
};

const MLX4_SRIOV: Personality = Personality {
    name: "mlx4-sriov",
    // hw/mlx4/mad.c, mlx4_ib_demux_mad()
    datagrams: Datagrams::CmOnly,
    ..MLX4
};

const BNXT_P5: Personality = Personality {
    name: "bnxt-p5",
    driver: Driver::BnxtRe,
    send_sges: 6,
    read_sges: 6,
    inline: inline(96),
    // hw/bnxt_re/ib_verbs.c, bnxt_re_create_srq()
    srq: SrqDepth::Below(4095),
    reads: 126,
    // hw/bnxt_re/main.c only passes on what the firmware may or may not raise.
    last_wqe_event: false,
    ..USUAL
};

const BNXT_P7: Personality = Personality {
    name: "bnxt-p7",
    send_sges: 12,
    read_sges: 12,
    // hw/bnxt_re/ib_verbs.c, bnxt_re_setup_swqe_size() and bnxt_re_copy_inline_data()
    inline: Inline {
        posts: 96,
        ..inline(192)
    },
    srq: SrqDepth::Below(32767),
    last_wqe_event: true,
    ..BNXT_P5
};

const IRDMA3: Personality = Personality {
    name: "irdma3",
    driver: Driver::Irdma,
    // hw/irdma/ig3rdma_hw.c, ig3rdma_init_hw()
    send_sges: 14,
    read_sges: 14,
    inline: inline(216),
    reads: 64,
    page_sizes: (1 << 12) | (1 << 21) | (1 << 30),
    // Nothing in hw/irdma raises it.
    last_wqe_event: false,
    death: SILENT_RESET,
    ..USUAL
};

const E810: Personality = Personality {
    name: "e810",
    // hw/irdma/icrdma_hw.h
    send_sges: 13,
    read_sges: 13,
    inline: inline(101),
    reads: 127,
    // hw/irdma/verbs.c has the operations for the third generation alone.
    srq: SrqDepth::None,
    ..IRDMA3
};

const HNS: Personality = Personality {
    name: "hns",
    driver: Driver::Hns,
    send_sges: 8,
    read_sges: 8,
    // hw/hns/hns_roce_hw_v2.c, set_rc_opcode()
    local_invalidate: false,
    // hw/hns/hns_roce_cmd.c, hns_roce_cmd_mbox()
    death: SILENT_RESET,
    ..USUAL
};

const QEDR: Personality = Personality {
    name: "qedr",
    driver: Driver::Qedr,
    send_sges: 4,
    read_sges: 4,
    inline: inline(256),
    reads: 32,
    // Nothing in hw/qedr raises it.
    last_wqe_event: false,
    // hw/qedr/verbs.c, qedr_check_qp_attrs()
    datagrams: Datagrams::GsiOnly,
    // hw/qedr/qedr_roce_cm.c, qedr_gsi_poll_cq()
    gsi_counts_grh: false,
    death: SILENT_RESET,
    ..USUAL
};

const HFI1: Personality = Personality {
    name: "hfi1",
    driver: Driver::Hfi1,
    // sw/rdmavt/vt.c, rvt_register_device()
    dma: false,
    send_sges: 96,
    read_sges: 96,
    // sw/rdmavt/qp.c, rvt_create_qp()
    inline: NO_INLINE,
    srq: SrqDepth::AtMost(131_071),
    // hw/hfi1/verbs.c, hfi1_fill_device_attr()
    page_sizes: kernel::page::PAGE_SIZE as u64,
    death: SILENT_RESET,
    ..USUAL
};

pub(crate) const ALL: &[Personality] = &[
    MLX5, MLX4, MLX4_SRIOV, BNXT_P5, BNXT_P7, E810, IRDMA3, HNS, QEDR, HFI1,
];

#[kunit_tests(rroce_personalities)]
mod tests {
    use super::*;

    #[test]
    fn each_has_a_name_of_its_own_that_fits_the_parameter() {
        for it in ALL {
            assert!((1..16).contains(&it.name.len()));
            assert_eq!(ALL.iter().filter(|other| other.name == it.name).count(), 1);
        }
    }
}
