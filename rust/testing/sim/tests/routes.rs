// SPDX-License-Identifier: GPL-2.0

//! The cache of routes, and the MADs that wait in it.

use rgni_hal::Priority::{self, Low, Normal};
use rgni_hal::{Address, Destination};
use rgni_mad::routes::{
    LookupEnd, Routes, HEARD_LIFETIME, LIFETIME, MAX_LOOKUPS, MAX_LOW_LOOKUPS, MAX_MADS,
    MAX_MADS_EACH, MAX_ROUTES,
};
use rgni_mad::MadPacket;
use rgni_sim::{for_seeds, Sim};
use rgni_util::{Error, Instant, Random, Span};
use std::collections::BTreeMap;
use std::iter::from_fn;

/// A path is the address that it leads to.
type Cache = Routes<Sim, u32>;

const START: Instant = Instant(0);

fn mad(to: u32, number: u32) -> MadPacket {
    let end = |address| Destination {
        address: Address(address),
        service: 1,
    };
    MadPacket::connection(end(0), end(to), &number.to_be_bytes()).unwrap()
}

fn send(cache: &mut Cache, to: u32, number: u32, priority: Priority) {
    cache.send(&mad(to, number), priority, START).unwrap();
}

fn find_all(cache: &mut Cache, now: Instant) {
    while let Some(address) = cache.next_lookup() {
        cache.lookup_ended(address, LookupEnd::Found(address.0), now);
    }
}

fn knowing(addresses: impl IntoIterator<Item = u32>) -> Cache {
    let mut cache = Cache::default();
    for address in addresses {
        cache.path(Address(address), START).unwrap();
        find_all(&mut cache, START);
    }
    cache
}

/// The peers and numbers of the MADs that leave.
fn sent(cache: &mut Cache) -> Vec<(u32, u32)> {
    let describe = |(mad, _, path): (MadPacket, _, u32)| {
        assert_eq!(mad.datagram.to.address.0, path);
        (
            path,
            u32::from_be_bytes(mad.datagram.payload().try_into().unwrap()),
        )
    };
    from_fn(|| cache.next_mad()).map(describe).collect()
}

#[test]
fn the_latest_mad_waits_for_a_path_and_a_low_one_does_not_replace_it() {
    let mut cache = Cache::default();
    for (number, priority) in [(1, Low), (2, Normal), (3, Normal), (4, Low)] {
        send(&mut cache, 7, number, priority);
    }
    assert_eq!(sent(&mut cache), []);
    find_all(&mut cache, START);
    assert_eq!(sent(&mut cache), [(7, 3)]);
}

#[test]
fn repeats_do_not_pile_up_and_peers_take_turns() {
    let mut cache = knowing([1, 2]);
    for (to, number) in [(1, 1), (1, 1), (1, 2), (1, 1), (2, 1)] {
        send(&mut cache, to, number, Normal);
    }
    assert_eq!(sent(&mut cache), [(1, 1), (2, 1), (1, 2)]);
    (0..100).for_each(|number| send(&mut cache, 1, number, Normal));
    let latest: Vec<_> = (100 - MAX_MADS_EACH..100).map(|it| (1, it)).collect();
    assert_eq!(sent(&mut cache), latest);
}

#[test]
fn an_old_path_serves_while_it_is_renewed_but_not_for_a_low_mad() {
    let (mut cache, later) = (knowing([1]), START.after(LIFETIME));
    cache.send(&mad(1, 1), Low, later).unwrap();
    assert_eq!(
        (cache.next_lookup(), sent(&mut cache)),
        (None, vec![(1, 1)])
    );
    assert_eq!(cache.path(Address(1), later), Ok(Some(1)));
    assert_eq!(cache.next_lookup(), Some(Address(1)));
    cache.lookup_ended(Address(1), LookupEnd::NoMemory, later);
    assert_eq!(cache.peek(Address(1)), Some(1));
}

#[test]
fn low_mads_leave_room_for_normal_ones() {
    let mut cache = knowing(0..MAX_MADS);
    (MAX_MADS..2 * MAX_MADS).for_each(|to| send(&mut cache, to, 0, Low));
    assert_eq!(
        from_fn(|| cache.next_lookup()).count() as u32,
        MAX_LOW_LOOKUPS
    );
    (0..MAX_MADS).for_each(|to| send(&mut cache, to, 0, Low));
    (0..MAX_MADS / 2).for_each(|to| send(&mut cache, to, 1, Normal));
    assert_eq!(
        cache.send(&mad(0, 2), Normal, START),
        Err(Error::NoResource)
    );
}

#[test]
fn a_path_outlives_a_silent_subnet_administrator() {
    let (mut cache, peer, old) = (Cache::default(), Address(1), START.after(LIFETIME));
    for (now, end, path) in [
        (START, LookupEnd::NoRoute, None),
        (START, LookupEnd::Found(7), Some(7)),
        (old, LookupEnd::NoRoute, Some(7)),
    ] {
        cache.path(peer, now).unwrap();
        assert_eq!(cache.next_lookup(), Some(peer));
        cache.lookup_ended(peer, end, now);
        assert_eq!(cache.peek(peer), path);
    }
    for (later, asks) in [(LIFETIME, None), (rgni_mad::routes::REPRIEVE, Some(peer))] {
        assert_eq!(cache.path(peer, old.after(later)), Ok(Some(7)));
        assert_eq!(cache.next_lookup(), asks);
    }
}

