// SPDX-License-Identifier: GPL-2.0

//! MADs into a switch whose channels and filters come and go, beside a model of what each holds.

mod model;

use crate::Input;
use model::{Channel, Model, Question};
use rgni_hal::{Address, Destination};
use rgni_mad::envelope::{GET, GET_RESPONSE, INFO, PING, SEND, SET};
use rgni_mad::{
    ChannelId, DemuxHost, DemuxLimits, MadFilter, MadFilterId, MadHeader, MadKind, MadLoss,
    MadPacket, Place,
};
use rgni_mad::{ChannelShape, MadDemux, MadRecord};
use rgni_sim::{host, Sim};
use rgni_util::{Error, Instant, Span};

const STEPS: usize = 200;
const LIMITS: DemuxLimits = DemuxLimits {
    channels: 4,
    filters: 8,
    buffers: 4,
    calls: 4,
};

/// A veto is the method that it keeps out.
struct Vetoes;

impl DemuxHost<u8, ()> for Vetoes {
    fn admits(&self, _: ChannelId, veto: &u8, record: &MadRecord) -> bool {
        record.mad.header.method() != *veto
    }

    fn wake(&mut self, (): &()) {}

    fn complain(&mut self, (): &(), _: MadLoss, _: Option<MadFilterId>, _: &MadRecord) {}
}

fn any_place(input: &mut Input<'_>) -> Place {
    let [device, port] = input.flags().map(u32::from);
    Place {
        device,
        port: port + 1,
    }
}

fn any_record(input: &mut Input<'_>) -> Option<MadRecord> {
    let [from, to, tid, info] = input.flags();
    let end = |host: bool| Destination {
        address: Address(host.into()),
        service: 0,
    };
    let header = MadHeader::default()
        .with_method(input.pick(&[GET, SET, SEND, GET_RESPONSE]))
        .with_attribute(if info { INFO } else { PING })
        .with_tid(tid.into());
    let mut bytes = MadPacket::new(header, end(from), end(to), input.take(2))?.emit();
    if input.one_in(4) {
        input.spoil(&mut bytes[..64]);
    }
    Some(MadRecord {
        kind: input.pick(&[MadKind::External, MadKind::External, MadKind::Internal]),
        place: any_place(input),
        mad: MadPacket::parse(&bytes)?,
    })
}

fn any_filter(input: &mut Input<'_>) -> MadFilter<u8> {
    let mut filter = match input.below(4) {
        0 | 1 => MadFilter::default(),
        2 => MadFilter::of(input.pick(&[GET, GET_RESPONSE]), PING),
        _ => MadFilter::of(GET, INFO).with_tid(input.below(2) as u32),
    };
    for _ in 0..input.below(3) {
        match input.below(8) {
            0 => {
                filter.kind =
                    Some(input.pick(&[MadKind::External, MadKind::Internal, MadKind::Error]))
            }
            1 => filter.device = Some(input.below(2) as u32),
            2 => filter.port = Some(input.near(1u8) as u32),
            3 => filter.qp_id = Some(input.near(1u8) as u32),
            4 => filter.veto = Some(input.pick(&[GET, SEND])),
            5 => input.spoil(&mut filter.mask.0),
            _ => filter.once = true,
        }
    }
    filter
}

struct Bench {
    demux: MadDemux<Sim, u8, ()>,
    model: Model,
    now: Instant,
}

impl Bench {
    fn open(&mut self, input: &mut Input<'_>) {
        let shape = ChannelShape {
            depth: input.pick(&[4, 1, 8, 2, 0]),
            reserved: input.below(3) as u32,
            place: input.one_in(4).then(|| any_place(input)),
            takes_unclaimed: input.one_in(4),
        };
        if let Ok(id) = self.demux.open(shape, ()) {
            self.model.channels.push(Channel::new(id, shape));
        }
    }

    fn close(&mut self, index: usize) {
        let id = self.model.channels.remove(index).id;
        assert_eq!(self.demux.close(id), Ok(()));
        let stale = self.demux.receive(id, self.now, self.now).err();
        assert_eq!(stale, Some(Error::NoMatch));
    }

