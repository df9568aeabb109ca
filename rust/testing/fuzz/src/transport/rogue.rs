// SPDX-License-Identifier: GPL-2.0

//! A peer without a transport: a bare device, and a memory of what the victim has said.

use super::node::{destination, KEYS, ROGUE, VICTIM};
use super::scene::MTU;
use rgni_atomic::Verb;
use rgni_hal::{
    Connection, Direction, Hal, HalEvent, MappingId, Priority, QpId, Rdma, Remote, Waiter, Work,
};
use rgni_sim::{host, Network, Pages, Shape, Sim, SimHal, ROOMY};
use rgni_transport::credits::Credits;
use rgni_util::{Fault, Platform};
use rgni_wire::credit::CreditHeader;
use rgni_wire::datagram::{Handshake, HandshakeBody, Hello};
use rgni_wire::frame::{
    self, Flow, FrameHeader, FrameRecord, Offer, PieceReport, Records, TransferId,
};

/// The largest message that either side takes.
pub(super) const MESSAGE_SIZE: usize = 16 << 10;
const RECEIVES: usize = 8;
/// The most bytes that it opens or moves at a time.
pub(super) const LONGEST_PIECE: u32 = 20_000;

/// Something that the rogue could follow up. Transfers are named as its own records name them.
#[derive(Clone, Copy)]
pub(super) enum Cue {
    /// It is the rogue's turn to offer, from `offset` on.
    ToOffer {
        offset: u32,
    },
    Offer(Offer),
    Report(PieceReport),
    /// The victim is to offer, and the rogue can only end the transfer.
    Wait,
}

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) id: TransferId,
    pub(super) flow: Flow,
    pub(super) len: u32,
    pub(super) cue: Cue,
}

impl Transfer {
    pub(super) fn new(number: u64, initiator: bool, flow: Flow, len: u32) -> Self {
        let cue = match flow.initiator_offers() == initiator {
            true => Cue::ToOffer { offset: 0 },
            false => Cue::Wait,
        };
        let id = TransferId { number, initiator };
        Self { id, flow, len, cue }
    }

    pub(super) fn rogue_is_source(&self) -> bool {
        self.flow.initiator_is_source() == self.id.initiator
    }
}

/// What lasts as long as the victim's side of the session does.
#[derive(Default)]
pub(super) struct Session {
    victim_id: u64,
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) transfers: Vec<Transfer>,
    pub(super) errands: Vec<u64>,
}

pub(super) struct Conn {
    qp: QpId,
    pub(super) victim_nonce: u64,
    pub(super) credits: Credits,
    /// The victim's key to its words.
    pub(super) words: Option<Remote>,
}

pub(super) struct Rogue {
    hal: SimHal,
    network: Network,
    pub(super) nonce: u64,
    pub(super) hello: Hello,
    /// The QP that the hello names, until it is connected.
    unconnected: Option<QpId>,
    pub(super) conn: Option<Conn>,
    pub(super) session: Session,
    /// The victim's latest request or reply.
    pub(super) heard: Option<(Handshake, Hello)>,
    /// It posts no more receives.
    pub(super) is_deaf: bool,
    /// It keeps changing its first word, so that no compare-swap finds what it expects.
    pub(super) is_restless: bool,
    receives: usize,
    /// The frames that a fault point spoiled in earlier runs.
    spoiled_before: u64,
}

impl Rogue {
    pub(super) fn new(network: &Network) -> Self {
        let mut rogue = Self {
            hal: network.open(destination(ROGUE)),
            network: network.clone(),
            nonce: 0,
            hello: Hello {
                oldest: 1,
                newest: 1,
                features: 1,
                cookie: KEYS.cookie,
                pkey: KEYS.pkey,
                incarnation: 1,
                session: 1,
                psn: 0xff_fffe,
                frame_size: (MESSAGE_SIZE - CreditHeader::SIZE) as u32,
                timeout: 1,
                transfers: 8,
                mtu: MTU,
                reads: ROOMY.reads,
                ..Hello::default()
            },
            unconnected: None,
            conn: None,
            session: Session::default(),
            heard: None,
            is_deaf: false,
            is_restless: false,
            receives: 0,
            spoiled_before: host::hits(Fault::SpoilFrame),
        };
        rogue.begin_attempt();
        rogue
    }

