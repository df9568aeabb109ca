// SPDX-License-Identifier: GPL-2.0

//! One transport engine, and how other threads meet its worker.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_condvar, new_mutex, Arc, CondVar, Mutex, MutexGuard};
use kernel::task::Pid;
use rgni_base::waker::Waker;
use rgni_util::Instant;
use rgni_verbs::kernel_error;

use crate::config::IfaceSettings;
use crate::fault::Patcher;
use crate::status::ShardStatus;
use crate::{now, KernelTransport};

const NOBODY: Pid = -1;

/// Where a worker is while the lock is free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkerPhase {
    /// It looks at the engine again at this time, or when it is woken.
    SleepsUntil(Instant),
    /// It runs callbacks, and transmits right afterwards.
    Calling,
    /// It has ended.
    Stopped,
}

pub(crate) struct ShardState {
    pub(crate) transport: KBox<KernelTransport>,
    pub(crate) settings: IfaceSettings,
    pub(crate) phase: WorkerPhase,
    /// What the worker last made of the device and of the node's requests.
    pub(crate) status: ShardStatus,
    waiters: u32,
}

#[pin_data]
pub(crate) struct Shard {
    #[pin]
    state: Mutex<ShardState>,
    #[pin]
    progress: CondVar,
    /// Wakes the worker.
    pub(crate) waker: Arc<Waker>,
    pub(crate) patcher: Arc<Patcher>,
    /// The worker's id, or [`NOBODY`].
    worker: Atomic<Pid>,
}

impl Shard {
    /// Not inlined, to keep the engine off the stack while the device is opened.
    #[inline(never)]
    pub(crate) fn new(
        engine: rgni_transport::TransportConfig,
        settings: IfaceSettings,
        patcher: Arc<Patcher>,
    ) -> Result<Pin<KBox<Self>>> {
        let waker = Waker::shared()?;
        let transport = KBox::new_uninit(GFP_KERNEL)?;
        let transport = match KernelTransport::new(engine, settings.transport) {
            Ok(made) => KBox::write(transport, made),
            Err(error) => return Err(kernel_error(error)),
        };
        let state = ShardState {
            transport,
            settings,
            phase: WorkerPhase::SleepsUntil(Instant::NEVER),
            status: ShardStatus::default(),
            waiters: 0,
        };
        let shard = pin_init!(Self {
            state <- new_mutex!(state),
            progress <- new_condvar!(),
            waker,
            patcher,
            worker: Atomic::new(NOBODY),
        });
        KBox::pin_init(shard, GFP_KERNEL)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, ShardState> {
        self.state.lock()
    }

    pub(crate) fn worker(&self) -> Pid {
        self.worker.load(Relaxed)
    }

    /// Runs `work` as the shard's worker.
    pub(crate) fn work(&self, work: impl FnOnce()) {
        self.worker.store(current!().pid(), Relaxed);
        work();
        self.worker.store(NOBODY, Relaxed);
    }

    pub(crate) fn wake(&self) {
        self.waker.wake();
    }

    /// Gives the engine work, and sees to it that the work is done.
    ///
    /// The caller transmits, so a message needs no wake-up unless it brings a timer forward.
    pub(crate) fn drive<R>(&self, action: impl FnOnce(&mut KernelTransport, Instant) -> R) -> R {
        self.patcher.refresh();
        let mut state = self.lock();
        let now = now();
        let result = action(&mut state.transport, now);
        if let WorkerPhase::SleepsUntil(planned) = state.phase {
            state.transport.transmit(now);
            let needed = state.transport.next_deadline();
            if needed < planned {
                // Woken, it runs at once, so later callers need not wake it too.
                state.phase = WorkerPhase::SleepsUntil(Instant(0));
                drop(state);
                self.wake();
            }
        }
        result
    }

    /// Waits until `done` holds or the worker has ended.
    ///
    /// The engine must bound the wait. A worker must not call this.
    pub(crate) fn wait_until(&self, done: impl Fn(&ShardState) -> bool) {
        let mut state = self.lock();
        // OVERFLOW: It counts tasks.
        state.waiters += 1;
        while state.phase != WorkerPhase::Stopped && !done(&state) {
            self.progress.wait(&mut state);
        }
        state.waiters -= 1;
    }

    /// Ends a round of the worker.
    pub(crate) fn enter(&self, state: &mut ShardState, phase: WorkerPhase) {
        state.phase = phase;
        if state.waiters != 0 {
            self.progress.notify_all();
        }
    }
}
