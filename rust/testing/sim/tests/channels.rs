// SPDX-License-Identifier: GPL-2.0

//! Management channels: the envelope, filters, queues and pools.

use rgni_hal::{Address, Destination};
use rgni_mad::envelope::{GET, GET_RESPONSE, SEND, SET, UNSUPPORTED};
use rgni_mad::{
    ChannelId, DemuxHost, DemuxLimits, MadDelivery, MadFilter, MadFilterId, MadHeader, MadKind,
    MadLoss,
};
use rgni_mad::{ChannelShape, MadDemux, MadPacket, MadRecord, Place};
use rgni_sim::host::{self, Trigger};
use rgni_sim::{for_seeds, Dice, Sim};
use rgni_util::{Error, Instant, Random, Span};

const PLACE: Place = Place { device: 4, port: 1 };
const LIMITS: DemuxLimits = DemuxLimits {
    channels: 4,
    filters: 6,
    buffers: 3,
    calls: 2,
};

fn end(address: u32, service: u32) -> Destination {
    let address = Address(address);
    Destination { address, service }
}

fn record(method: u8, attribute: u16, tid: u64) -> MadRecord {
    let header = MadHeader::default().with_method(method).with_tid(tid);
    MadRecord {
        kind: MadKind::External,
        place: PLACE,
        mad: MadPacket::new(header.with_attribute(attribute), end(1, 0), end(2, 0), &[]).unwrap(),
    }
}

fn shape(depth: u32, reserved: u32) -> ChannelShape {
    ChannelShape {
        depth,
        reserved,
        place: None,
        takes_unclaimed: false,
    }
}

/// A veto is the one transaction id that it turns down.
#[derive(Default)]
struct Log {
    wakes: Vec<char>,
    complaints: Vec<(char, MadLoss, Option<MadFilterId>, u64)>,
}

impl DemuxHost<u64, char> for Log {
    fn admits(&self, _: ChannelId, veto: &u64, record: &MadRecord) -> bool {
        record.mad.header.tid() != *veto
    }

    fn wake(&mut self, owner: &char) {
        self.wakes.push(*owner);
    }

    fn complain(
        &mut self,
        owner: &char,
        loss: MadLoss,
        filter: Option<MadFilterId>,
        record: &MadRecord,
    ) {
        let tid = record.mad.header.tid();
        self.complaints.push((*owner, loss, filter, tid));
    }
}

struct Rig {
    demux: MadDemux<Sim, u64, char>,
    log: Log,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self {
            demux: MadDemux::new(LIMITS),
            log: Log::default(),
            now: Instant(1),
        }
    }

    fn open(&mut self, name: char, shape: ChannelShape, filters: &[MadFilter<u64>]) -> ChannelId {
        let channel = self.demux.open(shape, name).unwrap();
        for filter in filters {
            self.demux.add_filter(channel, *filter).unwrap();
        }
        channel
    }

    fn dispatch(&mut self, record: MadRecord) -> (u32, u32) {
        let MadDelivery { matched, copies } = self.demux.dispatch(&record, self.now, &mut self.log);
        (matched, copies)
    }

    fn remove(
        &mut self,
        channel: ChannelId,
        filter: MadFilterId,
        purge: bool,
    ) -> Result<(), Error> {
        self.demux.remove_filter(channel, filter, purge, &self.log)
    }

    /// The transaction ids that wait.
    fn drain(&mut self, channel: ChannelId) -> Vec<u64> {
        let next = || self.demux.receive(channel, self.now, self.now).ok();
        Vec::from_iter(std::iter::from_fn(next).map(|it| it.mad.header.tid()))
    }
}

#[test]
fn a_connection_datagram_has_these_bytes() {
    let (from, to) = (end(0x0102_0304, 0x0506_0708), end(0x090a_0b0c, 0x0d0e_0f10));
    let mut expected = [0; 256];
    expected[..4].copy_from_slice(&[1, 0x47, 1, 3]);
    expected[17] = 0x10;
    expected[37..42].copy_from_slice(&[0x02, 0x67, 0x6e, 1, 2]);
    expected[44..60].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]);
    expected[60..62].copy_from_slice(b"hi");
    assert_eq!(
        MadPacket::connection(from, to, b"hi").unwrap().emit(),
        expected
    );
    let got = MadPacket::parse(&expected).unwrap().datagram;
    assert_eq!((got.from, got.to, got.payload()), (from, to, &b"hi"[..]));
}

