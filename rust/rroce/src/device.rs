// SPDX-License-Identifier: GPL-2.0

//! A device, and the making of its objects.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_provider::{
    Backing, Capacity, CqConsumer, Entry, Interface, Limits, PairOptions, PairParts, Provider,
    Runner, SrqConsumer, User,
};
use rgni_roce::{Access, Path};

use crate::completions::CompletionQueue;
use crate::lane::Lane;
use crate::pair::Pair;
use crate::port::Port;
use crate::quota::{Quota, Share};
use crate::shared_queue::SharedQueue;
use crate::{keys, ring};

pub(crate) const LIMITS: Limits = Limits {
    domains: 1 << 16,
    pairs: 1 << 16,
    completion_queues: 1 << 17,
    shared_queues: 1 << 16,
    address_handles: 1 << 16,
    keys: 1 << 20,
    memberships: 256,
    requests: (1 << 15) - 1,
    completions: (1 << 17) - 1,
    segments: 32,
    pages: 512,
};

/// The process that makes a call; `None` for a kernel client.
pub(crate) type Caller<'a, 'b> = Option<&'a User<'b, Device>>;

/// Names a protection domain, and never another later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DomainId(pub(crate) u64);

pub(crate) struct Domain {
    pub(crate) id: DomainId,
    _share: Share,
}

/// What an address handle's number stands for.
pub(crate) struct Route {
    pub(crate) domain: DomainId,
    pub(crate) path: Path,
}

pub(crate) struct AddressHandle {
    entry: Entry<Route>,
    path: Path,
}

impl rgni_provider::AddressHandle for AddressHandle {
    fn number(&self) -> u32 {
        self.entry.number()
    }

    fn path(&self) -> Path {
        self.path
    }
}

pub(crate) struct Device {
    _lanes: KVec<Runner<Lane>>,
    port: Arc<Port>,
    domains_made: Atomic<u64>,
    domains: Quota,
    completion_queues: Quota,
    shared_queues: Quota,
}

impl Provider for Device {
    const LINK_TYPE: &'static CStr = c"rroce";
    const LIMITS: Limits = LIMITS;

    type Receiver = Port;
    type Context = ring::Context;
    type Domain = Domain;
    type AddressHandle = AddressHandle;
    type CompletionQueue = CompletionQueue;
    type SharedQueue = SharedQueue;
    type Pair = Pair;
    type Region = keys::Handle;
    type Window = keys::Handle;

    fn new(port: Interface) -> Result<Self> {
        let (port, lanes) = Port::start(port)?;
        Ok(Self {
            _lanes: lanes,
            port,
            domains_made: Atomic::new(0),
            domains: Quota::new(LIMITS.domains)?,
            completion_queues: Quota::new(LIMITS.completion_queues)?,
            shared_queues: Quota::new(LIMITS.shared_queues)?,
        })
    }

    fn receiver(&self) -> Arc<Port> {
        self.port.clone()
    }

    fn counter(&self, index: usize) -> u64 {
        self.port.counter(index)
    }

    fn context(&self) -> Result<ring::Context> {
        ring::Context::new()
    }

    fn domain(&self) -> Result<Domain> {
        Ok(Domain {
            _share: self.domains.take()?,
            id: DomainId(self.domains_made.fetch_add(1, Relaxed)),
        })
    }

    fn address_handle(&self, domain: &Domain, path: Path, flags: Flags) -> Result<AddressHandle> {
        let mut entry = Entry::reserve(&self.port.routes, None, flags)?;
        entry.publish(
            Arc::new(
                Route {
                    domain: domain.id,
                    path,
                },
                flags,
            )?,
            flags,
        )?;
        Ok(AddressHandle { entry, path })
    }

    fn completion_queue(
        &self,
        size: u32,
        consumer: CqConsumer,
        caller: Caller<'_, '_>,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(self.completion_queues.take()?, size, consumer, caller)
    }

    fn shared_queue(
        &self,
        domain: &Domain,
        capacity: Capacity,
        consumer: SrqConsumer,
        caller: Caller<'_, '_>,
    ) -> Result<SharedQueue> {
        SharedQueue::new(
            self.shared_queues.take()?,
            domain.id,
            capacity,
            consumer,
            caller,
        )
    }

    fn pair(
        &self,
        parts: PairParts<'_, Self>,
        options: PairOptions,
        caller: Caller<'_, '_>,
    ) -> Result<Pair> {
        Pair::new(&self.port, parts, options, caller)
    }

    fn region(&self, domain: &Domain, backing: Backing, access: Access) -> Result<keys::Handle> {
        keys::Handle::region(
            &self.port.keys,
            &self.port.readers,
            domain.id,
            backing,
            access,
        )
    }

    fn window(&self, domain: &Domain, for_one_pair: bool) -> Result<keys::Handle> {
        keys::Handle::window(&self.port.keys, domain.id, for_one_pair)
    }
}
