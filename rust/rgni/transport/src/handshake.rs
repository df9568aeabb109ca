// SPDX-License-Identifier: GPL-2.0

//! The rules of the handshake, as pure functions.
//!
//! Each attempt has a fresh nonce, and is bound to at most one nonce of the peer's.
//! A connection exists for a side once it sees its own nonce echoed. The rules are the same
//! for both sides, so crossed requests need no tie-break, and a node can call itself.

use crate::Dialect;
use rgni_wire::datagram::{Handshake, HandshakeBody, Hello, Refusal};

/// The smallest frame that a node may ask for. It holds any request.
pub const MIN_FRAME: u32 = 512;

/// The two nonces of a connection or an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nonces {
    /// Ours.
    pub own: u64,
    /// The peer's; `None` for an attempt that has heard nothing.
    pub peer: Option<u64>,
}

/// What to do about a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// Nothing.
    Ignore,
    /// Replace any attempt with one that is bound to this request, and reply.
    Begin(Hello),
    /// Bind the attempt to this request, unless it is already, and reply.
    Reply(Hello),
    /// Bind the attempt likewise, make it the connection, and confirm.
    Accept(Hello),
    /// Make the attempt the connection.
    Commit,
    /// Confirm the connection again.
    Confirm,
    /// Say that these nonces are void.
    Disown,
    /// Drop the attempt.
    DropAttempt,
    /// Drop the connection.
    DropConn,
    /// The peer refused the attempt.
    Refused(Refusal),
    /// The peer is alive, but has no room for the attempt yet.
    Wait,
}

/// Decides what a datagram means to a side with this connection and this attempt.
pub fn react(conn: Option<Nonces>, attempt: Option<Nonces>, datagram: &Handshake) -> Reaction {
    let named = Some(Nonces {
        own: datagram.echo,
        peer: Some(datagram.nonce),
    });
    let open_to_sender = attempt.filter(|a| a.peer.unwrap_or(datagram.nonce) == datagram.nonce);
    let echoed = |nonces: Nonces| nonces.own == datagram.echo;
    match datagram.body {
        HandshakeBody::Request(_) if conn.is_some_and(|l| l.peer == Some(datagram.nonce)) => {
            Reaction::Ignore
        }
        HandshakeBody::Request(hello) if open_to_sender.is_some() => Reaction::Reply(hello),
        HandshakeBody::Request(hello) => Reaction::Begin(hello),
        HandshakeBody::Reply(_) if conn == named => Reaction::Confirm,
        HandshakeBody::Reply(hello) if open_to_sender.is_some_and(echoed) => {
            Reaction::Accept(hello)
        }
        HandshakeBody::Confirm if conn == named => Reaction::Ignore,
        HandshakeBody::Confirm if attempt == named => Reaction::Commit,
        HandshakeBody::Reply(_) | HandshakeBody::Confirm => Reaction::Disown,
        HandshakeBody::Disown if conn == named => Reaction::DropConn,
        HandshakeBody::Disown if attempt == named => Reaction::DropAttempt,
        HandshakeBody::Refuse { reason, .. } if attempt.is_some_and(echoed) => {
            Reaction::Refused(reason)
        }
        HandshakeBody::Busy if attempt.is_some_and(echoed) => Reaction::Wait,
        HandshakeBody::Disown | HandshakeBody::Refuse { .. } | HandshakeBody::Busy => {
            Reaction::Ignore
        }
    }
}

/// What keeps jobs apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    /// The job key.
    pub cookie: u32,
    /// The P_Key, or zero for any.
    pub pkey: u16,
}

/// The newest version and the features that both sides speak, or why they cannot connect.
pub fn agree(dialect: Dialect, keys: Keys, peer: &Hello) -> Result<(u8, u32), Refusal> {
    let version = dialect.newest.min(peer.newest);
    if version < dialect.oldest.max(peer.oldest) {
        return Err(Refusal::Version);
    }
    if peer.cookie != keys.cookie {
        return Err(Refusal::Cookie);
    }
    // The top bit is the kind of membership.
    if peer.pkey != 0 && keys.pkey != 0 && (peer.pkey ^ keys.pkey) & 0x7fff != 0 {
        return Err(Refusal::Partition);
    }
    let usable = peer.frame_size >= MIN_FRAME
        && peer.transfers > 0
        && peer.reads > 0
        && peer.mtu.is_power_of_two()
        && (256..=4096).contains(&peer.mtu)
        && (2..1 << 24).contains(&peer.number)
        && peer.psn < 1 << 24;
    if !usable {
        return Err(Refusal::Limits);
    }
    Ok((version, dialect.features & peer.features))
}
