// SPDX-License-Identifier: GPL-2.0

//! The fabric's registrations, puts and gets.

use crate::fabric_pair::Node;
use crate::support::{pattern, rejection, span, verify};
use crate::{Failed, Fixture, Layout, Verdict};
use rgni_fabric::{FabricEvent, MrAccess, MrHandle, PayloadRange, Usage};
use rgni_hal::{Failure, PayloadOf, Remote};
use rgni_util::Error;

cases![
    puts_cross_gaps,
    gets_cross_gaps,
    a_message_follows_a_put_and_closes_its_key,
    a_closed_key_opens_nothing,
    a_closed_key_frees_its_mr_for_another_key,
    a_range_lies_within_its_payload,
    destroying_an_endpoint_gives_everything_back,
];

const PLAIN: Layout = span(4000, 300);
const WHOLE: PayloadRange = PayloadRange {
    offset: 0,
    len: PLAIN.len,
};
const TOKEN: u64 = 42;

type Payload<F> = PayloadOf<<F as Fixture>::Hal>;

impl<F: Fixture> Node<F> {
    fn offer(
        &mut self,
        fixture: &mut F,
        payload: Payload<F>,
        range: PayloadRange,
        access: MrAccess,
    ) -> Verdict<MrHandle> {
        let registration = self.domain.register(self.id, payload, range, access)?;
        self.settle(fixture)?;
        Ok(registration)
    }

    fn offer_sink(&mut self, fixture: &mut F) -> Verdict<MrHandle> {
        let sink = fixture.payload(PLAIN, |_| 0)?;
        self.offer(fixture, sink, WHOLE, MrAccess::Write)
    }

    fn withdraw(&mut self, fixture: &mut F, offer: MrHandle) -> Verdict<Payload<F>> {
        check!(self.domain.deregister(offer.id, TOKEN)?.is_none());
        match self.event(fixture)? {
            FabricEvent::Deregistered {
                token: TOKEN,
                payload,
                result: Ok(()),
                ..
            } => Ok(payload),
            _ => Err(Failed::new("the key to close")),
        }
    }

    fn put_pattern(&mut self, fixture: &mut F, remote: Remote) -> Verdict {
        let source = fixture.payload(PLAIN, pattern)?;
        Ok(self.domain.put(self.id, source, WHOLE, remote, TOKEN)?)
    }

    fn moved(&mut self, fixture: &mut F) -> Verdict<(Payload<F>, Result<(), Failure>)> {
        loop {
            match self.event(fixture)? {
                FabricEvent::Broken(..) => {}
                FabricEvent::Moved {
                    token: TOKEN,
                    payload,
                    result,
                    ..
                } => return Ok((payload, result)),
                _ => return Err(Failed::new("the end of the put or get")),
            }
        }
    }
}

/// Moves a payload with a gap in every page to or from one that takes `keys` keys.
fn cross_gaps<F: Fixture>(fixture: &mut F, access: MrAccess, gap: u32, keys: u32) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    let len = F::PAGE_SIZE.saturating_mul(2);
    let offered = Layout {
        offset: 9,
        len,
        gap,
    };
    let local = Layout {
        offset: 1,
        len,
        gap: F::PAGE_SIZE / 2,
    };
    let writes = access == MrAccess::Write;
    let mut theirs = fixture.payload(offered, |n| if writes { 0 } else { pattern(n) })?;
    let mut ours = fixture.payload(local, |n| if writes { pattern(n) } else { 0 })?;
    let mut rest = PayloadRange { offset: 0, len };
    for _ in 0..keys {
        let offer = far.offer(fixture, theirs, rest, access)?;
        let range = PayloadRange {
            len: offer.len,
            ..rest
        };
        check!(near.domain.reach(&ours, range) == range.len);
        match access {
            MrAccess::Write => near.domain.put(near.id, ours, range, offer.remote, TOKEN)?,
            MrAccess::Read => near.domain.get(near.id, ours, range, offer.remote, TOKEN)?,
        }
        let (payload, result) = near.moved(fixture)?;
        check!(result.is_ok());
        (ours, theirs) = (payload, far.withdraw(fixture, offer)?);
        rest.offset = rest.offset.saturating_add(offer.len);
        rest.len = rest.len.saturating_sub(offer.len);
    }
    check!(rest.len == 0 && far.domain.usage().registrations == 0);
    verify(fixture, &ours, local, pattern)?;
    verify(fixture, &theirs, offered, pattern)
}

