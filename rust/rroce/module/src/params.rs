// SPDX-License-Identifier: GPL-2.0

//! Module parameters.

rgni_base::parameters! {
    pub(crate) static PARAMETERS;

    pub(crate) BATCH: u16 {
        name: "batch", default: 64, range: 1..=64, access: Writable,
        description: "Most packets that go to the network device at once; 1 sends each alone"
    }
    pub(crate) BACKLOG_KIB: u32 {
        name: "backlog_kib", default: 1024, range: 0..=1 << 20, access: Writable,
        description: "KiB that a CPU may have in the transmit queues before queue pairs take turns; 0 is no limit"
    }
    pub(crate) CORK: u32 {
        name: "cork", default: 16, range: 0..=4096, access: Writable,
        description: "With so many requests unanswered, new ones wait for the next answer and leave together; 0 is never"
    }
    pub(crate) DIRECT: bool {
        name: "direct", default: 1, range: 0..=1, access: Writable,
        description: "Call completion handlers from the receive softirq, without a work item between"
    }
    pub(crate) ECN: bool {
        name: "ecn", default: 1, range: 0..=1, access: Writable,
        description: "Mark the packets of reliable queue pairs as ECN-capable"
    }
    pub(crate) EXTENSIONS: u32 {
        name: "extensions", default: 7, range: 0..=7, access: Writable,
        description: "What new queue pairs offer to rroce peers, as a sum: 1 full frames, 2 the ACK in the reply, 4 selective repeat"
    }
    pub(crate) FAST_RECOVERY: bool {
        name: "fast_recovery", default: 1, range: 0..=1, access: Writable,
        description: "New queue pairs keep packets after a gap, repeat only the gap, and probe before the time-out"
    }
    pub(crate) GRO: bool {
        name: "gro", default: 1, range: 0..=1, access: Writable,
        description: "Packets of one flow that arrive together pass IP as one"
    }
    pub(crate) RXE: bool {
        name: "rxe", default: 0, range: 0..=1, access: ReadOnly,
        description: "Also make the links that are asked for with the type rxe"
    }
    pub(crate) USO: u32 {
        name: "uso", default: 1, range: 0..=2, access: Writable,
        description: "New queue pairs have the network device cut their packets: 0 never, 1 for peers with an extension, 2 for all"
    }
    pub(crate) WINDOW: u32 {
        name: "window", default: 4096, range: 4..=4096, access: Writable,
        description: "Most unacknowledged packets of a new queue pair"
    }
    pub(crate) WINDOW_KIB: u32 {
        name: "window_kib", default: 4096, range: 16..=16384, access: Writable,
        description: "Most unacknowledged KiB of a new queue pair, counting each packet as full"
    }
}
