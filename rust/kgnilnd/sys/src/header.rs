// SPDX-License-Identifier: GPL-2.0

//! LNet's header on the wire.
//!
//! It is a `struct lnet_hdr_nid4` when both NIDs fit one, and a `struct lnet_hdr_nid16`
//! otherwise. Its length tells which.

use core::mem::size_of;

use crate::bindings;
use crate::nid;

const SHORT: usize = size_of::<bindings::lnet_hdr_nid4>();
const LONG: usize = size_of::<bindings::lnet_hdr_nid16>();
/// The `nid_size` of a NID with an address of 16 bytes.
const LARGEST_NID: u8 = 12;

kernel::static_assert!(SHORT == 72 && LONG == 96);

/// An encoded header.
pub struct WireHeader {
    bytes: [u8; LONG],
    len: usize,
}

impl WireHeader {
    /// Room for one. It is filled in place, since a move would cost as much again.
    pub const EMPTY: Self = Self {
        bytes: [0; LONG],
        len: 0,
    };

    #[inline]
    pub(crate) fn encode(&mut self, header: &bindings::lnet_hdr) {
        let wire = self.bytes.as_mut_ptr();
        self.len = if header.dest_nid.nid_size == 0 && header.src_nid.nid_size == 0 {
            // SAFETY: There is room for either form, and both are packed.
            unsafe { bindings::rgni_lnet_hdr_to_nid4(header, wire.cast()) };
            SHORT
        } else {
            // SAFETY: As above.
            unsafe { bindings::rgni_lnet_hdr_to_nid16(header, wire.cast()) };
            LONG
        };
    }

    /// What goes on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// What came with a header.
#[derive(Clone, Copy)]
pub enum RxBody<'a> {
    /// These bytes.
    Immediate(&'a [u8]),
    /// An offer of this many bytes.
    Put(u32),
    /// Room for this many bytes, which makes it a direct GET.
    Get(u32),
}

/// Decodes a peer's header and checks what LNet takes on trust, or says what is wrong with it.
#[inline]
pub(crate) fn decode(
    wire: &[u8],
    shape: RxBody<'_>,
    header: &mut bindings::lnet_hdr,
) -> Result<(), &'static str> {
    match wire.len() {
        // SAFETY: `wire` is as long as that form, which is packed.
        SHORT => unsafe { bindings::rgni_lnet_hdr_from_nid4(header, wire.as_ptr().cast()) },
        // SAFETY: As above.
        LONG => unsafe { bindings::rgni_lnet_hdr_from_nid16(header, wire.as_ptr().cast()) },
        _ => return Err("its header has an unknown size"),
    }
    if !is_remote(header.dest_nid) || !is_remote(header.src_nid) {
        return Err("its header has an impossible NID");
    }
    let len = header.payload_length;
    let fits = match (header.type_, shape) {
        (bindings::LNET_MSG_ACK | bindings::LNET_MSG_GET, RxBody::Immediate(data)) => {
            len == 0 && data.is_empty()
        }
        (bindings::LNET_MSG_PUT | bindings::LNET_MSG_REPLY, RxBody::Immediate(data)) => {
            len as usize == data.len()
        }
        (bindings::LNET_MSG_PUT | bindings::LNET_MSG_REPLY, RxBody::Put(size)) => len == size,
        (bindings::LNET_MSG_GET, RxBody::Get(size)) => {
            // SAFETY: The union is all integers, and all of it was decoded.
            len == 0 && u32::from_le(unsafe { header.msg.get.sink_length }) == size
        }
        _ => return Err("its type is unknown, or wrong for its payload"),
    };
    fits.then_some(())
        .ok_or("its header and its payload differ in length")
}

/// Whether a NID can name an end of a message that crossed a network.
#[inline]
fn is_remote(nid: bindings::lnet_nid) -> bool {
    nid.nid_size <= LARGEST_NID && !nid::is_any(nid) && u32::from(nid.nid_type) != bindings::LOLND
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_lnet_header)]
mod tests {
    use super::*;
    use crate::{NetId, NetType};
    use kernel::prelude::{Error, KVec, GFP_KERNEL};

    static ZEROES: [u8; 8] = [0; 8];
    const NET: NetId = NetId {
        kind: NetType::Gip,
        number: 1,
    };

    fn header(kind: u32, payload_length: u32) -> bindings::lnet_hdr {
        bindings::lnet_hdr {
            dest_nid: NET.nid(0xc000_0202),
            src_nid: NET.nid(0xc000_0201),
            dest_pid: 12345,
            src_pid: 54321,
            type_: kind,
            payload_length,
            ..Default::default()
        }
    }