#[test]
fn only_a_normal_mad_that_lacked_memory_is_reported() {
    let mut cache = Cache::default();
    for (to, priority, end) in [
        (1, Low, LookupEnd::NoMemory),
        (2, Normal, LookupEnd::NoMemory),
        (3, Normal, LookupEnd::NotFound),
    ] {
        send(&mut cache, to, 0, priority);
        let address = cache.next_lookup().unwrap();
        cache.lookup_ended(address, end, START);
    }
    assert_eq!(
        Vec::from_iter(from_fn(|| cache.next_shortage())),
        [Address(2)]
    );
}

#[test]
fn the_least_recently_used_route_makes_room() {
    let mut cache = knowing(0..MAX_ROUTES);
    send(&mut cache, 1, 0, Normal);
    for address in [0].into_iter().chain(2..=MAX_ROUTES) {
        cache.path(Address(address), START).unwrap();
    }
    assert_eq!([0, 1].map(|it| cache.peek(Address(it))), [Some(0), None]);
    assert_eq!(sent(&mut cache), []);
}

/// Whatever happens, look-ups stay bounded, each peer's MADs leave in order and once, and none is
/// left behind to take up room.
#[test]
fn random_use_keeps_the_order_and_the_bounds() {
    for_seeds(0..20, |seed| {
        let (mut random, mut cache, mut now) = (Random::new(seed), Cache::default(), START);
        let peers = [5, 3000][seed as usize % 2];
        let (mut running, mut last) = (Vec::new(), BTreeMap::new());
        for number in 1..6000 {
            now = now.after(Span::millis(random.below(3)));
            match random.below(16) {
                0..=7 => {
                    let priority = [Low, Normal, Normal][random.below(3) as usize];
                    let result =
                        cache.send(&mad(random.below(peers) as u32, number), priority, now);
                    assert!(result.is_ok() || priority == Normal);
                }
                8..=12 => running.extend(cache.next_lookup()),
                13 if !running.is_empty() => {
                    let address = running.swap_remove(random.below(running.len() as u64) as usize);
                    let end = match random.below(7) {
                        0 => LookupEnd::NotFound,
                        1 => LookupEnd::NotStarted,
                        2 => LookupEnd::NoMemory,
                        3 => LookupEnd::NoRoute,
                        _ => LookupEnd::Found(address.0),
                    };
                    cache.lookup_ended(address, end, now);
                }
                14 if random.below(20) == 0 => cache.forget(now),
                _ => {
                    for (to, number) in sent(&mut cache) {
                        assert!(last.insert(to, number) < Some(number));
                    }
                }
            }
            assert!(running.len() as u32 <= MAX_LOOKUPS);
        }
        for address in running {
            cache.lookup_ended(address, LookupEnd::Found(address.0), now);
        }
        find_all(&mut cache, now);
        sent(&mut cache);
        for to in 0..MAX_MADS {
            cache.send(&mad(to, 0), Normal, now).unwrap();
            find_all(&mut cache, now);
        }
        assert_eq!(sent(&mut cache).len() as u32, MAX_MADS);
    });
}

#[test]
fn a_restarted_server_looks_up_none_of_its_callers() {
    let (mut cache, later) = (Cache::default(), START.after(Span::secs(9)));
    for client in 1..=2 * MAX_LOOKUPS {
        assert_eq!(
            cache.heard(Address(client), client, u32::eq, START),
            Ok(true)
        );
        send(&mut cache, client, 0, Normal);
        assert_eq!(cache.path(Address(client), later), Ok(Some(client)));
        assert_eq!(sent(&mut cache), [(client, 0)]);
    }
    assert_eq!(cache.next_lookup(), None);
    cache.path(Address(1), START.after(HEARD_LIFETIME)).unwrap();
    assert_eq!(cache.next_lookup(), Some(Address(1)));
}

#[test]
fn an_arrival_renews_a_known_path_or_has_it_looked_up_but_never_replaces_it() {
    let (mut cache, later) = (knowing([1, 2]), START.after(LIFETIME));
    assert_eq!(cache.heard(Address(1), 1, u32::eq, START), Ok(false));
    assert_eq!(cache.path(Address(1), later), Ok(Some(1)));
    assert_eq!(cache.next_lookup(), None);
    assert_eq!(cache.heard(Address(2), 666, u32::eq, START), Ok(false));
    assert_eq!(cache.path(Address(2), START), Ok(Some(2)));
    assert_eq!(cache.next_lookup(), Some(Address(2)));
}

#[test]
fn an_arrival_frees_the_mad_that_waits_for_a_silent_administrator() {
    let mut cache = Cache::default();
    send(&mut cache, 1, 7, Normal);
    assert_eq!(cache.next_lookup(), Some(Address(1)));
    assert_eq!(cache.heard(Address(1), 1, u32::eq, START), Ok(true));
    assert_eq!(sent(&mut cache), [(1, 7)]);
    cache.lookup_ended(Address(1), LookupEnd::NoRoute, START);
    assert_eq!(cache.peek(Address(1)), Some(1));
}
