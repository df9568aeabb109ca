// SPDX-License-Identifier: GPL-2.0

//! A software RoCEv2 device on a network port, for stock rdma-core and kernel clients.
//!
//! `Documentation/locks.md` has the order of its locks.

#![forbid(unsafe_code)]

mod account;
mod ah;
mod check;
mod convert;
mod cq;
mod device;
mod fifo;
mod heap;
mod limits;
mod mr;
mod multicast;
mod params;
mod pd;
#[cfg(rgni_kunit)]
mod personalities;
mod port;
mod qp;
mod quota;
mod receives;
mod ring;
mod rx;
mod srq;
mod tx;
mod txq;

use kernel::prelude::*;
#[cfg(rgni_kunit)]
use rgni_provider::stand_in::StandIns as Registration;
#[cfg(not(rgni_kunit))]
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
        let alias = params::RXE.get().then_some(c"rxe");
        Ok(Self {
            #[cfg(rgni_kunit)]
            _registration: Registration::new(personalities::ALL, alias)?,
            #[cfg(not(rgni_kunit))]
            _registration: Registration::new(alias)?,
        })
    }
}
