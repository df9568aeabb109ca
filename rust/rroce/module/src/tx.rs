// SPDX-License-Identifier: GPL-2.0

//! A QP's way out.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::cpu::CpuId;
use kernel::prelude::*;
use rgni_provider::{filters_loopback, Batch, FlowKey, Frame, Interface, Route, Transmitted};
use rgni_roce::packet::Header;
use rgni_roce::{
    envelope, Access, Counter, Denied, Path, QpType, RemoteAddr, Sent, Sink, Transmit,
};
use rgni_util::{add, must, sub};

use crate::mr::Keys;
use crate::params::{BATCH, ECN};
use crate::txq::Txq;

/// Packets from one QP to its own port that may wait.
const LOOPBACK_DEPTH: usize = 256;

/// Packets to the port itself, each with its VLAN.
pub(crate) type Looped = KVec<(Frame, Option<u16>)>;

/// What a QP keeps from one [`Tx`] to the next.
pub(crate) struct Flow {
    /// It steps by one, as the IDs in a batch do.
    ip_id: u16,
    /// It shrinks when the transmit queue turns a batch back, since all of that is lost.
    longest_batch: u16,
    /// The first CPU that it sent from. Packets that change their transmit queue overtake others.
    sender: Option<CpuId>,
    /// The QP is in a TX queue's waiting list.
    waiting: bool,
    /// Delivery waits until the QP is unlocked, since its lock may be the receiver's.
    pub(crate) looped: Looped,
}

impl Flow {
    pub(crate) fn new() -> Self {
        Self {
            ip_id: rgni_base::random_u64() as u16,
            longest_batch: u16::MAX,
            sender: None,
            waiting: false,
            looped: KVec::new(),
        }
    }
}

/// A flow's way out. It is looked up anew in each run, so a change of policy holds at once.
struct Egress {
    flow: FlowKey,
    route: Option<Route>,
    /// Its packets count in the TX queue's backlog. Those that wait for a dead neighbour must not,
    /// since they would hold up the QPs of live ones.
    charged: bool,
}

/// IPsec takes room that the path MTU knows nothing of.
#[cold]
#[inline(never)]
fn adapt_to_ipsec(route: &mut Route, path: &Path) {
    if envelope::may_fragment_under_ipsec(path, route.is_tunnel()) {
        route.allow_fragments();
    }
}

struct FrameSink<'a> {
    frame: Frame,
    keys: Keys<'a>,
}

impl Sink for FrameSink<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<(), Denied> {
        must!(self.frame.append(bytes)).ok_or(Denied)
    }

    fn append_memory(
        &mut self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
    ) -> Result<(), Denied> {
        match self.keys.kernel_memory(from.key, wanted) {
            Some(kernel) => must!(kernel.read(from.address, length, &mut self.frame)).ok_or(Denied),
            None => self.keys.open(from, wanted, length, |pages, offset| {
                pages.read(offset, length, &mut self.frame)
            }),
        }
    }
}

/// For one run of the engine, which must be followed by [`Tx::finish`].
pub(crate) struct Tx<'a> {
    txq: &'a Txq,
    flow: &'a mut Flow,
    keys: Keys<'a>,
    /// Only then can the QP recover a batch that is turned back, and slow down for a mark.
    reliable: bool,
    has_turn: bool,
    egress: Option<Egress>,
    /// Packets that wait for the end of the run, to leave by `egress`.
    pending: Option<Batch>,
}

impl<'a> Tx<'a> {
    pub(crate) fn new(txq: &'a Txq, flow: &'a mut Flow, keys: Keys<'a>, qp_type: QpType) -> Self {
        let reliable = qp_type == QpType::Rc;
        Self {
            txq,
            flow,
            keys,
            reliable,
            has_turn: !reliable,
            egress: None,
            pending: None,
        }
    }

    /// The QP has reached the head of its waiting list.
    pub(crate) fn grant_turn(&mut self) {
        (self.has_turn, self.flow.waiting) = (true, false);
    }

    pub(crate) fn take_looped(&mut self) -> Looped {
        core::mem::take(&mut self.flow.looped)
    }

    /// Hands what has been collected to the IP stack.
    #[inline]
    pub(crate) fn finish(&mut self) {
        if self.flush() == Sent::Busy {
            self.txq.add(Counter::Lost, 1);
        }
    }

    /// If it says `Busy`, the caller accounts for the last packet.
    #[inline]
    fn flush(&mut self) -> Sent {
        self.pending
            .take()
            .map_or(Sent::Gone, |batch| self.transmit(batch))
    }

    fn transmit(&mut self, batch: Batch) -> Sent {
        let (count, longest) = (batch.count(), &mut self.flow.longest_batch);
        let sender = *self.flow.sender.get_or_insert_with(CpuId::current);
        let transmitted = must!(self.egress.as_ref()).and_then(|egress| {
            let backlog = egress.charged.then_some(&self.txq.backlog);
            Some(batch.send(egress.route.as_ref()?, sender, backlog))
        });
        match transmitted.unwrap_or(Transmitted::Refused) {
            Transmitted::Queued => {
                *longest = longest.saturating_add((count >= *longest).into());
                self.txq.add(Counter::SentPackets, count);
                self.txq.add(Counter::Batch, 1);
            }
            Transmitted::Refused => self.txq.add(Counter::Lost, count),
            Transmitted::Full => {
                *longest = count / 2;
                self.txq.add(Counter::Lost, sub!(count, 1));
                return Sent::Busy;
            }
        }
        Sent::Gone
    }

