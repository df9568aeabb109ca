// SPDX-License-Identifier: GPL-2.0

//! What the owners of the real transports do meanwhile, and the trouble that the victim has.

use super::node::{self, HONEST, ROGUE, VICTIM};
use super::scene::Scene;
use crate::Input;
use rgni_atomic::{Atomic, Cell, Op, Type};
use rgni_sim::host::{self, Trigger};
use rgni_sim::Shape;
use rgni_transport::{
    AtomicRequest, BulkOp, Checksum, HoldLimits, PeerAction, SendOptions, SpareRails, Transport,
    TransportSettings,
};
use rgni_util::{Fault, Span};

pub(super) fn any_settings(input: &mut Input<'_>) -> TransportSettings {
    use Checksum::*;
    let [reverse_put, reverse_get, reconnect_when_idle, wait_for_peer] = input.flags();
    TransportSettings {
        reverse_put,
        reverse_get,
        reconnect_when_idle,
        wait_for_peer,
        credits: input.pick(&[32, 0, 4, 256]),
        checksum: input.pick(&[Off, Headers, Immediate, Bulk]),
        bulk_rate: input.pick(&[0, 0, 0, 400_000]),
        bulk_periods: 50,
        timeout: node::TIMEOUT.plus(Span::secs(input.below(2) as u64)),
        ..node::settings()
    }
}

pub(super) fn any_length(input: &mut Input<'_>) -> u32 {
    input.pick(&[100, 100, 8, 0, 2048, 2049, 9000, 20_000])
}

fn any_shape(input: &mut Input<'_>) -> Shape {
    let [unaligned, gaps, a, b] = input.flags();
    Shape {
        offset: if unaligned { 4090 } else { 0 },
        gap: if gaps { 100 } else { 0 },
        on_device: a && b,
        ..Shape::default()
    }
}

pub(super) fn any_cell(input: &mut Input<'_>) -> Cell {
    let (op, target) = match input.one_in(2) {
        true => (input.pick(Op::ALL), input.pick(Type::ALL)),
        false => (Op::Sum, Type::U64),
    };
    let fetch = !input.one_in(3);
    Cell { op, target, fetch }
}

fn post_atomics(scene: &mut Scene, input: &mut Input<'_>, count: usize) {
    let (cell, offset) = (any_cell(input), input.pick(&[0, 0, 0, 4, 8, 512]));
    let Ok(atomic) = Atomic::new(cell, offset, [input.near(1u8), 0]) else {
        return;
    };
    let request = AtomicRequest {
        peer: ROGUE,
        atomic,
        fence: input.one_in(6),
        fail_fast: input.one_in(8),
    };
    (0..count).for_each(|_| scene.victim.post_atomic(&request));
}

pub(super) fn send(scene: &mut Scene, input: &mut Input<'_>) {
    let [get, confirm, bulk, impatient] = input.flags();
    let (verb, shape) = (
        if get { BulkOp::Get } else { BulkOp::Put },
        any_shape(input),
    );
    let (count, len) = match input.below(16) {
        15 => (70, 8),
        14 => (10, input.pick(&[2048, 2048, 20_000])),
        13 => (3, any_length(input)),
        _ => (1, any_length(input)),
    };
    let (from, to) = match input.below(16) {
        0..=7 => (&mut scene.victim, ROGUE),
        8 => (&mut scene.victim, HONEST),
        9 => (&mut scene.victim, VICTIM),
        10 | 11 => (&mut scene.honest, VICTIM),
        _ => return post_atomics(scene, input, count),
    };
    let fail_fast = SpareRails {
        local: impatient && to == ROGUE && !get,
        remote: impatient && to == ROGUE && !bulk,
    };
    let options = SendOptions {
        bulk,
        fail_fast,
        confirm,
    };
    (0..count).for_each(|_| from.send(to, verb, len, shape, options));
}

/// Holds the rogue's requests or frames back, or deals with those that were held.
pub(super) fn answer(scene: &mut Scene, input: &mut Input<'_>) {
    let victim = &mut scene.victim;
    victim.shape = any_shape(input);
    let held = victim
        .tickets
        .as_mut()
        .and_then(|tickets| input.draw(tickets));
    match (input.below(8), held) {
        (0..=4, Some((ticket, len))) => {
            victim.accept(ticket, input.pick(&[len, len / 2, 0, len + 1]))
        }
        (_, Some((ticket, _))) => victim.call(|transport, now| transport.refuse(ticket, now)),
        (3, None) => {
            let (limit, spare) = (input.pick(&[1, 0, 4]), input.pick(&[0, 8, u32::MAX]));
            victim.hold_limits = Some(HoldLimits { limit, spare });
        }
        (0..=2, None) => drop(victim.tickets.get_or_insert_with(Vec::new)),
        (4, None) => drop(victim.hoard.get_or_insert_with(Vec::new)),
        (5, None) => victim.tickets = None,
        (_, None) => victim.release_hoard(),
    }
}

fn may_fail_messages(point: Fault, trigger: Trigger) -> bool {
    use Fault::*;
    if matches!(point, DatagramSend | DatagramReceive) {
        // Requests are repeated about once a second, so this many can outlast the time-out.
        return matches!(trigger, Trigger::Burst { times: 16.., .. });
    }
    matches!(
        point,
        SpoilVersion
            | SpoilDestination
            | SpoilBulk
            | SessionTimeout
            | TransferTimeout
            | WithholdKeepalive
    )
}

pub(super) fn disturb(scene: &mut Scene, input: &mut Input<'_>) {
    let victim = &mut scene.victim;
    match input.below(16) {
        0 => scene.network.break_qps(input.pick(&[VICTIM, ROGUE])),
        1 => scene.network.fail_device(VICTIM),
        2 => victim.reset(),
        3 => {
            victim.call(|transport, now| transport.set_link(false, now));
            scene.run(Span::millis(100));
            scene
                .victim
                .call(|transport, now| transport.set_link(true, now));
        }
        4 => victim.call(|it, now| it.quiesce(Span::millis(input.pick(&[10, 4000])), now)),
        5 => victim.call(Transport::resume),
        6 => victim.call(|transport, now| transport.configure(any_settings(input), now)),
        7 => scene.network.forget_routes(VICTIM),
        8 | 9 => host::fail_allocations(input.burst()),
        10..=12 => {
            let (point, trigger) = (input.pick(Fault::ALL), input.burst());
            scene.excused |= may_fail_messages(point, trigger);
            host::arm(point, trigger);
        }
        13 => [scene.rogue.is_deaf, scene.rogue.is_restless] = input.flags(),
        _ => {
            use PeerAction::*;
            let command = input.pick(&[
                Add,
                Connect,
                Disconnect,
                Delete,
                ClearBackoff,
                MarkDown,
                MarkUp,
            ]);
            // The peer may be unknown, and memory short.
            let _ = victim.call(|transport, now| transport.control(Some(ROGUE), command, now));
        }
    }
}
