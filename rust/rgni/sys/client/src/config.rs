// SPDX-License-Identifier: GPL-2.0

//! What the owner of an interface chooses.

use kernel::cpumask::Cpumask;
use kernel::prelude::*;

use crate::bindings;

/// The job key of a site that sets none.
pub const DEFAULT_COOKIE: u32 = 0x0001_0000;

/// What may change while an interface is open. Times are in seconds.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    /// How long a peer may be silent and a message may wait, 5 to 3600.
    pub timeout: u32,
    /// The first back-off between new sessions.
    pub min_reconnect: u32,
    /// The longest back-off.
    pub max_reconnect: u32,
    /// The most message credits granted to one peer.
    pub credits: u32,
    /// 0 for none, 1 for headers, 2 for immediate payloads too, 3 for bulk too.
    pub checksum: u32,
    /// On a mismatch, 1 logs the peer's state and 2 also the bytes.
    pub checksum_dump: u32,
    /// Events that a thread handles between yields.
    pub poll_budget: u32,
    /// A limit on bulk MiB/s, or 0.
    pub bulk_mib: u32,
    /// The periods per second in which that limit is applied; 0 lifts it.
    pub bulk_periods: u32,
    /// The target reads a PUT.
    pub reverse_put: bool,
    /// The initiator reads a GET.
    pub reverse_get: bool,
    /// After a time-out, reconnect even with nothing to send.
    pub reconnect_when_idle: bool,
    /// After a time-out, fail sends until the peer calls.
    pub wait_for_peer: bool,
}

impl Settings {
    pub(crate) fn to_c(self) -> bindings::rgni_settings {
        bindings::rgni_settings {
            timeout: self.timeout,
            min_reconnect: self.min_reconnect,
            max_reconnect: self.max_reconnect,
            credits: self.credits,
            checksum: self.checksum,
            checksum_dump: self.checksum_dump,
            poll_budget: self.poll_budget,
            bulk_mib: self.bulk_mib,
            bulk_periods: self.bulk_periods,
            reverse_put: self.reverse_put,
            reverse_get: self.reverse_get,
            reconnect_when_idle: self.reconnect_when_idle,
            wait_for_peer: self.wait_for_peer,
        }
    }
}

/// Where an interface must be. The default leaves that to its address.
#[derive(Clone, Copy, Default)]
pub struct Placement<'a> {
    /// The verbs device. On RoCE it also stands for an address of zero.
    pub device: Option<&'a CStr>,
    /// That device's port.
    pub port: Option<u32>,
    /// The partition. Peers must agree.
    pub pkey: Option<u16>,
    /// The service level, 0 to 15.
    pub service_level: Option<u8>,
}

/// Kinds of atomic that are allowed. One that both changes and fetches needs both.
#[derive(Clone, Copy, Default)]
pub struct Rights {
    /// Those that may change the target.
    pub write: bool,
    /// Those that return its old value.
    pub read: bool,
}

impl Rights {
    /// Both.
    pub const ALL: Self = Self {
        write: true,
        read: true,
    };
}

/// What an interface does about atomics. The default is nothing.
#[derive(Clone, Copy, Default)]
pub struct Atomics {
    /// What it may do to peers.
    pub local: Rights,
    /// What peers may do to its words.
    pub remote: Rights,
    /// Count what they did, at the price of a message behind each verb.
    pub count_remote: bool,
    /// How many 64-bit words it has, at most [`MAX_WORDS`](crate::MAX_WORDS).
    pub words: u32,
}

impl Atomics {
    pub(crate) fn caps(&self) -> u32 {
        crate::flags([
            (self.local.write, bindings::RGNI_CAP_WRITE),
            (self.local.read, bindings::RGNI_CAP_READ),
            (self.remote.write, bindings::RGNI_CAP_REMOTE_WRITE),
            (self.remote.read, bindings::RGNI_CAP_REMOTE_READ),
            (self.count_remote, bindings::RGNI_CAP_REMOTE_COUNT),
        ])
    }
}

/// What is fixed while an interface is open.
pub struct Config<'a> {
    /// For logs and status files, such as `gip0`.
    pub name: &'a CStr,
    /// The network interface, in the initial namespace. Zero is the one that has the address.
    pub ifindex: i32,
    /// One of that interface's addresses.
    pub address: u32,
    /// Unique on the address. Peers must use the same.
    pub service: u32,
    /// The job key. Peers must use the same.
    pub cookie: u32,
    /// The largest payload that travels with its header.
    pub max_immediate: u32,
    /// Bulk transfers in progress with one peer.
    pub transfers: u32,
    /// Handshakes in progress that peers started.
    pub handshakes: u32,
    /// The size of each thread's completion queue.
    pub queue_entries: u32,
    /// One thread runs on each mask, and for `None` on the device's NUMA node. Peers are shared
    /// out among them.
    pub thread_cpus: &'a [Option<&'a Cpumask>],
    /// The nice value of those threads.
    pub nice: i32,
    /// The IP type of service, if not the port's default.
    pub tos: Option<u8>,
    /// Retransmissions before a queue pair fails, 0 to 7.
    pub retry_count: u8,
    /// Likewise when the peer has no buffer; 7 is no limit.
    pub rnr_retry_count: u8,
    /// The wait before a retransmission: 4.096 µs times 2 to this power, 1 to 31.
    pub ack_timeout: u8,
    /// The settings to start with.
    pub settings: Settings,
    /// Its device, partition and service level.
    pub placement: Placement<'a>,
    /// What it does about atomics.
    pub atomics: Atomics,
}

impl Config<'_> {
    /// The result points into what `self` borrows.
    pub(crate) fn to_c(&self) -> Result<bindings::rgni_config> {
        let placement = &self.placement;
        Ok(bindings::rgni_config {
            name: self.name.as_char_ptr(),
            ifindex: self.ifindex,
            address: self.address,
            service: self.service,
            cookie: self.cookie,
            max_immediate: self.max_immediate,
            transfers: self.transfers,
            handshakes: self.handshakes,
            queue_entries: self.queue_entries,
            // CAST: `Cpumask` is transparent, so an optional reference to it is a
            // `struct cpumask *`.
            thread_cpus: self.thread_cpus.as_ptr().cast(),
            threads: self.thread_cpus.len().try_into()?,
            nice: self.nice,
            tos: self.tos.map_or(-1, i32::from),
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            ack_timeout: self.ack_timeout,
            settings: self.settings.to_c(),
            device: placement
                .device
                .map_or(core::ptr::null(), CStr::as_char_ptr),
            port: placement.port.unwrap_or(0),
            pkey: placement.pkey.unwrap_or(0),
            service_level: placement
                .service_level
                .map_or(0, |it| it.saturating_add(bindings::RGNI_SL_SET as u8)),
            atomic_caps: self.atomics.caps(),
            atomic_bytes: self.atomics.words.saturating_mul(8),
        })
    }
}
