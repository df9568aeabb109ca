// SPDX-License-Identifier: GPL-2.0

//! Copies between a packet and a request's list of SGEs.

use crate::{abi, Access, Bytes, Denied, Host, RemoteAddr, Sink};
use core::ops::Range;
use rgni_util::{add, must, sub};

/// Visits the pieces of `length` bytes from `offset`, each with its place among those bytes.
#[inline]
fn walk(
    list: &[u8],
    mut offset: u32,
    length: usize,
    mut visit: impl FnMut(RemoteAddr, Range<usize>) -> Option<()>,
) -> Result<(), Denied> {
    let mut done = 0;
    for sge in abi::sges(list) {
        if done == length {
            break;
        }
        if offset >= sge.length {
            offset = sub!(offset, sge.length);
            continue;
        }
        let room = sub!(sge.length, offset) as usize;
        let end = add!(done, room).min(length);
        let start = RemoteAddr {
            address: sge.address,
            key: sge.key,
        };
        visit(start.plus(offset), done..end).ok_or(Denied)?;
        (done, offset) = (end, 0);
    }
    must!((done == length).then_some(())).ok_or(Denied)
}

pub(super) fn gather(
    list: &[u8],
    offset: u32,
    length: u32,
    to: &mut dyn Sink,
) -> Result<(), Denied> {
    walk(list, offset, length as usize, |from, place| {
        to.append_memory(from, Access::LOCAL_READ, place.len()).ok()
    })
}

/// Has `write` put each part of `from` in its place.
pub(super) fn scatter(
    list: &[u8],
    offset: u32,
    from: Bytes<'_>,
    write: impl Fn(RemoteAddr, &[u8]) -> Result<(), Denied>,
) -> Result<(), Denied> {
    from.try_each(|before, piece| {
        let offset = add!(offset, before);
        walk(list, offset, piece.len(), |to, place| {
            write(to, must!(piece.get(place))?).ok()
        })
    })
}

/// Whether every SGE may be used as `wanted`. An empty one needs no key.
pub(super) fn check(host: &impl Host, list: &[u8], wanted: Access) -> Result<(), Denied> {
    abi::sges(list)
        .filter(|sge| sge.length != 0)
        .try_for_each(|sge| host.check(sge, wanted))
}
