// SPDX-License-Identifier: GPL-2.0

//! The way back to the sender of a MAD, without a question to the subnet administrator.
//!
//! A completion tells the sender's LID and the service level. It does not tell how narrow or how
//! slow the path is, so the sender says that, as it does in a request of the connection manager's.

use crate::{
    bindings,
    cm::{Origin, Path, FULL_MEMBER},
    device::Mtu,
};
use kernel::{error::to_result, prelude::*};

/// Where a MAD came from.
///
/// # Invariants
///
/// `wc` and `grh` are those of a receive on `port` of `device`.
pub struct MadSource<'a> {
    pub(crate) wc: &'a bindings::ib_wc,
    pub(crate) grh: &'a bindings::ib_grh,
    pub(crate) device: *mut bindings::ib_device,
    pub(crate) port: u32,
}

/// A rate that the kernel does not know counts as the port's own. Drivers shift by that number.
fn known_rate(rate: u8) -> u8 {
    // SAFETY: It takes any number.
    match unsafe { bindings::ib_rate_to_mbps(rate.into()) } {
        1.. => rate,
        _ => 0,
    }
}

impl Path {
    /// Its MTU and its rate, coded as in a path record. Zeroes on RoCE.
    pub fn capacity(&self) -> [u8; 2] {
        let both = |mtu: Mtu| [mtu.0 as u8, self.attributes.static_rate];
        self.mtu.map_or([0; 2], both)
    }

    /// The path back to `source`, whose own has that [capacity](Path::capacity).
    ///
    /// `EINVAL` if the sender named no MTU, and `EACCES` if it is in another partition than that
    /// of `origin`. QP1 hears all the partitions of its port.
    pub fn back(origin: &Origin, source: &MadSource<'_>, [mtu, rate]: [u8; 2]) -> Result<Self> {
        let Origin { device, port, .. } = origin;
        if (source.device, source.port) != (device.as_raw(), *port) {
            return Err(ENODEV);
        }
        let mtu = Mtu::from_raw(mtu.into()).ok_or(EINVAL)?;
        let ours = origin.pkey.unwrap_or(origin.interface_pkey);
        let theirs = device.pkey(*port, source.wc.pkey_index);
        if !theirs.is_some_and(|theirs| theirs | FULL_MEMBER == ours | FULL_MEMBER) {
            return Err(EACCES);
        }
        let pkey_index = device.pkey_index(*port, ours)?;
        let mut attributes = bindings::rdma_ah_attr::default();
        // SAFETY: By the invariant both are for this port. A failure leaves no reference to a GID.
        to_result(unsafe {
            let (raw, wc, grh) = (device.as_raw(), source.wc, source.grh);
            bindings::ib_init_ah_attr_from_wc(raw, *port, wc, grh, &mut attributes)
        })?;
        attributes.sl = origin.service_level.unwrap_or(attributes.sl);
        attributes.static_rate = known_rate(rate);
        Ok(Self {
            attributes,
            pkey_index,
            mtu: Some(mtu),
            device: device.clone(),
        })
    }

    /// Whether both end at the same port, and have the same MTU, rate and service level.
    pub fn ends_like(&self, other: &Self) -> bool {
        let gids = self.gid().zip(other.gid());
        let terms = |path: &Self| {
            let rate = known_rate(path.attributes.static_rate);
            (path.link().0, path.mtu, rate, path.attributes.sl)
        };
        terms(self) == terms(other) && !gids.is_some_and(|(one, other)| one != other)
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_return_path)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_rate_reaches_the_driver() {
        let known = bindings::IB_RATE_100_GBPS as u8;
        assert_eq!([0, 1, known, 200].map(known_rate), [0, 0, known, 0]);
    }
}