fn puts_cross_gaps<F: Fixture>(fixture: &mut F) -> Verdict {
    cross_gaps(fixture, MrAccess::Write, 0, 1)?;
    cross_gaps(fixture, MrAccess::Write, 16, 3)
}

fn gets_cross_gaps<F: Fixture>(fixture: &mut F) -> Verdict {
    cross_gaps(fixture, MrAccess::Read, 0, 1)?;
    cross_gaps(fixture, MrAccess::Read, 16, 3)
}

fn a_message_follows_a_put_and_closes_its_key<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    let offer = far.offer_sink(fixture)?;
    near.put_pattern(fixture, offer.remote)?;
    near.send(1, 1, Some(offer.remote.key))?;
    near.domain.flush(near.id)?;
    check!(matches!(far.event(fixture)?, FabricEvent::Message(..)));
    let sink = far.domain.deregister(offer.id, TOKEN)?;
    let sink = sink.ok_or(Failed::new("the payload at once"))?;
    check!(far.domain.deregister(offer.id, TOKEN).err() == Some(Error::NoMatch));
    verify(fixture, &sink, PLAIN, pattern)
}

fn a_closed_key_opens_nothing<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    let stale = far.offer_sink(fixture)?;
    let first = far.withdraw(fixture, stale)?;
    let fresh = far.offer_sink(fixture)?;
    near.put_pattern(fixture, stale.remote)?;
    check!(near.moved(fixture)?.1 == Err(Failure::Remote));

    far.domain.destroy_endpoint(far.id);
    let second = far.domain.deregister(fresh.id, TOKEN)?;
    let second = second.ok_or(Failed::new("the payload at once"))?;
    verify(fixture, &first, PLAIN, |_| 0)?;
    verify(fixture, &second, PLAIN, |_| 0)
}

fn a_closed_key_frees_its_mr_for_another_key<F: Fixture>(fixture: &mut F) -> Verdict {
    let (_near, mut far) = Node::pair(fixture)?;
    let (first, _second) = (far.offer_sink(fixture)?, far.offer_sink(fixture)?);
    let sink = fixture.payload(PLAIN, pattern)?;
    let third = far.domain.register(far.id, sink, WHOLE, MrAccess::Write);
    check!(rejection(third) == Some(Error::NoResource));
    far.withdraw(fixture, first)?;
    check!(far.offer_sink(fixture)?.remote.key != first.remote.key);
    Ok(())
}

fn a_range_lies_within_its_payload<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, _far) = Node::pair(fixture)?;
    let before = near.domain.usage();
    let remote = Remote { address: 0, key: 0 };
    for (offset, len) in [(0, 0), (0, 301), (300, 1), (u32::MAX, 2)] {
        let range = PayloadRange { offset, len };
        let payload = fixture.payload(PLAIN, pattern)?;
        let put = near.domain.put(near.id, payload, range, remote, TOKEN);
        check!(rejection(put) == Some(Error::InvalidArgument));
        let payload = fixture.payload(PLAIN, pattern)?;
        let offer = near
            .domain
            .register(near.id, payload, range, MrAccess::Read);
        check!(rejection(offer) == Some(Error::InvalidArgument));
    }
    check!(near.domain.usage() == before);
    Ok(())
}

fn destroying_an_endpoint_gives_everything_back<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    let target = far.offer_sink(fixture)?;
    let (open, closing) = (near.offer_sink(fixture)?, near.offer_sink(fixture)?);
    near.put_pattern(fixture, target.remote)?;
    near.send(1, 1, None)?;
    near.domain.flush(near.id)?;
    check!(near.domain.deregister(closing.id, TOKEN)?.is_none());

    near.domain.destroy_endpoint(near.id);
    check!(near.domain.deregister(open.id, TOKEN)?.is_some());
    check!(matches!(near.step(), Some(FabricEvent::Moved { .. })));
    check!(matches!(near.step(), Some(FabricEvent::Sent { .. })));
    check!(matches!(
        near.step(),
        Some(FabricEvent::Deregistered { .. })
    ));
    check!(near.step().is_none() && near.domain.usage() == Usage::default());
    Ok(())
}
