// SPDX-License-Identifier: GPL-2.0

//! A hal's routes and outgoing datagrams. The hal only queues, and a workqueue does the rest.

use crate::{
    client::IbClient,
    event::{CONTROL, FATAL, LOOKUP, PATH, PORT},
    sender::{KernelRoutes, UdSender},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex, MutexGuard},
};
use rgni_base::{
    noio, thread,
    time::now_us,
    waker::EventMask,
    workqueue::{WorkBox, WorkFn},
};
use rgni_hal::Address;
use rgni_ib::{quiet, MadSource, Origin, Path};
use rgni_util::Instant;

/// The routes have work.
const DUE: u32 = CONTROL;
/// The hal is gone.
const CLOSED: u32 = FATAL;

#[derive(Default)]
struct JobParking {
    /// The job, while it has nothing to do.
    job: Option<WorkBox<DatagramJob>>,
    /// Events that it has yet to hear of.
    news: u32,
}

#[pin_data]
struct DatagramState {
    #[pin]
    routes: Mutex<KernelRoutes>,
    #[pin]
    parking: Mutex<JobParking>,
}

struct DatagramJob {
    sender: UdSender,
    state: Arc<DatagramState>,
}

impl WorkFn for DatagramJob {
    fn run(mut job: WorkBox<Self>) {
        let (state, mut busy) = (job.state.clone(), false);
        loop {
            let mut parking = state.parking.lock();
            let news = core::mem::take(&mut parking.news);
            if news == 0 && !busy {
                parking.job = Some(job);
                return;
            }
            drop(parking);
            if news & CLOSED != 0 {
                while job.sender.send(&state.routes).is_some() {}
                return;
            }
            job.sender.hear(news, &state.routes);
            // The failures have been noted in the routes.
            busy = job.sender.send(&state.routes).is_some();
            busy |= job.sender.search(&state.routes).is_some();
            thread::relax();
        }
    }
}

/// Gives a hal the paths back to the peers that call it.
#[derive(Clone)]
pub(crate) struct PathListener {
    state: Arc<DatagramState>,
    origin: Origin,
    events: Arc<EventMask>,
}

impl PathListener {
    /// If this fails, the path is looked up as any other.
    pub(crate) fn hear(&self, peer: Address, source: &MadSource<'_>, capacity: [u8; 2]) {
        let is_new = noio::scope(|| {
            let path = Arc::new(Path::back(&self.origin, source, capacity).ok()?, quiet()).ok()?;
            let agrees = |known: &Arc<Path>, heard: &Arc<Path>| known.ends_like(heard);
            let mut routes = self.state.routes.lock();
            routes.heard(peer, path, agrees, Instant(now_us())).ok()
        });
        if is_new == Some(true) {
            self.events.raise(PATH);
        }
    }
}

/// Dropping it sends what has a path, and frees the rest, in the background.
pub(crate) struct DatagramQueue {
    state: Arc<DatagramState>,
    client: IbClient,
}

impl DatagramQueue {
    #[inline(never)]
    pub(crate) fn new(client: &IbClient, sender: UdSender) -> Result<Self> {
        let state = pin_init!(DatagramState {
            routes <- new_mutex!(KernelRoutes::default()),
            parking <- new_mutex!(JobParking::default()),
        });
        let state = Arc::pin_init(state, GFP_KERNEL)?;
        let job = DatagramJob {
            sender,
            state: state.clone(),
        };
        let job = WorkBox::new(kernel::new_work!(), job)?;
        state.parking.lock().job = Some(job);
        let client = client.clone();
        Ok(Self { state, client })
    }

    /// It raises [`PATH`].
    pub(crate) fn listener(&self, origin: Origin, events: Arc<EventMask>) -> PathListener {
        PathListener {
            state: self.state.clone(),
            origin,
            events,
        }
    }

    /// For reading. The job never holds this lock across a verb.
    pub(crate) fn routes(&self) -> MutexGuard<'_, KernelRoutes> {
        self.state.routes.lock()
    }

    /// Changes the routes, and sees to it that their work is done.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut KernelRoutes, Instant) -> R) -> R {
        let mut routes = self.routes();
        let (result, due) = (change(&mut routes, Instant(now_us())), routes.has_work());
        drop(routes);
        if due {
            self.tell(DUE);
        }
        result
    }

    /// Acts on [`LOOKUP`], [`PATH`] and [`PORT`].
    pub(crate) fn hear(&self, news: u32) {
        if news & PORT != 0 {
            self.routes().forget(Instant(now_us()));
        }
        if news & (LOOKUP | PORT) != 0 {
            self.tell(news & (LOOKUP | PORT));
        }
        if news & PATH != 0 {
            // MADs may have waited for a path that the listener heard.
            self.update(|_, _| ());
        }
    }

    fn tell(&self, news: u32) {
        let mut parking = self.state.parking.lock();
        parking.news |= news;
        let job = parking.job.take();
        drop(parking);
        if let Some(job) = job {
            self.client.0.datagrams.enqueue(job);
        }
    }
}

impl Drop for DatagramQueue {
    fn drop(&mut self) {
        self.tell(CLOSED);
    }
}