    /// Takes a new nonce and a new QP.
    pub(super) fn begin_attempt(&mut self) {
        self.nonce += 1;
        self.unconnected = self.hal.create_qp_now().ok().map(|(qp, number)| {
            self.hello.number = number;
            qp
        });
    }

    pub(super) fn send_datagram(&mut self, body: HandshakeBody, echo: u64) {
        let nonce = self.nonce;
        let bytes = Handshake { nonce, echo, body }.emit();
        self.hal
            .send_datagram(destination(VICTIM), &bytes, Priority::Normal)
            .unwrap();
    }

    pub(super) fn request_conn(&mut self) {
        self.begin_attempt();
        self.send_datagram(HandshakeBody::Request(self.hello), 0);
    }

    /// Connects the attempt's QP to the one that the victim named last.
    pub(super) fn bind(&mut self) -> Option<()> {
        let (qp, (datagram, theirs)) = self.unconnected.zip(self.heard)?;
        let connection = Connection {
            peer: VICTIM,
            number: theirs.number,
            send_psn: self.hello.psn,
            receive_psn: theirs.psn,
            mtu: MTU,
            reads: theirs.reads,
        };
        self.hal.connect_now(qp, &connection).ok()?;
        self.unconnected = None;
        let conn = Conn {
            qp,
            victim_nonce: datagram.nonce,
            credits: Credits::default(),
            words: None,
        };
        if let Some(old) = self.conn.replace(conn) {
            self.hal.destroy_qp(old.qp);
        }
        if self.session.victim_id != theirs.session {
            self.session = Session::default();
            self.session.victim_id = theirs.session;
        }
        Some(())
    }

    /// Forgets the session, as if rebooted.
    pub(super) fn restart(&mut self) {
        self.hello.session += 1;
        self.session = Session::default();
    }

    fn post(&mut self, work: Work<<Sim as Platform>::Buffer>) -> Option<()> {
        let qp = self.conn.as_ref()?.qp;
        self.hal.post(qp, 0, work).ok()?;
        self.hal.ring(qp);
        Some(())
    }

    pub(super) fn send(&mut self, message: &[u8], invalidate: Option<u32>) -> Option<()> {
        let mut buffer = Sim::buffer(message.len()).ok()?;
        buffer.copy_from_slice(message);
        self.post(Work::Send {
            buffer,
            len: message.len() as u32,
            invalidate,
        })
    }

    fn map(&mut self, len: u32, is_source: bool) -> Option<MappingId> {
        let len = len.clamp(1, LONGEST_PIECE);
        let pages = Pages::new(0, Shape::default(), &vec![0; len as usize]);
        let direction = if is_source {
            Direction::ToDevice
        } else {
            Direction::FromDevice
        };
        self.hal.map(pages, 0, len, direction).ok()
    }

    /// A key to `len` zeroes, or to room for as many.
    pub(super) fn open(&mut self, len: u32, is_source: bool) -> Option<Remote> {
        let (mapping, mr_id) = (self.map(len, is_source)?, self.hal.create_mr_now().ok()?);
        let remote = self.hal.bind_mr(mr_id, mapping).ok()?;
        self.post(Work::Register(mr_id)).and(Some(remote))
    }

    pub(super) fn open_words(&mut self) -> Option<Remote> {
        let mr_id = self.hal.create_mr_now().ok()?;
        let remote = self.hal.bind_words(mr_id).ok()?;
        self.post(Work::Register(mr_id)).and(Some(remote))
    }

    pub(super) fn rdma(&mut self, remote: Remote, len: u32, write: bool) -> Option<()> {
        let mapping = self.map(len, write)?;
        let count = (0..).map_while(|at| self.hal.sge_len(mapping, at)).count() as u32;
        let rdma = Rdma {
            mapping,
            first: 0,
            count,
            remote,
        };
        self.post(if write {
            Work::Write(rdma)
        } else {
            Work::Read(rdma)
        })
    }

