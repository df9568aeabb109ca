// SPDX-License-Identifier: GPL-2.0

//! A QP's way out, into a list of IP packets with right ICRCs. The fuzzer and the benchmark use it
//! too.

use rgni_roce::envelope::{self, Crc, Icrc, Opened, Template, ICRC};
use rgni_roce::extension::Record;
use rgni_roce::packet::{Body, Header, LONGEST_HEADERS};
use rgni_roce::{Access, Egress, Path, RemoteAddr, Sent, Transmit};
use std::sync::OnceLock;

pub(crate) fn crc(state: u32, bytes: &[u8]) -> u32 {
    static TABLE: OnceLock<[u32; 256]> = OnceLock::new();

    let shift = |value: u32, _| (value >> 1) ^ ((value & 1) * 0xedb8_8320);
    let table = TABLE.get_or_init(|| std::array::from_fn(|byte| (0..8).fold(byte as u32, shift)));
    let step = |state: u32, byte: &u8| table[usize::from(state as u8 ^ byte)] ^ (state >> 8);
    bytes.iter().fold(state, step)
}

/// The headers, the payload and its padding.
pub(crate) fn transport(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut headers = [0xee; LONGEST_HEADERS];
    let mut bytes = [header.emit(payload.len(), &mut headers).unwrap(), payload].concat();
    bytes.resize(header.size(payload.len()), 0);
    bytes
}

/// Writes the ICRC of an IP packet, unless it is too short or no UDP packet.
pub(crate) fn seal(packet: &mut [u8]) -> Option<()> {
    let (bytes, icrc) = packet.split_last_chunk_mut::<ICRC>()?;
    *icrc = Icrc::new(crc).of_packet(bytes, &[])?.to_le_bytes();
    Some(())
}

/// An IP packet with these transport bytes, and a right ICRC if it is long enough for one.
pub(crate) fn wrap(path: &Path, transport: &[u8]) -> Vec<u8> {
    let template = Template::new(path, 0xc000, crc).unwrap();
    let headers = template.headers(transport.len() + ICRC, 1, false).unwrap();
    let mut packet = [headers.bytes(), transport, &[0; ICRC]].concat();
    seal(&mut packet);
    packet
}

/// The header and the payload's size of a packet, or of each record in it.
pub(crate) fn contents(packet: &[u8]) -> Vec<(Header, usize)> {
    let any_icrc = &mut Icrc::new(|_, _| 0xdebb_20e3);
    let opened = Opened::new(packet, &[], any_icrc).unwrap();
    let (header, mut payload) = Header::parse(opened.transport).expect("it is malformed");
    if header.body != Body::Records {
        return vec![(header, payload.len())];
    }
    let next = || Record::next(&header, &mut payload).expect("a record is malformed");
    Vec::from_iter(std::iter::from_fn(next).map(|record| (record.header, record.payload.len())))
}

pub(crate) struct Outbox {
    pub(crate) packets: Vec<Vec<u8>>,
    pub(crate) egress: Egress,
    pub(crate) crc: Crc,
    /// It begins no frame.
    pub(crate) busy: bool,
    /// It turns back the frames that have been made.
    pub(crate) full: bool,
    /// It is not the QP's turn.
    pub(crate) crowded: bool,
    pub(crate) was_turned_away: bool,
    /// Memory runs out once, after so many more frames.
    pub(crate) frames_left: Option<usize>,
    /// The device gives all segments of a packet one ID.
    pub(crate) repeats_ids: bool,
    pub(crate) segments: usize,
    template: Option<(Template, usize)>,
    id: u16,
    /// With room for the IP and UDP headers, its capacity, and whether it is for USO.
    open: Option<(Vec<u8>, usize, bool)>,
    ended: Vec<Vec<u8>>,
    /// The size and the ID of the packet that a further segment would join.
    joins: Option<(usize, u16)>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            packets: Vec::new(),
            egress: Egress {
                room: 600,
                batch: 64,
                has_uso: true,
            },
            crc,
            busy: false,
            full: false,
            crowded: false,
            was_turned_away: false,
            frames_left: None,
            repeats_ids: false,
            segments: 0,
            template: None,
            id: 0xfff0,
            open: None,
            ended: Vec::new(),
            joins: None,
        }
    }
}

