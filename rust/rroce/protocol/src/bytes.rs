// SPDX-License-Identifier: GPL-2.0

//! A packet's bytes, in the pieces that a network device left them in.

use rgni_util::{add, must};

/// Bytes in several pieces, of which any may be empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes<'a> {
    pub(crate) first: &'a [u8],
    rest: &'a [&'a [u8]],
    /// It may end before the pieces do.
    len: usize,
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline]
    fn from(first: &'a [u8]) -> Self {
        Self::new(first, &[])
    }
}

impl<'a> Bytes<'a> {
    /// Those of `first`, and then those of the others.
    #[inline]
    pub fn new(first: &'a [u8], rest: &'a [&'a [u8]]) -> Self {
        let len = rest
            .iter()
            .fold(first.len(), |sum, piece| add!(sum, piece.len()));
        Self { first, rest, len }
    }

    /// How many there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Without so many at the start, which must be in the first piece, and so many at the end.
    #[inline]
    pub(crate) fn trim(self, start: usize, end: usize) -> Option<Self> {
        let len = self.len.checked_sub(start)?.checked_sub(end)?;
        Some(Self {
            first: self.first.get(start..)?,
            len,
            ..self
        })
    }

    /// Visits each piece that is not empty, with the number of bytes before it.
    #[inline]
    pub(crate) fn try_each<E>(
        &self,
        mut visit: impl FnMut(u32, &'a [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut piece, mut rest, mut done) = (self.first, self.rest.iter(), 0usize);
        loop {
            piece = piece.get(..self.len.saturating_sub(done)).unwrap_or(piece);
            if !piece.is_empty() {
                visit(done as u32, piece)?;
            }
            done = add!(done, piece.len());
            let Some(next) = rest.next() else {
                return Ok(());
            };
            piece = next;
        }
    }

    /// Fills `to` from `offset` on, if there are that many.
    #[inline]
    pub fn copy_to(&self, offset: usize, to: &mut [u8]) -> Option<()> {
        (offset.checked_add(to.len())? <= self.len).then_some(())?;
        let copied = self.try_each(|start, piece| {
            let from = piece
                .get(offset.saturating_sub(start as usize)..)
                .unwrap_or_default();
            let room = to
                .get_mut((start as usize).saturating_sub(offset)..)
                .unwrap_or_default();
            let common = from.len().min(room.len());
            room.get_mut(..common)
                .ok_or(())?
                .copy_from_slice(from.get(..common).ok_or(())?);
            Ok::<(), ()>(())
        });
        must!(copied.ok())
    }
}
