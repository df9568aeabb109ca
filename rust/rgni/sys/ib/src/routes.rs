// SPDX-License-Identifier: GPL-2.0

//! A cache of paths to peers, which never waits for one.

#![forbid(unsafe_code)]

use crate::{
    cm::{Lookup, Origin, Path},
    device::Pd,
    event_mask::EventMask,
    platform::{Kernel, Plain, Table},
};
use core::task::Poll;
use kernel::{
    prelude::ENOMEM,
    sync::Arc,
    time::{Instant, Monotonic},
};
use rgni_hal::Address;
use rgni_mad::MadPacket;
use rgni_util::{must, Error, Id, Index, List, ListItem, ListNode, Result};

const MAX_ROUTES: u32 = 16384;
/// Each holds an `rdma_cm` id, and with it a port number.
const MAX_LOOKUPS: u32 = 1024;
/// Peers whose last look-up failed get only so many, so that dead ones do not keep out the rest.
const MAX_RETRIES: u32 = MAX_LOOKUPS / 2;
/// Datagrams that nobody depends on get only so many, since their addresses may be forged.
const MAX_OPTIONAL: u32 = MAX_LOOKUPS / 4;
/// The first use after this time looks the path up again. A peer whose interface was replaced has
/// another MAC or GID, and cannot be answered until then.
const LIFETIME_MS: i64 = 1000;

/// The kinds of list that a route can be in.
const BY_USE: u8 = 0;
const BY_STAGE: u8 = 1;

/// A route is in `searching` while it has a look-up, and in `found` from the end of that
/// until [`Routes::next_found`] returns it.
struct Route {
    address: Address,
    path: Option<(Path, Instant<Monotonic>)>,
    lookup: Option<Lookup>,
    /// Its last look-up failed.
    failed: bool,
    waiting: RouteWaiters,
    by_use: ListNode,
    by_stage: ListNode,
}

impl ListItem<BY_USE> for Route {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.by_use
    }
}

impl ListItem<BY_STAGE> for Route {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.by_stage
    }
}

/// What waits for a path.
#[derive(Default)]
pub(crate) struct RouteWaiters {
    /// The latest one.
    pub(crate) mad: Option<MadPacket>,
    pub(crate) connection: bool,
}