    fn dispatch(&mut self, record: &MadRecord) {
        let failures = host::memory().failures;
        let delivery = self.demux.dispatch(record, self.now, &mut Vetoes);
        let demux = &self.demux;
        let lacked_memory = |channel: &Channel| {
            let waiting = demux.channel(channel.id).unwrap().2.waiting;
            host::memory().failures > failures && waiting as usize == channel.queue.len()
        };
        assert_eq!(delivery, self.model.dispatch(record, lacked_memory));
    }

    fn pass_time(&mut self, span: Span) {
        host::calm();
        self.now = self.now.after(span);
        let next = self.demux.expire(self.now, &mut Vetoes);
        assert_eq!(next, self.model.expire(self.now));
    }

    fn use_channel(&mut self, input: &mut Input<'_>, index: usize) {
        let (channel, now) = (&mut self.model.channels[index], self.now);
        match input.below(16) {
            0..=7 => {
                let filter = any_filter(input);
                if let Ok(id) = self.demux.add_filter(channel.id, filter) {
                    channel.add_filter(id, filter);
                }
            }
            8..=10 => {
                let (filter, purge) = (MadFilterId(input.below(8) as u64), input.one_in(2));
                let removed = self.demux.remove_filter(channel.id, filter, purge, &Vetoes);
                assert_eq!(removed.is_ok(), channel.remove_filter(filter, purge));
            }
            11..=14 => {
                let deadline = input.pick(&[now, Instant::NEVER]);
                let gist = |it: MadRecord| (it.kind, it.place, it.mad.emit());
                let got = self.demux.receive(channel.id, now, deadline);
                assert_eq!(got.ok().map(gist), channel.queue.pop_front().map(gist));
            }
            _ => self.close(index),
        }
    }

    fn step(&mut self, input: &mut Input<'_>, number: usize) {
        match (input.below(16), self.model.channels.len()) {
            (_, 0) | (0, _) => self.open(input),
            (1..=6, count) => {
                let index = input.below(count);
                self.use_channel(input, index);
            }
            (7, _) => self.pass_time(Span::secs(input.pick(&[1, 6]))),
            (8, _) => host::fail_allocations(input.burst()),
            (9 | 10, _) => {
                // No two deadlines are equal, so their order is fixed.
                let wait = Span::secs(input.pick(&[1, 3])).plus(Span(number as u64));
                let deadline = self.now.after(wait);
                let new = any_record(input).filter(|it| !self.model.is_asked(it));
                let asked = new.filter(|it| self.demux.expect(*it, deadline).is_ok());
                asked
                    .into_iter()
                    .for_each(|record| self.model.ask(Question { record, deadline }));
            }
            _ => any_record(input)
                .iter()
                .for_each(|record| self.dispatch(record)),
        }
    }

    fn compare(&self) {
        let (demux, mut cursor) = (&self.demux, 0);
        for channel in &self.model.channels {
            let (_, _, counted) = demux.channel(channel.id).unwrap();
            assert_eq!(counted.waiting as usize, channel.queue.len());
            assert_eq!(
                counted.matched,
                counted.queued + counted.overflowed + counted.no_buffer
            );
            let users = demux.filters(channel.id).map(|(id, users, _)| (id, users));
            assert!(users.eq(channel.users()));
        }
        let open = std::iter::from_fn(|| demux.next_channel(&mut cursor)).count();
        let counters = demux.counters();
        let pools = [counters.channels, counters.filters, counters.buffers];
        assert_eq!(open, self.model.channels.len());
        assert_eq!(pools.map(|pool| pool.used), self.model.in_use());
        assert!(pools.iter().all(|pool| pool.high_water <= pool.limit));
    }
}

pub(crate) fn run(input: &mut Input<'_>) {
    let memory = host::memory().bytes;
    let mut bench = Bench {
        demux: MadDemux::new(LIMITS),
        model: Model::default(),
        now: Instant(0),
    };
    for number in 0..STEPS {
        if input.is_empty() {
            break;
        }
        bench.step(input, number);
        bench.compare();
    }
    bench.pass_time(Span::secs(10));
    while !bench.model.channels.is_empty() {
        bench.close(0);
        bench.compare();
    }
    drop(bench);
    assert_eq!(host::memory().bytes, memory);
}
