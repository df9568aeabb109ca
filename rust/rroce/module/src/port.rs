// SPDX-License-Identifier: GPL-2.0

//! A device's port: where arriving packets go.

use core::net::Ipv6Addr;

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, Group, Interface, Readers, Receiver, Runner, Table};
use rgni_roce::envelope::{self, Damage, Opened};
use rgni_roce::packet::Header;
use rgni_roce::{Arrival, Counter, Mtu, MULTICAST_QP};
use rgni_util::must;

use crate::device::{Route, LIMITS};
use crate::keys::{self, Key};
use crate::lane::Lane;
use crate::pair::Core;
use crate::quota::{Owner, Quota, Share};
use crate::require;

/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_PAIR: u32 = 16;

#[pin_data]
pub(crate) struct Port {
    pub(crate) interface: Interface,
    pub(crate) pairs: Arc<Table<Core>>,
    pub(crate) keys: Arc<Table<Key>>,
    pub(crate) routes: Arc<Table<Route>>,
    /// For the pinned regions among the keys.
    pub(crate) readers: Arc<Readers>,
    lanes: KVec<Arc<Lane>>,
    first_lane: Arc<Lane>,
    memberships: Quota,
    /// Each multicast group, with each pair in it.
    #[pin]
    members: BhLock<KVec<(Ipv6Addr, u32)>>,
}

impl Port {
    /// With the runners of its lanes, which must end before it does.
    pub(crate) fn start(interface: Interface) -> Result<(Arc<Self>, KVec<Runner<Lane>>)> {
        let pairs = Table::new(FIRST_PAIR..=MULTICAST_QP - 1)?;
        let (mut runners, mut lanes) = (KVec::new(), KVec::new());
        let first_lane = Lane::start(pairs.clone())?;
        let fallback = first_lane.clone();
        runners.push(first_lane, GFP_KERNEL)?;
        for _ in 1..nr_cpu_ids() {
            runners.push(Lane::start(pairs.clone())?, GFP_KERNEL)?;
        }
        runners
            .iter()
            .try_for_each(|lane| lanes.push(Arc::clone(lane), GFP_KERNEL))?;
        let port = try_pin_init!(Self {
            interface,
            pairs,
            keys: Table::new(keys::INDICES)?,
            readers: Readers::new()?,
            routes: Table::new(1..=0xff_ffff)?,
            lanes,
            first_lane: fallback,
            memberships: Quota::new(LIMITS.memberships)?,
            members <- new_bh_lock!(KVec::with_capacity(2 * LIMITS.memberships as usize, GFP_KERNEL)?),
        });
        Ok((Arc::pin_init(port, GFP_KERNEL)?, runners))
    }

    /// This CPU's. Any other would do too.
    #[inline]
    pub(crate) fn lane(&self) -> &Lane {
        must!(self.lanes.get(CpuId::current().as_u32() as usize)).unwrap_or(&self.first_lane)
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        self.lane().add(counter, 1);
    }

    pub(crate) fn counter(&self, index: usize) -> u64 {
        self.lanes
            .iter()
            .fold(0, |sum, lane| sum.wrapping_add(lane.counter(index)))
    }

    pub(crate) fn mtu(&self) -> Mtu {
        Mtu::fitting(self.interface.mtu().unwrap_or(0))
    }

    fn dispatch(&self, head: &mut [u8], rest: &[&[u8]], vlan: Option<u16>) -> Result<(), Counter> {
        let envelope =
            Opened::new(head, rest, rgni_provider::crc32).map_err(|damage| match damage {
                Damage::Malformed => Counter::Malformed,
                Damage::Icrc => Counter::BadIcrc,
            })?;
        let (header, payload) = Header::parse(envelope.transport).ok_or(Counter::Malformed)?;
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
            (Some(_), MULTICAST_QP) => self.members.with(|members| {
                let members = members
                    .iter()
                    .filter(|(group, _)| *group == envelope.destination);
                members.fold(None, |any, (_, number)| deliver(*number).or(any))
            }),
            (Some(_), _) => None,
            (None, number) => deliver(number),
        };
        delivered.ok_or(Counter::Misdirected)
    }
}

impl Receiver for Port {
    fn receive(&self, head: &mut [u8], rest: &[&[u8]], vlan: Option<u16>) {
        self.count(Counter::ReceivedPackets);
        if let Err(why) = self.dispatch(head, rest, vlan) {
            self.count(why);
        }
    }

    fn note_drop(&self) {
        self.count(Counter::ReceivedPackets);
        self.count(Counter::ReceiveError);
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
    _share: Share,
}

impl Membership {
    pub(crate) fn new(
        port: &Arc<Port>,
        group: Ipv6Addr,
        pair: u32,
        owner: Owner<'_>,
    ) -> Result<Self> {
        require(envelope::multicast_mac(group).is_some(), EINVAL)?;
        let share = port.memberships.take(owner)?;
        let joined = Group::join(port.interface, group)?;
        must!(port
            .members
            .with(|members| members.push_within_capacity((group, pair))))
        .map_err(|_| ENOMEM)?;
        Ok(Self {
            group,
            attachments: 1,
            pair,
            port: port.clone(),
            _joined: joined,
            _share: share,
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.port
            .members
            .with(|members| members.retain(|member| *member != (self.group, self.pair)));
    }
}
