// SPDX-License-Identifier: GPL-2.0

//! What a node answers when it is asked about itself.

use crate::cursor::{Reader, Writer};
use crate::{Malformed, NoRoom};
use rgni_util::must;

/// The size of a [`Vitals`].
pub const VITALS_SIZE: usize = 32;
/// The size of a [`Vitals`] with the counters behind it.
pub const INFO_SIZE: usize = VITALS_SIZE + 8 * COUNTERS.len();

/// What the counters are, in order. Each is summed over the interfaces of the node.
pub const COUNTERS: [&str; 12] = [
    "interfaces",
    "peers",
    "sessions",
    "frames_sent",
    "frames_received",
    "bytes_written",
    "bytes_read",
    "failures",
    "timeouts",
    "links_lost",
    "sessions_resumed",
    "protocol_errors",
];

/// The start of every answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vitals {
    /// The oldest protocol version that the node speaks.
    pub oldest: u8,
    /// The newest.
    pub newest: u8,
    /// The milliseconds for which it may stay quiesced, or zero.
    pub pause: u32,
    /// Names this run of the node.
    pub incarnation: u64,
    /// The major, minor and patch numbers of its software.
    pub release: [u16; 3],
    /// The seconds since that was loaded.
    pub uptime: u64,
}

impl Vitals {
    /// The wire form, with `counters` behind it.
    pub fn emit(&self, counters: &[u64; COUNTERS.len()]) -> [u8; INFO_SIZE] {
        let mut bytes = [0; INFO_SIZE];
        // The fields add up to `INFO_SIZE`.
        let _ = must!(self.write(counters, &mut Writer(&mut bytes)));
        bytes
    }

    fn write(&self, counters: &[u64], to: &mut Writer<'_>) -> Result<(), NoRoom> {
        let [major, minor, patch] = self.release;
        to.u8(self.oldest)?
            .u8(self.newest)?
            .u16(0)?
            .u32(self.pause)?;
        to.u64(self.incarnation)?;
        to.u16(major)?
            .u16(minor)?
            .u16(patch)?
            .u16(0)?
            .u64(self.uptime)?;
        counters.iter().try_for_each(|&it| to.u64(it).map(drop))
    }

    /// Reads an answer, with as many counters as it has.
    pub fn parse(
        bytes: &[u8],
    ) -> Result<(Self, impl Iterator<Item = (&'static str, u64)> + '_), Malformed> {
        let mut from = Reader(bytes);
        let (oldest, newest, _) = (from.u8()?, from.u8()?, from.u16()?);
        let vitals = Self {
            oldest,
            newest,
            pause: from.u32()?,
            incarnation: from.u64()?,
            release: [from.u16()?, from.u16()?, from.u16()?],
            uptime: (from.u16()?, from.u64()?).1,
        };
        let counters = core::iter::from_fn(move || from.u64().ok());
        Ok((vitals, COUNTERS.into_iter().zip(counters)))
    }
}
