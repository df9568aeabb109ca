// SPDX-License-Identifier: GPL-2.0

//! All interfaces of the module.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::param::Listener;
use rgni_base::thread::{self, Thread};
use rgni_base::time::now_us;
use rgni_base::waker::Waker;
use rgni_client::Settings;
use rgni_control::PeerName;

use crate::interface::Net;
use crate::params;

/// How often the interfaces are asked whether LNet is removing them. LNet itself looks each second.
const WATCH_PERIOD_US: u64 = 500_000;

#[derive(Default)]
struct NetList {
    /// In the order of their serial numbers.
    entries: KVec<(u64, Arc<Net>)>,
    last_serial: u64,
}

#[pin_data]
pub(crate) struct Nets {
    /// Never held across a call of LNet or rgni, whose threads can wait for one that adds to it.
    #[pin]
    list: Mutex<NetList>,
    #[pin]
    added: Waker,
    /// The limit on each interface's bulk in MiB/s, or 0.
    bulk_mib: Atomic<u32>,
}

impl Nets {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            list <- new_mutex!(NetList::default()),
            added <- Waker::new(),
            bulk_mib: Atomic::new(0),
        })
    }

    pub(crate) fn add(&self, interface: &Arc<Net>) -> Result {
        let mut list = self.list.lock();
        list.last_serial += 1;
        let entry = (list.last_serial, interface.clone());
        list.entries.push(entry, GFP_KERNEL)?;
        drop(list);
        self.added.wake();
        // A parameter may have been written since it was opened.
        interface.configure(|| self.settings());
        Ok(())
    }

    pub(crate) fn remove(&self, interface: &Arc<Net>) {
        let entries = &mut self.list.lock().entries;
        entries.retain(|(_, listed)| !Arc::ptr_eq(listed, interface));
    }

    /// Each interface that exists throughout, once.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<Net>> + '_ {
        let mut seen = 0;
        core::iter::from_fn(move || {
            let list = self.list.lock();
            let (serial, interface) = list.entries.iter().find(|(serial, _)| *serial > seen)?;
            seen = *serial;
            Some(interface.clone())
        })
    }

    /// The interfaces that reach a peer, each with the peer's address.
    ///
    /// Those that would need an IP router count only if none has it in its subnet.
    pub(crate) fn reaching(&self, name: PeerName) -> impl Iterator<Item = (Arc<Net>, u32)> + '_ {
        let candidates = move || {
            self.iter().filter_map(move |interface| {
                let ip = interface.addressing().resolve(name)?;
                Some((interface, ip))
            })
        };
        let is_near = |(interface, ip): &(Arc<Net>, u32)| interface.addressing().is_neighbour(*ip);
        let any_near = candidates().any(|candidate| is_near(&candidate));
        candidates().filter(move |candidate| !any_near || is_near(candidate))
    }

    pub(crate) fn settings(&self) -> Settings {
        params::settings(self.bulk_limit())
    }

    pub(crate) fn bulk_limit(&self) -> u32 {
        self.bulk_mib.load(Relaxed)
    }

    pub(crate) fn set_bulk_limit(&self, mib: u32) {
        self.bulk_mib.store(mib, Relaxed);
        self.changed();
    }

    /// Starts the thread that fails the messages of an interface that LNet wants to remove.
    ///
    /// LNet waits for them, and would otherwise wait out a dead peer or a whole quiesce.
    /// The thread also follows LNet's time-out, of whose changes nobody tells.
    pub(crate) fn watch_for_removal(this: Arc<Self>) -> Result<Thread> {
        let options = thread::ThreadOptions {
            nice: params::NICE.get(),
            ..Default::default()
        };
        Thread::spawn(fmt!("kgnilnd"), options, move |me: &thread::Current| {
            let mut timeout = params::timeout();
            while !me.should_stop() {
                let seen = this.added.generation();
                if core::mem::replace(&mut timeout, params::timeout()) != timeout {
                    this.changed();
                }
                let mut deadline = u64::MAX;
                for interface in this.iter() {
                    if interface.is_leaving() {
                        interface.transport().shutdown();
                    }
                    deadline = now_us().saturating_add(WATCH_PERIOD_US);
                }
                me.wait(&this.added, seen, deadline);
            }
        })
    }
}

impl Listener for Nets {
    fn changed(&self) {
        for interface in self.iter() {
            interface.configure(|| self.settings());
        }
    }
}
