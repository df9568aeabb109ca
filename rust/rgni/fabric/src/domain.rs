// SPDX-License-Identifier: GPL-2.0

//! The domain, and its CQ.

use crate::datagram::Posts;
use crate::endpoint::EndpointState;
use crate::memory::{MrPool, RegistrationState};
use crate::rdma::RdmaState;
use crate::receives::Receives;
use crate::{EventSource, FabricEvent, HEADER};
use rgni_hal::{BufferOf, Destination, Failure, Hal, Limits, MrId, Work};
use rgni_util::{
    add, must, sub, Error, Fault, Id, Index, List, Platform, Result, Slab, Unaccepted,
};

/// How a domain is set up.
#[derive(Clone, Copy, Debug)]
pub struct DomainConfig {
    /// The address and service for which the back end was opened.
    pub local: Destination,
    /// The size of a message buffer, with [`HEADER`]. A peer must send no more.
    pub message_size: u32,
    /// The most credits that one peer is granted; never fewer than three.
    pub credits: u16,
    /// The most registrations at a time.
    pub regions: u32,
}

/// The objects that a domain holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Endpoints.
    pub endpoints: u32,
    /// Datagram posts.
    pub posts: u32,
    /// Registrations, held ones included.
    pub registrations: u32,
    /// Puts and gets.
    pub rdmas: u32,
    /// Work requests that have not completed.
    pub work: u32,
    /// Receive buffers set aside for peers.
    pub receive_credits: u32,
}

/// What a work request is for.
#[derive(Clone, Copy)]
pub(crate) enum WrPurpose {
    Send(u64),
    CreditUpdate,
    Rdma(Id),
    Atomic(u64),
    /// With an MR that became free before this request was reported.
    Register(Option<MrId>),
    Invalidate(Id, u64),
}

pub(crate) struct Pending {
    source: EventSource,
    pub(crate) purpose: WrPurpose,
}

/// One thread's share of a device.
///
/// Dropping it stops the device, and drops every payload that it still holds. To
/// get them back instead, destroy the endpoints and poll until nothing is left.
pub struct Domain<H: Hal> {
    pub(crate) hal: H,
    pub(crate) config: DomainConfig,
    pub(crate) limits: Limits,
    pub(crate) receives: Receives<H>,
    pub(crate) endpoints: Slab<H::Platform, EndpointState>,
    /// Endpoints by the slot of their QP.
    pub(crate) by_qp: Index<H::Platform>,
    pub(crate) pending: Slab<H::Platform, Pending>,
    pub(crate) rdmas: Slab<H::Platform, RdmaState>,
    /// Puts and gets that were cut off with no work in flight to report them.
    pub(crate) abandoned: List,
    pub(crate) registrations: Slab<H::Platform, RegistrationState>,
    pub(crate) regions: MrPool<H::Platform>,
    pub(crate) posts: Posts<H::Platform>,
    /// Idle buffers for the results of atomics.
    pub(crate) results: <H::Platform as Platform>::Vec<BufferOf<H>>,
}

impl<H: Hal> Domain<H> {
    /// Creates a domain on a back end that nothing else has used.
    pub fn new(hal: H, config: DomainConfig) -> Result<Self> {
        if H::Platform::fault(Fault::DomainCreate) {
            return Err(Error::NoResource);
        }
        if (config.message_size as usize) < HEADER {
            return Err(Error::InvalidArgument);
        }
        let limits = hal.limits();
        Ok(Self {
            hal,
            config,
            limits,
            receives: Receives::new(config.message_size as usize, &limits)?,
            endpoints: Slab::new(limits.receives),
            by_qp: Index::default(),
            pending: Slab::new(limits.work),
            rdmas: Slab::new(limits.work),
            abandoned: List::default(),
            registrations: Slab::new(config.regions),
            regions: MrPool::new(config.regions),
            posts: Posts::new(limits.receives),
            results: Default::default(),
        })
    }

    /// What the device can take.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The back end.
    pub fn hal(&self) -> &H {
        &self.hal
    }

    /// Changes [`DomainConfig::credits`]. Larger windows shrink as their credits are spent.
    pub fn set_credits(&mut self, credits: u16) {
        self.config.credits = credits;
    }

