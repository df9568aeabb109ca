// SPDX-License-Identifier: GPL-2.0

//! What is wrong with an interface, if anything.

use core::fmt::{self, Display};

use rgni_server::ailments;
use rgni_verbs::OpenError;

use crate::interface::Iface;
use crate::status::DeviceState;

/// The worst of all shards.
#[derive(Default)]
pub(crate) struct IfaceHealth {
    device: DeviceState,
    trouble: Option<OpenError>,
    closing: bool,
    quiesced: bool,
    draining: bool,
    pub(crate) device_errors: u64,
}

impl IfaceHealth {
    pub(crate) fn of(interface: &Iface) -> Self {
        let mut health = Self {
            closing: interface.is_shut_down(),
            ..Self::default()
        };
        for shard in interface.shards() {
            let state = shard.lock();
            let (status, transport) = (&state.status, &state.transport);
            if status.device > health.device {
                (health.device, health.trouble) = (status.device, status.trouble);
            }
            health.device_errors = health.device_errors.wrapping_add(status.device_errors);
            health.quiesced |= transport.is_quiesced();
            health.draining |= transport.is_quiesced() && !transport.is_drained();
        }
        health
    }

    /// The word of the status file.
    pub(crate) fn state(&self) -> &'static str {
        match self.device {
            _ if self.closing => "closing",
            DeviceState::NoDevice => "no-device",
            DeviceState::Failed => "failed",
            DeviceState::Down => "link-down",
            DeviceState::Resetting => "resetting",
            DeviceState::Up if self.draining => "draining",
            DeviceState::Up if self.quiesced => "quiesced",
            DeviceState::Up => "up",
        }
    }

    /// The bits of `enum rgni_ailment`.
    pub(crate) fn ailments(&self) -> u32 {
        let link = match self.device {
            DeviceState::Up => 0,
            DeviceState::Resetting => ailments::RESETTING,
            DeviceState::Down => ailments::LINK_DOWN,
            DeviceState::Failed => ailments::FAILED,
            DeviceState::NoDevice => ailments::NO_DEVICE,
        };
        let bit = |set: bool, bit: u32| if set { bit } else { 0 };
        link | bit(self.closing, ailments::CLOSING) | bit(self.quiesced, ailments::QUIESCED)
    }
}

/// The reason for the gravest ailment.
impl Display for IfaceHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.device, self.trouble) {
            _ if self.closing => "the interface is closing",
            (DeviceState::NoDevice | DeviceState::Failed, Some(trouble)) => return trouble.fmt(f),
            (DeviceState::NoDevice | DeviceState::Failed, None) => {
                "the verbs objects cannot be made"
            }
            (DeviceState::Down, _) => "the link is down",
            (DeviceState::Resetting, _) => "the verbs objects are being rebuilt",
            (DeviceState::Up, _) if self.quiesced => "the interface is quiesced",
            (DeviceState::Up, _) => "",
        })
    }
}
