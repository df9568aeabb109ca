// SPDX-License-Identifier: GPL-2.0

//! `rgni/faults` in debugfs.

use crate::text::{integer, keyword};

/// When an armed point fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The occasions to let pass first.
    pub skip: u64,
    /// The failures after that, at least one.
    pub times: u64,
    /// It fails on one in so many occasions, at least one.
    pub one_in: u64,
}

impl Rule {
    /// A count that never runs down.
    pub const FOREVER: u64 = u64::MAX;

    fn parse<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut rule = Self {
            skip: 0,
            times: Self::FOREVER,
            one_in: 1,
        };
        while let Some(key) = words.next() {
            let mut number = || integer(words.next()?);
            match keyword(key, &["always", "once", "times", "skip", "one_in"])? {
                "always" => rule.times = Self::FOREVER,
                "once" => rule.times = 1,
                "times" => rule.times = number()?,
                "skip" => rule.skip = number()?,
                "one_in" => rule.one_in = number()?,
                _ => return None,
            }
        }
        (rule.times != 0 && rule.one_in != 0).then_some(rule)
    }
}

/// What is to become of a fault point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FaultLine<'a> {
    /// Its name, which need not be a point's.
    pub point: &'a str,
    /// `None` is "off".
    pub rule: Option<Rule>,
}

impl<'a> FaultLine<'a> {
    /// Reads a whole line.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let point = words.next()?;
        let mut ahead = words.clone();
        let rule = match (keyword(ahead.next()?, &["off"]), ahead.next()) {
            (Some(_), None) => None,
            _ => Some(Rule::parse(words)?),
        };
        Some(Self { point, rule })
    }
}
