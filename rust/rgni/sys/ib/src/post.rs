// SPDX-License-Identifier: GPL-2.0

//! The work of a QP.
//!
//! Each call writes its request straight into a [`Chain`], and [`Qp::ring`] hands that to the
//! device. A QP must be rung before its chain serves another.
//!
//! The errors are `EBUSY` if the QP or the MR is in the wrong state, `EINVAL` for a bad argument,
//! `ENOSPC` if the chain is full, and `ENOMEM`.

use crate::{
    bindings,
    buffer::{DmaBuffer, DmaDirection},
    chain::{Chain, SendWr},
    cm::Ah,
    cq::{Wc, WrId},
    mr::{Mr, RemoteAddr},
    qp::{Qp, Readiness, GSI_QKEY},
    send_queue::{EndedWr, WrHeld},
    sg_table::{dma_len, SgTable},
};
use kernel::{prelude::*, sync::Arc};

/// The QP that receives MADs.
const GSI_QP: u32 = 1;

/// What an atomic does to a word.
#[derive(Clone, Copy)]
pub enum AtomicOpcode {
    /// Adds this.
    FetchAdd(u64),
    /// Replaces the first value by the second.
    CompareSwap(u64, u64),
}

/// A failure, with the buffer that the call would have taken.
type Refusable = Result<(), (Error, DmaBuffer)>;

impl Qp {
    /// Sees to room for one piece of work, in the chain and in the queue.
    #[inline(always)]
    fn begin(&mut self, chain: &mut Chain, needs: Readiness, sges: u32) -> Result<WrId> {
        let staged = self.queue.has_staged();
        if self.readiness != needs || (staged && !chain.serves(self.queue.number)) {
            return Err(EBUSY);
        }
        if !staged {
            chain.restart(self.queue.number);
        }
        if !chain.has_room(1, sges) {
            return Err(ENOSPC);
        }
        self.queue.reserve()
    }

    #[inline]
    fn sge(&self, addr: u64, length: u32) -> bindings::ib_sge {
        let lkey = self.local_key;
        bindings::ib_sge { addr, length, lkey }
    }

    /// Hands the start of a buffer to the device.
    #[inline(always)]
    fn give(&self, buffer: &mut DmaBuffer, direction: DmaDirection, len: u32) -> Result<u64> {
        if len > buffer.size() {
            return Err(EINVAL);
        }
        buffer.give(self.live.pd().device(), direction, len)
    }

