// SPDX-License-Identifier: GPL-2.0

//! Fuzz targets over the engines. Each panics if an invariant breaks.
//!
//! Most read their input as a script of steps. Every script is valid, and most steps are nearly
//! right, so that even random bytes reach deep states.

mod codecs;
mod controls;
mod input;
mod mads;
mod roce;
mod transport;

use input::Input;
use rgni_util::Random;

/// Something to fuzz.
pub struct Target {
    /// What `scripts/fuzz` calls it.
    pub name: &'static str,
    run: fn(&mut Input<'_>),
    seed: fn(&mut Random) -> Vec<u8>,
}

/// All of them.
pub static TARGETS: [Target; 7] = [
    Target::new("codecs", codecs::run, codecs::seed),
    Target::new("controls", controls::run, controls::seed),
    Target::new("mads", mads::run, any_script),
    Target::new("packets", roce::packets, any_script),
    Target::new("queues", roce::queues, any_script),
    Target::new("handshake", transport::handshake, any_script),
    Target::new("frames", transport::frames, any_script),
];

impl Target {
    const fn new(
        name: &'static str,
        run: fn(&mut Input<'_>),
        seed: fn(&mut Random) -> Vec<u8>,
    ) -> Self {
        Self { name, run, seed }
    }

    /// Runs one input. Nothing carries over to the next.
    pub fn run(&self, input: &[u8]) {
        rgni_sim::host::calm();
        (self.run)(&mut Input::new(input));
    }

    /// An input to start from, which depends on `number` alone.
    pub fn seed(&self, number: u64) -> Vec<u8> {
        (self.seed)(&mut Random::new(number))
    }
}

fn any_script(random: &mut Random) -> Vec<u8> {
    let len = 32 + random.below(700);
    Vec::from_iter((0..len).map(|_| random.bits() as u8))
}
