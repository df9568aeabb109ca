// SPDX-License-Identifier: GPL-2.0

//! A QP, driven as the device drives it: only when it has asked to run.

use super::cable::{contents, crc, Cable, Outbox};
use super::host::{CheckedHost, CountedHeap, Machine, SHORT_OF_MEMORY};
use super::modify::Agreed;
use crate::Input;
use rgni_roce::{Attributes, Changes, Intake, Mtu, QpEngine, QpInit, QpType, State};
use rgni_util::{Instant, Span};
use std::cell::{RefCell, RefMut};

/// Each half of a QP may send 256 short packets in a run. Records may take a few more frames.
const FRAMES_IN_A_RUN: usize = 700;
const RUNS_TO_FLUSH: usize = 8;

pub(super) struct End {
    qp: QpEngine<CountedHeap>,
    host: CheckedHost,
    pub(super) init: QpInit,
    pub(super) agreed: Agreed,
    pub(super) hostile: bool,
    pub(super) deadline: Instant,
    /// Packets on their way to the peer.
    pub(super) sent: Vec<Vec<u8>>,
    pub(super) last_id: u64,
    outbox: Outbox,
}

/// The ICRC is as good as random, and chooses where the network device has cut the packet.
fn cut_and_take<'a>(
    intake: &mut Intake<'a, '_, CountedHeap, CheckedHost>,
    packet: &'a [u8],
) -> bool {
    let choice = packet.last().map_or(0, |byte| usize::from(*byte));
    let (head, rest) = packet.split_at([48, 53, 178, 10_000][choice % 4].min(packet.len()));
    let (middle, tail) = rest.split_at(rest.len().saturating_sub(choice / 32));
    intake.take(head, &[middle, tail])
}

impl End {
    pub(super) fn new(init: QpInit, agreed: Agreed, hostile: bool) -> Self {
        SHORT_OF_MEMORY.set(false);
        Self {
            qp: QpEngine::new(init).expect("there is memory"),
            host: CheckedHost(RefCell::new(Machine::new(init, agreed.ipv6))),
            init,
            agreed,
            hostile,
            deadline: Instant::NEVER,
            sent: Vec::new(),
            last_id: 0,
            outbox: Outbox::default(),
        }
    }

