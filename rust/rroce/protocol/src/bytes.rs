// SPDX-License-Identifier: GPL-2.0

//! A packet's bytes, in the pieces that a network device left them in.

use rgni_util::{add, sub};

/// Bytes in several pieces, of which any may be empty. They may outlive the list of the pieces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pieces<'a, 'list> {
    first: &'a [u8],
    rest: &'list [&'a [u8]],
    /// It may end before the pieces do.
    len: usize,
}

/// The same, for a user that keeps neither.
pub type Bytes<'a> = Pieces<'a, 'a>;

impl<'a> From<&'a [u8]> for Pieces<'a, '_> {
    #[inline]
    fn from(first: &'a [u8]) -> Self {
        Self::new(first, &[])
    }
}

impl<'a, 'list> Pieces<'a, 'list> {
    /// Those of `head`, and then those of the others.
    #[inline]
    pub fn new(head: &'a [u8], rest: &'list [&'a [u8]]) -> Self {
        let len = rest
            .iter()
            .fold(head.len(), |sum, piece| add!(sum, piece.len()));
        match rest.split_first() {
            Some((first, rest)) if head.is_empty() => Self { first, rest, len },
            _ => Self {
                first: head,
                rest,
                len,
            },
        }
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

    /// The most pieces that it can have.
    #[inline]
    pub(crate) fn count(&self) -> usize {
        add!(self.rest.len(), 1)
    }

    /// Without the first so many.
    #[inline]
    pub(crate) fn skip(mut self, mut count: usize) -> Option<Self> {
        self.len = self.len.checked_sub(count)?;
        while count >= self.first.len() {
            let Some((next, rest)) = self.rest.split_first() else {
                break;
            };
            count = sub!(count, self.first.len());
            (self.first, self.rest) = (next, rest);
        }
        self.first = self.first.get(count..)?;
        Some(self)
    }

    /// Only the first so many.
    #[inline]
    pub(crate) fn take(self, len: usize) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    /// Without so many at the start, and so many at the end.
    #[inline]
    pub(crate) fn trim(self, start: usize, end: usize) -> Option<Self> {
        self.take(self.len.checked_sub(end)?)?.skip(start)
    }

    /// Visits each piece that is not empty, with the number of bytes before it.
    #[inline]
    pub fn try_each(&self, mut visit: impl FnMut(usize, &'a [u8]) -> Option<()>) -> Option<()> {
        let (mut piece, mut rest, mut done) = (self.first, self.rest.iter(), 0);
        while done < self.len {
            piece = piece.get(..sub!(self.len, done)).unwrap_or(piece);
            if !piece.is_empty() {
                visit(done, piece)?;
            }
            done = add!(done, piece.len());
            let Some(next) = rest.next() else {
                break;
            };
            piece = next;
        }
        Some(())
    }

    /// Fills `to` from `offset` on, if there are that many.
    #[inline]
    pub fn copy_to(&self, offset: usize, to: &mut [u8]) -> Option<()> {
        self.skip(offset)?.take(to.len())?.try_each(|done, piece| {
            let room = to.get_mut(done..)?.get_mut(..piece.len())?;
            room.copy_from_slice(piece);
            Some(())
        })
    }

    /// The first bytes, if there are so many.
    #[inline]
    pub(crate) fn start<const N: usize>(&self) -> Option<[u8; N]> {
        match self.first.first_chunk() {
            Some(bytes) => (N <= self.len).then_some(*bytes),
            None => self.gather(),
        }
    }

    #[cold]
    fn gather<const N: usize>(&self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.copy_to(0, &mut bytes).and(Some(bytes))
    }

    /// As many of the first bytes as `spare` holds, or all. They are copied only if they are cut.
    #[inline]
    pub(crate) fn front<'s>(&self, spare: &'s mut [u8]) -> Option<&'s [u8]>
    where
        'a: 's,
    {
        let len = spare.len().min(self.len);
        self.first.get(..len).or_else(|| {
            let spare = spare.get_mut(..len)?;
            self.copy_to(0, spare).and(Some(spare))
        })
    }
}
