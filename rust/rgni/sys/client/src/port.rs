// SPDX-License-Identifier: GPL-2.0

//! The node's RDMA ports, and the health of an interface.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::time::Delta;

use crate::bindings;
use crate::interface::{Handler, Interface};

/// A port, as it was when asked. `include/rgni_port.h` describes the fields.
pub type Port = bindings::rgni_port;

impl Port {
    /// The name of its device.
    pub fn device_name(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.device).unwrap_or_default()
    }
}

/// The ports of all devices. One that cannot be asked is left out.
pub fn ports() -> impl Iterator<Item = Port> {
    let ask = |index| {
        let mut port = Port::default();
        // SAFETY: `port` may be written.
        to_result(unsafe { bindings::rgni_port_at(index, &mut port) }).map(|()| port)
    };
    let answers = (0..u32::MAX).map(ask);
    answers
        .take_while(|it| !matches!(it, Err(ENOENT)))
        .flatten()
}

/// Follows hot-plug and link changes.
#[derive(Default)]
pub struct PortWatch(u64);

impl PortWatch {
    /// Waits until [`ports`] may differ from what it was at the last return; at first, not at all.
    ///
    /// Fails with `ETIMEDOUT` or `EINTR`.
    pub fn wait(&mut self, timeout: Option<Delta>) -> Result {
        // SAFETY: The number may be read and written.
        to_result(unsafe { bindings::rgni_wait_ports(&mut self.0, crate::deadline(timeout)) })
    }
}

/// Something that is wrong with an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Ailment {
    /// The node is quiesced.
    Quiesced = bindings::RGNI_AILS_QUIESCED,
    /// Its verbs objects are being rebuilt.
    Resetting = bindings::RGNI_AILS_RESETTING,
    /// Its link is down.
    LinkDown = bindings::RGNI_AILS_LINK_DOWN,
    /// Its verbs objects cannot be made.
    Failed = bindings::RGNI_AILS_FAILED,
    /// Its device is gone.
    NoDevice = bindings::RGNI_AILS_NO_DEVICE,
    /// It has been shut down.
    Closing = bindings::RGNI_AILS_CLOSING,
}

/// How an interface stood when asked.
pub struct Health(bindings::rgni_health);

impl Health {
    /// Whether nothing is wrong.
    pub fn is_well(&self) -> bool {
        self.0.ailments == 0
    }

    /// Whether this is.
    pub fn has(&self, ailment: Ailment) -> bool {
        self.0.ailments & ailment as u32 != 0
    }

    /// The reason for the gravest ailment, or nothing.
    pub fn reason(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0.reason).unwrap_or_default()
    }
}

impl<H: Handler> Interface<H> {
    /// What is wrong with the interface, if anything. Changes come to [`Handler::event`].
    pub fn health(&self) -> Health {
        let mut raw = bindings::rgni_health::default();
        // SAFETY: The interface is open.
        unsafe { bindings::rgni_health(self.raw(), &mut raw) };
        Health(raw)
    }

    /// Like [`reset`](crate::reset), for this interface alone.
    pub fn reset(&self) -> Result {
        // SAFETY: The interface is open.
        to_result(unsafe { bindings::rgni_reset_iface(self.raw()) })
    }
}
