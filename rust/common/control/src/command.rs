// SPDX-License-Identifier: GPL-2.0

//! `/proc/rgni/control`.

use crate::text::{integer, keyword};

const VERBS: &[&str] = &["quiesce", "resume", "reset", "reset-interface", "clear"];

/// What the operator wants of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeCommand<'a> {
    /// Pause for at most so many seconds, or else for as long as is allowed.
    Quiesce(Option<u32>),
    /// End the pause.
    Resume,
    /// Rebuild the verbs objects of all interfaces.
    Reset,
    /// The same for those with this name.
    ResetInterface(&'a str),
    /// Set the counters to zero.
    Clear,
}

impl<'a> NodeCommand<'a> {
    /// Reads a whole line.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let command = match (keyword(words.next()?, VERBS)?, words.next()) {
            ("quiesce", None) => Self::Quiesce(None),
            ("quiesce", Some(seconds)) => Self::Quiesce(Some(integer(seconds)?)),
            ("resume", None) => Self::Resume,
            ("reset", None) => Self::Reset,
            ("reset-interface", Some(name)) => Self::ResetInterface(name),
            ("clear", None) => Self::Clear,
            _ => return None,
        };
        words.next().is_none().then_some(command)
    }
}
