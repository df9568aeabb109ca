// SPDX-License-Identifier: GPL-2.0

//! Whether an ACK is to wait for the reply to its message.
//!
//! A wait in vain delays the peer's completion. So ACKs wait only while nearly all messages get a
//! quick reply, and only for a few times what those have taken.

use rgni_util::{add, sub, Instant, Span};

/// The longest stays below the silence after which a requester probes.
const SHORTEST_WAIT: u64 = 50;
const LONGEST_WAIT: u64 = 1000;
/// A reply in time adds one to the score, and any other takes this much. ACKs wait from here on.
const MISS: u8 = 16;
const BEST_SCORE: u8 = 4 * MISS;
/// The peer's window and its cork must not wait for an ACK.
const MOST_PACKETS: u32 = 8;

#[derive(Default)]
pub(super) struct AckDelay {
    /// When the first message ended that has had no reply.
    unreplied: Option<Instant>,
    /// The mean time to a reply, in eighths of a microsecond.
    reply_time: u64,
    score: u8,
    /// Those since the last ACK.
    packets: u32,
}

impl AckDelay {
    fn limit(&self) -> Span {
        Span(self.reply_time.clamp(SHORTEST_WAIT, LONGEST_WAIT))
    }

    /// So many packets have been executed. The peer waits for an ACK that it asks for inside a
    /// message.
    #[inline]
    pub(super) fn executed(&mut self, packets: u32, ended: bool, wants_ack: bool, now: Instant) {
        self.packets = self.packets.saturating_add(packets);
        if ended {
            self.unreplied.get_or_insert(now);
        } else if wants_ack {
            self.release();
        }
    }

    /// The next ACK is not to wait.
    pub(super) fn release(&mut self) {
        self.packets = u32::MAX;
    }

    pub(super) fn acknowledged(&mut self) {
        self.packets = 0;
    }

    /// Until when the ACK that is owed waits, if it does.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        let waits = self.score >= MISS && self.packets <= MOST_PACKETS;
        self.unreplied
            .filter(|_| waits)
            .map(|since| since.after(self.limit()))
    }

    /// The ACK has waited in vain.
    pub(super) fn missed(&mut self) {
        (self.unreplied, self.score) = (None, self.score.saturating_sub(MISS));
    }

    /// The QP has something new to send.
    #[inline]
    pub(super) fn replied(&mut self, now: Instant) {
        let Some(since) = self.unreplied.take() else {
            return;
        };
        let time = now.since(since);
        match time <= self.limit() {
            true => self.score = add!(self.score, 1).min(BEST_SCORE),
            false => self.missed(),
        }
        if time.0 <= LONGEST_WAIT {
            self.reply_time = add!(sub!(self.reply_time, self.reply_time / 8), time.0);
        }
    }
}
