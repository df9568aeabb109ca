// SPDX-License-Identifier: GPL-2.0

//! The fabric's datagrams, endpoints and short messages.

use crate::fabric_pair::{domain, Node, MESSAGE_SIZE, OWNER};
use crate::support::{destination, until, within, FAR, NEAR, NOBODY};
use crate::{Failed, Fixture, Verdict};
use rgni_fabric::{FabricEvent, PostEvent, Retry, Usage, HEADER};
use rgni_hal::{Failure, DATAGRAM_SIZE};
use rgni_util::{Error, Instant, Span};

cases![
    a_wildcard_hears_a_call_and_the_caller_the_answer,
    an_unanswered_call_expires,
    a_cancelled_post_is_silent,
    only_a_bound_endpoint_sends,
    messages_keep_their_order_whatever_the_windows,
    a_sender_waits_for_messages_to_be_released,
    a_lost_peer_fails_the_send_and_the_endpoint,
];

const MOST: u32 = MESSAGE_SIZE - HEADER as u32;

fn retry(deadline: Instant) -> Retry {
    Retry {
        first: Span::millis(20),
        longest: Span::millis(100),
        deadline,
    }
}

fn a_wildcard_hears_a_call_and_the_caller_the_answer<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = (domain(fixture, NEAR)?, domain(fixture, FAR)?);
    let (from, to) = (destination(fixture, NEAR), destination(fixture, FAR));
    far.post_wildcard(1)?;
    near.post_wildcard(2)?;
    near.post_datagram(to, b"call", retry(Instant::NEVER), 3, fixture.now())?;
    until(fixture, |fixture| {
        while near.poll().is_some() || far.poll().is_some() {}
        if let Some(arrival) = far.probe_datagram(fixture.now()) {
            check!(matches!(arrival, PostEvent::Matched(1, call)
                if call.from == from && call.payload() == b"call"));
            // If this is lost, the call comes again.
            let _ = far.send_datagram(from, b"answer");
        }
        let Some(arrival) = near.probe_datagram(fixture.now()) else {
            return Ok(None);
        };
        check!(matches!(arrival, PostEvent::Matched(3, answer) if answer.payload() == b"answer"));
        Ok(Some(()))
    })
}

fn an_unanswered_call_expires<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut near = domain(fixture, NEAR)?;
    let (to, now) = (destination(fixture, NOBODY), fixture.now());
    let retry = retry(now.after(Span::millis(200)));
    let too_long = near.post_datagram(to, &[0; DATAGRAM_SIZE + 1], retry, 0, now);
    check!(too_long == Err(Error::InvalidArgument));
    let post = near.post_datagram(to, b"call", retry, 1, now)?;
    check!(near.post_datagram(to, b"again", retry, 2, now) == Err(Error::InvalidState));

    let arrival = until(fixture, |fixture| Ok(near.probe_datagram(fixture.now())))?;
    check!(matches!(arrival, PostEvent::Expired(1)) && fixture.now() >= retry.deadline);
    check!(near.cancel_datagram(post) == Err(Error::NoMatch));
    check!(near.usage() == Usage::default() && near.next_deadline() == Instant::NEVER);
    Ok(())
}

fn a_cancelled_post_is_silent<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut near = domain(fixture, NEAR)?;
    let (to, now) = (destination(fixture, NEAR), fixture.now());
    let wildcard = near.post_wildcard(1)?;
    let call = near.post_datagram(to, b"call", retry(now.after(Span::millis(50))), 2, now)?;
    near.cancel_datagram(wildcard)?;
    near.cancel_datagram(call)?;
    let deadline = now.after(Span::millis(100));
    while fixture.now() < deadline {
        fixture.wait(deadline);
        check!(near.probe_datagram(fixture.now()).is_none());
    }
    check!(near.usage() == Usage::default());
    Ok(())
}

fn only_a_bound_endpoint_sends<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut near = Node::open(fixture, NEAR)?;
    check!(near.send(1, 0, None) == Err(Error::InvalidState));
    near.domain.destroy_endpoint(near.id);
    check!(near.send(1, 0, None) == Err(Error::NoMatch));
    check!(near.domain.flush(near.id) == Err(Error::NoMatch));
    check!(near.domain.usage() == Usage::default());
    Ok(())
}

