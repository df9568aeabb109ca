// SPDX-License-Identifier: GPL-2.0

//! What a QP knows of its peer beyond RoCEv2, and so which form its packets take.

mod probes;

use super::packer::{Form, Run};
use crate::extension::{Offer, LARGEST_FRAME};
use crate::{Counter, Egress, Extensions, Host, Mtu, Psn, QpInit, Uso};
use probes::Probes;
pub(super) use probes::Round;
use rgni_util::{add, Instant, Span};

const OFFERS: u8 = 4;
/// Each further one waits four times as long.
const FIRST_OFFER_GAP: Span = Span::millis(50);
/// The BTH, a RETH and an immediate: with a full payload, every path must carry that.
const STANDARD_HEADERS: usize = 32;

/// None of it has a timer, so an idle QP stays idle. What is lost is sent again with later traffic.
#[derive(Default)]
pub(super) struct Peer {
    /// `None` until the peer has said.
    agreed: Option<Extensions>,
    offers: u8,
    next_offer: Instant,
    owes_answer: bool,
    probes: Probes,
    /// The probes that the peer is yet to hear of.
    owes_probe_answer: Option<Psn>,
}

fn ours(init: &QpInit) -> Extensions {
    match init.fast_recovery {
        true => init.extensions,
        false => Extensions(init.extensions.0 & !Extensions::SELECTIVE_REPEAT.0),
    }
}

impl Peer {
    fn agreed(&self) -> Extensions {
        self.agreed.unwrap_or_default()
    }

    /// Whether both ends want it, and the path carries records.
    #[inline]
    pub(super) fn uses(&self, extension: Extensions) -> bool {
        self.probes.carries_records() && self.agreed().has(extension)
    }

    /// The peer's records can overtake its answer to our offer.
    #[inline]
    pub(super) fn takes_records(&self) -> bool {
        self.agreed
            .map_or(self.offers != 0, |agreed| agreed != Extensions::NONE)
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.owes_answer || self.owes_probe_answer.is_some()
    }

    pub(super) fn take_offer(&mut self, offer: &Offer, init: &QpInit, host: &impl Host) {
        if offer.is_answer && self.offers == 0 {
            return host.count(Counter::StaleResponse);
        }
        self.owes_answer |= !offer.is_answer;
        if self.agreed.is_none() {
            let agreed = Extensions(ours(init).0 & offer.extensions.0 & Extensions::ALL.0);
            if agreed != Extensions::NONE {
                host.count(Counter::Agreed);
            }
            (self.agreed, self.probes) = (Some(agreed), Probes::default());
        }
    }

    pub(super) fn take_probe(&mut self, probe: Psn) {
        self.owes_probe_answer = Some(probes::merge(self.owes_probe_answer, probe));
    }

    pub(super) fn take_probe_answer(&mut self, answer: Psn, now: Instant) {
        self.probes.take_answer(answer, now);
    }

    /// Something was lost, maybe for its form.
    #[inline]
    pub(super) fn doubt(&mut self) {
        self.probes.doubt();
    }

    /// The offer or the answer that is to be sent now, if any.
    #[inline]
    pub(super) fn offer(
        &mut self,
        init: &QpInit,
        to: u32,
        worthwhile: bool,
        now: Instant,
    ) -> Option<Offer> {
        let (is_answer, extensions) = (core::mem::take(&mut self.owes_answer), ours(init));
        if !is_answer {
            let asks = worthwhile && self.agreed.is_none() && extensions != Extensions::NONE;
            (asks && self.offers < OFFERS && now >= self.next_offer).then_some(())?;
            self.next_offer = now.after(Span(FIRST_OFFER_GAP.0 << add!(self.offers, self.offers)));
            self.offers = add!(self.offers, 1);
        }
        Some(Offer {
            is_answer,
            from: init.number,
            to,
            extensions,
        })
    }

    /// What the answer to the peer's probes is to say, if one is to be sent now.
    #[inline]
    pub(super) fn probe_answer(&mut self) -> Option<Psn> {
        self.owes_probe_answer.take()
    }

    /// The probes that are to be sent now, if any.
    #[inline]
    pub(super) fn round(
        &mut self,
        (init, host): (&QpInit, &impl Host),
        (mtu, egress): (Mtu, &Egress),
        now: Instant,
    ) -> Option<Round> {
        let agreed = self.agreed();
        if agreed == Extensions::NONE {
            if init.uso == Uso::Always && egress.has_uso {
                self.probes.try_uso_unproven(host, now);
            }
            return None;
        }
        let wanted = Round {
            size: agreed
                .has(Extensions::FULL_FRAMES)
                .then_some(room(egress))
                .filter(|size| *size >= mtu.bytes() as usize),
            uso: (init.uso != Uso::Never && egress.has_uso)
                .then(|| standard_size(mtu, egress))
                .filter(|size| *size >= mtu.bytes() as usize),
        };
        self.probes.round(wanted, host, now)
    }

    /// A record that tells the peer something must come through wherever records do.
    #[inline]
    pub(super) fn form_of_notice(mtu: Mtu) -> Form {
        Form {
            records: Some(add!(mtu.bytes() as usize, STANDARD_HEADERS)),
            uso: false,
        }
    }

    /// That of a run which is sent for the first time, or of an ACK that may share its frame.
    #[inline]
    pub(super) fn form(&self, run: &Run<'_>, mtu: Mtu, egress: &Egress) -> Form {
        let full = self.probes.size().map(|size| size.min(room(egress)));
        let is_short = run.length <= mtu.bytes() / 2 && self.uses(Extensions::ACK_IN_REPLY);
        let records = full
            .or_else(|| is_short.then(|| standard_size(mtu, egress)))
            .filter(|size| *size >= mtu.bytes() as usize);
        Form {
            records,
            uso: egress.has_uso && self.probes.carries_uso(),
        }
    }
}

fn room(egress: &Egress) -> usize {
    egress.room.min(LARGEST_FRAME) & !3
}

fn standard_size(mtu: Mtu, egress: &Egress) -> usize {
    add!(mtu.bytes() as usize, STANDARD_HEADERS).min(room(egress))
}
