// SPDX-License-Identifier: GPL-2.0

//! A cache of paths to peers, with the MADs that wait to be sent on them.
//!
//! Users ask for paths and queue MADs, and never wait. The host takes out the look-ups and the
//! MADs that are due, and tells how they ended.

use crate::envelope::MadPacket;
use rgni_hal::{Address, Priority};
use rgni_util::{
    add, must, sub, Error, Id, Index, Instant, List, ListItem, ListNode, Platform, Result, Slab,
    Span,
};

/// The most peers in the cache. The least recently used one makes room.
pub const MAX_ROUTES: u32 = 16384;
/// The most look-ups. Each holds an `rdma_cm` id, and with it a port number.
pub const MAX_LOOKUPS: u32 = 1024;
/// Peers whose last look-up failed get only so many, so that dead ones do not keep out the rest.
pub const MAX_RETRY_LOOKUPS: u32 = MAX_LOOKUPS / 2;
/// MADs of low priority get only so many, since their addresses may be forged.
pub const MAX_LOW_LOOKUPS: u32 = MAX_LOOKUPS / 4;
/// The most MADs that wait. Those of low priority may fill half.
pub const MAX_MADS: u32 = 4096;
/// The most that wait for one peer whose path is known. Without a path only one waits.
pub const MAX_MADS_EACH: u32 = 16;
/// The first use after this time looks the path up again. A peer whose interface was replaced has
/// another MAC or GID, and cannot be answered until then.
pub const LIFETIME: Span = Span::secs(1);
/// How long a path is not looked up again after [`LookupEnd::NoRoute`]. The subnet administrator
/// is failing over, or has too many questions already.
pub const REPRIEVE: Span = Span::secs(10);
/// How long a path is not looked up after a MAD came that way. That outlasts a slow handshake.
pub const HEARD_LIFETIME: Span = Span::secs(10);

/// The kinds of list that a route can be in.
const BY_USE: u8 = 0;
const TO_SEARCH: u8 = 1;
const TO_SEND: u8 = 2;
const TO_REPORT: u8 = 3;

/// How a look-up ended.
#[derive(Clone, Copy, Debug)]
pub enum LookupEnd<T> {
    /// With this path.
    Found(T),
    /// The peer did not answer.
    NotFound,
    /// The peer did, but whoever knows the routes did not. An old path serves on.
    NoRoute,
    /// It could not start, as when the interface is down.
    NotStarted,
    /// This node lacked memory for it, which says nothing of an old path.
    NoMemory,
}

struct QueuedMad(MadPacket, Priority, ListNode);

impl ListItem for QueuedMad {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.2
    }
}

/// A route with MADs has a path and is in `to_send`, or is being searched.
struct Route<T> {
    address: Address,
    /// With the time at which it gets old.
    path: Option<(T, Instant)>,
    searching: bool,
    /// Its last look-up failed.
    failed: bool,
    mads: List,
    list_nodes: [ListNode; 4],
}

impl<T, const KIND: u8> ListItem<KIND> for Route<T> {
    fn list_node(&mut self) -> &mut ListNode {
        let [by_use, to_search, to_send, to_report] = &mut self.list_nodes;
        match KIND {
            BY_USE => by_use,
            TO_SEARCH => to_search,
            TO_SEND => to_send,
            _ => to_report,
        }
    }
}

/// The routes from one address, whose paths are of type `T`.
pub struct Routes<P: Platform, T> {
    routes: Slab<P, Route<T>>,
    index: Index<P>,
    mads: Slab<P, QueuedMad>,
    /// The least recently used comes first.
    by_use: List<BY_USE>,
    to_search: List<TO_SEARCH>,
    to_send: List<TO_SEND>,
    to_report: List<TO_REPORT>,
    /// The look-ups that the host has.
    running: u32,
}

impl<P: Platform, T> Default for Routes<P, T> {
    fn default() -> Self {
        Self {
            routes: Slab::new(MAX_ROUTES),
            index: Index::default(),
            mads: Slab::new(MAX_MADS),
            by_use: List::default(),
            to_search: List::default(),
            to_send: List::default(),
            to_report: List::default(),
            running: 0,
        }
    }
}

impl<P: Platform, T: Clone> Routes<P, T> {
    /// Asks for a look-up if the path is unknown or old. An old one serves meanwhile.
    ///
    /// Fails only for a shortage. Too many dead peers are none, though no look-up starts.
    pub fn path(&mut self, address: Address, now: Instant) -> Result<Option<T>> {
        self.refresh(address, now)?;
        Ok(self.peek(address))
    }

    /// The path, however old, if one is known.
    pub fn peek(&self, address: Address) -> Option<T> {
        let route = self.routes.get(self.index.get(address.0)?)?;
        Some(route.path.as_ref()?.0.clone())
    }