#[test]
fn foreign_and_overlong_envelopes_are_dropped() {
    let connection = |payload| MadPacket::connection(end(1, 2), end(3, 4), payload);
    let good = connection(&[7; 128]).unwrap().emit();
    assert!(MadPacket::parse(&good).is_some() && connection(&[7; 129]).is_none());
    for at in [0, 1, 2, 37, 38, 39, 40, 41] {
        let mut bad = good;
        bad[at] += 1;
        assert!(MadPacket::parse(&bad).is_none(), "byte {at}");
    }
}

#[test]
fn only_a_get_or_a_set_has_an_answer_and_that_has_none() {
    for method in 0..=u8::MAX {
        let question = record(method, 0x123, 0x0102_0304_0506_0708).mad;
        let answer = question.answer(UNSUPPORTED, &[]);
        assert_eq!(answer.is_some(), [GET, SET].contains(&method));
        if let Some(answer) = answer {
            let bytes = answer.emit();
            assert_eq!(
                bytes[3..18],
                [0x81, 0, 0xc, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 1, 0x23]
            );
            assert_eq!(bytes[24..36], [1, 1, 7, 0, 0, 0, 0, 1, 0, 0, 0, 220]);
            assert_eq!(
                (answer.datagram.from, answer.datagram.to),
                (end(2, 0), end(1, 0))
            );
            assert!(answer.answer(UNSUPPORTED, &[]).is_none());
        }
    }
}

#[test]
fn a_mask_agrees_with_a_model_of_the_fields() {
    // Status, class-specific, transaction id, attribute, reserved and modifier follow four bytes.
    const FIELDS: [usize; 10] = [1, 1, 1, 1, 2, 2, 8, 2, 2, 4];
    let pack = |fields: [u64; 10]| {
        let bytes = |(value, size): (u64, usize)| value.to_be_bytes()[8 - size..].to_vec();
        let bytes = Vec::from_iter(fields.into_iter().zip(FIELDS).flat_map(bytes));
        MadHeader(bytes.try_into().unwrap())
    };
    let mut outcomes = [0; 2];
    for_seeds(0..2000, |seed| {
        let random = &mut Random::new(seed);
        let mut any = |percent| {
            FIELDS
                .map(|size| (random.bits() >> (64 - 8 * size)) * u64::from(random.chance(percent)))
        };
        let (value, mask, change) = (any(100), any(40), any(15));
        let fields: [u64; 10] = std::array::from_fn(|at| value[at] ^ change[at]);
        let expected = (0..10).all(|at| fields[at] & mask[at] == value[at] & mask[at]);
        let filter = MadFilter {
            value: pack(value),
            mask: pack(mask),
            qp_id: Some(1),
            ..MadFilter::default()
        };
        let (mut rig, mut record) = (Rig::new(), record(0, 0, 0));
        rig.open('a', shape(1, 1), &[filter]);
        record.mad.header = pack(fields);
        assert_eq!(rig.dispatch(record).0, u32::from(expected));
        outcomes[usize::from(expected)] += 1;
    });
    assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
}

#[test]
fn every_test_must_pass_and_errors_need_asking_for() {
    let matches = |change: fn(&mut MadFilter<u64>), kind| {
        let (mut rig, mut filter) = (Rig::new(), MadFilter::of(GET, 1));
        change(&mut filter);
        rig.open('a', shape(1, 1), &[filter]);
        rig.dispatch(MadRecord {
            kind,
            ..record(GET, 1, 9)
        }) == (1, 1)
    };
    assert!(matches(|_| {}, MadKind::External) && matches(|_| {}, MadKind::Internal));
    assert!(!matches(|_| {}, MadKind::Error));
    assert!(matches(|it| it.kind = Some(MadKind::Error), MadKind::Error));
    assert!(!matches(
        |it| it.kind = Some(MadKind::Error),
        MadKind::External
    ));
    assert!(!matches(
        |it| it.kind = Some(MadKind::Internal),
        MadKind::External
    ));
    let all: fn(&mut MadFilter<u64>) =
        |it| (it.device, it.port, it.qp_id, it.veto) = (Some(4), Some(1), Some(1), Some(8));
    assert!(matches(all, MadKind::External));
    assert!(!matches(|it| it.device = Some(5), MadKind::External));
    assert!(!matches(|it| it.port = Some(2), MadKind::External));
    assert!(!matches(|it| it.veto = Some(9), MadKind::External));
}

