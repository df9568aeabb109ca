// SPDX-License-Identifier: GPL-2.0

//! The module's parameters. Those that gnilnd had too keep its names.

use rgni_client::Settings;
use rgni_lnet::Tunables;

/// The most bulk transfers in progress with one peer.
const MOST_TRANSFERS: u32 = 256;

const SHORTEST_TIMEOUT: u16 = 5;
const LONGEST_TIMEOUT: u16 = 3600;

rgni_base::parameters! {
    pub(crate) static PARAMETERS;
    pub(crate) CREDITS: u16 {
        name: "credits", default: 65535, range: 1..=65535, access: ReadOnly,
        description: "Unfinished sends on one interface"
    }
    pub(crate) PEER_CREDITS: u16 {
        name: "peer_credits", default: 16, range: 1..=65535, access: ReadOnly,
        description: "Unfinished sends to one peer"
    }
    pub(crate) CONCURRENT_SENDS: u32 {
        name: "concurrent_sends", default: 0, range: 0..=MOST_TRANSFERS as i64, access: ReadOnly,
        description: "Bulk transfers in progress with one peer; 0 follows the net's peer credits"
    }
    pub(crate) MBOX_CREDITS: u32 {
        name: "mbox_credits", default: 32, range: 2..=1024, access: Writable,
        description: "Most message credits granted to one peer"
    }
    pub(crate) EAGER_CREDITS: u32 {
        name: "eager_credits", default: 65536, range: 0..=1 << 24, access: Writable,
        description: "Immediate messages that may wait for a buffer before each sender of one more is paused"
    }
    pub(crate) MAX_IMMEDIATE: u32 {
        name: "max_immediate", default: 8192, range: 0..=rgni_client::MAX_IMMEDIATE as i64,
        access: ReadOnly,
        description: "Largest payload that travels with its header, in bytes"
    }
    TIMEOUT: u16 {
        name: "timeout", default: 60, range: 0..=LONGEST_TIMEOUT as i64, access: Writable,
        description: "Seconds that a peer may be silent and a message may wait; 0 is LNet's choice"
    }
    pub(crate) MIN_RECONNECT_INTERVAL: u32 {
        name: "min_reconnect_interval", default: 1, range: 1..=3600, access: Writable,
        description: "First back-off between new sessions, in seconds"
    }
    pub(crate) MAX_RECONNECT_INTERVAL: u32 {
        name: "max_reconnect_interval", default: 30, range: 1..=3600, access: Writable,
        description: "Longest back-off between new sessions, in seconds"
    }
    pub(crate) FAST_RECONN: bool {
        name: "fast_reconn", default: 0, range: 0..=1, access: Writable,
        description: "After a time-out, reconnect even with nothing to send"
    }
    pub(crate) TO_RECONN_DISABLE: bool {
        name: "to_reconn_disable", default: 0, range: 0..=1, access: Writable,
        description: "After a time-out, fail sends until the peer calls"
    }
    pub(crate) PEER_HEALTH: bool {
        name: "peer_health", default: 1, range: 0..=1, access: ReadOnly,
        description: "As a router, drop messages for peers that are down; peer_timeout overrides it"
    }
    pub(crate) PEER_TIMEOUT: i32 {
        name: "peer_timeout", default: -1, range: -1..=65535, access: ReadOnly,
        description: "LNet's peer time-out, whose check 0 turns off; -1 follows peer_health and timeout"
    }
    pub(crate) CHECKSUM: u32 {
        name: "checksum", default: 0, range: 0..=3, access: Writable,
        description: "Checksums: 0 none, 1 headers, 2 immediate payloads too, 3 bulk too"
    }
    pub(crate) CHECKSUM_DUMP: u32 {
        name: "checksum_dump", default: 0, range: 0..=2, access: Writable,
        description: "On a checksum mismatch: 1 logs the peer's state, 2 also the bytes"
    }
    pub(crate) REVERSE_RDMA: u32 {
        name: "reverse_rdma", default: 0, range: 0..=3, access: Writable,
        description: "Move bulk by RDMA read: 1 for GETs, 2 for PUTs, 3 for both"
    }
    pub(crate) RDMAQ_INTERVALS: u32 {
        name: "rdmaq_intervals", default: 4, range: 0..=1000, access: Writable,
        description: "Periods a second in which rdmaq_override is applied; 0 lifts it"
    }
    pub(crate) NWILDCARD: u32 {
        name: "nwildcard", default: 64, range: 1..=4096, access: ReadOnly,
        description: "Handshakes in progress that peers started"
    }
    pub(crate) FMA_CQ_SIZE: u32 {
        name: "fma_cq_size", default: 32768, range: 1024..=1 << 22, access: ReadOnly,
        description: "Entries of each thread's completion queue"
    }
    pub(crate) SCHED_THREADS: u32 {
        name: "sched_threads", default: 0, range: 0..=64, access: ReadOnly,
        description: "Threads for each interface; 0 gives one to each of its CPU partitions"
    }
    pub(crate) THREAD_AFFINITY: bool {
        name: "thread_affinity", default: 0, range: 0..=1, access: ReadOnly,
        description: "Pin each thread to one CPU, avoiding CPU 0"
    }
    pub(crate) SCHED_NICE: i32 {
        name: "sched_nice", default: -20, range: -20..=19, access: ReadOnly,
        description: "Nice value of the threads that move messages"
    }
    pub(crate) NICE: i32 {
        name: "nice", default: -20, range: -20..=19, access: ReadOnly,
        description: "Nice value of the housekeeping thread"
    }
    pub(crate) LOOPS: u32 {
        name: "loops", default: 100, range: 1..=256, access: Writable,
        description: "Events that a thread handles between yields"
    }
    pub(crate) PKEY: i64 {
        name: "pkey", default: rgni_client::DEFAULT_COOKIE as i64,
        range: i32::MIN as i64..=u32::MAX as i64, access: ReadOnly,
        description: "The job key, which peers must share; not an InfiniBand P_Key"
    }
    pub(crate) TOS: i32 {
        name: "tos", default: -1, range: -1..=255, access: ReadOnly,
        description: "IP type of service; -1 takes the port's default"
    }
    pub(crate) RETRY_COUNT: u8 {
        name: "retry_count", default: 6, range: 0..=7, access: ReadOnly,
        description: "Retransmissions before a queue pair is rebuilt"
    }
    pub(crate) RNR_RETRY_COUNT: u8 {
        name: "rnr_retry_count", default: 7, range: 0..=7, access: ReadOnly,
        description: "Likewise when the peer has no buffer; 7 is no limit"
    }
    pub(crate) ACK_TIMEOUT: u8 {
        name: "ack_timeout", default: 16, range: 1..=31, access: ReadOnly,
        description: "Wait before a retransmission: 4.096 us * 2^n"
    }
}

