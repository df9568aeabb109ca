// SPDX-License-Identifier: GPL-2.0

//! The names of nets, and of the interfaces on them.

use kernel::prelude::*;
use kernel::str::CString;

use crate::bindings;

/// The types of net that belong to kgnilnd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum NetType {
    /// Addresses are small numbers.
    Gni = bindings::GNILND,
    /// Addresses are those of IPv4.
    Gip = bindings::GNIIPLND,
}

/// A net, such as `gip1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetId {
    /// Its type.
    pub kind: NetType,
    /// Its number.
    pub number: u16,
}

impl NetId {
    /// The number by which LNet knows the net.
    pub fn as_u32(self) -> u32 {
        ((self.kind as u32) << 16) | u32::from(self.number)
    }

    /// The name that lnetctl shows.
    pub fn name(self) -> Result<CString> {
        let mut name = [0; bindings::RGNI_NIDSTR_SIZE as usize];
        // SAFETY: The buffer has the given size.
        unsafe { bindings::libcfs_net2str_r(self.as_u32(), name.as_mut_ptr(), name.len()) };
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| EINVAL)?;
        Ok(CString::try_from(name)?)
    }

    #[inline]
    pub(crate) fn nid(self, address: u32) -> bindings::lnet_nid {
        bindings::lnet_nid {
            nid_size: 0,
            nid_type: self.kind as u8,
            nid_num: self.number.to_be(),
            nid_addr: [address.to_be(), 0, 0, 0],
        }
    }

    /// The address in a NID of this net.
    #[inline]
    pub(crate) fn address(self, nid: bindings::lnet_nid) -> Option<u32> {
        let ours = (nid.nid_type, u16::from_be(nid.nid_num)) == (self.kind as u8, self.number);
        (ours && nid.nid_size == 0).then_some(u32::from_be(nid.nid_addr[0]))
    }

    /// The NID with this address, in the 64-bit form of the ioctls.
    pub fn nid4(self, address: u32) -> u64 {
        (u64::from(self.as_u32()) << 32) | u64::from(address)
    }
}

/// Whether a NID is the wildcard.
#[inline]
pub(crate) fn is_any(nid: bindings::lnet_nid) -> bool {
    nid.nid_type == u8::MAX
}
