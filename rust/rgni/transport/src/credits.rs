// SPDX-License-Identifier: GPL-2.0

//! The credit rule of a connection.
//!
//! A credit stands for one buffer in the receiver's shared queue. Every message
//! costs one, and returns those that its sender owes. Both sides start with
//! [`MIN_WINDOW`], so their settings need not agree: a receiver adds credits for
//! a busy sender, and takes them back when the sender says that it is idle.

use rgni_util::{must, sub};
use rgni_wire::credit::CreditHeader;

/// The smallest window in which credit updates do not answer each other for ever.
pub const MIN_WINDOW: u16 = 3;

/// One connection's side of the account.
///
/// The window fits a `u16`, since only [`Credits::grow`] widens it, and that checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits {
    /// Ours to spend.
    available: u16,
    /// The peer's to spend, as far as we know.
    granted: u16,
    /// Spent by the peer, on messages that have not been released.
    held: u16,
    /// Ready to go back to the peer.
    owed: u16,
}

impl Default for Credits {
    fn default() -> Self {
        Self {
            available: MIN_WINDOW,
            granted: MIN_WINDOW,
            held: 0,
            owed: 0,
        }
    }
}

impl Credits {
    /// Credits that we can spend.
    #[inline]
    pub fn available(&self) -> u16 {
        self.available
    }

    /// The buffers that the peer may yet fill, which must be posted.
    #[inline]
    pub fn promised(&self) -> u16 {
        self.granted.wrapping_add(self.owed)
    }

    /// All the buffers set aside for the peer.
    #[inline]
    pub fn window(&self) -> u16 {
        self.promised().wrapping_add(self.held)
    }

    /// Whether a message may go. The last credit is kept for one that returns credits,
    /// or both sides could end up with none.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.available > 1 || (self.available == 1 && self.owed > 0)
    }

    /// Whether credits should go back even with nothing to carry them.
    ///
    /// An update returns at least two and costs one, so updates die out.
    #[inline]
    pub fn update_due(&self) -> bool {
        self.available > 0 && self.owed >= 2 && self.owed > self.granted
    }

    /// Pays for a message, if one may go.
    #[inline]
    pub fn spend(&mut self, idle: bool) -> Option<CreditHeader> {
        if !self.can_send() {
            return None;
        }
        let kept = if idle { MIN_WINDOW } else { u16::MAX }.min(self.available);
        let header = CreditHeader {
            returned: self.owed,
            surrendered: sub!(self.available, kept),
            idle,
            update: false,
        };
        self.available = sub!(kept, 1);
        self.granted = self.promised();
        self.owed = 0;
        Some(header)
    }

    /// Accounts for a message that arrived. `None` if the peer broke the rule.
    #[must_use]
    #[inline]
    pub fn receive(&mut self, header: CreditHeader) -> Option<()> {
        let mut next = Self {
            available: self.available.checked_add(header.returned)?,
            granted: self
                .granted
                .checked_sub(1)?
                .checked_sub(header.surrendered)?,
            held: self.held.wrapping_add(1),
            owed: self.owed,
        };
        let surplus = next.window().checked_sub(MIN_WINDOW)?;
        if header.idle {
            next.owed = next.owed.saturating_sub(surplus);
        }
        *self = next;
        Some(())
    }

    /// Accounts for a released message. Its credit lapses if the window is above `limit`.
    #[inline]
    pub fn release(&mut self, limit: u16) {
        let keep = self.window() <= limit.max(MIN_WINDOW);
        if let Some(held) = must!(self.held.checked_sub(1)) {
            self.held = held;
            self.owed = self.owed.wrapping_add(keep.into());
        }
    }

    /// How many more credits a peer that is running low could use, up to a window of `limit`.
    #[inline]
    pub fn demand(&self, limit: u16) -> u16 {
        let window = self.window();
        if self.granted > window / 2 {
            return 0;
        }
        window.min(limit.saturating_sub(window))
    }

    /// Adds credits for the peer, whose buffers are posted.
    #[inline]
    pub fn grow(&mut self, credits: u16) {
        if must!(self.window().checked_add(credits)).is_some() {
            self.owed = self.owed.wrapping_add(credits);
        }
    }
}