/// Declares those parameters of gnilnd's that mean nothing on a verbs device.
macro_rules! ignored {
    ($($name:literal),* $(,)?) => {
        $(const _: () = {
            rgni_base::parameters! {
                static SET;
                PARAMETER: i32 {
                    name: $name, default: 0, range: 0..=0, access: Ignored,
                    description: "Has no effect"
                }
            }
        };)*
    };
}

ignored!(
    "bte_get_dlvr_mode",
    "bte_put_dlvr_mode",
    "bte_relaxed_ordering",
    "dgram_timeout",
    "efault_lbug",
    "hardware_timeout",
    "hash_size",
    "max_conn_purg",
    "max_retransmits",
    "mbox_per_block",
    "mdd_timeout",
    "net_hash_size",
    "nphys_mbox",
    "ptag",
    "reg_fail_timeout",
    "sched_timeout",
    "thread_safe",
    "vmap_cksum",
    "vzalloc_no_retry",
);

/// The time-out in force. LNet's tools derive one from theirs, which may be too short for us.
pub(crate) fn timeout() -> u16 {
    let asked = match TIMEOUT.get() {
        0 => rgni_lnet::default_timeout().try_into().unwrap_or(u16::MAX),
        seconds => seconds,
    };
    asked.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT)
}

/// The seconds that LNet is to allow for each attempt to send, which may wait out a quiesce.
pub(crate) fn patience() -> u32 {
    u32::from(timeout()).max(rgni_client::quiesce_limit())
}

/// What the parameters say now, with a limit on bulk in MiB/s or 0.
pub(crate) fn settings(bulk_mib: u32) -> Settings {
    let (min_reconnect, reverse) = (MIN_RECONNECT_INTERVAL.get(), REVERSE_RDMA.get());
    Settings {
        timeout: timeout().into(),
        min_reconnect,
        // The two are written one at a time, so they can cross.
        max_reconnect: MAX_RECONNECT_INTERVAL.get().max(min_reconnect),
        credits: MBOX_CREDITS.get(),
        checksum: CHECKSUM.get(),
        checksum_dump: CHECKSUM_DUMP.get(),
        poll_budget: LOOPS.get(),
        bulk_mib,
        bulk_periods: RDMAQ_INTERVALS.get(),
        reverse_get: reverse & 1 != 0,
        reverse_put: reverse & 2 != 0,
        reconnect_when_idle: FAST_RECONN.get(),
        wait_for_peer: TO_RECONN_DISABLE.get(),
    }
}

/// The bulk transfers in progress with one peer, on a net with these peer credits.
pub(crate) fn transfers(peer_credits: u32) -> u32 {
    match CONCURRENT_SENDS.get() {
        0 => peer_credits.clamp(1, MOST_TRANSFERS),
        chosen => chosen,
    }
}

/// A router checks that a peer lives only if this is positive.
fn peer_timeout(asked: i32, health: bool, timeout: u16) -> u16 {
    // A peer is found dead within a quarter of a keepalive period after its time-out.
    let derived = if health { timeout + timeout / 8 } else { 0 };
    asked.try_into().unwrap_or(derived)
}

/// The defaults for a new net.
pub(crate) fn tunables() -> Tunables {
    Tunables {
        credits: CREDITS.get(),
        peer_credits: PEER_CREDITS.get(),
        peer_timeout: peer_timeout(PEER_TIMEOUT.get(), PEER_HEALTH.get(), timeout()),
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(kgnilnd_params)]
mod tests {
    use super::*;

    #[test]
    fn a_given_peer_timeout_outranks_peer_health() {
        assert_eq!(peer_timeout(-1, true, 60), 67);
        assert_eq!(peer_timeout(-1, true, LONGEST_TIMEOUT), 4050);
        assert_eq!(peer_timeout(-1, false, 60), 0);
        assert_eq!(peer_timeout(99, false, 60), 99);
        assert_eq!(peer_timeout(0, true, 60), 0);
    }
}
