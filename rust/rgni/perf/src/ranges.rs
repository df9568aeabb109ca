// SPDX-License-Identifier: GPL-2.0

//! Sets of message numbers, which are mostly consecutive.

use core::ops::Range;

use kernel::prelude::*;

/// The most runs of consecutive numbers in a set.
pub(crate) const MAX_RANGES: usize = 4096;

/// # Invariants
///
/// The ranges ascend, are not empty and do not touch.
#[derive(Default)]
pub(crate) struct Ranges(KVVec<Range<u64>>);

impl Ranges {
    pub(crate) fn as_slice(&self) -> &[Range<u64>] {
        &self.0
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// One more than the highest number.
    pub(crate) fn end(&self) -> u64 {
        self.0.last().map_or(0, |range| range.end)
    }

    /// Adds a number, and says whether it is new.
    pub(crate) fn insert(&mut self, number: u64) -> Result<bool> {
        let next = number.checked_add(1).ok_or(EOVERFLOW)?;
        let index = self.0.partition_point(|range| range.end < number);
        match &mut self.0[index..] {
            [range, ..] if range.contains(&number) => return Ok(false),
            [range, following, ..] if range.end == number && following.start == next => {
                range.end = following.end;
                self.0.remove(index + 1)?;
            }
            [range, ..] if range.end == number => range.end = next,
            [range, ..] if range.start == next => range.start = number,
            _ => {
                self.reserve()?;
                self.0.insert_within_capacity(index, number..next)?;
            }
        }
        Ok(true)
    }

    /// Adds a range that lies beyond all others.
    pub(crate) fn append(&mut self, range: Range<u64>) -> Result {
        if range.is_empty() || (!self.0.is_empty() && range.start <= self.end()) {
            return Err(EINVAL);
        }
        self.reserve()?;
        Ok(self.0.push_within_capacity(range)?)
    }

    fn reserve(&mut self) -> Result {
        if self.0.len() == MAX_RANGES {
            return Err(ENOSPC);
        }
        Ok(self.0.reserve(1, GFP_KERNEL)?)
    }

    /// How many numbers both sets have.
    pub(crate) fn shared_with(&self, other: &Self) -> u64 {
        let (mut ours, mut theirs) = (self.as_slice(), other.as_slice());
        let mut shared = 0;
        while let ([a, our_rest @ ..], [b, their_rest @ ..]) = (ours, theirs) {
            shared += a.end.min(b.end).saturating_sub(a.start.max(b.start));
            if a.end < b.end {
                ours = our_rest;
            } else {
                theirs = their_rest;
            }
        }
        shared
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_ranges)]
mod tests {
    use super::*;
    use rgni_util::Random;

    #[test]
    fn agrees_with_a_bit_mask() -> Result {
        let (mut sets, mut masks) = ([Ranges::default(), Ranges::default()], [0u64; 2]);
        let mut random = Random::new(1);
        for step in 0..600 {
            let (number, set, mask) = (random.below(64), &mut sets[step % 2], &mut masks[step % 2]);
            assert!(set.insert(number)? == (*mask & (1 << number) == 0));
            *mask |= 1 << number;
            assert!(set.count() == u64::from(mask.count_ones()));
            assert!(set.as_slice().len() as u32 == (*mask & !(*mask << 1)).count_ones());
            let shared = (masks[0] & masks[1]).count_ones();
            assert!(sets[0].shared_with(&sets[1]) == u64::from(shared));
        }
        Ok(())
    }

    #[test]
    fn is_bounded_and_ordered() -> Result {
        let mut set = Ranges::default();
        for number in 0..MAX_RANGES as u64 {
            set.insert(2 * number)?;
        }
        assert!(set.insert(1 << 40).is_err() && set.insert(u64::MAX).is_err());
        assert!(set.insert(1)?);
        assert!(set.append(5..6).is_err());
        Ok(())
    }
}
