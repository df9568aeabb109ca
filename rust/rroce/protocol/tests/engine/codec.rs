// SPDX-License-Identifier: GPL-2.0

//! The formats, byte by byte.

use crate::end::{crc, gathered, path, request, transport, wrap};
use rgni_roce::envelope::{self, Damage, Icrc, Opened, Template};
use rgni_roce::packet::Header;
use rgni_roce::{
    Bytes, Extra, Mtu, Operation, Path, Psn, QpType, RemoteAddr, Request, MAX_MESSAGE,
};
use rgni_util::Random;

#[test]
fn bytes_are_the_same_wherever_they_are_cut() {
    let all: Vec<u8> = (0..9).collect();
    let ranges = || (0..=9).flat_map(|end| (0..=end).map(move |start| (start, end)));
    for (first, second) in ranges() {
        let rest = [&all[first..second], &all[second..]];
        let bytes = Bytes::new(&all[..first], &rest);
        for (start, end) in ranges() {
            let mut copy = vec![0xff; end - start];
            bytes.copy_to(start, &mut copy).unwrap();
            assert_eq!(copy, all[start..end]);
        }
        assert_eq!(bytes.copy_to(9, &mut [0]), None);
    }
}

#[test]
fn every_opcode_at_every_length_is_refused_or_written_back_the_same() {
    let mut dice = Random::new(1);
    let mut known = std::collections::BTreeSet::new();
    for (opcode, pad) in (0..=255).flat_map(|opcode| (0..4).map(move |pad| (opcode, pad))) {
        for length in 0..=52 {
            let mut bytes: Vec<_> = (0..52).map(|_| dice.bits() as u8).collect();
            // The twelfth is a syndrome, where there is one.
            (bytes[0], bytes[1], bytes[12]) = (opcode, pad << 4, 0x1f);
            if let Some((header, payload)) = Header::parse(bytes[..length].into()) {
                known.insert(opcode);
                let again = transport(&header, &gathered(payload));
                assert_eq!((again.len(), again[0]), (length, opcode));
                let (same, same_payload) = Header::parse(again[..].into()).unwrap();
                assert_eq!((same, gathered(same_payload)), (header, gathered(payload)));
            }
        }
    }
    let expected = (0..=0x14)
        .chain([0x16, 0x17, 0x1c, 0x1d])
        .chain(0x20..=0x2b)
        .chain([0x64, 0x65, 0x81, 0xc0, 0xc1, 0xc2, 0xc3]);
    assert!(known.into_iter().eq(expected));
}

fn ipv6() -> Path {
    Path {
        source: "2001:db8::1".parse().unwrap(),
        destination: "2001:db8::2".parse().unwrap(),
        ..path(1, 2)
    }
}

#[test]
fn the_icrc_covers_all_but_what_routers_change() {
    assert_eq!(crc(!0, &[0xff; 8]), 0xdebb_20e3);
    for (path, variant) in [
        (path(1, 2), vec![1, 8, 10, 11, 26, 27, 32]),
        (ipv6(), vec![0, 1, 2, 3, 7, 46, 47, 52]),
    ] {
        let packet = wrap(&path, &[0; 16]);
        let ends = open(&packet).unwrap().ip.ends();
        assert_eq!(ends, (path.source, path.destination));
        for index in 0..packet.len() {
            let mut changed = packet.clone();
            changed[index] ^= 1;
            assert_eq!(open(&changed).is_ok(), variant.contains(&index), "{index}");
            assert!(open(&packet[..index]).is_err());
        }
    }
}

fn open(packet: &[u8]) -> Result<Opened<'_, '_>, Damage> {
    Opened::new(packet, &[], &mut Icrc::new(crc))
}

#[test]
fn the_icrcs_of_a_flow_are_what_the_standard_defines() {
    let (mut dice, mut icrc) = (Random::new(1), Icrc::new(crc));
    for (path, ones) in [
        (path(1, 2), vec![1, 8, 10, 11, 26, 27, 32]),
        (ipv6(), vec![1, 2, 3, 7, 46, 47, 52]),
    ] {
        let mut template = Template::new(&path, 0xc123, crc).unwrap();
        for round in 0..500 {
            let size = 16 + dice.below(1 << (round % 16)) as usize;
            let mut payload = Vec::from_iter((0..size).map(|_| dice.bits() as u8));
            let id = dice.bits() as u16;
            template.seal(&mut payload, id).unwrap();
            let headers = template.headers(size, id, round % 2 == 0).unwrap();
            let packet = [headers.bytes(), &payload].concat();
            assert_eq!(
                Opened::new(&packet, &[], &mut icrc).unwrap().follows,
                round != 0
            );

            let mut masked = packet[..packet.len() - 4].to_vec();
            ones.iter().for_each(|at| masked[*at] = 0xff);
            masked[0] |= if envelope::is_ipv6(&path) { 0x0f } else { 0 };
            assert!(packet.ends_with(&(!crc(crc(!0, &[0xff; 8]), &masked)).to_le_bytes()));
        }
    }
}

