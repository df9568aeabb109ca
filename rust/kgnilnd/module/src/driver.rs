// SPDX-License-Identifier: GPL-2.0

//! LNet's calls.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_client::{Hold, PeerCommand, PeerInfo, Ticket};
use rgni_lnet::{BounceBuffer, Driver, LnetMsg, Loss, NetId, Outgoing, Setup, Tunables};

use crate::interface::Net;
use crate::nets::Nets;
use crate::{params, status};

impl Nets {
    fn on(&self, net: NetId) -> impl Iterator<Item = Arc<Net>> + '_ {
        self.iter().filter(move |interface| interface.net() == net)
    }
}

impl Driver for Nets {
    type Interface = Arc<Net>;

    fn start(&self, setup: Setup<'_, Self>) -> Result<Arc<Net>> {
        let interface = Net::open(setup, self.settings())?;
        self.add(&interface)?;
        Ok(interface)
    }

    fn stop(&self, interface: Arc<Net>) {
        self.remove(&interface);
    }

    fn send(interface: &Arc<Net>, message: Outgoing) {
        interface.send(message);
    }

    fn transfer(interface: &Arc<Net>, ticket: Ticket, message: Option<LnetMsg>) {
        interface.transfer(ticket, message);
    }

    fn fill_device_memory(interface: &Arc<Net>, sink: LnetMsg, payload: KBox<BounceBuffer>) {
        interface.fill_device_memory(sink, payload);
    }

    fn release(interface: &Arc<Net>, hold: Hold) {
        interface.transport().release(hold);
    }

    fn lost(loss: Loss) {
        status::record(loss, None);
    }

    fn peers(&self, net: NetId) -> impl Iterator<Item = PeerInfo> {
        self.on(net).flat_map(|interface| {
            let addressing = interface.addressing();
            (0..=u32::MAX)
                .map_while(move |index| interface.transport().peer_at(index))
                .filter_map(move |peer| {
                    let address = addressing.nid_of(peer.address)?;
                    Some(PeerInfo { address, ..peer })
                })
        })
    }

    fn control(&self, net: NetId, peer: Option<u32>, command: PeerCommand) -> Result {
        let mut result = Err(ENOENT);
        for interface in self.on(net) {
            let ip = peer.map(|nid| interface.addressing().ip_of(nid).ok_or(EINVAL));
            let outcome = ip
                .transpose()
                .and_then(|ip| interface.transport().peer_control(ip, command));
            // It is enough that one interface of the net knows the peer.
            result = result.or(outcome);
        }
        result
    }

    fn tunables() -> Tunables {
        params::tunables()
    }

    fn timeout() -> u32 {
        params::timeout().into()
    }

    fn patience() -> u32 {
        Self::timeout().max(rgni_client::quiesce_limit())
    }
}
