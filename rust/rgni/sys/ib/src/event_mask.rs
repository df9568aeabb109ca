// SPDX-License-Identifier: GPL-2.0

//! How the RDMA core's callbacks reach the thread that polls.

#![forbid(unsafe_code)]

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
};
use rgni_base::{lock::IrqLock, new_irq_lock};

/// Wakes a thread.
pub trait Wake: Send + Sync {
    /// Called in any context, also in an interrupt and with spinlocks held.
    fn wake(&self);
}

/// A shared [`Wake`].
pub type Waker = Arc<dyn Wake>;

/// A reason to wake.
#[derive(Clone, Copy)]
pub(crate) enum EventBit {
    /// The armed CQ has an entry.
    Completion = 1,
    /// Some QP failed.
    NewQp = 2,
    /// Some route look-up ended.
    Route = 4,
    /// The port or its interface changed.
    Port = 8,
    /// The device or a shared queue is lost.
    Fatal = 16,
}

/// A set of [`EventBit`]s.
#[derive(Clone, Copy)]
pub(crate) struct Raised(u32);

impl Raised {
    pub(crate) fn any(self) -> bool {
        self.0 != 0
    }

    pub(crate) fn has(self, signal: EventBit) -> bool {
        self.0 & signal as u32 != 0
    }
}

/// The signals that have been raised and not yet taken.
#[pin_data]
pub(crate) struct EventMask {
    raised: Atomic<u32>,
    #[pin]
    waker: IrqLock<Option<Waker>>,
}

impl EventMask {
    pub(crate) fn new(waker: Waker) -> Result<Arc<Self>> {
        let event_mask = pin_init!(Self {
            raised: Atomic::new(0),
            waker <- new_irq_lock!(Some(waker)),
        });
        Arc::pin_init(event_mask, GFP_KERNEL)
    }

    pub(crate) fn raise(&self, signal: EventBit) {
        let mut old = 0;
        while let Err(found) = self.raised.cmpxchg(old, old | signal as u32, Full) {
            old = found;
        }
        self.wake();
    }

    pub(crate) fn take(&self) -> Raised {
        // ORDERING: A signal that this load misses is followed by a wake-up.
        if self.raised.load(Relaxed) == 0 {
            return Raised(0);
        }
        Raised(self.raised.xchg(0, Full))
    }

    /// Lets go of the waker, which objects that are destroyed later must not keep alive.
    pub(crate) fn disconnect(&self) {
        let waker = self.waker.with(Option::take);
        drop(waker);
    }
}

impl Wake for EventMask {
    fn wake(&self) {
        self.waker
            .with(|waker| waker.as_ref().map(|waker| waker.wake()));
    }
}
