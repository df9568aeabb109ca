// SPDX-License-Identifier: GPL-2.0

//! The open interfaces, which a server and any number of runs share.

use core::net::Ipv4Addr;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::param::Listener;
use rgni_client::{AtomicFailure, Atomics, Rights, MAX_WORDS};
use rgni_client::{Body, Buffer, Completion, Config, Handler, Interface, Message, OpenInterface};

use crate::mailbox::{BufferUser, Ending, Inbox, Letter};
use crate::params;
use crate::protocol::SERVICE;
use crate::server::{Server, Totals};

/// Where a port was opened. It follows its address, so the index may be out of date.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub(crate) ifindex: i32,
    pub(crate) address: u32,
}

#[pin_data]
pub(crate) struct PerfPort {
    location: Location,
    runs: Atomic<i32>,
    #[pin]
    server: Mutex<Server>,
    /// The runs of atomics, by the upper half of their cookies.
    #[pin]
    subscribers: Mutex<KVec<(u32, Arc<Inbox<Ending>>)>>,
    last_subscriber: Atomic<u32>,
}

impl PerfPort {
    pub(crate) fn subscribe(&self, mailbox: Arc<Inbox<Ending>>) -> Result<u32> {
        let id = self.last_subscriber.fetch_add(1, Relaxed);
        self.subscribers.lock().push((id, mailbox), GFP_KERNEL)?;
        Ok(id)
    }

    pub(crate) fn unsubscribe(&self, id: u32) {
        self.subscribers.lock().retain(|it| it.0 != id);
    }

    fn give_back(&self, mut buffer: Buffer<BufferUser>, completion: Option<Completion>) {
        match (core::mem::take(buffer.tag()), completion) {
            (BufferUser::Own(mailbox, number), Some(completion)) => mailbox.post(Letter {
                number,
                buffer,
                completion,
            }),
            (BufferUser::Served(transfer), _) => {
                self.server.lock().complete(transfer, buffer, completion);
            }
            _ => {}
        }
    }
}

impl Handler for PerfPort {
    type Loan = Buffer<BufferUser>;

    fn receive(iface: &Interface<Self>, message: Message<'_>) {
        let Message { peer, header, body } = message;
        let port = iface.handler();
        let answer = port.server.lock().receive(peer, header, &body);
        let Body::Bulk(ticket) = body else {
            return;
        };
        match answer {
            Ok(Some(buffer)) => {
                if let Err(rejected) = iface.accept(ticket, buffer) {
                    port.give_back(rejected.loan, None);
                }
            }
            Ok(None) | Err(ENOENT) => iface.refuse(ticket),
            Err(error) => {
                let peer = Ipv4Addr::from(peer);
                rgni_base::limited!(pr_warn!("refused a request of {:?}: {:?}\n", peer, error));
                iface.refuse(ticket);
            }
        }
    }

    fn complete(iface: &Interface<Self>, buffer: Self::Loan, completion: Completion) {
        iface.handler().give_back(buffer, Some(completion));
    }

    fn atomic(iface: &Interface<Self>, cookie: u64, result: Result<u64, AtomicFailure>) {
        let subscribers = iface.handler().subscribers.lock();
        if let Some((_, mailbox)) = subscribers
            .iter()
            .find(|it| u64::from(it.0) == cookie >> 32)
        {
            mailbox.post((cookie as u32, result));
        }
    }
}

/// A run's hold on an interface.
pub(crate) struct Lease(Arc<OpenInterface<PerfPort>>);

impl core::ops::Deref for Lease {
    type Target = Interface<PerfPort>;

    fn deref(&self) -> &Interface<PerfPort> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.handler().runs.fetch_add(-1, Relaxed);
    }
}

type PortList = KVec<Arc<OpenInterface<PerfPort>>>;

/// An interface stays open until it is stopped, so that its peers and counters can be looked at.
#[pin_data]
pub(crate) struct Ports {
    #[pin]
    open: Mutex<PortList>,
}

impl Ports {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { open <- new_mutex!(KVec::new()) })
    }

    pub(crate) fn lease(&self, location: Location) -> Result<Lease> {
        let mut ports = self.open.lock();
        let iface = find_or_open(&mut ports, location)?;
        iface.handler().runs.fetch_add(1, Relaxed);
        Ok(Lease(iface))
    }

    pub(crate) fn serve(&self, location: Location) -> Result {
        let mut ports = self.open.lock();
        find_or_open(&mut ports, location)?
            .handler()
            .server
            .lock()
            .start();
        Ok(())
    }

    /// Stops serving on a network interface, and closes it unless a run is using it.
    pub(crate) fn stop(&self, at: Location) -> Totals {
        let mut totals = Totals::default();
        self.open.lock().retain(|iface| {
            let port = iface.handler();
            if port.location.ifindex != at.ifindex && port.location.address != at.address {
                return true;
            }
            port.server.lock().stop(&mut totals);
            port.runs.load(Relaxed) > 0
        });
        totals
    }
}

impl Listener for Ports {
    fn changed(&self) {
        for iface in self.open.lock().iter() {
            if let Err(error) = iface.configure(&params::settings()) {
                pr_err!("cannot apply the new parameters: {:?}\n", error);
            }
        }
    }
}

fn find_or_open(ports: &mut PortList, location: Location) -> Result<Arc<OpenInterface<PerfPort>>> {
    if let Some(iface) = ports
        .iter()
        .find(|iface| iface.handler().location.address == location.address)
    {
        return Ok(iface.clone());
    }
    let name = kernel::str::CString::try_from_fmt(fmt!("perf{}", location.ifindex))?;
    let config = Config {
        name: &name,
        ifindex: location.ifindex,
        address: location.address,
        service: SERVICE,
        cookie: params::cookie(),
        max_immediate: params::MAX_IMMEDIATE.get(),
        transfers: 32,
        handshakes: 64,
        queue_entries: 32768,
        thread_cpus: &[None],
        nice: 0,
        tos: None,
        retry_count: 6,
        rnr_retry_count: 7,
        ack_timeout: 16,
        settings: params::settings(),
        placement: Default::default(),
        atomics: Atomics {
            local: Rights::ALL,
            remote: Rights::ALL,
            count_remote: false,
            words: MAX_WORDS,
        },
    };
    let port = try_pin_init!(PerfPort {
        location,
        runs: Atomic::new(0),
        server <- new_mutex!(Server::default()),
        subscribers <- new_mutex!(KVec::new()),
        last_subscriber: Atomic::new(0),
    });
    let iface = Arc::new(OpenInterface::open(&config, port)?, GFP_KERNEL)?;
    ports.push(iface.clone(), GFP_KERNEL)?;
    Ok(iface)
}
