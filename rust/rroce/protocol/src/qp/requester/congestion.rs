// SPDX-License-Identifier: GPL-2.0

//! The congestion window: how many packets the path holds.

use super::round_trip::{blend, RoundTrip};
use crate::qp::ooo_queue::MOST_COPIES;
use crate::{Mtu, Psn, QpInit};
use rgni_util::{add, must, sub, Instant};

const LEAST_WINDOW: u32 = 2;
/// Enough for two full batches. Only a long path gains by more.
const FIRST_WINDOW: u32 = 128;
/// Short packets need more to keep two hosts busy, and may grow to so many bytes on any path.
const PIPELINE_BYTES: u32 = 512 << 10;
/// With fewer packets between them, losses come from a full queue and not from a bad link.
const DENSE_LOSSES: u64 = 32;
/// So that one long interval does not hide the next few short ones.
const WIDEST_SPACING: u64 = 256;

fn eighths(window: u32, count: u32) -> u32 {
    must!(window.checked_mul(count)).map_or(window, |product| product / 8)
}

pub(super) struct Congestion {
    pub(super) round_trip: RoundTrip,
    window: u32,
    first: u32,
    /// No delay holds it below this.
    pipeline: u32,
    most: u32,
    /// What it may grow to until the next round trip is known.
    ceiling: u32,
    /// It has held a packet back since the last round trip was known.
    filled: bool,
    /// Round trips since a loss or a mark shrank it, if one has.
    quiet: Option<u32>,
    /// Growth that is earned, in packets times the window.
    growth: u32,
    /// Packets to be answered before the window may shrink again. They left under the old one.
    calm: u32,
    /// The packets that were answered since the last loss, and their average between two.
    since_loss: u64,
    spacing: u64,
    /// It repairs a loss without a time-out, however few packets follow it.
    probes: bool,
}

impl Congestion {
    /// As adapters do, it starts at what is full speed on a short path.
    pub(super) fn new(init: &QpInit, mtu: Mtu) -> Self {
        let most = init.window_at(mtu).max(LEAST_WINDOW);
        let first = most.min(FIRST_WINDOW);
        Self {
            round_trip: RoundTrip::default(),
            window: first,
            first,
            pipeline: mtu.whole_packets(PIPELINE_BYTES).min(4 * FIRST_WINDOW),
            most,
            ceiling: first,
            filled: false,
            quiet: None,
            growth: 0,
            calm: 0,
            since_loss: WIDEST_SPACING,
            spacing: WIDEST_SPACING,
            probes: init.fast_recovery,
        }
    }

    /// The packets that may be unanswered.
    pub(super) fn window(&self) -> u32 {
        self.window
    }

    /// The same, with so many that have left the network. The peer must be able to keep them all.
    pub(super) fn window_with(&self, sacked: u32) -> u32 {
        let kept = add!(self.window, sacked).min(self.most).min(MOST_COPIES);
        self.window.max(kept)
    }

    /// The most packets in a row that ask for no answer. The time-out has to cover them.
    pub(super) fn ack_interval(&self) -> u32 {
        self.window.min(self.first) / 4
    }

    /// The window has held a packet back.
    pub(super) fn fill(&mut self) {
        self.filled = true;
    }

    /// So many more packets, up to the one before `due`, have been answered.
    pub(super) fn answered(&mut self, packets: u32, due: Psn, now: Instant) {
        if let Some(stretch) = self.round_trip.answered(due, now) {
            self.follow_delay(stretch);
        }
        self.calm = self.calm.saturating_sub(packets);
        self.since_loss = add!(self.since_loss, packets.into()).min(WIDEST_SPACING);
        if self.window < self.ceiling {
            self.grow(packets);
        }
    }

    /// A round trip has taken `stretch` times the shortest, so the rest of it was spent in queues.
    fn follow_delay(&mut self, stretch: u64) {
        self.quiet = self.quiet.map(|trips| trips.saturating_add(1));
        let ceiling = match (stretch, core::mem::take(&mut self.filled)) {
            (0..=1, true) => eighths(self.window, 16),
            (0..=2, _) => self.window,
            _ => eighths(self.window, 7),
        };
        self.ceiling = ceiling.max(self.pipeline).min(self.most);
        self.window = self.window.min(self.ceiling);
    }

    /// It doubles in each round trip until it first shrinks. After that it gains a packet in each,
    /// and more the longer all is well.
    fn grow(&mut self, packets: u32) {
        let step = self.quiet.map_or(u32::MAX, |trips| add!(trips / 8, 1));
        let earned = packets.saturating_mul(step.min(self.window));
        self.growth = self.growth.saturating_add(earned);
        while self.growth >= self.window && self.window < self.ceiling {
            (self.growth, self.window) = (sub!(self.growth, self.window), add!(self.window, 1));
        }
        self.growth = self.growth.min(self.window);
    }

    fn shrink(&mut self, to: u32, in_flight: u32) {
        let to = to.max(LEAST_WINDOW);
        if self.calm == 0 && to < self.window {
            (self.window, self.growth, self.calm, self.quiet) = (to, 0, in_flight, Some(0));
        }
    }

    /// The network has marked a packet.
    pub(super) fn congested(&mut self, in_flight: u32) {
        // A window that is not used up would shrink for a long time to no effect.
        let used = self.window.min(add!(in_flight, in_flight));
        self.shrink(eighths(used, 5), in_flight);
    }

    /// The peer is silent. It may only be slow, which the round trip is to show; but soon after a
    /// loss, the sample would measure our own wait, and so make the next one longer.
    pub(super) fn probed(&mut self) {
        if self.since_loss < WIDEST_SPACING {
            self.round_trip.stop_timing();
        }
    }

    /// RoCE networks tell of congestion by marks, so a loss now and then counts for less.
    pub(super) fn lost(&mut self, in_flight: u32) {
        self.round_trip.stop_timing();
        self.spacing = blend(self.spacing, core::mem::take(&mut self.since_loss), 2);
        let to = if self.probes && self.spacing < DENSE_LOSSES {
            eighths(self.window, 4)
        } else if self.window > self.first {
            eighths(self.window, 6)
        } else {
            eighths(self.window, 7).max(self.first / 2)
        };
        self.shrink(to, in_flight);
    }

    /// A further gap has shown, so many packets after the last, and before those were answered.
    pub(super) fn lost_after(&mut self, packets: u32, in_flight: u32) {
        self.since_loss = u64::from(packets).min(WIDEST_SPACING);
        self.lost(in_flight);
    }

    /// The responses to a read have stopped halfway.
    pub(super) fn broke_off(&mut self, in_flight: u32) {
        // A silence after each single one is the mark of a slow path, not of a full queue.
        if self.since_loss == 1 {
            self.round_trip.back_off();
        }
        self.lost(in_flight);
    }

    /// Nothing has come through for long, so the path may hold far less than it did.
    pub(super) fn timed_out(&mut self, in_flight: u32) {
        self.lost(in_flight);
        self.window = self.window.min(self.first);
    }
}
