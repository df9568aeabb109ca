// SPDX-License-Identifier: GPL-2.0

//! Which kinds of frame the path carries.
//!
//! A kind is used only once a probe of that kind has been answered. A loss has the probes sent
//! again, and a kind whose probe stays unanswered is given up until a later one comes through.
//! Whatever is sent again takes the standard form, so no data depends on any of this.

use crate::{Counter, Host, Psn};
use rgni_util::{add, Instant, Span};

/// A probe's PSN has one of these above its frame's size.
const RECORDS: u32 = 1 << 16;
const FULL: u32 = 2 << 16;
const USO: u32 = 4 << 16;
const SIZE: u32 = RECORDS - 1;

/// The least wait for the answers, and before the next round. That wait doubles with each round
/// that seeks a missing kind, and with each that losses cause without a calm between.
const PATIENCE: Span = Span::millis(20);
const MOST_BACK_OFF: u8 = 12;
const MOST_CHECKS: u8 = 4;
const CALM: Span = Span::secs(1);

/// What an answer says, which already stands for some probes, once another has come.
pub(super) fn merge(answer: Option<Psn>, probe: Psn) -> Psn {
    let (answer, probe) = (answer.map_or(0, Psn::get), probe.get());
    let size = if probe & FULL != 0 { probe } else { answer };
    Psn::new((answer | probe) & !SIZE | size & SIZE)
}

/// The probes that go together. A short frame of records is always among them.
#[derive(Clone, Copy, Default)]
pub(in crate::qp) struct Round {
    /// A frame of that size.
    pub(in crate::qp) size: Option<usize>,
    /// Two frames of that size, which the device cuts. Only the second has an ID of its making.
    pub(in crate::qp) uso: Option<usize>,
}

impl Round {
    pub(in crate::qp) const RECORDS: Psn = Psn::new(RECORDS);
    pub(in crate::qp) const USO: Psn = Psn::new(USO);

    pub(in crate::qp) fn full(size: usize) -> Psn {
        Psn::new(FULL | size as u32)
    }

    fn kinds(&self) -> u32 {
        RECORDS | self.size.map_or(0, |_| FULL) | self.uso.map_or(0, |_| USO)
    }
}

#[derive(Default)]
pub(super) struct Probes {
    /// The kinds that the path carries, and the size of a full frame.
    carried: u32,
    size: usize,
    /// The latest round, and those of its kinds that have no answer yet.
    latest: Round,
    sent: Instant,
    awaited: u32,
    /// What the latest answer took.
    round_trip: Span,
    back_off: u8,
    checks: u8,
    doubted: bool,
}

impl Probes {
    #[inline]
    pub(super) fn carries_records(&self) -> bool {
        self.carried & RECORDS != 0
    }

    #[inline]
    pub(super) fn carries_uso(&self) -> bool {
        self.carried & USO != 0
    }

    /// That of a full frame, if the path carries those.
    #[inline]
    pub(super) fn size(&self) -> Option<usize> {
        (self.carried & FULL != 0).then_some(self.size)
    }

    #[inline]
    pub(super) fn doubt(&mut self) {
        self.doubted = self.carried != 0;
    }

    pub(super) fn take_answer(&mut self, answer: Psn, now: Instant) {
        let mut kinds = answer.get() & self.awaited;
        if self.latest.size != Some((answer.get() & SIZE) as usize) {
            kinds &= !FULL;
        }
        if kinds == 0 {
            return;
        }
        // Any of them was a frame of records.
        kinds |= RECORDS;
        if let Some(size) = self.latest.size.filter(|_| kinds & FULL != 0) {
            self.size = size;
        }
        (self.carried, self.awaited) = (self.carried | kinds, self.awaited & !kinds);
        self.round_trip = now.since(self.sent);
        if self.awaited == 0 {
            self.back_off = 0;
        }
    }

    fn has_waited(&self, doublings: u8, now: Instant) -> bool {
        let patience = self.round_trip.0.saturating_mul(4).max(PATIENCE.0);
        now.since(self.sent).0 >> doublings >= patience
    }

    fn give_up(&mut self, kinds: u32, host: &impl Host) {
        if self.carried & kinds != 0 {
            host.count(Counter::Fallback);
            self.carried &= !kinds;
        }
    }

    /// Gives up what has had no answer, and returns the round that is due, if one is.
    #[inline]
    pub(super) fn round(&mut self, wanted: Round, host: &impl Host, now: Instant) -> Option<Round> {
        if self.awaited != 0 {
            self.has_waited(0, now).then_some(())?;
            // That a larger size fails says nothing of the one in use.
            let larger = self.latest.size > Some(self.size);
            self.give_up(self.awaited & !if larger { FULL } else { 0 }, host);
        }
        let lacks = wanted.kinds() & !self.carried != 0 || wanted.size > self.size();
        let retries = lacks && (self.awaited == 0 || self.has_waited(self.back_off, now));
        let is_calm = now.since(self.sent) >= CALM;
        let checks = self.doubted && (is_calm || self.has_waited(self.checks, now));
        (retries || checks).then_some(())?;
        self.checks = if is_calm {
            0
        } else {
            add!(self.checks, checks.into()).min(MOST_CHECKS)
        };

        let in_use = wanted.size.min(self.size());
        let size = in_use.filter(|_| checks).or(wanted.size);
        // At first both are expected to pass. After that, the size must not fail the other.
        let uso = if self.back_off == 0 { size } else { in_use };
        self.latest = Round {
            size,
            uso: wanted.uso.map(|standard| uso.unwrap_or(standard)),
        };
        (self.sent, self.awaited, self.doubted) = (now, self.latest.kinds(), false);
        self.back_off = add!(self.back_off, retries.into()).min(MOST_BACK_OFF);
        Some(self.latest)
    }

    /// For a peer that answers no probes: any loss ends USO for a while, and for longer each time
    /// that it comes soon after the start.
    pub(super) fn try_uso_unproven(&mut self, host: &impl Host, now: Instant) {
        if core::mem::take(&mut self.doubted) {
            self.give_up(USO, host);
            self.back_off = match now.since(self.sent) < CALM {
                true => add!(self.back_off, 2).min(MOST_BACK_OFF),
                false => 0,
            };
            self.sent = now;
        } else if !self.carries_uso() && self.has_waited(self.back_off, now) {
            (self.carried, self.sent) = (USO, now);
        }
    }
}
