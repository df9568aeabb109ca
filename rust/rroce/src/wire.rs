// SPDX-License-Identifier: GPL-2.0

//! A queue pair's way out.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::cpu::CpuId;
use kernel::prelude::*;
use rgni_provider::{Batch, Frame, Interface, Transmitted};
use rgni_roce::packet::Header;
use rgni_roce::{envelope, Access, Counter, Denied, Link, Path, Remote, Sent, Service, Sink};

use crate::keys::{Keys, Opened};
use crate::lane::Lane;
use crate::params::{BATCH, ECN};

/// Packets from one pair to its own port that may wait.
const LOOPBACK_DEPTH: usize = 256;

/// Packets to the port itself, each with its VLAN.
pub(crate) type Looped = KVec<(Frame, Option<u16>)>;

/// What a pair keeps from one [`Wire`] to the next.
pub(crate) struct Flow {
    /// It steps by one, as the IDs in a batch do.
    ip_id: u16,
    /// It shrinks when the transmit queue turns a batch back, since all of that is lost.
    longest_batch: u16,
    /// The first CPU that it sent from. Packets that change their transmit queue overtake others.
    sender: Option<CpuId>,
    /// The pair is in a lane's line.
    waiting: bool,
    /// Delivery waits until the pair is unlocked, since its lock may be the receiver's.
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

/// Packets that wait for the end of a run.
struct Pending {
    batch: Batch,
    interface: Interface,
    mac: [u8; 6],
}

struct Payload<'a> {
    frame: Frame,
    keys: Keys<'a>,
}

impl Sink for Payload<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<(), Denied> {
        self.frame.append(bytes).ok_or(Denied)
    }

    fn append_memory(&mut self, from: Remote, wanted: Access, length: usize) -> Result<(), Denied> {
        self.keys.open(from, wanted, length, |opened| match opened {
            Opened::Address(memory, address) => memory.append(address, length, &mut self.frame),
            Opened::Offset(pages, offset) => pages.read(offset, length, &mut self.frame),
        })
    }
}

/// For one run of the engine, which must be followed by [`Wire::finish`].
pub(crate) struct Wire<'a> {
    lane: &'a Lane,
    flow: &'a mut Flow,
    keys: Keys<'a>,
    /// Only then can the pair recover a batch that is turned back, and slow down for a mark.
    reliable: bool,
    has_turn: bool,
    pending: Option<Pending>,
}

impl<'a> Wire<'a> {
    pub(crate) fn new(
        lane: &'a Lane,
        flow: &'a mut Flow,
        keys: Keys<'a>,
        service: Service,
    ) -> Self {
        let reliable = service == Service::Reliable;
        Self {
            lane,
            flow,
            keys,
            reliable,
            has_turn: !reliable,
            pending: None,
        }
    }

    /// The pair has reached the head of its line.
    pub(crate) fn grant_turn(&mut self) {
        (self.has_turn, self.flow.waiting) = (true, false);
    }

    pub(crate) fn take_looped(&mut self) -> Looped {
        core::mem::take(&mut self.flow.looped)
    }

    /// Hands what has been collected to the network device.
    #[inline]
    pub(crate) fn finish(&mut self) {
        if self.flush() == Sent::Busy {
            self.lane.add(Counter::Lost, 1);
        }
    }

    /// If it says `Busy`, the caller accounts for the last packet.
    #[inline]
    fn flush(&mut self) -> Sent {
        self.pending
            .take()
            .map_or(Sent::Gone, |pending| self.transmit(pending))
    }

    fn transmit(
        &mut self,
        Pending {
            batch,
            interface,
            mac,
        }: Pending,
    ) -> Sent {
        let (count, longest) = (batch.count(), &mut self.flow.longest_batch);
        let sender = *self.flow.sender.get_or_insert_with(CpuId::current);
        let backlog = self.reliable.then_some(&self.lane.backlog);
        match batch.send(interface, mac, sender, backlog) {
            Transmitted::Queued => {
                *longest = longest.saturating_add((count >= *longest).into());
                self.lane.add(Counter::SentPackets, count);
                self.lane.add(Counter::Batch, 1);
            }
            Transmitted::Refused => self.lane.add(Counter::Lost, count),
            Transmitted::Full => {
                *longest = count / 2;
                self.lane.add(Counter::Lost, count.saturating_sub(1));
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
        header: &Header,
        length: u32,
    ) -> Option<()> {
        let trailer = size.checked_sub(frame.bytes().len())?;
        frame.append_zeros(trailer)?;
        let port = envelope::source_port(path.flow_label, self.keys.pair, header.destination);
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
        self.lane.add(Counter::SentPackets, 1);
        Sent::Gone
    }

    /// A group's members on this port get it too, but not twice if the queue turns it back.
    fn send_alone(&mut self, pending: Pending, copy: Option<Frame>) -> Sent {
        let interface = pending.interface;
        let sent = self.transmit(pending);
        if let Some(copy) = copy.filter(|_| sent == Sent::Gone) {
            self.loop_back(copy, interface);
        }
        sent
    }

    fn queue(&mut self, mut frame: Frame, path: &Path) -> Option<Sent> {
        let (interface, length) = (Interface(path.interface), frame.bytes().len());
        if self
            .pending
            .as_ref()
            .is_some_and(|pending| !pending.batch.has_room(length))
        {
            self.finish();
        }
        let pending = match &mut self.pending {
            Some(pending) => pending.batch.push(frame).and(Some(pending))?,
            None if path.source == path.destination || interface.mac() == Some(path.mac) => {
                return Some(self.loop_back(frame, interface));
            }
            None => {
                let copy = envelope::multicast_mac(path.destination).and_then(|_| frame.copy());
                let pending = Pending {
                    batch: Batch::new(frame)?,
                    interface,
                    mac: path.mac,
                };
                if !self.reliable {
                    return Some(self.send_alone(pending, copy));
                }
                self.pending.insert(pending)
            }
        };
        let longest = self.flow.longest_batch.min(BATCH.get());
        Some(if pending.batch.count() < longest {
            Sent::Gone
        } else {
            self.flush()
        })
    }
}

impl Link for Wire<'_> {
    fn take_turn(&mut self) -> bool {
        if !self.has_turn && !self.flow.waiting {
            self.has_turn = self.lane.admits(self.keys.pair);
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
        let Some(frame) = Frame::with_capacity(size.try_into().map_err(|_| Denied)?) else {
            return Ok(Sent::Busy);
        };
        let mut payload = Payload {
            frame,
            keys: self.keys,
        };
        let headers = envelope::size_before(path).saturating_add(header.size_alone());
        payload.frame.append_zeros(headers).ok_or(Denied)?;
        fill(&mut payload)?;
        let mut frame = payload.frame;
        self.seal(&mut frame, size, path, header, length)
            .ok_or(Denied)?;
        let sent = self.queue(frame, path).ok_or(Denied)?;
        self.flow.ip_id = self.flow.ip_id.wrapping_add(1);
        Ok(sent)
    }
}
