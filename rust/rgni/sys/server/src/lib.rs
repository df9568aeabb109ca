// SPDX-License-Identifier: GPL-2.0

//! The side of `include/rgni.h` that provides it.
//!
//! The exported functions check their pointers, disable reclaim I/O, and call the registered
//! [`NodeOps`] or one of its [`IfaceOps`]. Numbers and flags reach those as the caller gave them,
//! and the header says what each method must do. Addresses are IPv4, in host byte order.
//!
//! # Examples
//!
//! An interface that ends each message at once:
//!
//! ```ignore
//! impl IfaceOps for Sink {
//!     fn submit(&self, _: &RawRequest<'_>, lent: Lent<Token>) -> Result<(), Returned> {
//!         let len = lent.pages().len();
//!         lent.into_token().complete(MessageEnd::delivered(len, 0));
//!         Ok(())
//!     }
//!     // ...
//! }
//! ```
//!
//! C header: `include/rgni.h`

pub mod abi;
mod arguments;
mod bindings;
mod channel;
mod client;
mod exports;
pub mod fault_hook;
mod leftovers;
mod ops;
mod published;
#[cfg(rgni_kunit)]
mod tests;

pub use abi::{ailments, ports};
pub use arguments::{RawConfig, RawRequest, RawTicket};
pub use bindings::{rgni_port as Port, rgni_settings as Settings};
pub use channel::{Admit, ChannelOps, RawFilter};
pub use client::{ApiClient, ClientEvent, MessageEnd, MessageFate, Returned, Token};
pub use ops::{IfaceOps, NodeOps};

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_base::unload;

use ops::SERVICE;

const __LOG_PREFIX: &[u8] = b"rgni\0";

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
