// SPDX-License-Identifier: GPL-2.0

//! Offers, moves and checks the pieces of a transfer.

use super::TransferStep;
use crate::frames::Contents;
use crate::history::History;
use crate::session::{spoiled_if, Session};
use crate::shared::{count, tally, SendError, Shared, PROTOCOL_ERROR};
use crate::{Cause, Checksum, Dialect, Notice, Outcome};
use rgni_fabric::{Domain, EndpointId, MrAccess, PayloadRange, RegistrationId};
use rgni_hal::{Hal, PayloadOf, Remote};
use rgni_util::{add, must, sub, Error, Fault, Id, Payload, Platform, Result, Span, Unaccepted};
use rgni_wire::frame::{Builder, FrameRecord, Offer, PieceReport, Verdict, CONTROL_SIZE};

impl<H: Hal> Shared<H> {
    /// The checksum of a reported piece, or zero.
    fn piece_checksum(&mut self, id: Id, report: &PieceReport) -> Result<u16> {
        let payload = self.operation(id)?.payload.take();
        let payload = must!(payload).ok_or(Error::InvalidState)?;
        let checksum = self.checksum(&payload, range_of(report));
        self.operations.restore(id, payload);
        Ok(checksum)
    }

    /// Gives a report its checksum, if either side wants one.
    fn sum_report(&mut self, id: Id, report: &mut PieceReport, peer_wants: bool) -> Result {
        let spoil = H::Platform::fault(Fault::SpoilBulk);
        if peer_wants || spoil || self.settings.checksum == Checksum::Bulk {
            report.checksum = spoiled_if(spoil, self.piece_checksum(id, report)?);
        }
        Ok(())
    }

    /// Checks that a piece may start now.
    fn admit_piece(&mut self, id: Id) -> Result<(), SendError> {
        if self.is_drained() {
            return Err(SendError::Wait);
        }
        // A limit on the rate may delay a transfer, but must not make it time out.
        let (started, patience) = (self.operation(id)?.started, self.settings.timeout.0 / 2);
        if !self.throttle.admits(&self.settings, self.now)
            && !self.has_expired(started, started, Span(patience))
        {
            count(&mut self.counters.throttled);
            return Err(SendError::Starved);
        }
        Ok(())
    }

    /// Hands an operation's payload to a call of the domain, and takes it back if that fails.
    fn lend<T>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut Domain<H>, PayloadOf<H>) -> Result<T, Unaccepted<Option<PayloadOf<H>>>>,
    ) -> Result<T> {
        let domain = self.domain.as_mut().ok_or(Error::InvalidState)?;
        let operation = must!(self.operations.all.get_mut(id)).ok_or(Error::NoMatch)?;
        let payload = operation.payload.take().ok_or(Error::NotYet)?;
        call(domain, payload).map_err(|Unaccepted(error, payload)| {
            operation.payload = payload;
            error
        })
    }
}

fn range_of(report: &PieceReport) -> PayloadRange {
    PayloadRange {
        offset: report.offset,
        len: report.len,
    }
}

