// SPDX-License-Identifier: GPL-2.0

//! What a kernel client has lent to a QP.
//!
//! An adapter trusts the addresses in a request. Here they are recorded as they are posted, and a
//! provider reaches only those of unfinished requests. A completion can be made only by giving a
//! request up, so the client never hears of an end while its buffer is still in reach.

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_base::{lock::IrqLock, new_irq_lock};

use crate::invariant::must;
use crate::memory::copy_in_order;
use crate::wqe::{alias, Effect, IbSge, Wqe, WqeList, DMA_LKEY};
use crate::{
    bindings, Cqe, FastMr, FastReg, FrameWriter, IbWcOpcode, QpHandlers, QueueCap, RecvQueue,
    Table, Wc, WcEx,
};

#[derive(Default)]
struct PostedWqes {
    sends: WqeList,
    /// The id of the latest send to be retired, until it is completed.
    retired: Option<u64>,
    /// The receive that is being filled.
    receive: WqeList,
    aliases: KVVec<IbSge>,
}

/// The unfinished requests of a kernel client's QP. A reset and the QP's end take them all away.
#[pin_data]
pub struct KernelQp {
    #[pin]
    posted: IrqLock<PostedWqes>,
    receives: Arc<RecvQueue>,
    shares_receives: bool,
    fast_mrs: Arc<Table<FastMr>>,
    handlers: QpHandlers,
    /// Addresses, which are only compared.
    pd: usize,
    send_cq: usize,
    recv_cq: usize,
}

impl KernelQp {
    /// One with no room.
    pub(crate) fn new(
        pd: *mut bindings::ib_pd,
        wanted: &bindings::ib_qp_init_attr,
        srq: Option<Arc<RecvQueue>>,
        fast_mrs: Arc<Table<FastMr>>,
        handlers: QpHandlers,
    ) -> Result<Arc<Self>> {
        let shares_receives = srq.is_some();
        let receives = srq.map_or_else(RecvQueue::new, Ok)?;
        let (pd, send_cq, recv_cq) = (
            pd as usize,
            wanted.send_cq as usize,
            wanted.recv_cq as usize,
        );
        let qp = pin_init!(Self {
            posted <- new_irq_lock!(PostedWqes::default()),
            receives,
            shares_receives,
            fast_mrs,
            handlers,
            pd,
            send_cq,
            recv_cq,
        });
        Arc::pin_init(qp, GFP_KERNEL)
    }

    /// Makes room for its sends, and for one receive of so many SGEs. It forgets what it has.
    pub fn allocate(&self, sends: QueueCap, sges: u32) -> Result {
        let mut new = PostedWqes {
            sends: WqeList::new(sends)?,
            retired: None,
            receive: WqeList::new(QueueCap { depth: 1, sges })?,
            aliases: KVVec::with_capacity(sends.sges as usize, GFP_KERNEL)?,
        };
        self.posted.with(|posted| core::mem::swap(posted, &mut new));
        Ok(())
    }

    /// Where its receives come from.
    pub fn receives(&self) -> &Arc<RecvQueue> {
        &self.receives
    }

    /// Forgets every request of its own.
    pub(crate) fn clear(&self) {
        self.posted.with(|posted| {
            posted.sends.clear();
            posted.receive.clear();
            posted.retired = None;
            if !self.shares_receives {
                self.receives.clear();
            }
        });
    }

    /// Records a send request if `accept` takes it, with its SGEs if it `lends` them. `accept`
    /// gets those, with aliases for the kernel addresses.
    ///
    /// # Safety
    ///
    /// The client is posting it to this QP, and is told of success if this returns that. If it
    /// `lends` the SGEs, those with the DMA key are readable until it ends, and writable if `wqe`
    /// says so.
    pub(crate) unsafe fn record(
        &self,
        wqe: Wqe,
        sges: &[IbSge],
        lends: bool,
        accept: impl FnOnce(&[IbSge]) -> Result,
    ) -> Result {
        self.posted.with(|PostedWqes { sends, aliases, .. }| {
            sends.check_room(sges.len())?;
            let lent = if lends { sges } else { &[] };
            aliases.clear();
            for (sge, index) in lent.iter().zip(0..=u8::MAX) {
                let addr = match sge.lkey {
                    DMA_LKEY => alias(sends.serial(sends.len()), index),
                    _ => sge.addr,
                };
                must!(aliases.push_within_capacity(IbSge { addr, ..*sge }).ok()).ok_or(EINVAL)?;
            }
            accept(aliases)?;
            // SAFETY: The client keeps them until it hears of this request or a later one, or of
            // a reset or the QP's end. It has left the list before each of those.
            unsafe { sends.push(wqe, lent) }
        })
    }

