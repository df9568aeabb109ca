// SPDX-License-Identifier: GPL-2.0

//! The fuzzer's bytes as a row of choices. Past their end all are zero, which is the tame choice.

use rgni_sim::host::Trigger;

pub(crate) struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// At most `len` bytes.
    pub(crate) fn take(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(len.min(self.0.len()));
        taken
    }

    pub(crate) fn rest(&mut self) -> &'a [u8] {
        self.take(usize::MAX)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub(crate) fn word(&mut self) -> u32 {
        u32::from_le_bytes(self.array())
    }

    pub(crate) fn long(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    /// For a `bound` of at most 256.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound.max(1)
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    /// Several even chances from one byte.
    pub(crate) fn flags<const N: usize>(&mut self) -> [bool; N] {
        let bits = self.byte();
        std::array::from_fn(|bit| (bits >> bit) & 1 != 0)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Takes an element out of `pool`, most often the first.
    pub(crate) fn draw<T>(&mut self, pool: &mut Vec<T>) -> Option<T> {
        let index = self.byte().saturating_sub(192).into();
        (!pool.is_empty()).then(|| pool.remove(usize::min(index, pool.len() - 1)))
    }

    /// Mostly `right`, and else a neighbour of it, a limit of some width, or anything.
    pub(crate) fn near(&mut self, right: impl Into<u64>) -> u64 {
        let right = right.into();
        match self.byte() {
            0..=243 => right,
            244 | 245 => right.wrapping_add(1),
            246 | 247 => right.wrapping_sub(1),
            248 | 249 => right.wrapping_add(self.byte() as i8 as u64),
            250 => 0,
            251 => u64::MAX,
            252 => u64::MAX >> self.below(64),
            253 | 254 => right ^ (1 << self.below(64)),
            255 => self.long(),
        }
    }

    /// Changes a few of the bytes.
    pub(crate) fn spoil(&mut self, bytes: &mut [u8]) {
        for _ in 0..=self.below(3) {
            if let Some(byte) = bytes.get_mut(self.below(bytes.len())) {
                *byte = self.byte();
            }
        }
    }

    /// A few failures in a row, soon.
    pub(crate) fn burst(&mut self) -> Trigger {
        Trigger::Burst {
            skip: self.below(6) as u32,
            times: self.pick(&[1, 1, 2, 3, 24]),
        }
    }
}
