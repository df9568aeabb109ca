// SPDX-License-Identifier: GPL-2.0

//! What a requester remembers of the packets that it repeats out of turn.

use super::scoreboard::Scoreboard;
use crate::Psn;
use rgni_util::Instant;

/// Packets that are sent again out of turn.
#[derive(Clone, Copy)]
pub(super) struct Repair {
    pub(super) next: Psn,
    pub(super) end: Psn,
    pub(super) packets: u32,
}

#[derive(Default)]
pub(super) struct Recovery {
    /// The latest, until the peer has answered beyond it.
    pub(super) repair: Option<Repair>,
    /// A NAK caused it, so the peer had seen a later packet.
    pub(super) reported: bool,
    pub(super) distrust: u8,
    pub(super) probe_at: Option<Instant>,
    pub(super) probes: u8,
    /// The newest packet is to be sent again too, so that a lost tail draws a NAK.
    pub(super) owes_tail: bool,
    pub(super) scoreboard: Scoreboard,
}

impl Recovery {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.probe_at
    }

    /// All is sent again anyway.
    pub(super) fn cancel(&mut self) {
        (self.repair, self.owes_tail) = (None, false);
        self.scoreboard.clear();
    }

    /// The peer has answered all before `due`.
    pub(super) fn advance(&mut self, due: Psn) {
        (self.probes, self.probe_at) = (0, None);
        self.scoreboard.advance(due);
        self.repair = self.repair.filter(|repair| !repair.end.is_behind(due));
        if let Some(repair) = self
            .repair
            .as_mut()
            .filter(|repair| repair.next.is_behind(due))
        {
            repair.next = due;
        }
    }
}
