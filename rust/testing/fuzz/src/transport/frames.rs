// SPDX-License-Identifier: GPL-2.0

//! The rogue's frames: about what the protocol calls for next, with any field wrong.

use super::owner::{any_cell, any_length};
use super::rogue::{Cue, Rogue, Transfer, LONGEST_PIECE, MESSAGE_SIZE};
use super::scene::Scene;
use crate::Input;
use rgni_hal::Remote;
use rgni_wire::credit::CreditHeader;
use rgni_wire::frame::{
    self, Builder, Errand, ErrandResult, Flow, FrameHeader, FrameRecord, Offer, PieceReport,
    Verdict,
};

static ZEROES: [u8; 2048] = [0; 2048];

/// A frame in the making.
struct Forger<'a, 'b> {
    rogue: &'a mut Rogue,
    input: &'a mut Input<'b>,
    invalidate: Option<u32>,
}

impl Forger<'_, '_> {
    fn near(&mut self, right: u32) -> u32 {
        self.input.near(right) as u32
    }

    fn header(&mut self) -> &'static [u8] {
        &ZEROES[..self.input.near(128u8) as usize % 256]
    }

    fn request(&mut self) -> FrameRecord<'static> {
        let flow = self
            .input
            .pick(&[Flow::Put, Flow::Get, Flow::ReversePut, Flow::ReverseGet]);
        let len = any_length(self.input);
        let (transfer, len) = (self.input.below(16) as u64, self.near(len));
        self.rogue
            .session
            .transfers
            .insert(0, Transfer::new(transfer, true, flow, len));
        let header = self.header();
        FrameRecord::Request {
            transfer,
            flow,
            len,
            header,
        }
    }

    fn offer(&mut self, transfer: &Transfer, offset: u32) -> Option<FrameRecord<'static>> {
        let piece = self.input.pick(&[LONGEST_PIECE, LONGEST_PIECE, 5000, 50]);
        let len = piece.min(transfer.len.saturating_sub(offset));
        let remote = self.rogue.open(len, transfer.rogue_is_source())?;
        let offer = Offer {
            offset: self.near(offset),
            len: self.near(len),
            address: self.input.near(remote.address),
            key: self.near(remote.key),
            wants_checksum: self.input.one_in(2),
        };
        Some(FrameRecord::Offer(transfer.id, offer))
    }

    /// Keys are good for the whole PD, so it guesses none, and uses its own amiss.
    fn report(&mut self, transfer: &Transfer, offer: Offer) -> FrameRecord<'static> {
        let [idle, invalidate, half, a, b] = self.input.flags();
        let len = if half {
            offer.len.div_ceil(2)
        } else {
            offer.len
        };
        if !idle {
            let (address, key) = (self.input.near(offer.address), offer.key);
            let (len, write) = (
                self.near(len),
                transfer.rogue_is_source() ^ self.input.one_in(16),
            );
            self.rogue.rdma(Remote { address, key }, len, write);
        }
        self.invalidate = invalidate.then_some(offer.key);
        let report = PieceReport {
            offset: self.near(offer.offset),
            len: self.near(len),
            // The third is right for zeroes.
            checksum: self.input.pick(&[0, 0, 0xffff, 1]),
            last: a && b,
        };
        FrameRecord::Report(transfer.id, report)
    }

    fn follow_up(&mut self) -> Option<FrameRecord<'static>> {
        let Some(mut transfer) = self.input.draw(&mut self.rogue.session.transfers) else {
            return Some(self.request());
        };
        let moved = |report: PieceReport| report.offset + report.len;
        let cue = match self.input.below(32) {
            31 => Cue::ToOffer { offset: 0 },
            30 => Cue::Wait,
            _ => transfer.cue,
        };
        let record = match cue {
            Cue::ToOffer { offset } => self.offer(&transfer, offset)?,
            Cue::Offer(offer) => self.report(&transfer, offer),
            Cue::Report(report) if !report.last => self.offer(&transfer, moved(report))?,
            Cue::Report(report) => {
                FrameRecord::Finish(transfer.id, Verdict::Moved(self.near(moved(report))))
            }
            Cue::Wait => {
                use Verdict::*;
                FrameRecord::Finish(
                    transfer.id,
                    self.input.pick(&[Declined, Corrupt, Aborted, Moved(0)]),
                )
            }
        };
        // Sometimes the cue stays, so that it is followed twice.
        if !self.input.one_in(4) {
            transfer.cue = Cue::Wait;
        }
        if !matches!(record, FrameRecord::Finish(..)) || self.input.one_in(4) {
            self.rogue.session.transfers.push(transfer);
        }
        Some(record)
    }

    fn errand(&mut self) -> FrameRecord<'static> {
        let (cell, offset) = (any_cell(self.input), self.input.pick(&[0, 4, 504, 512]));
        let operand = self
            .input
            .pick(&[1, 0, 0x3f80_0000, 0x7ff0 << 48, u64::MAX, u64::MAX >> 1]);
        let errand = Errand {
            op: self.input.near(cell.op as u8) as u8,
            target: self.input.near(cell.target as u8) as u8,
            fetch: cell.fetch,
            offset: self.near(offset),
            operands: [self.input.near(operand), self.input.near(0u8)],
        };
        FrameRecord::Errand(0, errand)
    }

    fn answer(&mut self) -> Option<FrameRecord<'static>> {
        let Some(number) = self.input.draw(&mut self.rogue.session.errands) else {
            return self.words();
        };
        let answer = self.input.pick(&[
            ErrandResult::Applied(u64::MAX),
            ErrandResult::Forbidden,
            ErrandResult::Contended,
        ]);
        Some(FrameRecord::Answer(self.input.near(number), answer))
    }

    fn words(&mut self) -> Option<FrameRecord<'static>> {
        let remote = self.rogue.open_words()?;
        let (address, key) = (self.input.near(remote.address), self.near(remote.key));
        Some(FrameRecord::Words { address, key })
    }

    fn count(&mut self) -> Option<FrameRecord<'static>> {
        if let Some(words) = self.rogue.conn.as_ref()?.words {
            let address = self.input.near(words.address) & !7;
            self.rogue.add_to_word(Remote { address, ..words });
            self.invalidate = self.input.one_in(8).then_some(words.key);
        }
        let fetched = self.input.one_in(2);
        Some(FrameRecord::Count { fetched })
    }

    fn record(&mut self) -> Option<FrameRecord<'static>> {
        match self.input.below(16) {
            0..=7 => self.follow_up(),
            8 | 9 => Some(self.request()),
            10 => Some(FrameRecord::Immediate {
                header: self.header(),
                data: &ZEROES[..self.input.pick(&[0, 5, 2048])],
            }),
            11 => Some(self.errand()),
            12 | 13 => self.answer(),
            14 => self.words(),
            _ => self.count(),
        }
    }

    fn frame(&mut self, conn: u32) -> Vec<u8> {
        let mut bytes = vec![0; MESSAGE_SIZE - CreditHeader::SIZE];
        let mut builder = Builder::new(&mut bytes);
        for _ in 0..self.input.pick(&[1, 1, 1, 1, 0, 2, 3, 6]) {
            let (record, copies) = (self.record(), if self.input.one_in(48) { 300 } else { 1 });
            // What does not fit is left out.
            let _ = (record.iter().cycle().take(copies)).try_for_each(|it| builder.push(it));
        }
        let (size, session, input) = (builder.size(), &mut self.rogue.session, &mut *self.input);
        session.sent += u64::from(builder.is_numbered());
        let [ack_now, sums_data, summed, a, b, c] = input.flags();
        let mut header = FrameHeader {
            version: 1,
            ack_now,
            sums_data,
            congested: a && b && c,
            conn,
            sequence: if builder.is_numbered() {
                session.sent
            } else {
                0
            },
            ack: session.received,
            ..FrameHeader::default()
        };
        bytes.truncate(size);
        let damage = input.below(64);
        match damage {
            50..=53 => {
                header.ack = header
                    .ack
                    .wrapping_add(input.pick(&[u64::MAX, u64::MAX - 3, 1]))
            }
            54 | 55 => header.sequence = input.below(session.sent as usize + 3) as u64,
            56 | 57 => header.pause = input.pick(&[1, 3000, u32::MAX]),
            58 => header.timeout = input.pick(&[30, u16::MAX]),
            59 => header.repeated = true,
            60 => header.close = true,
            _ => {}
        }
        header.emit(&mut bytes).expect("it has room for a header");
        if damage == 61 {
            input.spoil(&mut bytes);
        }
        if summed {
            let checksum = frame::checksum(&bytes, sums_data) ^ u16::from(damage == 62);
            bytes[2..4].copy_from_slice(&checksum.to_le_bytes());
        }
        bytes
    }
}

