// SPDX-License-Identifier: GPL-2.0

//! What the owner of a transport chooses.

use crate::handshake::Keys;
use crate::Capabilities;
use rgni_hal::Destination;
use rgni_util::Span;

/// The most bytes in the header of a message.
pub const MAX_HEADER: usize = 128;
/// The most bytes in a payload.
pub const MAX_PAYLOAD: u32 = 1 << 20;
/// The largest value of [`TransportConfig::max_immediate`].
pub const MAX_IMMEDIATE: u32 = 1 << 16;

/// The protocol versions and optional features that a node speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// The oldest version.
    pub oldest: u8,
    /// The newest version.
    pub newest: u8,
    /// Feature bits.
    pub features: u32,
}

impl Dialect {
    /// Feature: the frame that ends a bulk piece may invalidate its key.
    pub const REMOTE_INVALIDATE: u32 = 1;
    /// Feature: a request may be answered with "busy".
    pub const BUSY: u32 = 2;

    /// All that this release speaks.
    pub const CURRENT: Self = Self {
        oldest: 1,
        newest: 1,
        features: Self::REMOTE_INVALIDATE | Self::BUSY,
    };
}

/// What is fixed for the life of a transport.
#[derive(Clone, Copy, Debug)]
pub struct TransportConfig {
    /// Our own address and service. Peers have the same service.
    pub local: Destination,
    /// Nodes with different keys do not connect.
    pub keys: Keys,
    /// Random, and different each time the interface is opened.
    pub incarnation: u64,
    /// What we speak.
    pub dialect: Dialect,
    /// The largest payload that travels with its header.
    pub max_immediate: u32,
    /// Bulk transfers in progress with one peer, started by either side.
    pub transfers: u16,
    /// Handshakes in progress that peers started.
    pub handshakes: u32,
    /// What we do about atomics.
    pub atomics: Capabilities,
}

/// How much the Internet checksum covers in what we send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Checksum {
    /// Nothing.
    Off,
    /// Headers.
    Headers,
    /// Also immediate payloads.
    Immediate,
    /// Also bulk data.
    Bulk,
}

/// What may change while a transport runs.
#[derive(Clone, Copy, Debug)]
pub struct TransportSettings {
    /// How long a peer may be silent, and a message may wait. The larger of both sides' holds.
    pub timeout: Span,
    /// The first back-off between attempts to start a session.
    pub min_reconnect: Span,
    /// The longest back-off.
    pub max_reconnect: Span,
    /// Reconnect after a time-out even with nothing to send.
    pub reconnect_when_idle: bool,
    /// After a time-out, fail sends at once until the peer calls.
    pub wait_for_peer: bool,
    /// The most message credits that one peer is granted.
    pub credits: u16,
    /// What we protect. We check whatever a peer protects.
    pub checksum: Checksum,
    /// A PUT is read by its target.
    pub reverse_put: bool,
    /// A GET is read by its initiator.
    pub reverse_get: bool,
    /// A limit on bulk bytes per second, or zero.
    pub bulk_rate: u64,
    /// The periods per second in which that limit is applied; zero lifts it.
    pub bulk_periods: u32,
    /// The longest quiesce of a peer's that we sit out.
    pub quiesce_limit: Span,
}

impl Default for TransportSettings {
    fn default() -> Self {
        Self {
            timeout: Span::secs(60),
            min_reconnect: Span::secs(1),
            max_reconnect: Span::secs(30),
            reconnect_when_idle: false,
            wait_for_peer: false,
            credits: 32,
            checksum: Checksum::Off,
            reverse_put: false,
            reverse_get: false,
            bulk_rate: 0,
            bulk_periods: 4,
            quiesce_limit: Span::secs(120),
        }
    }
}
