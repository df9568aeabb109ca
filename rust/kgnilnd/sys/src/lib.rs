// SPDX-License-Identifier: GPL-2.0

//! LNet, as a network driver (LND) that moves its messages with [`rgni_client`] sees it.
//!
//! An LND implements [`Driver`] and keeps an [`LndRegistration`] for each type of net. It gets a
//! [`Ni`] for each interface, to which it hands what arrives, and an [`LnetMsg`] for each
//! payload, which it lends to the transport and finishes.
//!
//! C header: `include/linux/lnet/lib-lnet.h` of Lustre.

mod bindings;
mod driver;
mod fail;
mod header;
mod ioctl;
mod message;
mod ni;
mod nid;
mod payload;
mod releases;
mod route;
mod setup;
mod slot;

pub use driver::{default_timeout, Driver, LndRegistration};
pub use fail::hook_fail_loc;
pub use header::WireHeader;
pub use message::{LnetHealth, LnetMsg, Outgoing};
pub use ni::Ni;
pub use nid::{NetId, NetType};
pub use payload::{BounceBuffer, LndPayload};
pub use setup::{Inet, InetList, Setup, Tunables};
pub use slot::{held_messages, Loss, Unparsed};

#[cfg(rgni_kunit)]
const __LOG_PREFIX: &[u8] = b"rgni_lnet\0";
