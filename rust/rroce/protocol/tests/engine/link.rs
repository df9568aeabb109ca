// SPDX-License-Identifier: GPL-2.0

//! Two ends, and the link between them.

use crate::cable::contents;
use crate::end::{init, End};
use rgni_roce::packet::{Body, Header, Syndrome};
use rgni_roce::{Extensions, Psn, QpInit, QpType, Uso};
use rgni_sim::Dice;
use rgni_util::{Instant, Random, Span};
use std::collections::BTreeMap;

/// In percent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    pub(crate) loss: u32,
    pub(crate) repeat: u32,
    pub(crate) delay: u32,
    pub(crate) corrupt: u32,
    pub(crate) busy: u32,
    pub(crate) mark: u32,
    pub(crate) crowded: u32,
    /// Memory runs out during a run of the engine; and apart from that, the queue is full.
    pub(crate) starved: u32,
}

/// The same in both directions. The times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) latency: u64,
    /// What a packet takes at the slowest hop, and how many can wait for that.
    pub(crate) packet_time: u64,
    pub(crate) queue: u64,
}

pub(crate) struct Wire {
    pub(crate) route: Route,
    pub(crate) ends: [End; 2],
    pub(crate) faults: Faults,
    pub(crate) now: Instant,
    /// The packets and records that each end has sent, and its number of frames.
    pub(crate) log: [Vec<Header>; 2],
    pub(crate) frames: [usize; 2],
    /// Whether the path drops an IP packet.
    pub(crate) drops: fn(&[u8]) -> bool,
    /// The places among each end's frames of those that are to be lost.
    pub(crate) doomed: [Vec<usize>; 2],
    /// By their arrival, their sender, their place among its frames and their copy.
    flying: BTreeMap<(Instant, usize, usize, u32), Vec<u8>>,
    /// When each direction's queue is empty.
    drained: [Instant; 2],
    random: Random,
}

impl Wire {
    pub(crate) fn new(qp_type: QpType) -> Self {
        Self::between([1, 2].map(|number| init(number, qp_type)), Psn::new(100), 0)
    }

    /// Each end recovers fast for three seeds in four. Extensions and frame sizes vary too.
    pub(crate) fn seeded(qp_type: QpType, psn: Psn, seed: u64) -> Self {
        let init = |number| QpInit {
            fast_recovery: (seed >> (2 * number - 2)) % 4 != 0,
            extensions: Extensions([7, 7, 7, 0, 1, 2, 4][(seed / u64::from(number)) as usize % 7]),
            uso: [Uso::Agreed, Uso::Never, Uso::Always][seed as usize % 3],
            ..init(number, qp_type)
        };
        let mut wire = Self::between([1, 2].map(init), psn, seed);
        for end in &mut wire.ends {
            end.outbox.egress.room = wire.random.pick(&[300, 364, 600, 1468]);
            end.outbox.egress.batch = wire.random.pick(&[64, 64, 3, 1]);
        }
        wire
    }

    pub(crate) fn between(shapes: [QpInit; 2], psn: Psn, seed: u64) -> Self {
        Self {
            ends: shapes.map(|init| End::new(init, psn)),
            doomed: Default::default(),
            faults: Faults::default(),
            now: Instant(1),
            log: Default::default(),
            frames: [0; 2],
            drops: |_| false,
            route: Route {
                latency: 50,
                packet_time: 0,
                queue: 0,
            },
            flying: BTreeMap::new(),
            drained: Default::default(),
            random: Random::new(seed),
        }
    }

    fn launch(&mut self, from: usize, packet: Vec<u8>) {
        self.log[from].extend(contents(&packet).iter().map(|(header, _)| header));
        let (route, place) = (self.route, self.frames[from]);
        self.frames[from] += 1;
        if (self.drops)(&packet) {
            return;
        }
        let wait = self.drained[from].max(self.now).since(self.now).0;
        if self.doomed[from].contains(&place) || wait > route.queue * route.packet_time {
            return;
        }
        self.drained[from] = self.now.after(Span(wait + route.packet_time));
        let (faults, dice) = (self.faults, &mut self.random);
        let copies = u32::from(!dice.chance(faults.loss)) + u32::from(dice.chance(faults.repeat));
        for copy in 0..copies {
            let mut packet = packet.clone();
            if dice.chance(faults.corrupt) {
                *packet.last_mut().unwrap() ^= 1;
            }
            if dice.chance(faults.mark) {
                packet[1] |= 3;
            }
            let late = if dice.chance(faults.delay) {
                dice.below(500)
            } else {
                0
            };
            let arrival = self.drained[from].after(Span(route.latency + late));
            self.flying.insert((arrival, from, place, copy), packet);
        }
    }

    /// Moves on to the next thing that happens, if there is one.
    pub(crate) fn step(&mut self) -> bool {
        let arrivals = self.flying.keys().take(1).map(|flight| flight.0);
        let next = arrivals
            .chain(self.ends.iter().map(|end| end.deadline))
            .min()
            .unwrap();
        if next == Instant::NEVER {
            return false;
        }
        self.now = self.now.max(next);
        let mut arrived = [Vec::new(), Vec::new()];
        while let Some(due) = self
            .flying
            .first_entry()
            .filter(|it| it.key().0 <= self.now)
        {
            let ((_, from, ..), packet) = due.remove_entry();
            arrived[1 - from].push(packet);
        }
        for (end, packets) in self.ends.iter_mut().zip(arrived) {
            if !packets.is_empty() {
                end.deliver_all(&packets, self.now);
            }
        }
        for from in 0..2 {
            self.ends[from].outbox.busy = self.random.chance(self.faults.busy);
            self.ends[from].outbox.full = self.random.chance(self.faults.starved);
            let starved = self.random.chance(self.faults.starved);
            self.ends[from].outbox.frames_left = starved.then(|| self.random.below(4) as usize);
            let crowded = self.random.chance(self.faults.crowded);
            self.ends[from].outbox.crowded = crowded;
            let runs = self.ends[from].deadline <= self.now;
            self.ends[from].run(self.now);
            if runs && crowded {
                let deadline = &mut self.ends[from].deadline;
                *deadline = self.now.after(Span(300)).min(*deadline);
            }
            for packet in std::mem::take(&mut self.ends[from].outbox.packets) {
                self.launch(from, packet);
            }
        }
        true
    }

    pub(crate) fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "it never comes to rest");
    }

    /// rxe would lose track of a read if a plain ACK came in the middle of its response.
    pub(crate) fn assert_no_ack_within_a_read(&self) {
        for log in &self.log {
            let mut open = false;
            for header in log {
                match header.body {
                    Body::ReadResponse { place, .. } => open = !place.last,
                    Body::Acknowledge {
                        syndrome: Syndrome::Ack,
                        ..
                    } => assert!(!open, "{header:?}"),
                    _ => {}
                }
            }
        }
    }
}