/// The memory behind a QP's keys.
pub(crate) trait Memory {
    /// Shows `to` those bytes, if they may be used as `wanted`.
    fn read(
        &self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        to: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()>;
}

/// For one call of the engine.
pub(crate) struct Cable<'a, M>(pub(crate) &'a mut Outbox, pub(crate) &'a M);

impl<M> Drop for Cable<'_, M> {
    fn drop(&mut self) {
        self.0.joins = None;
        let is_tidy = self.0.open.is_none() && self.0.ended.is_empty();
        assert!(
            is_tidy || std::thread::panicking(),
            "a frame was left behind"
        );
    }
}

impl<M: Memory> Transmit for Cable<'_, M> {
    fn take_turn(&mut self) -> bool {
        self.0.was_turned_away |= self.0.crowded;
        !self.0.crowded
    }

    fn route(&mut self, path: &Path, _: u32) -> Egress {
        assert!(self.0.open.is_none() && self.0.ended.is_empty());
        let template = Template::new(path, 0xc000, self.0.crc).unwrap();
        self.0.template = Some((template, envelope::size_before(path)));
        self.0.egress
    }

    fn begin(&mut self, size: usize, uso: bool) -> Option<()> {
        let outbox = &mut *self.0;
        assert!(outbox.open.is_none() && (outbox.egress.has_uso || !uso));
        (!outbox.busy).then_some(())?;
        if let Some(left) = outbox.frames_left.take() {
            outbox.frames_left = Some(left.checked_sub(1)?);
        }
        let before = outbox.template.expect("it has no route").1;
        let mut packet = Vec::with_capacity(before + size + ICRC);
        packet.resize(before, 0);
        outbox.open = Some((packet, before + size, uso));
        Some(())
    }

    fn append(&mut self, bytes: &[u8]) -> Option<()> {
        let (packet, capacity, _) = self.0.open.as_mut().expect("no frame is open");
        packet.extend_from_slice(bytes);
        assert!(packet.len() <= *capacity, "a frame overflows");
        Some(())
    }

    fn append_zeros(&mut self, length: usize) -> Option<()> {
        self.append(&vec![0; length])
    }

    fn append_memory(
        &mut self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        mut portion: impl FnMut(&mut Self, usize) -> Option<usize>,
    ) -> Option<()> {
        self.1.read(from, wanted, length, |mut bytes| {
            while !bytes.is_empty() {
                let now;
                (now, bytes) = bytes.split_at(portion(self, bytes.len())?);
                assert!(!now.is_empty());
                self.append(now)?;
            }
            Some(())
        })
    }

    fn end(&mut self, length: usize, markable: bool) {
        let outbox = &mut *self.0;
        let (mut packet, _, uso) = outbox.open.take().expect("no frame is open");
        let (template, before) = outbox.template.as_mut().unwrap();
        assert!(*before + length <= packet.len() && length % 4 == 0);
        if length == 0 {
            return;
        }
        packet.truncate(*before + length);
        packet.extend([0; ICRC]);
        outbox.id = outbox.id.wrapping_add(1);
        template.seal(&mut packet[*before..], outbox.id).unwrap();
        let joined = outbox.joins.filter(|(size, _)| uso && length <= *size);
        outbox.segments += usize::from(joined.is_some());
        outbox.joins =
            Some(joined.unwrap_or((length, outbox.id))).filter(|it| uso && it.0 == length);
        let id = joined
            .filter(|_| outbox.repeats_ids)
            .map_or(outbox.id, |it| it.1);
        let headers = template.headers(length + ICRC, id, markable).unwrap();
        packet[..*before].copy_from_slice(headers.bytes());
        outbox.ended.push(packet);
    }

    fn commit(&mut self) -> Sent {
        let outbox = &mut *self.0;
        if outbox.full && !outbox.ended.is_empty() {
            outbox.ended.clear();
            return Sent::Busy;
        }
        outbox.packets.append(&mut outbox.ended);
        Sent::Gone
    }
}
