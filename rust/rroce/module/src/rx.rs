// SPDX-License-Identifier: GPL-2.0

//! Where arriving packets go: to the QP with their number, or to the members of their group.

use core::net::Ipv6Addr;

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{new_bh_lock, Datagrams, McastGroup, Receiver, Table};
use rgni_roce::envelope::{self, Icrc, Opened, Recipient};
use rgni_roce::{Counter, MULTICAST_QPN};
use rgni_util::{must, sub};

use crate::check::require;
use crate::limits::LIMITS;
use crate::params::{DIRECT, GRO};
use crate::port::Port;
use crate::quota::{Owner, Quota, Share};

/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_QPN: u32 = 16;

/// A QP, as packets see it.
pub(crate) trait Endpoint: Send + Sync + 'static {
    /// Takes the current packet, and those after it that have the same recipient. Returns how
    /// many. In a softirq. If it is `direct`, no lock is held and no verb is being called.
    fn receive<'a>(&self, packets: &mut impl Datagrams<'a>, vlan: Option<u16>, direct: bool)
        -> u16;
}

/// Packets that are in one piece each.
pub(crate) struct Linear<'a, I>(Option<&'a [u8]>, I);

impl<'a, I: Iterator<Item = &'a [u8]>> Linear<'a, I> {
    pub(crate) fn new(mut packets: I) -> Self {
        Self(packets.next(), packets)
    }
}

impl<'a, I: Iterator<Item = &'a [u8]>> Datagrams<'a> for Linear<'a, I> {
    fn get(&self) -> Option<(&'a [u8], &[&'a [u8]])> {
        Some((self.0?, &[]))
    }

    fn advance(&mut self) {
        self.0 = self.1.next();
    }
}

/// One packet, for one of a group's members.
struct Single<'a>(Option<(&'a [u8], &'a [&'a [u8]])>);

impl<'a> Datagrams<'a> for Single<'a> {
    fn get(&self) -> Option<(&'a [u8], &[&'a [u8]])> {
        self.0
    }

    fn advance(&mut self) {
        self.0 = None;
    }
}

/// An empty table of QPs by their numbers.
pub(crate) fn qp_table<Q: Endpoint>() -> Result<Arc<Table<Q>>> {
    Table::new(FIRST_QPN..=MULTICAST_QPN - 1)
}

/// The receiving side of a port.
#[pin_data]
pub(crate) struct Rx<Q: Endpoint> {
    pub(crate) port: Arc<Port>,
    pub(crate) qps: Arc<Table<Q>>,
    memberships: Quota,
    /// Each multicast group, with each QP in it.
    #[pin]
    members: BhLock<KVec<(Ipv6Addr, u32)>>,
}

impl<Q: Endpoint> Rx<Q> {
    pub(crate) fn new(port: Arc<Port>, qps: Arc<Table<Q>>) -> Result<Arc<Self>> {
        let memberships = Quota::new(LIMITS.max_mcast_qp_attach)?;
        // Processes and kernel clients each have that many.
        let members = KVec::with_capacity(2 * LIMITS.max_mcast_qp_attach as usize, GFP_KERNEL)?;
        let rx = pin_init!(Self { port, qps, memberships, members <- new_bh_lock!(members) });
        Arc::pin_init(rx, GFP_KERNEL)
    }

    /// For a packet that names no QP of ours, but maybe a group.
    #[inline(never)]
    fn dispatch_other(
        &self,
        (head, rest): (&[u8], &[&[u8]]),
        to: Option<Recipient>,
        vlan: Option<u16>,
    ) {
        if let Err(damage) = Opened::new(head, rest, &mut Icrc::new(rgni_provider::crc32)) {
            return self.port.count(damage.into());
        }
        let deliver = |number| {
            let (rcu, packet) = (rcu::read_lock(), &mut Single(Some((head, rest))));
            Some(self.qps.get(number, &rcu)?.receive(packet, vlan, false))
        };
        let delivered = match to {
            Some(Recipient::Group(to)) => self.members.with(|members| {
                let members = members.iter().filter(|(group, _)| *group == to);
                members.fold(None, |any, (_, number)| deliver(*number).or(any))
            }),
            _ => None,
        };
        if delivered.is_none() {
            self.port.count(Counter::Misdirected);
        }
    }

    /// Packets for one QP that follow each other share its look-up and its lock.
    pub(crate) fn dispatch<'a>(
        &self,
        packets: &mut impl Datagrams<'a>,
        vlan: Option<u16>,
        direct: bool,
    ) -> u16 {
        let (mut count, rcu) = (0u16, rcu::read_lock());
        while let Some(packet) = packets.get() {
            let to = envelope::recipient(packet.0, packet.1);
            let taken = match to.and_then(|to| self.qps.get(to.qp()?, &rcu)) {
                Some(qp) => qp.receive(packets, vlan, direct),
                None => {
                    self.dispatch_other(packet, to, vlan);
                    packets.advance();
                    1
                }
            };
            count = count.saturating_add(taken);
        }
        self.port.txq().add(Counter::ReceivedPackets, count);
        count
    }
}

impl<Q: Endpoint> Receiver for Rx<Q> {
    fn aggregates() -> bool {
        GRO.get()
    }

    fn receive<'a>(&self, packets: &mut impl Datagrams<'a>, vlan: Option<u16>) {
        let count = self.dispatch(packets, vlan, DIRECT.get());
        if count > 1 {
            self.port.txq().add(Counter::Aggregated, sub!(count, 1));
        }
    }

    fn note_drop(&self) {
        self.port.count(Counter::ReceivedPackets);
        self.port.count(Counter::ReceiveError);
    }
}

/// A QP's place in a multicast group.
pub(crate) struct Membership<Q: Endpoint> {
    pub(crate) group: Ipv6Addr,
    /// The core attaches once for each LID, which means nothing here, and detaches as often.
    pub(crate) attachments: u32,
    qp: u32,
    rx: Arc<Rx<Q>>,
    _joined: McastGroup,
    _share: Share,
}

impl<Q: Endpoint> Membership<Q> {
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

impl<Q: Endpoint> Drop for Membership<Q> {
    fn drop(&mut self) {
        self.rx
            .members
            .with(|members| members.retain(|member| *member != (self.group, self.qp)));
    }
}
