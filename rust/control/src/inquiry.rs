// SPDX-License-Identifier: GPL-2.0

//! `/dev/rgni`.

use core::net::Ipv4Addr;

/// A question to another node about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inquiry {
    /// It is an `info`, and no mere `ping`.
    pub wants_counters: bool,
    /// Our address.
    pub from: Ipv4Addr,
    /// The peer's.
    pub to: Ipv4Addr,
    /// How long to wait for the answer.
    pub patience_ms: u32,
}

impl Inquiry {
    /// Reads a whole command, whose words have one space between them.
    pub fn parse(command: &str) -> Option<Self> {
        let mut words = command.split(' ');
        let inquiry = Self {
            wants_counters: match words.next()? {
                "ping" => false,
                "info" => true,
                _ => return None,
            },
            from: words.next()?.parse().ok()?,
            to: words.next()?.parse().ok()?,
            patience_ms: words.next()?.parse().ok()?,
        };
        words.next().is_none().then_some(inquiry)
    }
}
