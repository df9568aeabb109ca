// SPDX-License-Identifier: GPL-2.0

//! Between the addresses in NIDs and those of IPv4.

use core::net::Ipv4Addr;

use rgni_control::PeerName;
use rgni_lnet::{Inet, NetType};

/// How one interface names its peers.
#[derive(Clone, Copy)]
pub(crate) struct Addressing {
    kind: NetType,
    own: u32,
    mask: u32,
}

impl Addressing {
    pub(crate) fn new(kind: NetType, inet: &Inet<'_>) -> Self {
        Self {
            kind,
            own: inet.address,
            mask: inet.mask,
        }
    }

    /// The address in the interface's own NID.
    pub(crate) fn own_nid(self) -> u32 {
        match self.kind {
            NetType::Gni => self.own & !self.mask,
            NetType::Gip => self.own,
        }
    }

    /// The address in the NID of the node at `ip`, if it can be on this net.
    pub(crate) fn nid_of(self, ip: u32) -> Option<u32> {
        match self.kind {
            NetType::Gni => self.is_neighbour(ip).then_some(ip & !self.mask),
            NetType::Gip => Some(ip),
        }
    }

    /// The IP address of the node whose NID has this address, if there can be one.
    pub(crate) fn ip_of(self, nid: u32) -> Option<u32> {
        match self.kind {
            NetType::Gni => self.host(nid),
            NetType::Gip => Some(nid),
        }
        .filter(|&ip| is_unicast(ip))
    }

    /// The IP address of the node that an operator means, if it can be on this net.
    pub(crate) fn resolve(self, name: PeerName) -> Option<u32> {
        match name {
            PeerName::Host(host) => self.host(host),
            PeerName::Ip(ip) => self.nid_of(ip).map(|_| ip),
        }
        .filter(|&ip| is_unicast(ip))
    }

    /// Whether `ip` is in the interface's subnet.
    pub(crate) fn is_neighbour(self, ip: u32) -> bool {
        (ip ^ self.own) & self.mask == 0
    }

    fn host(self, host: u32) -> Option<u32> {
        (host & self.mask == 0).then_some(self.own & self.mask | host)
    }
}

fn is_unicast(ip: u32) -> bool {
    let ip = Ipv4Addr::from(ip);
    !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast())
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(kgnilnd_address)]
mod tests {
    use super::*;

    const OWN: u32 = 0x0a01_0207;

    fn addressing(kind: NetType) -> Addressing {
        Addressing {
            kind,
            own: OWN,
            mask: 0xffff_fc00,
        }
    }

    #[test]
    fn a_gni_nid_is_the_host_part() {
        let gni = addressing(NetType::Gni);
        assert_eq!(gni.own_nid(), 519);
        assert_eq!(gni.ip_of(519), Some(OWN));
        assert_eq!(gni.nid_of(0x0a01_0309), Some(777));
        assert_eq!(gni.ip_of(1024), None);
        assert_eq!(gni.nid_of(0x0a01_0409), None);
    }

    #[test]
    fn a_gip_nid_is_any_unicast_address() {
        let gip = addressing(NetType::Gip);
        assert_eq!(gip.own_nid(), OWN);
        assert_eq!(gip.ip_of(0xc000_0202), Some(0xc000_0202));
        for ip in [0, 0xe000_0001, u32::MAX] {
            assert_eq!(gip.ip_of(ip), None);
        }
    }
}
