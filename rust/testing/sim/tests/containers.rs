// SPDX-License-Identifier: GPL-2.0

//! The engines' containers against models from std, while allocations fail.

use rgni_sim::host::{self, Trigger};
use rgni_sim::{for_seeds, Dice, Sim};
use rgni_util::{Error, Id, Index, Instant, List, ListItem, ListNode, Random, Unaccepted};
use rgni_util::{Slab, Span, Timers};
use std::collections::{BTreeMap, VecDeque};

const STEPS: u32 = 1000;

fn with_shortages(mut test: impl FnMut(&mut Random)) {
    for_seeds(0..20, |seed| {
        host::fail_allocations(Trigger::Percent(30));
        test(&mut Random::new(seed));
        assert_eq!(host::memory().bytes, 0);
    });
    assert!(host::memory().failures > 0);
}

#[test]
fn a_slab_is_a_map_whose_keys_never_return() {
    with_shortages(|random| {
        let limit = random.within(1..=40);
        let mut slab = Slab::<Sim, u32>::new(limit);
        let mut model = BTreeMap::new();
        let mut ids = vec![Id::from_bits(u64::MAX)];
        for step in 0..STEPS {
            if random.chance(50) {
                match slab.insert(step) {
                    Ok(id) => {
                        assert!(!ids.contains(&id) && id.slot() < limit as usize);
                        assert_eq!(Id::from_bits(id.to_bits()), id);
                        ids.push(id);
                        model.insert(id, step);
                    }
                    Err(Unaccepted(error, value)) => {
                        assert_eq!(value, step);
                        assert_eq!(error == Error::NoResource, slab.len() == limit);
                    }
                }
            } else {
                let id = random.pick(&ids[ids.len().saturating_sub(40)..]);
                assert_eq!(slab.get(id), model.get(&id));
                assert_eq!(slab.get_mut(id), model.get_mut(&id));
                assert_eq!(slab.remove(id), model.remove(&id));
            }
            let mut cursor = 0;
            let found: Vec<Id> = std::iter::from_fn(|| slab.advance(&mut cursor)).collect();
            assert!(
                found.len() == model.len()
                    && found.windows(2).all(|it| it[0].slot() < it[1].slot())
            );
            assert!(slab.values().eq(found.iter().map(|id| &model[id])));
            assert_eq!(slab.len() as usize, model.len());
        }
    });
}

#[test]
fn reserved_insertions_succeed() {
    let mut slab = Slab::<Sim, u32>::new(10);
    let first = slab.insert(0).unwrap();
    slab.insert(1).unwrap();
    slab.remove(first);
    assert_eq!(slab.reserve(10), Err(Error::NoResource));
    slab.reserve(9).unwrap();
    host::fail_allocations(Trigger::Always);
    assert!((0..9).all(|value| slab.insert(value).is_ok()));
}

#[derive(Default)]
struct Member(ListNode);

impl ListItem for Member {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.0
    }
}

#[test]
fn a_list_is_a_queue_without_repeats() {
    for_seeds(0..20, |seed| {
        let mut random = Random::new(seed);
        let mut slab = Slab::<Sim, Member>::new(12);
        let ids: Vec<Id> = std::iter::from_fn(|| slab.insert(Member::default()).ok()).collect();
        let gone = ids[0];
        slab.remove(gone);
        let (mut list, mut model) = (List::<0>::default(), VecDeque::new());
        for _ in 0..STEPS {
            let id = random.pick(&ids);
            match random.below(4) {
                0 => assert_eq!(list.pop(&mut slab), model.pop_front()),
                1 => {
                    list.remove(&mut slab, id);
                    model.retain(|member| *member != id);
                }
                _ if id == gone => {}
                _ => {
                    list.push(&mut slab, id);
                    model.extend((!model.contains(&id)).then_some(id));
                }
            }
            let found = std::iter::successors(list.first(), |id| list.next(&mut slab, *id));
            assert!(found.eq(model.iter().copied()));
            assert_eq!(list.len() as usize, model.len());
        }
    });
}

#[test]
#[should_panic(expected = "internal error at rust/common/util/src/list.rs")]
fn listing_a_value_that_is_gone_fails_the_run() {
    let mut slab = Slab::<Sim, Member>::new(1);
    let id = slab.insert(Member::default()).unwrap();
    slab.remove(id);
    List::<0>::default().push(&mut slab, id);
}

#[test]
#[should_panic(expected = "internal error at rust/common/util/src/timers.rs")]
fn setting_a_timer_that_is_gone_fails_the_run() {
    Timers::<Sim>::default().set(Id::from_bits(0), Instant(0));
}

#[test]
#[should_panic(expected = "underflow")]
fn a_count_that_goes_below_zero_fails_the_run() {
    rgni_util::sub!(std::hint::black_box(0u32), 1);
}

#[test]
fn an_index_is_a_map() {
    with_shortages(|random| {
        let (mut index, mut model) = (Index::<Sim>::default(), BTreeMap::new());
        let keys: Vec<u32> = (0..30).chain([1 << 31, u32::MAX]).collect();
        for step in 0..STEPS {
            let (key, id) = (random.pick(&keys), Id::from_bits(step.into()));
            if random.chance(40) {
                index.remove(key);
                model.remove(&key);
            } else if index.insert(key, id).is_ok() {
                model.insert(key, id);
            }
            for key in &keys {
                assert_eq!(index.get(*key), model.get(key).copied());
            }
        }
    });
}

#[test]
fn timers_fire_in_order() {
    with_shortages(|random| {
        let (mut timers, mut model) = (Timers::<Sim>::default(), BTreeMap::<Id, Instant>::new());
        for _ in 0..STEPS {
            let id = Id::from_bits((random.below(2) << 32) | random.below(20));
            let when = Instant(random.below(100));
            let slot_is_free = model.keys().all(|other| other.slot() != id.slot());
            match random.below(5) {
                0 if slot_is_free => {
                    model.extend(timers.add(id).ok().map(|()| (id, Instant::NEVER)));
                }
                1 => {
                    timers.remove(id);
                    model.remove(&id);
                }
                2 | 3 if !model.contains_key(&id) => {}
                2 => {
                    timers.set(id, when);
                    model.entry(id).and_modify(|due| *due = when);
                }
                3 => {
                    timers.hasten(id, when);
                    model.entry(id).and_modify(|due| *due = when.min(*due));
                }
                _ => {
                    let next = Some(timers.next()).filter(|next| *next <= when);
                    let fired = timers.expire(when);
                    assert_eq!(fired.and_then(|id| model.insert(id, Instant::NEVER)), next);
                }
            }
            let next = model.values().min().copied();
            assert_eq!(timers.next(), next.unwrap_or(Instant::NEVER));
        }
    });
}

#[test]
fn time_saturates() {
    assert_eq!(Instant(5).after(Span::secs(u64::MAX)), Instant::NEVER);
    assert_eq!(Instant(5).since(Instant(6)), Span::ZERO);
    assert_eq!(Span::millis(u64::MAX).plus(Span(1)), Span(u64::MAX));
}
