// SPDX-License-Identifier: GPL-2.0

//! The record of a bulk transfer, and how its payload is cut into pieces.

use rgni_hal::{Direction, MappingId, Remote};
use rgni_util::{Id, Payload};
use rgni_wire::frame::{Flow, Offer, PieceReport, TransferId};

/// Some bytes of a payload.
#[derive(Clone, Copy)]
pub(crate) struct PayloadRange {
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

impl PayloadRange {
    /// As much of its start as lies in `fragments` fragments, with no inner gap if `gapless`.
    pub(crate) fn cut(self, payload: &impl Payload, fragments: u32, gapless: bool) -> Self {
        let mut len = 0u32;
        for fragment in payload.fragments(self.offset).take(fragments as usize) {
            if gapless && len > 0 && !fragment.starts_page {
                break;
            }
            len = len.saturating_add(fragment.len);
            if len >= self.len || (gapless && !fragment.ends_page) {
                break;
            }
        }
        let len = len.min(self.len);
        Self { len, ..self }
    }
}

/// A read or a write, which may take several work requests.
#[derive(Clone, Copy)]
pub(crate) struct RdmaProgress {
    pub(crate) mapping: MappingId,
    pub(crate) direction: Direction,
    /// The first SGE that is not posted, and its remote place.
    pub(crate) next: Option<(u32, Remote)>,
    pub(crate) in_flight: u32,
    pub(crate) failed: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum TransferStep {
    /// The owner has not accepted the request.
    Unanswered,
    /// Waiting for an offer, or for the verdict.
    Listening,
    /// A read is in flight.
    Reading(PieceReport, Offer),
    /// The read has ended, and the peer must hear of it.
    Read(PieceReport, Offer),
    /// The next piece needs a key.
    Offer,
    /// The peer has a key for so many bytes.
    Offered(Id, u32),
    /// The key must be closed.
    Close(Id),
    /// It is being closed.
    Closing,
}

/// The state of one bulk transfer on one side.
pub(crate) struct Transfer {
    /// As we name it in our records.
    pub(crate) id: TransferId,
    pub(crate) flow: Flow,
    pub(crate) step: TransferStep,
    /// The bytes before this offset have been moved.
    pub(crate) moved: u32,
    /// On the moving side, an offer that waits.
    pub(crate) offer: Option<Offer>,
    /// On the offering side, a report that counts once its key is closed.
    pub(crate) report: Option<PieceReport>,
    /// On the moving side, the read or write that the device has.
    pub(crate) rdma: Option<RdmaProgress>,
    /// The payload is with a QP or an MR that is being destroyed.
    pub(crate) stranded: bool,
}

impl Transfer {
    pub(crate) fn new(number: u64, initiator: bool, flow: Flow) -> Self {
        Self {
            id: TransferId { number, initiator },
            flow,
            step: TransferStep::Unanswered,
            moved: 0,
            offer: None,
            report: None,
            rdma: None,
            stranded: false,
        }
    }

    pub(crate) fn initiate(number: u64, flow: Flow, size: u32) -> Self {
        let mut transfer = Self::new(number, true, flow);
        transfer.begin(size);
        transfer
    }

    pub(crate) fn begin(&mut self, size: u32) {
        self.step = if self.offers() && size > 0 {
            TransferStep::Offer
        } else {
            TransferStep::Listening
        };
    }

    pub(crate) fn is_unanswered(&self) -> bool {
        matches!(self.step, TransferStep::Unanswered)
    }

    pub(crate) fn offers(&self) -> bool {
        self.flow.initiator_offers() == self.id.initiator
    }

    /// Which way our own pages are mapped.
    pub(crate) fn direction(&self) -> Direction {
        match self.flow.initiator_is_source() == self.id.initiator {
            true => Direction::ToDevice,
            false => Direction::FromDevice,
        }
    }
}
