// SPDX-License-Identifier: GPL-2.0

//! Mappings and regions, and the rules that keep them while the device can reach them.

use crate::{
    chain::{Chain, Grant},
    device::{most, Pd},
    dma::{MappedPages, Range, ScatterList},
    error::engine_error,
    mr::{key_index, Mr},
    platform::{quiet, Kernel, Payload, Plain, Table},
    words::MappedWords,
};
use kernel::{
    alloc::KVVec,
    sync::{atomic::Atomic, Arc},
};
use rgni_hal::{Direction, MappingId, QueuePairId, Rdma, RegionId, Remote};
use rgni_util::{must, sub, Error, Index, Rejected, Result};

const MAX_MAPPINGS: u32 = 1 << 18;
const MAX_REGIONS: u32 = 1 << 18;
const MAX_IDLE_LISTS: usize = 1024;

struct Mapping<T> {
    pages: MappedPages<T>,
    /// Unreported reads and writes, and bound regions.
    users: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Registration {
    NotPosted,
    Running(QueuePairId),
    Ended,
}

struct Binding {
    /// `None` for the words.
    mapping: Option<MappingId>,
    registration: Registration,
}

/// # Invariants
///
/// Without a binding the key is closed, and no posted work can open it.
struct Region {
    mr: Mr,
    binding: Option<Binding>,
    /// Unfinished work that names the region.
    work: u32,
}

/// Work on memory that has been checked, and counts as a user of that memory.
pub(super) enum Access {
    Rdma(Rdma, Direction),
    Register(RegionId, u32, Grant),
    Invalidate(RegionId, u32),
}

pub(super) struct Memory<T> {
    // Dropped first, so that no key is open when the mappings end.
    regions: Table<Region>,
    mappings: Table<Mapping<T>>,
    words: Option<MappedWords>,
    by_key: Index<Kernel<Plain>>,
    idle_lists: KVVec<ScatterList>,
    pd: Arc<Pd>,
}

impl<T> Memory<T> {
    pub(super) fn new(pd: Arc<Pd>, words: Option<MappedWords>) -> Self {
        let max_regions = most(pd.device().attributes().max_mr);
        Self {
            regions: Table::new(MAX_REGIONS.min(max_regions)),
            mappings: Table::new(MAX_MAPPINGS),
            words,
            by_key: Index::default(),
            idle_lists: KVVec::new(),
            pd,
        }
    }

    pub(super) fn map(
        &mut self,
        Payload(lent): Payload<T>,
        range: Range,
        direction: Direction,
    ) -> Result<MappingId, Rejected<Payload<T>>> {
        let mut list = self.idle_lists.pop().unwrap_or_default();
        let pages = match MappedPages::new(&self.pd, lent, range, direction, &mut list) {
            Ok(pages) => pages,
            Err(Rejected(error, lent)) => {
                self.keep(list);
                return Err(Rejected(error, Payload(lent)));
            }
        };
        let mapping = Mapping { pages, users: 0 };
        match self.mappings.insert(mapping) {
            Ok(id) => Ok(MappingId(id)),
            Err(Rejected(error, mapping)) => Err(Rejected(error, self.end(mapping))),
        }
    }

    fn keep(&mut self, list: ScatterList) {
        if self.idle_lists.len() < MAX_IDLE_LISTS {
            // A list that cannot be kept is freed.
            let _ = self.idle_lists.push(list, quiet());
        }
    }

    fn end(&mut self, mapping: Mapping<T>) -> Payload<T> {
        let (lent, list) = mapping.pages.unmap();
        self.keep(list);
        Payload(lent)
    }

    pub(super) fn segment_len(&self, mapping: MappingId, segment: u32) -> Option<u32> {
        let pages = &self.mappings.get(mapping.0)?.pages;
        Some(pages.segments(segment, 1)?.next()?.len())
    }

    pub(super) fn unmap(&mut self, id: MappingId) -> Result<Payload<T>> {
        if self.mappings.get(id.0).ok_or(Error::NoMatch)?.users != 0 {
            return Err(Error::InvalidState);
        }
        let mapping = self.mappings.remove(id.0).ok_or(Error::NoMatch)?;
        Ok(self.end(mapping))
    }

    fn release(&mut self, mapping: Option<MappingId>) {
        if let Some(mapping) = mapping.and_then(|id| must!(self.mappings.get_mut(id.0))) {
            mapping.users = sub!(mapping.users, 1);
        }
    }

    pub(super) fn create_region(&mut self, pages: u32) -> Result<RegionId> {
        self.regions.reserve(1)?;
        let mr = Mr::new(&self.pd, pages).map_err(engine_error)?;
        let index = key_index(mr.key());
        let id = self.regions.insert(Region {
            mr,
            binding: None,
            work: 0,
        })?;
        if let Err(error) = self.by_key.insert(index, id) {
            self.regions.remove(id);
            return Err(error);
        }
        Ok(RegionId(id))
    }

    pub(super) fn bind(&mut self, region: RegionId, id: MappingId) -> Result<Remote> {
        let region = self.regions.get_mut(region.0).ok_or(Error::NoMatch)?;
        let mapping = self.mappings.get_mut(id.0).ok_or(Error::NoMatch)?;
        if region.binding.is_some() {
            return Err(Error::InvalidState);
        }
        // SAFETY: The key is closed by the invariant, and both belong to our domain.
        let remote = unsafe { region.mr.bind(mapping.pages.entries(), mapping.pages.len()) };
        let remote = remote.ok_or(Error::InvalidArgument)?;
        mapping.users += 1;
        region.binding = Some(Binding {
            mapping: Some(id),
            registration: Registration::NotPosted,
        });
        Ok(remote)
    }

