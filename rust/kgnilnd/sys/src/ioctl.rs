// SPDX-License-Identifier: GPL-2.0

//! The peer and connection commands of `lctl`.

use kernel::prelude::*;
use rgni_client::{PeerCommand, PeerInfo, PeerState};

use crate::bindings::{self, libcfs_ioctl_data};
use crate::driver::Driver;
use crate::nid::NetId;

const ANY_NID: u64 = u64::MAX;
/// In `ioc_flags`: `peer_list` shows "C".
const CONNECTING: u32 = 1;
/// In `ioc_flags`: `peer_list` shows "D".
const UNCONNECTED: u32 = 1 << 16;

/// Carries out a command for `net`, on which the interface that was asked has `own_address`.
pub(crate) fn handle<D: Driver>(
    driver: &D,
    net: NetId,
    own_address: Option<u32>,
    command: u32,
    data: &mut libcfs_ioctl_data,
) -> Result {
    let command = match command {
        bindings::RGNI_IOC_GET_PEER => {
            let peer = driver.peers(net).nth(data.ioc_count as usize);
            describe(net, &peer.ok_or(ENOENT)?, data);
            return Ok(());
        }
        bindings::RGNI_IOC_GET_CONN => {
            let mut connected = driver.peers(net).filter(has_session);
            let peer = connected.nth(data.ioc_count as usize).ok_or(ENOENT)?;
            data.ioc_nid = net.nid4(peer.address);
            data.ioc_u32[0] = 0;
            return Ok(());
        }
        bindings::RGNI_IOC_REGISTER_MYNID => {
            let same = own_address.is_some_and(|own| net.nid4(own) == data.ioc_nid);
            return if same { Ok(()) } else { Err(EINVAL) };
        }
        bindings::RGNI_IOC_ADD_PEER => PeerCommand::Add,
        bindings::RGNI_IOC_DEL_PEER => PeerCommand::Delete,
        bindings::RGNI_IOC_CLOSE_CONNECTION => PeerCommand::Disconnect,
        bindings::RGNI_IOC_PUSH_CONNECTION => PeerCommand::ClearBackoff,
        _ => return Err(EINVAL),
    };
    let peer = match data.ioc_nid {
        ANY_NID => None,
        nid if nid == net.nid4(nid as u32) => Some(nid as u32),
        _ => return Err(EINVAL),
    };
    driver.control(net, peer, command)
}

fn has_session(peer: &PeerInfo) -> bool {
    matches!(
        peer.state,
        PeerState::Connected | PeerState::Suspended | PeerState::Quiesced
    )
}

fn describe(net: NetId, peer: &PeerInfo, data: &mut libcfs_ioctl_data) {
    data.ioc_nid = net.nid4(peer.address);
    data.ioc_net = 0;
    data.ioc_count = peer.credits;
    data.ioc_flags = match peer.state {
        PeerState::Connected | PeerState::Quiesced => 0,
        PeerState::Connecting | PeerState::Suspended => CONNECTING,
        _ => UNCONNECTED,
    };
    data.ioc_u64[0] = peer.incarnation;
    // CAST: lctl shows the low halves of the two counts.
    let (sent, received) = (peer.sent as u32, peer.received as u32);
    let (queued, unacknowledged) = (peer.queued, peer.unacknowledged);
    data.ioc_u32 = [queued, unacknowledged, sent, received, peer.transfers, 0, 0];
}
