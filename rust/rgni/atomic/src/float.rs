// SPDX-License-Identifier: GPL-2.0

//! IEEE 754 addition on bits, since kernel code has no floating point.

/// The guard, round and sticky bits that a sum carries below its significand.
const EXTRA: u32 = 3;

/// A binary interchange format.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    fraction_bits: u32,
    sign: u64,
    infinity: u64,
}

impl Format {
    pub(crate) const SINGLE: Self = Self {
        fraction_bits: 23,
        sign: 1 << 31,
        infinity: 0xff << 23,
    };

    pub(crate) const DOUBLE: Self = Self {
        fraction_bits: 52,
        sign: 1 << 63,
        infinity: 0x7ff << 52,
    };

    fn magnitude(self, value: u64) -> u64 {
        value & !self.sign
    }

    pub(crate) fn is_nan(self, value: u64) -> bool {
        self.magnitude(value) > self.infinity
    }

    /// The scale and the significand of a finite value. Subnormal numbers and the smallest normal
    /// ones have scale zero, so `(scale << fraction_bits) + significand` is the magnitude again.
    fn unpack(self, value: u64) -> (u64, u64) {
        let magnitude = self.magnitude(value);
        let scale = (magnitude >> self.fraction_bits).saturating_sub(1);
        (scale, magnitude.wrapping_sub(scale << self.fraction_bits))
    }

    /// The sum, rounded to nearest with ties to even.
    pub(crate) fn add(self, one: u64, other: u64) -> u64 {
        let (large, small) = match self.magnitude(one) >= self.magnitude(other) {
            true => (one, other),
            false => (other, one),
        };
        let opposite = (large ^ small) & self.sign != 0;
        let cancels = opposite && self.magnitude(large) == self.magnitude(small);
        if self.is_nan(large) || (cancels && self.magnitude(large) == self.infinity) {
            return large | (1 << self.fraction_bits >> 1);
        }
        if cancels {
            return 0;
        }
        if self.magnitude(large) == self.infinity {
            return large;
        }

        let ((scale, large_bits), (small_scale, small_bits)) =
            (self.unpack(large), self.unpack(small));
        let aligned = shift_down(small_bits << EXTRA, scale.wrapping_sub(small_scale));
        let sum = match opposite {
            true => (large_bits << EXTRA).wrapping_sub(aligned),
            false => (large_bits << EXTRA).wrapping_add(aligned),
        };
        (large & self.sign) | self.round(scale, sum)
    }

    /// The magnitude nearest to a significand with [`EXTRA`] bits, of any length.
    fn round(self, scale: u64, sum: u64) -> u64 {
        let leading_one: u64 = 1 << self.fraction_bits << EXTRA;
        let (scale, sum) = match sum.leading_zeros().checked_sub(leading_one.leading_zeros()) {
            None => (scale.wrapping_add(1), shift_down(sum, 1)),
            Some(missing) => {
                let shift = scale.min(missing.into());
                (scale.wrapping_sub(shift), sum << shift)
            }
        };
        let (significand, rest) = (sum >> EXTRA, sum & 0b111);
        let up = rest > 0b100 || (rest == 0b100 && significand & 1 != 0);
        // A carry out of the significand goes into the exponent, as it should.
        let truncated = (scale << self.fraction_bits).wrapping_add(significand);
        truncated.wrapping_add(up.into()).min(self.infinity)
    }
}

/// Shifts right, and sets the lowest bit if anything was lost.
fn shift_down(value: u64, by: u64) -> u64 {
    let by = by.min(63);
    let kept = value >> by;
    kept | u64::from(kept << by != value)
}
