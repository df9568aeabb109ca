// SPDX-License-Identifier: GPL-2.0

//! The side of `include/rgni.h` that calls it. Modules use it through `rgni_client`, which adds the
//! arithmetic of atomics, and has the introduction.
//!
//! C header: `include/rgni.h`

mod atomic;
mod bindings;
mod buffer;
mod channel;
mod config;
mod interface;
mod message;
mod node;
mod open;
mod peer;
mod port;

pub use atomic::{AtomicCounters, AtomicOptions};
pub use buffer::Buffer;
pub use channel::{
    Channel, ChannelCounters, Filter, FilterId, Kind, Mad, Method, Record, FIRST_ATTRIBUTE,
    UNSUPPORTED,
};
pub use config::{Atomics, Config, Placement, Rights, Settings, DEFAULT_COOKIE};
pub use interface::{Handler, Interface, Rejected, Report};
pub use message::{
    AtomicFailure, Body, Completion, Event, FailFast, Fate, Hold, Message, Op, Request, Ticket,
};
pub use node::{
    interface_node, is_quiesced, quiesce, quiesce_limit, reset, resume, FaultHook, FaultSource,
};
pub use open::OpenInterface;
pub use peer::{PeerCommand, PeerInfo, PeerState};
pub use port::{ports, Ailment, Health, Port, PortWatch};
pub use rgni_base::loan::{Access, DmaOps, Loan, Pages};

use kernel::time::Delta;

/// The most bytes in a header.
pub const MAX_HEADER: usize = bindings::RGNI_MAX_HEADER as usize;
/// The most bytes in a payload.
pub const MAX_PAYLOAD: usize = bindings::RGNI_MAX_PAYLOAD as usize;
/// The largest value of [`Config::max_immediate`].
pub const MAX_IMMEDIATE: usize = bindings::RGNI_MAX_IMMEDIATE as usize;
/// The largest value of [`Atomics::words`].
pub const MAX_WORDS: u32 = bindings::RGNI_MAX_ATOMIC_BYTES / 8;

/// The bits that are chosen.
#[inline(always)]
fn flags<const N: usize>(choices: [(bool, u32); N]) -> u32 {
    let bits = choices
        .iter()
        .map(|&(chosen, bit)| if chosen { bit } else { 0 });
    bits.fold(0, |all, bit| all | bit)
}

/// The end of a wait that starts now, as the header wants it.
fn deadline(timeout: Option<Delta>) -> u64 {
    // SAFETY: Callable from any context but NMI.
    let now = unsafe { kernel::bindings::ktime_get() };
    timeout.map_or(u64::MAX, |it| {
        now.saturating_add(it.as_nanos().max(0)).unsigned_abs()
    })
}
