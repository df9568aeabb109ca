// SPDX-License-Identifier: GPL-2.0

//! The test port, and payloads for it.

use crate::{ClientPayload, DmaWords, HalOptions, Hooks, IbClient, NetAddress, OpenError, Verbs};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use rgni_base::{time::now_us, waker::Waker};
use rgni_conformance::{Fixture, Layout, GUARD};
use rgni_hal::{Address, Waiter};
use rgni_ib::testing::TestPages;
use rgni_util::{Error as EngineError, Fault, Instant};

pub(super) const ADDRESS: Address = Address(0xc000_0201);

pub(super) enum TestHost {}

impl Hooks for TestHost {
    type Token = TestPages;

    fn fault(_: Fault) -> bool {
        false
    }
}

pub(super) struct TestPort {
    pub(super) client: IbClient,
    pub(super) interface: NetAddress,
    pub(super) waker: Arc<Waker>,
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
            waker: Waker::shared()?,
        })
    }

    pub(super) fn options(&self, service: u32) -> HalOptions {
        HalOptions {
            interface: self.interface,
            service,
            shard: 0,
            shards: 1,
            cpu: 0,
            queue_entries: 1024,
            tos: None,
            service_level: None,
            pkey: None,
            service_port: 0,
            retry_count: 2,
            rnr_retry_count: 2,
            ack_timeout: 15,
        }
    }

    pub(super) fn open_with(&self, options: &HalOptions) -> Result<Verbs<TestHost>, OpenError> {
        let words = Some(DmaWords::new(24, None)?);
        Verbs::open(&self.client, options, words, self.waker.clone())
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
    ) -> Result<ClientPayload<TestPages>, EngineError> {
        let mut numbers = 0..;
        let lent = TestPages::lend(layout.pieces(Self::PAGE_SIZE), |(offset, len), page| {
            page.fill(GUARD);
            page[offset as usize..][..len as usize].fill_with(|| numbers.next().map_or(0, &byte));
        });
        lent.map(ClientPayload).map_err(|_| EngineError::NoMemory)
    }

    fn guards_intact(&self, payload: &ClientPayload<TestPages>, _: Layout) -> bool {
        let intact = payload.0.token().all(|(offset, len), page| {
            page[offset as usize..][..len as usize].fill(GUARD);
            page.iter().all(|&byte| byte == GUARD)
        });
        intact == Ok(true)
    }
}