    pub(super) fn machine(&self) -> RefMut<'_, Machine> {
        self.host.0.borrow_mut()
    }

    pub(super) fn state(&self) -> State {
        self.qp.state()
    }

    pub(super) fn attributes(&self) -> Attributes {
        self.qp.attributes()
    }

    fn with_tx(
        &mut self,
        now: Instant,
        call: impl FnOnce(
            &mut QpEngine<CountedHeap>,
            &CheckedHost,
            &mut Cable<'_, CheckedHost>,
        ) -> Instant,
    ) {
        let mtu = match self.init.qp_type {
            QpType::Ud => Mtu::MAX,
            _ => self.attributes().mtu,
        };
        self.deadline = call(
            &mut self.qp,
            &self.host,
            &mut Cable(&mut self.outbox, &self.host),
        );
        if std::mem::take(&mut self.outbox.was_turned_away) {
            self.deadline = self.deadline.min(now.after(Span(300)));
        }
        assert!(self.outbox.packets.len() <= FRAMES_IN_A_RUN);
        for packet in &self.outbox.packets {
            let fits = packet.len() <= self.outbox.egress.room + 52;
            let is_standard = |(_, payload): &(_, usize)| *payload <= mtu.bytes() as usize;
            assert!(
                contents(packet).iter().all(is_standard) || fits,
                "a frame is too long"
            );
        }
        self.sent.append(&mut self.outbox.packets);
        self.machine().assert_no_completion_is_owed();
    }

    fn run(&mut self, now: Instant) {
        let before = self.state();
        self.with_tx(now, |qp, host, link| qp.run(host, link, now));
        if self.state() != before {
            self.deadline = now;
        }
    }

    pub(super) fn run_if_due(&mut self, now: Instant) {
        if self.deadline <= now {
            self.run(now);
        }
    }

    /// The doorbell. A stream of requests is left to the answer that is due.
    pub(super) fn ring(&mut self, now: Instant) {
        if !self.state().takes_sends() {
            let mut machine = self.machine();
            machine.sends.consumed = machine.sends.produced;
            machine.posted_sends.clear();
        }
        self.qp.make_room(&self.host, now);
        if !self.qp.corks(2) {
            self.run(now);
        }
    }

    pub(super) fn repeat_last_send(&mut self, times: usize) {
        let machine = &mut *self.machine();
        if let Some(posted) = machine.posted_sends.back().cloned() {
            let slot = machine
                .sends
                .at(machine.sends.produced.wrapping_sub(1))
                .to_vec();
            let pushed = (0..times).take_while(|_| machine.sends.push(&slot)).count();
            machine.posted_sends.extend(vec![posted; pushed]);
        }
    }

    /// Does nothing if the state, for which the changes were chosen, ends first.
    pub(super) fn modify(&mut self, changes: &Changes, now: Instant) {
        let before = self.state();
        self.with_tx(now, |qp, host, link| {
            qp.settle(host, link, now);
            now
        });
        if self.state() == before && changes.are_in_range() {
            self.qp.modify(changes, &self.host);
            if changes.state == Some(State::Reset) {
                self.machine().empty_queues();
            }
            self.machine().peer_rights = self.attributes().access;
        }
        self.run(now);
    }

    /// As packets that have come together.
    pub(super) fn deliver(&mut self, packets: &[Vec<u8>], now: Instant) {
        let before = self.state();
        let mut packets = packets.iter().peekable();
        while packets.peek().is_some() {
            let mut intake = Intake::new(&mut self.qp, &self.host, Default::default(), crc, now);
            while packets
                .next_if(|packet| cut_and_take(&mut intake, packet))
                .is_some()
            {}
            self.deadline = self.deadline.min(intake.finish());
        }
        if self.state() != before {
            self.deadline = now;
        }
        self.machine().assert_no_completion_is_owed();
    }

    pub(super) fn set_pressure(&mut self, input: &mut Input<'_>) {
        let outbox = &mut self.outbox;
        [
            outbox.busy,
            outbox.full,
            outbox.crowded,
            outbox.repeats_ids,
            outbox.egress.has_uso,
        ] = input.flags();
        outbox.egress.room = input.pick(&[600, 1468, 4168, 8968, 300, 0]);
        outbox.egress.batch = input.pick(&[64, 64, 3, 1]);
        outbox.frames_left = input.one_in(4).then(|| input.below(4));
        SHORT_OF_MEMORY.set(input.one_in(4));
        self.machine().cq_is_full = input.one_in(8);
    }

    pub(super) fn calm(&mut self) {
        [self.outbox.busy, self.outbox.full, self.outbox.crowded] = [false; 3];
    }

    /// For a QP at rest. Without a time-out it may rightly wait for ever.
    pub(super) fn assert_nothing_is_stuck(&self) {
        let (attributes, machine) = (self.attributes(), self.machine());
        let patient = attributes.timeout == 0;
        if machine.scribbled || (self.init.qp_type == QpType::Rc && patient) {
            return;
        }
        assert!(!self.qp.is_draining(), "a drain never ends");
        let stuck = machine.sends.waiting() > 0 && self.state() != State::SendDrain;
        assert!(!stuck, "a request is stuck: {attributes:?}");
    }

    /// Checks that the error state flushes everything.
    pub(super) fn close(&mut self, now: Instant) {
        let error = Changes {
            state: Some(State::Error),
            ..Changes::default()
        };
        self.modify(&error, now);
        (0..RUNS_TO_FLUSH).for_each(|_| self.run_if_due(now));
        assert_eq!(self.deadline, Instant::NEVER, "a flush never ends");
        let machine = self.machine();
        let left = if self.init.uses_srq {
            machine.receives.waiting()
        } else {
            0
        };
        assert_eq!(
            (machine.sends.waiting(), machine.receives.waiting()),
            (0, left)
        );
        let lost = machine.posted_receives.len() != left && !machine.scribbled;
        assert!(!lost, "a receive ended without a completion");
    }
}