#[test]
fn a_channel_on_a_port_hears_no_other() {
    let mut rig = Rig::new();
    let place = Some(Place { port: 2, ..PLACE });
    rig.open(
        'a',
        ChannelShape {
            place,
            ..shape(1, 1)
        },
        &[MadFilter::of(GET, 1)],
    );
    assert_eq!(rig.dispatch(record(GET, 1, 0)), (0, 0));
}

#[test]
fn impossible_filters_and_shapes_are_refused() {
    let mut rig = Rig::new();
    let channel = rig.open('a', shape(1, 1), &[]);
    let spoilers: [fn(&mut MadFilter<u64>); 5] = [
        |it| it.mask = MadHeader::default(),
        |it| it.qp_id = Some(0),
        |it| it.qp_id = Some(2),
        |it| it.port = Some(0),
        |it| it.port = Some(256),
    ];
    for spoil in spoilers {
        let mut filter = MadFilter::of(GET, 1);
        spoil(&mut filter);
        assert_eq!(
            rig.demux.add_filter(channel, filter),
            Err(Error::InvalidArgument)
        );
    }
    for bad in [shape(0, 0), shape(1, 2)] {
        assert_eq!(rig.demux.open(bad, 'b'), Err(Error::InvalidArgument));
    }
    let counters = rig.demux.counters();
    assert_eq!((counters.channels.used, counters.filters.used), (1, 0));
}

#[test]
fn pools_run_out_and_are_whole_again_after_closing_full_channels() {
    let (before, mut rig) = (host::memory().bytes, Rig::new());
    let channels =
        ['a', 'b', 'c', 'd'].map(|it| rig.open(it, shape(9, 1), &[MadFilter::of(GET, 1)]));
    assert_eq!(rig.demux.open(shape(1, 1), 'e'), Err(Error::NoResource));
    let added = [2, 3, 4].map(|it| {
        rig.demux
            .add_filter(channels[0], MadFilter::of(GET, it))
            .err()
    });
    assert_eq!(added, [None, None, Some(Error::NoResource)]);
    assert_eq!(
        [0, 1].map(|tid| rig.dispatch(record(GET, 1, tid))),
        [(4, 4), (4, 3)]
    );
    channels.map(|channel| rig.demux.close(channel).unwrap());
    let counters = *rig.demux.counters();
    for pool in [counters.channels, counters.filters, counters.buffers] {
        assert_eq!(
            (pool.used, pool.high_water, pool.exhausted),
            (0, pool.limit, 1)
        );
    }
    drop(rig);
    assert_eq!(host::memory().bytes, before);
}

#[test]
fn stale_names_find_nothing() {
    let mut rig = Rig::new();
    let old = rig.open('a', shape(1, 1), &[]);
    let filter = rig.demux.add_filter(old, MadFilter::of(GET, 1)).unwrap();
    rig.demux.close(old).unwrap();
    let new = rig.open('b', shape(1, 1), &[MadFilter::of(GET, 1)]);
    assert!(old.0.slot() == new.0.slot() && old != new);
    assert_eq!(rig.demux.close(old), Err(Error::NoMatch));
    assert_eq!(rig.remove(new, filter, false), Err(Error::NoMatch));
    let closed = rig.demux.receive(old, rig.now, Instant::NEVER);
    assert_eq!(closed.err(), Some(Error::NoMatch));
}

#[test]
fn equal_filters_are_counted_and_newer_ones_come_first() {
    let mut rig = Rig::new();
    let channel = rig.open('a', shape(9, 9), &[]);
    let mut twin = MadFilter::of(GET, 1);
    twin.value = twin.value.with_status(5);
    let filters = [
        MadFilter::of(GET, 1),
        MadFilter::of(GET, 1).with_tid(7),
        twin,
    ];
    let [old, new, same] = filters.map(|it| rig.demux.add_filter(channel, it).unwrap());
    assert_eq!(old, same);
    assert_eq!(
        [7, 7, 8].map(|tid| rig.dispatch(record(GET, 1, tid))),
        [(1, 1); 3]
    );
    assert!(rig.demux.filters(channel).eq([(old, 2, 1), (new, 1, 2)]));
    let removals = [(); 3].map(|()| rig.remove(channel, old, false));
    assert_eq!(removals, [Ok(()), Ok(()), Err(Error::NoMatch)]);
    assert_eq!(rig.drain(channel), [7, 7, 8]);
}

