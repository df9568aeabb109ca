// SPDX-License-Identifier: GPL-2.0

//! The link, with a budget for one call of the engine and a pause when it is busy.

use super::context::{QpContext, BUDGET};
use super::packer::{Broken, Form, Packer, Run};
use super::peer::{Peer, Round};
use crate::extension::Offer;
use crate::packet::Body;
use crate::{Counter, Egress, Host, Mtu, Path, Psn, Sent, Transmit};
use rgni_util::{must, Instant, Span};

const PAUSE: Span = Span(200);
/// After this long, packets that a busy link turns back count as lost.
const PATIENCE: Span = Span::millis(100);
/// A host may hold interrupts off while it copies a run.
const LONGEST_RUN: u32 = 1 << 16;

/// How the link has behaved lately.
#[derive(Default)]
pub(super) struct Pressure {
    busy_since: Option<Instant>,
    paused_until: Instant,
}

/// Why a run was not sent.
pub(super) enum Unsent {
    /// Try again when the link resumes.
    Later,
    /// Its payload could not be read.
    Denied,
    /// Its AH is not valid.
    NoPath,
}

/// What a run is to a connected QP, which decides its form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It is sent for the first time, or is an ACK that goes with such a run.
    New,
    /// It was sent before.
    Repeat,
    /// It tells the peer something.
    Notice,
}

/// The packets of a run that count as one step: 4 KiB, but no more than four.
fn step_shift(mtu: Mtu) -> u32 {
    Mtu::MAX.code().abs_diff(mtu.code()).min(2)
}

pub(super) struct TxBudget<'a, L> {
    link: &'a mut L,
    pressure: &'a mut Pressure,
    pub(super) peer: &'a mut Peer,
    packer: Packer,
    /// That of a connected QP, once it is needed.
    egress: Option<Egress>,
    budget: u32,
    resumes: Instant,
    has_turn: bool,
    broke_off: bool,
}

impl<'a, L: Transmit> TxBudget<'a, L> {
    pub(super) fn new(link: &'a mut L, pressure: &'a mut Pressure, peer: &'a mut Peer) -> Self {
        Self {
            link,
            pressure,
            peer,
            packer: Packer::default(),
            egress: None,
            budget: BUDGET,
            resumes: Instant::NEVER,
            has_turn: false,
            broke_off: false,
        }
    }

    pub(super) fn renew(&mut self) {
        self.budget = BUDGET;
    }

    /// Whether a run of so many packets is the last that the budget allows.
    pub(super) fn ends_with(&self, packets: u32, mtu: Mtu) -> bool {
        packets.div_ceil(1 << step_shift(mtu)) >= self.budget
    }

    /// Whether the latest run may have left in part, although it was not sent.
    pub(super) fn broke_off(&self) -> bool {
        self.broke_off
    }

    /// Takes steps out of the budget.
    pub(super) fn spend(&mut self, steps: u32) -> Result<(), Unsent> {
        if self.budget == 0 {
            self.resumes = Instant(0);
            return Err(Unsent::Later);
        }
        self.budget = self.budget.saturating_sub(steps);
        Ok(())
    }

    #[inline]
    fn egress(&mut self, context: &QpContext<'_, impl Host>) -> Option<Egress> {
        if self.egress.is_none() {
            let path = must!(context.attributes.path.as_ref())?;
            self.egress = Some(self.link.route(path, context.attributes.dest_qpn));
        }
        self.egress
    }

    /// How many of so many packets may go as one run. At least one.
    #[inline]
    pub(super) fn run_length(&mut self, context: &QpContext<'_, impl Host>, packets: u32) -> u32 {
        if packets <= 1 || !context.is_reliable() {
            return 1;
        }
        let mtu = context.attributes.mtu;
        packets
            .min(self.egress(context).map_or(1, |egress| egress.batch))
            .min(self.budget << step_shift(mtu))
            .min(mtu.whole_packets(LONGEST_RUN))
            .max(1)
    }

    /// Sends a run to the connected peer.
    #[inline]
    pub(super) fn send(
        &mut self,
        context: &QpContext<'_, impl Host>,
        run: &Run<'_>,
        role: Role,
    ) -> Result<(), Unsent> {
        self.broke_off = false;
        self.wait_for_turn(context, run)?;
        let (egress, mtu) = (self.egress(context), context.attributes.mtu);
        let form = match role {
            Role::New => self.peer.form(run, mtu, &egress.ok_or(Unsent::NoPath)?),
            Role::Notice if run.header.body.is_only_a_record() => Peer::form_of_notice(mtu),
            Role::Notice => Form::STANDARD,
            Role::Repeat => {
                self.peer.doubt();
                Form::STANDARD
            }
        };
        self.pack(context, run, form)
    }