    /// Takes note of the path back to the sender of a MAD. True if it is the first path there.
    ///
    /// The sender's address may be forged. So a known path stays, and gets old unless it `agrees`.
    pub fn heard(
        &mut self,
        address: Address,
        path: T,
        agrees: impl FnOnce(&T, &T) -> bool,
        now: Instant,
    ) -> Result<bool> {
        let id = self.touch(address)?;
        let route = must!(self.routes.get_mut(id)).ok_or(Error::NoMatch)?;
        let fresh = now.after(HEARD_LIFETIME);
        if let Some((known, expiry)) = &mut route.path {
            *expiry = if agrees(known, &path) { fresh } else { now };
            return Ok(false);
        }
        (route.path, route.failed) = (Some((path, fresh)), false);
        if !route.mads.is_empty() {
            self.to_send.push(&mut self.routes, id);
        }
        Ok(true)
    }

    /// Queues a MAD, unless the same one waits already. It may push out an older one for its peer.
    ///
    /// One of low priority renews no path, and is dropped in silence if anything is short.
    pub fn send(&mut self, mad: &MadPacket, priority: Priority, now: Instant) -> Result {
        let address = mad.datagram.to.address;
        if priority == Priority::Normal {
            let id = self.refresh(address, now)?;
            return self.queue(id, mad, priority);
        }
        let has_path = |id: &Id| self.routes.get(*id).is_some_and(|it| it.path.is_some());
        let id = match self.index.get(address.0).filter(has_path) {
            _ if self.mads.len() >= MAX_MADS / 2 => None,
            None if self.lookups() < MAX_LOW_LOOKUPS => self.refresh(address, now).ok(),
            known => known,
        };
        let _ = id.map(|id| self.queue(id, mad, priority));
        Ok(())
    }

    /// Whether [`Routes::next_lookup`] or [`Routes::next_mad`] has anything.
    pub fn has_work(&self) -> bool {
        !self.to_search.is_empty() || !self.to_send.is_empty()
    }

    /// A peer to look up. The host then owes a call of [`Routes::lookup_ended`].
    pub fn next_lookup(&mut self) -> Option<Address> {
        let id = self.to_search.pop(&mut self.routes)?;
        let address = must!(self.routes.get(id))?.address;
        self.running = add!(self.running, 1);
        Some(address)
    }

    /// Takes the result of a look-up. Without a path, the peer's MADs are lost.
    pub fn lookup_ended(&mut self, address: Address, end: LookupEnd<T>, now: Instant) {
        self.running = sub!(self.running, 1);
        let id = self.index.get(address.0);
        let Some((id, route)) = id.and_then(|id| Some((id, self.routes.get_mut(id)?))) else {
            return;
        };
        let short = matches!(end, LookupEnd::NoMemory);
        route.searching = false;
        match end {
            LookupEnd::Found(path) => {
                (route.path, route.failed) = (Some((path, now.after(LIFETIME))), false);
            }
            LookupEnd::NotFound => (route.path, route.failed) = (None, true),
            LookupEnd::NoRoute => match &mut route.path {
                Some((_, expiry)) => *expiry = now.after(REPRIEVE),
                None => route.failed = true,
            },
            LookupEnd::NotStarted => route.path = None,
            LookupEnd::NoMemory => {}
        }
        if route.path.is_none() {
            if self.trim(id, 0) && short {
                self.to_report.push(&mut self.routes, id);
            }
        } else if !route.mads.is_empty() {
            self.to_send.push(&mut self.routes, id);
        }
    }

    /// A MAD to send, with its path. Peers take turns.
    pub fn next_mad(&mut self) -> Option<(MadPacket, Priority, T)> {
        let id = self.to_send.pop(&mut self.routes)?;
        let route = must!(self.routes.get_mut(id))?;
        let oldest = must!(route.mads.pop(&mut self.mads))?;
        let QueuedMad(mad, priority, _) = must!(self.mads.remove(oldest))?;
        let path = must!(route.path.as_ref())?.0.clone();
        if !route.mads.is_empty() {
            self.to_send.push(&mut self.routes, id);
        }
        Some((mad, priority, path))
    }

    /// Notes that this node lacked something to send a MAD of normal priority.
    pub fn fell_short(&mut self, address: Address) {
        if let Some(id) = self.index.get(address.0) {
            self.to_report.push(&mut self.routes, id);
        }
    }

    /// Whether [`Routes::next_shortage`] has anything.
    pub fn has_shortage(&self) -> bool {
        !self.to_report.is_empty()
    }

    /// A peer for which that has happened.
    pub fn next_shortage(&mut self) -> Option<Address> {
        let id = self.to_report.pop(&mut self.routes)?;
        Some(must!(self.routes.get(id))?.address)
    }

