// SPDX-License-Identifier: GPL-2.0

//! Rights to memory.

use core::ops::BitOr;

/// A set of rights, with the bits of `ibv_access_flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// Every MR allows this.
    pub const LOCAL_READ: Self = Self(0);
    /// Receives, reads and atomics may put their results there.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer may write.
    pub const REMOTE_WRITE: Self = Self(1 << 1);
    /// A peer may read.
    pub const REMOTE_READ: Self = Self(1 << 2);
    /// A peer may add, or compare and swap.
    pub const REMOTE_ATOMIC: Self = Self(1 << 3);
    /// Windows may be bound to it.
    pub const BIND: Self = Self(1 << 4);
    /// Addresses count from its start.
    pub const ZERO_BASED: Self = Self(1 << 5);
    /// A peer may flush its writes to where every processor sees them.
    pub const FLUSH_GLOBAL: Self = Self(1 << 8);
    /// A peer may flush its writes to persistent memory.
    pub const FLUSH_PERSISTENT: Self = Self(1 << 9);
    /// All that a peer can be granted.
    pub const REMOTE: Self = Self(0b11_0000_1110);

    /// Whether it has all of `wanted`.
    #[inline]
    pub const fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    /// Whether it has any of `others`.
    #[inline]
    pub const fn has_any(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    /// Whether it lets a peer change memory.
    pub fn lets_peers_write(self) -> bool {
        self.has_any(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A key does not allow what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

/// What a valid key opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MrRange {
    /// The whole key, with its tag.
    pub key: u32,
    /// The rights.
    pub access: Access,
    /// The address of the first byte.
    pub start: u64,
    /// The number of bytes.
    pub length: u64,
}

impl MrRange {
    /// The offset of `address`, if all `length` bytes from there may be used as `wanted`.
    /// For no bytes, only the key and the rights count.
    #[inline]
    pub fn offset(
        &self,
        key: u32,
        wanted: Access,
        address: u64,
        length: u64,
    ) -> Result<u64, Denied> {
        let address = if length == 0 { self.start } else { address };
        let offset = address.checked_sub(self.start).ok_or(Denied)?;
        let room = self.length.checked_sub(offset).ok_or(Denied)?;
        let allowed = key == self.key && self.access.allows(wanted) && length <= room;
        allowed.then_some(offset).ok_or(Denied)
    }
}