#[test]
fn a_purge_keeps_in_order_what_other_filters_want() {
    let mut rig = Rig::new();
    let kept = [MadFilter::of(GET, 1).with_tid(3), MadFilter::of(GET, 2)];
    let channel = rig.open('a', shape(9, 2), &kept);
    let gone = rig
        .demux
        .add_filter(channel, MadFilter::of(GET, 1))
        .unwrap();
    for (attribute, tid) in [(1, 1), (2, 2), (1, 3), (1, 4), (2, 5)] {
        rig.dispatch(record(GET, attribute, tid));
    }
    rig.remove(channel, gone, true).unwrap();
    assert_eq!(rig.demux.counters().buffers.used, 1);
    assert_eq!(rig.drain(channel), [2, 3, 5]);
}

#[test]
fn a_one_shot_filter_stays_until_a_record_is_queued() {
    let mut rig = Rig::new();
    let once = MadFilter {
        once: true,
        ..MadFilter::of(GET, 2)
    };
    let channel = rig.open('a', shape(1, 1), &[MadFilter::of(GET, 1), once]);
    assert_eq!(
        [1, 2].map(|it| rig.dispatch(record(GET, it, 1))),
        [(1, 1), (1, 0)]
    );
    assert_eq!(rig.drain(channel), [1]);
    assert_eq!(
        [2, 3].map(|tid| rig.dispatch(record(GET, 2, tid))),
        [(1, 1), (0, 0)]
    );
    assert_eq!(
        (rig.drain(channel), rig.demux.counters().filters.used),
        (vec![2], 1)
    );
}

#[test]
fn a_full_channel_loses_the_newest_once_and_spares_the_others() {
    let mut rig = Rig::new();
    let both = [MadFilter::of(GET, 1), MadFilter::of(GET, 1).with_tid(2)];
    let small = rig.open('a', shape(2, 2), &both);
    let large = rig.open('b', shape(9, 9), &both);
    let deliveries = [0, 1, 2].map(|tid| rig.dispatch(record(GET, 1, tid)));
    assert_eq!(deliveries, [(2, 2), (2, 2), (2, 1)]);
    assert_eq!(String::from_iter(&rig.log.wakes), "ababab");
    assert_eq!(
        (rig.drain(small), rig.drain(large)),
        (vec![0, 1], vec![0, 1, 2])
    );
    let (_, _, counters) = rig.demux.channel(small).unwrap();
    assert_eq!(
        (counters.overflowed, counters.high_water, counters.waiting),
        (1, 2, 0)
    );
}

#[test]
fn without_buffers_each_channel_counts_its_loss_and_reserves_still_serve() {
    let mut rig = Rig::new();
    let filters = [MadFilter::of(GET, 1)];
    let channels = [0, 0, 1].map(|reserved| rig.open('a', shape(9, reserved), &filters));
    host::fail_allocations(Trigger::Always);
    assert_eq!(rig.dispatch(record(GET, 1, 0)), (3, 1));
    host::calm();
    let deliveries = [1, 2].map(|tid| rig.dispatch(record(GET, 1, tid)));
    assert_eq!(deliveries, [(3, 3), (3, 0)]);
    assert_eq!(
        channels.map(|it| rig.demux.channel(it).unwrap().2.no_buffer),
        [2, 2, 1]
    );
}

#[test]
fn each_kind_of_loss_is_complained_of_once_in_five_seconds() {
    let mut rig = Rig::new();
    rig.open('a', shape(1, 1), &[MadFilter::of(GET, 1)]);
    rig.open('b', shape(9, 0), &[MadFilter::of(GET, 1)]);
    for second in 0..9 {
        rig.dispatch(record(GET, 1, second));
        rig.now = rig.now.after(Span::secs(1));
    }
    let (full, short) = (Some(MadFilterId(1)), Some(MadFilterId(2)));
    let expected = [
        ('a', MadLoss::Overflow, full, 1),
        ('b', MadLoss::NoBuffer, short, 3),
        ('a', MadLoss::Overflow, full, 6),
        ('b', MadLoss::NoBuffer, short, 8),
    ];
    assert_eq!(rig.log.complaints, expected);
}

