// SPDX-License-Identifier: GPL-2.0

//! Packet sequence numbers.

const MASK: u32 = 0xff_ffff;

/// A 24-bit number that wraps. It has no order, only distances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// The low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// So many packets later.
    #[inline]
    pub const fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    /// The one before.
    #[inline]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// The steps from `earlier` forward to this one.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK
    }

    /// Whether it lies in the half of all numbers that precedes `other`.
    #[inline]
    pub const fn is_behind(self, other: Self) -> bool {
        self.since(other) > MASK / 2
    }
}
