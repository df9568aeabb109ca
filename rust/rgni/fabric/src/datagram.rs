// SPDX-License-Identifier: GPL-2.0

//! Datagrams: small, unreliable messages that need no endpoint.
//!
//! A post collects every datagram that matches it until it is cancelled or expires,
//! since the first answer may be a stale one. A directed post matches one peer, and
//! calls that peer again and again. A wildcard matches whatever no directed post does.

use crate::Domain;
use rgni_hal::{Datagram, Destination, Hal, DATAGRAM_SIZE};
use rgni_util::{
    must, Error, Fault, Id, Index, Instant, List, ListItem, ListNode, Platform, Result, Slab, Span,
    Timers,
};

/// Datagrams without a post that one probe skips, so that a flood cannot hold it.
const SKIP_LIMIT: usize = 512;

/// Names a datagram post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PostId(Id);

/// When a directed post sends again. Each pause is up to a quarter longer, at random.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    /// The first pause. Each later one is twice the last.
    pub first: Span,
    /// The longest pause.
    pub longest: Span,
    /// When the post expires.
    pub deadline: Instant,
}

/// News of a post, with the token that it was made with.
#[derive(Clone, Copy, Debug)]
pub enum PostEvent {
    /// A datagram matched. The post stays.
    Matched(u64, Datagram),
    /// The deadline passed. The post is gone.
    Expired(u64),
}

struct Call {
    to: Destination,
    retry: Retry,
    /// A send has failed, and nobody has asked since.
    failed: bool,
    len: usize,
    bytes: [u8; DATAGRAM_SIZE],
}

struct Post {
    token: u64,
    /// `None` for a wildcard.
    call: Option<Call>,
    list_node: ListNode,
}

impl ListItem for Post {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

pub(crate) struct Posts<P: Platform> {
    all: Slab<P, Post>,
    directed: Index<P>,
    wildcards: List,
    timers: Timers<P>,
    /// The last probe stopped before the queue was empty.
    cut_short: bool,
}

impl<P: Platform> Posts<P> {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            all: Slab::new(limit),
            directed: Index::default(),
            wildcards: List::default(),
            timers: Timers::default(),
            cut_short: false,
        }
    }

    pub(crate) fn len(&self) -> u32 {
        self.all.len()
    }

    fn insert(&mut self, token: u64, call: Option<Call>) -> Result<Id> {
        if P::fault(Fault::DatagramPost) {
            return Err(Error::NoResource);
        }
        let list_node = ListNode::default();
        Ok(self.all.insert(Post {
            token,
            call,
            list_node,
        })?)
    }

    fn remove(&mut self, id: Id) -> Option<u64> {
        self.wildcards.remove(&mut self.all, id);
        self.timers.remove(id);
        let post = self.all.remove(id)?;
        if let Some(call) = post.call {
            self.directed.remove(call.to.address.0);
        }
        Some(post.token)
    }

    fn matching(&self, datagram: &Datagram, local: Destination) -> Option<u64> {
        let answers = |post: &&Post| {
            datagram.to == local && post.call.as_ref().is_some_and(|c| c.to == datagram.from)
        };
        let directed = self.directed.get(datagram.from.address.0);
        let post = directed.and_then(|id| self.all.get(id)).filter(answers);
        Some(
            post.or_else(|| self.all.get(self.wildcards.first()?))?
                .token,
        )
    }

    /// Sends a directed post's datagram, and sets the time of the next.
    fn call(&mut self, hal: &mut impl Hal, id: Id, now: Instant) {
        let Some(call) = must!(self.all.get_mut(id).and_then(|post| post.call.as_mut())) else {
            return;
        };
        call.failed |= send(hal, call.to, call.bytes.get(..call.len).unwrap_or_default()).is_err();
        let pause = call
            .retry
            .first
            .min(call.retry.longest)
            .max(Span::millis(1));
        call.retry.first = pause.plus(pause);
        let jitter = P::random().checked_rem(pause.0 / 4).unwrap_or(0);
        let next = now.after(pause).after(Span(jitter));
        self.timers.set(id, next.min(call.retry.deadline));
    }
}

