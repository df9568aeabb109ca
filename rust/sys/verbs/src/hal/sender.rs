// SPDX-License-Identifier: GPL-2.0

//! Sends datagrams from a queue pair that is rebuilt whenever it has failed.

use crate::{
    chain::Chain,
    cm::{AddressHandle, Path},
    cq::{Batch, Cq, BATCH},
    device::Pd,
    dma::MappedBuffer,
    envelope::{self, MAD_SIZE},
    error::engine_error,
    platform::{Buffer, Table},
    qp::{Qp, Shape},
    signals::Signals,
};
use kernel::sync::Arc;
use rgni_engine::{Error, Id, Result};
use rgni_hal::{Datagram, Direction};

const DEPTH: u32 = 255;

/// What the device uses until a send has completed.
struct Flight {
    mad: MappedBuffer,
    to: AddressHandle,
}

/// Nobody waits for these sends, so the queue is never armed: each send first
/// collects the completions of those before it.
struct Channel {
    // Dropped before the flights.
    qp: Qp,
    flights: Table<Flight>,
    cq: Arc<Cq>,
    chain: Chain,
    pkey_index: u16,
}

impl Channel {
    fn new(pd: &Arc<Pd>, signals: &Arc<Signals>, path: &Path) -> kernel::error::Result<Self> {
        let shape = Shape {
            depth: DEPTH.min(pd.device().attributes().max_qp_wr.unsigned_abs()),
            segments: 1,
            inline: 0,
        };
        let cq = Cq::new(pd.clone(), shape.depth, 0, signals.clone())?;
        Ok(Self {
            qp: Qp::unreliable(&cq, path, shape)?,
            flights: Table::new(shape.depth),
            cq,
            chain: Chain::new(1, 1, pd.local_key())?,
            pkey_index: path.pkey_index(),
        })
    }

    /// Frees what has been sent, and says whether the queue pair still works.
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

    /// After [`Error::Device`] the channel is of no more use.
    fn post(&mut self, flight: Flight) -> Result {
        let id = self.flights.insert(flight)?;
        let flight = self.flights.get(id).ok_or(Error::Device)?;
        self.chain.clear();
        self.chain
            .datagram(id.to_bits(), flight.mad.segment(), &flight.to)
            // SAFETY: The flight stays until its completion, or until the queue pair is dropped.
            .and_then(|()| unsafe { self.qp.post(&mut self.chain) })
            .map_err(|_| Error::Device)
    }
}

pub(super) struct Sender {
    channel: Option<Channel>,
    pd: Arc<Pd>,
    signals: Arc<Signals>,
}

impl Sender {
    pub(super) fn new(pd: Arc<Pd>, signals: Arc<Signals>) -> Self {
        Self {
            channel: None,
            pd,
            signals,
        }
    }

    pub(super) fn send(&mut self, path: &Path, datagram: &Datagram, batch: &mut Batch) -> Result {
        let mut mad = Buffer::new(MAD_SIZE)?;
        mad.copy_from_slice(&envelope::emit(datagram));
        let flight = Flight {
            mad: MappedBuffer::new(&self.pd, mad, MAD_SIZE, Direction::ToDevice)?,
            to: AddressHandle::new(path).map_err(engine_error)?,
        };
        let working = self.channel.take().and_then(|mut channel| {
            (channel.collect(batch) && channel.pkey_index == path.pkey_index()).then_some(channel)
        });
        let mut channel = match working {
            Some(channel) => channel,
            None => Channel::new(&self.pd, &self.signals, path).map_err(engine_error)?,
        };
        let posted = channel.post(flight);
        self.channel = (posted != Err(Error::Device)).then_some(channel);
        posted
    }
}
