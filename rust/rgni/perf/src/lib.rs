// SPDX-License-Identifier: GPL-2.0

//! A traffic generator that verifies what it moves, driven by `rgni-perf`.
//!
//! A [`run`] sends numbered messages whose content follows from their number. The peer's
//! [`server`] checks what arrives and notes the numbers. At the end the run fetches those notes
//! and compares them with what the transport said of each message. A run of [`atomics`] needs
//! no server: it checks each result against a model of the peer's words.

#![forbid(unsafe_code)]

mod atomics;
mod commands;
mod faults;
mod layout;
mod ledger;
mod mailbox;
mod params;
mod pattern;
mod pool;
mod port;
mod protocol;
mod ranges;
mod run;
mod server;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::param::ParamWatch;
use rgni_command::CommandDevice;

module! {
    type: Perf,
    name: "rgni_perf",
    description: "Verifying traffic generator for rgni",
    license: "GPL",
}

struct Perf {
    _device: CommandDevice,
    _watch: ParamWatch,
}

impl kernel::Module for Perf {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let ports = Arc::pin_init(port::Ports::new(), GFP_KERNEL)?;
        let service = Arc::new(commands::PerfService(ports.clone()), GFP_KERNEL)?;
        Ok(Self {
            _watch: params::PARAMETERS.watch(ports)?,
            _device: CommandDevice::register(c"rgni_perf", service)?,
        })
    }
}
