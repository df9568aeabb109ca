// SPDX-License-Identifier: GPL-2.0

//! What the requester and the responder are given in each call.

use crate::packet::{Body, Header};
use crate::{Attributes, Completion, Event, Host, Psn, QpInit, QpType, State, DEFAULT_PKEY};
use rgni_util::Instant;

/// The most requests, and the most packets of the largest size, that one call of `QpEngine::run`
/// handles.
pub(super) const BUDGET: u32 = 64;

/// What both halves see of the QP during one call.
pub(super) struct QpContext<'a, H> {
    pub(super) host: &'a H,
    pub(super) init: &'a QpInit,
    pub(super) attributes: &'a mut Attributes,
    pub(super) now: Instant,
}

impl<H: Host> QpContext<'_, H> {
    pub(super) fn complete(&mut self, completion: &Completion) {
        if self.host.complete(completion).is_err() && self.attributes.state != State::Error {
            self.host.raise(Event::Fatal);
            self.attributes.state = State::Error;
        }
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.init.qp_type == QpType::Rc
    }

    /// The header of a packet to the connected peer.
    pub(super) fn header(&self, psn: Psn, body: Body) -> Header {
        Header {
            qp_type: self.init.qp_type,
            solicited: false,
            partition: DEFAULT_PKEY,
            destination: self.attributes.dest_qpn,
            wants_ack: false,
            psn,
            body,
        }
    }
}
