// SPDX-License-Identifier: GPL-2.0

//! Offers, moves and checks the pieces of a transfer.

use crate::conn::Conn;
use crate::frames::Contents;
use crate::history::History;
use crate::report::{count, tally};
use crate::session::{spoiled_if, Session};
use crate::shared::{SendError, Shared, PROTOCOL_ERROR};
use crate::transfer::{PayloadRange, TransferStep};
use crate::{Cause, Checksum, Dialect, Notice, Outcome};
use rgni_hal::{sizing::SMALL_MAPPING, Direction, Hal, Remote};
use rgni_util::{add, must, sub, Error, Fault, Id, Payload, Platform, Result, Span};
use rgni_wire::frame::{Builder, FrameRecord, Offer, PieceReport, Verdict, CONTROL_SIZE};

impl<H: Hal> Shared<H> {
    /// The checksum of a reported piece, or zero.
    fn piece_checksum(&mut self, id: Id, report: &PieceReport) -> Result<u16> {
        let payload = self.operations.get(id)?.payload.take();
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
        let (started, patience) = (
            self.operations.get(id)?.started,
            self.settings.timeout.0 / 2,
        );
        if !self.throttle.admits(&self.settings, self.now)
            && !self.has_expired(started, started, Span(patience))
        {
            count(&mut self.counters.throttled);
            return Err(SendError::Starved);
        }
        Ok(())
    }

    /// The start of `range` that one key opens, or else that one RDMA moves.
    fn piece(&mut self, id: Id, mut range: PayloadRange, for_key: bool) -> Result<PayloadRange> {
        let limits = self.device()?.limits;
        let mut fragments = match for_key {
            true => limits.mr_pages,
            false => limits.fragments,
        };
        let cramped_until = self.device()?.cramped_until;
        if self.now < cramped_until {
            let (len, most) = SMALL_MAPPING;
            (range.len, fragments) = (range.len.min(len), fragments.min(most));
        }
        let payload = self.operations.get(id)?.payload.as_ref();
        Ok(range.cut(payload.ok_or(Error::NotYet)?, fragments, for_key))
    }
}

fn range_of(report: &PieceReport) -> PayloadRange {
    PayloadRange {
        offset: report.offset,
        len: report.len,
    }
}

impl<H: Hal> Session<H> {
    pub(super) fn close_key(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
        key: Id,
    ) -> Result {
        let device = shared.device()?;
        let open = device.mrs.open_mr(key).is_some();
        match &mut self.conn {
            Some(conn) => conn.close_key(device, key)?,
            None if open => device.mrs.revoke(&mut device.hal, key),
            None => {}
        }
        let closed = (!open).then(|| device.mrs.release(&mut device.hal, key));
        shared.operations.transfer(id)?.step = TransferStep::Closing;
        if let Some((_, payload)) = closed.flatten() {
            shared.operations.restore(id, payload);
            self.payload_returned(shared, history, id, true)?;
        }
        Ok(())
    }

    /// Goes on with a transfer whose pages the device has given back.
    pub(crate) fn payload_returned(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
        succeeded: bool,
    ) -> Result {
        let concluded = shared.operations.get(id)?.outcome.is_some();
        let transfer = shared.operations.transfer(id)?;
        transfer.stranded = false;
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

    fn count_piece(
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
            if let Some(payload) = &shared.operations.get(id)?.payload {
                let room = start.get_mut(..report.len.min(16) as usize);
                payload.read(report.offset, room.unwrap_or_default())?;
            }
            history.note(shared.now, Notice::Corrupt(start));
            let outcome = Outcome::Unknown(Cause::Checksum);
            return self.conclude(shared, id, outcome, Some(Verdict::Corrupt));
        }
        tally(&mut shared.counters.checksums_verified, (ours != 0).into());
        let moved = add!(report.offset, report.len);
        shared.operations.transfer(id)?.moved = moved;
        if report.last || moved == shared.operations.get(id)?.size {
            let verdict = Some(Verdict::Moved(moved));
            return self.conclude(shared, id, Outcome::Delivered(moved), verdict);
        }
        self.settle(shared, id)
    }

    /// Lets the transfers that are due take a step, as long as the frame has room.
    pub(in crate::session) fn step_transfers(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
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
            match self.step(shared, history, id) {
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
    fn step(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        id: Id,
    ) -> Result<Option<(FrameRecord<'static>, Option<u32>)>, SendError> {
        let operation = shared.operations.get(id)?;
        let resting = operation.outcome.is_some() || operation.payload.is_none();
        let transfer = shared.operations.transfer(id)?;
        let name = transfer.id;
        let stepped = match (transfer.step, transfer.offer) {
            (TransferStep::Close(key), _) => {
                self.close_key(shared, history, id, key).map(|()| None)
            }
            _ if resting => Ok(None),
            (TransferStep::Offer, _) => {
                shared.admit_piece(id)?;
                offer_piece(shared, self.conn()?, id)
                    .map(|o| Some((FrameRecord::Offer(name, o), None)))
            }
            (TransferStep::Listening, Some(offer)) => {
                let (moved, size) = (transfer.moved, shared.operations.get(id)?.size);
                if offer.len == 0 || offer.offset > moved || offer.offset >= size {
                    return Err(PROTOCOL_ERROR);
                }
                shared.admit_piece(id)?;
                if H::Platform::fault(Fault::DelayRdma) {
                    return Err(SendError::Starved);
                }
                move_piece(shared, self.conn()?, id, offer)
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
                let cause = match &shared.operations.get(id)?.payload {
                    Some(payload) if !payload.cpu_accessible() => Cause::DeviceMemory,
                    _ => Cause::Memory,
                };
                Ok(self.abort(shared, id, cause).map(|()| None)?)
            }
            other => Ok(other?),
        }
    }
}

fn offer_piece<H: Hal>(shared: &mut Shared<H>, conn: &mut Conn, id: Id) -> Result<Offer> {
    let transfer = shared.operations.transfer(id)?;
    let (offset, direction) = (transfer.moved, transfer.direction());
    let len = sub!(shared.operations.get(id)?.size, offset);
    let piece = shared.piece(id, PayloadRange { offset, len }, true)?;
    let (key, remote, len) = conn.open_key(shared, id, piece, direction)?;
    shared.operations.transfer(id)?.step = TransferStep::Offered(key, len);
    shared.throttle.spend(len);
    Ok(Offer {
        offset,
        len,
        address: remote.address,
        key: remote.key,
        wants_checksum: shared.settings.checksum == Checksum::Bulk,
    })
}

/// Starts the RDMA for an offer. A write's report is returned, since it can follow
/// right behind the data; a read's must wait.
fn move_piece<H: Hal>(
    shared: &mut Shared<H>,
    conn: &mut Conn,
    id: Id,
    offer: Offer,
) -> Result<Option<PieceReport>> {
    let offset = offer.offset;
    let left = sub!(shared.operations.get(id)?.size, offset);
    let len = offer.len.min(left);
    let len = shared.piece(id, PayloadRange { offset, len }, false)?.len;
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
    let direction = shared.operations.transfer(id)?.direction();
    let writing = direction == Direction::ToDevice;
    if writing {
        shared.sum_report(id, &mut report, offer.wants_checksum)?;
    }
    conn.start_rdma(shared, id, range_of(&report), remote, direction)?;
    shared.throttle.spend(len);

    let transfer = shared.operations.transfer(id)?;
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
