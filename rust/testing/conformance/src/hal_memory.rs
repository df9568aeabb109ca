// SPDX-License-Identifier: GPL-2.0

//! The hal's mappings, keys and RDMA.

use crate::hal_pair::{send, End};
use crate::support::{pattern, rejection, span, verify, NEAR};
use crate::{Failed, Fixture, Layout, Verdict};
use rgni_hal::Direction::{self, FromDevice, ToDevice};
use rgni_hal::{BufferOf, Failure, Hal, HalEvent, MappingId, MrId, Rdma, Remote, Work};
use rgni_util::{Error, Payload};

cases![
    a_mapping_lies_within_its_payload,
    a_region_takes_no_gap_and_few_pages,
    writes_land_in_place,
    reads_land_in_place,
    part_of_a_payload_is_mapped,
    rdma_needs_the_right_segments,
    a_key_opens_only_its_range_and_access,
    a_key_is_closed_before_and_after_its_use,
    a_region_serves_again_under_a_fresh_key,
    memory_in_use_stays_put,
    a_mapping_stays_until_its_mr_is_gone,
];

const PLAIN: Layout = span(100, 200);

/// Registered memory.
struct Offer {
    mapping: MappingId,
    mr_id: MrId,
    remote: Remote,
}

/// What a payload holds at first: sources the pattern, and sinks zeroes.
fn initial(direction: Direction) -> fn(u32) -> u8 {
    match direction {
        ToDevice => pattern,
        FromDevice => |_| 0,
    }
}

fn opposite(direction: Direction) -> Direction {
    match direction {
        ToDevice => FromDevice,
        FromDevice => ToDevice,
    }
}

fn rdma<B>(direction: Direction, rdma: Rdma) -> Work<B> {
    match direction {
        ToDevice => Work::Write(rdma),
        FromDevice => Work::Read(rdma),
    }
}

impl<F: Fixture> End<F> {
    fn map(&mut self, fixture: &mut F, layout: Layout, direction: Direction) -> Verdict<MappingId> {
        let payload = fixture.payload(layout, initial(direction))?;
        Ok(self.hal.map(payload, 0, layout.len, direction)?)
    }

    fn bind(&mut self, fixture: &mut F, mapping: MappingId) -> Verdict<Offer> {
        let mr_id = self.create_mr(fixture)?;
        let remote = self.hal.bind_mr(mr_id, mapping)?;
        Ok(Offer {
            mapping,
            mr_id,
            remote,
        })
    }

    fn register(&mut self, fixture: &mut F, mapping: MappingId) -> Verdict<Offer> {
        let offer = self.bind(fixture, mapping)?;
        check!(self.run(fixture, Work::Register(offer.mr_id))?.is_ok());
        Ok(offer)
    }

    fn offer(&mut self, fixture: &mut F, layout: Layout, direction: Direction) -> Verdict<Offer> {
        let mapping = self.map(fixture, layout, direction)?;
        self.register(fixture, mapping)
    }

    /// Moves a whole mapping, with as many segments at a time as the device takes.
    fn transfer(
        &mut self,
        fixture: &mut F,
        mapping: MappingId,
        direction: Direction,
        mut remote: Remote,
    ) -> Verdict<Result<(), Failure>> {
        let most = self.most_segments(direction);
        let mut first = 0u32;
        while self.hal.sge_len(mapping, first).is_some() {
            let lens = (first..).map_while(|n| self.hal.sge_len(mapping, n));
            let (count, len) = (1..=most).zip(lens).fold((0, 0u64), |sum, (count, len)| {
                (count, sum.1.wrapping_add(len.into()))
            });
            let segments = Rdma {
                mapping,
                first,
                count,
                remote,
            };
            if let Err(failure) = self.run(fixture, rdma(direction, segments))? {
                return Ok(Err(failure));
            }
            first = first.saturating_add(count);
            remote.address = remote.address.wrapping_add(len);
        }
        Ok(Ok(()))
    }

    fn most_segments(&self, direction: Direction) -> u32 {
        match direction {
            ToDevice => self.hal.limits().write_sges,
            FromDevice => self.hal.limits().read_sges,
        }
    }

    /// Checks that the peer refuses an RDMA, and that nothing was read.
    #[track_caller]
    fn is_refused(&mut self, fixture: &mut F, direction: Direction, remote: Remote) -> Verdict {
        let mapping = self.map(fixture, PLAIN, direction)?;
        if self.transfer(fixture, mapping, direction, remote)? != Err(Failure::Remote) {
            return Err(Failed::new("the peer to refuse the RDMA"));
        }
        let payload = self.hal.unmap(mapping)?;
        verify(fixture, &payload, PLAIN, initial(direction))
    }
}

