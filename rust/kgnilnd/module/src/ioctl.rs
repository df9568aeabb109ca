// SPDX-License-Identifier: GPL-2.0

//! The peer and connection commands of `lctl`.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_client::{PeerCommand, PeerInfo, PeerState};
use rgni_lnet::{Ioctl, IoctlData, NetId};

use crate::interface::Net;
use crate::nets::Nets;

const ANY_NID: u64 = u64::MAX;
/// In `ioc_flags`: `peer_list` shows "C".
const CONNECTING: u32 = 1;
/// In `ioc_flags`: `peer_list` shows "D".
const UNCONNECTED: u32 = 1 << 16;

/// Carries out a command for `net`, on which the interface that was asked has `own_address`.
pub(crate) fn handle(
    nets: &Nets,
    net: NetId,
    own_address: Option<u32>,
    command: Ioctl,
    data: &mut IoctlData,
) -> Result {
    let interfaces = nets.iter().filter(|interface| interface.net() == net);
    let command = match command {
        Ioctl::GetPeer => {
            let peer = interfaces.flat_map(peers).nth(data.count as usize);
            describe(net, &peer.ok_or(ENOENT)?, data);
            return Ok(());
        }
        Ioctl::GetConn => {
            let mut connected = interfaces.flat_map(peers).filter(has_session);
            let peer = connected.nth(data.count as usize).ok_or(ENOENT)?;
            (data.nid, data.u32s[0]) = (net.nid4(peer.address), 0);
            return Ok(());
        }
        Ioctl::RegisterMyNid => {
            let same = own_address.is_some_and(|own| net.nid4(own) == data.nid);
            return if same { Ok(()) } else { Err(EINVAL) };
        }
        Ioctl::AddPeer => PeerCommand::Add,
        Ioctl::DelPeer => PeerCommand::Delete,
        Ioctl::CloseConnection => PeerCommand::Disconnect,
        Ioctl::PushConnection => PeerCommand::ClearBackoff,
    };
    let peer = match data.nid {
        ANY_NID => None,
        nid if nid == net.nid4(nid as u32) => Some(nid as u32),
        _ => return Err(EINVAL),
    };
    let mut result = Err(ENOENT);
    for interface in interfaces {
        let ip = peer.map(|nid| interface.addressing().ip_of(nid).ok_or(EINVAL));
        let control = |ip| interface.transport().peer_control(ip, command);
        // It is enough that one interface of the net knows the peer.
        result = result.or(ip.transpose().and_then(control));
    }
    result
}

/// Its peers, with the addresses of their NIDs.
fn peers(interface: Arc<Net>) -> impl Iterator<Item = PeerInfo> {
    let addressing = interface.addressing();
    (0..=u32::MAX)
        .map_while(move |index| interface.transport().peer_at(index))
        .filter_map(move |peer| {
            let address = addressing.nid_of(peer.address)?;
            Some(PeerInfo { address, ..peer })
        })
}

fn has_session(peer: &PeerInfo) -> bool {
    matches!(
        peer.state,
        PeerState::Connected | PeerState::Suspended | PeerState::Quiesced
    )
}

fn describe(net: NetId, peer: &PeerInfo, data: &mut IoctlData) {
    // CAST: lctl shows the low halves of the two counts.
    let (sent, received) = (peer.sent as u32, peer.received as u32);
    *data = IoctlData {
        nid: net.nid4(peer.address),
        net: 0,
        count: peer.credits,
        flags: match peer.state {
            PeerState::Connected | PeerState::Quiesced => 0,
            PeerState::Connecting | PeerState::Suspended => CONNECTING,
            _ => UNCONNECTED,
        },
        u64s: [peer.incarnation],
        u32s: [
            peer.queued,
            peer.unacknowledged,
            sent,
            received,
            peer.transfers,
            0,
            0,
        ],
    };
}
