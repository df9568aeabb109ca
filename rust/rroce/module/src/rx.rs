// SPDX-License-Identifier: GPL-2.0

//! Where arriving packets go: to the QP with their number, or to the members of their group.

use core::net::Ipv6Addr;

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, McastGroup, Receiver, Table};
use rgni_roce::envelope::{self, Damage, Opened};
use rgni_roce::packet::Header;
use rgni_roce::{Arrival, Counter, MULTICAST_QPN};
use rgni_util::must;

use crate::check::require;
use crate::limits::LIMITS;
use crate::port::Port;
use crate::quota::{Owner, Quota, Share};

/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_QPN: u32 = 16;

/// A QP, as packets see it.
pub(crate) trait Recipient: Send + Sync + 'static {
    /// Takes a packet whose ICRC is right. In a softirq.
    fn receive(&self, arrival: &Arrival<'_>);
}

/// An empty table of QPs by their numbers.
pub(crate) fn qp_table<Q: Recipient>() -> Result<Arc<Table<Q>>> {
    Table::new(FIRST_QPN..=MULTICAST_QPN - 1)
}

/// The receiving side of a port.
#[pin_data]
pub(crate) struct Rx<Q: Recipient> {
    pub(crate) port: Arc<Port>,
    pub(crate) qps: Arc<Table<Q>>,
    memberships: Quota,
    /// Each multicast group, with each QP in it.
    #[pin]
    members: BhLock<KVec<(Ipv6Addr, u32)>>,
}

impl<Q: Recipient> Rx<Q> {
    pub(crate) fn new(port: Arc<Port>, qps: Arc<Table<Q>>) -> Result<Arc<Self>> {
        let memberships = Quota::new(LIMITS.max_mcast_qp_attach)?;
        // Processes and kernel clients each have that many.
        let members = KVec::with_capacity(2 * LIMITS.max_mcast_qp_attach as usize, GFP_KERNEL)?;
        let rx = pin_init!(Self { port, qps, memberships, members <- new_bh_lock!(members) });
        Arc::pin_init(rx, GFP_KERNEL)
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

impl<Q: Recipient> Receiver for Rx<Q> {
    const HEADERS: u32 = envelope::LONGEST_HEADERS as u32;

    fn receive(&self, head: &mut [u8], rest: &[&[u8]], vlan: Option<u16>) {
        self.port.count(Counter::ReceivedPackets);
        if let Err(why) = self.dispatch(head, rest, vlan) {
            self.port.count(why);
        }
    }

    fn note_drop(&self) {
        self.port.count(Counter::ReceivedPackets);
        self.port.count(Counter::ReceiveError);
    }
}

/// A QP's place in a multicast group.
pub(crate) struct Membership<Q: Recipient> {
    pub(crate) group: Ipv6Addr,
    /// The core attaches once for each LID, which means nothing here, and detaches as often.
    pub(crate) attachments: u32,
    qp: u32,
    rx: Arc<Rx<Q>>,
    _joined: McastGroup,
    _share: Share,
}

impl<Q: Recipient> Membership<Q> {
    pub(crate) fn new(rx: &Arc<Rx<Q>>, group: Ipv6Addr, qp: u32, owner: Owner<'_>) -> Result<Self> {
        require(envelope::multicast_mac(group).is_some(), EINVAL)?;
        let share = rx.memberships.take(owner)?;
        let joined = McastGroup::join(rx.port.interface, group)?;
        must!(rx
            .members
            .with(|members| members.push_within_capacity((group, qp))))
        .map_err(|_| ENOMEM)?;
        Ok(Self {
            group,
            attachments: 1,
            qp,
            rx: rx.clone(),
            _joined: joined,
            _share: share,
        })
    }
}

impl<Q: Recipient> Drop for Membership<Q> {
    fn drop(&mut self) {
        self.rx
            .members
            .with(|members| members.retain(|member| *member != (self.group, self.qp)));
    }
}
