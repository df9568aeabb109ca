// SPDX-License-Identifier: GPL-2.0

//! The table of operations, types and forms.

use crate::float::Format;

macro_rules! coded {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal, $text:literal;)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$doc])* $variant = $code,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The value with this number, on the wire and in the C header.
            pub fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

coded! {
    /// What is stored, given the old value, an operand and a second operand.
    Op {
        /// The smaller of the old value and the operand.
        Min = 0, "min";
        /// The larger.
        Max = 1, "max";
        /// Their sum. Integers wrap, and floats round to nearest, ties to even.
        Sum = 2, "sum";
        /// `old | operand`.
        Or = 3, "or";
        /// `old & operand`.
        And = 4, "and";
        /// `old ^ operand`.
        Xor = 5, "xor";
        /// The operand.
        Write = 6, "write";
        /// The old value.
        Read = 7, "read";
        /// The operand, if the old value has the bits of the second.
        CompareSwap = 8, "compare_swap";
        /// The operand's bits where the second has ones, and the old ones elsewhere.
        MaskedSwap = 9, "masked_swap";
        /// `(old & operand) ^ second`.
        AndXor = 10, "and_xor";
    }
}

coded! {
    /// The type of the target. Values travel as their bits, in the low end of a `u64`.
    Type {
        /// `i32`.
        I32 = 0, "i32";
        /// `u32`.
        U32 = 1, "u32";
        /// `i64`.
        I64 = 2, "i64";
        /// `u64`.
        U64 = 3, "u64";
        /// IEEE 754 binary32.
        F32 = 4, "f32";
        /// IEEE 754 binary64.
        F64 = 5, "f64";
    }
}

impl Type {
    /// Its size in bytes.
    pub fn size(self) -> u32 {
        match self {
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bits that a value has.
    pub fn mask(self) -> u64 {
        match self.size() {
            4 => u32::MAX.into(),
            _ => u64::MAX,
        }
    }

    pub(crate) fn format(self) -> Option<Format> {
        match self {
            Self::F32 => Some(Format::SINGLE),
            Self::F64 => Some(Format::DOUBLE),
            _ => None,
        }
    }
}

/// One entry of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// What is done.
    pub op: Op,
    /// To what.
    pub target: Type,
    /// The old value comes back. A read and the two swaps that compare have no other form.
    pub fetch: bool,
}

impl Cell {
    /// Whether it can be posted.
    pub fn is_supported(self) -> bool {
        match self.op {
            Op::Min | Op::Max => !matches!(self.target, Type::U32 | Type::U64),
            Op::Sum | Op::Write => true,
            Op::Or | Op::And | Op::Xor | Op::AndXor => self.target.format().is_none(),
            Op::Read | Op::CompareSwap | Op::MaskedSwap => self.fetch,
        }
    }

    /// Every supported cell.
    pub fn all() -> impl Iterator<Item = Self> {
        let pairs = (Op::ALL.iter()).flat_map(|&op| Type::ALL.iter().map(move |&it| (op, it)));
        pairs
            .flat_map(|(op, target)| [false, true].map(|fetch| Self { op, target, fetch }))
            .filter(|cell| cell.is_supported())
    }

    /// The value that replaces `old`. Bits beyond the type's width are ignored.
    pub fn apply(self, old: u64, operand: u64, second: u64) -> u64 {
        let mask = self.target.mask();
        let (old, operand, second) = (old & mask, operand & mask, second & mask);
        let format = self.target.format();
        let new = match self.op {
            Op::Min | Op::Max if self.prefers(operand, old) => operand,
            Op::Sum => format.map_or(old.wrapping_add(operand), |it| it.add(old, operand)),
            Op::Or => old | operand,
            Op::And => old & operand,
            Op::Xor => old ^ operand,
            Op::Write => operand,
            Op::CompareSwap if old == second => operand,
            Op::Min | Op::Max | Op::Read | Op::CompareSwap => old,
            Op::MaskedSwap => (old & !second) | (operand & second),
            Op::AndXor => (old & operand) ^ second,
        };
        new & mask
    }

    /// Whether a minimum or maximum takes `operand`. A number beats a NaN, and -0 is below +0.
    fn prefers(self, operand: u64, old: u64) -> bool {
        let format = self.target.format();
        let is_nan = |value| format.is_some_and(|format| format.is_nan(value));
        // Maps values to unsigned numbers in the same order.
        let sign = self.target.mask() ^ (self.target.mask() >> 1);
        let rank = |value: u64| match format {
            Some(_) if value & sign != 0 => value ^ self.target.mask(),
            _ => value ^ sign,
        };
        match (is_nan(operand), is_nan(old), self.op) {
            (true, ..) => false,
            (_, true, _) => true,
            (.., Op::Min) => rank(operand) < rank(old),
            _ => rank(operand) > rank(old),
        }
    }
}
