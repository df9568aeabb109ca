// SPDX-License-Identifier: GPL-2.0

//! From LNet to the transport.

use kernel::prelude::*;
use rgni_base::errno::EHOSTUNREACH;
use rgni_base::limited;
use rgni_client::{Op, Rejected, Request};
use rgni_lnet::{LndPayload, LnetHealth, Outgoing, WireHeader};

use crate::receive::RgniInterface;
use crate::{health, params, rails};

#[inline]
pub(crate) fn send(transport: &RgniInterface, outgoing: Outgoing) {
    let this = transport.handler();
    let next_hop = outgoing.next_hop(this.ni.net());
    let Some(peer) = next_hop.and_then(|nid| this.addressing.ip_of(nid)) else {
        return unreachable(outgoing, next_hop.unwrap_or(0));
    };
    // A small sink is filled sooner by an ordinary REPLY, but that takes the CPU.
    let direct_get = outgoing.direct_sink().is_some_and(|len| {
        len > params::MAX_IMMEDIATE.get() || len > 0 && outgoing.message().is_device_memory()
    });
    let mut header = WireHeader::EMPTY;
    outgoing.encode_header(&mut header);
    let spare_rails = rails::spares(outgoing.message());
    let (op, message) = match direct_get {
        true => (Op::Get, outgoing.into_sink()),
        false => (Op::Put, outgoing.into_source()),
    };
    let request = Request {
        peer,
        op,
        header: header.as_bytes(),
        bulk: false,
        fail_fast: false,
        confirm: false,
    };
    let sent = transport.submit_with(&request, spare_rails, LndPayload::Message(message));
    if let Err(Rejected {
        error,
        loan: LndPayload::Message(message),
    }) = sent
    {
        health::fail(message, error, health::of_rejection(error));
    }
}

#[cold]
fn unreachable(outgoing: Outgoing, address: u32) {
    limited!(pr_warn!(
        "cannot send to address {address}: no node on its net can have it\n"
    ));
    outgoing
        .into_source()
        .fail(EHOSTUNREACH, LnetHealth::RemoteError);
}
