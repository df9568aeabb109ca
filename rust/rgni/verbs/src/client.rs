// SPDX-License-Identifier: GPL-2.0

//! The module's handle on the RDMA core.

use crate::{
    error::OpenError,
    event::PORT,
    port::{IbPort, NetAddress, PortInfo},
    registry::{Registry, VerbsClient},
    survey::Survey,
};
use kernel::{cpu::CpuId, cpumask::Cpumask, prelude::*, sync::Arc};
use rgni_base::waker::{EventMask, Waker};
use rgni_ib::IbRegistration;

/// A handle on the registration as a verbs client, which ends with the last handle.
///
/// A port has room for one agent of our class, so all handles share one registration.
#[derive(Clone)]
pub struct IbClient(pub(crate) IbRegistration<VerbsClient>);

impl IbClient {
    /// Registers, unless a handle exists already.
    pub fn register() -> Result<Self> {
        IbRegistration::get_or_register(VerbsClient::new).map(Self)
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    /// Finds the port behind an interface.
    pub fn find(&self, interface: NetAddress) -> Result<PortInfo, OpenError> {
        Ok(IbPort::find(self.registry(), interface)?.info())
    }

    /// Finds the port behind each other interface that has the same address.
    pub fn find_others(
        &self,
        interface: NetAddress,
    ) -> impl Iterator<Item = Result<PortInfo, OpenError>> + '_ {
        interface.others().map(|other| self.find(other))
    }

    /// Of the CPUs that are `allowed`, the one with the fewest hals, and then the nearest to `port`.
    pub fn quiet_cpu(&self, port: &PortInfo, allowed: Option<&Cpumask>) -> u32 {
        let is_allowed = |cpu: &u32| match allowed {
            Some(mask) => CpuId::from_u32(*cpu).is_some_and(|cpu| mask.test(cpu)),
            None => true,
        };
        let device = self.registry().device(port.place.device);
        let cpus = device.iter().flat_map(|it| it.cpus()).filter(is_allowed);
        let quietest = cpus.min_by_key(|&cpu| self.registry().hals_on(cpu));
        quietest.unwrap_or(0)
    }

    /// Describes a port of any device. `ENOENT` past the last.
    pub fn port_at(&self, index: u32) -> Result<Survey> {
        let (device, port) = self.registry().port_at(index).ok_or(ENOENT)?;
        Survey::of(&device, port)
    }

    /// Prints the state of all channels.
    pub fn show_channels(&self, out: &mut impl core::fmt::Write) -> core::fmt::Result {
        self.registry().demux.show(out)
    }

    /// Wakes `waker` whenever the result of [`IbClient::find`] or [`IbClient::port_at`] may have
    /// changed.
    pub fn watch(&self, waker: Arc<Waker>) -> Result<Watch> {
        let events = EventMask::new(waker)?;
        self.registry().add_watch(events.clone())?;
        events.raise(PORT);
        let client = self.clone();
        Ok(Watch { events, client })
    }
}

/// A subscription to changes of devices, ports, addresses and carriers.
pub struct Watch {
    events: Arc<EventMask>,
    client: IbClient,
}

impl Watch {
    /// Whether anything changed since the last call; true at first. Does not sleep.
    #[inline]
    pub fn take_change(&self) -> bool {
        self.events.take() != 0
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.client.registry().remove_watch(&self.events);
    }
}
