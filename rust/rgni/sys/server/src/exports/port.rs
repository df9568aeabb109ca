// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni_port.h`.

use kernel::prelude::*;
use kernel::str::Formatter;
use kernel::sync::atomic::Full;

use super::{argument, errno, handle, interface, place, service};
use crate::arguments;
use crate::bindings::{self, rgni_iface, rgni_port};

exports! {
    unsafe fn rgni_port_at(index: u32, port: *mut rgni_port) -> c_int {
        errno(|| {
            // SAFETY: The caller gives a place for the result.
            let port = unsafe { place(port) }?;
            port.write(service()?.port_at(index)?);
            Ok(())
        })
    }

    unsafe fn rgni_wait_ports(generation: *mut u64, deadline_ns: u64) -> c_int {
        errno(|| {
            // SAFETY: The caller gives a number, and lets us replace it.
            let (seen, generation) = unsafe { (*argument(generation)?, place(generation)?) };
            generation.write(service()?.wait_ports(seen, arguments::deadline(deadline_ns))?);
            Ok(())
        })
    }

    unsafe fn rgni_health(iface: *mut rgni_iface, health: *mut bindings::rgni_health) -> c_int {
        errno(|| {
            // SAFETY: The interface is open, and the caller gives a place for the result.
            let (handle, health) = unsafe { (handle(iface)?, place(health)?) };
            let health = health.write(Default::default());
            let (_nul, reason) = health.reason.split_last_mut().ok_or(EINVAL)?;
            health.events = handle.record.events.xchg(0, Full);
            health.ailments = handle.interface.ailments(&mut Formatter::new(reason));
            Ok(())
        })
    }

    unsafe fn rgni_reset_iface(iface: *mut rgni_iface) -> c_int {
        // SAFETY: The interface is open.
        errno(|| unsafe { interface(iface) }?.reset())
    }
}
