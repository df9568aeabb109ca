// SPDX-License-Identifier: GPL-2.0

//! The node's own thread: it answers questions about the node, and tends the MAD sender.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::thread::{self, Current, Thread};
use rgni_mad::envelope::{GET, INFO, PING, UNSUPPORTED};
use rgni_mad::{ChannelShape, MadFilter, MadKind, MadPacket};
use rgni_transport::{Counters, Dialect, Objects};
use rgni_util::{Instant, Span};
use rgni_verbs::{kernel_error, MadChannel};
use rgni_wire::status::{Vitals, COUNTERS, VITALS_SIZE};

use crate::node::Node;
use crate::now;

/// Small, since a question that has waited long has been asked again or given up.
const DEPTH: u32 = 128;
/// The answers that one channel gets before the next has its turn.
const TURN: usize = 16;
/// Counting takes every shard's lock, so a flood of questions must not repeat it at will.
const COUNT_PACE: Span = Span::millis(100);

struct Responder {
    node: Arc<Node>,
    /// Each kind of question has a queue, so that a flood of one leaves the others alone.
    channels: [MadChannel; 3],
    counters: [u64; COUNTERS.len()],
    counters_expire: Instant,
}

pub(crate) fn spawn(node: Arc<Node>) -> Result<Thread> {
    let open = |name: &str, attribute: Option<u16>| {
        let shape = ChannelShape {
            depth: DEPTH,
            reserved: DEPTH,
            place: None,
            takes_unclaimed: attribute.is_none(),
        };
        let channel = MadChannel::open(node.verbs(), fmt!("{name}"), shape, node.waker.clone())?;
        if let Some(attribute) = attribute {
            channel.add_filter(MadFilter {
                kind: Some(MadKind::External),
                ..MadFilter::of(GET, attribute)
            })?;
        }
        Ok(channel)
    };
    let channels = [
        open("ping", Some(PING)).map_err(kernel_error)?,
        open("info", Some(INFO)).map_err(kernel_error)?,
        open("unclaimed", None).map_err(kernel_error)?,
    ];
    let mut responder = Responder {
        node,
        channels,
        counters: Default::default(),
        counters_expire: Instant(0),
    };
    Thread::spawn(fmt!("rgni_mad"), Default::default(), move |me| {
        responder.run(me)
    })
}

impl Responder {
    fn run(&mut self, me: &Current) {
        let node = self.node.clone();
        let (waker, mad_sender) = (&node.waker, &node.channels.mad_sender);
        while !me.should_stop() {
            let seen = waker.generation();
            let mut deadline = mad_sender.tend();
            for index in 0..self.channels.len() {
                for _ in 0..TURN {
                    let Some(question) = self.channels.get(index).and_then(MadChannel::poll) else {
                        break;
                    };
                    // If it is lost, the question comes again.
                    let _ = self
                        .answer(&question.mad)
                        .map(|it| mad_sender.send(it, None));
                    deadline = Instant(0);
                }
            }
            if deadline != Instant(0) {
                me.wait(waker, seen, deadline.0);
            }
            thread::relax();
        }
    }

    /// Not inlined, to keep its copies off the stack while the device sends.
    #[inline(never)]
    fn answer(&mut self, question: &MadPacket) -> Option<MadPacket> {
        let len = match (question.header.method(), question.header.attribute()) {
            (GET, PING) => VITALS_SIZE,
            (GET, INFO) => self.count(),
            _ => return question.answer(UNSUPPORTED, &[]),
        };
        let (node, asked) = (&self.node, question.datagram.to.address);
        let addressed = || node.interfaces().filter(|it| it.local().address == asked);
        let oldest = addressed().next();
        let pauses = addressed().map(|it| it.quiesce().left());
        let pause = pauses.fold(node.quiesce_left(), Span::max);
        let vitals = Vitals {
            oldest: Dialect::CURRENT.oldest,
            newest: Dialect::CURRENT.newest,
            pause: pause.0.div_ceil(1000).try_into().ok()?,
            incarnation: oldest.map_or(node.incarnation, |it| it.incarnation()),
            release: rgni_base::RELEASE,
            uptime: now().since(node.started).as_secs(),
        };
        question.answer(0, vitals.emit(&self.counters).get(..len)?)
    }

    /// Renews the counters if they are old, and returns the size of an answer that has them.
    fn count(&mut self) -> usize {
        if self.counters_expire <= now() {
            let (mut counters, mut objects, mut open) =
                (Counters::default(), Objects::default(), 0);
            for interface in self.node.interfaces() {
                interface.add_numbers(&mut counters, &mut objects);
                // OVERFLOW: It counts objects.
                open += 1;
            }
            // The engines count all but the interfaces.
            self.counters = COUNTERS.map(|name| {
                let mut all = Iterator::chain(counters.named(), objects.named());
                all.find(|it| it.0 == name).map_or(open, |it| it.1)
            });
            self.counters_expire = now().after(COUNT_PACE);
        }
        rgni_wire::status::INFO_SIZE
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_responder)]
mod tests {
    use super::*;

    #[test]
    fn each_counter_on_the_wire_has_a_source() {
        for name in COUNTERS.into_iter().filter(|&name| name != "interfaces") {
            let mut all = Iterator::chain(Counters::default().named(), Objects::default().named());
            assert!(all.any(|it| it.0 == name));
        }
    }
}