    /// Sends the first `len` bytes of a buffer, inline if they fit. Their arrival may invalidate
    /// a key of the peer's.
    #[inline(always)]
    pub fn send(
        &mut self,
        chain: &mut Chain,
        token: u64,
        mut buffer: DmaBuffer,
        len: u32,
        invalidate: Option<u32>,
    ) -> Refusable {
        let inline = len <= self.cap.inline.min(buffer.size());
        let prepared = match self.begin(chain, Readiness::Connected, 1) {
            Ok(id) if inline => Ok((id, buffer.as_ptr() as u64)),
            Ok(id) => (self.give(&mut buffer, DmaDirection::ToDevice, len)).map(|at| (id, at)),
            Err(error) => Err(error),
        };
        let (id, address) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err((error, buffer)),
        };
        let sge = (len != 0).then(|| self.sge(address, len));
        let complete = |mut plain: bindings::ib_send_wr| {
            if inline && len != 0 {
                plain.send_flags = bindings::IB_SEND_INLINE as c_int;
            }
            if let Some(key) = invalidate {
                plain.opcode = bindings::IB_WR_SEND_WITH_INV;
                plain.ex.invalidate_rkey = key;
            }
            SendWr { plain }
        };
        // SAFETY: `begin` saw to the room.
        unsafe { chain.push(id, bindings::IB_WR_SEND, sge, complete) };
        self.queue.push(token, WrHeld::Send(buffer));
        Ok(())
    }

    /// Sends a whole buffer from a UD QP to a peer's QP1.
    pub fn send_mad(&mut self, chain: &mut Chain, mut buffer: DmaBuffer, to: &Arc<Ah>) -> Result {
        if !to.is_in(self.live.pd().as_raw()) {
            return Err(EINVAL);
        }
        let (id, len) = (self.begin(chain, Readiness::Datagrams, 1)?, buffer.size());
        let sge = self.sge(self.give(&mut buffer, DmaDirection::ToDevice, len)?, len);
        let complete = |wr| SendWr {
            datagram: bindings::ib_ud_wr {
                wr,
                ah: to.raw.as_ptr(),
                remote_qpn: GSI_QP,
                remote_qkey: GSI_QKEY,
                ..Default::default()
            },
        };
        // SAFETY: `begin` saw to the room.
        unsafe { chain.push(id, bindings::IB_WR_SEND, [sge], complete) };
        self.queue.push(0, WrHeld::Datagram(buffer, to.clone()));
        Ok(())
    }

    /// Writes from, or reads into, `count` segments of a table from `first` on. `direction` says
    /// which, and must be that of the mapping.
    #[inline]
    pub fn rdma<T: Send + 'static>(
        &mut self,
        chain: &mut Chain,
        token: u64,
        direction: DmaDirection,
        (table, first, count): (&SgTable<T>, u32, u32),
        remote: RemoteAddr,
    ) -> Result {
        let fits = table.0.direction == direction
            && (1..=self.cap.sges).contains(&count)
            && Arc::ptr_eq(&table.0.device, self.live.pd().device());
        let rest = table.0.entries().get(first as usize..).filter(|_| fits);
        let entries = rest.and_then(|it| it.get(..count as usize)).ok_or(EINVAL)?;
        let id = self.begin(chain, Readiness::Connected, count)?;
        let opcode = match direction {
            DmaDirection::ToDevice => bindings::IB_WR_RDMA_WRITE,
            DmaDirection::FromDevice => bindings::IB_WR_RDMA_READ,
        };
        let sges = (entries.iter()).map(|entry| self.sge(entry.dma_address, dma_len(entry)));
        let complete = |wr| SendWr {
            rdma: bindings::ib_rdma_wr {
                wr,
                remote_addr: remote.address,
                rkey: remote.rkey,
            },
        };
        // SAFETY: `begin` saw to the room.
        unsafe { chain.push(id, opcode, sges, complete) };
        self.queue.push(token, WrHeld::Rdma(table.0.start_use()));
        Ok(())
    }

    /// Acts on a word of the peer's. The first eight bytes of `result` get its old value.
    pub fn atomic(
        &mut self,
        chain: &mut Chain,
        token: u64,
        mut result: DmaBuffer,
        word: RemoteAddr,
        opcode: AtomicOpcode,
    ) -> Result {
        let id = self.begin(chain, Readiness::Connected, 1)?;
        let sge = self.sge(self.give(&mut result, DmaDirection::FromDevice, 8)?, 8);
        let (opcode, compare_add, swap) = match opcode {
            AtomicOpcode::FetchAdd(addend) => (bindings::IB_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
            AtomicOpcode::CompareSwap(old, new) => (bindings::IB_WR_ATOMIC_CMP_AND_SWP, old, new),
        };
        let complete = |wr| SendWr {
            atomic: bindings::ib_atomic_wr {
                wr,
                remote_addr: word.address,
                rkey: word.rkey,
                compare_add,
                swap,
                ..Default::default()
            },
        };
        // SAFETY: `begin` saw to the room.
        unsafe { chain.push(id, opcode, [sge], complete) };
        self.queue.push(token, WrHeld::Atomic(result));
        Ok(())
    }

    /// Opens the key of a bound MR. A binding is registered once, so that nothing opens its key
    /// after an invalidation.
    pub fn register(&mut self, chain: &mut Chain, token: u64, mr: &mut Mr) -> Result {
        if !Arc::ptr_eq(&mr.0.pd, self.live.pd()) {
            return Err(EINVAL);
        }
        let (key, last_key, raw) = (mr.key(), mr.0.last_key, mr.0.raw.as_ptr());
        let binding = mr.0.binding.as_mut();
        let binding = (binding.filter(|it| it.registered_on.is_none())).ok_or(EBUSY)?;
        let id = self.begin(chain, Readiness::Connected, 0)?;
        let requests = self.live.pd().device().requests_per_work();
        if !chain.has_room(requests, 0) {
            return Err(ENOSPC);
        }
        let complete = |wr| SendWr {
            register: bindings::ib_reg_wr {
                wr,
                mr: raw,
                key,
                access: binding.access as c_int,
            },
        };
        // SAFETY: There is room for both.
        unsafe {
            if requests > 1 {
                push_invalidation(chain, id, last_key);
            }
            chain.push(id, bindings::IB_WR_REG_MR, None, complete);
        }
        binding.registered_on = Some(self.queue.number);
        self.queue.push(token, WrHeld::Register(mr.0.start_use()));
        Ok(())
    }

    /// Closes the key of a bound MR. For the same reason, that must surely run after the
    /// registration: on the same QP, or once that has been taken out of its own.
    pub fn invalidate(&mut self, chain: &mut Chain, token: u64, mr: &Mr) -> Result {
        if !Arc::ptr_eq(&mr.0.pd, self.live.pd()) {
            return Err(EINVAL);
        }
        let registered_on = mr.0.binding.as_ref().and_then(|it| it.registered_on);
        if registered_on.ok_or(EBUSY)? != self.queue.number && mr.is_in_use() {
            return Err(EBUSY);
        }
        let id = self.begin(chain, Readiness::Connected, 0)?;
        // SAFETY: `begin` saw to the room.
        unsafe { push_invalidation(chain, id, mr.key()) };
        self.queue
            .push(token, WrHeld::Invalidate(mr.invalidation()));
        Ok(())
    }

    /// Hands the QP's requests in `chain` to the device, with one signalled completion.
    ///
    /// After an error the first of them may run all the same, and nothing tells of their end.
    /// They and all later work end when the QP is [stopped](Qp::stop).
    #[inline]
    pub fn ring(&mut self, chain: &mut Chain) -> Result {
        if !self.queue.has_staged() {
            return Ok(());
        }
        self.jammed |= !chain.serves(self.queue.number);
        if !self.jammed {
            // SAFETY: The QP is live. The chain has all its staged work and nothing else, each
            // request suits the QP, and by the invariant all that they name is in the queue.
            let error = unsafe { bindings::rgni_ib_post_send(self.live.as_raw(), chain.finish()) };
            self.jammed = error != 0;
        }
        chain.restart(0);
        self.queue.ring();
        (!self.jammed).then_some(()).ok_or(EIO)
    }

    /// Ends the work that `wc` is for, and all before it. False if that is none of this QP's.
    #[inline]
    pub fn complete(&mut self, wc: &Wc<'_>) -> bool {
        self.queue.complete(wc.id(), wc.status())
    }

    /// Takes out the oldest work, if it has ended.
    #[inline]
    pub fn pop_ended(&mut self) -> Option<EndedWr> {
        self.queue.pop_ended()
    }

    /// The work that has been added and not taken out.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.queue.len()
    }
}

/// # Safety
///
/// The chain must have room for a request.
unsafe fn push_invalidation(chain: &mut Chain, id: WrId, key: u32) {
    let complete = |mut plain: bindings::ib_send_wr| {
        plain.ex.invalidate_rkey = key;
        SendWr { plain }
    };
    // SAFETY: By the caller's promise.
    unsafe { chain.push(id, bindings::IB_WR_LOCAL_INV, None, complete) };
}