/// What the cache knows of a peer.
pub(crate) enum RouteState<'a> {
    Known(&'a Path),
    Searching(&'a mut RouteWaiters),
    /// No look-up could start, as when the interface is down or many peers are dead.
    Unreachable,
}

/// Whether another look-up may start. Only a peer that has not failed can be wronged by the limit.
fn may_search(running: u32, failed: bool) -> Result<bool> {
    match failed {
        true => Ok(running < MAX_RETRIES),
        false if running < MAX_LOOKUPS => Ok(true),
        false => Err(Error::NoResource),
    }
}

pub(crate) struct Routes {
    origin: Origin,
    pd: Arc<Pd>,
    event_mask: Arc<EventMask>,
    routes: Table<Route>,
    index: Index<Kernel<Plain>>,
    /// The least recently used comes first.
    by_use: List<BY_USE>,
    searching: List<BY_STAGE>,
    found: List<BY_STAGE>,
}

impl Routes {
    pub(crate) fn new(origin: Origin, pd: Arc<Pd>, event_mask: Arc<EventMask>) -> Self {
        Self {
            origin,
            pd,
            event_mask,
            routes: Table::new(MAX_ROUTES),
            index: Index::default(),
            by_use: List::default(),
            searching: List::default(),
            found: List::default(),
        }
    }

    /// Starts a look-up if the path is unknown or old. An old one serves meanwhile.
    pub(crate) fn get(&mut self, address: Address) -> Result<RouteState<'_>> {
        let id = match self.index.get(address.0) {
            Some(id) => id,
            None => self.insert(address)?,
        };
        self.by_use.remove(&mut self.routes, id);
        self.by_use.push(&mut self.routes, id);
        let searched = self.search_if_due(id);
        let route = self.routes.get_mut(id).ok_or(Error::NoMatch)?;
        match (&route.path, &route.lookup) {
            (Some((path, _)), _) => Ok(RouteState::Known(path)),
            (None, Some(_)) => Ok(RouteState::Searching(&mut route.waiting)),
            (None, None) => searched.map(|()| RouteState::Unreachable),
        }
    }

    /// The path, however old, if one is known.
    pub(crate) fn peek(&self, address: Address) -> Option<&Path> {
        let route = self.routes.get(self.index.get(address.0)?)?;
        route.path.as_ref().map(|(path, _)| path)
    }

    pub(crate) fn has_spare_lookups(&self) -> bool {
        self.searching.len() < MAX_OPTIONAL
    }

    fn insert(&mut self, address: Address) -> Result<Id> {
        if let (MAX_ROUTES, Some(oldest)) = (self.routes.len(), self.by_use.first()) {
            self.remove(oldest);
        }
        let id = self.routes.insert(Route {
            address,
            path: None,
            lookup: None,
            failed: false,
            waiting: RouteWaiters::default(),
            by_use: ListNode::default(),
            by_stage: ListNode::default(),
        })?;
        if let Err(error) = self.index.insert(address.0, id) {
            self.routes.remove(id);
            return Err(error);
        }
        Ok(id)
    }

    fn remove(&mut self, id: Id) {
        self.by_use.remove(&mut self.routes, id);
        match self.routes.get(id) {
            Some(route) if route.lookup.is_some() => self.searching.remove(&mut self.routes, id),
            _ => self.found.remove(&mut self.routes, id),
        }
        if let Some(route) = self.routes.remove(id) {
            self.index.remove(route.address.0);
        }
    }

    /// Fails only for a shortage, which leaves an old path in use.
    fn search_if_due(&mut self, id: Id) -> Result {
        let route = self.routes.get_mut(id).ok_or(Error::NoMatch)?;
        let fresh = |(_, since): &(Path, Instant<_>)| since.elapsed().as_millis() < LIFETIME_MS;
        if route.lookup.is_some() || route.path.as_ref().is_some_and(fresh) {
            return Ok(());
        }
        if !may_search(self.searching.len(), route.failed)? {
            return Ok(());
        }
        match Lookup::start(&self.origin, route.address, self.event_mask.clone()) {
            Ok(lookup) => {
                route.lookup = Some(lookup);
                self.found.remove(&mut self.routes, id);
                self.searching.push(&mut self.routes, id);
            }
            Err(error) if error == ENOMEM => return Err(Error::NoMemory),
            Err(_) => route.path = None,
        }
        Ok(())
    }

    /// Takes the results of the look-ups that have ended.
    pub(crate) fn collect(&mut self) {
        let mut next = self.searching.first();
        while let Some(id) = next {
            next = self.searching.next(&mut self.routes, id);
            let Some(route) = must!(self.routes.get_mut(id)) else {
                continue;
            };
            match route
                .lookup
                .as_ref()
                .map(|lookup| lookup.poll(&self.origin, &self.pd))
            {
                Some(Poll::Pending) => {}
                Some(Poll::Ready(Ok(path))) => {
                    route.path = Some((path, Instant::now()));
                    (route.lookup, route.failed) = (None, false);
                    self.searching.remove(&mut self.routes, id);
                    self.found.push(&mut self.routes, id);
                }
                Some(Poll::Ready(Err(_))) | None => {
                    (route.path, route.lookup, route.failed) = (None, None, true);
                    route.waiting = RouteWaiters::default();
                    self.searching.remove(&mut self.routes, id);
                }
            }
        }
    }

    /// A peer whose look-up succeeded, and what waited for that.
    pub(crate) fn next_found(&mut self) -> Option<(Address, RouteWaiters)> {
        let id = self.found.pop(&mut self.routes)?;
        let route = self.routes.get_mut(id)?;
        Some((route.address, core::mem::take(&mut route.waiting)))
    }

    /// Drops every path, since the port's addresses may have changed.
    pub(crate) fn forget(&mut self) {
        let mut cursor = 0;
        while let Some(id) = self.routes.advance(&mut cursor) {
            if let Some(route) = self.routes.get_mut(id) {
                route.path = None;
            }
        }
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_routes)]
mod tests {
    use super::*;

    #[test]
    fn dead_peers_neither_fill_the_table_nor_count_as_a_shortage() {
        assert!(may_search(MAX_RETRIES - 1, true) == Ok(true));
        assert!(may_search(MAX_RETRIES, true) == Ok(false));
        assert!(may_search(MAX_LOOKUPS, true) == Ok(false));
        assert!(may_search(MAX_LOOKUPS - 1, false) == Ok(true));
        assert!(may_search(MAX_LOOKUPS, false) == Err(Error::NoResource));
    }
}
