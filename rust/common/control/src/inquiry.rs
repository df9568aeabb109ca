// SPDX-License-Identifier: GPL-2.0

//! `/dev/rgni`.

use core::net::Ipv4Addr;

use crate::text::{address, integer, keyword};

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
    /// Reads a whole command.
    pub fn parse(command: &str) -> Option<Self> {
        let mut words = command.split_ascii_whitespace();
        let inquiry = Self {
            wants_counters: keyword(words.next()?, &["ping", "info"])? == "info",
            from: address(words.next()?)?,
            to: address(words.next()?)?,
            patience_ms: integer(words.next()?)?,
        };
        words.next().is_none().then_some(inquiry)
    }
}
