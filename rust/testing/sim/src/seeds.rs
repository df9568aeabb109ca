// SPDX-License-Identifier: GPL-2.0

//! Seeded runs that can be replayed.

use rgni_util::Random;
use std::ops::{Range, RangeInclusive};

const VARIABLE: &str = "RGNI_SEED";

/// Runs `test` with each seed, or only with the one in the environment variable `RGNI_SEED`.
pub fn for_seeds(seeds: Range<u64>, mut test: impl FnMut(u64)) {
    struct Blame(u64);

    impl Drop for Blame {
        fn drop(&mut self) {
            let thread = std::thread::current();
            if std::thread::panicking() {
                let name = thread.name().unwrap_or_default();
                eprintln!(
                    "replay: {VARIABLE}={} cargo test {name} -- --include-ignored",
                    self.0
                );
            }
        }
    }

    let run = |seed| {
        let _blame = Blame(seed);
        crate::host::calm();
        test(seed);
    };
    match std::env::var(VARIABLE) {
        Ok(seed) => {
            let seed = seed.parse().expect("RGNI_SEED is not a whole number");
            (seed..=seed).for_each(run);
        }
        Err(_) => seeds.for_each(run),
    }
}

/// Random choices.
pub trait Dice {
    /// True in `percent` of a hundred calls.
    fn chance(&mut self, percent: u32) -> bool;

    /// A number in `range`.
    fn within(&mut self, range: RangeInclusive<u32>) -> u32;

    /// One of `choices`.
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;

    /// Takes any element out of `pool`.
    fn draw<T>(&mut self, pool: &mut Vec<T>) -> Option<T>;
}

impl Dice for Random {
    fn chance(&mut self, percent: u32) -> bool {
        percent > 0 && self.below(100) < percent.into()
    }

    fn within(&mut self, range: RangeInclusive<u32>) -> u32 {
        range.start() + self.below(u64::from(range.end() - range.start()) + 1) as u32
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn draw<T>(&mut self, pool: &mut Vec<T>) -> Option<T> {
        let index = self.below(pool.len() as u64) as usize;
        (!pool.is_empty()).then(|| pool.swap_remove(index))
    }
}
