// SPDX-License-Identifier: GPL-2.0

//! The chains of work requests that kernel clients post.

use core::slice;

use kernel::prelude::*;

use crate::bindings::{self, ib_recv_wr, ib_send_wr};
use crate::c_enum::c_enum;
use crate::wqe::{Effect, Wqe};
use crate::{FastReg, IbSge, KernelQp, RecvQueue};

c_enum! {
    parsed
    /// What a send WR does.
    IbWrOpcode: u8 {
        RdmaWrite = IB_WR_RDMA_WRITE,
        RdmaWriteWithImm = IB_WR_RDMA_WRITE_WITH_IMM,
        Send = IB_WR_SEND,
        SendWithImm = IB_WR_SEND_WITH_IMM,
        RdmaRead = IB_WR_RDMA_READ,
        AtomicCmpAndSwp = IB_WR_ATOMIC_CMP_AND_SWP,
        AtomicFetchAndAdd = IB_WR_ATOMIC_FETCH_AND_ADD,
        LocalInv = IB_WR_LOCAL_INV,
        SendWithInv = IB_WR_SEND_WITH_INV,
        RdmaReadWithInv = IB_WR_RDMA_READ_WITH_INV,
        RegMr = IB_WR_REG_MR,
    }
}

impl IbWrOpcode {
    #[inline]
    fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImm | Self::SendWithInv)
    }

    #[inline]
    fn is_write(self) -> bool {
        matches!(self, Self::RdmaWrite | Self::RdmaWriteWithImm)
    }

    #[inline]
    fn is_read(self) -> bool {
        matches!(self, Self::RdmaRead | Self::RdmaReadWithInv)
    }

    #[inline]
    fn is_atomic(self) -> bool {
        matches!(self, Self::AtomicCmpAndSwp | Self::AtomicFetchAndAdd)
    }
}

/// The fields of an `ib_rdma_wr`.
#[allow(missing_docs)]
pub struct RdmaWr {
    pub remote_addr: u64,
    pub rkey: u32,
}

/// The fields of an `ib_atomic_wr`.
#[allow(missing_docs)]
pub struct AtomicWr {
    pub remote_addr: u64,
    pub rkey: u32,
    pub compare_add: u64,
    pub swap: u64,
}

/// The fields of an `ib_ud_wr`, with the number of its AH.
#[allow(missing_docs)]
pub struct UdWr {
    pub ah: u32,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

/// Gives the number of a live AH of one device.
pub(crate) type AhNumber = unsafe fn(*const bindings::ib_ah) -> u32;

/// # Safety
///
/// If `count` is positive, `list` has that many for `'a`.
#[inline]
unsafe fn sges<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [IbSge]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the requirements, and the two types have one layout.
        count => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
    }
}

/// A kernel client's send WR.
///
/// # Invariants
///
/// `raw` has `opcode`, and for `'a` it is the start of the structure that this opcode calls for.
/// A send's is an `ib_ud_wr` if there is an `ah_number`, which then takes its AH. If it is an
/// inline send or write, `sges` are the client's own, and readable for `'a`.
pub struct SendWr<'a> {
    raw: *const ib_send_wr,
    opcode: IbWrOpcode,
    sges: &'a [IbSge],
    ah_number: Option<AhNumber>,
}

