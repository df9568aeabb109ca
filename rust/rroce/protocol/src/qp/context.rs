// SPDX-License-Identifier: GPL-2.0

//! What the requester and the responder are given in each call.

use crate::envelope::Opened;
use crate::packet::Header;
use crate::{Attributes, Bytes, Completion, Event, Host, QpInit, QpType, State};
use rgni_util::Instant;

/// The most packets, and the most requests, that one call of `QpEngine::run` handles.
pub(super) const BUDGET: u32 = 64;

/// A packet that has passed the checks which need no QP.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// Its envelope.
    pub envelope: Opened<'a>,
    /// The VLAN that it came on.
    pub vlan: Option<u16>,
    /// Its transport headers.
    pub header: Header,
    /// Its payload, without the padding.
    pub payload: Bytes<'a>,
}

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
}