    /// Adds bytes of an unfinished send request to the open frame.
    #[inline]
    pub fn read(&self, alias: u64, length: usize, to: &mut FrameWriter) -> Option<()> {
        self.posted.with(|posted| {
            let (from, _) = posted.sends.resolve(alias, length)?;
            // SAFETY: They are readable while the request is in the list, and no frame is lent.
            unsafe { to.append_from(from, length) }
        })
    }

    /// Copies `from` into an unfinished read or atomic.
    #[inline]
    pub fn write(&self, alias: u64, from: &[u8]) -> Option<()> {
        self.posted.with(|posted| {
            let (to, writable) = posted.sends.resolve(alias, from.len())?;
            // SAFETY: They are writable while the request is in the list.
            writable.then(|| unsafe { copy_in_order(to, from) })
        })
    }

    /// Copies `from` into the receive that is being filled.
    #[inline]
    pub fn write_received(&self, address: u64, from: &[u8]) -> Option<()> {
        self.posted.with(|posted| {
            let (to, writable) = posted.receive.find(address, from.len())?;
            // SAFETY: As in `write`.
            writable.then(|| unsafe { copy_in_order(to, from) })
        })
    }

    /// Opens `mr` for the request with `ahead` others before it, if that asks for it. Only once.
    pub fn register(&self, ahead: u32, mr: &FastMr, reg: FastReg) -> Option<()> {
        self.posted.with(|PostedWqes { sends, .. }| {
            let asked = sends.get(ahead).map(|(wqe, _)| wqe.effect);
            if asked != Some(Effect::Register(reg.key)) {
                return None;
            }
            sends.set_effect(ahead, Effect::None);
            mr.register(self.pd, reg, (self.address(), sends.serial(ahead)))
        })
    }

    fn address(&self) -> usize {
        core::ptr::from_ref(self) as usize
    }

    /// The client takes its pages back once it hears that a key is invalid. So this does not rest
    /// on the provider having closed them. A later request of this QP may have opened others.
    fn close(&self, key: u32, sends: &WqeList) {
        let is_later = |(qp, serial): (usize, u32)| {
            qp == self.address() && serial.wrapping_sub(sends.serial(0)) < sends.len()
        };
        if let Some(mr) = self.fast_mrs.get(key >> 8, &rcu::read_lock()) {
            mr.close(self.pd, key, is_later);
        }
    }

    /// Gives up the oldest send request, if there is one.
    #[inline]
    pub fn retire_send(&self) -> Option<()> {
        self.posted.with(|posted| {
            let wqe = posted.sends.pop()?;
            if let Effect::Invalidate(key) = wqe.effect {
                self.close(key, &posted.sends);
            }
            posted.retired = Some(wqe.id);
            Some(())
        })
    }

    /// Shows `suits` the SGEs of the oldest receive, and starts to fill it if that agrees.
    /// Returns the answer, or `None` if there is no receive.
    #[inline]
    pub fn take_receive(&self, suits: impl FnOnce(&[IbSge]) -> bool) -> Option<bool> {
        self.posted.with(|posted| {
            self.receives.list.with(|queue| {
                if !suits(queue.get(0)?.1) {
                    return Some(false);
                }
                // SAFETY: The QP's own queue is cleared with it, and a shared one outlives it.
                let moved = unsafe { queue.move_to(&mut posted.receive) };
                Some(must!(moved).is_some())
            })
        })
    }

    /// Completes the send that was just retired, or gives up the receive that was being filled.
    #[inline]
    pub fn complete(&self, wc: Wc) -> Option<Cqe> {
        let (id, cq) = self.posted.with(|posted| {
            if !matches!(wc.opcode, IbWcOpcode::Recv | IbWcOpcode::RecvRdmaWithImm) {
                return Some((posted.retired.take()?, self.send_cq));
            }
            if let WcEx::InvalidateRkey(key) = wc.ex {
                self.close(key, &WqeList::default());
            }
            Some((posted.receive.pop()?.id, self.recv_cq))
        })?;
        // INVARIANT: The request has left its list, and its id was taken.
        Some(Cqe {
            id,
            wc,
            qp: self.handlers.clone(),
            cq,
        })
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_kernel_qp)]
mod tests {
    use super::*;
    use crate::fast_mr::Deregistration;
    use crate::handlers::Attachment;
    use crate::IbWcStatus;