fn a_mapping_lies_within_its_payload<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut hal = fixture.open(NEAR)?;
    for (offset, len) in [(0, 0), (0, 201), (200, 1), (u32::MAX, 2)] {
        let result = hal.map(fixture.payload(PLAIN, pattern)?, offset, len, ToDevice);
        check!(rejection(result) == Some(Error::InvalidArgument));
    }
    // One byte in each page.
    let most = hal.limits().fragments;
    let sparse = Layout {
        offset: 0,
        len: most.saturating_add(1),
        gap: F::PAGE_SIZE.saturating_sub(1),
    };
    let payload = fixture.payload(sparse, pattern)?;
    check!(payload.fragments(0).count() == sparse.len as usize);
    let Err(rejected) = hal.map(payload, 0, sparse.len, ToDevice) else {
        return Err(Failed::new("too many fragments to be rejected"));
    };
    check!(rejected.0 == Error::InvalidArgument);

    let mapping = hal.map(rejected.1, 1, most, ToDevice)?;
    check!((0..).map_while(|n| hal.sge_len(mapping, n)).sum::<u32>() == most);
    verify(fixture, &hal.unmap(mapping)?, sparse, pattern)?;
    check!(hal.unmap(mapping).err() == Some(Error::NoMatch));
    check!(hal.sge_len(mapping, 0).is_none());
    Ok(())
}

fn a_region_takes_no_gap_and_few_pages<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    let limits = end.hal.limits();
    let mr_id = end.create_mr(fixture)?;
    let full = limits.mr_pages.saturating_mul(F::PAGE_SIZE);
    let gapped = Layout {
        gap: 1,
        ..span(0, F::PAGE_SIZE)
    };
    let too_long = (limits.mr_pages < limits.fragments).then_some(span(1, full));
    for layout in [gapped].into_iter().chain(too_long) {
        let mapping = end.map(fixture, layout, FromDevice)?;
        check!(end.hal.bind_mr(mr_id, mapping) == Err(Error::InvalidArgument));
        end.hal.unmap(mapping)?;
    }
    let mapping = end.map(fixture, span(0, full), FromDevice)?;
    end.hal.bind_mr(mr_id, mapping)?;
    check!(end.hal.bind_mr(mr_id, mapping) == Err(Error::InvalidState));
    Ok(())
}

/// Moves bytes between a local payload with gaps and an unaligned remote one.
fn lands_in_place<F: Fixture>(fixture: &mut F, direction: Direction) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let last = F::PAGE_SIZE.saturating_sub(1);
    let two_pages = F::PAGE_SIZE.saturating_mul(2);
    for (len, offset, gap, far_offset) in [
        (1, 0, 0, last),
        (2, last, 0, last),
        (two_pages, 0, 0, 0),
        (two_pages, 8, 0, 123),
        (two_pages, 77, 1000, 1),
    ] {
        let (local, remote) = (Layout { offset, len, gap }, span(far_offset, len));
        let offer = far.offer(fixture, remote, opposite(direction))?;
        let mapping = near.map(fixture, local, direction)?;
        check!((near.transfer(fixture, mapping, direction, offer.remote)?).is_ok());
        check!(far.run(fixture, Work::Invalidate(offer.mr_id))?.is_ok());
        verify(fixture, &near.hal.unmap(mapping)?, local, pattern)?;
        verify(fixture, &far.hal.unmap(offer.mapping)?, remote, pattern)?;
    }
    Ok(())
}

fn writes_land_in_place<F: Fixture>(fixture: &mut F) -> Verdict {
    lands_in_place(fixture, ToDevice)
}

fn reads_land_in_place<F: Fixture>(fixture: &mut F) -> Verdict {
    lands_in_place(fixture, FromDevice)
}

fn part_of_a_payload_is_mapped<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let layout = span(5, F::PAGE_SIZE.saturating_mul(4));
    let start = F::PAGE_SIZE.saturating_mul(2).saturating_sub(100);
    let (source, sink) = (
        fixture.payload(layout, pattern)?,
        fixture.payload(layout, |_| 0)?,
    );
    let source = near.hal.map(source, start, 300, ToDevice)?;
    let sink = far.hal.map(sink, start, 300, FromDevice)?;
    let offer = far.register(fixture, sink)?;
    check!((near.transfer(fixture, source, ToDevice, offer.remote)?).is_ok());
    far.destroy_mr(fixture, offer.mr_id)?;
    verify(fixture, &far.hal.unmap(sink)?, layout, |n| {
        match n.wrapping_sub(start) {
            0..300 => pattern(n),
            _ => 0,
        }
    })
}

fn rdma_needs_the_right_segments<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, _far) = End::pair(fixture)?;
    for direction in [ToDevice, FromDevice] {
        let len = near.most_segments(direction).saturating_add(1);
        let sparse = Layout {
            gap: F::PAGE_SIZE.saturating_sub(1),
            ..span(0, len)
        };
        let mapping = near.map(fixture, sparse, direction)?;
        let mut post = |direction, first, count| {
            let segments = Rdma {
                mapping,
                first,
                count,
                remote: Remote { address: 0, key: 0 },
            };
            let work: Work<BufferOf<F::Hal>> = rdma(direction, segments);
            rejection(near.hal.post(near.qp, 0, work))
        };
        for (first, count) in [(0, 0), (0, len), (len, 1), (u32::MAX, 1)] {
            check!(post(direction, first, count) == Some(Error::InvalidArgument));
        }
        check!(post(opposite(direction), 0, 1) == Some(Error::InvalidArgument));
        near.hal.unmap(mapping)?;
    }
    Ok(())
}

