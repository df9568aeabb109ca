// SPDX-License-Identifier: GPL-2.0

//! The exported functions that act on the whole node.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::errno::EDEADLK;
use rgni_hal::Address;
use rgni_server::{ApiClient, NodeOps, RawConfig};
use rgni_util::Span;

use crate::handle::IfaceHandle;
use crate::node::Node;
use crate::{convert, ports, quiesce, QUIESCE_LIMIT};

impl NodeOps for Node {
    fn interface_node(&self, ifindex: i32, address: u32) -> Result<i32> {
        let address = Address(address);
        let port = self
            .verbs()
            .find(rgni_verbs::NetAddress { ifindex, address });
        port.map(|port| ports::node_number(port.node))
            .map_err(|error| {
                pr_err!("{}\n", format_args!("{address}: {error}"));
                error.into()
            })
    }

    fn open(
        self: Arc<Self>,
        config: &RawConfig<'_>,
        client: ApiClient,
    ) -> Result<Arc<dyn rgni_server::IfaceOps>> {
        Ok(IfaceHandle::open(self, config, client)?)
    }

    fn quiesce_limit(&self) -> u32 {
        QUIESCE_LIMIT.get()
    }

    fn quiesce(&self, seconds: u32) -> Result {
        let span = quiesce::span(seconds)?;
        if self.in_callback() {
            return Err(EDEADLK);
        }
        self.set_quiesce(Some(span));
        self.interfaces().for_each(|it| it.await_drain());
        Ok(())
    }

    fn resume(&self) {
        self.set_quiesce(None);
    }

    fn is_quiesced(&self) -> bool {
        self.quiesce_left() != Span::ZERO
    }

    fn reset(&self) -> Result {
        if self.in_callback() {
            return Err(EDEADLK);
        }
        self.interfaces().for_each(|it| it.ask_reset());
        let mut result = Ok(());
        for interface in self.interfaces() {
            result = interface.await_reset().and(result);
        }
        result
    }

    fn port_at(&self, index: u32) -> Result<rgni_server::Port> {
        self.verbs().port_at(index).map(|port| ports::to_c(&port))
    }

    fn wait_ports(&self, seen: u64, deadline_us: u64) -> Result<u64> {
        self.port_changes.wait_interruptible(seen, deadline_us)
    }

    fn channels(&self) -> &dyn rgni_server::ChannelOps {
        &self.channels
    }

    fn atomic_supported(&self, op: u32, target: u32, fetch: bool) -> bool {
        convert::cell(op, target, fetch).is_some_and(rgni_atomic::Cell::is_supported)
    }
}
