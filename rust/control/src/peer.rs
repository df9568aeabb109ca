// SPDX-License-Identifier: GPL-2.0

//! kgnilnd's `peer_conns` and `peer_state`.

use core::fmt;
use core::net::Ipv4Addr;

/// A peer, as an operator writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerName {
    /// The host part of its address, such as `7`.
    Host(u32),
    /// All of its address, such as `192.0.2.7`.
    Ip(u32),
}

impl PeerName {
    /// Reads a name. Unlike [`Ipv4Addr`], it takes leading zeroes.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(host) = text.parse() {
            return Some(Self::Host(host));
        }
        let mut parts = text.split('.');
        let mut octets = [0; 4];
        for octet in &mut octets {
            *octet = parts.next()?.parse().ok()?;
        }
        let name = Self::Ip(u32::from_be_bytes(octets));
        parts.next().is_none().then_some(name)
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
        let up = match words.next()? {
            "up" => true,
            "down" => false,
            _ => return None,
        };
        let peer = PeerName::parse(words.next()?)?;
        words.next().is_none().then_some(Self { up, peer })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.up { "up" } else { "down" }, self.peer)
    }
}
