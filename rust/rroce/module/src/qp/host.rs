// SPDX-License-Identifier: GPL-2.0

//! What a QP's engine sees of the device.

use core::cell::Cell;

use kernel::sync::{rcu, Arc};
use rgni_provider::{KernelQp, QpHandlers};
use rgni_roce::{
    Access, Bind, Bytes, Completion, Counter, Denied, Event, Host, MrRange, Mtu, Overrun, Path,
    RemoteAddr, Sge, WcOpcode, WcStatus,
};
use rgni_util::must;

use crate::convert;
use crate::cq::CqCore;
use crate::mr::Keys;
use crate::pd::PdId;
use crate::port::Port;
use crate::receives::Receives;
use crate::ring::Ring;
use crate::srq::SrqCore;

/// Where receives come from.
pub(super) enum RecvSource {
    Own(Receives),
    Shared(Arc<SrqCore>),
}

pub(super) struct Queues {
    pub(super) port: Arc<Port>,
    pub(super) number: u32,
    pub(super) pd: PdId,
    pub(super) sends: Ring,
    pub(super) source: RecvSource,
    pub(super) send_cq: Arc<CqCore>,
    pub(super) recv_cq: Arc<CqCore>,
    pub(super) handlers: QpHandlers,
    pub(super) kernel: Option<Arc<KernelQp>>,
}

impl Queues {
    #[inline]
    pub(super) fn keys(&self) -> Keys<'_> {
        Keys {
            table: &self.port.keys,
            pd: self.pd,
            qp: self.number,
            kernel: self.kernel.as_deref(),
        }
    }

    /// What an AH of the QP's PD stands for.
    pub(super) fn path(&self, ah: u32) -> Option<Path> {
        let rcu = rcu::read_lock();
        let route = self.port.ahs.get(ah, &rcu)?;
        (route.pd == self.pd).then_some(route.path)
    }
}

/// The events that are yet to be delivered.
#[derive(Clone, Copy, Default)]
pub(super) struct Events(u8);

impl Events {
    pub(super) fn any(self) -> bool {
        self.0 != 0
    }

    /// In the order in which they can happen.
    pub(super) fn iter(self) -> impl Iterator<Item = Event> {
        use Event::*;
        let all = [
            Established,
            Drained,
            InvalidRequest,
            AccessViolation,
            Fatal,
            LastReceive,
        ];
        all.into_iter()
            .filter(move |event| self.0 & (1 << *event as u8) != 0)
    }
}

pub(super) struct QpHost<'a> {
    pub(super) queues: &'a Queues,
    pub(super) events: &'a Cell<Events>,
    /// Flags for the handlers of the send and the receive CQ, if the caller is to run those.
    pub(super) handlers_due: Option<&'a [Cell<bool>; 2]>,
}

impl QpHost<'_> {
    #[inline]
    fn keys(&self) -> Keys<'_> {
        self.queues.keys()
    }
}

#[inline]
fn write(keys: &Keys<'_>, to: RemoteAddr, wanted: Access, from: Bytes<'_>) -> Result<(), Denied> {
    keys.open(to, wanted, from.len(), |pages, offset| {
        from.try_each(|done, piece| pages.write(offset.checked_add(done as u64)?, piece))
    })
}

/// The same for a kernel client's own memory, whose SGE the engine has checked.
#[inline]
fn write_lent(
    to: RemoteAddr,
    from: Bytes<'_>,
    write: impl Fn(u64, &[u8]) -> Option<()>,
) -> Result<(), Denied> {
    must!(from.try_each(|done, piece| write(to.address.wrapping_add(done as u64), piece)))
        .ok_or(Denied)
}

impl Host for QpHost<'_> {
    fn peek_send(&self, ahead: u32, to: &mut [u8]) -> bool {
        self.queues.sends.peek(ahead, to)
    }

    fn retire_send(&self) {
        // The record first, since a post that finds a free slot expects room there too.
        if let Some(kernel) = &self.queues.kernel {
            must!(kernel.retire_send());
        }
        self.queues.sends.consume(1);
    }

    fn take_receive(&self, to: &mut [u8], suits: impl FnOnce(&[u8]) -> bool) -> Option<bool> {
        let kernel = self.queues.kernel.as_deref();
        match &self.queues.source {
            RecvSource::Own(queue) => queue.take(kernel, to, suits),
            RecvSource::Shared(queue) => queue.take(kernel, to, suits),
        }
    }

    fn complete(&self, completion: &Completion) -> Result<(), Overrun> {
        let queues = self.queues;
        let (to, due) = match completion.kind.is_receive() {
            false => (&queues.send_cq, self.handlers_due.map(|[due, _]| due)),
            true => (&queues.recv_cq, self.handlers_due.map(|[_, due]| due)),
        };
        if completion.kind == WcOpcode::Receive && completion.status == WcStatus::Success {
            queues.port.count(Counter::Receive);
        }
        let cqe = queues
            .kernel
            .as_ref()
            .and_then(|kernel| kernel.complete(convert::wc(completion)));
        to.push(completion, queues.number, cqe, due)
    }

    fn check(&self, range: Sge, wanted: Access) -> Result<(), Denied> {
        let at = RemoteAddr {
            address: range.address,
            key: range.key,
        };
        let keys = self.keys();
        match keys.kernel_memory(at.key, wanted) {
            Some(_) => Ok(()),
            None => keys.open(at, wanted, range.length as usize, |_, _| Some(())),
        }
    }

    fn write(&self, to: RemoteAddr, wanted: Access, from: Bytes<'_>) -> Result<(), Denied> {
        match self.keys().kernel_memory(to.key, wanted) {
            Some(kernel) => write_lent(to, from, |at, piece| kernel.write(at, piece)),
            None => write(&self.keys(), to, wanted, from),
        }
    }

    fn write_received(&self, to: RemoteAddr, from: Bytes<'_>) -> Result<(), Denied> {
        if let Some(kernel) = self.keys().kernel_memory(to.key, Access::LOCAL_WRITE) {
            return write_lent(to, from, |at, piece| kernel.write_received(at, piece));
        }
        let pd = match &self.queues.source {
            RecvSource::Own(_) => self.queues.pd,
            RecvSource::Shared(queue) => queue.pd,
        };
        write(&Keys { pd, ..self.keys() }, to, Access::LOCAL_WRITE, from)
    }

    fn update(
        &self,
        at: RemoteAddr,
        wanted: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Denied> {
        self.keys()
            .open(at, wanted, 8, |pages, offset| pages.update(offset, change))
    }

    fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Denied> {
        self.keys().invalidate(key, by_peer)
    }

    fn bind(&self, bind: &Bind) -> Result<(), Denied> {
        self.keys().bind(bind)
    }

    fn register(&self, ahead: u32, range: &MrRange) -> Result<(), Denied> {
        let kernel = must!(self.queues.kernel.as_ref()).ok_or(Denied)?;
        self.keys()
            .register(range, |mr, reg| kernel.register(ahead, mr, reg))
    }

    fn path(&self, ah: u32) -> Option<Path> {
        self.queues.path(ah)
    }

    fn mtu(&self) -> Mtu {
        self.queues.port.mtu()
    }

    fn raise(&self, event: Event) {
        self.events
            .set(Events(self.events.get().0 | (1 << event as u8)));
    }

    fn count(&self, counter: Counter) {
        use Counter::*;

        self.queues.port.count(counter);
        if let Retransmitted | SequenceNak | RnrNak | Probe | Timeout | RetriesExceeded
        | RnrRetriesExceeded = counter
        {
            rgni_provider::trace_recovery(self.queues.number, counter.name());
        }
    }
}
