// SPDX-License-Identifier: GPL-2.0

//! Devices that stand in for adapters. Only in the build for tests.
//!
//! A stand-in is a device of the provider's, with a layer between the RDMA core and its
//! operations. It bears the adapter's driver id, and serves kernel clients alone.

mod adapter;
mod personality;
mod post;
mod verbs;

pub(crate) use adapter::{adopt, reach};
pub use personality::{Datagrams, Death, Driver, Inline, Personality, SrqDepth};

use core::ptr::from_ref;

use kernel::prelude::*;
use kernel::str::CStrExt;
use kernel::sync::aref::ARef;
use kernel::sync::atomic::{Acquire, Atomic, Release};
use kernel::sync::{new_mutex, Arc, Mutex, MutexGuard};
use kernel::time::{delay::fsleep, Delta};
use rgni_base::{debugfs::DebugfsDir, random_u64, workqueue::WorkQueue};

use crate::bindings::{self, ib_device};
use crate::{Provider, QpEvent, QpHandlers, Registration};
use adapter::Adapter;

/// The most devices that one load of the module makes.
const MAX_DEVICES: usize = 1024;
/// The longest that an event of a QP is held back.
const MAX_LATENESS_US: u64 = 2000;

/// A device that was made, and may be gone. The reference keeps its memory.
pub(crate) struct MadeDevice(*mut ib_device, ARef<kernel::device::Device>);

// SAFETY: Any thread may unregister a device and let go of it.
unsafe impl Send for MadeDevice {}

/// `None` once the module is going.
pub(crate) type Devices = Option<KVec<MadeDevice>>;

/// What all stand-ins share.
#[pin_data]
struct Bench {
    personality: &'static Personality,
    folder: Arc<DebugfsDir>,
    #[pin]
    devices: Mutex<Devices>,
}

/// Each is zero, or the address of that part of a [`Published`].
static PERSONALITY: Atomic<usize> = Atomic::new(0);
static BENCH: Atomic<usize> = Atomic::new(0);
static WORK: Atomic<usize> = Atomic::new(0);

fn personality() -> Option<&'static Personality> {
    // SAFETY: It comes from a reference with that lifetime.
    unsafe { (PERSONALITY.load(Acquire) as *const Personality).as_ref() }
}

/// Only for adding a device. That is done by the link type or by [`work`], and both end before the
/// bench.
fn bench() -> Option<&'static Bench> {
    // SAFETY: It is set before the link type is registered, and cleared before the bench goes.
    unsafe { (BENCH.load(Acquire) as *const Bench).as_ref() }
}

/// The queue for late events and for deaths.
///
/// # Safety
///
/// Some stand-in is not released during `'a`.
unsafe fn work<'a>() -> Option<&'a WorkQueue> {
    // SAFETY: It goes after the last stand-in.
    unsafe { (WORK.load(Acquire) as *const WorkQueue).as_ref() }
}

struct Published {
    work: Option<KBox<WorkQueue>>,
    bench: Pin<KBox<Bench>>,
}

impl Drop for Published {
    fn drop(&mut self) {
        WORK.store(0, Release);
        // This waits for a death, which uses the bench and must not end in a plain device.
        self.work = None;
        BENCH.store(0, Release);
        PERSONALITY.store(0, Release);
    }
}

/// A [`Registration`] whose devices have the personality that the module's parameter names, if any.
pub struct StandIns<P: Provider> {
    _registration: Registration<P>,
    bench: Option<Published>,
}

impl<P: Provider> StandIns<P> {
    /// Fails if the parameter names none of those that are `known`.
    pub fn new(known: &'static [Personality], alias: Option<&'static CStr>) -> Result<Self> {
        // SAFETY: The parameter is terminated, and constant once the module is loaded.
        let name = unsafe { CStr::from_char_ptr(bindings::rgni_personality()) }.to_str()?;
        let bench = match known.iter().find(|it| it.name == name) {
            Some(personality) => Some(Self::publish(personality)?),
            None if name.is_empty() => None,
            None => {
                pr_err!("there is no personality {name}\n");
                return Err(EINVAL);
            }
        };
        Ok(Self {
            _registration: Registration::new(alias)?,
            bench,
        })
    }