impl SendWr<'_> {
    #[inline]
    fn header(&self) -> &ib_send_wr {
        // SAFETY: By the invariants.
        unsafe { &*self.raw }
    }

    /// The client's name for it.
    #[inline]
    pub fn id(&self) -> u64 {
        // SAFETY: Either member of the union is a plain number.
        unsafe { self.header().__bindgen_anon_1.wr_id }
    }

    /// What it does.
    #[inline]
    pub fn opcode(&self) -> IbWrOpcode {
        self.opcode
    }

    /// Whether it has `IB_SEND_FENCE`.
    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.header().send_flags & bindings::IB_SEND_FENCE != 0
    }

    /// Whether it has `IB_SEND_SIGNALED`.
    #[inline]
    pub fn is_signalled(&self) -> bool {
        self.header().send_flags & bindings::IB_SEND_SIGNALED != 0
    }

    /// Whether it has `IB_SEND_SOLICITED`.
    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.header().send_flags & bindings::IB_SEND_SOLICITED != 0
    }

    /// Whether it has `IB_SEND_INLINE`.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.header().send_flags & bindings::IB_SEND_INLINE != 0
    }

    /// The key that it invalidates, if its opcode has one.
    #[inline]
    pub fn invalidate_rkey(&self) -> u32 {
        // SAFETY: Either member of the union is a plain number.
        unsafe { self.header().ex.invalidate_rkey }
    }

    /// Its immediate data in the order of the wire, if its opcode has any.
    #[inline]
    pub fn imm_data(&self) -> [u8; 4] {
        self.invalidate_rkey().to_ne_bytes()
    }

    /// The rest of a write or a read.
    #[inline]
    pub fn rdma(&self) -> Option<RdmaWr> {
        (self.opcode.is_write() || self.opcode.is_read()).then_some(())?;
        // SAFETY: By the invariants it is one.
        let wr = unsafe { &*self.raw.cast::<bindings::ib_rdma_wr>() };
        Some(RdmaWr {
            remote_addr: wr.remote_addr,
            rkey: wr.rkey,
        })
    }

    /// The rest of an atomic.
    #[inline]
    pub fn atomic(&self) -> Option<AtomicWr> {
        self.opcode.is_atomic().then_some(())?;
        // SAFETY: By the invariants it is one.
        let wr = unsafe { &*self.raw.cast::<bindings::ib_atomic_wr>() };
        Some(AtomicWr {
            remote_addr: wr.remote_addr,
            rkey: wr.rkey,
            compare_add: wr.compare_add,
            swap: wr.swap,
        })
    }

    /// The rest of a registration that names an MR.
    #[inline]
    pub fn reg(&self) -> Option<FastReg> {
        (self.opcode == IbWrOpcode::RegMr).then_some(())?;
        // SAFETY: By the invariants it is one.
        let wr = unsafe { &*self.raw.cast::<bindings::ib_reg_wr>() };
        (!wr.mr.is_null()).then_some(())?;
        // Clients may change the address after they have mapped the pages, so it is read here.
        // SAFETY: The client keeps the MR during the post.
        let (iova, length) = unsafe { ((*wr.mr).iova, (*wr.mr).length) };
        Some(FastReg {
            key: wr.key,
            access: wr.access as u32,
            iova,
            length,
        })
    }

    /// The rest of a datagram that names an AH.
    #[inline]
    pub fn ud(&self) -> Option<UdWr> {
        let ah_number = self.ah_number.filter(|_| self.opcode.is_send())?;
        // SAFETY: By the invariants it is one.
        let wr = unsafe { &*self.raw.cast::<bindings::ib_ud_wr>() };
        (!wr.ah.is_null()).then_some(())?;
        Some(UdWr {
            // SAFETY: By the invariants, and the client keeps the AH during the post.
            ah: unsafe { ah_number(wr.ah) },
            remote_qpn: wr.remote_qpn,
            remote_qkey: wr.remote_qkey,
        })
    }

    /// Its SGEs. Unless it is inline, those with [`crate::DMA_LKEY`] have addresses that only
    /// [`KernelQp`] understands.
    #[inline]
    pub fn sges(&self) -> &[IbSge] {
        self.sges
    }

    /// Copies the data of an inline send or write to `to`, if that is its size.
    pub fn copy_inline(&self, mut to: &mut [u8]) -> Option<()> {
        (self.is_inline() && (self.opcode.is_send() || self.opcode.is_write())).then_some(())?;
        for sge in self.sges {
            let room = to.get_mut(..sge.length as usize)?;
            let from = sge.addr as *const c_void;
            // SAFETY: By the invariants, and `room` has as many bytes.
            unsafe { bindings::rgni_copy(room.as_mut_ptr().cast(), from, room.len()) };
            to = to.get_mut(sge.length as usize..)?;
        }
        to.is_empty().then_some(())
    }

    #[inline]
    fn effect(&self) -> Effect {
        match self.opcode {
            IbWrOpcode::RegMr => self
                .reg()
                .map_or(Effect::None, |reg| Effect::Register(reg.key)),
            IbWrOpcode::LocalInv => Effect::Invalidate(self.invalidate_rkey()),
            IbWrOpcode::RdmaReadWithInv => self
                .sges
                .first()
                .map_or(Effect::None, |first| Effect::Invalidate(first.lkey)),
            _ => Effect::None,
        }
    }
}

