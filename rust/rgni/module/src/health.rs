// SPDX-License-Identifier: GPL-2.0

//! What is wrong with an interface, if anything.

use core::fmt::{self, Display};

use rgni_server::ailments;
use rgni_verbs::OpenError;

use crate::device::Link;
use crate::interface::Interface;

/// The worst of all shards.
#[derive(Default)]
pub(crate) struct Health {
    link: Link,
    trouble: Option<OpenError>,
    closing: bool,
    quiesced: bool,
    draining: bool,
    pub(crate) device_errors: u64,
}

impl Health {
    pub(crate) fn of(interface: &Interface) -> Self {
        let mut health = Self {
            closing: interface.is_shut_down(),
            ..Self::default()
        };
        for shard in interface.shards() {
            let state = shard.lock();
            let (standing, transport) = (&state.standing, &state.transport);
            if standing.link > health.link {
                (health.link, health.trouble) = (standing.link, standing.trouble);
            }
            health.device_errors = health.device_errors.wrapping_add(standing.device_errors);
            health.quiesced |= transport.is_quiesced();
            health.draining |= transport.is_quiesced() && !transport.is_drained();
        }
        health
    }

    /// The word of the status file.
    pub(crate) fn state(&self) -> &'static str {
        match self.link {
            _ if self.closing => "closing",
            Link::NoDevice => "no-device",
            Link::Failed => "failed",
            Link::Down => "link-down",
            Link::Resetting => "resetting",
            Link::Up if self.draining => "draining",
            Link::Up if self.quiesced => "quiesced",
            Link::Up => "up",
        }
    }

    /// The bits of `enum rgni_ailment`.
    pub(crate) fn ailments(&self) -> u32 {
        let link = match self.link {
            Link::Up => 0,
            Link::Resetting => ailments::RESETTING,
            Link::Down => ailments::LINK_DOWN,
            Link::Failed => ailments::FAILED,
            Link::NoDevice => ailments::NO_DEVICE,
        };
        let bit = |set: bool, bit: u32| if set { bit } else { 0 };
        link | bit(self.closing, ailments::CLOSING) | bit(self.quiesced, ailments::QUIESCED)
    }
}

/// The reason for the gravest ailment.
impl Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.link, self.trouble) {
            _ if self.closing => "the interface is closing",
            (Link::NoDevice | Link::Failed, Some(trouble)) => return trouble.fmt(f),
            (Link::NoDevice | Link::Failed, None) => "the verbs objects cannot be made",
            (Link::Down, _) => "the link is down",
            (Link::Resetting, _) => "the verbs objects are being rebuilt",
            (Link::Up, _) if self.quiesced => "the node is quiesced",
            (Link::Up, _) => "",
        })
    }
}
