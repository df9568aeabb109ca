// SPDX-License-Identifier: GPL-2.0

//! The rendezvous that moves a bulk payload.
//!
//! All four flows are one machine. The *offering* side opens one piece at a time
//! with a key, counts the progress, and gives the verdict. The *moving* side does the
//! RDMA for whatever is offered, and keeps its pages until that verdict. So after a
//! lost connection the offering side just offers the unfinished piece again.

mod pieces;

use super::Session;
use crate::history::History;
use crate::operation::{Operation, Stage};
use crate::shared::{SendError, Shared, PROTOCOL_ERROR};
use crate::transfer::{Transfer, TransferStep};
use crate::{BulkTicket, Cause, Outcome};
use rgni_hal::{Hal, MrId, PayloadOf};
use rgni_util::{add, must, sub, Error, Fault, Id, Payload, Platform, Result, Storage, Unaccepted};
use rgni_wire::frame::{Flow, Offer, PieceReport, TransferId, Verdict};

impl<H: Hal> Session<H> {
    /// Makes sure that every transfer, and `more` new ones, can leave a verdict.
    pub(super) fn reserve_verdicts(&mut self, more: u32) -> Result {
        let transfers = add!(self.transfers.len(), more);
        self.verdicts.reserve(transfers as usize)
    }

    /// Finds a transfer by the name that the peer's records give it.
    fn find(&self, shared: &mut Shared<H>, named: TransferId) -> Option<Id> {
        let ours = TransferId {
            initiator: !named.initiator,
            ..named
        };
        let mut next = self.transfers.first();
        while let Some(id) = next {
            if shared.operations.transfer(id).ok()?.id == ours {
                // One that has its outcome listens no more.
                return shared
                    .operations
                    .get(id)
                    .ok()?
                    .outcome
                    .is_none()
                    .then_some(id);
            }
            next = self.transfers.next(&mut shared.operations.all, id);
        }
        None
    }

    /// Notes that the peer's frame has closed the key of this MR.
    pub(crate) fn key_closed(&mut self, shared: &mut Shared<H>, mr: MrId) -> Option<()> {
        let mrs = &mut shared.device.as_mut()?.mrs;
        let mut id = self.transfers.first()?;
        loop {
            match shared.operations.transfer(id).ok()?.step {
                TransferStep::Offered(key, _) | TransferStep::Close(key)
                    if mrs.open_mr(key) == Some(mr) =>
                {
                    mrs.closed_by_peer(key);
                    return Some(());
                }
                _ => id = self.transfers.next(&mut shared.operations.all, id)?,
            }
        }
    }

    /// Fixes the outcome, and tells the peer `verdict`. The completion waits for the device.
    fn conclude(
        &mut self,
        shared: &mut Shared<H>,
        id: Id,
        outcome: Outcome,
        verdict: Option<Verdict>,
    ) -> Result {
        let operation = shared.operations.get(id)?;
        if operation.outcome.is_some() {
            return Ok(());
        }
        operation.outcome = Some(outcome);
        let transfer = shared.operations.transfer(id)?;
        if let Some(verdict) = verdict {
            must!(self.verdicts.push((transfer.id, verdict)))?;
        }
        if let TransferStep::Offered(key, _) = transfer.step {
            transfer.step = TransferStep::Close(key);
        }
        self.settle(shared, id)
    }

    fn abort(&mut self, shared: &mut Shared<H>, id: Id, why: Cause) -> Result {
        self.conclude(shared, id, Outcome::Unknown(why), Some(Verdict::Aborted))
    }

    /// Completes a transfer that has its outcome and its pages, or else has it take its next step.
    fn settle(&mut self, shared: &mut Shared<H>, id: Id) -> Result {
        let initiator = shared.operations.transfer(id)?.id.initiator;
        let operation = shared.operations.get(id)?;
        let Some(outcome) = operation.outcome.filter(|_| !operation.is_busy()) else {
            self.due.push(&mut shared.operations.all, id);
            return Ok(());
        };
        self.initiated = sub!(self.initiated, u32::from(initiator));
        self.due.remove(&mut shared.operations.all, id);
        self.transfers.remove(&mut shared.operations.all, id);
        shared.operations.end(id, outcome);
        Ok(())
    }

    pub(super) fn take_request(
        &mut self,
        shared: &mut Shared<H>,
        number: u64,
        flow: Flow,
        len: u32,
    ) -> Result<(), SendError> {
        let stage = Stage::Transfer(Transfer::new(number, false, flow));
        let all = &mut shared.operations.all;
        // The slot was reserved.
        let id = all.insert(Operation::new(stage, len, shared.now));
        self.transfers
            .push(all, must!(id).map_err(|_| PROTOCOL_ERROR)?);
        Ok(())
    }

    fn unanswered(&self, shared: &mut Shared<H>, ticket: BulkTicket) -> Result<Id> {
        let (number, initiator) = (ticket.transfer, true);
        let id = self.find(shared, TransferId { number, initiator });
        let id = id.ok_or(Error::NoMatch)?;
        let same_verb = ticket.verb == shared.operations.transfer(id)?.flow.into();
        let open = same_verb && shared.operations.get(id)?.is_unanswered();
        open.then_some(id).ok_or(Error::NoMatch)
    }

