// SPDX-License-Identifier: GPL-2.0

//! What a port counts.

use core::ffi::CStr;

macro_rules! counters {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// One of a port's counters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)*
        }

        impl Counter {
            /// Their names, in the order of their discriminants.
            pub const NAMES: &'static [&'static CStr] = &[$($name,)*];

            /// Its name.
            #[inline]
            pub fn name(self) -> &'static CStr {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

counters! {
    SentPackets c"sent_pkts" "Packets handed to the network device, or to this port itself.",
    ReceivedPackets c"rcvd_pkts" "Packets that arrived, good or bad.",
    Malformed c"malformed_pkts" "Truncated packets, and those with an unknown opcode or version.",
    BadIcrc c"icrc_errors" "Packets with a wrong invariant CRC.",
    Misdirected c"misdirected_pkts" "Packets for a queue pair that is absent, not ready or not theirs.",
    BadPkey c"pkey_violations" "Packets of another partition.",
    BadQkey c"qkey_violations" "Datagrams with a wrong Q_Key.",
    NoReceive c"out_of_buffer" "Messages that found no receive to go into.",
    Duplicate c"duplicate_request" "Requests that had been executed before.",
    OutOfSequence c"out_of_seq_request" "Requests that came after a gap.",
    InvalidRequest c"invalid_request" "Requests that broke the protocol.",
    AccessViolation c"access_violations" "Requests with a wrong key, range or right.",
    StaleResponse c"stale_response" "Responses to nothing that was outstanding.",
    SequenceNak c"rcvd_seq_err" "Gaps that the peer reported, or that its responses showed.",
    RnrNak c"rcvd_rnr_err" "Times that the peer had no receive.",
    Timeout c"ack_timeouts" "Times that the peer did not answer in time.",
    RetriesExceeded c"retry_exceeded_err" "Queue pairs that ran out of retries.",
    Busy c"send_busy" "Packets that a full local queue turned back.",
    Lost c"send_err" "Packets that could not leave, or that the host's network refused.",
    Congestion c"rcvd_cnp" "Congestion notifications from peers.",
    Marked c"rcvd_ecn_marks" "Packets that the network marked for congestion.",
    Notified c"sent_cnp" "Congestion notifications to peers.",
    Probe c"ack_probes" "Times that a silent peer was asked again before the time-out.",
    Retransmitted c"retransmitted_pkts" "Request packets that were sent again.",
    Batch c"sent_batches" "Calls of the network device, each with one or more packets.",
    Deferred c"send_deferred" "Times that a queue pair waited for its turn to send.",
    ReceiveError c"rcvd_err" "Packets that arrived, and were dropped for lack of memory.",
    Agreed c"extended_qps" "Connections whose peer agreed to an extension.",
    SentRecords c"sent_extended_pkts" "Packets that were sent as frames of records.",
    Segmented c"sent_uso_pkts" "Packets that were left to the network device to cut from a run.",
    Aggregated c"rcvd_gro_pkts" "Packets that passed IP together with the one before them.",
    CarriedAck c"acks_in_replies" "Acknowledgements that waited for a reply, and left with it.",
    Sack c"sent_sacks" "Reports of the packets that were kept behind a gap.",
    Fallback c"path_fallbacks" "Times that a path stopped carrying a kind of frame.",
    SentRnrNak c"send_rnr_err" "Times that a peer was told to wait for a receive.",
    RnrRetriesExceeded c"retry_rnr_exceeded_err" "Queue pairs whose peer had no receive too often.",
    Retry c"completer_retry_err" "Times that a time-out or a gap had requests sent again.",
    AckDeferred c"ack_deferred" "Times that an answer left work for later.",
    LinkDowned c"link_downed" "Times that the port stopped being active.",
    Send c"rdma_sends" "Sends that were completed.",
    Receive c"rdma_recvs" "Sends that were received.",
    Stray c"rcvd_wrong_port" "Packets for one of the port's addresses that came by another port.",
}
