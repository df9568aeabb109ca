// SPDX-License-Identifier: GPL-2.0

//! Memory registration: a key that opens some bytes to a peer, for one use.

use crate::domain::Purpose;
use crate::{Domain, EndpointId, Event, Range, Source};
use rgni_hal::{Direction, Failure, Hal, MappingId, PayloadOf, RegionId, Remote, Work};
use rgni_util::{
    add, must, sub, Error, Fault, Id, Linked, Links, List, Payload, Platform, Rejected, Result,
    Slab,
};

/// What a peer may do with registered bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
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
pub struct Registration {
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
    /// The payload is back, but the region stays out of use.
    Held,
}

pub(crate) struct RegistrationState {
    source: Source,
    key: Key,
    hold: bool,
    /// `None` once destroyed with its endpoint.
    region: Option<RegionId>,
    mapping: MappingId,
    /// The work request that opens the key.
    opening: Id,
    links: Links,
}

impl Linked for RegistrationState {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }
}

struct FreeRegion(RegionId, Links);

impl Linked for FreeRegion {
    fn links(&mut self) -> &mut Links {
        &mut self.1
    }
}

/// Unbound regions. The oldest goes first, as a key has only eight bits that change.
pub(crate) struct RegionPool<P: Platform> {
    regions: Slab<P, FreeRegion>,
    order: List,
}

impl<P: Platform> RegionPool<P> {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            regions: Slab::new(limit),
            order: List::default(),
        }
    }

    pub(crate) fn take(&mut self, hal: &mut impl Hal) -> Result<RegionId> {
        if P::fault(Fault::RegionAlloc) {
            return Err(Error::NoResource);
        }
        let oldest = self.order.pop(&mut self.regions);
        match oldest.and_then(|id| self.regions.remove(id)) {
            Some(FreeRegion(region, _)) => Ok(region),
            None => hal.create_region(),
        }
    }

    pub(crate) fn give(&mut self, hal: &mut impl Hal, region: RegionId) {
        match self.regions.insert(FreeRegion(region, Links::default())) {
            Ok(id) => self.order.push(&mut self.regions, id),
            Err(_) => destroy(hal, region),
        }
    }
}

/// Destroys a region that no unreported work on a live queue pair names.
pub(crate) fn destroy(hal: &mut impl Hal, region: RegionId) {
    // If the device refuses, the mapping cannot end either, so no page is exposed.
    let _ = must!(hal.destroy_region(region));
}

