// SPDX-License-Identifier: GPL-2.0

//! Named points at which a failure can be injected.

macro_rules! faults {
    ($($(#[$doc:meta])* $variant:ident = $number:literal, $name:literal;)*) => {
        /// A fault point. The numbers and names are stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Fault {
            $($(#[$doc])* $variant = $number,)*
        }

        impl Fault {
            /// Every point.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The name by which an operator arms the point.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

faults! {
    /// Creating a domain fails.
    DomainCreate = 1, "domain_create";
    /// Creating an endpoint fails.
    EndpointCreate = 2, "endpoint_create";
    /// Binding an endpoint fails.
    EndpointBind = 3, "endpoint_bind";
    /// No message buffer can be had.
    BufferAlloc = 4, "buffer_alloc";
    /// Mapping a payload for DMA fails.
    Map = 5, "map";
    /// No memory region can be had.
    RegionAlloc = 6, "region_alloc";
    /// Sending a short message fails.
    Send = 7, "send";
    /// Posting an RDMA or an atomic verb fails.
    Rdma = 8, "rdma";
    /// A short message arrives, but its send reports failure.
    SendResult = 9, "send_result";
    /// An RDMA or an atomic verb takes effect, but reports failure.
    RdmaResult = 10, "rdma_result";
    /// A short message that the device acknowledged is lost at the receiver.
    Receive = 11, "receive";
    /// The device reports a fatal error.
    DeviceFatal = 12, "device_fatal";
    /// Posting a datagram fails.
    DatagramPost = 13, "datagram_post";
    /// An outgoing datagram is withheld.
    DatagramSend = 14, "datagram_send";
    /// An incoming datagram is dropped.
    DatagramReceive = 15, "datagram_receive";
    /// A connection request offers a version that nobody speaks.
    SpoilVersion = 16, "spoil_version";
    /// A connection request names the wrong destination.
    SpoilDestination = 17, "spoil_destination";
    /// A frame leaves with a wrong checksum.
    SpoilFrame = 18, "spoil_frame";
    /// A bulk piece is reported with a wrong checksum.
    SpoilBulk = 19, "spoil_bulk";
    /// A keepalive is withheld.
    WithholdKeepalive = 20, "withhold_keepalive";
    /// The notice of an orderly close is withheld.
    WithholdClose = 21, "withhold_close";
    /// An RDMA is put off.
    DelayRdma = 22, "delay_rdma";
    /// A session times out early.
    SessionTimeout = 23, "session_timeout";
    /// A transfer times out early.
    TransferTimeout = 24, "transfer_timeout";
    /// A connection breaks the moment it is made.
    BreakAtConnect = 25, "break_at_connect";
    /// A connection breaks while its session closes.
    BreakAtClose = 26, "break_at_close";
    /// A connection breaks as a quiesce starts, before the peer is told.
    BreakAtQuiesce = 27, "break_at_quiesce";
    /// The device fails again as a reset ends.
    FatalAtReset = 28, "fatal_at_reset";
    /// Creating, changing or destroying a QP, an MR or an AH takes 10 ms, as on a busy adapter.
    SlowVerbs = 29, "slow_verbs";
}
