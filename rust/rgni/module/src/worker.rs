// SPDX-License-Identifier: GPL-2.0

//! The thread of a shard.

use kernel::prelude::*;
use rgni_base::thread::{self, Current};
use rgni_server::Client;
use rgni_transport::{Delivery, Event, Notice};
use rgni_util::{must, Instant};

use crate::device::Supervisor;
use crate::interface::Interface;
use crate::peer_log::{self, PeerLog};
use crate::shard::{Phase, Shard};
use crate::{errors, now, Platform};

/// The most events in one round, whatever the poll budget.
const BATCH: usize = 256;

pub(crate) struct Worker {
    client: Client,
    supervisor: Supervisor,
    log: PeerLog,
    /// Both have room for [`BATCH`], so that a round never allocates.
    events: KVVec<Event<Platform>>,
    spent: KVVec<Delivery<Platform>>,
}

impl Worker {
    /// For a shard that was just attached with `options`.
    pub(crate) fn new(
        client: Client,
        verbs: &rgni_verbs::Client,
        options: rgni_verbs::Options,
        shard: &Shard,
    ) -> Result<KBox<Self>> {
        let worker = try_init!(Self {
            client,
            supervisor: Supervisor::new(verbs, options, shard)?,
            log: PeerLog::new(),
            events: KVVec::with_capacity(BATCH, GFP_KERNEL)?,
            spent: KVVec::with_capacity(BATCH, GFP_KERNEL)?,
        });
        KBox::init(worker, GFP_KERNEL)
    }

    pub(crate) fn run(&mut self, interface: &Interface, shard: &Shard, me: &Current) {
        let signal = &shard.bell.signal;
        while !me.should_stop() {
            signal.clear();
            let deadline = if interface.is_started() {
                self.round(interface, shard)
            } else {
                Some(Instant::NEVER)
            };
            if let Some(deadline) = deadline {
                me.wait(signal, deadline.0);
            }
            thread::relax();
        }
    }

    /// Handles one batch of events. Returns the time until which it may sleep, if it may.
    fn round(&mut self, interface: &Interface, shard: &Shard) -> Option<Instant> {
        self.supervisor.run(interface, shard, &self.client, now());

        let mut state = shard.lock();
        let mut time = now();
        let budget = state.settings.poll_budget.min(BATCH);
        while self.events.len() < budget {
            let Some(event) = state.transport.poll(time) else {
                break;
            };
            // There is room: see `events`.
            let _ = must!(self.events.push_within_capacity(event));
        }
        // The device only wakes us once a poll has found it empty.
        let drained = self.events.len() < budget;

        if !self.events.is_empty() {
            state.phase = Phase::Calling;
            drop(state);
            self.call(interface, shard);
            state = shard.lock();
            time = now();
            for delivery in self.spent.drain_all() {
                state.transport.recycle(delivery);
            }
        }
        state.transport.transmit(time);

        let deadline = state.transport.next_deadline();
        let deadline = deadline.min(self.supervisor.deadline());
        let sleep = (drained && deadline > time).then_some(deadline);
        state.standing = self.supervisor.standing();
        shard.enter(&mut state, Phase::SleepsUntil(sleep.unwrap_or(Instant(0))));
        sleep
    }

    /// Hands the events to the client, with no lock held.
    fn call(&mut self, interface: &Interface, shard: &Shard) {
        let client = &self.client;
        for event in self.events.drain_all() {
            match event {
                Event::Delivery(delivery) => {
                    for message in delivery.messages() {
                        client.receive(delivery.peer(), message);
                    }
                    // There is room: see `spent`.
                    let _ = must!(self.spent.push_within_capacity(delivery));
                }
                Event::Completed(payload, outcome) => {
                    client.complete(payload.0.into_token(), errors::completion(outcome));
                }
                Event::Notice(peer, notice) => {
                    rgni_trace::rgni_connection(interface.local().address.0, peer.0, &notice);
                    self.log.record(interface.name(), peer, notice);
                    match notice {
                        Notice::Up => client.event(rgni_server::Event::PeerUp(peer)),
                        Notice::Down(cause) => {
                            let error = errors::of_cause(cause);
                            client.event(rgni_server::Event::PeerDown(peer, error));
                        }
                        Notice::Corrupt(bytes) => {
                            peer_log::dump(interface.name(), shard, peer, &bytes);
                        }
                        _ => {}
                    }
                }
                Event::DeviceFailed => self.supervisor.device_failed(interface, shard, client),
            }
        }
    }
}