    pub(super) fn words(&self) -> &[Atomic<u64>] {
        self.words.as_ref().map_or(&[], MappedWords::all)
    }

    pub(super) fn bind_words(&mut self, region: RegionId) -> Result<Remote> {
        let region = self.regions.get_mut(region.0).ok_or(Error::NoMatch)?;
        let words = self.words.as_ref().filter(|_| region.binding.is_none());
        let words = words.ok_or(Error::InvalidState)?;
        // SAFETY: The key is closed by the invariant, and both belong to our domain.
        let remote = unsafe {
            region
                .mr
                .bind(words.entries(), size_of_val(words.all()) as u32)
        };
        let remote = remote.ok_or(Error::InvalidArgument)?;
        region.binding = Some(Binding {
            mapping: None,
            registration: Registration::NotPosted,
        });
        Ok(remote)
    }

    pub(super) fn destroy_region(&mut self, id: RegionId) -> Result {
        if self.regions.get(id.0).ok_or(Error::NoMatch)?.work != 0 {
            return Err(Error::InvalidState);
        }
        let Region { mr, binding, .. } = self.regions.remove(id.0).ok_or(Error::NoMatch)?;
        self.by_key.remove(key_index(mr.key()));
        drop(mr);
        if let Some(binding) = binding {
            self.release(binding.mapping);
        }
        Ok(())
    }

    /// Unbinds the region whose current key the device has closed.
    pub(super) fn closed(&mut self, key: u32) -> Option<RegionId> {
        let id = self.by_key.get(key_index(key))?;
        let region = self.regions.get_mut(id).filter(|r| r.mr.key() == key)?;
        if region.binding.as_ref()?.registration == Registration::NotPosted {
            return None;
        }
        let binding = region.binding.take()?;
        self.release(binding.mapping);
        Some(RegionId(id))
    }

    pub(super) fn begin_rdma(
        &mut self,
        rdma: Rdma,
        direction: Direction,
        most: u32,
    ) -> Result<Access> {
        let mapping = self
            .mappings
            .get_mut(rdma.mapping.0)
            .ok_or(Error::NoMatch)?;
        if mapping.pages.direction() != direction
            || !(1..=most).contains(&rdma.count)
            || mapping.pages.segments(rdma.first, rdma.count).is_none()
        {
            return Err(Error::InvalidArgument);
        }
        mapping.users += 1;
        Ok(Access::Rdma(rdma, direction))
    }

    /// A binding is registered once, so that nothing opens its key after an invalidation.
    pub(super) fn begin_register(&mut self, id: RegionId, on: QueuePairId) -> Result<Access> {
        let region = self.regions.get_mut(id.0).ok_or(Error::NoMatch)?;
        let binding = region.binding.as_mut().ok_or(Error::InvalidState)?;
        let grant = match binding.mapping.map(|id| self.mappings.get(id.0)) {
            Some(mapping) => Grant::Bytes(mapping.ok_or(Error::NoMatch)?.pages.direction()),
            None => Grant::Atomics,
        };
        if binding.registration != Registration::NotPosted {
            return Err(Error::InvalidState);
        }
        binding.registration = Registration::Running(on);
        region.work += 1;
        Ok(Access::Register(id, region.mr.key(), grant))
    }

    /// An invalidation must surely run after the registration, for the same reason.
    pub(super) fn begin_invalidate(&mut self, id: RegionId, on: QueuePairId) -> Result<Access> {
        let region = self.regions.get_mut(id.0).ok_or(Error::NoMatch)?;
        let registration = region
            .binding
            .as_ref()
            .ok_or(Error::InvalidState)?
            .registration;
        if registration != Registration::Ended && registration != Registration::Running(on) {
            return Err(Error::InvalidState);
        }
        region.work += 1;
        Ok(Access::Invalidate(id, region.mr.key()))
    }

    pub(super) fn add_to(&self, chain: &mut Chain, id: u64, access: &Access) -> Option<()> {
        match *access {
            Access::Rdma(rdma, direction) => {
                let pages = &self.mappings.get(rdma.mapping.0)?.pages;
                chain.rdma(
                    id,
                    direction,
                    pages.segments(rdma.first, rdma.count)?,
                    rdma.remote,
                )
            }
            Access::Register(region, key, grant) => {
                let region = self.regions.get(region.0)?;
                let current = region.binding.is_some() && region.mr.key() == key;
                let mr = current.then_some(&region.mr)?;
                if self.pd.device().fences_registrations() {
                    chain.invalidate(id, mr.last_key()).ok()?;
                }
                chain.register(id, mr, key, grant)
            }
            Access::Invalidate(_, key) => chain.invalidate(id, key),
        }
        .ok()
    }

    /// The device is done with the work.
    pub(super) fn finished(&mut self, access: &Access) {
        let (Access::Register(id, key, _) | Access::Invalidate(id, key)) = *access else {
            return;
        };
        let Some(region) = must!(self.regions.get_mut(id.0)) else {
            return;
        };
        region.work = sub!(region.work, 1);
        if let Some(binding) = region.binding.as_mut().filter(|_| region.mr.key() == key) {
            binding.registration = Registration::Ended;
        }
    }

    /// The caller is told of the work's end.
    pub(super) fn reported(&mut self, access: Access, succeeded: bool) {
        match access {
            Access::Rdma(rdma, _) => self.release(Some(rdma.mapping)),
            Access::Invalidate(_, key) if succeeded => drop(self.closed(key)),
            Access::Invalidate(..) | Access::Register(..) => {}
        }
    }
}
