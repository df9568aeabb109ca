// SPDX-License-Identifier: GPL-2.0

//! What the suite needs from the back end under test.

use rgni_hal::{Address, Hal, PayloadOf, Waiter};
use rgni_util::Result;

/// Fills the bytes of a payload's pages that are not part of it.
pub const GUARD: u8 = 0xee;

/// One port, on which the suite talks to itself. [`Waiter::wait`] may simply nap.
pub trait Fixture: Waiter {
    /// The back end. Cases keep two of them on the stack.
    type Hal: Hal;

    /// The size of a page.
    const PAGE_SIZE: u32;

    /// The port's address.
    fn address(&self) -> Address;

    /// Opens a back end that gets the datagrams for `service`, and has a few words of zero.
    fn open(&mut self, service: u32) -> Result<Self::Hal>;

    /// Makes a payload with a fresh page for each of [`Layout::pieces`]. Its byte `n`
    /// is `byte(n)`, and the rest of each page is [`GUARD`].
    fn payload(&mut self, layout: Layout, byte: impl Fn(u32) -> u8)
        -> Result<PayloadOf<Self::Hal>>;

    /// Whether the rest of each page of a payload, made with `layout`, is still [`GUARD`].
    fn guards_intact(&self, payload: &PayloadOf<Self::Hal>, layout: Layout) -> bool;
}

/// How a payload lies in its pages.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Where it starts in the first page.
    pub offset: u32,
    /// Its size.
    pub len: u32,
    /// The unused bytes at the end of each page.
    pub gap: u32,
}

impl Layout {
    /// The offset and length of the payload's part of each page.
    pub fn pieces(self, page_size: u32) -> impl Iterator<Item = (u32, u32)> {
        let (mut offset, mut left) = (self.offset, self.len);
        core::iter::from_fn(move || {
            let start = core::mem::take(&mut offset);
            let room = page_size.saturating_sub(self.gap).saturating_sub(start);
            let len = room.min(left);
            left = left.saturating_sub(len);
            (len > 0).then_some((start, len))
        })
    }
}
