// SPDX-License-Identifier: GPL-2.0

//! What a transport tells its owner about peers and about itself.

use core::fmt;
use rgni_hal::{Address, Failure};
use rgni_util::{Instant, Span};
use rgni_wire::datagram::Refusal;

/// What this node could not do for a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    /// Create or connect a QP, with its receive buffers.
    NewQp,
    /// Send a datagram, which takes an AH and a QP.
    Datagram,
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewQp => "this node is out of queue pairs, receive buffers or memory",
            Self::Datagram => "this node is out of address handles, queue pairs or memory",
        })
    }
}

/// Why a message, a connection or a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The peer was silent, or the message waited, for the whole time-out.
    TimedOut,
    /// The peer did not answer a connection request.
    Unreachable,
    /// The peer refused to connect.
    Refused(Refusal),
    /// The peer's application turned the request down.
    Declined,
    /// The peer gave the transfer up.
    Aborted,
    /// The peer closed the session.
    PeerClosed,
    /// The peer came back without the session.
    PeerRestarted,
    /// The peer replaced or disowned the connection.
    Replaced,
    /// The peer is marked as down.
    MarkedDown,
    /// The peer broke the protocol.
    Protocol,
    /// A checksum did not match.
    Checksum,
    /// The QP failed.
    Conn(Failure),
    /// Our port is down, or our device is gone or being reset.
    LinkDown,
    /// The payload could not be mapped or read, or memory ran out.
    Memory,
    /// The payload is device memory, and our RDMA device cannot reach it.
    DeviceMemory,
    /// This node could not do its part of the handshake.
    Lacking(Lack),
    /// The operator closed the session.
    Disconnected,
    /// The transport is shutting down.
    Shutdown,
    /// Our capabilities or the peer's do not allow the atomic.
    Forbidden,
    /// The peer has no word at that offset.
    OutOfRange,
    /// The word changed before every try.
    Contended,
    /// The connection failed under an atomic verb, which cannot be repeated.
    Interrupted,
}

impl Cause {
    /// Whether the fault lies with this node or its own link.
    pub fn is_local(self) -> bool {
        matches!(
            self,
            Self::LinkDown
                | Self::Memory
                | Self::DeviceMemory
                | Self::Lacking(_)
                | Self::Disconnected
                | Self::Shutdown
        )
    }

    /// Whether somebody asked for this, so that it is no error.
    pub fn is_orderly(self) -> bool {
        matches!(self, Self::PeerClosed | Self::Disconnected | Self::Shutdown)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TimedOut => "timed out",
            Self::Unreachable => "no answer to connection requests",
            Self::Refused(refusal) => return write!(f, "refused: {refusal}"),
            Self::Declined => "request declined",
            Self::Aborted => "transfer aborted by the peer",
            Self::PeerClosed => "closed by the peer",
            Self::PeerRestarted => "peer lost the session",
            Self::Replaced => "peer dropped the link",
            Self::MarkedDown => "marked down",
            Self::Protocol => "protocol error",
            Self::Checksum => "checksum mismatch",
            Self::Conn(failure) => return failure.fmt(f),
            Self::LinkDown => "local link or device down",
            Self::Memory => "cannot map or allocate memory",
            Self::DeviceMemory => "cannot map GPU memory",
            Self::Lacking(lack) => return lack.fmt(f),
            Self::Disconnected => "disconnected",
            Self::Shutdown => "shutting down",
            Self::Forbidden => "atomic not allowed",
            Self::OutOfRange => "atomic beyond the peer's words",
            Self::Contended => "word too contended",
            Self::Interrupted => "link lost under an atomic, which may have taken effect",
        })
    }
}

/// A change in the dealings with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A session began.
    Up,
    /// The session lost its connection, and waits for another.
    Suspended(Cause),
    /// It has one again, after so long.
    Resumed(Span),
    /// The session ended, or none could be started. Unless the cause is local, the peer is
    /// presumed dead.
    Down(Cause),
    /// The session ended, but nothing says that the peer is dead.
    Closed(Cause),
    /// We refused the peer's connection request.
    Refused(Refusal),
    /// A handshake with it stands still through this node's fault.
    Lacking(Lack),
    /// The peer announced a quiesce of at most so long.
    Quiesced(Span),
    /// Its quiesce is over.
    Unquiesced,
    /// Something from the peer failed its checksum. These are the first bytes.
    Corrupt([u8; 16]),
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => f.write_str("connected"),
            Self::Suspended(cause) => write!(f, "link lost: {cause}"),
            Self::Resumed(after) => write!(f, "link back after {} ms", after.as_millis()),
            Self::Down(cause) => write!(f, "down: {cause}"),
            Self::Closed(cause) => write!(f, "session ended: {cause}"),
            Self::Refused(refusal) => write!(f, "connection request refused: {refusal}"),
            Self::Lacking(lack) => write!(f, "cannot connect: {lack}"),
            Self::Quiesced(most) => write!(f, "quiesced for up to {} s", most.as_secs()),
            Self::Unquiesced => f.write_str("quiesce over"),
            Self::Corrupt(_) => f.write_str("checksum mismatch"),
        }
    }
}

/// Where we stand with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerStatus {
    /// No session, and no need for one.
    Idle,
    /// Starting a session.
    Connecting,
    /// Traffic flows.
    Connected,
    /// The session waits for a new connection.
    Suspended,
    /// The peer announced a pause.
    Quiesced,
    /// The session is closing.
    Closing,
    /// An attempt to start a session failed, so sends fail at once for a while.
    BackingOff,
    /// Sends fail at once.
    MarkedDown,
}

