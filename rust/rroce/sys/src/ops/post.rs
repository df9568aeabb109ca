// SPDX-License-Identifier: GPL-2.0

//! Kernel clients' chains of requests, and processes' doorbells.

use core::slice;

use kernel::prelude::*;
use rgni_roce::{Access, Atomic, Destination, Extra, MrRange, Operation, RemoteAddr, Request, Sge};

use super::{require, status, AhObject, QpObject, SrqObject};
use crate::bindings::{self, ib_qp, ib_recv_wr, ib_send_wr};
use crate::wqe::Wqe;
use crate::{AhOps, KernelQp, Provider, QpOps, RecvQueue};

kernel::static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());

/// # Safety
///
/// If `count` is positive, `list` has that many for `'a`.
unsafe fn sges<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [Sge]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the requirements, and the two types have one layout.
        count => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
    }
}

/// The status of a post. It follows from what was queued, since the client acts on it: it takes
/// back the buffers of `rest`, and leaves those before it to the device.
///
/// # Safety
///
/// `failed` is what the operation got.
unsafe fn outcome<W>(result: Result, rest: *const W, failed: *mut *const W) -> c_int {
    if rest.is_null() {
        return 0;
    }
    // SAFETY: By the requirements.
    unsafe { failed.write(rest) };
    result.err().unwrap_or(EINVAL).to_errno()
}

/// A kernel client's receives that are not queued yet.
///
/// # Invariants
///
/// `next` is null, or a chain that is valid for `'a` and is being posted to `queue`.
pub struct RecvWrs<'a> {
    next: *const ib_recv_wr,
    queue: &'a RecvQueue,
}

impl RecvWrs<'_> {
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

pub(super) unsafe extern "C" fn receives<P: Provider>(
    qp: *mut ib_qp,
    next: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        let (_, state, _, Some(kernel)) = QpObject::<P>::state(qp) else {
            return outcome(Err(EINVAL), next, failed);
        };
        let mut chain = RecvWrs {
            next,
            queue: kernel.0.receives(),
        };
        let result =
            require((*qp).srq.is_null(), EINVAL).and_then(|()| state.post_receives(&mut chain));
        outcome(result, chain.next, failed)
    }
}

pub(super) unsafe extern "C" fn uses_srq<P: Provider>(
    queue: *mut bindings::ib_srq,
    next: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        let Some(kernel) = &SrqObject::<P>::state(queue).2 else {
            return outcome(Err(EINVAL), next, failed);
        };
        let mut chain = RecvWrs {
            next,
            queue: &kernel.0,
        };
        outcome(chain.post(), chain.next, failed)
    }
}

/// A kernel client's send request.
///
/// # Invariants
///
/// If it is inline, its SGEs are kernel addresses that are readable for `'a`.
pub struct SendWr<'a> {
    request: Request,
    sges: &'a [Sge],
}

impl SendWr<'_> {
    /// What it asks for.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Its SGEs. Those with [`crate::DMA_LKEY`] have addresses for [`KernelQp`].
    pub fn sges(&self) -> &[Sge] {
        self.sges
    }

    /// Copies the data of an inline request to `to`, if that is its size.
    pub fn copy_inline(&self, mut to: &mut [u8]) -> Option<()> {
        self.request.inline.then_some(())?;
        for sge in self.sges {
            let room = to.get_mut(..sge.length as usize)?;
            let from = sge.address as *const c_void;
            // SAFETY: By the invariants, and `room` has as many bytes.
            unsafe { bindings::rgni_copy(room.as_mut_ptr().cast(), from, room.len()) };
            to = to.get_mut(sge.length as usize..)?;
        }
        to.is_empty().then_some(())
    }
}

/// A kernel client's send requests that are not queued yet.
///
/// # Invariants
///
/// `next` is null, or a chain that is valid for `'a` and is being posted to `qp`. `handle` is there
/// if it is for a datagram QP, and gives the number of any of the device's AHs.
pub struct SendWrs<'a> {
    next: *const ib_send_wr,
    qp: &'a KernelQp,
    ah: Option<unsafe fn(*const bindings::ib_ah) -> u32>,
}

