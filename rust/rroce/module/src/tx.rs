// SPDX-License-Identifier: GPL-2.0

//! A QP's way out: its frames get their envelopes, and leave in batches.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::cpu::CpuId;
use kernel::prelude::*;
use rgni_provider::{
    filters_loopback, Batch, FlowKey, Frame, FrameWriter, Packet, Route, Transmitted,
};
use rgni_roce::envelope::{self, Template, ICRC};
use rgni_roce::extension::LARGEST_FRAME;
use rgni_roce::{Access, Counter, Egress, Ingress, Path, QpType, RemoteAddr, Sent, Transmit};
use rgni_util::{add, must, sub};

use crate::convert;
use crate::mr::Keys;
use crate::params::{BATCH, ECN};
use crate::txq::Txq;

/// Packets from one QP to its own port that may wait.
const LOOPBACK_DEPTH: usize = 512;
/// More than the longest run has.
const ENDED_FRAMES: usize = 96;
/// A frame up to this size is copied, so that it does not keep a large page in use.
const SHORT_FRAME: usize = 256;

/// Packets to the port itself, with where they count as having come in.
pub(crate) type Looped = KVec<(Packet, Ingress)>;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind {
    markable: bool,
    uso: bool,
}

/// Where frames are made. They cannot leave at once, since a key's lock may be held.
pub(crate) struct Workspace {
    writer: FrameWriter,
    uso: bool,
    ended: KVec<(Frame, Kind)>,
}

impl Workspace {
    pub(crate) fn new() -> Result<KBox<Self>> {
        let workspace = Self {
            writer: FrameWriter::default(),
            uso: false,
            ended: KVec::with_capacity(ENDED_FRAMES, GFP_KERNEL)?,
        };
        Ok(KBox::new(workspace, GFP_KERNEL)?)
    }
}

/// What a QP keeps from one [`Tx`] to the next.
pub(crate) struct Flow {
    /// That of its latest path and UDP port.
    template: Option<(Path, u16, Template)>,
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
            template: None,
            ip_id: rgni_base::random_u64() as u16,
            longest_batch: u16::MAX,
            sender: None,
            waiting: false,
            looped: KVec::new(),
        }
    }
}

/// A flow's way out. It is looked up anew in each run, so a change of policy holds at once.
enum Way {
    Unknown,
    Refused,
    /// The loopback device would deliver them just so, but could drop or reorder them.
    Looped(Ingress),
    /// Unless it is resolved, its packets wait for a neighbour or for keys. They then must not
    /// count in the backlog, which would hold up the QPs of live peers, nor keep large pages.
    Routed {
        route: Route,
        is_resolved: bool,
    },
}

impl Way {
    #[inline(never)]
    fn find(path: &Path, source_port: u16) -> Self {
        let interface = convert::interface(path);
        // Where links share an address, the QP at the other end may be another link's.
        if path.source == path.destination
            && !interface.is_shared()
            && !filters_loopback(interface.namespace, envelope::is_ipv6(path))
        {
            return Self::Looped(Ingress {
                namespace: path.namespace,
                vlan: interface.vlan(),
            });
        }
        let Some(mut route) = Route::find(&FlowKey {
            source: path.source,
            destination: path.destination,
            interface,
            source_port,
            traffic_class: path.traffic_class & !envelope::ECN,
            flow_label: path.flow_label,
        }) else {
            return Self::Refused;
        };
        // IPsec takes room that the path MTU knows nothing of.
        if route.has_ipsec() && envelope::may_fragment_under_ipsec(path, route.is_tunnel()) {
            route.allow_fragments();
        }
        let is_resolved = route.is_resolved();
        Self::Routed { route, is_resolved }
    }
}

