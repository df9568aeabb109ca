// SPDX-License-Identifier: GPL-2.0

//! The receiving of datagrams.

use super::{Refusal, Responder};
use crate::envelope::Prefix;
use crate::packet::Body;
use crate::qp::arrival::Arrival;
use crate::qp::context::QpContext;
use crate::{Completion, Counter, Extra, Heap, Host, Mtu, Source, WcStatus};
use rgni_util::{add, bug};

const PREFIX: u32 = core::mem::size_of::<Prefix>() as u32;

impl<M: Heap> Responder<M> {
    pub(super) fn receive_datagram(
        &mut self,
        context: &mut QpContext<'_, impl Host>,
        arrival: &Arrival<'_>,
    ) {
        let (host, payload) = (context.host, arrival.payload);
        let Body::Datagram {
            qkey,
            source,
            immediate,
        } = arrival.header.body
        else {
            return bug!("a packet of another service was admitted");
        };
        if qkey != context.attributes.qkey {
            return host.count(Counter::BadQkey);
        }
        if payload.len() > Mtu::MAX.bytes() as usize {
            return host.count(Counter::InvalidRequest);
        }
        let length = add!(PREFIX, payload.len() as u32);
        match self
            .receive
            .claim_for(host, length as usize, PREFIX as usize)
        {
            None => return host.count(Counter::NoReceive),
            // Anyone can send one that is too long, so that must cost the receiver nothing.
            Some(false) => return host.count(Counter::InvalidRequest),
            Some(true) => {}
        }
        let filled = self
            .receive
            .fill(host, 0, arrival.ip.prefix().as_slice().into());
        if let Err(status) = filled.and_then(|()| self.receive.fill(host, PREFIX, payload)) {
            return self.stop(context, Refusal::Local(status));
        }
        context.complete(&Completion {
            extra: immediate.map_or(Extra::None, Extra::Immediate),
            source: Some(Source {
                qp: source,
                ipv6: arrival.ip.is_ipv6(),
                vlan: arrival.vlan,
            }),
            solicited: arrival.header.solicited,
            ..self.receive.end(WcStatus::Success, length)
        });
    }
}
