// SPDX-License-Identifier: GPL-2.0

//! The LNet driver for `gni` and `gip` nets, over rgni's message transport.

#![forbid(unsafe_code)]

mod address;
mod controls;
mod driver;
mod gpu;
mod health;
mod interface;
mod ioctl;
mod nets;
mod params;
mod rails;
mod receive;
mod send;
mod status;
mod threads;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::thread::Thread;
use rgni_base::{param, procfs, sysctl};
use rgni_client::{FaultHook, FaultSource};
use rgni_lnet::{LndRegistration, NetType};

use crate::controls::Controls;
use crate::nets::Nets;
use crate::status::Status;

module! {
    type: Kgnilnd,
    name: "kgnilnd",
    description: "LNet driver for gni and gip nets, over RDMA verbs",
    license: "GPL",
}

/// Makes a `fail_loc` of 0xf000 + N arm fault point N. Lustre sets those values aside for gnilnd.
struct FailLoc;

impl FaultSource for FailLoc {
    fn hit(point: u32) -> bool {
        rgni_lnet::fail_check(point.wrapping_add(0xf000))
    }
}

/// The fields are dropped in this order.
struct Kgnilnd {
    _gip: LndRegistration<Nets>,
    _gni: LndRegistration<Nets>,
    _status: procfs::ProcDir<Status>,
    _controls: sysctl::SysctlDir<Controls>,
    _fail_loc: FaultHook,
    _parameters: param::ParamWatch,
    _watcher: Thread,
}

impl kernel::Module for Kgnilnd {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let nets = Arc::pin_init(Nets::new(), GFP_KERNEL)?;
        Ok(Self {
            _watcher: Nets::watch_for_removal(nets.clone())?,
            _parameters: params::PARAMETERS.watch(nets.clone())?,
            _fail_loc: FaultHook::watch::<FailLoc>(rgni_lnet::fail_loc()),
            _controls: Controls::publish(nets.clone())?,
            _status: Status::publish(nets.clone())?,
            _gni: LndRegistration::new(NetType::Gni, nets.clone())?,
            _gip: LndRegistration::new(NetType::Gip, nets)?,
        })
    }
}
