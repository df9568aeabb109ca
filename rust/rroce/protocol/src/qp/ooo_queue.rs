// SPDX-License-Identifier: GPL-2.0

//! Copies of the packets that came after a gap, so that only the gap has to be sent again.

use super::context::{Arrival, QpContext};
use crate::packet::Header;
use crate::{Bytes, Heap, Host, Psn, QpInit, QpType};
use rgni_util::{add, must, sub, Instant, Span, Storage};

/// A peer that has not filled the gap by then may never, and others need the memory.
const LIFETIME: Span = Span::secs(1);

pub(super) struct OooQueue<M: Heap> {
    slots: M::Vec<Option<(Psn, M::PacketCopy)>>,
    count: u32,
    expires: Instant,
}

/// A packet that has been taken out again.
pub(super) struct Kept<M: Heap>(M::PacketCopy);

impl<M: Heap> Kept<M> {
    pub(super) fn parse(&self) -> Option<(Header, Bytes<'_>)> {
        must!(Header::parse((*self.0).into()))
    }
}

impl<M: Heap> OooQueue<M> {
    pub(super) fn new(init: &QpInit) -> Option<Self> {
        let keeps = init.fast_recovery && init.qp_type == QpType::Rc;
        let capacity = if keeps {
            init.window.checked_next_power_of_two()?
        } else {
            0
        };
        Some(Self {
            slots: Storage::filled(capacity as usize, || None).ok()?,
            count: 0,
            expires: Instant::NEVER,
        })
    }

    pub(super) fn footprint(&self) -> usize {
        core::mem::size_of_val(&*self.slots)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn slot(&mut self, psn: Psn) -> Option<&mut Option<(Psn, M::PacketCopy)>> {
        let mask = self.slots.len().wrapping_sub(1);
        must!(self.slots.get_mut(psn.get() as usize & mask))
    }

    /// Keeps a packet, if it fits the path, lies within a window of the one that is due and there
    /// is memory.
    pub(super) fn keep(
        &mut self,
        context: &QpContext<'_, impl Host>,
        due: Psn,
        arrival: &Arrival<'_>,
    ) -> Option<()> {
        let (header, payload) = (&arrival.header, arrival.payload);
        let fits = payload.len() <= context.attributes.mtu.bytes() as usize;
        (fits && (header.psn.since(due) as usize) < self.slots.len()).then_some(())?;
        let mut copy = M::packet_copy(header.size(payload.len()))?;
        must!(payload.copy_to(0, must!(header.emit(payload.len(), &mut copy))?))?;
        if self.is_empty() {
            self.expires = context.now.after(LIFETIME);
        }
        let old = self.slot(header.psn)?.replace((header.psn, copy));
        self.count = add!(self.count, old.is_none().into());
        Some(())
    }

    /// The first packet from `due` on. Those that it has passed are dropped on the way.
    pub(super) fn first(&mut self, due: Psn) -> Option<Psn> {
        for psn in (0..self.slots.len() as u32).map(|ahead| due.plus(ahead)) {
            (!self.is_empty()).then_some(())?;
            match self.slot(psn)? {
                Some((kept, _)) if *kept == psn => return Some(psn),
                Some(_) => drop(self.take(psn, Instant(0))),
                None => {}
            }
        }
        None
    }

    /// Takes out the packet that `first` has found.
    pub(super) fn take(&mut self, psn: Psn, now: Instant) -> Option<Kept<M>> {
        let (_, copy) = must!(self.slot(psn)?.take())?;
        self.count = sub!(self.count, 1);
        self.expires = self.expires.max(now.after(LIFETIME));
        Some(Kept(copy))
    }

    pub(super) fn clear(&mut self) {
        if core::mem::take(&mut self.count) != 0 {
            self.slots.fill_with(|| None);
        }
    }

    /// Drops the packets if they have waited too long. Returns when to call again.
    pub(super) fn expire(&mut self, now: Instant) -> Instant {
        if now >= self.expires {
            self.clear();
        }
        if self.is_empty() {
            Instant::NEVER
        } else {
            self.expires
        }
    }
}
