// SPDX-License-Identifier: GPL-2.0

//! A device, and the making of its objects.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_provider::{
    Backing, Capacity, CqConsumer, Entry, Interface, Limits, Number, PairOptions, PairParts,
    Provider, Runner, SrqConsumer, SrqOwner, User,
};
use rgni_roce::{Access, Path};

use crate::completions::CompletionQueue;
use crate::lane::Lane;
use crate::pair::Pair;
use crate::port::Port;
use crate::quota::{Owner, Quota, Share};
use crate::shared_queue::SharedQueue;
use crate::{account, keys};

/// For all processes together, and again for the kernel's clients.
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

fn owner<'a>(caller: Caller<'a, '_>) -> Result<Owner<'a>> {
    caller.map(|user| Ok(&user.context()?.0)).transpose()
}

/// Names a protection domain, and never another later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DomainId(pub(crate) u64);

pub(crate) struct Domain {
    pub(crate) id: DomainId,
    /// Its owner also owns all that is made in it.
    share: Share,
}

/// What an address handle's number stands for.
pub(crate) struct Route {
    pub(crate) domain: DomainId,
    pub(crate) path: Path,
}

pub(crate) struct AddressHandle {
    entry: Entry<Route>,
    path: Path,
    _share: Share,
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
    pairs: Quota,
    address_handles: Quota,
    keys: Quota,
}

impl Provider for Device {
    const LINK_TYPE: &'static CStr = c"rroce";
    const LIMITS: Limits = LIMITS;

    type Receiver = Port;
    type Context = account::Context;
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
            pairs: Quota::new(LIMITS.pairs)?,
            address_handles: Quota::new(LIMITS.address_handles)?,
            keys: Quota::new(LIMITS.keys)?,
        })
    }

    fn receiver(&self) -> Arc<Port> {
        self.port.clone()
    }

    fn counter(&self, index: usize) -> u64 {
        self.port.counter(index)
    }

    fn context(&self) -> Result<account::Context> {
        account::Context::new()
    }

    fn domain(&self, caller: Caller<'_, '_>) -> Result<Domain> {
        Ok(Domain {
            share: self.domains.take(owner(caller)?)?,
            id: DomainId(self.domains_made.fetch_add(1, Relaxed)),
        })
    }

    fn address_handle(&self, domain: &Domain, path: Path, flags: Flags) -> Result<AddressHandle> {
        let _share = self.address_handles.take(domain.share.owner())?;
        let mut entry = Entry::reserve(&self.port.routes, Number::Next, flags)?;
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
        Ok(AddressHandle {
            entry,
            path,
            _share,
        })
    }

    fn completion_queue(
        &self,
        size: u32,
        consumer: CqConsumer,
        caller: Caller<'_, '_>,
    ) -> Result<CompletionQueue> {
        let share = self.completion_queues.take(owner(caller)?)?;
        CompletionQueue::new(share, size, consumer, caller)
    }

    fn shared_queue(
        &self,
        domain: &Domain,
        capacity: Capacity,
        consumer: SrqConsumer,
        owner: SrqOwner<'_, Self>,
    ) -> Result<SharedQueue> {
        let share = self.shared_queues.take(domain.share.owner())?;
        SharedQueue::new(share, domain.id, capacity, consumer, owner)
    }

    fn pair(
        &self,
        parts: PairParts<'_, Self>,
        options: PairOptions,
        caller: Caller<'_, '_>,
    ) -> Result<Pair> {
        let share = self.pairs.take(owner(caller)?)?;
        Pair::new(share, &self.port, parts, options, caller)
    }

    fn region(&self, domain: &Domain, backing: Backing, access: Access) -> Result<keys::Handle> {
        keys::Handle::region(
            self.keys.take(domain.share.owner())?,
            &self.port.keys,
            &self.port.readers,
            domain.id,
            backing,
            access,
        )
    }

    fn window(&self, domain: &Domain, for_one_pair: bool) -> Result<keys::Handle> {
        let share = self.keys.take(domain.share.owner())?;
        keys::Handle::window(share, &self.port.keys, domain.id, for_one_pair)
    }
}
