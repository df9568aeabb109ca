// SPDX-License-Identifier: GPL-2.0

//! What tells one adapter from another, as far as its driver's source shows.

use crate::c_enum::c_enum;

c_enum! {
    /// The id that a driver registers its devices with.
    Driver: u8 {
        Mlx4 = RDMA_DRIVER_MLX4,
        Mlx5 = RDMA_DRIVER_MLX5,
        BnxtRe = RDMA_DRIVER_BNXT_RE,
        Irdma = RDMA_DRIVER_IRDMA,
        Hns = RDMA_DRIVER_HNS,
        Qedr = RDMA_DRIVER_QEDR,
        Hfi1 = RDMA_DRIVER_HFI1,
    }
}

/// The bytes that a send can carry in its request.
#[derive(Clone, Copy)]
pub struct Inline {
    /// The most that a new QP may ask for.
    pub accepts: u32,
    /// The most that it is then told it has.
    pub grants: u32,
    /// The most that a post takes.
    pub posts: u32,
}

/// The size of an SRQ.
#[derive(Clone, Copy)]
pub enum SrqDepth {
    /// There are none.
    None,
    /// Up to the announced one.
    AtMost(u32),
    /// Less than the announced one.
    Below(u32),
}

/// Which datagrams leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Datagrams {
    /// All.
    All,
    /// Those of a plain UD QP go as RoCEv1, which no peer hears.
    UdUnheard,
    /// Moreover, QP1 passes the connection manager's class alone.
    CmOnly,
    /// No plain UD QP can be created.
    GsiOnly,
}

/// How a device fails. Its posts and new objects always do, and it raises no event of a QP.
#[derive(Clone, Copy)]
pub struct Death {
    /// It raises `IB_EVENT_DEVICE_FATAL`, some time before it is removed.
    pub announced: bool,
    /// Changes of a QP seem to succeed.
    pub pretends: bool,
}

/// The limits and habits of an adapter. A limit beyond the provider's own has no effect.
#[derive(Clone, Copy)]
pub struct Personality {
    /// For the module's parameter.
    pub name: &'static str,
    /// Its driver.
    pub driver: Driver,
    /// It is hardware: it has a DMA device and interrupts, and its commands take time.
    pub dma: bool,
    /// SGEs in a send or a write.
    pub send_sges: u32,
    /// SGEs in a read.
    pub read_sges: u32,
    /// Inline data.
    pub inline: Inline,
    /// SRQs.
    pub srq: SrqDepth,
    /// Pages in a fast-registration MR.
    pub mr_pages: u32,
    /// The sizes that those may have, a bit for each.
    pub page_sizes: u64,
    /// Reads in flight on a QP.
    pub reads: u32,
    /// A kernel client may post the atomics that the device announces.
    pub atomics: bool,
    /// It takes `IB_WR_LOCAL_INV`.
    pub local_invalidate: bool,
    /// It raises `IB_EVENT_QP_LAST_WQE_REACHED`.
    pub last_wqe_event: bool,
    /// Datagrams.
    pub datagrams: Datagrams,
    /// The length of an arrival on QP1 counts the room for the route header.
    pub gsi_counts_grh: bool,
    /// Its failure.
    pub death: Death,
}
