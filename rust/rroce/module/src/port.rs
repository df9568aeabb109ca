// SPDX-License-Identifier: GPL-2.0

//! A device's port: where arriving packets go.

use core::net::Ipv6Addr;

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, Interface, McastGroup, PerCpuLocks, Receiver, Runner, Table};
use rgni_roce::envelope::{self, Damage, Opened};
use rgni_roce::packet::Header;
use rgni_roce::{Arrival, Counter, Mtu, MULTICAST_QPN};
use rgni_util::must;

use crate::device::{AddressVector, LIMITS};
use crate::mr::{self, Key};
use crate::qp::QpCore;
use crate::quota::{Owner, Quota, Share};
use crate::require;
use crate::txq::Txq;

/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_QP: u32 = 16;

#[pin_data]
pub(crate) struct Port {
    pub(crate) interface: Interface,
    pub(crate) qps: Arc<Table<QpCore>>,
    pub(crate) keys: Arc<Table<Key>>,
    pub(crate) ahs: Arc<Table<AddressVector>>,
    /// For the pinned MRs among the keys.
    pub(crate) readers: Arc<PerCpuLocks>,
    txqs: KVec<Arc<Txq>>,
    first_txq: Arc<Txq>,
    memberships: Quota,
    /// Each multicast group, with each QP in it.
    #[pin]
    members: BhLock<KVec<(Ipv6Addr, u32)>>,
}

impl Port {
    /// With the runners of its TX queues, which must end before it does.
    pub(crate) fn start(interface: Interface) -> Result<(Arc<Self>, KVec<Runner<Txq>>)> {
        let qps = Table::new(FIRST_QP..=MULTICAST_QPN - 1)?;
        let (mut runners, mut txqs) = (KVec::new(), KVec::new());
        let first_txq = Txq::start(qps.clone())?;
        let fallback = first_txq.clone();
        runners.push(first_txq, GFP_KERNEL)?;
        for _ in 1..nr_cpu_ids() {
            runners.push(Txq::start(qps.clone())?, GFP_KERNEL)?;
        }
        runners
            .iter()
            .try_for_each(|txq| txqs.push(Arc::clone(txq), GFP_KERNEL))?;
        let port = try_pin_init!(Self {
            interface,
            qps,
            keys: Table::new(mr::INDICES)?,
            readers: PerCpuLocks::new()?,
            ahs: Table::new(1..=0xff_ffff)?,
            txqs,
            first_txq: fallback,
            memberships: Quota::new(LIMITS.max_mcast_qp_attach)?,
            members <- new_bh_lock!(KVec::with_capacity(2 * LIMITS.max_mcast_qp_attach as usize, GFP_KERNEL)?),
        });
        Ok((Arc::pin_init(port, GFP_KERNEL)?, runners))
    }

    /// This CPU's. Any other would do too.
    #[inline]
    pub(crate) fn txq(&self) -> &Txq {
        must!(self.txqs.get(CpuId::current().as_u32() as usize)).unwrap_or(&self.first_txq)
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        self.txq().add(counter, 1);
    }

    pub(crate) fn counter(&self, index: usize) -> u64 {
        self.txqs
            .iter()
            .fold(0, |sum, txq| sum.wrapping_add(txq.counter(index)))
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
            self.qps
                .get(number, &rcu::read_lock())
                .map(|qp| qp.receive(&arrival))
        };
        let delivered = match (
            envelope::multicast_mac(envelope.destination),
            header.destination,
        ) {
            (Some(_), MULTICAST_QPN) => self.members.with(|members| {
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
    const HEADERS: u32 = envelope::LONGEST_HEADERS as u32;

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

/// A QP's place in a multicast group.
pub(crate) struct Membership {
    pub(crate) group: Ipv6Addr,
    /// The core attaches once for each LID, which means nothing here, and detaches as often.
    pub(crate) attachments: u32,
    qp: u32,
    port: Arc<Port>,
    _joined: McastGroup,
    _share: Share,
}

impl Membership {
    pub(crate) fn new(
        port: &Arc<Port>,
        group: Ipv6Addr,
        qp: u32,
        owner: Owner<'_>,
    ) -> Result<Self> {
        require(envelope::multicast_mac(group).is_some(), EINVAL)?;
        let share = port.memberships.take(owner)?;
        let joined = McastGroup::join(port.interface, group)?;
        must!(port
            .members
            .with(|members| members.push_within_capacity((group, qp))))
        .map_err(|_| ENOMEM)?;
        Ok(Self {
            group,
            attachments: 1,
            qp,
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
            .with(|members| members.retain(|member| *member != (self.group, self.qp)));
    }
}
