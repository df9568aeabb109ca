// SPDX-License-Identifier: GPL-2.0

//! The test port, and payloads for it.

use crate::{
    ClientPayload, DmaWords, HalOptions, Hooks, IbClient, NetAddress, OpenError, Verbs, Wake, Waker,
};
use kernel::{
    bindings::bio_vec,
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{delay::fsleep, Delta},
};
use rgni_base::{time::now_us, BvecRange, Lent};
use rgni_conformance::{Fixture, Layout, GUARD};
use rgni_hal::{Address, Waiter};
use rgni_util::{Error as EngineError, Fault, Instant};

pub(super) const ADDRESS: Address = Address(0xc000_0201);

/// Keeps a payload's pages and their descriptions alive.
pub(super) struct Backing {
    pages: KVec<Page>,
    entries: KVec<bio_vec>,
}

// SAFETY: The entries only name the pages.
unsafe impl Send for Backing {}

pub(super) enum TestHost {}

impl Hooks for TestHost {
    type Token = Backing;

    fn fault(_: Fault) -> bool {
        false
    }
}

/// Counts wake-ups.
pub(super) struct Bell(Atomic<u32>);

impl Bell {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Atomic::new(0)), GFP_KERNEL)?)
    }

    pub(super) fn take(&self) -> u32 {
        self.0.xchg(0, Relaxed)
    }
}

impl Wake for Bell {
    fn wake(&self) {
        self.0.add(1, Relaxed);
    }
}

pub(super) struct TestPort {
    pub(super) client: IbClient,
    pub(super) interface: NetAddress,
    pub(super) bell: Arc<Bell>,
}

impl TestPort {
    pub(super) fn new() -> Result<Self> {
        let client = IbClient::register()?;
        let interface = (1..256)
            .map(|ifindex| NetAddress {
                ifindex,
                address: ADDRESS,
            })
            .find(|&interface| client.find(interface).is_ok());
        let Some(interface) = interface else {
            pr_err!("these tests need an RDMA device on the interface that has 192.0.2.1\n");
            return Err(ENODEV);
        };
        Ok(Self {
            client,
            interface,
            bell: Bell::new()?,
        })
    }

    pub(super) fn options(&self, service: u32) -> HalOptions {
        HalOptions {
            interface: self.interface,
            service,
            shard: 0,
            shards: 1,
            queue_entries: 1024,
            tos: None,
            service_level: None,
            pkey: None,
            retry_count: 2,
            rnr_retry_count: 2,
            ack_timeout: 15,
        }
    }

    pub(super) fn open_with(&self, options: &HalOptions) -> Result<Verbs<TestHost>, OpenError> {
        let waker: Waker = self.bell.clone();
        self.client
            .open(options, Some(DmaWords::new(24, None)?), waker)
    }
}

impl Waiter for TestPort {
    fn now(&self) -> Instant {
        Instant(now_us())
    }

    fn wait(&mut self, _deadline: Instant) {
        fsleep(Delta::from_millis(1));
    }
}

fn new_payload(layout: Layout, byte: impl Fn(u32) -> u8) -> Result<ClientPayload<Backing>> {
    let mut content = KVec::from_elem(GUARD, PAGE_SIZE, GFP_KERNEL)?;
    let mut token = Backing {
        pages: KVec::new(),
        entries: KVec::new(),
    };
    let mut numbers = 0..;
    for (offset, len) in layout.pieces(PAGE_SIZE as u32) {
        content.fill(GUARD);
        content[offset as usize..][..len as usize].fill_with(|| numbers.next().map_or(0, &byte));
        let page = Page::alloc_page(GFP_KERNEL)?;
        // SAFETY: `content` is a page long, and nothing else knows the page.
        unsafe { page.write_raw(content.as_ptr(), 0, PAGE_SIZE) }?;
        let entry = bio_vec {
            bv_page: page.as_ptr(),
            bv_len: len,
            bv_offset: offset,
        };
        token.entries.push(entry, GFP_KERNEL)?;
        token.pages.push(page, GFP_KERNEL)?;
    }
    let (entries, count) = (token.entries.as_ptr(), token.entries.len() as u32);
    // SAFETY: The token travels with the pages, and keeps what they name.
    Ok(ClientPayload(unsafe {
        let pages = BvecRange::new(entries, count, 0, layout.len, false)?;
        Lent::new(pages, true, core::ptr::null(), token)
    }))
}

impl Fixture for TestPort {
    type Hal = Verbs<TestHost>;
    const PAGE_SIZE: u32 = PAGE_SIZE as u32;

    fn address(&self) -> Address {
        ADDRESS
    }

    fn open(&mut self, service: u32) -> Result<Self::Hal, EngineError> {
        let hal = self.open_with(&self.options(service));
        hal.map_err(|_| EngineError::Device)
    }

    fn payload(
        &mut self,
        layout: Layout,
        byte: impl Fn(u32) -> u8,
    ) -> Result<ClientPayload<Backing>, EngineError> {
        new_payload(layout, byte).map_err(|_| EngineError::NoMemory)
    }

    fn guards_intact(&self, payload: &ClientPayload<Backing>, layout: Layout) -> bool {
        let Ok(mut content) = KVec::from_elem(0, PAGE_SIZE, GFP_KERNEL) else {
            return false;
        };
        let mut pages = payload
            .0
            .token()
            .pages
            .iter()
            .zip(layout.pieces(Self::PAGE_SIZE));
        pages.all(|(page, (offset, len))| {
            // SAFETY: `content` is a page long, and a payload that we can see is not mapped.
            let read = unsafe { page.read_raw(content.as_mut_ptr(), 0, PAGE_SIZE) };
            content[offset as usize..][..len as usize].fill(GUARD);
            read.is_ok() && content.iter().all(|&byte| byte == GUARD)
        })
    }
}