/// # Safety
///
/// `request` is the start of the structure that its opcode calls for.
unsafe fn operation(request: *const ib_send_wr) -> Result<Operation> {
    // SAFETY: Each arm reads the structure of its opcode. The union's members are plain numbers.
    unsafe {
        let key = (*request).ex.invalidate_rkey;
        let immediate = key.to_ne_bytes();
        let rdma = || {
            let rdma = &*request.cast::<bindings::ib_rdma_wr>();
            RemoteAddr {
                address: rdma.remote_addr,
                key: rdma.rkey,
            }
        };
        let atomic = |make: fn(u64, u64) -> Atomic| {
            let atomic = &*request.cast::<bindings::ib_atomic_wr>();
            let remote = RemoteAddr {
                address: atomic.remote_addr,
                key: atomic.rkey,
            };
            Operation::Atomic(remote, make(atomic.compare_add, atomic.swap))
        };
        Ok(match (*request).opcode {
            bindings::IB_WR_SEND => Operation::Send(Extra::None),
            bindings::IB_WR_SEND_WITH_IMM => Operation::Send(Extra::Immediate(immediate)),
            bindings::IB_WR_SEND_WITH_INV => Operation::Send(Extra::Invalidate(key)),
            bindings::IB_WR_RDMA_WRITE => Operation::Write(rdma(), None),
            bindings::IB_WR_RDMA_WRITE_WITH_IMM => Operation::Write(rdma(), Some(immediate)),
            bindings::IB_WR_RDMA_READ => Operation::Read(rdma()),
            bindings::IB_WR_RDMA_READ_WITH_INV => Operation::ReadAndInvalidate(rdma()),
            bindings::IB_WR_ATOMIC_CMP_AND_SWP => {
                atomic(|compare, swap| Atomic::CompareSwap { compare, swap })
            }
            bindings::IB_WR_ATOMIC_FETCH_AND_ADD => atomic(|addend, _| Atomic::FetchAdd(addend)),
            bindings::IB_WR_LOCAL_INV => Operation::Invalidate(key),
            bindings::IB_WR_REG_MR => {
                let register = &*request.cast::<bindings::ib_reg_wr>();
                require(!register.mr.is_null(), EINVAL)?;
                // Clients may change the address after they have mapped the pages.
                let (start, length) = ((*register.mr).iova, (*register.mr).length);
                Operation::Register(MrRange {
                    key: register.key,
                    access: Access(register.access as u32),
                    start,
                    length,
                })
            }
            _ => return Err(EINVAL),
        })
    }
}

impl<'a> SendWrs<'a> {
    /// # Safety
    ///
    /// `posted` is in the chain.
    unsafe fn convert(&self, posted: *const ib_send_wr) -> Result<SendWr<'a>> {
        // SAFETY: By the invariants. A datagram QP's sends are `ib_ud_wr`.
        unsafe {
            let operation = operation(posted)?;
            let mut destination = Destination::default();
            if let (Some(number), Operation::Send(_)) = (self.ah, operation) {
                let datagram = &*posted.cast::<bindings::ib_ud_wr>();
                require(!datagram.ah.is_null(), EINVAL)?;
                let (qp, qkey) = (datagram.remote_qpn, datagram.remote_qkey);
                destination = Destination {
                    ah: number(datagram.ah),
                    qp,
                    qkey,
                };
            }
            let has = |flag| (*posted).send_flags & flag != 0;
            let request = Request {
                id: (*posted).__bindgen_anon_1.wr_id,
                operation,
                destination,
                fence: has(bindings::IB_SEND_FENCE),
                signalled: has(bindings::IB_SEND_SIGNALED),
                solicited: has(bindings::IB_SEND_SOLICITED),
                inline: has(bindings::IB_SEND_INLINE),
            };
            Ok(SendWr {
                request,
                sges: sges((*posted).sg_list, (*posted).num_sge)?,
            })
        }
    }

    /// Queues each request that `accept` takes, up to the first that fails. That runs under the
    /// lock of the [`KernelQp`].
    pub fn post_each(&mut self, mut accept: impl FnMut(&SendWr<'_>) -> Result) -> Result {
        while !self.next.is_null() {
            // SAFETY: By the invariants. The status of the post follows from `next`.
            unsafe {
                let (after, SendWr { request, sges }) =
                    ((*self.next).next, self.convert(self.next)?);
                self.qp
                    .record(&request, sges, |sges| accept(&SendWr { request, sges }))?;
                self.next = after;
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// `handle` is a live one of a device of `P`.
unsafe fn ah_number<P: Provider>(ah: *const bindings::ib_ah) -> u32 {
    // SAFETY: By the requirements.
    unsafe { AhObject::<P>::state(ah) }.number()
}

pub(super) unsafe extern "C" fn sends<P: Provider>(
    qp: *mut ib_qp,
    first: *const ib_send_wr,
    failed: *mut *const ib_send_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    let ((_, state, _, kernel), kind) = unsafe { (QpObject::<P>::state(qp), (*qp).qp_type) };
    let Some(kernel) = kernel else {
        // A process could pass requests in the command, with addresses that nothing has checked.
        let result = require(first.is_null(), EINVAL).and_then(|()| state.doorbell());
        // SAFETY: By the core's contract.
        return status(|| result.inspect_err(|_| unsafe { failed.write(first) }));
    };
    let datagrams = matches!(kind, bindings::IB_QPT_UD | bindings::IB_QPT_GSI);
    let mut chain = SendWrs {
        next: first,
        qp: &kernel.0,
        ah: datagrams.then_some(ah_number::<P> as unsafe fn(_) -> _),
    };
    let result = state.post_sends(&mut chain);
    // SAFETY: By the core's contract.
    unsafe { outcome(result, chain.next, failed) }
}
