// SPDX-License-Identifier: GPL-2.0

//! The credit rule, with two sides that act in any order and have any settings.

use rgni_sim::{for_seeds, Dice};
use rgni_transport::credits::{Credits, MIN_WINDOW};
use rgni_util::Random;
use rgni_wire::credit::CreditHeader;
use std::collections::VecDeque;

const LIMITS: [u16; 9] = [0, 1, 3, 4, 5, 8, 33, 1000, u16::MAX];

#[derive(Clone, Default)]
struct Side {
    credits: Credits,
    limit: u16,
    /// On their way here.
    inbound: VecDeque<CreditHeader>,
    held: u16,
}

#[derive(Clone, Default)]
struct Link([Side; 2]);

impl Link {
    fn send(&mut self, from: usize, idle: bool, update: bool) -> bool {
        let header = self.0[from].credits.spend(idle);
        let header = header.map(|header| CreditHeader { update, ..header });
        self.0[1 - from].inbound.extend(header);
        header.is_some()
    }

    fn update(&mut self, from: usize) -> bool {
        let due = self.0[from].credits.update_due();
        assert!(!due || self.send(from, false, true), "no credit to update");
        due
    }

    fn receive(&mut self, at: usize, may_grow: bool) -> bool {
        let side = &mut self.0[at];
        let Some(header) = side.inbound.pop_front() else {
            return false;
        };
        assert_eq!(CreditHeader::parse(&header.emit()), Some(header));
        side.credits.receive(header).expect("an overrun");
        if header.update {
            side.credits.release(side.limit);
            return true;
        }
        side.held += 1;
        let more = side.credits.demand(side.limit);
        if may_grow && !header.idle && more > 0 {
            side.credits.grow(more);
            assert!(side.credits.window() <= side.limit);
        }
        true
    }

    fn release(&mut self, at: usize) -> bool {
        let side = &mut self.0[at];
        let any = side.held > 0;
        if any {
            side.held -= 1;
            side.credits.release(side.limit);
        }
        any
    }

    /// Does all that needs no new message, which must come to an end.
    fn rest(&mut self) {
        let mut updates = 0;
        loop {
            let mut busy = false;
            for side in 0..2 {
                while self.receive(side, true) || self.release(side) {
                    busy = true;
                }
                if self.update(side) {
                    busy = true;
                    updates += 1;
                }
            }
            assert!(updates <= 4, "updates answer each other");
            if !busy {
                return;
            }
        }
    }

    /// Whatever the sender holds or has under way has a buffer waiting.
    fn check_cover(&self, receiver: usize) {
        let (to, from) = (&self.0[receiver], &self.0[1 - receiver]);
        let spent = to.inbound.iter().map(|h| 1 + u32::from(h.surrendered));
        let returning = from.inbound.iter().map(|h| u32::from(h.returned));
        let out = u32::from(from.credits.available()) + spent.chain(returning).sum::<u32>();
        let mut copy = to.credits;
        let owed = copy.spend(false).map(|header| header.returned);
        let promised = u32::from(to.credits.promised());
        assert!(out <= promised && owed.map_or(true, |owed| out + u32::from(owed) == promised));
        assert_eq!(to.credits.window(), to.credits.promised() + to.held);
        assert!(to.credits.window() >= MIN_WINDOW);
    }
}

fn walk(seed: u64) {
    let mut random = Random::new(seed);
    let mut link = Link::default();
    link.0
        .iter_mut()
        .for_each(|s| s.limit = random.pick(&LIMITS));
    let (idleness, first_side) = (random.pick(&[0, 5, 50]), random.pick(&[10, 50]));
    for _ in 0..400 {
        let side = usize::from(random.chance(first_side));
        match random.below(50) {
            0 => link.0[side].limit = random.pick(&LIMITS),
            1..=15 => drop(link.send(side, random.chance(idleness), false)),
            16..=30 => drop(link.receive(1 - side, random.chance(80))),
            31..=43 => drop(link.release(1 - side)),
            _ => drop(link.update(1 - side)),
        }
        link.check_cover(0);
        link.check_cover(1);
        let mut rested = link.clone();
        rested.rest();
        let ready = rested.0.iter().all(|side| side.credits.can_send());
        assert!(ready, "starved: {:?}", rested.0.map(|side| side.credits));
    }
}

#[test]
fn nobody_is_overrun_or_starved_and_updates_end() {
    for_seeds(0..1500, walk);
}

#[test]
#[ignore = "long"]
fn nobody_is_overrun_or_starved_in_many_more_runs() {
    for_seeds(1500..50_000, walk);
}

#[test]
fn a_window_follows_the_load_and_the_limit() {
    let mut link = Link::default();
    let mut window_after_bursts = |limit, idle| {
        link.0[1].limit = limit;
        for _ in 0..20 {
            while link.send(0, idle, false) {}
            link.rest();
        }
        link.0[1].credits.window()
    };
    assert_eq!(window_after_bursts(32, false), 32);
    assert_eq!(window_after_bursts(8, false), 8);
    assert_eq!(window_after_bursts(8, true), MIN_WINDOW);
}

#[test]
fn a_peer_that_breaks_the_rule_changes_nothing() {
    let mut credits = Credits::default();
    let plain = CreditHeader::default();
    for (returned, surrendered) in [(u16::MAX, 0), (0, 1), (0, u16::MAX)] {
        let header = CreditHeader {
            returned,
            surrendered,
            ..plain
        };
        assert_eq!(credits.receive(header), None);
        assert_eq!(credits, Credits::default());
    }
    assert!((0..MIN_WINDOW).all(|_| credits.receive(plain).is_some()));
    assert_eq!(credits.receive(plain), None);
    assert_eq!(CreditHeader::parse(&[0; CreditHeader::SIZE - 1]), None);
}
