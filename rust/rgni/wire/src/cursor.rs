// SPDX-License-Identifier: GPL-2.0

//! Length-checked reading and writing of fields.

use crate::{Malformed, NoRoom};

/// Records, and the byte strings in them, start at multiples of this.
const ALIGN: usize = 8;

/// The room that `len` bytes take with their padding.
#[inline]
pub(crate) const fn padded(len: usize) -> usize {
    len.saturating_add(ALIGN - 1) & !(ALIGN - 1)
}

#[derive(Clone)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

macro_rules! read_numbers {
    ($($type:ident)*) => {$(
        #[inline]
        pub(crate) fn $type(&mut self) -> Result<$type, Malformed> {
            let (field, rest) = self.0.split_first_chunk().ok_or(Malformed)?;
            self.0 = rest;
            Ok($type::from_le_bytes(*field))
        }
    )*};
}

impl<'a> Reader<'a> {
    read_numbers!(u8 u16 u32 u64);

    /// Takes `len` bytes and skips their padding.
    #[inline]
    pub(crate) fn padded(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        let field = self.0.get(..padded(len)).ok_or(Malformed)?;
        self.0 = self.0.get(field.len()..).unwrap_or_default();
        field.get(..len).ok_or(Malformed)
    }
}

pub(crate) struct Writer<'a>(pub(crate) &'a mut [u8]);

macro_rules! write_numbers {
    ($($type:ident)*) => {$(
        #[inline]
        pub(crate) fn $type(&mut self, value: $type) -> Result<&mut Self, NoRoom> {
            let (field, rest) = core::mem::take(&mut self.0).split_first_chunk_mut().ok_or(NoRoom)?;
            *field = value.to_le_bytes();
            self.0 = rest;
            Ok(self)
        }
    )*};
}

impl<'a> Writer<'a> {
    write_numbers!(u8 u16 u32 u64);

    /// Returns room for `len` bytes, and zeroes their padding.
    #[inline(always)]
    pub(crate) fn padded(&mut self, len: usize) -> Result<&'a mut [u8], NoRoom> {
        if padded(len) > self.0.len() {
            return Err(NoRoom);
        }
        // PANIC: `len <= padded(len)` for any length that a slice can have.
        let (field, rest) = core::mem::take(&mut self.0).split_at_mut(padded(len));
        let (bytes, padding) = field.split_at_mut(len);
        padding.fill(0);
        self.0 = rest;
        Ok(bytes)
    }
}

/// `bit` if `set`.
#[inline]
pub(crate) const fn flag(set: bool, bit: u8) -> u8 {
    if set {
        bit
    } else {
        0
    }
}