    pub(super) fn send_datagram(
        &mut self,
        context: &QpContext<'_, impl Host>,
        path: &Path,
        run: &Run<'_>,
    ) -> Result<(), Unsent> {
        self.wait_for_turn(context, run)?;
        self.link.route(path, run.header.destination);
        self.pack(context, run, Form::STANDARD)
    }

    #[inline]
    fn wait_for_turn(
        &mut self,
        context: &QpContext<'_, impl Host>,
        run: &Run<'_>,
    ) -> Result<(), Unsent> {
        if context.now < self.pressure.paused_until {
            self.resumes = self.resumes.min(self.pressure.paused_until);
            return Err(Unsent::Later);
        }
        if !run.header.body.is_control() && !self.has_turn {
            self.has_turn = self.link.take_turn();
            self.has_turn.then_some(()).ok_or(Unsent::Later)?;
        }
        let mtu = context.attributes.mtu;
        let packets = run
            .header
            .body
            .place()
            .map_or(1, |_| mtu.packets(run.length));
        self.spend(packets.div_ceil(1 << step_shift(mtu)))
    }

    fn pack(
        &mut self,
        context: &QpContext<'_, impl Host>,
        run: &Run<'_>,
        form: Form,
    ) -> Result<(), Unsent> {
        let (host, mtu, now) = (context.host, context.attributes.mtu, context.now);
        let packed = self.packer.send((host, self.link), run, (mtu, form));
        let committed = self.link.commit();
        self.broke_off = packed.is_err() || committed == Sent::Busy;
        match (packed, committed) {
            (Err(Broken::Denied), _) => return Err(Unsent::Denied),
            (Ok(()), Sent::Gone) => self.pressure.busy_since = None,
            _ if now.since(*self.pressure.busy_since.get_or_insert(now)) > PATIENCE => {
                host.count(Counter::Lost)
            }
            _ => {
                host.count(Counter::Busy);
                self.pressure.paused_until = now.after(PAUSE);
                self.resumes = self.resumes.min(self.pressure.paused_until);
                return Err(Unsent::Later);
            }
        }
        Ok(())
    }

    /// Sends what the extensions need, and the open frame. An offer is `worthwhile` once the
    /// connection is in use. Returns when to come back for what was put off.
    #[inline]
    pub(super) fn finish(
        mut self,
        context: &QpContext<'_, impl Host>,
        worthwhile: bool,
    ) -> Instant {
        if context.is_reliable() && (self.egress.is_some() || self.peer.has_work()) {
            self.packer.end(context.host, self.link);
            self.serve_extensions(context, worthwhile);
            if self.link.commit() == Sent::Busy {
                context.host.count(Counter::Lost);
            }
        }
        self.resumes
    }

    /// These are neither paced nor tried again, since any of them may be lost anyway.
    fn serve_extensions(
        &mut self,
        context: &QpContext<'_, impl Host>,
        worthwhile: bool,
    ) -> Option<()> {
        let (init, attributes, now) = (context.init, &*context.attributes, context.now);
        let egress = self.egress(context)?;
        if let Some(offer) = self.peer.offer(init, attributes.dest_qpn, worthwhile, now) {
            self.send_offer(context, &offer);
        }
        let short = Peer::form_of_notice(attributes.mtu);
        if let Some(answer) = self.peer.probe_answer() {
            self.send_record(context, answer, Body::ProbeAnswer, short);
            self.packer.end(context.host, self.link);
        }
        let round = self
            .peer
            .round((init, context.host), (attributes.mtu, &egress), now)?;
        self.send_record(context, Round::RECORDS, Body::Probe, short);
        self.packer.end(context.host, self.link);
        let full = round.size.map(|size| (Round::full(size), size, false));
        let pair = [Round::RECORDS, Round::USO].map(|kind| Some((kind, round.uso?, true)));
        for (kind, size, uso) in [full].into_iter().chain(pair).flatten() {
            let records = Some(size);
            self.send_record(context, kind, Body::Probe, Form { records, uso });
            self.packer.end_full(context.host, self.link);
        }
        Some(())
    }

    #[inline(never)]
    fn send_offer(&mut self, context: &QpContext<'_, impl Host>, offer: &Offer) {
        if let Some(mad) = must!(offer.emit()) {
            self.send_once(context, &Run::inline(Offer::HEADER, &mad), Form::STANDARD);
        }
    }

    fn send_record(
        &mut self,
        context: &QpContext<'_, impl Host>,
        psn: Psn,
        body: Body,
        form: Form,
    ) {
        self.send_once(context, &Run::inline(context.header(psn, body), &[]), form);
    }

    fn send_once(&mut self, context: &QpContext<'_, impl Host>, run: &Run<'_>, form: Form) {
        let (host, mtu) = (context.host, context.attributes.mtu);
        if self
            .packer
            .send((host, self.link), run, (mtu, form))
            .is_err()
        {
            host.count(Counter::Lost);
        }
    }
}
