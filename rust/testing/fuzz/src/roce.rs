// SPDX-License-Identifier: GPL-2.0

//! Two RoCE QPs, with forged packets between them or a hostile process behind them.

#[allow(dead_code)]
#[path = "../../../rroce/protocol/tests/engine/cable.rs"]
mod cable;
mod end;
mod forgery;
mod host;
mod modify;
mod requests;
mod wire;

use crate::Input;
use end::End;
use rgni_roce::{Extensions, Mtu, Psn, QpInit, QpType, State, Uso};
use rgni_util::{Instant, Span};

pub(crate) use cable::{crc, seal, wrap};
pub(crate) use forgery::any_header;
pub(crate) use wire::{path, transport_bytes};

const STEPS: usize = 200;
/// Rounds in which two QPs that are left alone must come to rest.
const ROUNDS_TO_REST: usize = 20_000;

/// The processes are honest, and the wire is not.
pub(crate) fn packets(input: &mut Input<'_>) {
    play(input, false);
}

/// The processes write what they like to their queues, and change their attributes.
pub(crate) fn queues(input: &mut Input<'_>) {
    play(input, true);
}

fn play(input: &mut Input<'_>, hostile: bool) {
    let mut qps = Qps::new(input, hostile);
    for _ in 0..STEPS {
        if input.is_empty() {
            break;
        }
        qps.step(input, hostile);
    }
    qps.come_to_rest();
    qps.ends.iter_mut().for_each(|end| end.close(qps.now));
    drop(qps);
    assert_eq!(host::copies_in_use(), 0, "a kept packet has leaked");
}

struct Qps {
    ends: [End; 2],
    now: Instant,
}

fn any_init(input: &mut Input<'_>, number: u32, qp_type: QpType) -> QpInit {
    let [privileged, signal_all, uses_srq, slow, slower] = input.flags();
    QpInit {
        number,
        qp_type,
        privileged,
        signal_all,
        uses_srq,
        send_depth: input.pick(&[15, 1, 3, 255]),
        send_room: host::ROOM,
        receive_room: host::ROOM,
        window: input.pick(&[16, 4, 5, 4096]),
        window_bytes: 1 << 17,
        fast_recovery: !(slow && slower),
        extensions: Extensions(input.pick(&[7, 7, 7, 0, 1, 2, 4])),
        uso: input.pick(&[Uso::Agreed, Uso::Always, Uso::Never]),
    }
}

impl Qps {
    fn new(input: &mut Input<'_>, hostile: bool) -> Self {
        use QpType::*;
        let qp_type = input.pick(&[Rc, Rc, Rc, Rc, Uc, Ud]);
        let agreed = modify::Agreed {
            ipv6: input.one_in(4),
            mtu: Mtu::new(input.pick(&[1, 1, 1, 3, 5])).unwrap(),
            psn: Psn::new(input.pick(&[0, 0x7f_fff8, 0xff_fff8])),
        };
        let now = Instant(1);
        let ends = [2, 3].map(|number| {
            let mut end = End::new(any_init(input, number, qp_type), agreed, hostile);
            while end.state() != State::ReadyToSend {
                let changes = modify::next_state(input, &end);
                end.modify(&changes, now);
            }
            (0..input.below(8)).for_each(|_| requests::post_plain_receive(&mut end));
            end
        });
        let mut qps = Self { ends, now };
        if qp_type == Rc && !input.one_in(3) {
            qps.warm_up();
        }
        qps
    }

    /// Enough short messages and replies for the ends to agree on extensions, and to use them all.
    fn warm_up(&mut self) {
        for from in [0, 1].repeat(32) {
            requests::keep_a_receive_posted(&mut self.ends[1 - from]);
            requests::post_plain_send(&mut self.ends[from]);
            self.ends[from].ring(self.now);
            let packets = std::mem::take(&mut self.ends[from].sent);
            self.ends[1 - from].deliver(&packets, self.now);
            self.ends[1 - from].run_if_due(self.now);
        }
    }

    fn step(&mut self, input: &mut Input<'_>, hostile: bool) {
        let (choice, now) = (input.byte(), self.now);
        let [mut end, mut peer] = self.ends.each_mut();
        if choice & 0x80 != 0 {
            std::mem::swap(&mut end, &mut peer);
        }
        match choice % 32 {
            0..=5 => {
                requests::post_send(input, end);
                end.ring(now);
            }
            6 => {
                requests::post_send(input, end);
                end.repeat_last_send(input.pick(&[1, 5, 140]));
                end.ring(now);
            }
            7 | 8 => requests::post_receive(input, end),
            9..=12 => {
                let count = input.pick(&[1, 2, 3, usize::MAX]).min(end.sent.len());
                peer.deliver(end.sent.drain(..count).as_slice(), now);
            }
            13..=15 => end.run_if_due(now),
            16 | 17 => drop(input.draw(&mut end.sent)),
            18 => {
                if let Some(mut packet) = end.sent.get(input.below(end.sent.len())).cloned() {
                    wire::mark_if(input.one_in(2), &mut packet);
                    peer.deliver(&[packet], now);
                }
            }
            19 | 20 => (0..=input.below(4)).for_each(|_| _ = self.round()),
            21 | 22 => {
                self.now = now.after(Span(input.pick(&[60, 2500, 20_000, 150_000, 1_100_000])));
                self.ends
                    .iter_mut()
                    .for_each(|end| end.run_if_due(self.now));
            }
            23 => end.set_pressure(input),
            24 | 25 if hostile => requests::scribble(input, end),
            26..=29 if hostile => {
                let changes = modify::any_allowed(input, end);
                end.modify(&changes, now);
            }
            _ => {
                // It may come amid a run.
                let forged = forgery::packet(input, end, peer);
                let before = input.pick(&[0, 0, 1, 2]).min(peer.sent.len());
                let packets = Vec::from_iter(peer.sent.drain(..before).chain([forged]));
                end.deliver(&packets, now);
            }
        }
    }

    /// Delivers all that was sent, and runs the QPs when they are next due, if they ever are.
    fn round(&mut self) -> bool {
        for from in [0, 1] {
            let packets = std::mem::take(&mut self.ends[from].sent);
            self.ends[1 - from].deliver(&packets, self.now);
        }
        let due = self.ends[0].deadline.min(self.ends[1].deadline);
        if due == Instant::NEVER {
            return false;
        }
        self.now = due.max(self.now.after(Span(20)));
        self.ends
            .iter_mut()
            .for_each(|end| end.run_if_due(self.now));
        true
    }

    fn come_to_rest(&mut self) {
        self.ends.iter_mut().for_each(End::calm);
        let rests = (0..ROUNDS_TO_REST).any(|_| {
            // Else a sender may wait for a receive for ever.
            self.ends
                .iter_mut()
                .for_each(requests::keep_a_receive_posted);
            !self.round()
        });
        assert!(rests, "the pairs never come to rest");
        self.ends.iter().for_each(End::assert_nothing_is_stuck);
    }
}