    /// Counts the objects.
    pub fn usage(&self) -> Usage {
        Usage {
            endpoints: self.endpoints.len(),
            posts: self.posts.len(),
            registrations: self.registrations.len(),
            rdmas: self.rdmas.len(),
            work: self.pending.len(),
            receive_credits: self.receives.reserved(),
        }
    }

    /// Takes the next entry of the CQ.
    pub fn poll(&mut self) -> Option<FabricEvent<H::Platform>> {
        // Events that are skipped belong to lost endpoints, so they run out.
        loop {
            let event = match self.abandoned.pop(&mut self.rdmas) {
                Some(rdma) => self.finish_rdma(rdma),
                None => {
                    let event = self.hal.poll()?;
                    self.translate(event)
                }
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn translate(
        &mut self,
        event: rgni_hal::HalEvent<BufferOf<H>>,
    ) -> Option<FabricEvent<H::Platform>> {
        use rgni_hal::HalEvent as Raw;

        match event {
            Raw::Completed {
                token,
                result,
                buffer,
                ..
            } => self.completed(Id::from_bits(token), result, buffer),
            Raw::Received {
                qp_id,
                buffer,
                len,
                invalidated,
            } => self.received(qp_id, buffer, len, invalidated),
            Raw::Unused(buffer) => {
                self.receives.consumed();
                self.receives.restock(&mut self.hal, buffer);
                None
            }
            Raw::Broken(qp_id, failure) => {
                let source = self.source_of(qp_id)?;
                self.lose(source, failure)
            }
            Raw::Route(address) => Some(FabricEvent::Route(address)),
            Raw::Fatal => Some(FabricEvent::Fatal),
        }
    }

    fn completed(
        &mut self,
        work: Id,
        result: Result<(), Failure>,
        buffer: Option<BufferOf<H>>,
    ) -> Option<FabricEvent<H::Platform>> {
        let Pending { source, purpose } = must!(self.pending.remove(work))?;
        let spoiled = match purpose {
            WrPurpose::Send(_) => H::Platform::fault(Fault::SendResult),
            WrPurpose::Rdma(_) | WrPurpose::Atomic(_) => H::Platform::fault(Fault::RdmaResult),
            _ => false,
        };
        let result = if spoiled {
            Err(Failure::Unreachable)
        } else {
            result
        };
        if let Some(endpoint) = self.endpoints.get_mut(source.endpoint.0) {
            endpoint.in_flight = sub!(endpoint.in_flight, 1);
        }
        let progress = match result {
            Ok(()) => Some(FabricEvent::Ready(source)),
            Err(failure) => self.lose(source, failure),
        };
        match purpose {
            WrPurpose::Send(token) => Some(FabricEvent::Sent {
                source,
                token,
                buffer: must!(buffer)?,
                result,
            }),
            WrPurpose::CreditUpdate => {
                self.receives.give(must!(buffer)?);
                progress
            }
            WrPurpose::Rdma(rdma) => self.rdma_completed(rdma, result).or(progress),
            WrPurpose::Atomic(token) => Some(self.fetched(source, token, result, must!(buffer)?)),
            WrPurpose::Register(free) => {
                if let Some(mr_id) = free {
                    self.regions.give(&mut self.hal, mr_id);
                }
                progress
            }
            WrPurpose::Invalidate(registration, token) => {
                self.invalidated(registration, token, result)
            }
        }
    }

    /// Posts work on a working endpoint, and returns the id under which it is pending.
    pub(crate) fn post(
        &mut self,
        source: EventSource,
        purpose: WrPurpose,
        work: Work<BufferOf<H>>,
    ) -> Result<Id, Unaccepted<Work<BufferOf<H>>>> {
        let Some(endpoint) = self.endpoints.get_mut(source.endpoint.0) else {
            return Err(Unaccepted(Error::NoMatch, work));
        };
        let id = match self.pending.insert(Pending { source, purpose }) {
            Ok(id) => id,
            Err(Unaccepted(error, _)) => return Err(Unaccepted(error, work)),
        };
        if let Err(rejected) = self.hal.post(endpoint.qp_id, id.to_bits(), work) {
            self.pending.remove(id);
            return Err(rejected);
        }
        endpoint.in_flight = add!(endpoint.in_flight, 1);
        endpoint.needs_ring = true;
        Ok(id)
    }
}
