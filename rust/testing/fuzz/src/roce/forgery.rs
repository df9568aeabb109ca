// SPDX-License-Identifier: GPL-2.0

//! Packets that the peer never sent, with sequence numbers that are about right.

use super::cable::{seal, transport, wrap};
use super::end::End;
use super::host::{MW_KEY, QKEY};
use super::requests::{any_length, any_remote};
use super::wire::{mark_if, path};
use crate::Input;
use rgni_roce::extension::{Offer, Record};
use rgni_roce::packet::{Body, Header, Place, Range, Syndrome};
use rgni_roce::{envelope, Atomic, Extensions, Extra, Psn, QpType, DEFAULT_PKEY};

fn any_range(input: &mut Input<'_>) -> Range {
    Range {
        remote: any_remote(input),
        length: any_length(input),
    }
}

fn any_body(input: &mut Input<'_>, qp_type: QpType) -> Body {
    use Syndrome::*;
    let [first, last, immediate, invalidate] = input.flags();
    let (place, immediate, messages) = (Place { first, last }, immediate.then_some([3; 4]), 0);
    match input.below(if qp_type == QpType::Uc { 4 } else { 22 }) {
        _ if qp_type == QpType::Ud => Body::Datagram {
            qkey: input.near(QKEY) as u32,
            source: 9,
            immediate,
        },
        0 | 1 => Body::Send {
            place,
            extra: match invalidate {
                true => Extra::Invalidate(input.near(MW_KEY) as u32),
                false => immediate.map_or(Extra::None, Extra::Immediate),
            },
        },
        2 | 3 => Body::Write {
            range: first.then(|| any_range(input)),
            last,
            immediate,
        },
        4 | 5 => Body::Read(any_range(input)),
        6 if last => Body::Atomic(any_remote(input), Atomic::FetchAdd(1)),
        6 => Body::Atomic(
            any_remote(input),
            Atomic::CompareSwap {
                compare: 0,
                swap: 1,
            },
        ),
        7 => Body::AtomicWrite(any_range(input)),
        8 => Body::Flush {
            range: any_range(input),
            selector: input.byte() & 0x33,
        },
        9..=11 => Body::ReadResponse { place, messages },
        12 => Body::AtomicResponse {
            original: 0,
            messages,
        },
        13 => Body::Congestion,
        18 | 19 => Body::Sack,
        20 => Body::Probe,
        21 => Body::ProbeAnswer,
        _ => {
            let fatal = input.pick(&[InvalidRequest, AccessViolation, Failed]);
            let not_ready = NotReady(input.byte() % 32);
            let syndrome = input.pick(&[Ack, Ack, Ack, Gap, Gap, not_ready, not_ready, fatal]);
            Body::Acknowledge { syndrome, messages }
        }
    }
}

pub(crate) fn any_header(input: &mut Input<'_>, qp_type: QpType) -> Header {
    let [solicited, wants_ack] = input.flags();
    Header {
        qp_type,
        solicited,
        partition: input.near(DEFAULT_PKEY) as u16,
        destination: 2,
        wants_ack,
        psn: Psn::default(),
        body: any_body(input, qp_type),
    }
}

fn any_packet(input: &mut Input<'_>, to: &End) -> (Header, Vec<u8>) {
    let (mut header, attributes) = (any_header(input, to.init.qp_type), to.attributes());
    let distance: i32 = input.pick(&[0, 0, 0, 0, 1, 1, 2, 3, 4, 7, 15, 16, -1, -1, -2, -5]);
    let psn = match header.body.is_response() {
        true => attributes.sq_psn.previous().plus(-distance as u32),
        false => attributes.rq_psn.plus(distance as u32),
    };
    header.psn = Psn::new(input.near(psn.get()) as u32);
    header.destination = to.init.number;
    match header.body {
        Body::Probe | Body::ProbeAnswer => {
            header.psn = Psn::new(((input.below(8) << 16) | input.pick(&[600, 1468, 0])) as u32)
        }
        Body::Sack => {
            let mut at = 0;
            let edges = (0..2 * input.below(20)).flat_map(|_| {
                at += input.pick(&[1u16, 1, 2, 5, 0, 1000]);
                at.to_be_bytes()
            });
            return (header, edges.collect());
        }
        _ => {}
    }
    let mtu = attributes.mtu.bytes();
    let usual = match header.body {
        Body::Write {
            range: Some(range), ..
        } => range.length.min(mtu),
        Body::Send { place, .. } | Body::ReadResponse { place, .. } if !place.last => mtu,
        Body::Write { last: false, .. } => mtu,
        Body::Send { .. } | Body::Write { .. } | Body::ReadResponse { .. } => {
            any_length(input).min(mtu)
        }
        Body::Datagram { .. } => any_length(input),
        Body::AtomicWrite(_) => 8,
        _ => 0,
    };
    (header, vec![0; input.near(usual) as usize % 8192])
}

fn made_up(input: &mut Input<'_>, to: &End, peer: &End) -> Vec<u8> {
    let (header, payload) = any_packet(input, to);
    match input.below(16) {
        0 => {
            let offer = Offer {
                is_answer: input.one_in(2),
                from: input.near(peer.init.number) as u32,
                to: to.init.number,
                extensions: Extensions(input.byte()),
            };
            transport(&Offer::HEADER, &offer.emit().expect("it fits"))
        }
        1..=8 if header.qp_type == QpType::Rc => {
            let body = Body::Records;
            let mut frame = transport(&Header { body, ..header }, &[]);
            let more =
                Vec::from_iter((0..input.pick(&[0, 0, 1, 3])).map(|_| any_packet(input, to)));
            for (header, mut payload) in [(header, payload)].into_iter().chain(more) {
                let offset = input.pick(&[0, 0, 0, 4, 64, 252, 4095, 1]);
                payload.resize(payload.len() + input.pick(&[0, 0, 4, 64, 256]), 0);
                let record = Record::header(&header, offset, payload.len()).expect("it is short");
                frame.extend(transport(&record, &payload));
            }
            frame
        }
        _ => transport(&header, &payload),
    }
}

pub(super) fn packet(input: &mut Input<'_>, to: &End, peer: &End) -> Vec<u8> {
    let path = path(peer.init.number, to.init.number, to.agreed.ipv6);
    let (model, damage) = (input.below(4 * peer.sent.len().min(8)), input.below(16));
    let real =
        (peer.sent.get(model)).and_then(|it| it.get(envelope::size_before(&path)..it.len() - 4));
    let mut bytes = real.map_or_else(|| made_up(input, to, peer), <[u8]>::to_vec);
    if real.is_some() || damage == 15 {
        let headers = bytes.len().min(64);
        input.spoil(&mut bytes[..headers]);
    }
    if damage == 14 {
        bytes.truncate(input.below(64));
    }
    let mut packet = wrap(&path, &bytes);
    mark_if(damage == 13, &mut packet);
    if damage == 12 {
        input.spoil(&mut packet[..envelope::size_before(&path)]);
        seal(&mut packet);
    }
    packet
}