    const KEY: u32 = 0x177;

    fn start(fast_mrs: Arc<Table<FastMr>>) -> Result<Arc<KernelQp>> {
        let pd = core::ptr::null_mut();
        // SAFETY: A null object is never used.
        let handlers = unsafe { Attachment::new(core::ptr::null_mut()) }?.0.clone();
        let qp = KernelQp::new(pd, &Default::default(), None, fast_mrs, handlers)?;
        qp.allocate(QueueCap { depth: 3, sges: 1 }, 1)?;
        Ok(qp)
    }

    /// Returns the alias of the buffer.
    ///
    /// # Safety
    ///
    /// The buffer is left alone until the request has ended.
    unsafe fn post(
        qp: &KernelQp,
        effect: Effect,
        writable: bool,
        buffer: &mut [u8],
    ) -> Result<u64> {
        let wqe = Wqe {
            id: 7,
            effect,
            writable,
        };
        let sge = IbSge {
            addr: buffer.as_mut_ptr() as u64,
            length: buffer.len() as u32,
            lkey: DMA_LKEY,
        };
        let mut alias = 0;
        let accept = |aliases: &[IbSge]| {
            alias = aliases.first().map_or(0, |first| first.addr);
            Ok(())
        };
        // SAFETY: By the requirements.
        unsafe { qp.record(wqe, &[sge], true, accept) }?;
        Ok(alias)
    }

    #[test]
    fn a_buffer_is_out_of_reach_before_its_completion_exists() -> Result {
        let (qp, mut source, mut sink) = (start(Table::new(1..=9)?)?, [1], [0]);
        let mut frame = FrameWriter::default();
        frame.begin(8, false).ok_or(ENOMEM)?;
        let wc = Wc {
            status: IbWcStatus::Success,
            opcode: IbWcOpcode::Send,
            byte_len: 0,
            ex: WcEx::None,
            source: None,
        };
        // SAFETY: Neither is touched before the QP is cleared.
        let (from, to) = unsafe {
            (
                post(&qp, Effect::None, false, &mut source)?,
                post(&qp, Effect::None, true, &mut sink)?,
            )
        };
        assert!(qp.read(from, 1, &mut frame).is_some() && qp.write(from, &[2]).is_none());
        assert!(qp.complete(wc).is_none() && qp.retire_send().is_some());
        assert!(qp.read(from, 1, &mut frame).is_none());
        assert!(qp.complete(wc).is_some_and(|cqe| cqe.id == 7));
        assert!(qp.complete(wc).is_none() && qp.write(to, &[3]).is_some());
        qp.clear();
        assert!(qp.write(to, &[4]).is_none());
        assert!(source == [1] && sink == [3] && frame.end().ok_or(EINVAL)?.bytes() == [1]);
        Ok(())
    }

    #[test]
    fn only_a_posted_request_opens_an_mr_and_an_invalidation_always_closes_it() -> Result {
        let (table, mr) = (Table::new(1..=9)?, FastMr::new(core::ptr::null_mut(), 1)?);
        let (owner, qp) = (Deregistration::new(&table, mr.clone(), KEY)?, start(table)?);
        let is_open = || mr.with_pages(|_, _| ()).is_some();
        let reg = FastReg {
            key: KEY,
            access: 0,
            iova: 0,
            length: 0,
        };
        let (register, invalidate) = (Effect::Register(KEY), Effect::Invalidate(KEY));
        assert!(qp.register(0, &mr, reg).is_none());
        for effect in [register, invalidate, register] {
            // SAFETY: There are no bytes.
            unsafe { post(&qp, effect, false, &mut []) }?;
        }
        assert!(qp.register(1, &mr, reg).is_none() && qp.register(0, &mr, reg).is_some());
        assert!(qp.retire_send().is_some() && is_open());
        assert!(qp.retire_send().is_some() && !is_open());
        assert!(qp.register(0, &mr, reg).is_some() && is_open());
        drop(owner);
        assert!(!is_open());
        Ok(())
    }
}
