// SPDX-License-Identifier: GPL-2.0

//! Module parameters. They are named and mean the same as those of `kgnilnd`.

use rgni_client::{Settings, DEFAULT_COOKIE};

rgni_base::parameters! {
    pub(crate) static PARAMETERS;

    TIMEOUT: u32 {
        name: "timeout", default: 60, range: 5..=3600, access: Writable,
        description: "Seconds that a peer may be silent and a message may wait"
    }
    PKEY: i64 {
        name: "pkey", default: DEFAULT_COOKIE as i64,
        range: i32::MIN as i64..=u32::MAX as i64, access: ReadOnly,
        description: "The job key, which peers must share; not an InfiniBand P_Key"
    }
    CHECKSUM: u32 {
        name: "checksum", default: 0, range: 0..=3, access: Writable,
        description: "0 none, 1 headers, 2 immediate payloads too, 3 bulk data too"
    }
    REVERSE_RDMA: u32 {
        name: "reverse_rdma", default: 0, range: 0..=3, access: Writable,
        description: "1: the initiator reads a GET, 2: the target reads a PUT, 3: both"
    }
    pub(crate) MAX_IMMEDIATE: u32 {
        name: "max_immediate", default: 8192, range: 0..=rgni_client::MAX_IMMEDIATE as i64,
        access: ReadOnly,
        description: "Largest payload that travels with its header"
    }
}

pub(crate) fn cookie() -> u32 {
    // CAST: A key may be given signed or unsigned.
    PKEY.get() as u32
}

pub(crate) fn settings() -> Settings {
    let reverse = REVERSE_RDMA.get();
    Settings {
        timeout: TIMEOUT.get(),
        min_reconnect: 1,
        max_reconnect: 4,
        credits: 32,
        checksum: CHECKSUM.get(),
        checksum_dump: 0,
        poll_budget: 100,
        bulk_mib: 0,
        bulk_periods: 0,
        reverse_get: reverse & 1 != 0,
        reverse_put: reverse & 2 != 0,
        reconnect_when_idle: false,
        wait_for_peer: false,
    }
}