/// The notices that are remembered for each peer.
pub const HISTORY: usize = 8;

/// A snapshot of one peer.
#[derive(Clone, Copy, Debug)]
pub struct PeerSnapshot {
    /// Who it is.
    pub address: Address,
    /// Where we stand.
    pub state: PeerStatus,
    /// The run of the peer that we last connected to, or zero.
    pub incarnation: u64,
    /// The agreed protocol version, or zero without a session.
    pub version: u8,
    /// The agreed features.
    pub features: u32,
    /// The time-out in force.
    pub timeout: Span,
    /// Numbered frames sent in this session.
    pub sent: u64,
    /// Numbered frames received in this session.
    pub received: u64,
    /// Messages that have not left.
    pub queued: u32,
    /// Frames kept for repeating.
    pub unacknowledged: u32,
    /// Bulk transfers in progress.
    pub transfers: u32,
    /// Credits that we can spend.
    pub credits: u16,
    /// Receive buffers set aside for the peer.
    pub window: u16,
    /// Its messages that the owner holds.
    pub held: u32,
    /// We pause it, since those are too many.
    pub paused: bool,
    /// It pauses us, since it holds too many of ours.
    pub congested: bool,
    /// How long the oldest unfinished message has waited.
    pub oldest: Span,
    /// How long the peer of a session has been silent.
    pub silent: Span,
    /// The time left in which sends fail at once.
    pub backoff: Span,
    /// The path MTU of the session's last connection, or zero without a session.
    pub mtu: u16,
    /// How long it has counted as down, and the latest reason. Only a sign of life ends that.
    pub down: Option<(Span, Cause)>,
    /// What keeps this node from calling it now.
    pub lack: Option<Lack>,
    /// What last went wrong.
    pub last_error: Option<Cause>,
    /// Recent notices, oldest first.
    pub history: [Option<(Instant, Notice)>; HISTORY],
}

macro_rules! named_numbers {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])* pub $field: u64,)*
        }

        impl $name {
            /// Each number with its name.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($field), self.$field),)*].into_iter()
            }

            /// Adds the numbers of another transport.
            pub fn merge(&mut self, other: &Self) {
                $(self.$field = self.$field.wrapping_add(other.$field);)*
            }
        }
    };
}

named_numbers! {
    /// Counts of events. They wrap.
    Counters {
        /// Messages sent with their payload.
        immediate_sent,
        /// Messages received with their payload.
        immediate_received,
        /// PUTs that we started and wrote.
        puts,
        /// GETs that we started and the peer wrote.
        gets,
        /// PUTs that we started and the peer read.
        reverse_puts,
        /// GETs that we started and read.
        reverse_gets,
        /// Payload bytes of sent immediate messages.
        immediate_bytes,
        /// Bytes that we wrote by RDMA.
        bytes_written,
        /// Bytes that we read by RDMA.
        bytes_read,
        /// Frames sent, each with any number of messages.
        frames_sent,
        /// Frames received.
        frames_received,
        /// Frames sent again on a new connection.
        frames_repeated,
        /// Frames that arrived a second time, and were dropped.
        frames_duplicate,
        /// Frames sent only to show that we live.
        keepalives,
        /// Messages and transfers that failed.
        failures,
        /// Of those, the ones that timed out.
        timeouts,
        /// Frames and bulk pieces whose checksum was verified.
        checksums_verified,
        /// Frames and bulk pieces whose checksum was wrong.
        checksum_errors,
        /// Frames and datagrams that made no sense.
        protocol_errors,
        /// Handshakes begun, by either side.
        handshakes,
        /// Connection requests ignored since too many were in progress, or came too fast.
        handshakes_deferred,
        /// Times that a handshake stood still for want of this node's memory or RDMA resources.
        handshakes_starved,
        /// Connection requests that we refused.
        refusals_sent,
        /// Connection requests that peers refused.
        refusals_received,
        /// Sessions begun.
        sessions_started,
        /// Connections lost by sessions.
        links_lost,
        /// Connections regained by sessions.
        sessions_resumed,
        /// Times that a peer had to wait for memory or a shared queue.
        shortages,
        /// Times that we paused a peer, since too many of its messages were held.
        pauses,
        /// Times that bulk had to wait for the rate limit.
        throttled,
        /// Atomic verbs posted.
        atomic_verbs,
        /// Of those, compare-swaps that found another value than expected, and had no effect.
        atomic_retries,
        /// Atomics that peers asked this CPU for.
        atomics_served,
    }
}

named_numbers! {
    /// Counts of objects that exist now.
    Objects {
        /// Known peers.
        peers,
        /// Sessions.
        sessions,
        /// QPs in use.
        endpoints,
        /// Unfinished messages and transfers.
        operations,
        /// Frames being sent, or kept for repeating.
        frames,
        /// Keys in use.
        regions,
        /// RDMA operations in flight.
        rdmas,
        /// Receive buffers set aside for peers.
        receive_credits,
    }
}

/// Adds to a counter.
pub(crate) fn tally(counter: &mut u64, amount: u32) {
    *counter = counter.wrapping_add(amount.into());
}

/// Counts one event.
pub(crate) fn count(counter: &mut u64) {
    tally(counter, 1);
}