fn any_account(
    credits: &mut rgni_transport::credits::Credits,
    input: &mut Input<'_>,
) -> CreditHeader {
    let choice = input.below(64);
    if choice < 8 {
        credits.grow(2);
    }
    // Without a credit it sends all the same.
    let mut account = credits.spend(choice % 8 == 7).unwrap_or_default();
    match choice {
        60 => account.returned = input.pick(&[0, 100, u16::MAX]),
        61 => account.surrendered = input.pick(&[1, 2, u16::MAX]),
        62 => account.update = true,
        _ => {}
    }
    account
}

pub(super) fn forge(scene: &mut Scene, input: &mut Input<'_>) {
    let rogue = &mut scene.rogue;
    let Some(conn) = &mut rogue.conn else {
        return;
    };
    let (account, nonce) = (
        any_account(&mut conn.credits, input),
        conn.victim_nonce as u32,
    );
    let mut forger = Forger {
        rogue,
        input,
        invalidate: None,
    };
    let mut message = account.emit().to_vec();
    if !account.update {
        message.extend(forger.frame(nonce));
    }
    let (invalidate, damage) = (forger.invalidate, input.below(128));
    match damage {
        127 => message.truncate(input.below(message.len())),
        126 => message.resize(MESSAGE_SIZE + 1, 0),
        _ => {}
    }
    let copies = if damage == 125 { 100 } else { 1 };
    (0..copies).for_each(|_| _ = rogue.send(&message, invalidate));
}
