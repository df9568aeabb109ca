// SPDX-License-Identifier: GPL-2.0

//! What stands behind the exported functions.

use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::atomic::Atomic;
use kernel::sync::Arc;
use rgni_base::Lent;

use crate::arguments::{RawConfig, RawRequest, RawTicket};
use crate::bindings::{
    rgni_atomic, rgni_atomic_counters, rgni_peer_info, rgni_port, rgni_settings,
};
use crate::channel::ChannelOps;
use crate::client::{ApiClient, Returned, Token};
use crate::published::Published;

pub(crate) static SERVICE: Published<Arc<dyn NodeOps>> = Published::new();

/// The functions that act on the node.
pub trait NodeOps: Send + Sync {
    /// `rgni_interface_node()`.
    fn interface_node(&self, ifindex: i32, address: u32) -> Result<i32>;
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
    fn port_at(&self, index: u32) -> Result<rgni_port>;
    /// `rgni_wait_ports()`. Returns the new generation.
    fn wait_ports(&self, seen: u64, deadline_us: u64) -> Result<u64>;
    /// The management channels.
    fn channels(&self) -> &dyn ChannelOps;
    /// `rgni_atomic_supported()`. It must not sleep.
    fn atomic_supported(&self, op: u32, target: u32, fetch: bool) -> bool;
}

/// The functions that act on a `struct rgni_iface`.
pub trait IfaceOps: Send + Sync {
    /// Lets the callbacks begin.
    fn start(&self);
    /// `rgni_shutdown()`.
    fn shutdown(&self);
    /// `rgni_close()`. It must complete every token, and drop every clone of the client.
    fn close(&self) -> Result;
    /// `rgni_configure()`.
    fn configure(&self, settings: &rgni_settings) -> Result;
    /// `rgni_submit()`.
    fn submit(&self, request: &RawRequest<'_>, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_accept()`. After an error [`Self::refuse`] follows.
    fn accept(&self, ticket: RawTicket, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_refuse()`.
    fn refuse(&self, ticket: RawTicket);
    /// `rgni_hold()`.
    fn hold(&self, peer: u32, limit: u32, spare: u32) -> Result;
    /// `rgni_release()`.
    fn release(&self, peer: u32) -> Result;
    /// `rgni_peer_at()`.
    fn peer_at(&self, index: u32) -> Option<rgni_peer_info>;
    /// `rgni_peer_control()`.
    fn peer_control(&self, peer: u32, command: u32) -> Result;
    /// `rgni_report()`.
    fn report(&self, report: u32, peer: u32, file: &SeqFile);
    /// `rgni_clear_stats()`.
    fn clear_stats(&self);
    /// `rgni_atomic()`. The pages are empty.
    fn atomic(&self, request: &rgni_atomic, lent: Lent<Token>) -> Result<(), Returned>;
    /// `rgni_atomic_words()`. They are the same for as long as the interface exists.
    fn words(&self) -> &[Atomic<u64>];
    /// `rgni_atomic_counters()`.
    fn atomic_counters(&self) -> rgni_atomic_counters;
    /// `rgni_health()`, without the events.
    fn ailments(&self, reason: &mut dyn core::fmt::Write) -> u32;
    /// `rgni_reset_iface()`.
    fn reset(&self) -> Result;
}
