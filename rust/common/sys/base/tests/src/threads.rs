// SPDX-License-Identifier: GPL-2.0

use kernel::bindings;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Release};
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, Delta};
use rgni_base::log::RateLimit;
use rgni_base::thread::{Current, Thread, ThreadOptions};
use rgni_base::time::now_us;
use rgni_base::waker::{EventMask, Waker};
use rgni_base::workqueue::{WorkBox, WorkFn, WorkQueue};
use rgni_base::{new_irq_lock, noio};

const NEVER: u64 = u64::MAX;

#[pin_data]
struct Shared {
    #[pin]
    waker: Waker,
    asked: Atomic<u64>,
    answer: Atomic<u64>,
}

impl Shared {
    /// Whether the thread gives a fitting answer within ten seconds.
    fn answers(&self, fits: impl Fn(u64) -> bool) -> bool {
        let deadline = now_us() + 10_000_000;
        while !fits(self.answer.load(Acquire)) && now_us() < deadline {
            fsleep(Delta::from_micros(50));
        }
        fits(self.answer.load(Acquire))
    }
}

fn start(nice: i32, body: fn(&Shared, &Current)) -> Result<(Arc<Shared>, Thread)> {
    let shared = pin_init!(Shared {
        waker <- Waker::new(),
        asked: Atomic::new(0),
        answer: Atomic::new(0),
    });
    let shared = Arc::pin_init(shared, GFP_KERNEL)?;
    let (theirs, options) = (
        shared.clone(),
        ThreadOptions {
            nice,
            ..Default::default()
        },
    );
    let thread = Thread::spawn(fmt!("rgni_kunit"), options, move |me| body(&theirs, me))?;
    Ok((shared, thread))
}

fn is_noio() -> bool {
    // SAFETY: Only a task itself changes its flags.
    unsafe { (*current!().as_ptr()).flags & bindings::PF_MEMALLOC_NOIO != 0 }
}

/// Raises its bit if it runs without reclaim I/O.
struct RaiseBit(Arc<EventMask>, u32);

impl WorkFn for RaiseBit {
    fn run(work: WorkBox<Self>) {
        work.0.raise(if is_noio() { work.1 } else { 0 });
    }
}

#[kunit_tests(rgni_base_threads)]
mod tests {
    use super::*;

    #[test]
    fn every_wake_up_is_seen_and_a_drop_ends_the_wait() -> Result {
        let (shared, thread) = start(0, |shared, me| {
            while !me.should_stop() {
                let seen = shared.waker.generation();
                shared.answer.store(shared.asked.load(Acquire), Release);
                me.wait(&shared.waker, seen, NEVER);
            }
            shared.answer.store(NEVER, Release);
        })?;
        let answered = (1..=500).all(|question| {
            shared.asked.store(question, Release);
            shared.waker.wake();
            shared.answers(|answer| answer == question)
        });
        drop(thread);
        assert!(answered);
        assert_eq!(shared.answer.load(Acquire), NEVER);
        Ok(())
    }

    #[test]
    fn a_wait_ends_at_its_deadline() -> Result {
        let (shared, _thread) = start(0, |shared, me| {
            let began = now_us();
            me.wait(&shared.waker, shared.waker.generation(), began + 20_000);
            shared.answer.store(now_us() - began, Release);
        })?;
        assert!(shared.answers(|waited| waited >= 20_000));
        Ok(())
    }

    #[test]
    fn a_nearer_deadline_replaces_one_whose_wait_was_cut_short() -> Result {
        let (shared, _thread) = start(0, |shared, me| {
            shared.answer.store(1, Release);
            me.wait(
                &shared.waker,
                shared.waker.generation(),
                now_us() + 600_000_000,
            );
            for _ in 0..2 {
                me.wait(&shared.waker, shared.waker.generation(), now_us() + 1000);
            }
            shared.answer.store(2, Release);
        })?;
        assert!(shared.answers(|step| step == 1));
        kernel::time::delay::fsleep(kernel::time::Delta::from_millis(50));
        shared.waker.wake();
        assert!(shared.answers(|step| step == 2));
        Ok(())
    }

    #[test]
    fn a_thread_has_its_priority_and_starts_no_io() -> Result {
        let (shared, _thread) = start(-7, |shared, _| {
            // SAFETY: The task exists, and nothing else renices it.
            let priority = unsafe { (*current!().as_ptr()).static_prio };
            if is_noio() {
                shared.answer.store(priority as u64, Release);
            }
        })?;
        assert!(shared.answers(|priority| priority == 120 - 7));
        assert!(start(20, |_, _| ()).is_err());
        Ok(())
    }

    #[test]
    fn work_starts_no_io_and_its_events_end_a_wait() -> Result {
        let (waker, queue) = (Waker::shared()?, WorkQueue::for_reclaim(c"rgni_kunit", 2)?);
        let (events, seen) = (EventMask::new(waker.clone())?, waker.generation());
        assert!(waker.wait_interruptible(seen, now_us() + 1000) == Err(ETIMEDOUT));
        for bit in [1, 4] {
            queue.enqueue(WorkBox::new(
                kernel::new_work!(),
                RaiseBit(events.clone(), bit),
            )?);
        }
        let (deadline, mut raised) = (now_us() + 10_000_000, 0);
        waker.wait_until(deadline, || {
            raised |= events.take();
            raised == 5
        });
        drop(queue);
        assert!(raised == 5 && now_us() < deadline && events.take() == 0);
        assert!(waker.wait_interruptible(seen, 0) == Ok(seen + 2));
        Ok(())
    }

    #[test]
    fn noio_scopes_nest() {
        assert!(noio::scope(|| noio::scope(is_noio) && is_noio()));
        assert!(!is_noio());
    }

    #[test]
    fn the_irq_lock_can_be_taken_again() -> Result {
        let lock = KBox::pin_init(new_irq_lock!(1), GFP_KERNEL)?;
        lock.with(|value| *value += 1);
        assert_eq!(lock.with(|value| *value), 2);
        Ok(())
    }

    #[test]
    fn a_rate_limit_allows_only_its_burst() {
        let limit = RateLimit::with_burst(2);
        assert_eq!([(); 4].map(|()| limit.allow()), [true, true, false, false]);
    }
}