fn a_key_opens_only_its_range_and_access<F: Fixture>(fixture: &mut F) -> Verdict {
    for direction in [ToDevice, FromDevice] {
        let right = opposite(direction);
        for (shift, flip, offered) in [
            (1, 0, right),
            (-1, 0, right),
            (0, 1, right),
            (0, 0, direction),
        ] {
            let (mut near, mut far) = End::pair(fixture)?;
            let offer = far.offer(fixture, PLAIN, offered)?;
            let wrong = Remote {
                address: offer.remote.address.wrapping_add_signed(shift),
                key: offer.remote.key ^ flip,
            };
            near.is_refused(fixture, direction, wrong)?;
            far.destroy_mr(fixture, offer.mr_id)?;
            let payload = far.hal.unmap(offer.mapping)?;
            verify(fixture, &payload, PLAIN, initial(offered))?;
        }
    }
    Ok(())
}

fn a_key_is_closed_before_and_after_its_use<F: Fixture>(fixture: &mut F) -> Verdict {
    enum Way {
        NeverOpened,
        Locally,
        Remotely,
        Destroyed,
    }

    for way in [
        Way::NeverOpened,
        Way::Locally,
        Way::Remotely,
        Way::Destroyed,
    ] {
        let (mut near, mut far) = End::pair(fixture)?;
        let mapping = far.map(fixture, PLAIN, FromDevice)?;
        let Offer { mr_id, remote, .. } = match way {
            Way::NeverOpened => far.bind(fixture, mapping)?,
            _ => far.register(fixture, mapping)?,
        };
        match way {
            Way::NeverOpened => {}
            Way::Locally => check!(far.run(fixture, Work::Invalidate(mr_id))?.is_ok()),
            Way::Remotely => {
                far.post_receive()?;
                let work = send::<F::Hal>(4, 1, Some(remote.key))?;
                check!(near.run(fixture, work)?.is_ok());
                check!(far.receive(fixture, 4, 1)? == Some(mr_id));
            }
            Way::Destroyed => far.destroy_mr(fixture, mr_id)?,
        }
        near.is_refused(fixture, ToDevice, remote)?;
        if matches!(way, Way::NeverOpened) {
            far.destroy_mr(fixture, mr_id)?;
        }
        verify(fixture, &far.hal.unmap(mapping)?, PLAIN, |_| 0)?;
    }
    Ok(())
}

fn a_region_serves_again_under_a_fresh_key<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let source = near.map(fixture, PLAIN, ToDevice)?;
    let first = far.offer(fixture, PLAIN, FromDevice)?;
    check!(far.run(fixture, Work::Invalidate(first.mr_id))?.is_ok());
    let remote = far.hal.bind_mr(first.mr_id, first.mapping)?;
    check!(remote.key != first.remote.key);
    check!(far.run(fixture, Work::Register(first.mr_id))?.is_ok());
    check!(near.transfer(fixture, source, ToDevice, remote)?.is_ok());
    let stale = Remote {
        key: first.remote.key,
        ..remote
    };
    near.is_refused(fixture, ToDevice, stale)
}

fn memory_in_use_stays_put<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let offer = far.offer(fixture, PLAIN, FromDevice)?;
    check!(far.hal.unmap(offer.mapping).err() == Some(Error::InvalidState));

    let mapping = near.map(fixture, PLAIN, ToDevice)?;
    let write = Work::Write(Rdma {
        mapping,
        first: 0,
        count: 1,
        remote: offer.remote,
    });
    near.hal.post(near.qp, 1, write)?;
    near.hal.ring(near.qp);
    near.hal.destroy_qp(near.qp);
    check!(near.hal.unmap(mapping).err() == Some(Error::InvalidState));
    let _either_way = near.completion(fixture, 1)?;
    near.hal.unmap(mapping)?;

    let invalidate = Work::Invalidate(offer.mr_id);
    far.hal.post(far.qp, 2, invalidate)?;
    check!(far.hal.destroy_mr(offer.mr_id, 0) == Err(Error::InvalidState));
    far.hal.destroy_qp(far.qp);
    let _either_way = far.completion(fixture, 2)?;
    far.destroy_mr(fixture, offer.mr_id)?;
    check!(far.hal.destroy_mr(offer.mr_id, 0) == Err(Error::NoMatch));
    far.hal.unmap(offer.mapping)?;
    Ok(())
}

fn a_mapping_stays_until_its_mr_is_gone<F: Fixture>(fixture: &mut F) -> Verdict {
    let (_near, mut far) = End::pair(fixture)?;
    let offer = far.offer(fixture, PLAIN, FromDevice)?;
    far.hal.destroy_mr(offer.mr_id, 0)?;
    check!(far.hal.unmap(offer.mapping).err() == Some(Error::InvalidState));
    far.hal.finish_destroying();
    check!(matches!(far.hal.poll(), Some(HalEvent::MrDestroyed(0))));
    far.hal.unmap(offer.mapping)?;
    Ok(())
}