    /// Drops every path, since the port's addresses may have changed.
    pub fn forget(&mut self, now: Instant) {
        let mut cursor = 0;
        while let Some(id) = self.routes.advance(&mut cursor) {
            let Some(route) = self.routes.get_mut(id) else {
                continue;
            };
            route.path = None;
            if !route.mads.is_empty() {
                self.to_send.remove(&mut self.routes, id);
                let searching = self.search_if_due(id, now) == Ok(true);
                self.trim(id, searching.into());
            }
        }
    }

    fn lookups(&self) -> u32 {
        add!(self.running, self.to_search.len())
    }

    fn refresh(&mut self, address: Address, now: Instant) -> Result<Id> {
        let id = self.touch(address)?;
        self.search_if_due(id, now).and(Ok(id))
    }

    /// Finds or adds a route, and makes it the most recently used.
    fn touch(&mut self, address: Address) -> Result<Id> {
        let id = match self.index.get(address.0) {
            Some(id) => id,
            None => self.insert(address)?,
        };
        self.by_use.remove(&mut self.routes, id);
        self.by_use.push(&mut self.routes, id);
        Ok(id)
    }

    /// Returns whether the route is being searched. Only a peer that has no path and has not
    /// failed can be wronged by the limit.
    fn search_if_due(&mut self, id: Id, now: Instant) -> Result<bool> {
        let lookups = self.lookups();
        let route = must!(self.routes.get_mut(id)).ok_or(Error::NoMatch)?;
        if route.searching || route.path.as_ref().is_some_and(|it| now < it.1) {
            return Ok(route.searching);
        }
        if lookups >= MAX_LOOKUPS || (route.failed && lookups >= MAX_RETRY_LOOKUPS) {
            let excused = route.failed || route.path.is_some();
            return excused.then_some(false).ok_or(Error::NoResource);
        }
        route.searching = true;
        self.to_search.push(&mut self.routes, id);
        Ok(true)
    }

    fn insert(&mut self, address: Address) -> Result<Id> {
        if let (MAX_ROUTES, Some(oldest)) = (self.routes.len(), self.by_use.first()) {
            self.trim(oldest, 0);
            self.by_use.remove(&mut self.routes, oldest);
            self.to_search.remove(&mut self.routes, oldest);
            self.to_report.remove(&mut self.routes, oldest);
            if let Some(route) = self.routes.remove(oldest) {
                self.index.remove(route.address.0);
            }
        }
        let id = self.routes.insert(Route {
            address,
            path: None,
            searching: false,
            failed: false,
            mads: List::default(),
            list_nodes: Default::default(),
        })?;
        if let Err(error) = self.index.insert(address.0, id) {
            self.routes.remove(id);
            return Err(error);
        }
        Ok(id)
    }

    fn queue(&mut self, id: Id, mad: &MadPacket, priority: Priority) -> Result {
        let route = must!(self.routes.get_mut(id)).ok_or(Error::NoMatch)?;
        let room = match (&route.path, route.searching) {
            (Some(_), _) => MAX_MADS_EACH,
            (None, true) => 1,
            (None, false) => return Ok(()),
        };
        let (mut next, mut pushes_out_normal) = (route.mads.first(), false);
        while let Some(waiting) = next {
            let QueuedMad(other, urgency, _) =
                must!(self.mads.get_mut(waiting)).ok_or(Error::NoMatch)?;
            if other == mad {
                if priority == Priority::Normal {
                    *urgency = priority;
                }
                return Ok(());
            }
            pushes_out_normal |= next == route.mads.first() && *urgency == Priority::Normal;
            next = route.mads.next(&mut self.mads, waiting);
        }
        if route.mads.len() >= room && pushes_out_normal && priority == Priority::Low {
            return Ok(());
        }
        let queued = (self.mads).insert(QueuedMad(*mad, priority, ListNode::default()))?;
        route.mads.push(&mut self.mads, queued);
        if route.path.is_some() {
            self.to_send.push(&mut self.routes, id);
        }
        self.trim(id, room);
        Ok(())
    }

    /// Keeps the latest `keep` of a route's MADs. True if one of normal priority was dropped.
    fn trim(&mut self, id: Id, keep: u32) -> bool {
        let mut normal = false;
        if let Some(route) = must!(self.routes.get_mut(id)) {
            for _ in keep..route.mads.len() {
                let oldest = route.mads.pop(&mut self.mads);
                let dropped = oldest.and_then(|it| self.mads.remove(it));
                normal |= dropped.is_some_and(|it| it.1 == Priority::Normal);
            }
        }
        if keep == 0 {
            self.to_send.remove(&mut self.routes, id);
        }
        normal
    }
}
