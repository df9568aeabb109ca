// SPDX-License-Identifier: GPL-2.0

//! Places in a QP's stream of packets, to the byte.

use crate::{Mtu, Psn};
use rgni_util::{add, sub};

/// So many bytes into the payload of a packet. Only a record starts or ends inside one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) psn: Psn,
    /// Less than the path MTU.
    pub(crate) offset: u32,
}

impl From<Psn> for Position {
    #[inline]
    fn from(psn: Psn) -> Self {
        Self { psn, offset: 0 }
    }
}

impl Position {
    /// So many bytes later in the same message.
    #[inline]
    pub(crate) fn plus(self, bytes: u32, mtu: Mtu) -> Self {
        let bytes = add!(self.offset, bytes);
        let packets = mtu.whole_packets(bytes);
        Self {
            psn: self.psn.plus(packets),
            offset: sub!(bytes, mtu.span(packets)),
        }
    }

    /// The first packet that lies wholly at or after it.
    #[inline]
    pub(crate) fn round_up(self) -> Psn {
        self.psn.plus((self.offset != 0).into())
    }

    #[inline]
    pub(crate) fn is_behind(self, other: Self) -> bool {
        self.psn.is_behind(other.psn) || (self.psn == other.psn && self.offset < other.offset)
    }

    /// The bytes from `earlier` forward to it, if all packets between them were full.
    #[inline]
    pub(crate) fn since(self, earlier: Self, mtu: Mtu) -> u64 {
        let packets = u64::from(self.psn.since(earlier.psn));
        let bytes = packets.wrapping_mul(mtu.bytes().into());
        add!(bytes, self.offset.into()).wrapping_sub(earlier.offset.into())
    }
}
