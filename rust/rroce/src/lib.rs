// SPDX-License-Identifier: GPL-2.0

//! A software RoCEv2 device on an Ethernet port, for stock rdma-core and kernel clients.
//!
//! Locks nest in this order: a port's groups, a queue pair's engine, and then one of a posting
//! lock, a queue's lock, a lane's or a key's. A window's comes before its region's. Packets are sent
//! under the engine's lock alone, and an owner's handlers are called under none of these.

#![forbid(unsafe_code)]

mod completions;
mod device;
mod fifo;
mod heap;
mod keys;
mod lane;
mod pair;
mod params;
mod port;
mod quota;
mod ring;
mod shared_queue;
mod wire;

use kernel::prelude::*;
use rgni_provider::Registration;

module! {
    type: Rroce,
    name: "rdma_rroce",
    description: "Software RoCEv2 verbs provider",
    license: "GPL",
    alias: ["rdma-link-rroce"],
}

struct Rroce {
    _registration: Registration<device::Device>,
}

impl kernel::Module for Rroce {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _registration: Registration::new()?,
        })
    }
}

fn require(condition: bool, error: Error) -> Result {
    condition.then_some(()).ok_or(error)
}
