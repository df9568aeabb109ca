// SPDX-License-Identifier: GPL-2.0

//! A device's port: where arriving packets go.

use core::net::Ipv6Addr;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, Frame, Group, Interface, Run, Runner, Table, Trigger};
use rgni_roce::envelope::{self, Damage, Opened};
use rgni_roce::packet::{Header, Unusable};
use rgni_roce::{Arrival, Counter, Mtu, MULTICAST_QP};

use crate::device::{Route, LIMITS};
use crate::fifo::Fifo;
use crate::keys::Key;
use crate::pair::Core;
use crate::require;

/// Packets to the port itself that may wait, and how many one run delivers.
const LOOPBACK_DEPTH: usize = 512;
const LOOPBACK_BUDGET: usize = 64;
/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_PAIR: u32 = 16;

#[pin_data]
pub(crate) struct Port {
    pub(crate) interface: Interface,
    pub(crate) pairs: Arc<Table<Core>>,
    pub(crate) keys: Arc<Table<Key>>,
    pub(crate) routes: Arc<Table<Route>>,
    counters: [Atomic<u64>; Counter::NAMES.len()],
    /// Each multicast group, with each pair in it.
    #[pin]
    members: BhLock<KVec<(Ipv6Addr, u32)>>,
    /// Delivery waits for a softirq, since the sender's lock may be the receiver's.
    #[pin]
    loopback: BhLock<Fifo<(Frame, Option<u16>)>>,
    trigger: Arc<Trigger<Self>>,
}

impl Port {
    pub(crate) fn start(interface: Interface) -> Result<Runner<Self>> {
        let port = try_pin_init!(Self {
            interface,
            pairs: Table::new(FIRST_PAIR..=MULTICAST_QP - 1, LIMITS.pairs)?,
            keys: Table::new(1..=0xff_ffff, LIMITS.keys)?,
            routes: Table::new(1..=0xff_ffff, LIMITS.address_handles)?,
            counters: core::array::from_fn(|_| Atomic::new(0)),
            members <- new_bh_lock!(KVec::with_capacity(LIMITS.memberships as usize, GFP_KERNEL)?),
            loopback <- new_bh_lock!(Fifo::new(LOOPBACK_DEPTH)?),
            trigger: Trigger::new()?,
        });
        let port = Arc::pin_init(port, GFP_KERNEL)?;
        Runner::new(port.trigger.clone(), port)
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        if let Some(value) = self.counters.get(counter as usize) {
            value.add(1, Relaxed);
        }
    }

    pub(crate) fn counter(&self, index: usize) -> u64 {
        self.counters
            .get(index)
            .map_or(0, |value| value.load(Relaxed))
    }

    pub(crate) fn mtu(&self) -> Mtu {
        Mtu::fitting(self.interface.mtu().unwrap_or(0))
    }

    pub(crate) fn receive(&self, frame: &Frame, vlan: Option<u16>) {
        self.count(Counter::ReceivedPackets);
        if let Err(why) = self.dispatch(frame.bytes(), vlan) {
            self.count(why);
        }
    }

    fn dispatch(&self, packet: &[u8], vlan: Option<u16>) -> Result<(), Counter> {
        let envelope =
            Opened::new(packet, rgni_provider::crc32).map_err(|damage| match damage {
                Damage::Malformed => Counter::Malformed,
                Damage::Icrc => Counter::BadIcrc,
            })?;
        let (header, payload) = Header::parse(envelope.transport).map_err(|why| match why {
            Unusable::Malformed => Counter::Malformed,
            Unusable::Congestion => Counter::Congestion,
        })?;
        let arrival = Arrival {
            envelope,
            vlan,
            header,
            payload,
        };
        let deliver = |number| {
            self.pairs
                .get(number, &rcu::read_lock())
                .map(|pair| pair.receive(&arrival))
        };
        let delivered = match (
            envelope::multicast_mac(envelope.destination),
            header.destination,
        ) {
            (Some(_), MULTICAST_QP) => {
                let members = self.members.lock();
                let members = members
                    .iter()
                    .filter(|(group, _)| *group == envelope.destination);
                members.fold(None, |any, (_, number)| deliver(*number).or(any))
            }
            (Some(_), _) => None,
            (None, number) => deliver(number),
        };
        delivered.ok_or(Counter::Misdirected)
    }

    /// Queues a packet for this port itself, unless too many wait.
    pub(crate) fn loop_back(&self, frame: Frame, vlan: Option<u16>) -> bool {
        let queued = self.loopback.lock().push((frame, vlan)).is_ok();
        self.trigger.pull();
        queued
    }
}

impl Run for Port {
    fn run(&self) {
        for _ in 0..LOOPBACK_BUDGET {
            let Some((frame, vlan)) = self.loopback.lock().pop() else {
                return;
            };
            self.receive(&frame, vlan);
        }
        self.trigger.pull();
    }
}

/// A queue pair's place in a multicast group.
pub(crate) struct Membership {
    pub(crate) group: Ipv6Addr,
    /// The core attaches once for each LID, which means nothing here, and detaches as often.
    pub(crate) attachments: u32,
    pair: u32,
    port: Arc<Port>,
    _joined: Group,
}

impl Membership {
    pub(crate) fn new(port: &Arc<Port>, group: Ipv6Addr, pair: u32) -> Result<Self> {
        require(envelope::multicast_mac(group).is_some(), EINVAL)?;
        let joined = Group::join(port.interface, group)?;
        port.members
            .lock()
            .push_within_capacity((group, pair))
            .map_err(|_| ENOMEM)?;
        Ok(Self {
            group,
            attachments: 1,
            pair,
            port: port.clone(),
            _joined: joined,
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.port
            .members
            .lock()
            .retain(|member| *member != (self.group, self.pair));
    }
}
