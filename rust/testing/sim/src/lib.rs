// SPDX-License-Identifier: GPL-2.0

//! A deterministic network of RDMA adapters with a virtual clock, for tests on the host.
//!
//! The back end is as strict as an adapter, and a call that breaks a rule of
//! [`Hal`](rgni_hal::Hal) fails the test. All that is random comes from one seed.

mod buffer;
mod device;
mod hal;
pub mod host;
mod network;
mod payload;
mod requester;
mod responder;
mod seeds;
mod table;
mod verbs;
mod world;

pub use buffer::Buffer;
pub use hal::SimHal;
pub use host::Sim;
pub use network::{Network, Stats, Weather, ROOMY, SMALL};
pub use payload::{pattern, Pages, Retired, Shape, PAGE_SIZE};
pub use seeds::{for_seeds, Dice};