    fn immediate(len: usize) -> RxBody<'static> {
        RxBody::Immediate(&ZEROES[..len])
    }

    fn encoded(header: &bindings::lnet_hdr) -> WireHeader {
        let mut wire = WireHeader::EMPTY;
        wire.encode(header);
        wire
    }

    fn decoded(wire: &[u8], shape: RxBody<'_>) -> Result<bindings::lnet_hdr, &'static str> {
        let mut header = bindings::lnet_hdr::default();
        decode(wire, shape, &mut header).map(|()| header)
    }

    fn accepts(header: &bindings::lnet_hdr, shape: RxBody<'_>) -> bool {
        decoded(encoded(header).as_bytes(), shape).is_ok()
    }

    #[test]
    fn small_nids_take_the_short_form() {
        let wire = encoded(&header(bindings::LNET_MSG_PUT, 7));
        let bytes = wire.as_bytes();
        assert_eq!(bytes.len(), 72);
        assert_eq!(bytes[..8], [2, 2, 0, 0xc0, 1, 0, 14, 0]);
        assert_eq!(bytes[24..32], [1, 0, 0, 0, 7, 0, 0, 0]);
        let source = decoded(bytes, immediate(7)).map(|back| NET.address(back.src_nid));
        assert_eq!(source, Ok(Some(0xc000_0201)));
    }

    #[test]
    fn a_large_nid_survives() {
        let mut sent = header(bindings::LNET_MSG_REPLY, 9);
        sent.src_nid.nid_size = LARGEST_NID;
        sent.src_nid.nid_addr = [1, 2, 3, 4];
        let wire = encoded(&sent);
        assert_eq!(wire.as_bytes().len(), 96);
        let source = decoded(wire.as_bytes(), RxBody::Put(9)).map(|back| back.src_nid.nid_addr);
        assert_eq!(source, Ok([1, 2, 3, 4]));
    }

    #[test]
    fn other_sizes_are_refused() {
        let mut wire = [0; 128];
        let good = encoded(&header(bindings::LNET_MSG_ACK, 0));
        wire[..SHORT].copy_from_slice(good.as_bytes());
        for len in (0..=wire.len()).filter(|&len| len != LONG) {
            let accepted = decoded(&wire[..len], immediate(0)).is_ok();
            assert_eq!(accepted, len == SHORT);
        }
    }

    #[test]
    fn impossible_nids_are_refused() {
        for (size, kind) in [(13, 14), (255, 14), (0, 255), (0, bindings::LOLND as u8)] {
            let mut bad = header(bindings::LNET_MSG_ACK, 0);
            (bad.src_nid.nid_size, bad.src_nid.nid_type) = (size, kind);
            assert!(!accepts(&bad, immediate(0)));
            (bad.src_nid, bad.dest_nid) = (bad.dest_nid, bad.src_nid);
            assert!(!accepts(&bad, immediate(0)));
        }
    }

    #[test]
    fn type_and_length_must_match_the_payload() {
        let put = header(bindings::LNET_MSG_PUT, 8);
        assert!(accepts(&put, RxBody::Put(8)));
        for shape in [immediate(7), RxBody::Put(9), RxBody::Get(8)] {
            assert!(!accepts(&put, shape));
        }
        let mut get = header(bindings::LNET_MSG_GET, 0);
        get.msg.get.sink_length = 8u32.to_le();
        assert!(accepts(&get, RxBody::Get(8)) && accepts(&get, immediate(0)));
        for shape in [immediate(8), RxBody::Put(0), RxBody::Get(9)] {
            assert!(!accepts(&get, shape));
        }
        let hello = header(bindings::LNET_MSG_HELLO, 0);
        assert!(!accepts(&hello, immediate(0)));
    }

    #[test]
    fn fuzzed_headers_get_every_verdict_and_mean_the_same_when_passed_on() -> Result<(), Error> {
        let (mut state, mut verdicts) = (1u64, KVec::new());
        let mut below = |bound: u64| {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            (state >> 32) % bound
        };
        for _ in 0..20_000 {
            let [len, size] = [(); 2].map(|()| below(2) as u32);
            let mut sent = header(below(5) as u32, len);
            sent.src_nid.nid_size = LARGEST_NID * below(2) as u8;
            let mut wire = encoded(&sent);
            for _ in 0..below(8) {
                wire.bytes[below(LONG as u64) as usize] = below(256) as u8;
            }
            wire.len -= usize::from(below(50) == 0);
            let shapes = [
                immediate(size as usize),
                RxBody::Put(size),
                RxBody::Get(size),
            ];
            let form = below(3) as usize;

            let taken = decoded(wire.as_bytes(), shapes[form]);
            if let Ok(taken) = &taken {
                let passed_on = encoded(taken);
                let again = decoded(passed_on.as_bytes(), shapes[form]);
                assert!(again.is_ok_and(|it| encoded(&it).bytes == passed_on.bytes));
                assert!(taken.payload_length <= size);
            }
            let verdict = taken.map(|it| (it.type_, form));
            if !verdicts.contains(&verdict) {
                verdicts.push(verdict, GFP_KERNEL)?;
            }
        }
        // Seven pairs of type and payload, and four reasons to refuse.
        assert_eq!(verdicts.len(), 7 + 4);
        Ok(())
    }
}
