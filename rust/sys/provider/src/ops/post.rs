// SPDX-License-Identifier: GPL-2.0

//! Kernel clients' chains of requests, and processes' doorbells.

use core::marker::PhantomData;
use core::{ptr, slice};

use kernel::prelude::*;
use rgni_roce::{Access, Atomic, Destination, Extra, Grant, Operation, Remote, Request, Segment};

use super::{require, status, HandleObject, PairObject, SrqObject};
use crate::bindings::{self, ib_qp, ib_recv_wr, ib_send_wr};
use crate::{AddressHandle, AllMemory, Pair, Provider, SharedQueue};

kernel::static_assert!(size_of::<Segment>() == size_of::<bindings::ib_sge>());

/// # Safety
///
/// If `count` is positive, `list` has that many for `'a`.
unsafe fn segments<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [Segment]> {
    match usize::try_from(count)? {
        0 => Ok(&[]),
        // SAFETY: By the requirements, and the two types have one layout.
        count => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
    }
}

/// Each request's id and segments. The last one that was taken is blamed for a failure.
///
/// # Invariants
///
/// `next` is null, or a chain that is valid for `'a`.
pub struct Receives<'a> {
    next: *const ib_recv_wr,
    taken: *const ib_recv_wr,
    _call: PhantomData<&'a ()>,
}

impl<'a> Iterator for Receives<'a> {
    type Item = Result<(u64, &'a [Segment])>;

    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: By the invariants. Either member of the union is a plain number.
        unsafe {
            let request = self.next.as_ref()?;
            (self.taken, self.next) = (self.next, request.next);
            Some(
                segments(request.sg_list, request.num_sge)
                    .map(|list| (request.__bindgen_anon_1.wr_id, list)),
            )
        }
    }
}

/// # Safety
///
/// The arguments are those of an operation that posts receives.
unsafe fn post_receives(
    first: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
    post: impl FnOnce(&mut Receives<'_>) -> Result,
) -> c_int {
    let mut chain = Receives {
        next: first,
        taken: first,
        _call: PhantomData,
    };
    // SAFETY: By the core's contract.
    status(|| post(&mut chain).inspect_err(|_| unsafe { failed.write(chain.taken) }))
}

pub(super) unsafe extern "C" fn receives<P: Provider>(
    pair: *mut ib_qp,
    first: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        post_receives(first, failed, |chain| {
            PairObject::<P>::state(pair).1.post_receives(chain)
        })
    }
}

pub(super) unsafe extern "C" fn shared_receives<P: Provider>(
    queue: *mut bindings::ib_srq,
    first: *const ib_recv_wr,
    failed: *mut *const ib_recv_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    unsafe {
        post_receives(first, failed, |chain| {
            SrqObject::<P>::state(queue).1.post(chain)
        })
    }
}

/// A kernel client's send request.
///
/// # Invariants
///
/// Both are as the client posted them. So if it is inline, its segments are kernel addresses.
pub struct Posted<'a> {
    request: Request,
    segments: &'a [Segment],
}

impl Posted<'_> {
    /// What it asks for.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Its segments.
    pub fn segments(&self) -> &[Segment] {
        self.segments
    }

    /// Copies the data of an inline request to `to`, if that is its size.
    pub fn copy_inline(&self, mut to: &mut [u8]) -> Option<()> {
        self.request.inline.then_some(())?;
        for segment in self.segments {
            AllMemory(()).read(segment.address, to.get_mut(..segment.length as usize)?);
            to = to.get_mut(segment.length as usize..)?;
        }
        to.is_empty().then_some(())
    }
}

/// The requests of a chain. The last one that was taken is blamed for a failure.
///
/// # Invariants
///
/// `next` is null, or a kernel client's chain that is valid for `'a`. `handle` is there if it is
/// for a datagram pair, and gives the number of any of the device's address handles.
pub struct Sends<'a> {
    next: *const ib_send_wr,
    taken: *const ib_send_wr,
    handle: Option<unsafe fn(*const bindings::ib_ah) -> u32>,
    _call: PhantomData<&'a ()>,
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
            Remote {
                address: rdma.remote_addr,
                key: rdma.rkey,
            }
        };
        let atomic = |make: fn(u64, u64) -> Atomic| {
            let atomic = &*request.cast::<bindings::ib_atomic_wr>();
            let remote = Remote {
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
                Operation::Register(Grant {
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

impl<'a> Sends<'a> {
    /// # Safety
    ///
    /// `posted` is in the chain.
    unsafe fn convert(&self, posted: *const ib_send_wr) -> Result<Posted<'a>> {
        // SAFETY: By the invariants. A datagram pair's sends are `ib_ud_wr`.
        unsafe {
            let operation = operation(posted)?;
            let mut destination = Destination::default();
            if let (Some(number), Operation::Send(_)) = (self.handle, operation) {
                let datagram = &*posted.cast::<bindings::ib_ud_wr>();
                require(!datagram.ah.is_null(), EINVAL)?;
                let (queue_pair, queue_key) = (datagram.remote_qpn, datagram.remote_qkey);
                destination = Destination {
                    handle: number(datagram.ah),
                    queue_pair,
                    queue_key,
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
            Ok(Posted {
                request,
                segments: segments((*posted).sg_list, (*posted).num_sge)?,
            })
        }
    }
}

impl<'a> Iterator for Sends<'a> {
    type Item = Result<Posted<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: By the invariants.
        unsafe {
            (self.taken, self.next) = (self.next, self.next.as_ref()?.next);
            Some(self.convert(self.taken))
        }
    }
}

/// # Safety
///
/// `handle` is a live one of a device of `P`.
unsafe fn handle_number<P: Provider>(handle: *const bindings::ib_ah) -> u32 {
    // SAFETY: By the requirements.
    unsafe { HandleObject::<P>::state(handle) }.number()
}

pub(super) unsafe extern "C" fn sends<P: Provider>(
    pair: *mut ib_qp,
    first: *const ib_send_wr,
    failed: *mut *const ib_send_wr,
) -> c_int {
    // SAFETY: By the core's contract.
    let (state, kind, owner) = unsafe {
        (
            &PairObject::<P>::state(pair).1,
            (*pair).qp_type,
            (*pair).uobject,
        )
    };
    let datagrams = matches!(kind, bindings::IB_QPT_UD | bindings::IB_QPT_GSI);
    let handle = datagrams.then_some(handle_number::<P> as unsafe fn(_) -> _);
    let mut chain = Sends {
        next: ptr::null(),
        taken: first,
        handle,
        _call: PhantomData,
    };
    let result = if owner.is_null() {
        chain.next = first;
        state.post_sends(&mut chain)
    } else {
        // A process could pass requests in the command, with addresses that nothing has checked.
        require(first.is_null(), EINVAL).and_then(|()| state.ring())
    };
    // SAFETY: By the core's contract.
    status(|| result.inspect_err(|_| unsafe { failed.write(chain.taken) }))
}
