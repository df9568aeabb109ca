// SPDX-License-Identifier: GPL-2.0

//! Raw bytes into each wire format's parser. What parses must come back when emitted and parsed.

use crate::roce::{any_header, crc, path, seal, transport_bytes, wrap};
use crate::Input;
use rgni_hal::Destination;
use rgni_mad::{envelope::SIZE as MAD_SIZE, MadPacket};
use rgni_roce::envelope::{self, Icrc, Opened};
use rgni_roce::extension::{Offer, Record};
use rgni_roce::{packet, QpType};
use rgni_sim::Dice;
use rgni_util::Random;
use rgni_wire::credit::CreditHeader;
use rgni_wire::datagram::{Handshake, HandshakeBody};
use rgni_wire::frame::{self, Builder, Records};
use rgni_wire::status::{Vitals, COUNTERS, VITALS_SIZE};

/// The first byte of an input chooses one.
const FORMATS: [fn(&[u8]); 6] = [roce_packet, mad, handshake, frame, status, credit_header];

pub(crate) fn run(input: &mut Input<'_>) {
    input.pick(&FORMATS)(input.rest());
}

pub(crate) fn seed(random: &mut Random) -> Vec<u8> {
    let format = random.below(FORMATS.len() as u64) as u8;
    let mut noise = Vec::from_iter((0..128).map(|_| random.bits() as u8));
    let bytes = match format {
        0 => {
            let qp_type = random.pick(&[QpType::Rc, QpType::Uc, QpType::Ud]);
            let header = any_header(&mut Input::new(&noise), qp_type);
            let transport = transport_bytes(&header, random.below(9) as usize);
            wrap(&path(2, 3, random.chance(50)), &transport)
        }
        1 => {
            let end = Destination::default();
            MadPacket::connection(end, end, &noise)
                .unwrap()
                .emit()
                .into()
        }
        2 => [b"RGNI", &[random.within(1..=5) as u8][..], &noise].concat(),
        3 => {
            let [kind, flags, short, len] = [10, 4, 4, 9].map(|bound| random.below(bound) as u8);
            noise[frame::FrameHeader::SIZE..][..8]
                .copy_from_slice(&[kind, flags, short, 0, len, 0, 0, 0]);
            noise
        }
        _ => noise,
    };
    [&[format], &bytes[..]].concat()
}

fn roce_packet(bytes: &[u8]) {
    let mut packet = bytes.to_vec();
    let icrc = &mut Icrc::new(crc);
    if seal(&mut packet).is_none() {
        let opened = Opened::new(&packet, &[], icrc).ok();
        return assert!(opened
            .and_then(|it| packet::Header::parse(it.transport))
            .is_none());
    }
    let opened = Opened::new(&packet, &[], icrc).expect("it was sealed");
    let ip_header = if opened.ip.is_ipv6() { 40 } else { 20 };
    assert!(opened.ip.prefix().ends_with(&packet[..ip_header]));
    if let Some((header, mut payload)) = packet::Header::parse(opened.transport) {
        let recipient = envelope::recipient(&packet, &[]).and_then(|it| it.qp());
        assert!(recipient.map_or(true, |qp| qp == header.destination
            || header.destination == 1));
        let again = transport_bytes(&header, payload.len());
        assert_eq!(again.len(), opened.transport.len());
        let (same, rest) = packet::Header::parse(again.as_slice().into()).unwrap();
        assert_eq!((same, rest.len()), (header, payload.len()));
        if let Some(offer) = Offer::parse(&header, payload) {
            let again = offer.emit().unwrap();
            assert_eq!(Offer::parse(&header, again.as_slice().into()), Some(offer));
        }
        let mut left = payload.len();
        while let Some(Some(record)) = Record::next(&header, &mut payload) {
            left -= record.header.size(record.payload.len());
            assert_eq!(payload.len(), left);
        }
    }
    *packet.last_mut().unwrap() ^= 1;
    assert!(Opened::new(&packet, &[], icrc).is_err());
}

fn mad(bytes: &[u8]) {
    let Some(mad) = MadPacket::parse(&Input::new(bytes).array::<MAD_SIZE>()) else {
        return;
    };
    let gist = |MadPacket { header, datagram }| {
        (
            header,
            datagram.from,
            datagram.to,
            datagram.payload().to_vec(),
        )
    };
    assert_eq!(MadPacket::parse(&mad.emit()).map(gist), Some(gist(mad)));
    let answer = mad.answer(1, mad.datagram.payload());
    assert_eq!(answer.is_some(), mad.header.is_question());
    if let Some(answer) = answer.map(|it| MadPacket::parse(&it.emit()).unwrap()) {
        assert_eq!(
            (answer.header.tid(), answer.header.status()),
            (mad.header.tid(), 1)
        );
        assert_eq!(answer.datagram.to, mad.datagram.from);
        assert!(answer.answer(0, &[]).is_none(), "two nodes could bounce it");
    }
}

fn handshake(bytes: &[u8]) {
    if let Ok(datagram) = Handshake::parse(bytes) {
        assert_eq!(Handshake::parse(&datagram.emit()), Ok(datagram));
        if let HandshakeBody::Refuse { reason, .. } = datagram.body {
            assert!(!reason.to_string().is_empty());
        }
    }
}

fn frame(bytes: &[u8]) {
    let Ok(header) = frame::FrameHeader::parse(bytes) else {
        return;
    };
    assert_ne!(frame::checksum(bytes, header.sums_data), 0);
    let records = Vec::from_iter(Records::of_frame(bytes).flatten());
    let mut again = vec![0xee; bytes.len()];
    let mut builder = Builder::new(&mut again);
    records
        .iter()
        .for_each(|it| builder.push(it).expect("it fitted before"));
    let size = builder.size();
    header.emit(&mut again).unwrap();
    assert_eq!(frame::FrameHeader::parse(&again), Ok(header));
    assert!(Records::of_frame(&again[..size]).eq(records.iter().copied().map(Ok)));

    let mut short = Builder::new(&mut again[..size - 1]);
    let fit = records.iter().all(|it| short.push(it).is_ok());
    assert_eq!(fit, records.is_empty());
}

fn status(bytes: &[u8]) {
    let Ok((vitals, counters)) = Vitals::parse(bytes) else {
        return assert!(bytes.len() < VITALS_SIZE);
    };
    let (counters, mut all) = (Vec::from_iter(counters), [0; COUNTERS.len()]);
    assert_eq!(
        counters.len(),
        all.len().min((bytes.len() - VITALS_SIZE) / 8)
    );
    all.iter_mut()
        .zip(&counters)
        .for_each(|(to, (_, value))| *to = *value);
    let again = vitals.emit(&all);
    let (same, theirs) = Vitals::parse(&again).unwrap();
    assert!(same == vitals && Vec::from_iter(theirs).starts_with(&counters));
}

fn credit_header(bytes: &[u8]) {
    if let Some(header) = CreditHeader::parse(bytes) {
        assert_eq!(CreditHeader::parse(&header.emit()), Some(header));
    }
}
