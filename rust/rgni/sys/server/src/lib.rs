// SPDX-License-Identifier: GPL-2.0

//! The side of `include/rgni.h` that provides it.
//!
//! The exported functions check and convert their arguments, disable reclaim I/O, and call
//! the registered [`NodeOps`] or one of its [`IfaceOps`]s. The header says what each must do.

mod bindings;
mod channel;
mod client;
mod convert;
mod exports;
pub mod fault_hook;
mod leftovers;
mod published;
#[cfg(rgni_kunit)]
mod tests;
mod token;

pub use bindings::{rgni_port as Port, rgni_settings as Settings};
pub use channel::{Admit, ChannelOps};
pub use client::{ApiClient, ClientEvent, MessageEnd, MessageFate};
pub use token::{Returned, Token};

use kernel::cpumask::Cpumask;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_base::{unload, Lent};
use rgni_hal::Address;
use rgni_transport::{
    AtomicRequest, AtomicTotals, BulkTicket, Capabilities, HoldLimits, PeerAction, PeerSnapshot,
    SendRequest,
};

use published::Published;

const __LOG_PREFIX: &[u8] = b"rgni\0";

/// The bits of `enum rgni_ailment`.
pub mod ailments {
    pub use crate::bindings::{
        RGNI_AILS_CLOSING as CLOSING, RGNI_AILS_FAILED as FAILED, RGNI_AILS_LINK_DOWN as LINK_DOWN,
        RGNI_AILS_NO_DEVICE as NO_DEVICE, RGNI_AILS_QUIESCED as QUIESCED,
        RGNI_AILS_RESETTING as RESETTING,
    };
}

/// The values of a [`Port`]'s enumerations.
pub mod ports {
    pub use crate::bindings::{
        RGNI_ATOMICS_DEVICE as ATOMICS_DEVICE, RGNI_ATOMICS_GLOBAL as ATOMICS_GLOBAL,
        RGNI_ATOMICS_NONE as ATOMICS_NONE, RGNI_INFINIBAND as INFINIBAND, RGNI_IWARP as IWARP,
        RGNI_ROCE as ROCE,
    };
}

/// A `struct rgni_config`. The values are the caller's, and may be out of range.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the header describes each field")]
pub struct RawConfig<'a> {
    pub name: &'a CStr,
    pub ifindex: i32,
    pub address: Address,
    pub service: u32,
    pub cookie: u32,
    pub max_immediate: u32,
    pub transfers: u32,
    pub handshakes: u32,
    pub queue_entries: u32,
    pub thread_cpus: &'a [Option<&'a Cpumask>],
    pub nice: i32,
    pub tos: i32,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: u8,
    pub settings: Settings,
    pub device: Option<&'a CStr>,
    pub port: u32,
    pub pkey: u16,
    pub service_level: Option<u8>,
    pub atomics: Capabilities,
    pub atomic_bytes: u32,
}

/// A part of a status file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatusPart {
    /// Counters and object counts.
    Stats,
    /// Every peer.
    Peers,
    /// The peers that have a session.
    Sessions,
}

/// The functions that act on the node.
pub trait NodeOps: Send + Sync {
    /// `rgni_interface_node()`.
    fn interface_node(&self, ifindex: i32, address: Address) -> Result<i32>;
    /// `rgni_open()`, except that `client` must not be called before [`IfaceOps::start`].
    ///
    /// After an error, and in `rgni_close()`, the caller waits until every clone of it is gone.
    fn open(
        self: Arc<Self>,
        config: &RawConfig<'_>,
        client: ApiClient,
    ) -> Result<Arc<dyn IfaceOps>>;
    /// `rgni_quiesce_limit()`. It must not sleep.
    fn quiesce_limit(&self) -> u32;
    /// `rgni_quiesce()`.
    fn quiesce(&self, seconds: u32) -> Result;
    /// `rgni_resume()`.
    fn resume(&self);
    /// `rgni_is_quiesced()`.
    fn is_quiesced(&self) -> bool;
    /// `rgni_reset()`.
    fn reset(&self) -> Result;
    /// `rgni_port_at()`.
    fn port_at(&self, index: u32) -> Result<Port>;
    /// `rgni_wait_ports()`. Returns the new generation.
    fn wait_ports(&self, seen: u64, deadline_us: u64) -> Result<u64>;
    /// The management channels.
    fn channels(&self) -> &dyn ChannelOps;
    /// Says whether [`fault_hook::hit`] is worth asking.
    fn set_fault_hooked(&self, hooked: bool);
}

/// The functions that act on a `struct rgni_iface`.
pub trait IfaceOps: Send + Sync {
    /// Lets the callbacks begin.
    fn start(&self);
    /// `rgni_shutdown()`.
    fn shutdown(&self);
    /// `rgni_close()`, before the reference is dropped.
    fn close(&self) -> Result;
    /// `rgni_configure()`.
    fn configure(&self, settings: &Settings) -> Result;
    /// `rgni_submit()`.
    fn submit(&self, request: &SendRequest<'_>, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_accept()`.
    fn accept(&self, ticket: BulkTicket, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_refuse()`.
    fn refuse(&self, ticket: BulkTicket);
    /// `rgni_hold()`.
    fn hold(&self, peer: Address, limits: HoldLimits) -> Result;
    /// `rgni_release()`.
    fn release(&self, peer: Address) -> Result;
    /// `rgni_peer_at()`.
    fn peer_at(&self, index: u32) -> Option<PeerSnapshot>;
    /// `rgni_peer_control()`. `None` is all peers.
    fn peer_control(&self, peer: Option<Address>, command: PeerAction) -> Result;
    /// `rgni_report()`. `None` is all peers.
    fn report(&self, report: StatusPart, peer: Option<Address>, file: &SeqFile);
    /// `rgni_clear_stats()`.
    fn clear_stats(&self);
    /// `rgni_atomic()`. The pages are empty.
    fn atomic(&self, request: &AtomicRequest, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_atomic_words()`. They are the same for as long as the interface exists.
    fn words(&self) -> &[Atomic<u64>];
    /// `rgni_atomic_counters()`.
    fn atomic_counters(&self) -> AtomicTotals;
    /// `rgni_health()`, without the events.
    fn ailments(&self, reason: &mut dyn core::fmt::Write) -> u32;
    /// `rgni_reset_iface()`.
    fn reset(&self) -> Result;
}

static SERVICE: Published<Arc<dyn NodeOps>> = Published::new();

/// Puts a [`NodeOps`] behind the exported functions, until it is dropped.
pub struct ServiceRegistration {
    _unloads: unload::UnloadWatch,
}

impl ServiceRegistration {
    /// `EBUSY` if there has been one before.
    pub fn new(service: Arc<dyn NodeOps>) -> Result<Self> {
        static MADE: Atomic<u32> = Atomic::new(0);

        if MADE.xchg(1, Relaxed) != 0 {
            return Err(EBUSY);
        }
        // SAFETY: One caller gets here, and the list is not used until there is a service.
        unsafe { leftovers::init() };
        let _unloads = unload::UnloadWatch::new(leftovers::close_those_of)?;
        SERVICE.publish(service).map(|()| Self { _unloads })
    }
}

impl Drop for ServiceRegistration {
    fn drop(&mut self) {
        SERVICE.withdraw();
    }
}
