// SPDX-License-Identifier: GPL-2.0

//! Memory registration: a key that opens some bytes to a peer, for one use.

use crate::domain::WrPurpose;
use crate::{Domain, EndpointId, EventSource, FabricEvent, PayloadRange};
use rgni_hal::{Direction, Failure, Hal, MappingId, MrId, PayloadOf, Remote, Work};
use rgni_util::{
    add, must, sub, Error, Fault, Id, List, ListItem, ListNode, Payload, Platform, Result, Slab,
    Unaccepted,
};

/// What a peer may do with registered bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MrAccess {
    /// Get them.
    Read,
    /// Put into them.
    Write,
}

/// Names a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegistrationId(Id);

/// Registered bytes.
#[derive(Clone, Copy, Debug)]
pub struct MrHandle {
    /// For [`Domain::deregister`].
    pub id: RegistrationId,
    /// For the peer.
    pub remote: Remote,
    /// How many bytes the key opens.
    pub len: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Open,
    Closing,
    Closed,
}

pub(crate) struct RegistrationState {
    source: EventSource,
    key: Key,
    /// `None` once destroyed with its endpoint.
    mr_id: Option<MrId>,
    mapping: MappingId,
    /// The work request that opens the key.
    opening: Id,
    list_node: ListNode,
}

impl ListItem for RegistrationState {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

struct FreeMr(MrId, ListNode);

impl ListItem for FreeMr {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.1
    }
}

/// Unbound MRs. The oldest goes first, as a key has only eight bits that change.
pub(crate) struct MrPool<P: Platform> {
    regions: Slab<P, FreeMr>,
    order: List,
}

impl<P: Platform> MrPool<P> {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            regions: Slab::new(limit),
            order: List::default(),
        }
    }

    pub(crate) fn take(&mut self, hal: &mut impl Hal) -> Result<MrId> {
        if P::fault(Fault::RegionAlloc) {
            return Err(Error::NoResource);
        }
        let oldest = self.order.pop(&mut self.regions);
        match oldest.and_then(|id| self.regions.remove(id)) {
            Some(FreeMr(mr_id, _)) => Ok(mr_id),
            None => hal.create_mr(),
        }
    }

    pub(crate) fn give(&mut self, hal: &mut impl Hal, mr_id: MrId) {
        match self.regions.insert(FreeMr(mr_id, ListNode::default())) {
            Ok(id) => self.order.push(&mut self.regions, id),
            Err(_) => destroy(hal, mr_id),
        }
    }
}

/// Destroys an MR that no unreported work on a live QP names.
pub(crate) fn destroy(hal: &mut impl Hal, mr_id: MrId) {
    // If the device refuses, the mapping cannot end either, so no page is exposed.
    let _ = must!(hal.destroy_mr(mr_id));
}

/// The length of the longest start of `range` that has no inner gap and fits `pages`.
fn gapless_len(payload: &impl Payload, range: PayloadRange, pages: u32) -> u32 {
    let mut len = 0u32;
    for fragment in payload.fragments(range.offset).take(pages as usize) {
        if len > 0 && !fragment.starts_page {
            break;
        }
        len = add!(len, fragment.len);
        if len >= range.len || !fragment.ends_page {
            break;
        }
    }
    len.min(range.len)
}

