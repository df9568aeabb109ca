// SPDX-License-Identifier: GPL-2.0

//! The stretches that the responder has kept behind a gap, for its SACKs.

use crate::cursor::put;
use crate::extension::SACK_BLOCKS;
use crate::position::Position;
use crate::Psn;
use rgni_util::{add, must, sub};

/// In order and apart, each as its start and its end. Those for which there is no room are
/// forgotten, so the peer sends them again.
#[derive(Default)]
pub(super) struct Blocks {
    blocks: [(Position, Position); SACK_BLOCKS],
    len: usize,
}

impl Blocks {
    fn all(&self) -> &[(Position, Position)] {
        must!(self.blocks.get(..self.len)).unwrap_or_default()
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    /// Puts one block, or none, in the place of those from `first` to before `end`.
    fn replace(&mut self, first: usize, end: usize, block: Option<(Position, Position)>) {
        let (old, len) = (self.blocks, self.len);
        let (before, after) = (old.iter().take(first), old.iter().take(len).skip(end));
        self.len = 0;
        for (to, from) in self
            .blocks
            .iter_mut()
            .zip(before.chain(&block).chain(after))
        {
            (*to, self.len) = (*from, add!(self.len, 1));
        }
    }

    /// Returns whether it shows a new gap.
    pub(super) fn add(&mut self, mut start: Position, mut end: Position) -> bool {
        let latest = self
            .len
            .checked_sub(1)
            .and_then(|at| self.blocks.get_mut(at));
        if let Some(latest) = latest.filter(|latest| latest.1 == start) {
            latest.1 = end;
            return false;
        }
        let all = self.all();
        let first = all.partition_point(|block| block.1.is_behind(start));
        let after = all.partition_point(|block| !end.is_behind(block.0));
        for block in all.get(first..after).unwrap_or_default() {
            start = if block.0.is_behind(start) {
                block.0
            } else {
                start
            };
            end = if end.is_behind(block.1) { block.1 } else { end };
        }
        let is_new = first == self.len && first < SACK_BLOCKS;
        self.replace(first, after.max(first), Some((start, end)));
        is_new
    }

    /// Forgets those that have been executed.
    pub(super) fn advance(&mut self, due: Position) {
        let passed = self.all().partition_point(|block| !due.is_behind(block.0));
        if passed != 0 {
            self.replace(0, passed, None);
        }
    }

    /// Writes the whole packets in each, as distances from `due`. Empty if there are none.
    pub(super) fn emit<'a>(&self, due: Psn, to: &'a mut [u8; 4 * SACK_BLOCKS]) -> &'a [u8] {
        let distance = |psn: Psn| u16::try_from(psn.since(due)).unwrap_or(u16::MAX);
        let mut room = to.as_mut_slice();
        for (start, end) in self.all() {
            let (start, end) = (distance(start.round_up()), distance(end.psn));
            if start < end {
                must!(put(&mut room, start.to_be_bytes()).and(put(&mut room, end.to_be_bytes())));
            }
        }
        let unused = room.len();
        must!(to.get(..sub!(to.len(), unused))).unwrap_or_default()
    }
}
