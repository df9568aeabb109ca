// SPDX-License-Identifier: GPL-2.0

//! RDMA on the caller's pages, cut to fit the device's queues, and the device's own atomics.

use super::Conn;
use crate::shared::Shared;
use crate::transfer::{PayloadRange, RdmaProgress};
use rgni_atomic::Verb;
use rgni_hal::{Direction, Hal, MappingId, PayloadOf, Rdma, Remote, Work};
use rgni_util::{add, must, sub, Error, Fault, Id, Platform, Result, Unaccepted};

impl<H: Hal> Shared<H> {
    /// Gives a transfer's payload to the device.
    pub(super) fn map(&mut self, id: Id, range: PayloadRange, way: Direction) -> Result<MappingId> {
        let device = self.device.as_mut().ok_or(Error::InvalidState)?;
        let operation = self.operations.get(id)?;
        if H::Platform::fault(Fault::Map) {
            return Err(Error::NoMemory);
        }
        let payload = operation.payload.take().ok_or(Error::NotYet)?;
        let mapped = device.hal.map(payload, range.offset, range.len, way);
        mapped.map_err(|Unaccepted(error, payload)| {
            operation.payload = Some(payload);
            device.mapping_failed(error, self.now);
            error
        })
    }

    /// Gives up the part of a transfer's RDMA that was not posted.
    pub(super) fn abandon_rdma(&mut self, id: Id) {
        if let Ok(rdma) = self.operations.rdma(id) {
            (rdma.next, rdma.failed) = (None, true);
        }
        if let Some((payload, _)) = self.finish_rdma(id) {
            self.operations.restore(id, payload);
        }
    }

    /// Notes the end of one work request. After the last, returns the payload and whether all
    /// of them succeeded.
    pub(crate) fn rdma_completed(&mut self, id: Id, ok: bool) -> Option<(PayloadOf<H>, bool)> {
        let rdma = self.operations.rdma(id).ok()?;
        rdma.in_flight = sub!(rdma.in_flight, 1);
        rdma.failed |= !ok;
        self.finish_rdma(id)
    }

    fn finish_rdma(&mut self, id: Id) -> Option<(PayloadOf<H>, bool)> {
        let transfer = self.operations.transfer(id).ok()?;
        let rdma = (transfer.rdma).filter(|rdma| rdma.in_flight == 0 && rdma.next.is_none())?;
        transfer.rdma = None;
        let device = must!(self.device.as_mut())?;
        device.rdmas = sub!(device.rdmas, 1);
        Some((must!(device.hal.unmap(rdma.mapping)).ok()?, !rdma.failed))
    }
}

impl Conn {
    /// Starts to write `range` of a transfer's payload to the peer, or to read it from there.
    pub(crate) fn start_rdma<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        range: PayloadRange,
        remote: Remote,
        direction: Direction,
    ) -> Result {
        self.room_in_order(shared)?;
        if H::Platform::fault(Fault::Rdma) {
            return Err(Error::Device);
        }
        let mapping = shared.map(id, range, direction)?;
        shared.operations.transfer(id)?.rdma = Some(RdmaProgress {
            mapping,
            direction,
            next: Some((0, remote)),
            in_flight: 0,
            failed: false,
        });
        let device = shared.device()?;
        device.rdmas = add!(device.rdmas, 1);
        self.unposted = Some(id);
        // What does not fit now is posted by a later call, which reports any error.
        let _ = self.continue_rdma(shared);
        Ok(())
    }

    /// Posts the rest of an RDMA that did not fit.
    pub(super) fn continue_rdma<H: Hal>(&mut self, shared: &mut Shared<H>) -> Result {
        let Some(id) = self.unposted else {
            return Ok(());
        };
        let device = shared.device.as_mut().ok_or(Error::InvalidState)?;
        let rdma = shared.operations.rdma(id)?;
        let mapping = rdma.mapping;
        let (most, work): (_, fn(_) -> _) = match rdma.direction {
            Direction::ToDevice => (device.limits.write_sges, Work::Write),
            Direction::FromDevice => (device.limits.read_sges, Work::Read),
        };
        while let Some((first, remote)) = rdma.next {
            self.room(device)?;
            let (count, bytes) = (first..add!(first, most))
                .map_while(|sge| device.hal.sge_len(mapping, sge))
                .fold((0u32, 0u64), |(count, bytes), len| {
                    (count.wrapping_add(1), bytes.wrapping_add(len.into()))
                });
            let request = Rdma {
                mapping,
                first,
                count,
                remote,
            };
            self.post(device, id.to_bits(), work(request))?;
            rdma.in_flight = add!(rdma.in_flight, 1);

            let first = add!(first, count);
            // The peer chose the address, and its device checks it.
            let address = remote.address.wrapping_add(bytes);
            let more = device.hal.sge_len(mapping, first);
            rdma.next = more.map(|_| (first, Remote { address, ..remote }));
        }
        self.unposted = None;
        Ok(())
    }

    /// Posts a verb on a word of the peer's, for the atomic `id`.
    pub(crate) fn post_atomic<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        word: Remote,
        verb: Verb,
    ) -> Result {
        self.room_in_order(shared)?;
        if H::Platform::fault(Fault::Rdma) {
            return Err(Error::Device);
        }
        Ok(self.post(shared.device()?, id.to_bits(), Work::Atomic { word, verb })?)
    }
}
