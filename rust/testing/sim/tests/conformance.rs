// SPDX-License-Identifier: GPL-2.0

//! The conformance suite on the simulator.

use rgni_conformance::{cases, Fixture, Layout};
use rgni_hal::{Address, Destination, Limits, Waiter};
use rgni_sim::{for_seeds, host, Network, Pages, Shape, SimHal, ROOMY, SMALL};
use rgni_util::{Instant, Result};

const ADDRESS: Address = Address(0xc000_0201);

struct Port(Network);

impl Waiter for Port {
    fn now(&self) -> Instant {
        self.0.now()
    }

    fn wait(&mut self, deadline: Instant) {
        self.0.wait(deadline);
    }
}

impl Fixture for Port {
    type Hal = SimHal;

    const PAGE_SIZE: u32 = rgni_sim::PAGE_SIZE;

    fn address(&self) -> Address {
        ADDRESS
    }

    fn open(&mut self, service: u32) -> Result<SimHal> {
        let address = ADDRESS;
        Ok(self.0.open(Destination { address, service }))
    }

    fn payload(&mut self, layout: Layout, byte: impl Fn(u32) -> u8) -> Result<Pages> {
        let shape = Shape {
            offset: layout.offset,
            gap: layout.gap,
            ..Shape::default()
        };
        let content: Vec<u8> = (0..layout.len).map(byte).collect();
        Ok(Pages::new(0, shape, &content))
    }

    fn guards_intact(&self, payload: &Pages, _: Layout) -> bool {
        payload.guards_intact()
    }
}

fn run_suite(limits: Limits, mtu: u16) {
    for_seeds(0..3, |seed| {
        for case in cases() {
            let network = Network::new(seed);
            network.add_port(ADDRESS, limits, mtu);
            // The cases of the hal break its rules on purpose. The transport must not.
            if case.name.contains("::hal_") {
                network.tolerate_breaches();
            }
            if let Err(failed) = (case.run)(&mut Port(network)) {
                panic!("{}: {failed}", case.name);
            }
            assert_eq!(host::memory().bytes, 0, "{} leaks", case.name);
        }
    });
}

#[test]
fn with_roomy_limits() {
    run_suite(ROOMY, 4096);
}

#[test]
fn with_small_limits() {
    run_suite(SMALL, 256);
}
