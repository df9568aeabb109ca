// SPDX-License-Identifier: GPL-2.0

//! Queues threaded through the values of a [`Slab`], so that queueing cannot fail.

use crate::{add, must, sub, Id, Platform, Slab};

/// A value's place in a [`List`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ListNode {
    previous: Option<Id>,
    next: Option<Id>,
    listed: bool,
}

/// A value that can be in one list of kind `KIND` at a time.
pub trait ListItem<const KIND: u8 = 0> {
    /// Its place in that list.
    fn list_node(&mut self) -> &mut ListNode;
}

/// A doubly linked queue. Take a value off its lists before it leaves its slab.
#[derive(Debug, Default)]
pub struct List<const KIND: u8 = 0> {
    first: Option<Id>,
    last: Option<Id>,
    len: u32,
}

impl<const KIND: u8> List<KIND> {
    /// The number of values.
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The oldest value.
    pub fn first(&self) -> Option<Id> {
        self.first
    }

    /// The value behind `id`.
    pub fn next<P: Platform, T: ListItem<KIND>>(
        &self,
        slab: &mut Slab<P, T>,
        id: Id,
    ) -> Option<Id> {
        slab.get_mut(id)?.list_node().next
    }

    /// Appends `id`, unless it is in a list of this kind already.
    pub fn push<P: Platform, T: ListItem<KIND>>(&mut self, slab: &mut Slab<P, T>, id: Id) {
        let list_node = must!(slab.get_mut(id)).map(T::list_node);
        let Some(list_node) = list_node.filter(|list_node| !list_node.listed) else {
            return;
        };
        *list_node = ListNode {
            previous: self.last,
            next: None,
            listed: true,
        };
        match self
            .last
            .replace(id)
            .and_then(|last| must!(slab.get_mut(last)))
        {
            Some(last) => last.list_node().next = Some(id),
            None => self.first = Some(id),
        }
        self.len = add!(self.len, 1);
    }

    /// Takes out `id`, which is in this list or in none of its kind.
    pub fn remove<P: Platform, T: ListItem<KIND>>(&mut self, slab: &mut Slab<P, T>, id: Id) {
        let Some(list_node) = slab
            .get_mut(id)
            .map(T::list_node)
            .filter(|list_node| list_node.listed)
        else {
            return;
        };
        let ListNode { previous, next, .. } = core::mem::take(list_node);
        match previous.and_then(|previous| must!(slab.get_mut(previous))) {
            Some(previous) => previous.list_node().next = next,
            None => self.first = next,
        }
        match next.and_then(|next| must!(slab.get_mut(next))) {
            Some(next) => next.list_node().previous = previous,
            None => self.last = previous,
        }
        self.len = sub!(self.len, 1);
    }

    /// Takes out the oldest value.
    pub fn pop<P: Platform, T: ListItem<KIND>>(&mut self, slab: &mut Slab<P, T>) -> Option<Id> {
        let first = self.first?;
        must!(slab.get(first))?;
        self.remove(slab, first);
        Some(first)
    }
}