    fn publish(personality: &'static Personality) -> Result<Published> {
        let bench = try_pin_init!(Bench {
            personality,
            folder: Arc::new(DebugfsDir::create(c"rroce"), GFP_KERNEL)?,
            devices <- new_mutex!(Some(KVec::new())),
        });
        let bench = KBox::pin_init(bench, GFP_KERNEL)?;
        let work = KBox::new(WorkQueue::background(c"rroce_stand_in")?, GFP_KERNEL)?;
        let address = from_ref(personality) as usize;
        PERSONALITY
            .cmpxchg(0, address, Release)
            .map_err(|_| EBUSY)?;
        BENCH.store(from_ref::<Bench>(&bench) as usize, Release);
        WORK.store(from_ref::<WorkQueue>(&work) as usize, Release);
        let work = Some(work);
        Ok(Published { work, bench })
    }
}

impl<P: Provider> Drop for StandIns<P> {
    /// The registration removes devices by their driver id, and ours is a real driver's.
    fn drop(&mut self) {
        let devices = (self.bench.as_ref()).and_then(|it| it.bench.devices.lock().take());
        for MadeDevice(device, _memory) in devices.into_iter().flatten() {
            // SAFETY: With `dealloc_driver`, a device may be unregistered any number of times.
            unsafe { bindings::ib_unregister_device(device) };
        }
    }
}

/// Holds off the end of the module while a stand-in is added. `None` without a personality.
pub(crate) fn begin_adding() -> Result<Option<MutexGuard<'static, Devices>>> {
    let Some(devices) = bench().map(|bench| bench.devices.lock()) else {
        return Ok(None);
    };
    match devices.as_ref().map(KVec::len) {
        None => Err(ENODEV),
        Some(MAX_DEVICES..) => Err(ENOSPC),
        Some(_) => Ok(Some(devices)),
    }
}

/// That of the personality, if there is one.
pub(crate) fn driver_id() -> Option<bindings::rdma_driver_id> {
    personality().map(|it| it.driver as bindings::rdma_driver_id)
}

/// Calls a client's handler as the device would: on an adapter, in a hard interrupt.
pub(crate) fn interrupt<F: FnOnce() + Send>(handler: F) {
    /// # Safety
    ///
    /// `handler` points to an `Option<F>` that nothing else uses.
    unsafe extern "C" fn run<F: FnOnce()>(handler: *mut c_void) {
        // SAFETY: By the requirements.
        if let Some(handler) = unsafe { (*handler.cast::<Option<F>>()).take() } {
            handler();
        }
    }
    if !personality().is_some_and(|it| it.dma) {
        return handler();
    }
    let mut handler = Some(handler);
    // SAFETY: The call waits for `run`, which runs on this CPU.
    unsafe { bindings::rgni_call_in_hardirq(Some(run::<F>), (&raw mut handler).cast()) };
}

/// Takes over an event of a stand-in's QP, and reports it late or never. False for other devices.
pub(crate) fn holds_back(handlers: &QpHandlers, event: QpEvent) -> bool {
    let Some(personality) = personality() else {
        return false;
    };
    if event == QpEvent::QpLastWqeReached && !personality.last_wqe_event {
        return true;
    }
    let (later, mut is_taken) = (handlers.clone(), true);
    let report = move || {
        fsleep(Delta::from_micros((random_u64() % MAX_LATENESS_US) as i64));
        later.report_now(event);
    };
    // The handlers may outlive all devices, so only a live QP vouches for the queue.
    handlers.with(|qp| {
        // SAFETY: The QP is valid, and so is its device, which is a stand-in.
        let (adapter, work) = unsafe { (Adapter::of((*qp).device), work()) };
        is_taken = adapter.is_dead() || work.is_some_and(|it| it.spawn(GFP_ATOMIC, report).is_ok());
    });
    is_taken
}