#[test]
fn only_questions_from_the_network_that_nobody_matched_are_unclaimed() {
    let mut rig = Rig::new();
    let last_resort = ChannelShape {
        takes_unclaimed: true,
        ..shape(9, 9)
    };
    let unclaimed = rig.open('u', last_resort, &[]);
    rig.open('a', shape(1, 1), &[MadFilter::of(GET, 1)]);
    for (tid, method, attribute, kind) in [
        (1, GET, 1, MadKind::External),
        (2, GET, 1, MadKind::External),
        (3, GET, 2, MadKind::External),
        (4, SET, 1, MadKind::External),
        (5, SEND, 2, MadKind::External),
        (6, GET_RESPONSE, 2, MadKind::External),
        (7, GET, 2, MadKind::Internal),
        (8, GET, 2, MadKind::Error),
    ] {
        rig.dispatch(MadRecord {
            kind,
            ..record(method, attribute, tid)
        });
    }
    assert_eq!(rig.drain(unclaimed), [3, 4]);
    let counters = rig.demux.counters();
    let kinds = (counters.external, counters.internal, counters.errors);
    assert_eq!((kinds, counters.unclaimed), ((6, 1, 1), 6));
}

#[test]
fn a_deadline_is_absolute() {
    let mut rig = Rig::new();
    let channel = rig.open('a', shape(1, 1), &[MadFilter::of(GET, 1)]);
    let at = |rig: &mut Rig, now| rig.demux.receive(channel, Instant(now), Instant(10)).err();
    let waits = [1, 9, 10, 11].map(|now| at(&mut rig, now).unwrap());
    assert_eq!(
        waits,
        [
            Error::NotYet,
            Error::NotYet,
            Error::TimedOut,
            Error::TimedOut
        ]
    );
    rig.dispatch(record(GET, 1, 0));
    assert_eq!(at(&mut rig, 11), None);
}

#[test]
fn a_question_without_its_answer_becomes_one_error_record() {
    let mut rig = Rig::new();
    let errors = MadFilter {
        kind: Some(MadKind::Error),
        ..MadFilter::default()
    };
    let channel = rig.open('a', shape(9, 9), &[errors]);
    let expect = |rig: &mut Rig, method, tid| rig.demux.expect(record(method, 1, tid), Instant(50));
    assert_eq!(expect(&mut rig, SEND, 0), Err(Error::InvalidArgument));
    let expected = [1, 2, 3].map(|tid| expect(&mut rig, GET, tid));
    assert_eq!(expected, [Ok(()), Ok(()), Err(Error::NoResource)]);
    let answer = |tid| MadRecord {
        mad: record(GET, 1, tid).mad.answer(0, &[]).unwrap(),
        ..record(0, 0, 0)
    };
    let mut is_unconfirmed = answer(2);
    is_unconfirmed.mad.datagram.from.address.0 += 1;
    [answer(1), is_unconfirmed].map(|record| rig.dispatch(record));
    let next = [49, 50, 51].map(|now| rig.demux.expire(Instant(now), &mut rig.log));
    assert_eq!(next, [Instant(50), Instant::NEVER, Instant::NEVER]);
    assert_eq!(rig.drain(channel), [2]);
}

#[test]
fn under_random_use_every_record_is_accounted_for() {
    for_seeds(0..200, |seed| {
        let (random, mut rig) = (&mut Random::new(seed), Rig::new());
        let mut open: Vec<ChannelId> = Vec::new();
        host::fail_allocations(Trigger::Percent(10));
        for _ in 0..300 {
            let filter = MadFilter {
                once: random.chance(30),
                ..MadFilter::of(GET, random.below(3) as u16)
            };
            let channel = open.get(random.below(4) as usize).copied();
            match (random.below(10), channel) {
                (_, None) => open.extend(rig.demux.open(shape(4, random.within(0..=4)), 'a')),
                (0, Some(_)) => drop(rig.demux.close(random.draw(&mut open).unwrap())),
                (1 | 2, Some(channel)) => drop(rig.demux.add_filter(channel, filter)),
                (3, Some(channel)) => {
                    let oldest = rig.demux.filters(channel).next();
                    oldest.inspect(|it| rig.remove(channel, it.0, filter.once).unwrap());
                }
                (4, Some(channel)) => drop(rig.demux.receive(channel, rig.now, rig.now)),
                _ => drop(rig.dispatch(record(GET, random.below(3) as u16, 0))),
            }
            let (mut borrowed, mut filters) = (0, 0);
            for &channel in &open {
                let (_, shape, it) = rig.demux.channel(channel).unwrap();
                assert_eq!(it.matched, it.queued + it.overflowed + it.no_buffer);
                assert!(it.high_water <= shape.depth);
                borrowed += it.waiting.saturating_sub(shape.reserved);
                filters += rig.demux.filters(channel).count() as u32;
            }
            let pools = rig.demux.counters();
            let used = [pools.channels, pools.filters, pools.buffers].map(|pool| pool.used);
            assert_eq!(used, [open.len() as u32, filters, borrowed]);
        }
    });
}
