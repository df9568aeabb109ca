// SPDX-License-Identifier: GPL-2.0

//! Length-checked access to fixed-size fields.

/// Takes the first `N` bytes off `bytes`.
#[inline]
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

/// Bytes that are yet to be written.
pub(crate) type Room<'a> = &'a mut [u8];

/// Writes `field` at the start of `room`, and takes that part off.
#[inline]
pub(crate) fn put<const N: usize>(room: &mut Room<'_>, field: [u8; N]) -> Option<()> {
    let (to, rest) = core::mem::take(room).split_first_chunk_mut()?;
    *to = field;
    *room = rest;
    Some(())
}

/// The `N` bytes at `offset`.
#[inline]
pub(crate) fn get<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    take(&mut bytes.get(offset..)?)
}

/// Writes `field` at `offset`.
#[inline]
pub(crate) fn set<const N: usize>(bytes: &mut [u8], offset: usize, field: [u8; N]) -> Option<()> {
    put(&mut bytes.get_mut(offset..)?, field)
}
