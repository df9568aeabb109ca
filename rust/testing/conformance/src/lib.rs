// SPDX-License-Identifier: GPL-2.0

//! One suite for every back end: the contract of the hal, and the transport on top of it.
//!
//! It runs on the simulator under cargo and on a verbs device under KUnit, so a
//! case never panics: it returns what failed.

#![no_std]
#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

/// Ends the case unless the condition holds.
macro_rules! check {
    ($condition:expr) => {
        if !$condition {
            return Err($crate::Failed::new(stringify!($condition)));
        }
    };
}

/// Lists functions as cases.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub(crate) fn case<F: $crate::Fixture>(index: usize) -> Option<$crate::Case<F>> {
            let names = [$(concat!(module_path!(), "::", stringify!($name))),*];
            let runs = [$($name as fn(&mut F) -> $crate::Verdict),*];
            Some($crate::Case {
                name: names.get(index)?,
                run: *runs.get(index)?,
            })
        }
    };
}

mod fixture;
mod hal_atomics;
mod hal_memory;
mod hal_pair;
mod hal_queues;
mod support;
mod transport_bulk;
mod transport_loop;
mod transport_messages;

pub use fixture::{Fixture, Layout, GUARD};
pub use support::{Failed, Verdict};

/// One test.
pub struct Case<F> {
    /// What it shows.
    pub name: &'static str,
    /// Runs it. All that it opened is closed when it returns.
    pub run: fn(&mut F) -> Verdict,
}

/// Every case.
pub fn cases<F: Fixture>() -> impl Iterator<Item = Case<F>> {
    let groups = [
        hal_queues::case::<F>,
        hal_memory::case::<F>,
        hal_atomics::case::<F>,
        transport_messages::case::<F>,
        transport_bulk::case::<F>,
    ];
    (groups.into_iter()).flat_map(|group| (0..).map_while(group))
}
