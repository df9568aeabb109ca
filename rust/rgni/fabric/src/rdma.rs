// SPDX-License-Identifier: GPL-2.0

//! RDMA put and get on the caller's pages, cut to fit the device's queues.

use crate::domain::WrPurpose;
use crate::{Domain, EndpointId, EventSource, FabricEvent};
use rgni_hal::{Direction, Failure, Hal, MappingId, PayloadOf, Rdma, Remote, Work};
use rgni_util::{
    add, must, sub, Error, Fault, Id, ListItem, ListNode, Payload, Platform, Result, Unaccepted,
};

/// Some bytes of a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PayloadRange {
    /// Where they start.
    pub offset: u32,
    /// How many, at least one.
    pub len: u32,
}

impl PayloadRange {
    pub(crate) fn check(self, payload: &impl Payload) -> Result {
        match self.offset.checked_add(self.len) {
            Some(end) if self.len > 0 && end <= payload.size() => Ok(()),
            _ => Err(Error::InvalidArgument),
        }
    }
}

pub(crate) struct RdmaState {
    source: EventSource,
    token: u64,
    direction: Direction,
    mapping: MappingId,
    /// The first segment that is not posted, and its remote place.
    next: Option<(u32, Remote)>,
    in_flight: u32,
    result: Result<(), Failure>,
    list_node: ListNode,
}

impl ListItem for RdmaState {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

impl<H: Hal> Domain<H> {
    /// How many bytes from the start of `range` one put or get can move.
    pub fn reach(&self, payload: &PayloadOf<H>, range: PayloadRange) -> u32 {
        let mut reach = 0u32;
        for fragment in payload
            .fragments(range.offset)
            .take(self.limits.fragments as usize)
        {
            reach = add!(reach, fragment.len);
            if reach >= range.len {
                return range.len;
            }
        }
        reach
    }

    /// Queues a write of `range` to the peer's memory. It ends in [`FabricEvent::Moved`].
    pub fn put(
        &mut self,
        endpoint: EndpointId,
        payload: PayloadOf<H>,
        range: PayloadRange,
        remote: Remote,
        token: u64,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        self.start_rdma(endpoint, payload, range, remote, token, Direction::ToDevice)
    }

    /// Queues a read of the peer's memory into `range`. It ends in [`FabricEvent::Moved`].
    pub fn get(
        &mut self,
        endpoint: EndpointId,
        payload: PayloadOf<H>,
        range: PayloadRange,
        remote: Remote,
        token: u64,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        self.start_rdma(
            endpoint,
            payload,
            range,
            remote,
            token,
            Direction::FromDevice,
        )
    }

    pub(crate) fn map(
        &mut self,
        payload: PayloadOf<H>,
        range: PayloadRange,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<PayloadOf<H>>> {
        if let Err(error) = range.check(&payload) {
            return Err(Unaccepted(error, payload));
        }
        if H::Platform::fault(Fault::Map) {
            return Err(Unaccepted(Error::NoMemory, payload));
        }
        self.hal.map(payload, range.offset, range.len, direction)
    }

    fn start_rdma(
        &mut self,
        endpoint: EndpointId,
        payload: PayloadOf<H>,
        range: PayloadRange,
        remote: Remote,
        token: u64,
        direction: Direction,
    ) -> Result<(), Unaccepted<PayloadOf<H>>> {
        let source = match self.admit_rdma(endpoint, &payload, range) {
            Ok(source) => source,
            Err(error) => return Err(Unaccepted(error, payload)),
        };
        let mapping = self.map(payload, range, direction)?;
        let rdma = self.rdmas.insert(RdmaState {
            source,
            token,
            direction,
            mapping,
            next: Some((0, remote)),
            in_flight: 0,
            result: Ok(()),
            list_node: ListNode::default(),
        });
        // `admit_rdma` found the endpoint and reserved the slot.
        if let Some(state) = must!(self.endpoints.get_mut(endpoint.0)) {
            state.unfinished = must!(rdma).ok();
        }
        // What does not fit now is posted by a later call, which reports any error.
        let _ = self.continue_rdma(endpoint);
        Ok(())
    }

    fn admit_rdma(
        &mut self,
        endpoint: EndpointId,
        payload: &PayloadOf<H>,
        range: PayloadRange,
    ) -> Result<EventSource> {
        let source = self.room_in_order(endpoint)?;
        if self.reach(payload, range) < range.len {
            return Err(Error::InvalidArgument);
        }
        if H::Platform::fault(Fault::Rdma) {
            return Err(Error::Device);
        }
        self.rdmas.reserve(1)?;
        Ok(source)
    }

    /// Posts the rest of the endpoint's unfinished put or get.
    pub(crate) fn continue_rdma(&mut self, endpoint: EndpointId) -> Result {
        while let Some(id) = self.endpoints.get(endpoint.0).and_then(|e| e.unfinished) {
            let source = self.room(endpoint)?;
            let rdma = must!(self.rdmas.get(id)).ok_or(Error::NoMatch)?;
            let (first, remote) = must!(rdma.next).ok_or(Error::NoMatch)?;
            let (mapping, direction) = (rdma.mapping, rdma.direction);
            let (most, work): (_, fn(_) -> _) = match direction {
                Direction::ToDevice => (self.limits.write_sges, Work::Write),
                Direction::FromDevice => (self.limits.read_sges, Work::Read),
            };
            let (count, bytes) = (first..add!(first, most))
                .map_while(|segment| self.hal.sge_len(mapping, segment))
                .fold((0u32, 0u64), |(count, bytes), len| {
                    (add!(count, 1), add!(bytes, u64::from(len)))
                });
            let request = Rdma {
                mapping,
                first,
                count,
                remote,
            };
            self.post(source, WrPurpose::Rdma(id), work(request))?;

            let first = add!(first, count);
            // The peer chose the address, and its device checks it.
            let address = remote.address.wrapping_add(bytes);
            let next = self
                .hal
                .sge_len(mapping, first)
                .map(|_| (first, Remote { address, ..remote }));
            if let Some(rdma) = must!(self.rdmas.get_mut(id)) {
                rdma.in_flight = add!(rdma.in_flight, 1);
                rdma.next = next;
            }
            if let Some(state) = must!(self.endpoints.get_mut(endpoint.0)) {
                state.unfinished = next.map(|_| id);
            }
        }
        Ok(())
    }

    /// Gives up the part of a put or get that was not posted.
    pub(crate) fn abandon_rdma(&mut self, id: Id) {
        if let Some(rdma) = must!(self.rdmas.get_mut(id)) {
            rdma.next = None;
            rdma.result = rdma.result.and(Err(Failure::Flushed));
            if rdma.in_flight == 0 {
                self.abandoned.push(&mut self.rdmas, id);
            }
        }
    }

    pub(crate) fn rdma_completed(
        &mut self,
        id: Id,
        result: Result<(), Failure>,
    ) -> Option<FabricEvent<H::Platform>> {
        let rdma = must!(self.rdmas.get_mut(id))?;
        rdma.in_flight = sub!(rdma.in_flight, 1);
        rdma.result = rdma.result.and(result);
        (rdma.in_flight == 0 && rdma.next.is_none()).then(|| self.finish_rdma(id))?
    }

    pub(crate) fn finish_rdma(&mut self, id: Id) -> Option<FabricEvent<H::Platform>> {
        let rdma = must!(self.rdmas.remove(id))?;
        Some(FabricEvent::Moved {
            source: rdma.source,
            token: rdma.token,
            payload: must!(self.hal.unmap(rdma.mapping)).ok()?,
            result: rdma.result,
        })
    }
}
