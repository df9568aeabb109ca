// SPDX-License-Identifier: GPL-2.0

//! LNet's calls.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_client::{Hold, PeerCommand, PeerInfo, Ticket};
use rgni_lnet::{Driver, Loss, Message, NetId, Outgoing, Setup, Source, Tunables};

use crate::interface::Interface;
use crate::nets::Nets;
use crate::{params, status};

impl Nets {
    fn on(&self, net: NetId) -> impl Iterator<Item = Arc<Interface>> + '_ {
        self.iter().filter(move |interface| interface.net() == net)
    }
}

impl Driver for Nets {
    type Interface = Arc<Interface>;

    fn start(&self, setup: Setup<'_, Self>) -> Result<Arc<Interface>> {
        let interface = Interface::open(setup, self.settings())?;
        self.add(&interface)?;
        Ok(interface)
    }

    fn stop(&self, interface: Arc<Interface>) {
        self.remove(&interface);
    }

    fn send(interface: &Arc<Interface>, message: Outgoing) {
        interface.send(message);
    }

    fn transfer(interface: &Arc<Interface>, ticket: Ticket, message: Option<Message>) {
        interface.transfer(ticket, message);
    }

    fn fill_device_memory(interface: &Arc<Interface>, sink: Message, payload: KBox<Source>) {
        interface.fill_device_memory(sink, payload);
    }

    fn release(interface: &Arc<Interface>, hold: Hold) {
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
