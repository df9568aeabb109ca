// SPDX-License-Identifier: GPL-2.0

//! What a port counts.

macro_rules! counters {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// One of a port's counters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)*
        }

        impl Counter {
            /// Their names, each with a final NUL, in the order of their discriminants.
            pub const NAMES: &'static [&'static str] = &[$(concat!($name, "\0"),)*];
        }
    };
}

counters! {
    SentPackets "sent_pkts" "Packets handed to the network device, or to this port itself.",
    ReceivedPackets "rcvd_pkts" "Packets that arrived, good or bad.",
    Malformed "malformed_pkts" "Truncated packets, and those with an unknown opcode or version.",
    BadIcrc "icrc_errors" "Packets with a wrong invariant CRC.",
    Misdirected "misdirected_pkts" "Packets for a queue pair that is absent, not ready or not theirs.",
    BadPkey "pkey_violations" "Packets of another partition.",
    BadQkey "qkey_violations" "Datagrams with a wrong Q_Key.",
    NoReceive "out_of_buffer" "Messages that found no receive to go into.",
    Duplicate "duplicate_request" "Requests that had been executed before.",
    OutOfSequence "out_of_seq_request" "Requests that came after a gap.",
    InvalidRequest "invalid_request" "Requests that broke the protocol.",
    AccessViolation "access_violations" "Requests with a wrong key, range or right.",
    StaleResponse "stale_response" "Responses to nothing that was outstanding.",
    SequenceNak "rcvd_seq_err" "Gaps that the peer reported, or that its responses showed.",
    RnrNak "rcvd_rnr_err" "Times that the peer had no receive.",
    Timeout "ack_timeouts" "Times that the peer did not answer in time.",
    RetriesExceeded "retry_exceeded_err" "Queue pairs that ran out of retries, of either kind.",
    Busy "send_busy" "Packets that a full local queue turned back.",
    Lost "send_err" "Packets that could not leave, or that the host's network refused.",
    Congestion "rcvd_cnp" "Congestion notifications from peers.",
    Marked "rcvd_ecn_marks" "Packets that the network marked for congestion.",
    Notified "sent_cnp" "Congestion notifications to peers.",
    Probe "ack_probes" "Times that a silent peer was asked again before the time-out.",
    Retransmitted "retransmitted_pkts" "Request packets that were sent again.",
    Batch "sent_batches" "Calls of the network device, each with one or more packets.",
    Deferred "send_deferred" "Times that a queue pair waited for its turn to send.",
    ReceiveError "rcvd_err" "Packets that arrived, and were dropped for lack of memory.",
}
