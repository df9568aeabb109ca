// SPDX-License-Identifier: GPL-2.0

//! Each fuzz target holds its invariants on the first of its seeds.

use rgni_fuzz::TARGETS;
use rgni_sim::for_seeds;

fn smoke(name: &str) {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    for_seeds(0..100, |seed| target.run(&target.seed(seed)));
}

macro_rules! smoke_tests {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            smoke(stringify!($name));
        }
    )*};
}

smoke_tests!(codecs, controls, mads, packets, queues, handshake, frames);
