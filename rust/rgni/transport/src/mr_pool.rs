// SPDX-License-Identifier: GPL-2.0

//! The MRs of a device. Each opens some bytes to a peer under a key that serves once.

use rgni_hal::{Hal, MappingId, MrId, PayloadOf};
use rgni_util::{
    add, must, sub, Error, Fault, Id, List, ListItem, ListNode, Platform, Result, Slab,
};

/// The most keys to payloads at a time. One peer needs two for each transfer that it may start.
const KEY_LIMIT: u32 = 1 << 14;
/// The most MRs that are asked for at once.
const GROWTH_LIMIT: u32 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum MrPhase {
    Free,
    Open,
    /// The peer has closed its key.
    Closed,
    /// Its key can no longer be closed by a QP, so it is destroyed once no work names it.
    Revoked,
    Destroying,
}

/// The payload that an MR is bound to.
#[derive(Clone, Copy)]
pub(crate) struct MrBinding {
    pub(crate) mapping: MappingId,
    pub(crate) peer: Id,
    pub(crate) operation: Id,
}

struct PooledMr {
    mr: MrId,
    phase: MrPhase,
    /// Unreported work that names it. The peer's answer can overtake the registration's report.
    work: u8,
    binding: Option<MrBinding>,
    list_node: ListNode,
}

impl ListItem for PooledMr {
    fn list_node(&mut self) -> &mut ListNode {
        &mut self.list_node
    }
}

/// A payload that no key opens any more.
pub(crate) type Unbound<H> = (MrBinding, PayloadOf<H>);

pub(crate) struct MrPool<H: Hal> {
    all: Slab<H::Platform, PooledMr>,
    /// The oldest goes first, as a key has only eight bits that change.
    free: List,
    creating: u32,
    /// The last that was asked for could not be made.
    exhausted: bool,
    revoked: u32,
    bound: u32,
}

impl<H: Hal> MrPool<H> {
    pub(crate) fn new() -> Self {
        Self {
            all: Slab::new(u32::MAX),
            free: List::default(),
            creating: 0,
            exhausted: false,
            revoked: 0,
            bound: 0,
        }
    }

    /// The keys to payloads.
    pub(crate) fn bound(&self) -> u32 {
        self.bound
    }

    pub(crate) fn has_revoked(&self) -> bool {
        self.revoked > 0
    }

    /// Whether somebody who found the pool empty only has to wait a moment.
    pub(crate) fn is_growing(&self) -> bool {
        self.creating > 0 && !self.exhausted
    }

    /// Keeps one key back for each other connection, so that peers that sit on theirs stop nobody.
    pub(crate) fn admit(&self, conns: u32, has_key: bool) -> Result {
        let common = KEY_LIMIT.saturating_sub(sub!(conns, 1)).max(KEY_LIMIT / 4);
        match self.bound {
            KEY_LIMIT.. => Err(Error::NoResource),
            bound if bound >= common && has_key => Err(Error::NotYet),
            _ => Ok(()),
        }
    }

    /// Takes a free MR, and has more made before they run out.
    pub(crate) fn take(&mut self, hal: &mut H) -> Result<(Id, MrId)> {
        if H::Platform::fault(Fault::RegionAlloc) {
            return Err(Error::NoResource);
        }
        let id = self.free.pop(&mut self.all);
        if self.free.is_empty() && self.creating == 0 {
            self.grow(hal);
        }
        let id = id.ok_or(Error::NoResource)?;
        let mr = must!(self.all.get_mut(id)).ok_or(Error::NoMatch)?;
        mr.phase = MrPhase::Open;
        Ok((id, mr.mr))
    }

    fn grow(&mut self, hal: &mut H) {
        let wanted = match self.exhausted {
            true => 1,
            false => (self.all.len() / 2).clamp(2, GROWTH_LIMIT),
        };
        if self.all.reserve(wanted).is_ok() {
            self.creating = (0..wanted).take_while(|_| hal.create_mr().is_ok()).count() as u32;
        }
    }

    pub(crate) fn created(&mut self, result: Result<MrId>) {
        (self.creating, self.exhausted) = (sub!(self.creating, 1), result.is_err());
        let Ok(mr) = result else {
            return;
        };
        let pooled = PooledMr {
            mr,
            phase: MrPhase::Free,
            work: 0,
            binding: None,
            list_node: ListNode::default(),
        };
        // `grow` reserved the slot.
        if let Ok(id) = must!(self.all.insert(pooled)) {
            self.free.push(&mut self.all, id);
        }
    }

    pub(crate) fn bind(&mut self, id: Id, binding: MrBinding) {
        if let Some(mr) = must!(self.all.get_mut(id)) {
            mr.binding = Some(binding);
            self.bound = add!(self.bound, 1);
        }
    }

    /// The MR, if its key is open.
    pub(crate) fn open_mr(&self, id: Id) -> Option<MrId> {
        let mr = must!(self.all.get(id))?;
        (mr.phase == MrPhase::Open).then_some(mr.mr)
    }

    pub(crate) fn closed_by_peer(&mut self, id: Id) {
        if let Some(mr) = must!(self.all.get_mut(id)) {
            mr.phase = MrPhase::Closed;
        }
    }

    /// Notes that work which names the MR was posted.
    pub(crate) fn posted(&mut self, id: Id) {
        if let Some(mr) = must!(self.all.get_mut(id)) {
            mr.work = add!(mr.work, 1);
        }
    }

    /// Notes that such work was reported.
    pub(crate) fn completed(&mut self, hal: &mut H, id: Id) {
        if let Some(mr) = must!(self.all.get_mut(id)) {
            mr.work = sub!(mr.work, 1);
            self.settle(hal, id);
        }
    }

    /// Frees an MR whose key is closed.
    pub(crate) fn release(&mut self, hal: &mut H, id: Id) -> Option<Unbound<H>> {
        let mr = must!(self.all.get_mut(id))?;
        mr.phase = MrPhase::Free;
        let binding = mr.binding.take();
        self.settle(hal, id);
        self.unmap(hal, binding?)
    }

    /// Closes a key without a QP. Its payload comes back from [`MrPool::destroyed`].
    pub(crate) fn revoke(&mut self, hal: &mut H, id: Id) {
        if let Some(mr) = must!(self.all.get_mut(id)) {
            mr.phase = MrPhase::Revoked;
            self.revoked = add!(self.revoked, 1);
            self.settle(hal, id);
        }
    }

    pub(crate) fn destroyed(&mut self, hal: &mut H, id: Id) -> Option<Unbound<H>> {
        let mr = must!(self.all.remove(id))?;
        self.revoked = sub!(self.revoked, 1);
        self.unmap(hal, mr.binding?)
    }

    fn unmap(&mut self, hal: &mut H, binding: MrBinding) -> Option<Unbound<H>> {
        self.bound = sub!(self.bound, 1);
        Some((binding, must!(hal.unmap(binding.mapping)).ok()?))
    }

    fn settle(&mut self, hal: &mut H, id: Id) {
        let Some(mr) = self.all.get_mut(id).filter(|mr| mr.work == 0) else {
            return;
        };
        match mr.phase {
            MrPhase::Free => self.free.push(&mut self.all, id),
            MrPhase::Revoked => {
                mr.phase = MrPhase::Destroying;
                // If the device refuses, the mapping cannot end either, so no page is exposed.
                let _ = must!(hal.destroy_mr(mr.mr, id.to_bits()));
            }
            MrPhase::Open | MrPhase::Closed | MrPhase::Destroying => {}
        }
    }
}