    /// Puts the headers before a payload of that length, and the trailer after it.
    #[inline]
    fn seal(
        &self,
        frame: &mut Frame,
        size: usize,
        path: &Path,
        port: u16,
        header: &Header,
        length: u32,
    ) -> Option<()> {
        let trailer = size.checked_sub(frame.bytes().len())?;
        frame.append_zeros(trailer)?;

        header.emit(
            length as usize,
            envelope::address(frame.bytes(), path, port, self.flow.ip_id)?,
        )?;
        envelope::seal(frame.bytes(), rgni_provider::crc32)
    }

    fn loop_back(&mut self, frame: Frame, interface: Interface) -> Sent {
        let (looped, entry) = (&mut self.flow.looped, (frame, interface.vlan()));
        if looped.len() >= LOOPBACK_DEPTH || looped.push(entry, GFP_NOWAIT | __GFP_NOWARN).is_err()
        {
            return Sent::Busy;
        }
        self.txq.add(Counter::SentPackets, 1);
        Sent::Gone
    }

    /// Makes `egress` the one for that path, and returns whether it takes batches.
    fn find_egress(&mut self, path: &Path, source_port: u16) -> bool {
        let flow = FlowKey {
            source: path.source,
            destination: path.destination,
            interface: Interface(path.interface),
            source_port,
            traffic_class: path.traffic_class & !envelope::ECN,
            flow_label: path.flow_label,
        };
        let egress = match &mut self.egress {
            Some(egress) if egress.flow == flow => egress,
            stale => {
                let route = Route::find(&flow);
                let charged = self.reliable && route.as_ref().is_some_and(Route::is_resolved);
                let egress = stale.insert(Egress {
                    flow,
                    route,
                    charged,
                });
                if let Some(route) = egress.route.as_mut().filter(|route| route.has_ipsec()) {
                    adapt_to_ipsec(route, path);
                }
                egress
            }
        };
        egress.route.as_ref().is_some_and(Route::takes_batches)
    }

    fn send_alone(&mut self, batch: Batch, path: &Path) -> Sent {
        let sent = self.transmit(batch);
        // The stack has given a group's members on this port their copy, so it is not repeated.
        if sent == Sent::Busy && envelope::multicast_mac(path.destination).is_some() {
            self.txq.add(Counter::Lost, 1);
            return Sent::Gone;
        }
        sent
    }

    fn queue(&mut self, mut frame: Frame, path: &Path, port: u16) -> Option<Sent> {
        let length = frame.bytes().len();
        if self
            .pending
            .as_ref()
            .is_some_and(|batch| !batch.has_room(length))
        {
            self.finish();
        }
        let batch = match &mut self.pending {
            Some(batch) => batch.push(frame).and(Some(batch))?,
            // The loopback device would deliver it just so, but could drop or reorder it.
            None if path.source == path.destination
                && !filters_loopback(envelope::is_ipv6(path)) =>
            {
                return Some(self.loop_back(frame, Interface(path.interface)));
            }
            None => {
                let batch = Batch::new(frame)?;
                if !(self.find_egress(path, port) && self.reliable) {
                    return Some(self.send_alone(batch, path));
                }
                self.pending.insert(batch)
            }
        };
        let longest = self.flow.longest_batch.min(BATCH.get());
        Some(if batch.count() < longest {
            Sent::Gone
        } else {
            self.flush()
        })
    }
}

impl Transmit for Tx<'_> {
    fn take_turn(&mut self) -> bool {
        if !self.has_turn && !self.flow.waiting {
            self.has_turn = self.txq.admits(self.keys.qp);
            self.flow.waiting = !self.has_turn;
        }
        self.has_turn
    }

    fn send(
        &mut self,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut dyn Sink) -> Result<(), Denied>,
    ) -> Result<Sent, Denied> {
        let markable = self.reliable && ECN.get() && !header.body.is_control();
        let path = &if markable {
            envelope::markable(path)
        } else {
            *path
        };
        let size = envelope::size(path, header.size(length as usize));
        let Some(frame) = Frame::with_capacity(must!(u16::try_from(size)).map_err(|_| Denied)?)
        else {
            return Ok(Sent::Busy);
        };
        let mut payload = FrameSink {
            frame,
            keys: self.keys,
        };
        let headers = add!(envelope::size_before(path), header.size_alone());
        must!(payload.frame.append_zeros(headers)).ok_or(Denied)?;
        fill(&mut payload)?;
        let mut frame = payload.frame;
        let port = envelope::source_port(path.flow_label, self.keys.qp, header.destination);
        must!(self.seal(&mut frame, size, path, port, header, length)).ok_or(Denied)?;
        let sent = must!(self.queue(frame, path, port)).ok_or(Denied)?;
        self.flow.ip_id = self.flow.ip_id.wrapping_add(1);
        Ok(sent)
    }
}
