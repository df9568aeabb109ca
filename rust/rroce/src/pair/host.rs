// SPDX-License-Identifier: GPL-2.0

//! What a queue pair's engine sees of the device.

use core::cell::Cell;

use kernel::sync::{rcu, Arc};
use rgni_provider::PairConsumer;
use rgni_roce::{
    Access, Bind, Completion, Counter, Denied, Event, Grant, Host, Mtu, Overrun, Path, Remote,
    Segment,
};

use crate::completions::Completions;
use crate::device::DomainId;
use crate::keys::{Keys, Opened};
use crate::port::Port;
use crate::ring::Ring;
use crate::shared_queue::SharedReceives;

/// Where receives come from.
pub(super) enum Source {
    Own(Ring),
    Shared(Arc<SharedReceives>),
}

pub(super) struct Queues {
    pub(super) port: Arc<Port>,
    pub(super) number: u32,
    pub(super) domain: DomainId,
    pub(super) sends: Ring,
    pub(super) source: Source,
    pub(super) send_completions: Arc<Completions>,
    pub(super) receive_completions: Arc<Completions>,
    pub(super) consumer: PairConsumer,
}

impl Queues {
    #[inline]
    pub(super) fn keys(&self) -> Keys<'_> {
        Keys {
            table: &self.port.keys,
            domain: self.domain,
            pair: self.number,
        }
    }

    /// What an address handle of the pair's domain stands for.
    pub(super) fn path(&self, handle: u32) -> Option<Path> {
        let rcu = rcu::read_lock();
        let route = self.port.routes.get(handle, &rcu)?;
        (route.domain == self.domain).then_some(route.path)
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

pub(super) struct View<'a> {
    pub(super) queues: &'a Queues,
    pub(super) events: &'a Cell<Events>,
}

impl View<'_> {
    #[inline]
    fn keys(&self) -> Keys<'_> {
        self.queues.keys()
    }
}

#[inline]
fn write(keys: &Keys<'_>, to: Remote, wanted: Access, from: &[u8]) -> Result<(), Denied> {
    keys.open(to, wanted, from.len(), |opened| match opened {
        Opened::Address(memory, address) => {
            memory.write(address, from);
            Ok(())
        }
        Opened::Offset(pages, offset) => pages.write(offset, from),
    })
}

impl Host for View<'_> {
    fn peek_send(&self, ahead: u32, to: &mut [u8]) -> bool {
        self.queues.sends.peek(ahead, to)
    }

    fn retire_send(&self) {
        self.queues.sends.consume(1);
    }

    fn take_receive(&self, to: &mut [u8]) -> bool {
        match &self.queues.source {
            Source::Own(ring) => ring.pop(to),
            Source::Shared(queue) => queue.take(to),
        }
    }

    fn complete(&self, completion: &Completion) -> Result<(), Overrun> {
        let queues = self.queues;
        let to = if completion.kind.is_receive() {
            &queues.receive_completions
        } else {
            &queues.send_completions
        };
        to.push(completion, queues.number, &queues.consumer)
    }

    fn check(&self, range: Segment, wanted: Access) -> Result<(), Denied> {
        let at = Remote {
            address: range.address,
            key: range.key,
        };
        self.keys()
            .open(at, wanted, range.length as usize, |_| Ok(()))
    }

    fn write(&self, to: Remote, wanted: Access, from: &[u8]) -> Result<(), Denied> {
        write(&self.keys(), to, wanted, from)
    }

    fn write_received(&self, to: Remote, from: &[u8]) -> Result<(), Denied> {
        let domain = match &self.queues.source {
            Source::Own(_) => self.queues.domain,
            Source::Shared(queue) => queue.domain,
        };
        write(
            &Keys {
                domain,
                ..self.keys()
            },
            to,
            Access::LOCAL_WRITE,
            from,
        )
    }

    fn update(
        &self,
        at: Remote,
        wanted: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Denied> {
        self.keys().open(at, wanted, 8, |opened| match opened {
            Opened::Address(..) => Err(Denied),
            Opened::Offset(pages, offset) => pages.update(offset, change),
        })
    }

    fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Denied> {
        self.keys().invalidate(key, by_peer)
    }

    fn bind(&self, bind: &Bind) -> Result<(), Denied> {
        self.keys().bind(bind)
    }

    fn register(&self, grant: &Grant) -> Result<(), Denied> {
        self.keys().register(grant)
    }

    fn path(&self, handle: u32) -> Option<Path> {
        self.queues.path(handle)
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
        if let Retransmitted | SequenceNak | RnrNak | Probe | Timeout | RetriesExceeded = counter {
            rgni_provider::trace_recovery(self.queues.number, counter);
        }
    }
}
