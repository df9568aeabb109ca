// SPDX-License-Identifier: GPL-2.0

//! A QP, driven as the device drives it: only when it has asked to run.

use super::host::{CheckedHost, CountedHeap, Machine};
use super::modify::Agreed;
use super::wire::{crc, transport_bytes, wrap};
use crate::Input;
use rgni_roce::envelope::{self, Opened};
use rgni_roce::packet::Header;
use rgni_roce::{Access, Arrival, Attributes, Changes, Denied, Mtu, Path, QpEngine, Transmit};
use rgni_roce::{QpInit, QpType, RemoteAddr, Sent, Sink, State};
use rgni_util::{Instant, Span};
use std::cell::{RefCell, RefMut};

/// Each half of a QP may send 64 packets in a run.
const PACKETS_IN_A_RUN: usize = 128;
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
    busy: bool,
    crowded: bool,
}

struct TxBudget<'a> {
    host: &'a CheckedHost,
    sent: &'a mut Vec<Vec<u8>>,
    mtu: Mtu,
    busy: bool,
    crowded: bool,
    was_turned_away: bool,
}

struct Measure<'a>(&'a CheckedHost, usize);

impl Sink for Measure<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<(), Denied> {
        self.1 += bytes.len();
        Ok(())
    }

    fn append_memory(
        &mut self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
    ) -> Result<(), Denied> {
        self.1 += length;
        self.0 .0.borrow().read(from, wanted, length)
    }
}

impl Transmit for TxBudget<'_> {
    fn take_turn(&mut self) -> bool {
        self.was_turned_away |= self.crowded;
        !self.crowded
    }

    fn send(
        &mut self,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut dyn Sink) -> Result<(), Denied>,
    ) -> Result<Sent, Denied> {
        let mut payload = Measure(self.host, 0);
        fill(&mut payload)?;
        assert_eq!(payload.1, length as usize, "a packet is not filled");
        assert!(length <= self.mtu.bytes(), "{length} bytes in {header:?}");
        if self.busy {
            return Ok(Sent::Busy);
        }
        let bytes = transport_bytes(header, payload.1);
        let parsed = Header::parse(bytes.as_slice().into()).expect("we sent a bad packet");
        assert_eq!(parsed.1.len(), payload.1);
        self.sent.push(wrap(path, &bytes, |_| ()));
        Ok(Sent::Gone)
    }
}

impl End {
    pub(super) fn new(init: QpInit, agreed: Agreed, hostile: bool) -> Self {
        Self {
            qp: QpEngine::new(init).expect("there is memory"),
            host: CheckedHost(RefCell::new(Machine::new(init, agreed.ipv6))),
            init,
            agreed,
            hostile,
            deadline: Instant::NEVER,
            sent: Vec::new(),
            last_id: 0,
            busy: false,
            crowded: false,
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
        call: impl FnOnce(&mut QpEngine<CountedHeap>, &CheckedHost, &mut TxBudget<'_>) -> Instant,
    ) {
        let before = self.sent.len();
        let mut tx = TxBudget {
            mtu: match self.init.qp_type {
                QpType::Ud => Mtu::MAX,
                _ => self.attributes().mtu,
            },
            host: &self.host,
            sent: &mut self.sent,
            busy: self.busy,
            crowded: self.crowded,
            was_turned_away: false,
        };
        self.deadline = call(&mut self.qp, &self.host, &mut tx);
        if tx.was_turned_away {
            self.deadline = self.deadline.min(now.after(Span(300)));
        }
        assert!(self.sent.len() - before <= PACKETS_IN_A_RUN);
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
        if !self.qp.awaits_answer(2) {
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

    pub(super) fn deliver(&mut self, packet: &[u8], now: Instant) {
        // The ICRC is as good as random, and chooses where the network device has cut the packet.
        let choice = packet.last().map_or(0, |byte| usize::from(*byte));
        let head = envelope::LONGEST_HEADERS + [0, 5, 130, 5000][choice % 4];
        let (head, rest) = packet.split_at(head.min(packet.len()));
        let (middle, tail) = rest.split_at(rest.len().saturating_sub(choice / 32));
        let (mut head, rest) = (head.to_vec(), [middle, tail]);
        let Ok(envelope) = Opened::new(&mut head, &rest, crc) else {
            return;
        };
        let Some((header, payload)) = Header::parse(envelope.transport) else {
            return;
        };
        let arrival = Arrival {
            envelope,
            vlan: None,
            header,
            payload,
        };
        let before = self.state();
        if self.qp.receive(&arrival, &self.host, now) || self.state() != before {
            self.deadline = now;
        }
        self.machine().assert_no_completion_is_owed();
    }

    pub(super) fn set_pressure(&mut self, input: &mut Input<'_>) {
        [self.busy, self.crowded] = input.flags();
        self.machine().cq_is_full = input.one_in(8);
    }

    pub(super) fn calm(&mut self) {
        (self.busy, self.crowded) = (false, false);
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
