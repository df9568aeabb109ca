// SPDX-License-Identifier: GPL-2.0

//! A transport with two peers: a rogue that the input steers, and an honest one that must be
//! served.

mod datagrams;
mod frames;
mod node;
mod owner;
mod rogue;
mod scene;

use crate::Input;
use rgni_util::Span;
use scene::Scene;

const STEPS: usize = 64;

/// The rogue sends any datagrams.
pub(crate) fn handshake(input: &mut Input<'_>) {
    play(input, |scene, input| match input.below(16) {
        0..=7 => datagrams::forge(scene, input),
        8 => datagrams::connect(scene, input),
        9 => frames::forge(scene, input),
        10 | 11 => owner::send(scene, input),
        12 | 13 => owner::disturb(scene, input),
        _ => wait(scene, input),
    });
}

/// The rogue connects by the rules, and sends any frames.
pub(crate) fn frames(input: &mut Input<'_>) {
    play(input, |scene, input| match input.below(16) {
        _ if !scene.has_conn_to_rogue() && !input.one_in(4) => datagrams::connect(scene, input),
        0..=8 => frames::forge(scene, input),
        9..=12 => owner::send(scene, input),
        13 => owner::disturb(scene, input),
        14 => owner::answer(scene, input),
        _ => wait(scene, input),
    });
}

fn wait(scene: &mut Scene, input: &mut Input<'_>) {
    scene.run(Span::millis(
        input.pick(&[2, 15, 60, 60, 600, 600, 3300, 21_000]),
    ));
}

fn play(input: &mut Input<'_>, step: fn(&mut Scene, &mut Input<'_>)) {
    let (mut scene, patient) = (Scene::new(input), input.one_in(4));
    for _ in 0..STEPS {
        if input.is_empty() {
            break;
        }
        step(&mut scene, input);
        // With no pause, the next step meets this one in flight.
        scene.run(Span(input.pick(&[400, 400, 400, 60, 0])));
    }
    if patient {
        scene.outwait_rogue();
    }
    scene.finish();
}
