// SPDX-License-Identifier: GPL-2.0

//! Bounds what an address can cost us that has only ever sent datagrams.

use super::Transport;
use rgni_hal::{Address, Hal};
use rgni_util::{Id, Instant, Span};

/// Unconfirmed peers that stay listed after their handshake failed. One may think that it
/// succeeded, and can resume that session only while we remember our id for it.
const LAPSED_LIMIT: u32 = 1024;
/// Refusals and disownments a second for unknown addresses. Each may start the look-up
/// of a route, and real peers need those too.
const ANSWER_LIMIT: u32 = 128;

/// The answers that unknown addresses may still get in this second.
#[derive(Default)]
pub(super) struct Allowance {
    left: u32,
    renewed_at: Instant,
}

impl Allowance {
    fn spend(&mut self, now: Instant) -> bool {
        if self.renewed_at <= now {
            (self.left, self.renewed_at) = (ANSWER_LIMIT, now.after(Span::secs(1)));
        }
        let granted = self.left > 0;
        self.left = self.left.saturating_sub(1);
        granted
    }
}

impl<H: Hal> Transport<H> {
    /// Whether a datagram that we turn away is worth an answer.
    pub(super) fn may_answer(&mut self, address: Address) -> bool {
        self.by_address.get(address.0).is_some() || self.allowance.spend(self.shared.now)
    }

    /// Lists the unknown sender of a request, if another handshake may start.
    pub(super) fn admit_unconfirmed(&mut self, address: Address) -> Option<Id> {
        let room = !self.shared.is_crowded(self.shared.unconfirmed);
        room.then(|| self.add_unconfirmed(address)).flatten()
    }

    fn add_unconfirmed(&mut self, address: Address) -> Option<Id> {
        if self.unconfirmed.len() >= LAPSED_LIMIT.saturating_add(self.shared.config.handshakes) {
            self.forget_oldest_unconfirmed();
        }
        let id = self.find_or_add(address).ok()?;
        self.unconfirmed.push(&mut self.peers, id);
        Some(id)
    }

    fn forget_oldest_unconfirmed(&mut self) {
        for _ in 0..self.unconfirmed.len() {
            let Some(id) = self.unconfirmed.pop(&mut self.peers) else {
                return;
            };
            if self.peers.get(id).is_some_and(|peer| peer.is_unused()) {
                return self.forget(id);
            }
            self.unconfirmed.push(&mut self.peers, id);
        }
    }

    /// Notes that the owner knows of a peer, so that no flood can push it out.
    pub(super) fn acquaint(&mut self, id: Id) {
        self.unconfirmed.remove(&mut self.peers, id);
    }
}
