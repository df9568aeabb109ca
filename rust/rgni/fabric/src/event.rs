// SPDX-License-Identifier: GPL-2.0

//! What a domain's CQ reports.

use crate::{EndpointId, Smsg};
use rgni_hal::{Address, Failure};
use rgni_util::Platform;

/// The endpoint that an event belongs to. It may have been destroyed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventSource {
    /// The endpoint.
    pub endpoint: EndpointId,
    /// As given to [`Domain::create_endpoint`](crate::Domain::create_endpoint).
    pub owner: u64,
}

/// An entry of the CQ.
///
/// Any event with an [`EventSource`] may have freed credits or queue space, so flush that
/// endpoint afterwards. Any failure means that the endpoint is lost and must be
/// destroyed; the work may have taken effect all the same.
pub enum FabricEvent<P: Platform> {
    /// A short message arrived. Release it when done.
    Message(EventSource, Smsg<P>),
    /// A short message reached the peer's device, or failed.
    Sent {
        /// Where it was sent.
        source: EventSource,
        /// The sender's tag.
        token: u64,
        /// The buffer, with the message intact.
        buffer: P::Buffer,
        /// How it ended.
        result: Result<(), Failure>,
    },
    /// A put or get ended.
    Moved {
        /// Where it was posted.
        source: EventSource,
        /// The poster's tag.
        token: u64,
        /// No longer mapped.
        payload: P::Payload,
        /// How it ended.
        result: Result<(), Failure>,
    },
    /// An atomic ended.
    Fetched {
        /// Where it was posted.
        source: EventSource,
        /// The poster's tag.
        token: u64,
        /// The word as it was before.
        result: Result<u64, Failure>,
    },
    /// A key is closed, even if the result is a failure.
    Deregistered {
        /// Where it was registered.
        source: EventSource,
        /// The caller's tag.
        token: u64,
        /// No longer mapped.
        payload: P::Payload,
        /// Whether the endpoint survived.
        result: Result<(), Failure>,
    },
    /// A call that said `NotYet` may succeed now.
    Ready(EventSource),
    /// The endpoint is lost.
    Broken(EventSource, Failure),
    /// Binding an endpoint to this address may succeed now.
    Route(Address),
    /// The device failed. Drop the domain.
    Fatal,
}
