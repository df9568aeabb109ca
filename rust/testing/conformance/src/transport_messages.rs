// SPDX-License-Identifier: GPL-2.0

//! The transport's handshake, credits and immediate messages.

use crate::support::span;
use crate::transport_loop::{Loopback, MAX_IMMEDIATE};
use crate::{Failed, Fixture, Verdict};
use rgni_transport::{BulkOp, Dialect, Incoming, Outcome, TransportEvent, TransportSettings};

cases![
    messages_keep_their_order_whatever_the_window,
    single_messages_of_every_size_arrive,
    messages_survive_the_loss_of_their_device,
];

/// Message `n` has `n` as its header and in every byte.
#[derive(Default)]
struct Stream {
    submitted: u8,
    completed: u8,
    received: u8,
}

/// From nothing up to the largest, through every size of buffer.
fn size(n: u8) -> u32 {
    u32::from(n).saturating_pow(3).min(MAX_IMMEDIATE)
}

impl Stream {
    fn submit<F: Fixture>(
        &mut self,
        node: &mut Loopback<F>,
        fixture: &mut F,
        count: u8,
    ) -> Verdict {
        for _ in 0..count {
            let n = self.submitted;
            let payload = fixture.payload(span(5, size(n)), |_| n)?;
            node.submit(fixture, (BulkOp::Put, false), n, payload)?;
            self.submitted = n.wrapping_add(1);
        }
        Ok(())
    }

    fn drain<F: Fixture>(&mut self, node: &mut Loopback<F>, fixture: &mut F) -> Verdict {
        while self.completed.min(self.received) < self.submitted {
            match node.event(fixture)? {
                TransportEvent::Completed(_, outcome) => {
                    check!(outcome == Outcome::Delivered(size(self.completed)));
                    self.completed = self.completed.wrapping_add(1);
                }
                TransportEvent::Delivery(delivery) => {
                    delivery.messages().try_for_each(|it| self.receive(it))?;
                    node.transport()?.recycle(delivery);
                }
                _ => return Err(Failed::new("only messages and their completions")),
            }
        }
        Ok(())
    }

    fn receive(&mut self, message: Incoming<'_>) -> Verdict {
        let (Incoming::Immediate { header, data }, n) = (message, self.received) else {
            return Err(Failed::new("an immediate message"));
        };
        check!(header == [n] && data.len() == size(n) as usize);
        check!(data.iter().all(|byte| *byte == n));
        self.received = n.wrapping_add(1);
        Ok(())
    }
}

fn open<F: Fixture>(fixture: &mut F, credits: u16) -> Verdict<(Loopback<F>, Stream)> {
    let settings = TransportSettings {
        credits,
        ..TransportSettings::default()
    };
    let node = Loopback::open(fixture, settings, Dialect::CURRENT.features)?;
    Ok((node, Stream::default()))
}

fn messages_keep_their_order_whatever_the_window<F: Fixture>(fixture: &mut F) -> Verdict {
    for credits in [0, 3, 64] {
        let (mut node, mut stream) = open(fixture, credits)?;
        stream.submit(&mut node, fixture, 60)?;
        stream.drain(&mut node, fixture)?;
        let peer = node.transport()?.peer(fixture.address(), fixture.now());
        check!(peer.is_some_and(|peer| peer.window <= credits.max(3)));
        node.close(fixture)?;
    }
    Ok(())
}

fn single_messages_of_every_size_arrive<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut node, mut stream) = open(fixture, 8)?;
    for _ in 0..20 {
        stream.submit(&mut node, fixture, 1)?;
        stream.drain(&mut node, fixture)?;
    }
    node.close(fixture)
}

fn messages_survive_the_loss_of_their_device<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut node, mut stream) = open(fixture, 8)?;
    stream.submit(&mut node, fixture, 8)?;
    stream.drain(&mut node, fixture)?;
    stream.submit(&mut node, fixture, 12)?;
    node.attach(fixture)?;
    stream.drain(&mut node, fixture)?;
    check!(node.transport()?.counters().frames_repeated > 0);
    node.close(fixture)
}
