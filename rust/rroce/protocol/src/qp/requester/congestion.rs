// SPDX-License-Identifier: GPL-2.0

//! What the requester has learnt of the path: how much it holds, and how long it takes.

use crate::Psn;
use rgni_util::{add, must, sub, Instant, Span};

const LEAST_WINDOW: u32 = 2;
/// A softirq can be this late on a healthy peer.
const SHORTEST_SILENCE: Span = Span::millis(2);
const SILENCE_BEFORE_A_SAMPLE: Span = Span::millis(10);

fn eighths(window: u32, count: u32) -> u32 {
    must!(window.checked_mul(count)).map_or(window, |product| product / 8)
}

#[derive(Default)]
pub(super) struct Congestion {
    most: u32,
    window: u32,
    /// Packets that were answered since the window last grew.
    answered: u32,
    /// Packets to be answered before the window may shrink again. They left under the old one.
    calm: u32,
    timed: Option<(Psn, Instant)>,
    /// The smoothed round trip and its mean deviation, as in TCP.
    round_trip: Option<(u64, u64)>,
}

impl Congestion {
    /// As adapters do, it starts at full speed.
    pub(super) fn new(most: u32) -> Self {
        Self {
            most,
            window: most,
            ..Self::default()
        }
    }

    /// The packets that may be unanswered.
    pub(super) fn window(&self) -> u32 {
        self.window
    }

    /// The silence that suggests a loss.
    pub(super) fn patience(&self) -> Span {
        self.round_trip
            .map_or(SILENCE_BEFORE_A_SAMPLE, |(mean, deviation)| {
                let margin = deviation.saturating_mul(4).max(mean);
                Span(mean.saturating_add(margin)).max(SHORTEST_SILENCE)
            })
    }

    /// A packet that asks for an answer has left for the first time.
    pub(super) fn sent(&mut self, psn: Psn, now: Instant) {
        self.timed.get_or_insert((psn, now));
    }

    /// The next answer may be to a second copy, and so says nothing of the round trip.
    pub(super) fn stop_timing(&mut self) {
        self.timed = None;
    }

    /// So many more packets, up to the one before `due`, have been answered.
    pub(super) fn answered(&mut self, packets: u32, due: Psn, now: Instant) {
        if let Some((_, sent)) = self.timed.filter(|(psn, _)| psn.is_behind(due)) {
            let sample = now.since(sent).0;
            let (mean, deviation) = self.round_trip.unwrap_or((sample, sample / 2));
            let blend =
                |old: u64, new: u64, shift: u32| add!(sub!(old, old >> shift), new >> shift);
            self.round_trip = Some((
                blend(mean, sample, 3),
                blend(deviation, mean.abs_diff(sample), 2),
            ));
            self.timed = None;
        }
        self.calm = self.calm.saturating_sub(packets);
        self.answered = add!(self.answered, packets);
        if self.answered >= self.window {
            (self.answered, self.window) = (0, add!(self.window, 1).min(self.most));
        }
    }

    fn shrink(&mut self, to: u32, in_flight: u32) {
        if self.calm == 0 && to < self.window {
            (self.window, self.answered, self.calm) = (to, 0, in_flight);
        }
    }

    /// The network has marked a packet.
    pub(super) fn congested(&mut self, in_flight: u32) {
        // A window that is not used up would shrink for a long time to no effect.
        let used = self.window.min(add!(in_flight, in_flight));
        self.shrink(eighths(used, 5).max(LEAST_WINDOW), in_flight);
    }

    /// RoCE networks tell of congestion by marks, so a loss counts for less.
    pub(super) fn lost(&mut self, in_flight: u32) {
        self.stop_timing();
        self.shrink(eighths(self.window, 7).max(self.most / 2), in_flight);
    }
}
