// SPDX-License-Identifier: GPL-2.0

//! The codecs: fixed bytes, round trips, and input that is cut short or spoiled.

use rgni_sim::{for_seeds, pattern, Dice};
use rgni_util::Random;
use rgni_wire::checksum::Sum;
use rgni_wire::datagram::{self, AtomicCaps, Handshake, HandshakeBody, Hello, Refusal};
use rgni_wire::frame::{
    self, Builder, Flow, FrameHeader, FrameRecord, Offer, PieceReport, Records,
};
use rgni_wire::frame::{Errand, ErrandResult, TransferId, Verdict};
use rgni_wire::{Malformed, NoRoom};

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn build(header: &FrameHeader, records: &[FrameRecord<'_>]) -> Vec<u8> {
    let mut bytes = vec![0xff; 4096];
    let mut builder = Builder::new(&mut bytes);
    records.iter().for_each(|r| builder.push(r).unwrap());
    assert_eq!(
        builder.is_numbered(),
        records.iter().any(FrameRecord::is_numbered)
    );
    let size = builder.size();
    header.emit(&mut bytes).unwrap();
    bytes[..size].to_vec()
}

fn parse(bytes: &[u8]) -> Result<Vec<FrameRecord<'_>>, Malformed> {
    Records::of_frame(bytes).collect()
}

fn any_header(random: &mut Random) -> FrameHeader {
    FrameHeader {
        version: random.bits() as u8,
        repeated: random.chance(50),
        ack_now: random.chance(50),
        close: random.chance(50),
        sums_data: random.chance(50),
        congested: random.chance(50),
        checksum: random.bits() as u16,
        conn: random.bits() as u32,
        sequence: random.bits(),
        ack: random.bits(),
        pause: random.bits() as u32,
        timeout: random.bits() as u16,
    }
}

fn any_record<'a>(random: &mut Random, noise: &'a [u8]) -> FrameRecord<'a> {
    let header = &noise[..random.below(20) as usize];
    let data = &noise[20..][..random.below(40) as usize];
    let [len, offset, key] = [(); 3].map(|()| random.bits() as u32);
    let (number, initiator, flag) = (random.bits(), random.chance(50), random.chance(50));
    let id = TransferId { number, initiator };
    let request = FrameRecord::Request {
        transfer: number,
        flow: random.pick(&[Flow::Put, Flow::Get, Flow::ReversePut, Flow::ReverseGet]),
        len,
        header,
    };
    let offer = Offer {
        offset,
        len,
        address: random.bits(),
        key,
        wants_checksum: flag,
    };
    let report = PieceReport {
        offset,
        len,
        checksum: key as u16,
        last: flag,
    };
    let verdict = random.pick(&[
        Verdict::Moved(len),
        Verdict::Declined,
        Verdict::Corrupt,
        Verdict::Aborted,
    ]);
    let errand = Errand {
        op: len as u8,
        target: key as u8,
        fetch: flag,
        offset,
        operands: [random.bits(), random.bits()],
    };
    let answer = random.pick(&[
        ErrandResult::Applied(!number),
        ErrandResult::Forbidden,
        ErrandResult::Contended,
    ]);
    random.pick(&[
        FrameRecord::Words {
            address: number,
            key,
        },
        FrameRecord::Errand(number, errand),
        FrameRecord::Answer(number, answer),
        FrameRecord::Count { fetched: flag },
        FrameRecord::Immediate { header, data },
        request,
        FrameRecord::Offer(id, offer),
        FrameRecord::Report(id, report),
        FrameRecord::Finish(id, verdict),
    ])
}