impl<H: Hal> Domain<H> {
    /// Opens as much of the start of `range` as one key can: up to the first gap
    /// between fragments, or to the device's limit.
    ///
    /// The key is open by the time that any later message on `endpoint` arrives.
    /// When keys run short, an endpoint that has one open gets `NotYet`.
    /// An error gives the payload back, unless the device refuses to let go of it.
    pub fn register(
        &mut self,
        endpoint: EndpointId,
        payload: PayloadOf<H>,
        range: PayloadRange,
        access: MrAccess,
    ) -> Result<MrHandle, Unaccepted<Option<PayloadOf<H>>>> {
        let admitted = self.room(endpoint).and_then(|source| {
            range.check(&payload)?;
            self.leave_keys_for_others(endpoint)?;
            self.registrations.reserve(1)?;
            Ok((source, self.regions.take(&mut self.hal)?))
        });
        let (source, mr_id) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Unaccepted(error, Some(payload))),
        };
        let len = gapless_len(&payload, range, self.limits.mr_pages);
        let direction = match access {
            MrAccess::Read => Direction::ToDevice,
            MrAccess::Write => Direction::FromDevice,
        };
        let mapping = self
            .map(payload, PayloadRange { len, ..range }, direction)
            .map_err(|Unaccepted(error, payload)| {
                self.regions.give(&mut self.hal, mr_id);
                Unaccepted(error, Some(payload))
            })?;
        match self.open_key(source, mr_id, mapping) {
            Ok((id, remote)) => Ok(MrHandle { id, remote, len }),
            Err(error) => {
                // Its key may be out of step with the device's now.
                destroy(&mut self.hal, mr_id);
                Err(Unaccepted(error, must!(self.hal.unmap(mapping)).ok()))
            }
        }
    }

    /// Keeps one key back for each endpoint, so that peers that sit on theirs stop nobody else.
    fn leave_keys_for_others(&self, endpoint: EndpointId) -> Result {
        let state = self.endpoints.get(endpoint.0).ok_or(Error::NoMatch)?;
        let (limit, used) = (self.config.regions, self.registrations.len());
        let others = sub!(self.endpoints.len(), 1);
        let common = limit.saturating_sub(others).max(limit / 4);
        if (common..limit).contains(&used) && !state.open_keys.is_empty() {
            return Err(Error::NotYet);
        }
        Ok(())
    }

    fn open_key(
        &mut self,
        source: EventSource,
        mr_id: MrId,
        mapping: MappingId,
    ) -> Result<(RegistrationId, Remote)> {
        let remote = self.hal.bind_mr(mr_id, mapping)?;
        let opening = self.post(source, WrPurpose::Register(None), Work::Register(mr_id))?;
        let id = self.registrations.insert(RegistrationState {
            source,
            key: Key::Open,
            mr_id: Some(mr_id),
            mapping,
            opening,
            list_node: ListNode::default(),
        })?;
        if let Some(state) = must!(self.endpoints.get_mut(source.endpoint.0)) {
            state.open_keys.push(&mut self.registrations, id);
        }
        Ok((RegistrationId(id), remote))
    }

    /// Closes the key and gives the payload back: at once if the key was closed by the
    /// peer or with its endpoint, and otherwise in [`FabricEvent::Deregistered`] with `token`.
    pub fn deregister(&mut self, id: RegistrationId, token: u64) -> Result<Option<PayloadOf<H>>> {
        let state = self.registrations.get_mut(id.0).ok_or(Error::NoMatch)?;
        match (state.key, state.mr_id) {
            (Key::Closed, _) => self.retire(id.0).map(Some),
            (Key::Open, Some(mr_id)) => {
                let endpoint = state.source.endpoint;
                let source = self.room(endpoint)?;
                let purpose = WrPurpose::Invalidate(id.0, token);
                self.post(source, purpose, Work::Invalidate(mr_id))?;
                self.leave_open(id.0, Key::Closing);
                Ok(None)
            }
            _ => Err(Error::InvalidState),
        }
    }

    fn leave_open(&mut self, id: Id, key: Key) {
        let Some(state) = must!(self.registrations.get_mut(id)) else {
            return;
        };
        state.key = key;
        if let Some(endpoint) = self.endpoints.get_mut(state.source.endpoint.0) {
            endpoint.open_keys.remove(&mut self.registrations, id);
        }
    }

    /// Closes a key by destroying its MR, which needs no QP.
    pub(crate) fn revoke(&mut self, id: Id) {
        if let Some(state) = must!(self.registrations.get_mut(id)) {
            state.key = Key::Closed;
            if let Some(mr_id) = state.mr_id.take() {
                destroy(&mut self.hal, mr_id);
            }
        }
    }

    pub(crate) fn invalidated_by_peer(&mut self, endpoint: EndpointId, mr_id: MrId) {
        let Some(keys) = self.endpoints.get(endpoint.0).map(|state| &state.open_keys) else {
            return;
        };
        let mut next = keys.first();
        while let Some(id) = next {
            if self.registrations.get(id).and_then(|state| state.mr_id) == Some(mr_id) {
                return self.leave_open(id, Key::Closed);
            }
            next = keys.next(&mut self.registrations, id);
        }
    }

    pub(crate) fn invalidated(
        &mut self,
        id: Id,
        token: u64,
        result: Result<(), Failure>,
    ) -> Option<FabricEvent<H::Platform>> {
        let source = must!(self.registrations.get(id))?.source;
        if result.is_err() {
            self.revoke(id);
        }
        Some(FabricEvent::Deregistered {
            source,
            token,
            payload: self.retire(id).ok()?,
            result,
        })
    }

    /// Unmaps a registration whose key is closed.
    fn retire(&mut self, id: Id) -> Result<PayloadOf<H>> {
        let state = must!(self.registrations.get(id)).ok_or(Error::NoMatch)?;
        let payload = must!(self.hal.unmap(state.mapping))?;
        self.forget(id);
        Ok(payload)
    }

    fn forget(&mut self, id: Id) {
        let Some(state) = must!(self.registrations.remove(id)) else {
            return;
        };
        // The peer's answer can overtake the report of the request that opened the key.
        match (self.pending.get_mut(state.opening), state.mr_id) {
            (Some(opening), mr_id) => opening.purpose = WrPurpose::Register(mr_id),
            (None, Some(mr_id)) => self.regions.give(&mut self.hal, mr_id),
            (None, None) => {}
        }
    }
}
