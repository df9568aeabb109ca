// SPDX-License-Identifier: GPL-2.0

//! What a process puts in its queues.

use super::end::End;
use super::host::{Posted, AH, ALL_RIGHTS, BASE, KEY, MR, QKEY, ROOM};
use super::host::{MW_KEY, PRIVATE_KEY, READ_ONLY_KEY};
use crate::Input;
use rgni_roce::{abi, Atomic, Bind, Destination, Extra, MrRange, Operation, RemoteAddr, Request};
use rgni_roce::{QpType, Sge, State};
use rgni_util::Instant;

pub(super) fn any_length(input: &mut Input<'_>) -> u32 {
    let usual = input.pick(&[8, 8, 0, 100, 256, 257, 512, 700, 1500, 4096, 5000, MR / 2]);
    input.near(usual) as u32
}

pub(super) fn any_remote(input: &mut Input<'_>) -> RemoteAddr {
    let (key, offset) = match input.below(32) {
        31 => (READ_ONLY_KEY, 0),
        30 => (PRIVATE_KEY, 0),
        29 => (KEY, MR - 256),
        26..=28 => (MW_KEY, 0),
        _ => (KEY, 64),
    };
    let address = input.near(BASE + u64::from(offset));
    RemoteAddr { address, key }
}

/// No two requests in a row share an address, so that the host can tell whose memory is touched.
fn any_sges(input: &mut Input<'_>, id: u64) -> Vec<Sge> {
    let sge = |input: &mut Input<'_>| {
        let RemoteAddr { address, key } = any_remote(input);
        Sge {
            address: address.wrapping_add(id % 16 * 1024),
            length: any_length(input),
            key,
        }
    };
    let count = input.pick(&[1, 1, 1, 1, 1, 0, 2, 3]);
    Vec::from_iter((0..count).map(|_| sge(input)))
}

fn any_operation(input: &mut Input<'_>, qp_type: QpType) -> Operation {
    let there = any_remote(input);
    let range = MrRange {
        key: input.near(MW_KEY) as u32,
        access: ALL_RIGHTS,
        start: BASE,
        length: MR.into(),
    };
    let suitable = match qp_type {
        QpType::Ud => 3,
        QpType::Uc => 9,
        QpType::Rc => 20,
    };
    let choices = if input.one_in(16) { 20 } else { suitable };
    match input.below(choices) {
        0 | 1 => Operation::Send(Extra::None),
        2 => Operation::Send(Extra::Immediate([1; 4])),
        3 | 4 => Operation::Write(there, None),
        5 => Operation::Write(there, Some([2; 4])),
        6 => Operation::Invalidate(range.key),
        7 => Operation::Bind(Bind {
            mw: MW_KEY,
            mr: KEY,
            range,
        }),
        8 => Operation::Register(range),
        9 => Operation::Send(Extra::Invalidate(range.key)),
        10 => Operation::ReadAndInvalidate(there),
        11 => Operation::Atomic(there, Atomic::FetchAdd(1)),
        12 => {
            let (compare, swap) = (input.below(2) as u64, 1);
            Operation::Atomic(there, Atomic::CompareSwap { compare, swap })
        }
        13 => Operation::AtomicWrite(there),
        14 => Operation::Flush {
            remote: there,
            length: any_length(input),
            selector: input.pick(&[1, 2, 0x11, 0x20]),
        },
        _ => Operation::Read(there),
    }
}

pub(super) fn post_send(input: &mut Input<'_>, end: &mut End) {
    end.last_id += 1;
    let [unsignalled, solicited, a, b, c, d, e] = input.flags();
    let request = Request {
        id: end.last_id,
        operation: any_operation(input, end.init.qp_type),
        destination: Destination {
            ah: input.near(AH) as u32,
            qp: end.init.number ^ 1,
            qkey: input.pick(&[QKEY, QKEY, 1 << 31, 0]),
        },
        fence: a && b,
        signalled: !unsignalled,
        solicited,
        inline: c && d && e,
    };
    let sges = any_sges(input, request.id);
    push_send(input, end, request, sges);
}

pub(super) fn post_plain_send(end: &mut End) {
    end.last_id += 1;
    let request = Request {
        id: end.last_id,
        operation: Operation::Send(Extra::None),
        destination: Destination::default(),
        fence: false,
        signalled: true,
        solicited: false,
        inline: false,
    };
    push_send(&mut Input::new(&[]), end, request, Vec::new());
}

fn push_send(input: &mut Input<'_>, end: &mut End, request: Request, sges: Vec<Sge>) {
    let (mut slot, mut machine) = ([0; abi::SEND_HEADER + ROOM], end.machine());
    abi::encode_send(&mut slot, &request, sges.iter().copied()).expect("they fit");
    if request.inline {
        // A length that does not fit stays in the slot all the same.
        abi::inline_room(&mut slot, input.below(ROOM + 4) as u32);
    }
    if end.init.privileged {
        abi::encode_path(&mut slot, &machine.path()).expect("it fits");
    }
    if end.hostile && input.one_in(8) {
        input.spoil(&mut slot);
        machine.scribbled = true;
    }
    if machine.sends.push(&slot) {
        machine.posted_sends.push_back(Posted {
            id: request.id,
            sges,
            signalled: request.signalled || end.init.signal_all,
            is_sink: !request.operation.is_push(),
        });
    }
}

fn push_receive(end: &mut End, sges: Vec<Sge>) {
    end.last_id += 1;
    if end.state() == State::Error {
        end.deadline = Instant(0);
    }
    let (mut slot, mut machine) = ([0; abi::RECEIVE_HEADER + ROOM], end.machine());
    abi::encode_receive(&mut slot, end.last_id, sges.iter().copied()).expect("they fit");
    if machine.receives.push(&slot) {
        machine.posted_receives.push_back(Posted {
            id: end.last_id,
            sges,
            signalled: true,
            is_sink: true,
        });
    }
}

pub(super) fn post_plain_receive(end: &mut End) {
    let (address, length, key) = (BASE + u64::from(MR / 4), MR / 4 * 3, KEY);
    push_receive(
        end,
        vec![Sge {
            address,
            length,
            key,
        }],
    );
}

pub(super) fn post_receive(input: &mut Input<'_>, end: &mut End) {
    match input.below(8) {
        0..=4 => post_plain_receive(end),
        5 => (0..70).for_each(|_| post_plain_receive(end)),
        _ => push_receive(end, any_sges(input, end.last_id)),
    }
}

pub(super) fn keep_a_receive_posted(end: &mut End) {
    if end.state() != State::Error && end.machine().receives.waiting() == 0 {
        post_plain_receive(end);
    }
}

/// Changes a slot, begun or not, or moves the producer's index either way.
pub(super) fn scribble(input: &mut Input<'_>, end: &mut End) {
    let [receives, index] = input.flags();
    let machine = &mut *end.machine();
    machine.scribbled = true;
    let ring = if receives {
        &mut machine.receives
    } else {
        &mut machine.sends
    };
    match index {
        true => ring.produced = ring.produced.wrapping_add(input.byte() as i8 as usize),
        false => {
            let place = ring.consumed.wrapping_add(input.below(4));
            input.spoil(ring.at(place));
        }
    }
}
