// SPDX-License-Identifier: GPL-2.0

//! Where arriving packets go: to the QP with their number, or to the members of their group.

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_provider::{Datagrams, Namespace, Receiver, Table};
use rgni_roce::envelope::{self, Icrc, Opened, Recipient};
use rgni_roce::{Counter, Ingress, MULTICAST_QPN};
use rgni_util::sub;

use crate::multicast::Groups;
use crate::params::{DIRECT, GRO};
use crate::port::Port;

/// The numbers below are InfiniBand's own, or kept for such use.
const FIRST_QPN: u32 = 16;

/// A QP, as packets see it.
pub(crate) trait Endpoint: Send + Sync + 'static {
    /// Takes the current packet, and those after it that have the same recipient. Returns how
    /// many. In a softirq. If it is `direct`, no lock is held and no verb is being called.
    fn receive<'a>(&self, packets: &mut impl Datagrams<'a>, ingress: Ingress, direct: bool) -> u16;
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
pub(crate) fn qp_table<Q: Send + Sync>() -> Result<Arc<Table<Q>>> {
    Table::new(FIRST_QPN..=MULTICAST_QPN - 1)
}

/// The receiving side of a port.
pub(crate) struct Rx<Q: Endpoint> {
    pub(crate) port: Arc<Port>,
    pub(crate) qps: Arc<Table<Q>>,
    /// The numbers of all ports' QPs, but for QP1.
    pub(crate) qpns: Arc<Table<()>>,
    pub(crate) groups: Arc<Groups>,
}

impl<Q: Endpoint> Rx<Q> {
    pub(crate) fn new(
        port: Arc<Port>,
        qps: Arc<Table<Q>>,
        qpns: Arc<Table<()>>,
    ) -> Result<Arc<Self>> {
        let groups = Groups::new(port.interface)?;
        Ok(Arc::new(
            Self {
                port,
                qps,
                qpns,
                groups,
            },
            GFP_KERNEL,
        )?)
    }

    /// For a packet that names no QP of ours, but maybe a group.
    #[inline(never)]
    fn dispatch_other(
        &self,
        (head, rest): (&[u8], &[&[u8]]),
        to: Option<Recipient>,
        ingress: Ingress,
    ) {
        if let Err(damage) = Opened::new(head, rest, &mut Icrc::new(rgni_provider::crc32)) {
            return self.port.count(damage.into());
        }
        let deliver = |number| {
            let (rcu, packet) = (rcu::read_lock(), &mut Single(Some((head, rest))));
            Some(self.qps.get(number, &rcu)?.receive(packet, ingress, false))
        };
        let delivered = match to {
            Some(Recipient::Group(to)) => self.groups.with_members(to, |members| {
                members
                    .iter()
                    .fold(None, |any, number| deliver(*number).or(any))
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
        ingress: Ingress,
        direct: bool,
    ) -> u16 {
        let (mut count, rcu) = (0u16, rcu::read_lock());
        while let Some(packet) = packets.get() {
            let to = envelope::recipient(packet.0, packet.1);
            let taken = match to.and_then(|to| self.qps.get(to.qp()?, &rcu)) {
                Some(qp) => qp.receive(packets, ingress, direct),
                None => {
                    self.dispatch_other(packet, to, ingress);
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

    fn recognises(&self, head: &[u8], rest: &[&[u8]]) -> bool {
        match envelope::recipient(head, rest) {
            Some(Recipient::Group(to)) => {
                self.groups.with_members(to, |members| !members.is_empty())
            }
            // Every device has a QP1.
            to => to.and_then(|to| to.qp()).is_some_and(|number| {
                number >= FIRST_QPN && self.qps.get(number, &rcu::read_lock()).is_some()
            }),
        }
    }

    fn receive<'a>(
        &self,
        packets: &mut impl Datagrams<'a>,
        namespace: Namespace,
        vlan: Option<u16>,
    ) {
        let ingress = Ingress {
            namespace: namespace.0,
            vlan,
        };
        let count = self.dispatch(packets, ingress, DIRECT.get());
        if count > 1 {
            self.port.txq().add(Counter::Aggregated, sub!(count, 1));
        }
    }

    fn note_stray(&self) {
        self.port.count(Counter::Stray);
    }

    fn note_drop(&self) {
        self.port.count(Counter::ReceivedPackets);
        self.port.count(Counter::ReceiveError);
    }
}
