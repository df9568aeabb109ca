// SPDX-License-Identifier: GPL-2.0

//! The credit header, with which every send on a connection starts.

use crate::cursor::flag;

/// What a message says about credits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CreditHeader {
    /// Credits for the receiver of this message.
    pub returned: u16,
    /// Credits that the sender gives up, beside the one that it spends.
    pub surrendered: u16,
    /// The sender has no use for more than the minimum.
    pub idle: bool,
    /// The message holds nothing else.
    pub update: bool,
}

impl CreditHeader {
    /// Its size on the wire.
    pub const SIZE: usize = 8;

    const IDLE: u8 = 1;
    const UPDATE: u8 = 2;

    /// The wire form.
    #[inline]
    pub fn emit(self) -> [u8; Self::SIZE] {
        let [r0, r1] = self.returned.to_le_bytes();
        let [s0, s1] = self.surrendered.to_le_bytes();
        let flags = flag(self.idle, Self::IDLE) | flag(self.update, Self::UPDATE);
        [r0, r1, s0, s1, flags, 0, 0, 0]
    }

    /// Reads the start of a message.
    #[inline]
    pub fn parse(message: &[u8]) -> Option<Self> {
        let &[r0, r1, s0, s1, flags, ..] = message.first_chunk::<{ Self::SIZE }>()?;
        Some(Self {
            returned: u16::from_le_bytes([r0, r1]),
            surrendered: u16::from_le_bytes([s0, s1]),
            idle: flags & Self::IDLE != 0,
            update: flags & Self::UPDATE != 0,
        })
    }
}