    pub(crate) fn accept(
        &mut self,
        shared: &mut Shared<H>,
        ticket: BulkTicket,
        payload: PayloadOf<H>,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        let size = payload.size();
        let begun = self.unanswered(shared, ticket).and_then(|id| {
            let operation = shared.operations.get(id)?;
            if size > operation.size {
                self.refuse(shared, ticket)?;
                return Err(Error::InvalidArgument);
            }
            operation.size = size;
            shared.operations.transfer(id)?.begin(size);
            Ok(id)
        });
        let id = match begun {
            Ok(id) => id,
            Err(error) => return Err(Unaccepted(error, payload)),
        };
        shared.operations.restore(id, payload);
        // The transfer exists, and its verdict has room.
        let begun = match size {
            0 => self.conclude(shared, id, Outcome::Delivered(0), Some(Verdict::Moved(0))),
            _ => self.settle(shared, id),
        };
        let _ = must!(begun);
        Ok(())
    }

    pub(crate) fn refuse(&mut self, shared: &mut Shared<H>, ticket: BulkTicket) -> Result {
        let id = self.unanswered(shared, ticket)?;
        self.conclude(shared, id, Outcome::Refused, Some(Verdict::Declined))
    }

    pub(super) fn take_offer(
        &mut self,
        shared: &mut Shared<H>,
        named: TransferId,
        offer: Offer,
    ) -> Result<(), SendError> {
        let Some(id) = self.find(shared, named) else {
            return Ok(());
        };
        let transfer = shared.operations.transfer(id)?;
        let turn = matches!(
            transfer.step,
            TransferStep::Unanswered | TransferStep::Listening
        );
        if transfer.offers() || !turn || transfer.offer.replace(offer).is_some() {
            return Err(PROTOCOL_ERROR);
        }
        Ok(self.settle(shared, id)?)
    }

    pub(super) fn take_report(
        &mut self,
        shared: &mut Shared<H>,
        history: &mut History,
        named: TransferId,
        report: PieceReport,
    ) -> Result<(), SendError> {
        let Some(id) = self.find(shared, named) else {
            return Ok(());
        };
        let transfer = shared.operations.transfer(id)?;
        let TransferStep::Offered(key, len) = transfer.step else {
            return Err(PROTOCOL_ERROR);
        };
        if report.offset != transfer.moved || !(1..=len).contains(&report.len) {
            return Err(PROTOCOL_ERROR);
        }
        (transfer.step, transfer.report) = (TransferStep::Close(key), Some(report));
        // If the key cannot be closed now, the next transmission tries again.
        if self.close_key(shared, history, id, key).is_err() {
            self.settle(shared, id)?;
        }
        Ok(())
    }

    pub(super) fn take_verdict(
        &mut self,
        shared: &mut Shared<H>,
        named: TransferId,
        verdict: Verdict,
    ) -> Result<(), SendError> {
        let Some(id) = self.find(shared, named) else {
            return Ok(());
        };
        let outcome = match verdict {
            Verdict::Moved(len) if len == shared.operations.transfer(id)?.moved => {
                Outcome::Delivered(len)
            }
            Verdict::Moved(_) => return Err(PROTOCOL_ERROR),
            Verdict::Declined => Outcome::Refused,
            Verdict::Corrupt => Outcome::Unknown(Cause::Checksum),
            Verdict::Aborted => Outcome::Unknown(Cause::Aborted),
        };
        Ok(self.conclude(shared, id, outcome, None)?)
    }

    /// Forgets all that held only on the connection that was just destroyed.
    pub(super) fn rewind_transfers(&mut self, shared: &mut Shared<H>, history: &mut History) {
        let mut next = self.transfers.first();
        while let Some(id) = next {
            next = self.transfers.next(&mut shared.operations.all, id);
            let busy = shared.operations.get(id).is_ok_and(|it| it.is_busy());
            let Ok(transfer) = shared.operations.transfer(id) else {
                continue;
            };
            (transfer.offer, transfer.stranded) = (None, busy);
            // Without a connection, keys are closed by destroying their MRs. That cannot fail.
            let rewound = match transfer.step {
                TransferStep::Offered(key, _) | TransferStep::Close(key) => {
                    self.close_key(shared, history, id, key)
                }
                TransferStep::Reading(..) | TransferStep::Read(..) => {
                    transfer.step = TransferStep::Listening;
                    self.settle(shared, id)
                }
                _ => self.settle(shared, id),
            };
            let _ = must!(rewound);
        }
    }

    pub(super) fn expire_transfers(&mut self, shared: &mut Shared<H>) -> Result<(), SendError> {
        let mut result = Ok(());
        let mut next = self.transfers.first();
        while let Some(id) = next {
            next = self.transfers.next(&mut shared.operations.all, id);
            let stranded = shared.operations.transfer(id)?.stranded;
            let operation = shared.operations.get(id)?;
            let (started, busy) = (operation.started, operation.is_busy() && !stranded);
            if self.has_expired(shared, started) || H::Platform::fault(Fault::TransferTimeout) {
                self.abort(shared, id, Cause::TimedOut)?;
                // Only the end of the connection is sure to make the devices let go.
                if busy {
                    result = Err(SendError::Conn(Cause::TimedOut));
                }
            }
        }
        result
    }
}
