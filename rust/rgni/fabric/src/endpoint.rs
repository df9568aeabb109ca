// SPDX-License-Identifier: GPL-2.0

//! Endpoints: reliable, ordered connections to one peer each.

use crate::credits::{Credits, MIN_WINDOW};
use crate::memory::destroy;
use crate::{Domain, EventSource, FabricEvent};
use rgni_hal::{Connection, Failure, Hal, MrId, QpId};
use rgni_util::{must, Error, Fault, Id, List, Platform, Result};

/// Names an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointId(pub(crate) Id);

/// A new endpoint, with what its peer needs to bind to it.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    /// Its name in this domain.
    pub id: EndpointId,
    /// Its name on the wire.
    pub number: u32,
    /// The port's MTU in bytes.
    pub mtu: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum EndpointPhase {
    Unbound,
    Bound,
    Lost,
}

pub(crate) struct EndpointState {
    pub(crate) qp_id: QpId,
    owner: u64,
    phase: EndpointPhase,
    pub(crate) credits: Credits,
    /// The peer's window shrinks to the minimum, and stays there.
    pub(crate) narrow: bool,
    pub(crate) in_flight: u32,
    pub(crate) needs_ring: bool,
    /// A put or get that did not fit the send queue whole. Nothing may overtake it.
    pub(crate) unfinished: Option<Id>,
    /// The registrations whose keys are open.
    pub(crate) open_keys: List,
    /// The MR that opens our words to the peer.
    pub(crate) words: Option<MrId>,
}

impl EndpointState {
    pub(crate) fn is_lost(&self) -> bool {
        self.phase == EndpointPhase::Lost
    }
}

fn key(qp_id: QpId) -> u32 {
    qp_id.0.slot() as u32
}

impl<H: Hal> Domain<H> {
    /// Creates an endpoint, whose events carry `owner`.
    pub fn create_endpoint(&mut self, owner: u64) -> Result<Endpoint> {
        if H::Platform::fault(Fault::EndpointCreate) {
            return Err(Error::NoResource);
        }
        self.endpoints.reserve(1)?;
        self.receives.cover(&mut self.hal, MIN_WINDOW)?;
        let qp_id = self.hal.create_qp()?;
        let credits = Credits::default();
        let id = self
            .endpoints
            .insert(EndpointState {
                qp_id: qp_id.id,
                owner,
                phase: EndpointPhase::Unbound,
                credits,
                narrow: false,
                in_flight: 0,
                needs_ring: false,
                unfinished: None,
                open_keys: List::default(),
                words: None,
            })
            .inspect_err(|_| self.hal.destroy_qp(qp_id.id))?;
        self.receives.account(None, Some(&credits));
        self.by_qp
            .insert(key(qp_id.id), id)
            .inspect_err(|_| self.destroy_endpoint(EndpointId(id)))?;
        Ok(Endpoint {
            id: EndpointId(id),
            number: qp_id.number,
            mtu: qp_id.mtu,
        })
    }

    /// Connects an endpoint, once. After `NotYet`, try again at [`FabricEvent::Route`].
    pub fn bind(&mut self, endpoint: EndpointId, connection: &Connection) -> Result {
        let endpoint = self.endpoints.get_mut(endpoint.0).ok_or(Error::NoMatch)?;
        if endpoint.phase != EndpointPhase::Unbound {
            return Err(Error::InvalidState);
        }
        if H::Platform::fault(Fault::EndpointBind) {
            return Err(Error::Device);
        }
        self.hal.connect(endpoint.qp_id, connection)?;
        endpoint.phase = EndpointPhase::Bound;
        Ok(())
    }

    /// Unbinds and destroys an endpoint, if it exists.
    ///
    /// On return no peer can reach memory through it or through its keys. Its
    /// unfinished work is in the CQ. Its registrations still need
    /// [`Domain::deregister`], which then answers at once.
    pub fn destroy_endpoint(&mut self, endpoint: EndpointId) {
        let Some(mut state) = self.endpoints.remove(endpoint.0) else {
            return;
        };
        self.hal.destroy_qp(state.qp_id);
        self.by_qp.remove(key(state.qp_id));
        self.receives.account(Some(&state.credits), None);
        if let Some(rdma) = state.unfinished {
            self.abandon_rdma(rdma);
        }
        while let Some(registration) = state.open_keys.pop(&mut self.registrations) {
            self.revoke(registration);
        }
        if let Some(mr_id) = state.words {
            destroy(&mut self.hal, mr_id);
        }
    }

    /// Starts the work that was queued on an endpoint, and returns credits if the peer needs them.
    ///
    /// After an error of the resource class, call again soon: no event may come.
    pub fn flush(&mut self, endpoint: EndpointId) -> Result {
        let result = self
            .continue_rdma(endpoint)
            .and_then(|()| self.return_credits(endpoint));
        let state = self.endpoints.get_mut(endpoint.0).ok_or(Error::NoMatch)?;
        if core::mem::take(&mut state.needs_ring) {
            self.hal.ring(state.qp_id);
        }
        match result {
            Err(Error::NotYet) => Ok(()),
            other => other,
        }
    }

    /// The endpoint's credit account.
    pub fn credits(&self, endpoint: EndpointId) -> Result<&Credits> {
        Ok(&self
            .endpoints
            .get(endpoint.0)
            .ok_or(Error::NoMatch)?
            .credits)
    }

    /// Says whether the peer is to have the smallest window. It shrinks as its credits are spent.
    pub fn set_narrow(&mut self, endpoint: EndpointId, narrow: bool) {
        if let Some(state) = must!(self.endpoints.get_mut(endpoint.0)) {
            state.narrow = narrow;
        }
    }

    /// The most credits that the peer is granted.
    pub(crate) fn window_limit(&self, endpoint: EndpointId) -> u16 {
        match self.endpoints.get(endpoint.0) {
            Some(state) if state.narrow => MIN_WINDOW,
            _ => self.config.credits,
        }
    }

    /// Checks that the endpoint works and can take one more work request.
    pub(crate) fn room(&mut self, endpoint: EndpointId) -> Result<EventSource> {
        let state = self.endpoints.get(endpoint.0).ok_or(Error::NoMatch)?;
        if state.phase != EndpointPhase::Bound {
            return Err(Error::InvalidState);
        }
        if state.in_flight >= self.limits.send_depth {
            return Err(Error::NotYet);
        }
        self.pending.reserve(1)?;
        Ok(EventSource {
            endpoint,
            owner: state.owner,
        })
    }

    /// Like [`Domain::room`], for work that must stay behind earlier puts and gets.
    pub(crate) fn room_in_order(&mut self, endpoint: EndpointId) -> Result<EventSource> {
        self.continue_rdma(endpoint)?;
        self.room(endpoint)
    }

    pub(crate) fn source_of(&self, qp_id: QpId) -> Option<EventSource> {
        let id = self.by_qp.get(key(qp_id))?;
        let state = self.endpoints.get(id)?;
        (state.qp_id == qp_id).then_some(EventSource {
            endpoint: EndpointId(id),
            owner: state.owner,
        })
    }

    /// Marks the endpoint as lost. Returns an event only the first time.
    pub(crate) fn lose(
        &mut self,
        source: EventSource,
        failure: Failure,
    ) -> Option<FabricEvent<H::Platform>> {
        let state = self.endpoints.get_mut(source.endpoint.0)?;
        let before = core::mem::replace(&mut state.phase, EndpointPhase::Lost);
        (before != EndpointPhase::Lost).then_some(FabricEvent::Broken(source, failure))
    }
}