fn with_frames(mut test: impl FnMut(&mut Random, FrameHeader, &[FrameRecord<'_>], Vec<u8>)) {
    for_seeds(0..500, |seed| {
        let (random, noise) = (&mut Random::new(seed), pattern(seed, 60));
        let header = any_header(random);
        let records = Vec::from_iter((0..random.below(6)).map(|_| any_record(random, &noise)));
        test(random, header, &records, build(&header, &records));
    });
}

#[test]
fn a_frame_has_these_bytes() {
    let header = FrameHeader {
        version: 1,
        repeated: true,
        close: true,
        checksum: 0x0302,
        conn: 0x0706_0504,
        sequence: 8,
        ack: 9,
        pause: 10,
        timeout: 11,
        ..FrameHeader::default()
    };
    let (number, initiator) = (0x21, true);
    let id = TransferId { number, initiator };
    let offer = Offer {
        offset: 0x31,
        len: 0x32,
        address: 0x33,
        key: 0x34,
        wants_checksum: true,
    };
    let report = PieceReport {
        offset: 0x41,
        len: 0x42,
        checksum: 0x43,
        last: false,
    };
    let records = [
        FrameRecord::Immediate {
            header: b"ab",
            data: b"xyz",
        },
        FrameRecord::Request {
            transfer: number,
            flow: Flow::ReversePut,
            len: 0x10_0000,
            header: b"c",
        },
        FrameRecord::Offer(id, offer),
        FrameRecord::Report(id, report),
        FrameRecord::Finish(id, Verdict::Corrupt),
    ];
    let bytes = hex("
        01 05 0203 04050607 0800000000000000 0900000000000000 0a000000 0b00 0000
        01 00 0200 03000000 6162000000000000 78797a0000000000
        02 02 0100 00001000 2100000000000000 6300000000000000
        03 03 0000 32000000 2100000000000000 3300000000000000 34000000 31000000
        04 01 4300 42000000 2100000000000000 41000000 00000000
        05 01 0200 00000000 2100000000000000");
    assert_eq!(build(&header, &records), bytes);
}

#[test]
fn frames_survive_a_round_trip() {
    with_frames(|_, header, records, bytes| {
        assert_eq!(FrameHeader::parse(&bytes), Ok(header));
        assert_eq!(parse(&bytes).as_deref(), Ok(records));
    });
}

#[test]
fn a_record_fits_exactly_its_announced_size() {
    with_frames(|_, header, records, _| {
        for record in records {
            let size = build(&header, &[*record]).len();
            let len = size - FrameHeader::SIZE;
            match record {
                FrameRecord::Immediate { header, data } => {
                    assert_eq!(len, frame::immediate_size(header.len(), data.len()));
                }
                FrameRecord::Request { header, .. } => {
                    assert_eq!(len, frame::request_size(header.len()));
                }
                _ => assert!(len <= frame::CONTROL_SIZE),
            }
            for room in 0..=size {
                let mut bytes = vec![0; room];
                let mut builder = Builder::new(&mut bytes);
                let (result, after) = (builder.push(record), builder.size());
                let expected = [(Err(NoRoom), FrameHeader::SIZE), (Ok(()), size)];
                assert_eq!((result, after), expected[usize::from(room == size)]);
            }
        }
    });
}

#[test]
fn a_failed_fill_appends_nothing() {
    let mut bytes = [0; 100];
    let mut builder = Builder::new(&mut bytes);
    assert_eq!(builder.immediate(b"h", 8, |_| Err(7)), Ok(Err(7)));
    assert!(builder.size() == FrameHeader::SIZE && !builder.is_numbered());
}

#[test]
fn a_frame_cut_short_yields_whole_records_and_then_an_error() {
    with_frames(|_, header, records, bytes| {
        let ends = Vec::from_iter((0..=records.len()).map(|n| build(&header, &records[..n]).len()));
        for len in 0..bytes.len() {
            assert_eq!(
                FrameHeader::parse(&bytes[..len]).is_ok(),
                len >= FrameHeader::SIZE
            );
            let whole = ends[1..].iter().filter(|end| **end <= len).count();
            let error = (len > ends[whole]).then_some(Err(Malformed));
            let expected = records[..whole].iter().copied().map(Ok).chain(error);
            assert!(Records::of_frame(&bytes[..len]).eq(expected));
            assert_ne!(frame::checksum(&bytes[..len], false), 0);
        }
    });
}

#[test]
fn a_spoiled_frame_is_refused_or_means_something() {
    let mut refused = 0;
    with_frames(|random, header, _, mut bytes| {
        for _ in 0..50 {
            let at = random.below(bytes.len() as u64) as usize;
            let any = random.bits() as u8;
            bytes[at] = random.pick(&[0, 1, 2, 5, 6, 0xff, any]);
            assert_ne!(frame::checksum(&bytes, random.chance(50)), 0);
            match parse(&bytes) {
                Ok(records) => assert_eq!(parse(&build(&header, &records)), Ok(records)),
                Err(Malformed) => refused += 1,
            }
        }
    });
    assert!(refused > 0);
}

#[test]
fn a_frame_checksum_notices_any_flipped_bit_that_it_covers() {
    with_frames(|random, _, _, mut bytes| {
        let before = frame::checksum(&bytes, true);
        for at in 0..bytes.len() {
            let bit = 1 << random.below(8);
            bytes[at] ^= bit;
            let in_field = (2..4).contains(&at);
            assert_eq!(frame::checksum(&bytes, true) == before, in_field, "{at}");
            bytes[at] ^= bit;
        }
    });
    let sum = |header, data| {
        let bytes = build(
            &FrameHeader::default(),
            &[FrameRecord::Immediate { header, data }],
        );
        frame::checksum(&bytes, false)
    };
    assert_eq!(sum(b"head", b"data"), sum(b"head", b"dada"));
    assert_ne!(sum(b"head", b"data"), sum(b"heat", b"data"));
}

#[test]
fn the_checksum_is_that_of_rfc_1071() {
    let mut sum = Sum::default();
    sum.add(&hex("0001 f203 f4f5 f6f7"));
    assert_eq!(sum.finish().to_le_bytes(), [!0xdd, !0xf2]);

    for_seeds(0..500, |seed| {
        let mut random = Random::new(seed);
        let bytes = pattern(seed, random.within(1..=300));
        let words =
            (bytes.chunks(2)).map(|w| u32::from(w[0]) + 256 * u32::from(*w.get(1).unwrap_or(&0)));
        let expected = 0xffff - words.sum::<u32>() % 0xffff;
        let (first, second) = bytes.split_at(random.below(bytes.len() as u64) as usize & !1);
        let mut sum = Sum::default();
        sum.add(first);
        sum.add(second);
        assert_eq!(u32::from(sum.finish()), expected);
    });
}

#[test]
fn the_records_of_atomics_have_these_bytes() {
    let errand = Errand {
        op: 2,
        target: 5,
        fetch: true,
        offset: 0x18,
        operands: [0x41, 0x42],
    };
    let records = [
        FrameRecord::Words {
            address: 0x11,
            key: 0x12,
        },
        FrameRecord::Errand(0x21, errand),
        FrameRecord::Answer(0x21, ErrandResult::Applied(0x31)),
        FrameRecord::Answer(0x22, ErrandResult::Contended),
        FrameRecord::Count { fetched: true },
    ];
    let bytes = hex("
        06 00 0000 12000000 1100000000000000
        07 01 0205 18000000 2100000000000000 4100000000000000 4200000000000000
        08 00 0000 00000000 2100000000000000 3100000000000000
        08 00 0200 00000000 2200000000000000 0000000000000000
        09 01 0000 00000000 0000000000000000");
    assert_eq!(
        build(&FrameHeader::default(), &records)[FrameHeader::SIZE..],
        bytes
    );
}

#[test]
fn a_handshake_has_these_bytes() {
    let hello = Hello {
        oldest: 1,
        newest: 2,
        features: 3,
        cookie: 4,
        incarnation: 5,
        session: 6,
        number: 7,
        psn: 8,
        frame_size: 9,
        pause: 10,
        timeout: 11,
        transfers: 12,
        mtu: 13,
        reads: 14,
        words: AtomicCaps {
            count: 15,
            initiates: true,
            readable: true,
            by_cpu: true,
            ..AtomicCaps::default()
        },
        pkey: 16,
    };
    let (nonce, echo, body) = (0x2221, 0x3231, HandshakeBody::Reply(hello));
    let bytes = hex("
        52474e49 02 00 01 02 2122000000000000 3132000000000000 03000000 04000000
        0500000000000000 0600000000000000 07000000 08000000 09000000 0a000000
        0b00 0c00 0d00 0e 25 0f000000 1000 0000");
    assert_eq!(Handshake { nonce, echo, body }.emit()[..], bytes);
    assert_eq!(
        Handshake::parse(&bytes),
        Ok(Handshake { nonce, echo, body })
    );

    for (code, reason) in (1..).zip([
        Refusal::Cookie,
        Refusal::Version,
        Refusal::Destination,
        Refusal::Limits,
        Refusal::Shutdown,
        Refusal::Partition,
        Refusal::Other(7),
    ]) {
        let subject = 0xc000_0201;
        let body = HandshakeBody::Refuse { reason, subject };
        let bytes = Handshake { nonce, echo, body }.emit();
        assert_eq!(
            (&bytes[4..6], &bytes[72..76]),
            (&[5, code][..], &[1, 2, 0, 0xc0][..])
        );
        assert_eq!(Handshake::parse(&bytes).map(|parsed| parsed.body), Ok(body));
    }
    let body = HandshakeBody::Busy;
    assert_eq!(Handshake { nonce, echo, body }.emit()[4], 6);
}

#[test]
fn any_datagram_is_refused_or_survives_a_round_trip() {
    for_seeds(0..500, |seed| {
        let mut bytes = pattern(seed, 128);
        assert_eq!(Handshake::parse(&bytes), Err(Malformed));
        let kind = (seed % 8) as u8;
        bytes[..5].copy_from_slice(&[b'R', b'G', b'N', b'I', kind]);
        for len in 0..=bytes.len() {
            let parsed = Handshake::parse(&bytes[..len]);
            assert_eq!(
                parsed.is_ok(),
                len >= datagram::SIZE && (1..=6).contains(&kind)
            );
            assert_eq!(parsed.and_then(|ok| Handshake::parse(&ok.emit())), parsed);
        }
    });
}
