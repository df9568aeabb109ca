// SPDX-License-Identifier: GPL-2.0

//! What the peer's latest SACK says it has, and which of the gaps between have been repaired.

use crate::extension::SACK_BLOCKS;
use crate::{Bytes, Psn};
use rgni_util::{add, must, sub};

/// From one PSN to before another.
#[derive(Clone, Copy, Default)]
pub(super) struct Stretch {
    pub(super) start: Psn,
    pub(super) end: Psn,
}

impl Stretch {
    pub(super) fn len(&self) -> u32 {
        self.end.since(self.start)
    }
}

fn later(one: Psn, other: Psn) -> Psn {
    if one.is_behind(other) {
        other
    } else {
        one
    }
}

/// Nothing but speed rests on it: a peer may drop what it has reported.
#[derive(Default)]
pub(super) struct Scoreboard {
    /// In order and apart. Without any, the rest means nothing.
    blocks: [Stretch; SACK_BLOCKS],
    len: usize,
    /// The packets in them.
    sacked: u32,
    /// The gaps before this have been repaired once, and those before `counted` reported before.
    repaired: Psn,
    counted: Psn,
    /// The gaps in here are to be repaired once more.
    again: Stretch,
    /// The gaps before its start were repaired before its end was first sent. Those that the peer
    /// still lacks once it has that packet were lost again.
    checkpoint: Option<Stretch>,
}

impl Scoreboard {
    fn blocks(&self) -> &[Stretch] {
        must!(self.blocks.get(..self.len)).unwrap_or_default()
    }

    /// The packets in flight that have left the network.
    #[inline]
    pub(super) fn sacked(&self) -> u32 {
        self.sacked
    }

    pub(super) fn clear(&mut self) {
        (self.len, self.sacked) = (0, 0);
    }

    /// The peer has answered all before `due`.
    #[inline]
    pub(super) fn advance(&mut self, due: Psn) {
        while let Some(first) = self.blocks().first().filter(|it| !due.is_behind(it.start)) {
            (self.sacked, self.len) = (sub!(self.sacked, first.len()), sub!(self.len, 1));
            self.blocks.rotate_left(1);
        }
    }

    /// Takes a SACK for the packets of `flight`, up to its first block that makes no sense. Calls
    /// `lost` for each new gap, with the packets that came through before it, if that is known.
    pub(super) fn take(
        &mut self,
        sack: Bytes<'_>,
        flight: Stretch,
        mut lost: impl FnMut(Option<u32>),
    ) {
        let due = flight.start;
        if self.len == 0 {
            (self.repaired, self.counted, self.checkpoint) = (due, due, None);
            self.again = Stretch {
                start: due,
                end: due,
            };
        }
        self.clear();
        let (mut before, mut least) = (None, 1);
        for (index, block) in self.blocks.iter_mut().enumerate() {
            let mut bytes = [0; 4];
            if sack.copy_to(index << 2, &mut bytes).is_none() {
                break;
            }
            let word = u32::from_be_bytes(bytes);
            let (start, end) = (word >> 16, (word & 0xffff).min(flight.len()));
            if start < least || end <= start {
                break;
            }
            *block = Stretch {
                start: due.plus(start),
                end: due.plus(end),
            };
            if self.counted.is_behind(block.start) {
                lost(before);
            }
            self.counted = later(self.counted, block.end);
            (self.len, self.sacked) = (add!(index, 1), add!(self.sacked, block.len()));
            (before, least) = (Some(block.len()), end);
        }
        let passed = |checkpoint: &Stretch| checkpoint.end.is_behind(self.counted);
        if let Some(checkpoint) = self.checkpoint.filter(passed) {
            self.checkpoint = None;
            self.again = Stretch {
                start: due,
                end: checkpoint.start,
            };
        }
    }

    /// What is left of the first gap that reaches beyond `from`.
    fn gap_from(&self, due: Psn, from: Psn) -> Option<Stretch> {
        let mut start = later(due, from);
        for block in self.blocks() {
            if start.is_behind(block.start) {
                let end = block.start;
                return Some(Stretch { start, end });
            }
            start = later(start, block.end);
        }
        None
    }

    /// The next packets to repair.
    #[inline]
    pub(super) fn next(&self, due: Psn) -> Option<Stretch> {
        (self.len != 0).then_some(())?;
        let again = self.gap_from(due, self.again.start);
        again
            .filter(|gap| gap.start.is_behind(self.again.end))
            .or_else(|| self.gap_from(due, self.repaired))
    }

    /// The packets that `next` gave have been sent up to `end`, and `unsent` never has.
    pub(super) fn note_repair(&mut self, end: Psn, unsent: Psn) {
        self.again.start = later(self.again.start, end);
        self.repaired = later(self.repaired, end);
        let start = self.repaired;
        match &mut self.checkpoint {
            Some(checkpoint) if checkpoint.end != unsent => {}
            checkpoint => *checkpoint = Some(Stretch { start, end: unsent }),
        }
    }
}
