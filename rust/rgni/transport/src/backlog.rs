// SPDX-License-Identifier: GPL-2.0

//! A peer's messages that the owner has taken in and cannot use yet, and when they make us
//! pause the peer.
//!
//! Keeping the peer's credits would stop its acknowledgements and its offers too, and two nodes
//! that did so to each other would never go on. A pause stops only new messages.

use rgni_util::{sub, Error, Instant, Result, Span};

/// How long two nodes that pause each other may both stand still.
const STALEMATE: Span = Span::secs(2);

/// How many of a peer's messages may be held.
#[derive(Clone, Copy, Debug, Default)]
pub struct HoldLimits {
    /// With so many, the peer pauses until half of them are released.
    pub limit: u32,
    /// So many more may come if it pauses us too, and nothing is released.
    pub spare: u32,
}

#[derive(Default)]
pub(crate) struct Backlog {
    held: u32,
    limits: HoldLimits,
    /// What stands in for the limit since a stalemate, or zero.
    stretched: u32,
    /// While the peer is paused, the frames of messages that may still be on their way.
    grace: Option<u32>,
    moved_at: Instant,
}

impl Backlog {
    pub(crate) fn held(&self) -> u32 {
        self.held
    }

    pub(crate) fn pauses_peer(&self) -> bool {
        self.grace.is_some()
    }

    /// Whether the peer has sent all that one can which obeys the pause.
    pub(crate) fn is_overrun(&self) -> bool {
        self.grace == Some(0)
    }

    /// `in_flight` is the most frames that the peer can send before it hears of a pause.
    pub(crate) fn hold(&mut self, limits: HoldLimits, in_flight: u32, now: Instant) -> Result {
        self.held = self.held.checked_add(1).ok_or(Error::NoResource)?;
        self.limits = limits;
        self.stretched = self.stretched.min(self.held.saturating_add(limits.spare));
        if !self.pauses_peer() && self.held >= limits.limit.max(self.stretched) {
            (self.grace, self.moved_at) = (Some(in_flight), now);
        }
        Ok(())
    }

    pub(crate) fn release(&mut self, now: Instant) -> Result {
        self.held = self.held.checked_sub(1).ok_or(Error::NoMatch)?;
        self.moved_at = now;
        if self.held <= self.limits.limit / 2 {
            (self.grace, self.stretched) = (None, 0);
        }
        Ok(())
    }

    /// Counts a frame that brought messages.
    pub(crate) fn took_frame(&mut self) {
        self.grace = self.grace.map(|frames| sub!(frames, 1));
    }

    /// Lets a peer that pauses us go on, if nothing has moved for long. The buffers that our held
    /// messages wait for may be full of messages to that peer, and the same may be true there.
    pub(crate) fn break_stalemate(&mut self, now: Instant) {
        let more = self.held.min(self.limits.spare);
        if self.pauses_peer() && more > 0 && self.moved_at.after(STALEMATE) <= now {
            (self.grace, self.stretched) = (None, self.held.saturating_add(more));
        }
    }
}
