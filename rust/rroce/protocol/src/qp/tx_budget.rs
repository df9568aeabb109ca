// SPDX-License-Identifier: GPL-2.0

//! The link, with a budget for one run and a pause when it is busy.

use super::context::{QpContext, BUDGET};
use crate::packet::{Body, Header};
use crate::{Counter, Denied, Host, Path, Psn, Sent, Sink, Transmit, DEFAULT_PKEY};
use rgni_util::{Instant, Span};

const PAUSE: Span = Span(200);
/// After this long, packets that a busy link turns back count as lost.
const PATIENCE: Span = Span::millis(100);

/// How the link has behaved lately.
#[derive(Default)]
pub(super) struct Pressure {
    busy_since: Option<Instant>,
    paused_until: Instant,
}

/// Why a packet was not sent.
pub(super) enum Unsent {
    /// Try again when the outlet resumes.
    Later,
    /// Its payload could not be read.
    Denied,
    /// Its AH is not valid.
    NoPath,
}

pub(super) struct TxBudget<'a, L> {
    link: &'a mut L,
    pressure: &'a mut Pressure,
    now: Instant,
    budget: u32,
    resumes: Instant,
    has_turn: bool,
}

impl<'a, L: Transmit> TxBudget<'a, L> {
    pub(super) fn new(link: &'a mut L, pressure: &'a mut Pressure, now: Instant) -> Self {
        Self {
            link,
            pressure,
            now,
            budget: BUDGET,
            resumes: Instant::NEVER,
            has_turn: false,
        }
    }

    /// When to come back for what was put off.
    pub(super) fn resumes(&self) -> Instant {
        self.resumes
    }

    /// Whether the next packet is the last that this run may send.
    pub(super) fn is_nearly_spent(&self) -> bool {
        self.budget == 1
    }

    /// Takes one step out of the budget.
    pub(super) fn spend(&mut self) -> Result<(), Unsent> {
        let Some(left) = self.budget.checked_sub(1) else {
            self.resumes = Instant(0);
            return Err(Unsent::Later);
        };
        self.budget = left;
        Ok(())
    }

    pub(super) fn send(
        &mut self,
        host: &impl Host,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut dyn Sink) -> Result<(), Denied>,
    ) -> Result<(), Unsent> {
        if self.now >= self.pressure.paused_until {
            if !header.body.is_control() && !self.has_turn {
                self.has_turn = self.link.take_turn();
                self.has_turn.then_some(()).ok_or(Unsent::Later)?;
            }
            self.spend()?;
            let sent = self.link.send(path, header, length, fill);
            if sent.map_err(|Denied| Unsent::Denied)? == Sent::Gone {
                self.pressure.busy_since = None;
                return Ok(());
            }
            if self
                .now
                .since(*self.pressure.busy_since.get_or_insert(self.now))
                > PATIENCE
            {
                host.count(Counter::Lost);
                return Ok(());
            }
            host.count(Counter::Busy);
            self.pressure.paused_until = self.now.after(PAUSE);
        }
        self.resumes = self.pressure.paused_until;
        Err(Unsent::Later)
    }
}

impl<H> QpContext<'_, H> {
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
