// SPDX-License-Identifier: GPL-2.0

//! Sends datagrams from a QP that is rebuilt whenever it has failed.

use crate::{
    chain::Chain,
    cm::{AddressHandle, Path},
    cq::{Batch, Cq, BATCH},
    device::{most, Pd},
    dma::MappedBuffer,
    error::engine_error,
    event_mask::EventMask,
    platform::{DmaBuffer, Table},
    qp::{Qp, QpCap},
    routes::{RouteState, Routes},
};
use kernel::sync::Arc;
use rgni_hal::Direction;
use rgni_mad::{envelope, MadPacket};
use rgni_util::{Error, Id, Result};

const DEPTH: u32 = 255;

/// What the device uses until a send has completed.
struct PostedMad {
    mad: MappedBuffer,
    to: AddressHandle,
}

/// Nobody waits for these sends, so the queue is never armed: each send first
/// collects the completions of those before it.
struct UdQp {
    // Dropped before the flights.
    qp: Qp,
    flights: Table<PostedMad>,
    cq: Arc<Cq>,
    chain: Chain,
    pkey_index: u16,
}

impl UdQp {
    fn new(pd: &Arc<Pd>, event_mask: &Arc<EventMask>, path: &Path) -> kernel::error::Result<Self> {
        let shape = QpCap {
            depth: DEPTH.min(most(pd.device().attributes().max_qp_wr)),
            sges: 1,
            inline: 0,
        };
        let cq = Cq::new(pd.clone(), shape.depth, 0, event_mask.clone())?;
        Ok(Self {
            qp: Qp::unreliable(&cq, path, shape)?,
            flights: Table::new(shape.depth),
            cq,
            chain: Chain::new(1, 1, pd.local_key())?,
            pkey_index: path.pkey_index(),
        })
    }

    /// Frees what has been sent, and says whether the QP still works.
    fn collect(&mut self, batch: &mut Batch) -> bool {
        loop {
            let completions = self.cq.poll(batch);
            for completion in completions {
                if completion.result().is_err() {
                    return false;
                }
                self.flights.remove(Id::from_bits(completion.id()));
            }
            if completions.len() < BATCH {
                return self.qp.failure().is_none();
            }
        }
    }

    /// After [`Error::Device`] the outbox is of no more use.
    fn post(&mut self, flight: PostedMad) -> Result {
        let id = self.flights.insert(flight)?;
        let flight = self.flights.get(id).ok_or(Error::Device)?;
        self.chain.clear();
        self.chain
            .datagram(id.to_bits(), flight.mad.sge(), &flight.to)
            // SAFETY: The flight stays until its completion, or until the QP is dropped.
            .and_then(|()| unsafe { self.qp.post(&mut self.chain) })
            .map_err(|_| Error::Device)
    }
}

pub(crate) struct Sender {
    outbox: Option<UdQp>,
    pd: Arc<Pd>,
    event_mask: Arc<EventMask>,
}

impl Sender {
    pub(crate) fn new(pd: Arc<Pd>, event_mask: Arc<EventMask>) -> Self {
        Self {
            outbox: None,
            pd,
            event_mask,
        }
    }

    /// Sends now, or leaves the MAD with the look-up of its route.
    pub(crate) fn send(
        &mut self,
        routes: &mut Routes,
        mad: MadPacket,
        batch: &mut Batch,
    ) -> Result {
        match routes.get(mad.datagram.to.address)? {
            RouteState::Known(path) => return self.post(path, &mad, batch),
            RouteState::Searching(waiting) => waiting.mad = Some(mad),
            RouteState::Unreachable => {}
        }
        Ok(())
    }

    /// The same, but it renews no path, and starts a look-up only while few are running.
    pub(crate) fn send_optional(
        &mut self,
        routes: &mut Routes,
        mad: MadPacket,
        batch: &mut Batch,
    ) -> Result {
        match routes.peek(mad.datagram.to.address) {
            Some(path) => self.post(path, &mad, batch),
            None if routes.has_spare_lookups() => self.send(routes, mad, batch),
            None => Ok(()),
        }
    }

    fn post(&mut self, path: &Path, mad: &MadPacket, batch: &mut Batch) -> Result {
        // First, since it gives back the AHs of earlier sends.
        self.outbox = self.outbox.take().and_then(|mut outbox| {
            (outbox.collect(batch) && outbox.pkey_index == path.pkey_index()).then_some(outbox)
        });
        let mut bytes = DmaBuffer::new(envelope::SIZE, None)?;
        bytes.copy_from_slice(&mad.emit());
        let flight = PostedMad {
            mad: MappedBuffer::new(&self.pd, bytes, envelope::SIZE, Direction::ToDevice)?,
            to: AddressHandle::new(path).map_err(engine_error)?,
        };
        let mut outbox = match self.outbox.take() {
            Some(outbox) => outbox,
            None => UdQp::new(&self.pd, &self.event_mask, path).map_err(engine_error)?,
        };
        let posted = outbox.post(flight);
        self.outbox = (posted != Err(Error::Device)).then_some(outbox);
        posted
    }
}
