// SPDX-License-Identifier: GPL-2.0

//! What a kernel client has lent to a QP.
//!
//! An adapter trusts the addresses in a request. Here they are recorded as they are posted, and a
//! provider reaches only those of unfinished requests. A completion can be made only by giving a
//! request up, so the client never hears of an end while its buffer is still in reach.

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_roce::{Completion, Denied, Extra, MrRange, Operation, Request, Sge};
use rgni_util::must;

use crate::memory::copy_in_order;
use crate::wqe::{alias, Effect, Wqe, WqeList, DMA_LKEY};
use crate::{bindings, FastMr, Frame, QpHandlers, QueueCap, RecvQueue, Table};

/// A completion of a request that was posted, on its way to the client.
pub struct Cqe {
    pub(crate) completion: Completion,
    pub(crate) qp: QpHandlers,
    /// The address of the CQ that the client expects it in.
    pub(crate) cq: usize,
}

#[derive(Default)]
struct PostedWqes {
    sends: WqeList,
    /// The id of the latest send to be retired, until it is completed.
    retired: Option<u64>,
    /// The receive that is being filled.
    receive: WqeList,
    aliases: KVVec<Sge>,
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

    /// Records a send request if `accept` takes it. That gets aliases for the kernel addresses.
    ///
    /// # Safety
    ///
    /// The client is posting it to this QP, and is told of success if this returns that.
    pub(crate) unsafe fn record(
        &self,
        request: &Request,
        sges: &[Sge],
        accept: impl FnOnce(&[Sge]) -> Result,
    ) -> Result {
        let effect = match (request.operation, sges.first()) {
            (Operation::Register(range), _) => Effect::Register(range.key),
            (Operation::Invalidate(key), _) => Effect::Invalidate(key),
            (Operation::ReadAndInvalidate(_), Some(first)) => Effect::Invalidate(first.key),
            _ => Effect::None,
        };
        let wqe = Wqe {
            id: request.id,
            effect,
            writable: !request.operation.is_push(),
        };
        self.posted.with(|PostedWqes { sends, aliases, .. }| {
            sends.check_room(sges.len())?;
            // Inline data is the client's again once the post returns.
            let posted = match request.inline || request.operation.is_local() {
                true => &[],
                false => sges,
            };
            aliases.clear();
            for (sge, index) in posted.iter().zip(0..=u8::MAX) {
                let address = match sge.key {
                    DMA_LKEY => alias(sends.serial(sends.len()), index),
                    _ => sge.address,
                };
                let aliased = Sge { address, ..*sge };
                must!(aliases.push_within_capacity(aliased)).map_err(|_| EINVAL)?;
            }
            accept(if request.inline { sges } else { aliases })?;
            // SAFETY: The client keeps them until it hears of this request or a later one, or of
            // a reset or the QP's end. It has left the list before each of those.
            unsafe { sends.push(wqe, posted) }
        })
    }

    /// Adds bytes of an unfinished send request to a packet.
    #[inline]
    pub fn read(&self, alias: u64, length: usize, to: &mut Frame) -> Option<()> {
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
    pub fn register(&self, ahead: u32, mr: &FastMr, range: MrRange) -> Result<(), Denied> {
        self.posted.with(|PostedWqes { sends, .. }| {
            let asked = sends.get(ahead).map(|(wqe, _)| wqe.effect);
            if asked != Some(Effect::Register(range.key)) {
                return Err(Denied);
            }
            sends.set_effect(ahead, Effect::None);
            mr.register(self.pd, range, (self.address(), sends.serial(ahead)))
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
    pub fn take_receive(&self, suits: impl FnOnce(&[Sge]) -> bool) -> Option<bool> {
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
    /// The id is the request's own, whatever `completion` says.
    #[inline]
    pub fn complete(&self, completion: &Completion) -> Option<Cqe> {
        let (id, cq) = self.posted.with(|posted| {
            if !completion.kind.is_receive() {
                return Some((posted.retired.take()?, self.send_cq));
            }
            if let Extra::Invalidate(key) = completion.extra {
                self.close(key, &WqeList::default());
            }
            Some((posted.receive.pop()?.id, self.recv_cq))
        })?;
        Some(Cqe {
            completion: Completion { id, ..*completion },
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
    use rgni_roce::{Access, RemoteAddr, WcOpcode, WcStatus};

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
    unsafe fn post(qp: &KernelQp, operation: Operation, buffer: &mut [u8]) -> Result<u64> {
        let request = Request {
            id: 7,
            operation,
            destination: Default::default(),
            fence: false,
            signalled: true,
            solicited: false,
            inline: false,
        };
        let sge = Sge {
            address: buffer.as_mut_ptr() as u64,
            length: buffer.len() as u32,
            key: DMA_LKEY,
        };
        let mut alias = 0;
        let accept = |aliases: &[Sge]| {
            alias = aliases.first().map_or(0, |first| first.address);
            Ok(())
        };
        // SAFETY: By the requirements.
        unsafe { qp.record(&request, &[sge], accept) }?;
        Ok(alias)
    }

    #[test]
    fn a_buffer_is_out_of_reach_before_its_completion_exists() -> Result {
        let (qp, mut source, mut sink) = (start(Table::new(1..=9)?)?, [1], [0]);
        let mut frame = Frame::with_capacity(8).ok_or(ENOMEM)?;
        let forged = Completion::new(0xbad, WcStatus::Success, WcOpcode::Send, 0);
        // SAFETY: Neither is touched before the QP is cleared.
        let (from, to) = unsafe {
            (
                post(&qp, Operation::Send(Extra::None), &mut source)?,
                post(&qp, Operation::Read(RemoteAddr::default()), &mut sink)?,
            )
        };
        assert!(qp.read(from, 1, &mut frame).is_some() && qp.write(from, &[2]).is_none());
        assert!(qp.complete(&forged).is_none() && qp.retire_send().is_some());
        assert!(qp.read(from, 1, &mut frame).is_none());
        assert!(qp
            .complete(&forged)
            .is_some_and(|cqe| cqe.completion.id == 7));
        assert!(qp.complete(&forged).is_none() && qp.write(to, &[3]).is_some());
        qp.clear();
        assert!(qp.write(to, &[4]).is_none());
        assert!(source == [1] && sink == [3] && frame.bytes() == [1]);
        Ok(())
    }

    #[test]
    fn only_a_posted_request_opens_an_mr_and_an_invalidation_always_closes_it() -> Result {
        let (table, mr) = (Table::new(1..=9)?, FastMr::new(core::ptr::null_mut(), 1)?);
        let (owner, qp) = (Deregistration::new(&table, mr.clone(), KEY)?, start(table)?);
        let is_open = || mr.with_pages(|_, _| ()).is_some();
        let range = MrRange {
            key: KEY,
            access: Access(0),
            start: 0,
            length: 0,
        };
        let (register, invalidate) = (Operation::Register(range), Operation::Invalidate(KEY));
        assert!(qp.register(0, &mr, range).is_err());
        for operation in [register, invalidate, register] {
            // SAFETY: There are no bytes.
            unsafe { post(&qp, operation, &mut []) }?;
        }
        assert!(qp.register(1, &mr, range).is_err() && qp.register(0, &mr, range).is_ok());
        assert!(qp.retire_send().is_some() && is_open());
        assert!(qp.retire_send().is_some() && !is_open());
        assert!(qp.register(0, &mr, range).is_ok() && is_open());
        drop(owner);
        assert!(!is_open());
        Ok(())
    }
}
