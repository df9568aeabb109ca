// SPDX-License-Identifier: GPL-2.0

//! From the transport to LNet: messages, completions and events.
//!
//! LNet nearly always asks for an immediate payload while it parses the header, and then the bytes
//! are copied once. A payload that it leaves for later is copied aside, and held against its sender
//! until LNet asks. While there is no memory for the copy, it stays in its receive buffer.

use core::ops::Deref;

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::time::{delay::fsleep, Delta, Instant, Monotonic};
use rgni_base::errno::{ENETDOWN, ENOBUFS, ESTALE};
use rgni_base::limited;
use rgni_client::{Body, Completion, Event, Handler, Hold, Op, Rejected, Ticket};
use rgni_control::PeerName;
use rgni_lnet::{Arriving, BounceBuffer, LndPayload, LnetHealth, LnetMsg, Loss, Ni, RxBody};

use crate::address::Addressing;
use crate::{gpu, health, params};

/// The messages that arrived in vain, on all interfaces.
pub(crate) static DROPPED: Atomic<u64> = Atomic::new(0);
/// The number of [`EagerCopy`]s.
pub(crate) static HELD: Atomic<u32> = Atomic::new(0);

/// The transport's end of an interface.
pub(crate) type RgniInterface = rgni_client::Interface<Receiver>;

/// The bytes of an immediate message that waits for LNet to find it a buffer.
pub(crate) struct EagerCopy(KVVec<u8>);

impl EagerCopy {
    fn new(bytes: &[u8]) -> Option<Self> {
        let mut copy = KVVec::new();
        copy.extend_from_slice(bytes, GFP_KERNEL | __GFP_NOWARN)
            .ok()?;
        HELD.add(1, Relaxed);
        Some(Self(copy))
    }
}

impl Deref for EagerCopy {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for EagerCopy {
    fn drop(&mut self) {
        HELD.add(1u32.wrapping_neg(), Relaxed);
    }
}

/// A payload that LNet has yet to ask for.
pub(crate) enum RxPayload {
    Bulk(Ticket),
    Eager(EagerCopy, Option<Hold>),
}

/// Moves a payload for `message`, or discards it if there is none.
#[inline(never)]
pub(crate) fn deliver(
    transport: &RgniInterface,
    payload: Option<RxPayload>,
    message: Option<Arriving<'_>>,
) {
    match payload {
        Some(RxPayload::Bulk(ticket)) => {
            answer(transport, ticket, message.map(Arriving::into_message))
        }
        Some(RxPayload::Eager(bytes, hold)) => {
            if let Some(hold) = hold {
                transport.release(hold);
            }
            copy(transport, bytes, message);
        }
        // There was no memory to keep it.
        None => match message.map(Arriving::into_message) {
            Some(message) if message.size() == 0 => message.succeed(0),
            Some(message) => message.fail(ENOMEM, LnetHealth::Ok),
            None => {}
        },
    }
}

/// The same, for the bytes of an immediate message.
#[inline]
pub(crate) fn copy(
    transport: &RgniInterface,
    bytes: impl Deref<Target = [u8]>,
    message: Option<Arriving<'_>>,
) {
    let Some(mut message) = message else { return };
    let (copied, sink) = (message.copy_from(&bytes), message.into_message());
    if let Some(len) = copied {
        drop(bytes);
        return sink.succeed(len);
    }
    let bounce = BounceBuffer::copy_of(bytes.get(..sink.size() as usize).unwrap_or(&bytes));
    drop(bytes);
    match bounce {
        Ok(bounce) => transport.handler().gpu_sinks.fill(transport, sink, bounce),
        Err(error) => sink.fail(error, LnetHealth::Ok),
    }
}

/// Accepts a bulk request with the pages of `message`, or refuses it if there is none.
#[inline(never)]
fn answer(transport: &RgniInterface, ticket: Ticket, message: Option<LnetMsg>) {
    let Some(message) = message else {
        return transport.refuse(ticket);
    };
    let accepted = transport.accept(ticket, LndPayload::Message(message));
    if let Err(Rejected {
        error,
        loan: LndPayload::Message(message),
    }) = accepted
    {
        let health = match error {
            ESTALE => LnetHealth::RemoteError,
            _ => LnetHealth::LocalError,
        };
        message.fail(error, health);
    }
}

/// Counts and logs a message that arrived in vain.
#[cold]
fn record(loss: Loss, from: u32) {
    DROPPED.add(1, Relaxed);
    let reason = match loss {
        Loss::Inactive | Loss::Rejected => return,
        Loss::Malformed(reason) => reason,
        Loss::NoMemory => "out of memory",
    };
    limited!(pr_warn!(
        "dropped a message from {}: {reason}\n",
        format_args!("{}", PeerName::Ip(from))
    ));
}

/// Passes what the transport reports on to LNet.
#[pin_data]
pub(crate) struct Receiver {
    pub(crate) ni: Ni<RxPayload>,
    pub(crate) addressing: Addressing,
    /// So many of a peer's messages may wait for LNet before the peer pauses.
    peer_credits: u32,
    #[pin]
    gpu_sinks: gpu::Sinks,
}

impl Receiver {
    pub(crate) fn new(
        ni: Ni<RxPayload>,
        addressing: Addressing,
        peer_credits: u32,
        own_address: u32,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            ni,
            addressing,
            peer_credits,
            gpu_sinks <- gpu::Sinks::new(own_address),
        })
    }

    /// Copies aside a message that waits for LNet, and counts it against its sender.
    fn keep(&self, transport: &RgniInterface, peer: u32, bytes: &[u8]) -> Option<RxPayload> {
        let copy = EagerCopy::new(bytes)?;
        let hold = match params::EAGER_CREDITS
            .get()
            .saturating_sub(HELD.load(Relaxed))
        {
            0 => transport.hold(peer, 1, 0),
            spare => transport.hold(peer, self.peer_credits, spare),
        };
        Some(RxPayload::Eager(copy, hold))
    }

    /// Pauses between tries to find memory for a message, since its sender counts it as delivered.
    /// Like any other, the message waits for at most the time-out.
    #[cold]
    fn wait_for_memory(&self, since: Instant<Monotonic>) -> bool {
        fsleep(Delta::from_millis(10));
        since.elapsed() < Delta::from_secs(params::timeout().into()) && !self.ni.is_leaving()
    }

    fn notify(&self, peer: u32, up: bool) {
        if let Some(nid) = self.addressing.nid_of(peer) {
            self.ni.notify(nid, up);
        }
    }
}

