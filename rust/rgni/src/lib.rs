// SPDX-License-Identifier: GPL-2.0

//! The message transport, as a service to other modules.

#![forbid(unsafe_code)]

use kernel::prelude::*;

module! {
    type: Rgni,
    name: "rgni",
    description: "Reliable message transport over RDMA verbs",
    license: "GPL",
}

struct Rgni;

impl kernel::Module for Rgni {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
