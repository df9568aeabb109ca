// SPDX-License-Identifier: GPL-2.0

//! Seeded randomness for tests, so that a run can be replayed.

/// The SplitMix64 generator. It is predictable, so the product uses
/// [`Platform::random`](crate::Platform::random).
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// A generator that always yields the same values for the same `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Any 64 bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A value that is never zero, which the wire uses for "none".
    pub fn nonce(&mut self) -> u64 {
        self.bits().max(1)
    }

    /// A value below `bound`, or zero if `bound` is.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.bits().checked_rem(bound).unwrap_or(0)
    }
}