impl Handler for Receiver {
    type Loan = LndPayload;

    #[inline(always)]
    fn receive(transport: &RgniInterface, message: rgni_client::Message<'_>) {
        let this = transport.handler();
        if let Some(tag) = this.gpu_sinks.tag_of(&message) {
            if let Body::Bulk(ticket) = message.body {
                answer(transport, ticket, this.gpu_sinks.take(tag));
            }
            return;
        }
        let (peer, mut payload, mut since) = (message.peer, None, None);
        let body = match message.body {
            Body::Immediate(bytes) => RxBody::Immediate(bytes),
            Body::Bulk(ticket) => {
                let (op, size) = (ticket.op(), ticket.size());
                payload = Some(RxPayload::Bulk(ticket));
                match op {
                    Op::Put => RxBody::Put(size),
                    Op::Get => RxBody::Get(size),
                }
            }
        };
        let keep = |bytes: &[u8]| this.keep(transport, peer, bytes);
        let wait = || this.wait_for_memory(*since.get_or_insert_with(Instant::now));
        let parsed = match this.addressing.nid_of(peer) {
            Some(from) => this
                .ni
                .parse(from, message.header, body, &mut payload, keep, wait),
            None => Err(Loss::Malformed(
                "a gni net is one subnet, and it comes from another",
            )),
        };
        if let Err(loss) = parsed {
            deliver(transport, payload, None);
            record(loss, peer);
        }
    }

    #[inline(always)]
    fn complete(transport: &RgniInterface, payload: LndPayload, end: Completion) {
        match (payload, end.result) {
            (LndPayload::Message(message), Ok(())) => message.succeed(end.len),
            (LndPayload::Message(message), Err(error)) => {
                health::fail(message, error, health::of(end.fate, end.local_fault, error));
            }
            (LndPayload::Source(_), Ok(())) => {}
            (LndPayload::Source(source), Err(error)) => {
                transport.handler().gpu_sinks.abandon(source.tag, error);
            }
        }
    }

    fn event(transport: &RgniInterface, event: Event) {
        let this = transport.handler();
        match event {
            Event::PeerUp(peer) => this.notify(peer, true),
            // The fault is this node's, so the peer may well be alive.
            Event::PeerDown(_, Some(ENETDOWN | ENOBUFS)) => {}
            Event::PeerDown(peer, _) => this.notify(peer, false),
            Event::LinkUp => this.ni.set_link(true),
            Event::LinkDown => this.ni.set_link(false),
            // Sessions outlive these, so LNet need not know.
            Event::Quiesced | Event::Resumed | Event::DeviceError(_) | Event::ResetDone => {}
        }
    }
}