/// One side of a stream in both directions. Message `n` is `2 * n` bytes of `n`.
#[derive(Default)]
struct Stream {
    queued: u8,
    sent: u8,
    received: u8,
}

impl Stream {
    const LENGTH: u8 = 100;

    fn advance<F: Fixture>(&mut self, node: &mut Node<F>) -> Verdict<bool> {
        let len = |n: u8| u32::from(n).wrapping_mul(2);
        while let Some(event) = node.step() {
            match event {
                FabricEvent::Sent { token, result, .. } => {
                    check!(result.is_ok() && token == self.sent.into());
                    self.sent = self.sent.wrapping_add(1);
                }
                FabricEvent::Message(source, message) => {
                    check!(source.endpoint == node.id && source.owner == OWNER);
                    check!(message.bytes().len() == len(self.received) as usize);
                    check!(message.bytes().iter().all(|byte| *byte == self.received));
                    self.received = self.received.wrapping_add(1);
                    node.domain.release(message);
                }
                _ => return Err(Failed::new("only messages and their completions")),
            }
        }
        while self.queued < Self::LENGTH && node.domain.can_send(node.id).is_ok() {
            node.send(len(self.queued), self.queued, None)?;
            self.queued = self.queued.wrapping_add(1);
        }
        node.domain.flush(node.id)?;
        Ok(self.sent == Self::LENGTH && self.received == Self::LENGTH)
    }
}

fn messages_keep_their_order_whatever_the_windows<F: Fixture>(fixture: &mut F) -> Verdict {
    for (near_credits, far_credits) in [(0, 0), (3, 64), (64, 64)] {
        let (mut near, mut far) = Node::pair(fixture)?;
        near.domain.set_credits(near_credits);
        far.domain.set_credits(far_credits);
        let (mut outward, mut inward) = (Stream::default(), Stream::default());
        until(fixture, |_| {
            Ok((outward.advance(&mut near)? & inward.advance(&mut far)?).then_some(()))
        })?;
        check!(near.domain.credits(near.id)?.window() <= near_credits.max(3));
    }
    Ok(())
}

fn a_sender_waits_for_messages_to_be_released<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    far.domain.set_credits(3);
    check!(near.send(MOST.saturating_add(1), 0, None) == Err(Error::InvalidArgument));
    let mut held = [None, None];
    for place in &mut held {
        near.send(MOST, 1, None)?;
        check!(matches!(
            near.event(fixture)?,
            FabricEvent::Sent { result: Ok(()), .. }
        ));
        let FabricEvent::Message(_, message) = far.event(fixture)? else {
            return Err(Failed::new("a message"));
        };
        *place = Some(message);
    }
    let news = within(fixture, Span::millis(50), |_| {
        Ok(far.step().or_else(|| near.step()).map(drop))
    })?;
    check!(news.is_none() && near.send(1, 1, None) == Err(Error::NotYet));

    (held.into_iter().flatten()).for_each(|message| far.domain.release(message));
    far.domain.flush(far.id)?;
    let event = until(fixture, |_| Ok(near.domain.poll()))?;
    check!(matches!(event, FabricEvent::Ready(source) if source.endpoint == near.id));
    Ok(near.send(1, 1, None)?)
}

fn a_lost_peer_fails_the_send_and_the_endpoint<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = Node::pair(fixture)?;
    far.domain.destroy_endpoint(far.id);
    near.send(MOST, 7, None)?;
    let mut event = near.event(fixture)?;
    if matches!(event, FabricEvent::Broken(..)) {
        event = near.event(fixture)?;
    }
    check!(
        matches!(event, FabricEvent::Sent { token: 7, result: Err(Failure::Unreachable), buffer, .. }
        if buffer.last() == Some(&7))
    );
    check!(near.send(1, 0, None) == Err(Error::InvalidState));
    near.domain.destroy_endpoint(near.id);
    check!(near.step().is_none() && near.domain.usage() == Usage::default());
    Ok(())
}
