// SPDX-License-Identifier: GPL-2.0

//! The thread of a shard.

use kernel::prelude::*;
use rgni_base::thread::{self, Current};
use rgni_server::ApiClient;
use rgni_transport::{Delivery, Notice, TransportEvent};
use rgni_util::{must, Instant};

use crate::device::Supervisor;
use crate::interface::Iface;
use crate::peer_log::{self, PeerLog};
use crate::shard::{Shard, WorkerPhase};
use crate::{convert, errors, now, KernelPlatform};

/// The most events in one round, whatever the poll budget.
const BATCH: usize = 256;

pub(crate) struct Worker {
    client: ApiClient,
    supervisor: Supervisor,
    log: PeerLog,
    /// Both have room for [`BATCH`], so that a round never allocates.
    events: KVVec<TransportEvent<KernelPlatform>>,
    spent: KVVec<Delivery<KernelPlatform>>,
}

impl Worker {
    /// For a shard that was just attached with `options`.
    pub(crate) fn new(
        client: ApiClient,
        verbs: &rgni_verbs::IbClient,
        options: rgni_verbs::HalOptions,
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

    pub(crate) fn run(&mut self, interface: &Iface, shard: &Shard, me: &Current) {
        while !me.should_stop() {
            let seen = shard.waker.generation();
            let deadline = if interface.is_started() {
                self.round(interface, shard)
            } else {
                Some(Instant::NEVER)
            };
            if let Some(deadline) = deadline {
                me.wait(&shard.waker, seen, deadline.0);
            }
            thread::relax();
        }
    }

    /// Handles one batch of events. Returns the time until which it may sleep, if it may.
    fn round(&mut self, interface: &Iface, shard: &Shard) -> Option<Instant> {
        shard.patcher.refresh();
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
            state.phase = WorkerPhase::Calling;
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
        state.status = self.supervisor.status();
        shard.enter(
            &mut state,
            WorkerPhase::SleepsUntil(sleep.unwrap_or(Instant(0))),
        );
        sleep
    }

    /// Hands the events to the client, with no lock held.
    fn call(&mut self, interface: &Iface, shard: &Shard) {
        let client = &self.client;
        for event in self.events.drain_all() {
            match event {
                TransportEvent::Delivery(delivery) => {
                    for message in delivery.messages() {
                        convert::deliver(client, delivery.peer(), message);
                    }
                    // There is room: see `spent`.
                    let _ = must!(self.spent.push_within_capacity(delivery));
                }
                TransportEvent::Completed(payload, outcome) => {
                    payload.0.into_token().complete(errors::completion(outcome));
                }
                TransportEvent::Notice(peer, notice) => {
                    rgni_trace::rgni_connection(interface.local().address.0, peer.0, &notice);
                    self.log.record(interface.name(), peer, notice);
                    match notice {
                        Notice::Up => client.event(rgni_server::ClientEvent::PeerUp(peer.0)),
                        Notice::Down(cause) => {
                            let error = errors::of_cause(cause);
                            client.event(rgni_server::ClientEvent::PeerDown(peer.0, error));
                        }
                        Notice::Corrupt(bytes) => {
                            peer_log::dump(interface.name(), shard, peer, &bytes);
                        }
                        _ => {}
                    }
                }
                TransportEvent::DeviceFailed => {
                    self.supervisor.device_failed(interface, shard, client)
                }
            }
        }
    }
}