    pub(super) fn add_to_word(&mut self, word: Remote) -> Option<()> {
        let verb = Verb::FetchAdd(1);
        self.post(Work::Atomic { word, verb })
    }

    /// Takes in what has arrived, and checks that it is well-formed.
    pub(super) fn serve(&mut self) {
        if self.is_restless {
            self.network.words(ROGUE)[0].set(self.network.now().0);
        }
        if !self.network.take_wake_up(destination(ROGUE))
            && (self.is_deaf || self.receives == RECEIVES)
        {
            return;
        }
        while let Some(datagram) = self.hal.receive_datagram() {
            let handshake = Handshake::parse(datagram.payload()).expect("a bad datagram");
            if let HandshakeBody::Request(hello) | HandshakeBody::Reply(hello) = handshake.body {
                self.heard = Some((handshake, hello));
            }
        }
        while let Some(event) = self.hal.poll() {
            let buffer = match event {
                HalEvent::Received {
                    qp, buffer, len, ..
                } => {
                    if self.conn.as_ref().is_some_and(|it| it.qp == qp) {
                        self.hear(&buffer[..len as usize]);
                    }
                    buffer
                }
                HalEvent::Unused(buffer) => buffer,
                _ => continue,
            };
            if self.is_deaf || self.hal.post_receive(buffer).is_err() {
                self.receives -= 1;
            }
        }
        while !self.is_deaf && self.receives < RECEIVES {
            let Ok(buffer) = Sim::buffer(MESSAGE_SIZE) else {
                return;
            };
            assert!(self.hal.post_receive(buffer).is_ok());
            self.receives += 1;
        }
    }

    fn hear(&mut self, message: &[u8]) {
        let account = CreditHeader::parse(message).expect("a short message");
        let conn = self.conn.as_mut().expect("it came on the link");
        // After a lie of our own the account need not add up.
        if conn.credits.receive(account).is_some() {
            conn.credits.release(u16::MAX);
        }
        let frame = &message[CreditHeader::SIZE..];
        if account.update {
            return assert!(frame.is_empty());
        }
        let (header, session) = (
            FrameHeader::parse(frame).expect("a short frame"),
            &mut self.session,
        );
        let sums = [0, frame::checksum(frame, header.sums_data)];
        let spoiled = host::hits(Fault::SpoilFrame) > self.spoiled_before;
        assert!(
            sums.contains(&header.checksum) || spoiled,
            "a wrong checksum"
        );
        let is_new = header.sequence == 0 || header.sequence > session.received;
        session.received = session.received.max(header.sequence);
        for record in Records::of_frame(frame) {
            let record = record.expect("a bad record");
            assert!(header.sequence != 0 || !record.is_numbered());
            match record {
                _ if !is_new || (header.repeated && !record.is_numbered()) => {}
                FrameRecord::Words { address, key } => conn.words = Some(Remote { address, key }),
                _ => session.note(record),
            }
        }
    }
}

impl Session {
    fn note(&mut self, record: FrameRecord<'_>) {
        let (id, cue) = match record {
            FrameRecord::Request {
                transfer,
                flow,
                len,
                ..
            } => {
                return self
                    .transfers
                    .push(Transfer::new(transfer, false, flow, len));
            }
            FrameRecord::Errand(number, _) => return self.errands.push(number),
            FrameRecord::Offer(id, offer) => (id, Some(Cue::Offer(offer))),
            FrameRecord::Report(id, report) => (id, Some(Cue::Report(report))),
            FrameRecord::Finish(id, _) => (id, None),
            _ => return,
        };
        let is_it = |it: &Transfer| it.id.number == id.number && it.id.initiator != id.initiator;
        if let Some(mut transfer) = self
            .transfers
            .iter()
            .position(is_it)
            .map(|at| self.transfers.remove(at))
        {
            // What has news comes first.
            if let Some(cue) = cue {
                transfer.cue = cue;
                self.transfers.insert(0, transfer);
            }
        }
    }
}
