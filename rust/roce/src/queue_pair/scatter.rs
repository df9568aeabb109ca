// SPDX-License-Identifier: GPL-2.0

//! Copies between a packet and a request's list of segments.

use crate::{abi, Access, Denied, Host, Remote};
use core::ops::Range;

/// Visits the pieces of `length` bytes from `offset`, each with its place among those bytes.
fn walk(
    list: &[u8],
    mut offset: u32,
    length: usize,
    mut visit: impl FnMut(Remote, Range<usize>) -> Option<()>,
) -> Result<(), Denied> {
    let mut done = 0;
    for segment in abi::segments(list) {
        if done == length {
            break;
        }
        if offset >= segment.length {
            offset = offset.saturating_sub(segment.length);
            continue;
        }
        let room = segment.length.saturating_sub(offset) as usize;
        let end = done.saturating_add(room).min(length);
        let start = Remote {
            address: segment.address,
            key: segment.key,
        };
        visit(start.plus(offset), done..end).ok_or(Denied)?;
        (done, offset) = (end, 0);
    }
    (done == length).then_some(()).ok_or(Denied)
}

pub(super) fn gather(
    host: &impl Host,
    list: &[u8],
    offset: u32,
    to: &mut [u8],
) -> Result<(), Denied> {
    walk(list, offset, to.len(), |from, place| {
        host.read(from, Access::LOCAL_READ, to.get_mut(place)?).ok()
    })
}

pub(super) fn scatter(
    host: &impl Host,
    list: &[u8],
    offset: u32,
    from: &[u8],
) -> Result<(), Denied> {
    walk(list, offset, from.len(), |to, place| {
        host.write(to, Access::LOCAL_WRITE, from.get(place)?).ok()
    })
}

pub(super) fn scatter_received(
    host: &impl Host,
    list: &[u8],
    offset: u32,
    from: &[u8],
) -> Result<(), Denied> {
    walk(list, offset, from.len(), |to, place| {
        host.write_received(to, from.get(place)?).ok()
    })
}

/// Whether every segment may be used as `wanted`. An empty one needs no key.
pub(super) fn check(host: &impl Host, list: &[u8], wanted: Access) -> Result<(), Denied> {
    abi::segments(list)
        .filter(|segment| segment.length != 0)
        .try_for_each(|segment| host.check(segment, wanted))
}
