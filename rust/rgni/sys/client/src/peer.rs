// SPDX-License-Identifier: GPL-2.0

//! Looking at peers and steering them.

use crate::bindings;

/// Where things stand with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    /// There is no session, and none is wanted.
    Idle,
    /// A session is being started.
    Connecting,
    /// Messages flow.
    Connected,
    /// The session waits for a new queue pair.
    Suspended,
    /// The peer announced a pause.
    Quiesced,
    /// The session is ending.
    Closing,
    /// The next attempt to connect has to wait.
    BackingOff,
    /// Sends fail until the peer calls or is marked up.
    MarkedDown,
}

/// A snapshot of one peer.
#[derive(Clone, Copy)]
pub struct PeerInfo {
    /// Its address.
    pub address: u32,
    /// Its state.
    pub state: PeerState,
    /// Differs each time it opens its interface.
    pub incarnation: u64,
    /// Frames sent in this session.
    pub sent: u64,
    /// Frames received in this session.
    pub received: u64,
    /// Messages that have not left.
    pub queued: u32,
    /// Frames that it has not acknowledged.
    pub unacknowledged: u32,
    /// Bulk transfers in progress.
    pub transfers: u32,
    /// Credits that are ours to spend.
    pub credits: u32,
}

impl PeerInfo {
    pub(crate) fn from_c(raw: &bindings::rgni_peer_info) -> Self {
        Self {
            address: raw.address,
            state: match raw.state {
                bindings::RGNI_PEER_CONNECTING => PeerState::Connecting,
                bindings::RGNI_PEER_CONNECTED => PeerState::Connected,
                bindings::RGNI_PEER_SUSPENDED => PeerState::Suspended,
                bindings::RGNI_PEER_QUIESCED => PeerState::Quiesced,
                bindings::RGNI_PEER_CLOSING => PeerState::Closing,
                bindings::RGNI_PEER_BACKING_OFF => PeerState::BackingOff,
                bindings::RGNI_PEER_MARKED_DOWN => PeerState::MarkedDown,
                _ => PeerState::Idle,
            },
            incarnation: raw.incarnation,
            sent: raw.sent,
            received: raw.received,
            queued: raw.queued,
            unacknowledged: raw.unacknowledged,
            transfers: raw.transfers,
            credits: raw.credits,
        }
    }
}

/// What can be done to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum PeerCommand {
    /// List it, without connecting.
    Add = bindings::RGNI_ADD_PEER,
    /// Close its session and fail what waits.
    Disconnect = bindings::RGNI_DISCONNECT,
    /// The same, and forget it.
    Delete = bindings::RGNI_DELETE_PEER,
    /// Let the next attempt to connect start at once.
    ClearBackoff = bindings::RGNI_CLEAR_BACKOFF,
    /// Disconnect, and fail sends until it calls or is marked up.
    MarkDown = bindings::RGNI_MARK_DOWN,
    /// Undo that.
    MarkUp = bindings::RGNI_MARK_UP,
}
