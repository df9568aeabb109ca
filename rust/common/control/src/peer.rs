// SPDX-License-Identifier: GPL-2.0

//! kgnilnd's `peer_conns` and `peer_state`.

use core::fmt;
use core::net::Ipv4Addr;

use crate::text::{address, integer, keyword};

/// A peer, as an operator writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerName {
    /// The host part of its address, such as `7`.
    Host(u32),
    /// All of its address, such as `192.0.2.7`.
    Ip(u32),
}

impl PeerName {
    /// Reads a name.
    pub fn parse(text: &str) -> Option<Self> {
        let host = integer(text).map(Self::Host);
        host.or_else(|| Some(Self::Ip(address(text)?.into())))
    }
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Host(host) => host.fmt(f),
            Self::Ip(ip) => Ipv4Addr::from(ip).fmt(f),
        }
    }
}

/// The operator's word on a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// It is `up`, and not `down`.
    pub up: bool,
    /// Who is.
    pub peer: PeerName,
}

impl Mark {
    /// Reads a whole line.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let up = keyword(words.next()?, &["up", "down"])? == "up";
        let peer = PeerName::parse(words.next()?)?;
        words.next().is_none().then_some(Self { up, peer })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.up { "up" } else { "down" }, self.peer)
    }
}
