// SPDX-License-Identifier: GPL-2.0

//! One CPU's share of a port: its counters, its frames' memory, and the QPs that wait to send from it.
//!
//! If all QPs sent at will, the transmit queue of a busy node would grow longer than their
//! time-outs. So once a CPU has enough in there, its QPs take turns.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_base::time::now_us;
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, Backlog, BhWork, Run, Runner};
use rgni_roce::Counter;
use rgni_util::{add, must};

use crate::limits::LIMITS;
use crate::params::BACKLOG_KIB;
use crate::tx::Workspace;

/// In microseconds. A full TX queue looks again after half the time that it has been full, within
/// these bounds. After the last it gives a turn anyway, so that every wait ends.
const SHORTEST_PAUSE: u64 = 100;
const LONGEST_PAUSE: u64 = 2000;
const PATIENCE: u64 = 100_000;
const TURNS_IN_A_RUN: usize = 4;

/// The QPs of a port, as its TX queues see them.
pub(crate) trait Senders: Send + Sync {
    /// Lets the QP with that number send, if it still exists.
    fn give_turn(&self, qp: u32);
}

/// The numbers of QPs, first in and first out.
#[derive(Default)]
struct WaitList {
    /// The next is at the end.
    front: KVec<u32>,
    back: KVec<u32>,
    last_turn: u64,
    /// When the backlog was last seen to fall, and its size at the latest look.
    last_drain: u64,
    backlog: usize,
}

impl WaitList {
    fn is_empty(&self) -> bool {
        self.front.is_empty() && self.back.is_empty()
    }

    fn push(&mut self, qp: u32) -> bool {
        self.back.len() < 2 * LIMITS.max_qp as usize
            && self.back.push(qp, GFP_NOWAIT | __GFP_NOWARN).is_ok()
    }

    fn pop(&mut self) -> Option<u32> {
        if self.front.is_empty() {
            self.back.reverse();
            core::mem::swap(&mut self.front, &mut self.back);
        }
        self.front.pop()
    }

    /// How long a full TX queue waits before it looks again. Behind a device that is stuck nobody
    /// waits, so that each QP uses up its retries in its own time.
    fn pause(&mut self, backlog: usize, now: u64) -> Option<u64> {
        if backlog < core::mem::replace(&mut self.backlog, backlog) {
            self.last_drain = now;
        }
        let waited = now.saturating_sub(self.last_turn);
        (waited < PATIENCE && now.saturating_sub(self.last_drain) < PATIENCE)
            .then(|| (waited / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }
}

#[repr(align(64))]
#[pin_data]
pub(crate) struct Txq {
    counters: [Atomic<u64>; Counter::NAMES.len()],
    pub(crate) backlog: Backlog,
    #[pin]
    waiting: BhLock<WaitList>,
    /// A sender takes it out, since it sends under no lock but its QP's.
    #[pin]
    pub(crate) workspace: BhLock<Option<KBox<Workspace>>>,
    qps: Arc<dyn Senders>,
    bh_work: Arc<BhWork<Self>>,
}

impl Txq {
    pub(crate) fn start(qps: Arc<dyn Senders>) -> Result<Runner<Self>> {
        let txq = try_pin_init!(Self {
            counters: core::array::from_fn(|_| Atomic::new(0)),
            backlog: Backlog::new()?,
            waiting <- new_bh_lock!(WaitList::default()),
            workspace <- new_bh_lock!(Some(Workspace::new()?)),
            qps,
            bh_work: BhWork::new()?,
        });
        let txq = Arc::pin_init(txq, GFP_KERNEL)?;
        Runner::new(txq.bh_work.clone(), txq)
    }

    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u16) {
        if let Some(value) = must!(self.counters.get(counter as usize)) {
            value.add(amount.into(), Relaxed);
        }
    }

    pub(crate) fn counter(&self, index: usize) -> u64 {
        must!(self.counters.get(index)).map_or(0, |value| value.load(Relaxed))
    }

    fn is_full(&self) -> bool {
        let limit = BACKLOG_KIB.get() as usize;
        limit != 0 && self.backlog.bytes() >> 10 >= limit
    }

    /// Whether the QP may send now. If not, it gets [`Senders::give_turn`] later.
    pub(crate) fn admits(&self, qp: u32) -> bool {
        self.waiting.with(|waiting| {
            let was_empty = waiting.is_empty();
            if (was_empty && !self.is_full()) || !waiting.push(qp) {
                return true;
            }
            if was_empty {
                waiting.last_turn = now_us();
                waiting.last_drain = waiting.last_turn;
                self.bh_work
                    .queue_at(add!(waiting.last_turn, SHORTEST_PAUSE), 0);
            }
            self.add(Counter::Deferred, 1);
            false
        })
    }

    fn next_turn(&self) -> Option<u32> {
        self.waiting.with(|waiting| {
            let now = now_us();
            if waiting.is_empty() || !self.is_full() {
                waiting.last_drain = now;
            } else if let Some(pause) = waiting.pause(self.backlog.bytes(), now) {
                self.bh_work.queue_at(add!(now, pause), 0);
                return None;
            }
            waiting.last_turn = now;
            waiting.pop()
        })
    }
}

impl Run for Txq {
    fn run(&self) {
        for _ in 0..TURNS_IN_A_RUN {
            let Some(number) = self.next_turn() else {
                return;
            };
            self.qps.give_turn(number);
        }
        self.bh_work.queue();
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_txq)]
mod tests {
    use super::*;

    #[test]
    fn the_line_keeps_its_order_while_it_moves() {
        let mut waiting = WaitList::default();
        assert!(waiting.push(0) && waiting.push(1));
        assert!((0..9).all(|qp| waiting.pop() == Some(qp) && waiting.push(qp + 2)));
        assert!(waiting.pop() == Some(9) && waiting.pop() == Some(10) && waiting.is_empty());
    }

    #[test]
    fn a_stuck_device_releases_the_whole_line_and_a_slow_one_does_not() {
        let mut waiting = WaitList::default();
        assert!(waiting.pause(900, 1).is_some() && waiting.pause(900, PATIENCE).is_none());
        waiting.last_turn = PATIENCE;
        assert!(waiting.pause(990, PATIENCE + 1).is_none());
        assert!(waiting.pause(980, PATIENCE + 2).is_some());
        assert!(waiting.pause(970, 2 * PATIENCE).is_none());
    }
}
