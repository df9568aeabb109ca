// SPDX-License-Identifier: GPL-2.0

//! What a QP is made with, and what can be changed later.

use crate::{Access, Extensions, Psn, Uso, MAX_RD_ATOMIC, MULTICAST_QPN};
use core::net::Ipv6Addr;
use rgni_util::{add, must};

/// The type of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    /// RC.
    Rc,
    /// UC.
    Uc,
    /// UD, and QP1.
    Ud,
}

/// What is fixed when a QP is made.
#[derive(Clone, Copy, Debug)]
pub struct QpInit {
    /// Its number.
    pub number: u32,
    /// Its type.
    pub qp_type: QpType,
    /// Its requests come from the kernel, and so may register memory.
    pub privileged: bool,
    /// Every request completes visibly, whether it asks to or not.
    pub signal_all: bool,
    /// Its receives come from an SRQ.
    pub uses_srq: bool,
    /// The capacity of its send queue.
    pub send_depth: u32,
    /// The bytes in a send request for its SGEs or its inline data.
    pub send_room: usize,
    /// The same in a receive request.
    pub receive_room: usize,
    /// The most packets that may be unacknowledged. At least 4.
    pub window: u32,
    /// The same, in bytes of full packets. The lower of the two holds.
    pub window_bytes: u32,
    /// It keeps packets that follow a gap, repeats only the gap, and probes a silent peer.
    pub fast_recovery: bool,
    /// Those that it offers and takes, if it is reliable.
    pub extensions: Extensions,
    /// Whether the network device may cut its runs into packets, if it is reliable.
    pub uso: Uso,
}

impl QpInit {
    /// The most packets that may be unacknowledged on a path with that MTU.
    pub(crate) fn window_at(&self, mtu: Mtu) -> u32 {
        self.window.min(mtu.packets(self.window_bytes))
    }
}

/// The states, with the numbers of `ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Empty, and takes no work.
    #[default]
    Reset,
    /// Takes receives.
    Init,
    /// Receives.
    ReadyToReceive,
    /// Receives and sends.
    ReadyToSend,
    /// Finishes the requests that it has begun.
    SendDrain,
    /// Receives, and flushes its send queue.
    SendError,
    /// Flushes both queues.
    Error,
}

impl State {
    /// The state with that number.
    pub fn new(number: u32) -> Option<Self> {
        use State::*;
        let all = [
            Reset,
            Init,
            ReadyToReceive,
            ReadyToSend,
            SendDrain,
            SendError,
            Error,
        ];
        all.get(number as usize).copied()
    }

    /// Whether send requests may be posted.
    pub fn takes_sends(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::ReadyToReceive)
    }

    pub(crate) fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

/// The most payload in a packet: a power of two from 256 to 4096.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// 4096 bytes.
    pub const MAX: Self = Self(4);
    /// IPv6, UDP, BTH, RETH, immediate and ICRC.
    const OVERHEAD: u32 = 40 + 8 + 12 + 16 + 4 + 4;

    /// From a value of `ibv_mtu`.
    pub fn new(code: u32) -> Option<Self> {
        let steps = u8::try_from(code).ok()?.checked_sub(1)?;
        (steps <= Self::MAX.0).then_some(Self(steps))
    }

    /// The largest whose packets fit a link's MTU, or else the smallest.
    pub fn fitting(link_mtu: u32) -> Self {
        let room = link_mtu.saturating_sub(Self::OVERHEAD);
        let mut all = (0..=Self::MAX.0).map(Self);
        all.rfind(|mtu| mtu.bytes() <= room).unwrap_or_default()
    }

    /// As a value of `ibv_mtu`.
    pub fn code(self) -> u32 {
        add!(u32::from(self.0), 1)
    }

    /// In bytes.
    #[inline]
    pub fn bytes(self) -> u32 {
        256 << self.0
    }

    /// The packets of a message. An empty one has one too.
    #[inline]
    pub(crate) fn packets(self, length: u32) -> u32 {
        add!((length.saturating_sub(1) >> 8) >> self.0, 1)
    }

    /// The packets that so many bytes fill.
    #[inline]
    pub(crate) fn whole_packets(self, length: u32) -> u32 {
        (length >> 8) >> self.0
    }

    /// The bytes in so many full packets.
    #[inline]
    pub(crate) fn span(self, packets: u32) -> u32 {
        must!(packets.checked_mul(self.bytes())).unwrap_or(u32::MAX)
    }
}

/// Where packets have come in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ingress {
    /// As in a [`Path`].
    pub namespace: u32,
    /// That of their network device.
    pub vlan: Option<u16>,
}

/// The way to a peer. IPv4 addresses are mapped into IPv6, as in a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Ours.
    pub source: Ipv6Addr,
    /// The peer's.
    pub destination: Ipv6Addr,
    /// The network namespace, in which alone its addresses mean anything.
    pub namespace: u32,
    /// The index of the network device to send on.
    pub interface: u32,
    /// The next hop as the RDMA core resolved it, which is only reported back.
    pub mac: [u8; 6],
    /// The place of `source` in the GID table.
    pub sgid_index: u8,
    /// The service level, which is only reported back.
    pub sl: u8,
    /// Or the TTL.
    pub hop_limit: u8,
    /// Or the TOS.
    pub traffic_class: u8,
    /// 20 bits, which also choose the UDP source port.
    pub flow_label: u32,
}

macro_rules! attributes {
    ($($name:ident: $type:ty, $meaning:literal;)*) => {
        /// A QP's settings.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Attributes {
            $(#[doc = $meaning] pub $name: $type,)*
        }

        /// Those of the [`Attributes`] that are to change.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Changes {
            $(#[doc = $meaning] pub $name: Option<$type>,)*
        }

        impl Attributes {
            /// Takes over the values that `changes` has.
            pub fn apply(&mut self, changes: &Changes) {
                $(self.$name = changes.$name.unwrap_or(self.$name);)*
            }
        }
    };
}

attributes! {
    state: State, "The state.";
    access: Access, "What the peer may do.";
    qkey: u32, "The Q_Key that datagrams must bear.";
    path: Option<Path>, "The way to the peer.";
    mtu: Mtu, "The path's MTU.";
    dest_qpn: u32, "The peer's queue pair.";
    rq_psn: Psn, "The next number to arrive.";
    sq_psn: Psn, "The next number to use.";
    timeout: u8, "The wait for an answer is 4.096 µs times two to this; 0 is no limit.";
    retry_cnt: u8, "Time-outs in a row that are survived.";
    rnr_retry: u8, "The same for a peer without receives; 7 is no limit.";
    min_rnr_timer: u8, "The code for how long the peer waits when we have no receive.";
    max_rd_atomic: u8, "Our reads and atomics in flight.";
    max_dest_rd_atomic: u8, "The peer's.";
    report_drain: bool, "The end of a drain raises an event.";
}

impl Changes {
    /// Whether each value is in its range.
    pub fn are_in_range(&self) -> bool {
        let within = |value: Option<u8>, most: u8| value.unwrap_or(0) <= most;
        within(self.timeout, 31)
            && within(self.min_rnr_timer, 31)
            && within(self.retry_cnt, 7)
            && within(self.rnr_retry, 7)
            && within(self.max_rd_atomic, MAX_RD_ATOMIC)
            && within(self.max_dest_rd_atomic, MAX_RD_ATOMIC)
            && self.dest_qpn.unwrap_or(0) <= MULTICAST_QPN
    }
}