/// Whether packets on `path` never leave this host, so that no port's MTU limits them.
pub(crate) fn is_local(path: &Path) -> bool {
    match Way::find(path, 0) {
        Way::Looped(_) => true,
        Way::Routed { route, .. } => route.is_local(),
        Way::Unknown | Way::Refused => false,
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
    is_multicast: bool,
    way: Way,
    workspace: Option<KBox<Workspace>>,
    /// Packets that wait for the end of the run, to leave by `way`.
    pending: Option<(Batch, Kind)>,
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
            is_multicast: false,
            way: Way::Unknown,
            workspace: None,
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

    #[inline]
    fn send_pending(&mut self) {
        if self.flush() == Sent::Busy {
            self.txq.add(Counter::Lost, 1);
        }
    }

    /// Hands what has been collected to the IP stack.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.send_pending();
        if let Some(workspace) = self.workspace.take() {
            self.txq.workspace.with(|place| *place = Some(workspace));
        }
    }

    /// If it says `Busy`, the caller accounts for the last packet.
    #[inline]
    fn flush(&mut self) -> Sent {
        self.pending
            .take()
            .map_or(Sent::Gone, |(batch, _)| self.transmit(batch))
    }

    fn transmit(&mut self, batch: Batch) -> Sent {
        let (count, longest) = (batch.count(), &mut self.flow.longest_batch);
        let segmented = if batch.has_segments() { count } else { 0 };
        let sender = *self.flow.sender.get_or_insert_with(CpuId::current);
        let transmitted = match &self.way {
            Way::Routed { route, is_resolved } => {
                let backlog = (self.reliable && *is_resolved).then_some(&self.txq.backlog);
                batch.send(route, sender, backlog)
            }
            _ => Transmitted::Refused,
        };
        match transmitted {
            Transmitted::Queued => {
                *longest = longest.saturating_add((count >= *longest).into());
                self.txq.add(Counter::SentPackets, count);
                self.txq.add(Counter::Segmented, segmented);
                self.txq.add(Counter::Batch, 1);
            }
            // The stack has given a group's members on this port their copy, so it is not repeated.
            Transmitted::Full if !self.is_multicast => {
                *longest = count / 2;
                self.txq.add(Counter::Lost, sub!(count, 1));
                return Sent::Busy;
            }
            _ => self.txq.add(Counter::Lost, count),
        }
        Sent::Gone
    }

    /// The most packets in a batch.
    fn batch(&self) -> u16 {
        match &self.way {
            Way::Routed { route, .. } if self.reliable && route.takes_batches() => {
                self.flow.longest_batch.min(BATCH.get()).max(1)
            }
            _ => 1,
        }
    }

    /// Seals a frame, and adds it to the pending batch or starts the next.
    #[inline]
    fn queue(&mut self, mut frame: Frame, kind: Kind) -> Option<Sent> {
        let (id, length) = (self.flow.ip_id, frame.bytes().len());
        self.flow.ip_id = id.wrapping_add(1);
        let (_, _, template) = must!(self.flow.template.as_mut())?;
        must!(template.seal(frame.bytes(), id))?;
        if let Some((batch, _)) = self.pending.as_mut().filter(|it| kind.uso && it.1 == kind) {
            match batch.push_segment(frame) {
                Ok(()) => return Some(Sent::Gone),
                Err(unfit) => frame = unfit,
            }
        }
        let headers = must!(template.headers(length, id, kind.markable))?;
        let waits = matches!(self.way, Way::Routed { is_resolved, .. } if !is_resolved);
        let mut packet = Packet::new(headers.bytes(), frame, waits || length <= SHORT_FRAME)?;
        if let Way::Looped(ingress) = self.way {
            let flags = GFP_NOWAIT | __GFP_NOWARN;
            self.flow.looped.push((packet, ingress), flags).ok()?;
            self.txq.add(Counter::SentPackets, 1);
            return Some(Sent::Gone);
        }
        if let Some((batch, _)) = self.pending.as_mut().filter(|it| !kind.uso && !it.1.uso) {
            match batch.push(packet) {
                Ok(()) => return Some(Sent::Gone),
                Err(unfit) => packet = unfit,
            }
        }
        let sent = self.flush();
        self.pending = (sent == Sent::Gone).then(|| (Batch::new(packet), kind));
        Some(sent)
    }

    #[inline]
    fn writer(&mut self) -> Option<&mut FrameWriter> {
        Some(&mut must!(self.workspace.as_mut())?.writer)
    }

    /// Has `read` copy each portion of `length` bytes, with the number of those before it.
    #[inline]
    fn copy(
        &mut self,
        length: usize,
        mut portion: impl FnMut(&mut Self, usize) -> Option<usize>,
        read: impl Fn(u64, usize, &mut FrameWriter) -> Option<()>,
    ) -> Option<()> {
        let mut done = 0;
        while done < length {
            let bytes = portion(self, sub!(length, done))?;
            read(done as u64, bytes, self.writer()?)?;
            done = add!(done, bytes);
        }
        Some(())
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

    fn route(&mut self, path: &Path, qp: u32) -> Egress {
        let port = envelope::source_port(path.flow_label, self.keys.qp, qp);
        let template = &self.flow.template;
        let is_same = template
            .as_ref()
            .is_some_and(|it| (&it.0, it.1) == (path, port));
        if !is_same {
            self.send_pending();
            let template = must!(Template::new(path, port, rgni_provider::crc32));
            self.flow.template = template.map(|template| (*path, port, template));
        }
        if !is_same || matches!(self.way, Way::Unknown) {
            self.way = Way::find(path, port);
            self.is_multicast = envelope::multicast_mac(path.destination).is_some();
        }
        let (room, batch, has_uso) = match &self.way {
            Way::Routed { route, is_resolved } => (
                route
                    .mtu()
                    .saturating_sub(add!(envelope::size_before(path), ICRC)),
                // A run is repeated whole if the transmit queue turns any of it back.
                self.flow.longest_batch.max(1),
                route.has_uso() && *is_resolved && BATCH.get() > 1,
            ),
            Way::Looped(_) => (LARGEST_FRAME, u16::MAX, false),
            Way::Unknown | Way::Refused => (0, u16::MAX, false),
        };
        Egress {
            room,
            batch: batch.min(BATCH.get()).into(),
            has_uso,
        }
    }

    #[inline]
    fn begin(&mut self, size: usize, uso: bool) -> Option<()> {
        if self.workspace.is_none() {
            self.workspace = self.txq.workspace.with(Option::take);
        }
        let workspace = self.workspace.as_mut()?;
        let has_room = workspace.ended.len() < ENDED_FRAMES;
        (has_room && self.flow.looped.len() < LOOPBACK_DEPTH).then_some(())?;
        workspace.uso = uso;
        let size = must!(u16::try_from(add!(size, ICRC))).ok()?;
        workspace.writer.begin(size, !uso)
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) -> Option<()> {
        self.writer()?.append(bytes)
    }

    #[inline]
    fn append_zeros(&mut self, length: usize) -> Option<()> {
        self.writer()?.append_zeros(length)
    }

    #[inline]
    fn append_memory(
        &mut self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        portion: impl FnMut(&mut Self, usize) -> Option<usize>,
    ) -> Option<()> {
        let keys = self.keys;
        if let Some(kernel) = keys.kernel_memory(from.key, wanted) {
            return self.copy(length, portion, |done, bytes, to| {
                must!(kernel.read(from.address.wrapping_add(done), bytes, to))
            });
        }
        let copied = keys.open(from, wanted, length, |pages, offset| {
            self.copy(length, portion, |done, bytes, to| {
                pages.read(offset.checked_add(done)?, bytes, to)
            })
        });
        copied.ok()
    }

    #[inline]
    fn end(&mut self, length: usize, markable: bool) {
        let Some(workspace) = must!(self.workspace.as_mut()) else {
            return;
        };
        workspace.writer.truncate(length);
        if length != 0 {
            must!(workspace.writer.append(&[0; ICRC]));
        }
        let kind = Kind {
            markable: markable && self.reliable && ECN.get(),
            uso: workspace.uso,
        };
        if let Some(frame) = workspace.writer.end() {
            must!(workspace.ended.push_within_capacity((frame, kind)).ok());
        }
    }

    fn commit(&mut self) -> Sent {
        let Some(workspace) = self.workspace.as_mut().filter(|it| !it.ended.is_empty()) else {
            return Sent::Gone;
        };
        let (mut ended, most) = (core::mem::take(&mut workspace.ended), self.batch());
        ended.reverse();
        let mut sent = Sent::Gone;
        while let Some((frame, kind)) = ended.pop().filter(|_| sent == Sent::Gone) {
            sent = self.queue(frame, kind).unwrap_or_else(|| {
                // The next IP ID does not follow theirs.
                self.send_pending();
                Sent::Busy
            });
            if self.pending.as_ref().is_some_and(|it| it.0.count() >= most) && sent == Sent::Gone {
                sent = self.flush();
            }
        }
        ended.clear();
        if let Some(workspace) = must!(self.workspace.as_mut()) {
            workspace.ended = ended;
        }
        sent
    }
}
