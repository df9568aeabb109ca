// SPDX-License-Identifier: GPL-2.0

//! A GNI-style fabric over any [`Hal`](rgni_hal::Hal).
//!
//! A [`Domain`] owns a CQ, endpoints, datagram posts and memory
//! registrations. Calls that queue work on an endpoint take effect at the next
//! [`Domain::flush`], so that a batch costs one doorbell. Results come from
//! [`Domain::poll`] and [`Domain::probe_datagram`].

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

mod atomic;
pub mod credits;
mod datagram;
mod domain;
mod endpoint;
mod event;
mod memory;
mod rdma;
mod receives;
mod smsg;

pub use datagram::{PostEvent, PostId, Retry};
pub use domain::{Domain, DomainConfig, Usage};
pub use endpoint::{Endpoint, EndpointId};
pub use event::{EventSource, FabricEvent};
pub use memory::{MrAccess, MrHandle, RegistrationId};
pub use rdma::PayloadRange;
pub use smsg::{Smsg, SmsgOptions, HEADER};