impl<P: Platform> Session<P> {
    pub(super) fn close_key<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
        key: RegistrationId,
    ) -> Result {
        let closed = shared.domain()?.deregister(key, id.to_bits())?;
        shared.transfer(id)?.step = TransferStep::Closing;
        if let Some(payload) = closed {
            shared.operations.restore(id, payload);
            self.payload_returned(shared, history, id, true)?;
        }
        Ok(())
    }

    /// Goes on with a transfer whose pages the fabric has given back.
    pub(crate) fn payload_returned<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
        succeeded: bool,
    ) -> Result {
        let concluded = shared.operation(id)?.outcome.is_some();
        let transfer = shared.transfer(id)?;
        match transfer.step {
            TransferStep::Reading(report, offer) if succeeded => {
                transfer.moved = add!(report.offset, report.len);
                transfer.step = TransferStep::Read(report, offer);
            }
            TransferStep::Closing => {
                transfer.step = TransferStep::Offer;
                if let Some(report) = transfer.report.take().filter(|_| !concluded) {
                    return self.count_piece(shared, history, id, report);
                }
            }
            _ => {}
        }
        self.settle(shared, id)
    }

    fn count_piece<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
        report: PieceReport,
    ) -> Result {
        let ours = match report.checksum {
            0 => 0,
            _ => shared.piece_checksum(id, &report)?,
        };
        if ours != 0 && ours != report.checksum {
            count(&mut shared.counters.checksum_errors);
            let mut start = [0; 16];
            if let Some(payload) = &shared.operation(id)?.payload {
                let room = start.get_mut(..report.len.min(16) as usize);
                payload.read(report.offset, room.unwrap_or_default())?;
            }
            history.note(shared.now, Notice::Corrupt(start));
            let outcome = Outcome::Unknown(Cause::Checksum);
            return self.conclude(shared, id, outcome, Some(Verdict::Corrupt));
        }
        tally(&mut shared.counters.checksums_verified, (ours != 0).into());
        let moved = add!(report.offset, report.len);
        shared.transfer(id)?.moved = moved;
        if report.last || moved == shared.operation(id)?.size {
            let verdict = Some(Verdict::Moved(moved));
            return self.conclude(shared, id, Outcome::Delivered(moved), verdict);
        }
        self.settle(shared, id)
    }

    /// Lets the transfers that are due take a step, as long as the frame has room.
    pub(in crate::session) fn step_transfers<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        endpoint: EndpointId,
        builder: &mut Builder<'_>,
        contents: &mut Contents,
    ) -> Result<(), SendError> {
        let mut blocked = Ok(());
        for _ in 0..self.due.len() {
            // A frame can close one key only.
            if builder.room() < CONTROL_SIZE || contents.invalidate.is_some() {
                break;
            }
            let Some(id) = self.due.pop(&mut shared.operations.all) else {
                break;
            };
            match self.step(shared, history, endpoint, id) {
                Ok(None) => {}
                Ok(Some((record, used_key))) => {
                    must!(builder.push(&record)).map_err(|_| Error::InvalidState)?;
                    let allowed = self.terms.features & Dialect::REMOTE_INVALIDATE != 0;
                    contents.invalidate = used_key.filter(|_| allowed);
                }
                // The others go on: one of them may free what this one lacks.
                Err(trouble @ (SendError::Wait | SendError::Starved)) => {
                    self.due.push(&mut shared.operations.all, id);
                    if blocked != Err(SendError::Starved) {
                        blocked = Err(trouble);
                    }
                }
                Err(trouble) => return Err(trouble),
            }
        }
        blocked
    }

    /// Returns a record for the peer, with the key of the peer's that it is done with.
    fn step<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        endpoint: EndpointId,
        id: Id,
    ) -> Result<Option<(FrameRecord<'static>, Option<u32>)>, SendError> {
        let operation = shared.operation(id)?;
        let resting = operation.outcome.is_some() || operation.payload.is_none();
        let transfer = shared.transfer(id)?;
        let name = transfer.id;
        let stepped = match (transfer.step, transfer.offer) {
            (TransferStep::Close(key), _) => {
                self.close_key(shared, history, id, key).map(|()| None)
            }
            _ if resting => Ok(None),
            (TransferStep::Offer, _) => {
                shared.admit_piece(id)?;
                offer_piece(shared, endpoint, id).map(|o| Some((FrameRecord::Offer(name, o), None)))
            }
            (TransferStep::Listening, Some(offer)) => {
                let (moved, size) = (transfer.moved, shared.operation(id)?.size);
                if offer.len == 0 || offer.offset > moved || offer.offset >= size {
                    return Err(PROTOCOL_ERROR);
                }
                shared.admit_piece(id)?;
                if P::fault(Fault::DelayRdma) {
                    return Err(SendError::Starved);
                }
                move_piece(shared, endpoint, id, offer)
                    .map(|written| written.map(|r| (FrameRecord::Report(name, r), Some(offer.key))))
            }
            (TransferStep::Read(mut report, offer), _) => {
                transfer.step = TransferStep::Listening;
                shared.sum_report(id, &mut report, offer.wants_checksum)?;
                Ok(Some((FrameRecord::Report(name, report), Some(offer.key))))
            }
            _ => Ok(None),
        };
        match stepped {
            Err(Error::InvalidArgument) => {
                let cause = match &shared.operation(id)?.payload {
                    Some(payload) if !payload.cpu_accessible() => Cause::DeviceMemory,
                    _ => Cause::Memory,
                };
                Ok(self.abort(shared, id, cause).map(|()| None)?)
            }
            other => Ok(other?),
        }
    }
}

fn offer_piece<H: Hal>(shared: &mut Shared<H>, endpoint: EndpointId, id: Id) -> Result<Offer> {
    let transfer = shared.transfer(id)?;
    let offset = transfer.moved;
    let access = if transfer.is_source() {
        MrAccess::Read
    } else {
        MrAccess::Write
    };
    let len = sub!(shared.operation(id)?.size, offset);
    let registration = shared.lend(id, |domain, payload| {
        domain.register(endpoint, payload, PayloadRange { offset, len }, access)
    })?;
    shared.transfer(id)?.step = TransferStep::Offered(registration.id, registration.len);
    shared.throttle.spend(registration.len);
    Ok(Offer {
        offset,
        len: registration.len,
        address: registration.remote.address,
        key: registration.remote.key,
        wants_checksum: shared.settings.checksum == Checksum::Bulk,
    })
}

/// Starts the RDMA for an offer. A write's report is returned, since it can follow
/// right behind the data; a read's must wait.
fn move_piece<H: Hal>(
    shared: &mut Shared<H>,
    endpoint: EndpointId,
    id: Id,
    offer: Offer,
) -> Result<Option<PieceReport>> {
    let domain = shared.domain.as_ref().ok_or(Error::InvalidState)?;
    let operation = must!(shared.operations.all.get(id)).ok_or(Error::NoMatch)?;
    let (offset, left) = (offer.offset, sub!(operation.size, offer.offset));
    let len = offer.len.min(left);
    let payload = operation.payload.as_ref().ok_or(Error::NotYet)?;
    let len = domain.reach(payload, PayloadRange { offset, len });
    let mut report = PieceReport {
        offset,
        len,
        checksum: 0,
        last: len == left,
    };
    let remote = Remote {
        address: offer.address,
        key: offer.key,
    };
    let writing = shared.transfer(id)?.is_source();
    if writing {
        shared.sum_report(id, &mut report, offer.wants_checksum)?;
    }
    let rdma = if writing { Domain::put } else { Domain::get };
    shared.lend(id, |domain, payload| {
        rdma(
            domain,
            endpoint,
            payload,
            range_of(&report),
            remote,
            id.to_bits(),
        )
        .map_err(|Unaccepted(error, payload)| Unaccepted(error, Some(payload)))
    })?;
    shared.throttle.spend(len);

    let transfer = shared.transfer(id)?;
    transfer.offer = None;
    if writing {
        transfer.moved = add!(offset, len);
        tally(&mut shared.counters.bytes_written, len);
        return Ok(Some(report));
    }
    transfer.step = TransferStep::Reading(report, offer);
    tally(&mut shared.counters.bytes_read, len);
    Ok(None)
}
