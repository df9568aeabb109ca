// SPDX-License-Identifier: GPL-2.0

//! An operation on the aligned 64-bit word round its target, which is all that verbs can reach.

use crate::{Cell, Op, Type};

/// Why an operation cannot be posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    /// The table has no such cell.
    Unsupported,
    /// The offset is no multiple of the type's size.
    Misaligned,
}

/// The target's, which decides which half of a word a 32-bit value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    /// The low half comes first.
    Little,
    /// The high half comes first.
    Big,
}

impl ByteOrder {
    /// This machine's.
    pub const NATIVE: Self = match cfg!(target_endian = "big") {
        true => Self::Big,
        false => Self::Little,
    };
}

/// What a verbs device can do to a word. Both return the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Adds this.
    FetchAdd(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// What the word must be.
        expected: u64,
        /// What it becomes.
        new: u64,
    },
}

/// A supported, aligned operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    cell: Cell,
    offset: u32,
    operands: [u64; 2],
}

/// As a `struct rgni_atomic` has it: the operation, the type, whether it fetches, the offset and
/// the operands.
impl From<&Atomic> for (u32, u32, bool, u32, [u64; 2]) {
    fn from(atomic: &Atomic) -> Self {
        let Cell { op, target, fetch } = atomic.cell;
        (
            op as u32,
            target as u32,
            fetch,
            atomic.offset,
            atomic.operands,
        )
    }
}

impl Atomic {
    /// An operation on the value `offset` bytes into the target's words.
    pub fn new(cell: Cell, offset: u32, operands: [u64; 2]) -> Result<Self, Invalid> {
        if !cell.is_supported() {
            return Err(Invalid::Unsupported);
        }
        if offset.checked_rem(cell.target.size()) != Some(0) {
            return Err(Invalid::Misaligned);
        }
        Ok(Self {
            cell,
            offset,
            operands,
        })
    }

    /// What is done.
    pub fn cell(&self) -> Cell {
        self.cell
    }

    /// Where, in bytes.
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// With what.
    pub fn operands(&self) -> [u64; 2] {
        self.operands
    }

    /// The index of the word that holds the target.
    pub fn word(&self) -> u32 {
        self.offset / 8
    }

    /// Whether it may change the target.
    pub fn writes(&self) -> bool {
        self.cell.op != Op::Read
    }

    /// The one verb that does the whole job, if there is one.
    ///
    /// A 32-bit sum has none: a carry out of the low half would reach its neighbour.
    pub fn verb(&self) -> Option<Verb> {
        let [operand, second] = self.operands;
        match (self.cell.op, self.cell.target) {
            (Op::Read, _) => Some(Verb::FetchAdd(0)),
            (Op::Sum, Type::I64 | Type::U64) => Some(Verb::FetchAdd(operand)),
            (Op::CompareSwap, Type::I64 | Type::U64 | Type::F64) => Some(Verb::CompareSwap {
                expected: second,
                new: operand,
            }),
            _ => None,
        }
    }

    fn shift(&self, order: ByteOrder) -> u32 {
        match (self.cell.target.size(), self.offset % 8, order) {
            (4, 4, ByteOrder::Little) | (4, 0, ByteOrder::Big) => 32,
            _ => 0,
        }
    }

    /// The target's value within `word`.
    pub fn value_in(&self, word: u64, order: ByteOrder) -> u64 {
        (word >> self.shift(order)) & self.cell.target.mask()
    }

    /// What `word` becomes.
    pub fn update(&self, word: u64, order: ByteOrder) -> u64 {
        let (old, [operand, second]) = (self.value_in(word, order), self.operands);
        word ^ ((old ^ self.cell.apply(old, operand, second)) << self.shift(order))
    }
}