/// A kernel client's send WRs that are not queued yet.
///
/// # Invariants
///
/// `next` is null, or a chain that is valid for `'a` and is being posted to `qp`. `ah_number` is
/// there only if that is a datagram QP, and takes any AH of its device.
pub struct SendWrs<'a> {
    next: *const ib_send_wr,
    qp: &'a KernelQp,
    ah_number: Option<AhNumber>,
}

impl<'a> SendWrs<'a> {
    /// # Safety
    ///
    /// The arguments fulfil the invariants. The client is told that the WRs before [`Self::rest`]
    /// were posted, and that the others were not.
    #[inline]
    pub(crate) unsafe fn new(
        next: *const ib_send_wr,
        qp: &'a KernelQp,
        ah_number: Option<AhNumber>,
    ) -> Self {
        Self {
            next,
            qp,
            ah_number,
        }
    }

    #[inline]
    pub(crate) fn rest(&self) -> *const ib_send_wr {
        self.next
    }

    /// Queues each WR that `accept` takes, up to the first that fails. That runs under the lock of
    /// the [`KernelQp`].
    pub fn post_each(&mut self, mut accept: impl FnMut(&SendWr<'_>) -> Result) -> Result {
        // SAFETY: By the invariants.
        while let Some(header) = unsafe { self.next.as_ref() } {
            let (after, opcode) = (header.next, IbWrOpcode::new(header.opcode).ok_or(EINVAL)?);
            // SAFETY: The list is part of the chain.
            let sges = unsafe { sges(header.sg_list, header.num_sge) }?;
            // INVARIANT: By those of the chain.
            let wr = SendWr {
                raw: self.next,
                opcode,
                sges,
                ah_number: self.ah_number,
            };
            let wqe = Wqe {
                id: wr.id(),
                effect: wr.effect(),
                writable: opcode.is_read() || opcode.is_atomic(),
            };
            let inline = wr.is_inline();
            // Inline data is the client's again once the post returns.
            let lends = !inline && !matches!(opcode, IbWrOpcode::LocalInv | IbWrOpcode::RegMr);
            // INVARIANT: An inline WR keeps the client's own SGEs.
            let show = |aliases: &[IbSge]| {
                accept(&SendWr {
                    sges: if inline { sges } else { aliases },
                    ..wr
                })
            };
            // SAFETY: The client is posting it, lends the SGEs of a read or an atomic for writing
            // and the others for reading, and is told of success once `next` has passed it.
            unsafe { self.qp.record(wqe, sges, lends, show) }?;
            self.next = after;
        }
        Ok(())
    }
}

/// A kernel client's receive WRs that are not queued yet.
///
/// # Invariants
///
/// `next` is null, or a chain that is valid for `'a` and is being posted to `queue`.
pub struct RecvWrs<'a> {
    next: *const ib_recv_wr,
    queue: &'a RecvQueue,
}

impl<'a> RecvWrs<'a> {
    /// # Safety
    ///
    /// As for [`SendWrs::new`].
    #[inline]
    pub(crate) unsafe fn new(next: *const ib_recv_wr, queue: &'a RecvQueue) -> Self {
        Self { next, queue }
    }

    #[inline]
    pub(crate) fn rest(&self) -> *const ib_recv_wr {
        self.next
    }

    /// Queues them, up to the first that fails.
    pub fn post(&mut self) -> Result {
        // SAFETY: By the invariants. Either member of the union is a plain number. The client
        // keeps the SGEs until it hears of their end, by when they have left the list.
        self.queue.list.with(|list| unsafe {
            while let Some(request) = self.next.as_ref() {
                let wqe = Wqe {
                    id: request.__bindgen_anon_1.wr_id,
                    writable: true,
                    ..Wqe::default()
                };
                list.push(wqe, sges(request.sg_list, request.num_sge)?)?;
                self.next = request.next;
            }
            Ok(())
        })
    }
}