#[test]
fn an_ipv6_packet_cannot_pass_for_ipv4() {
    let mut forged = wrap(&ipv6(), &[0; 12]);
    forged[8..24].copy_from_slice(&path(1, 2).source.octets());
    assert_eq!(open(&forged).err(), Some(Damage::Malformed));
}

#[test]
fn the_ipv4_header_has_its_checksum() {
    let header = [
        0x45, 0, 0, 44, 0, 1, 0x40, 0, 64, 17, 0xb6, 0xbc, 192, 0, 2, 1, 192, 0, 2, 2,
    ];
    assert_eq!(wrap(&path(1, 2), &[0; 12])[..20], header);
}

#[test]
fn groups_have_ethernet_addresses() {
    let mac = |text: &str| envelope::multicast_mac(text.parse().unwrap());
    assert_eq!(mac("::ffff:239.129.2.3"), Some([1, 0, 0x5e, 1, 2, 3]));
    assert_eq!(mac("ff0e::102:304"), Some([0x33, 0x33, 1, 2, 3, 4]));
    assert_eq!(mac("::ffff:192.0.2.1"), None);
}

#[test]
fn the_mtu_leaves_room_for_the_longest_headers() {
    let sizes = [0, 1107, 1108, 1500, 4179, 4180, 9000].map(|link| Mtu::fitting(link).bytes());
    assert_eq!(sizes, [256, 512, 1024, 1024, 2048, 4096, 4096]);
}

#[test]
fn half_of_all_numbers_lie_behind() {
    let here = Psn::new(5);
    let behind =
        [0, 1, (1 << 23) - 1, 1 << 23, (1 << 24) - 1].map(|steps| here.plus(steps).is_behind(here));
    assert_eq!(behind, [false, false, false, true, true]);
}

#[test]
fn a_path_has_one_ip_version_and_a_group_its_own_mac() {
    let to = |address: &str| Path {
        destination: address.parse().unwrap(),
        mac: [7; 6],
        ..path(1, 2)
    };
    let mac = |address| envelope::checked_path(to(address)).map(|path| path.mac);
    assert_eq!(mac("::ffff:192.0.2.2"), Some([7; 6]));
    assert_eq!(mac("::ffff:239.129.2.3"), Some([1, 0, 0x5e, 1, 2, 3]));
    assert_eq!(mac("2001:db8::2"), None);
}

#[test]
fn ipsec_fragments_only_where_the_icrc_survives() {
    let address = "2001:db8::2".parse().unwrap();
    let (ipv4, ipv6) = (
        path(1, 2),
        Path {
            source: address,
            destination: address,
            ..path(1, 2)
        },
    );
    assert!(!envelope::may_fragment_under_ipsec(&ipv4, false));
    assert!(envelope::may_fragment_under_ipsec(&ipv4, true));
    assert!(envelope::may_fragment_under_ipsec(&ipv6, false));
}

#[test]
fn a_post_needs_a_fitting_length_opcode_and_inline_flag() {
    let length = |request: Request, qp_type, sges: &[u32]| {
        request.checked_length(qp_type, sges.iter().copied())
    };
    let send = request(1, Operation::Send(Extra::None));
    assert_eq!(length(send, QpType::Ud, &[]), Some(0));
    assert_eq!(
        length(send, QpType::Rc, &[MAX_MESSAGE - 1, 1]),
        Some(MAX_MESSAGE)
    );
    assert_eq!(length(send, QpType::Rc, &[MAX_MESSAGE, 1]), None);
    assert_eq!(length(send, QpType::Rc, &[MAX_MESSAGE, MAX_MESSAGE]), None);

    let read = request(1, Operation::Read(RemoteAddr::default()));
    assert_eq!(length(read, QpType::Rc, &[8]), Some(8));
    assert_eq!(length(read, QpType::Uc, &[8]), None);
    let inline = |request| Request {
        inline: true,
        ..request
    };
    assert_eq!(length(inline(read), QpType::Rc, &[8]), None);
    assert_eq!(length(inline(send), QpType::Rc, &[8]), Some(8));
}