/// The length of the longest start of `range` that has no inner gap and fits `pages`.
fn gapless_len(payload: &impl Payload, range: Range, pages: u32) -> u32 {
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
        range: Range,
        access: Access,
    ) -> Result<Registration, Rejected<Option<PayloadOf<H>>>> {
        let admitted = self.room(endpoint).and_then(|source| {
            range.check(&payload)?;
            self.leave_keys_for_others(endpoint)?;
            self.registrations.reserve(1)?;
            Ok((source, self.regions.take(&mut self.hal)?))
        });
        let (source, region) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Rejected(error, Some(payload))),
        };
        let len = gapless_len(&payload, range, self.limits.region_pages);
        let direction = match access {
            Access::Read => Direction::ToDevice,
            Access::Write => Direction::FromDevice,
        };
        let mapping = self
            .map(payload, Range { len, ..range }, direction)
            .map_err(|Rejected(error, payload)| {
                self.regions.give(&mut self.hal, region);
                Rejected(error, Some(payload))
            })?;
        match self.open_key(source, region, mapping) {
            Ok((id, remote)) => Ok(Registration { id, remote, len }),
            Err(error) => {
                // Its key may be out of step with the device's now.
                destroy(&mut self.hal, region);
                Err(Rejected(error, must!(self.hal.unmap(mapping)).ok()))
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
        source: Source,
        region: RegionId,
        mapping: MappingId,
    ) -> Result<(RegistrationId, Remote)> {
        let remote = self.hal.bind_region(region, mapping)?;
        let opening = self.post(source, Purpose::Register(None), Work::Register(region))?;
        let id = self.registrations.insert(RegistrationState {
            source,
            key: Key::Open,
            hold: false,
            region: Some(region),
            mapping,
            opening,
            links: Links::default(),
        })?;
        if let Some(state) = must!(self.endpoints.get_mut(source.endpoint.0)) {
            state.open_keys.push(&mut self.registrations, id);
        }
        Ok((RegistrationId(id), remote))
    }

    /// Closes the key and gives the payload back: at once if the key was closed by the
    /// peer or with its endpoint, and otherwise in [`Event::Deregistered`] with `token`.
    ///
    /// With `hold`, the region serves nobody else until [`Domain::release_held`], so
    /// that a peer that remembers the key cannot hit another transfer.
    pub fn deregister(
        &mut self,
        id: RegistrationId,
        token: u64,
        hold: bool,
    ) -> Result<Option<PayloadOf<H>>> {
        let state = self.registrations.get_mut(id.0).ok_or(Error::NoMatch)?;
        match (state.key, state.region) {
            (Key::Closed, _) => {
                state.hold = hold;
                self.retire(id.0).map(Some)
            }
            (Key::Open, Some(region)) => {
                state.hold = hold;
                let endpoint = state.source.endpoint;
                let source = self.room(endpoint)?;
                let purpose = Purpose::Invalidate(id.0, token);
                self.post(source, purpose, Work::Invalidate(region))?;
                self.leave_open(id.0, Key::Closing);
                Ok(None)
            }
            _ => Err(Error::InvalidState),
        }
    }

    /// Lets the region of a held registration serve again.
    pub fn release_held(&mut self, id: RegistrationId) -> Result {
        match self.registrations.get(id.0).map(|state| state.key) {
            Some(Key::Held) => self.forget(id.0),
            Some(_) => return Err(Error::InvalidState),
            None => return Err(Error::NoMatch),
        }
        Ok(())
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

    /// Closes a key by destroying its region, which needs no queue pair.
    pub(crate) fn revoke(&mut self, id: Id) {
        if let Some(state) = must!(self.registrations.get_mut(id)) {
            state.key = Key::Closed;
            if let Some(region) = state.region.take() {
                destroy(&mut self.hal, region);
            }
        }
    }

    pub(crate) fn invalidated_by_peer(&mut self, endpoint: EndpointId, region: RegionId) {
        let Some(keys) = self.endpoints.get(endpoint.0).map(|state| &state.open_keys) else {
            return;
        };
        let mut next = keys.first();
        while let Some(id) = next {
            if self.registrations.get(id).and_then(|state| state.region) == Some(region) {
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
    ) -> Option<Event<H::Platform>> {
        let source = must!(self.registrations.get(id))?.source;
        if result.is_err() {
            self.revoke(id);
        }
        Some(Event::Deregistered {
            source,
            token,
            payload: self.retire(id).ok()?,
            result,
        })
    }

    /// Unmaps a registration whose key is closed.
    fn retire(&mut self, id: Id) -> Result<PayloadOf<H>> {
        let state = must!(self.registrations.get_mut(id)).ok_or(Error::NoMatch)?;
        let payload = must!(self.hal.unmap(state.mapping))?;
        state.key = Key::Held;
        if !state.hold {
            self.forget(id);
        }
        Ok(payload)
    }

    fn forget(&mut self, id: Id) {
        let Some(state) = must!(self.registrations.remove(id)) else {
            return;
        };
        // The peer's answer can overtake the report of the request that opened the key.
        match (self.pending.get_mut(state.opening), state.region) {
            (Some(opening), region) => opening.purpose = Purpose::Register(region),
            (None, Some(region)) => self.regions.give(&mut self.hal, region),
            (None, None) => {}
        }
    }
}