fn send<H: Hal>(hal: &mut H, to: Destination, payload: &[u8]) -> Result {
    if payload.len() > DATAGRAM_SIZE {
        return Err(Error::InvalidArgument);
    }
    if H::Platform::fault(Fault::DatagramSend) {
        return Ok(());
    }
    hal.send_datagram(to, payload)
}

impl<H: Hal> Domain<H> {
    /// Sends a datagram once.
    pub fn send_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        send(&mut self.hal, to, payload)
    }

    /// Sends a datagram once, unless that would take what other datagrams need.
    pub fn send_optional_datagram(&mut self, to: Destination, payload: &[u8]) -> Result {
        match H::Platform::fault(Fault::DatagramSend) {
            true => Ok(()),
            false => self.hal.send_optional_datagram(to, payload),
        }
    }

    /// Makes a directed post, and sends for the first time. There is one for each address.
    pub fn post_datagram(
        &mut self,
        to: Destination,
        payload: &[u8],
        retry: Retry,
        token: u64,
        now: Instant,
    ) -> Result<PostId> {
        let posts = &mut self.posts;
        if posts.directed.get(to.address.0).is_some() {
            return Err(Error::InvalidState);
        }
        let (len, mut bytes) = (payload.len(), [0; DATAGRAM_SIZE]);
        let room = bytes.get_mut(..len).ok_or(Error::InvalidArgument)?;
        room.copy_from_slice(payload);
        let call = Call {
            to,
            retry,
            failed: false,
            len,
            bytes,
        };
        let id = posts.insert(token, Some(call))?;
        let indexed = posts.directed.insert(to.address.0, id);
        if let Err(error) = indexed.and_then(|()| posts.timers.add(id)) {
            posts.remove(id);
            return Err(error);
        }
        posts.call(&mut self.hal, id, now);
        Ok(PostId(id))
    }

    /// Makes a wildcard post. Of several, the oldest matches.
    pub fn post_wildcard(&mut self, token: u64) -> Result<PostId> {
        let id = self.posts.insert(token, None)?;
        self.posts.wildcards.push(&mut self.posts.all, id);
        Ok(PostId(id))
    }

    /// Ends a post. `NoMatch` if it has ended already.
    pub fn cancel_datagram(&mut self, post: PostId) -> Result {
        self.posts.remove(post.0).map(drop).ok_or(Error::NoMatch)
    }

    /// Whether this node has failed to send the post's datagram since the last call. It is
    /// repeated all the same.
    pub fn take_send_failure(&mut self, post: PostId) -> bool {
        let post = self.posts.all.get_mut(post.0);
        let call = post.and_then(|post| post.call.as_mut());
        call.is_some_and(|call| core::mem::take(&mut call.failed))
    }

    /// Sends the retries that are due, and returns the next news of any post.
    pub fn probe_datagram(&mut self, now: Instant) -> Option<PostEvent> {
        let posts = &mut self.posts;
        while let Some(id) = posts.timers.expire(now) {
            let call = posts.all.get(id).and_then(|post| post.call.as_ref());
            if call.is_some_and(|call| call.retry.deadline <= now) {
                return posts.remove(id).map(PostEvent::Expired);
            }
            posts.call(&mut self.hal, id, now);
        }
        posts.cut_short = false;
        for _ in 0..SKIP_LIMIT {
            let datagram = self.hal.receive_datagram()?;
            let token = posts.matching(&datagram, self.config.local);
            if let Some(token) = token.filter(|_| !H::Platform::fault(Fault::DatagramReceive)) {
                return Some(PostEvent::Matched(token, datagram));
            }
        }
        posts.cut_short = true;
        None
    }

    /// When [`Domain::probe_datagram`] must run next, if no datagram arrives.
    pub fn next_deadline(&self) -> Instant {
        if self.posts.cut_short {
            return Instant(0);
        }
        self.posts.timers.next()
    }
}
