// SPDX-License-Identifier: GPL-2.0

//! Mappings and MRs, and the rules that keep them while the device can reach them.

use crate::{
    chain::{Chain, Grant},
    device::{most, Pd},
    dma::{DmaRange, MappedPages, ScatterList},
    error::engine_error,
    mr::{key_index, Mr},
    platform::{quiet, ClientPayload, Kernel, Plain, Table},
    words::MappedWords,
};
use kernel::{
    alloc::KVVec,
    sync::{atomic::Atomic, Arc},
};
use rgni_hal::{Direction, MappingId, MrId, QpId, Rdma, Remote};
use rgni_util::{must, sub, Error, Index, Result, Unaccepted};

const MAX_MAPPINGS: u32 = 1 << 18;
const MAX_MRS: u32 = 1 << 18;
const MAX_IDLE_LISTS: usize = 1024;

struct Mapping<T> {
    pages: MappedPages<T>,
    /// Unreported reads and writes, and bound MRs.
    users: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MrState {
    NotPosted,
    Running(QpId),
    Ended,
}

struct Binding {
    /// `None` for the words.
    mapping: Option<MappingId>,
    registration: MrState,
}

/// # Invariants
///
/// Without a binding the key is closed, and no posted work can open it.
struct MrSlot {
    mr: Mr,
    binding: Option<Binding>,
    /// Unfinished work that names the MR.
    work: u32,
}

/// Work on memory that has been checked, and counts as a user of that memory.
pub(super) enum MemoryWork {
    Rdma(Rdma, Direction),
    Register(MrId, u32, Grant),
    Invalidate(MrId, u32),
}

pub(super) struct Memory<T> {
    // Dropped first, so that no key is open when the mappings end.
    mrs: Table<MrSlot>,
    mappings: Table<Mapping<T>>,
    words: Option<MappedWords>,
    by_key: Index<Kernel<Plain>>,
    idle_lists: KVVec<ScatterList>,
    pd: Arc<Pd>,
}

impl<T> Memory<T> {
    pub(super) fn new(pd: Arc<Pd>, words: Option<MappedWords>) -> Self {
        let max_mrs = most(pd.device().attributes().max_mr);
        Self {
            mrs: Table::new(MAX_MRS.min(max_mrs)),
            mappings: Table::new(MAX_MAPPINGS),
            words,
            by_key: Index::default(),
            idle_lists: KVVec::new(),
            pd,
        }
    }

    pub(super) fn map(
        &mut self,
        ClientPayload(lent): ClientPayload<T>,
        range: DmaRange,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<ClientPayload<T>>> {
        let mut list = self.idle_lists.pop().unwrap_or_default();
        let pages = match MappedPages::new(&self.pd, lent, range, direction, &mut list) {
            Ok(pages) => pages,
            Err(Unaccepted(error, lent)) => {
                self.keep(list);
                return Err(Unaccepted(error, ClientPayload(lent)));
            }
        };
        let mapping = Mapping { pages, users: 0 };
        match self.mappings.insert(mapping) {
            Ok(id) => Ok(MappingId(id)),
            Err(Unaccepted(error, mapping)) => Err(Unaccepted(error, self.end(mapping))),
        }
    }

    fn keep(&mut self, list: ScatterList) {
        if self.idle_lists.len() < MAX_IDLE_LISTS {
            // A list that cannot be kept is freed.
            let _ = self.idle_lists.push(list, quiet());
        }
    }

    fn end(&mut self, mapping: Mapping<T>) -> ClientPayload<T> {
        let (lent, list) = mapping.pages.unmap();
        self.keep(list);
        ClientPayload(lent)
    }

    pub(super) fn sge_len(&self, mapping: MappingId, sge: u32) -> Option<u32> {
        let pages = &self.mappings.get(mapping.0)?.pages;
        Some(pages.sges(sge, 1)?.next()?.len())
    }

    pub(super) fn unmap(&mut self, id: MappingId) -> Result<ClientPayload<T>> {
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

    pub(super) fn create_mr(&mut self, pages: u32) -> Result<MrId> {
        self.mrs.reserve(1)?;
        let mr = Mr::new(&self.pd, pages).map_err(engine_error)?;
        let index = key_index(mr.key());
        let id = self.mrs.insert(MrSlot {
            mr,
            binding: None,
            work: 0,
        })?;
        if let Err(error) = self.by_key.insert(index, id) {
            self.mrs.remove(id);
            return Err(error);
        }
        Ok(MrId(id))
    }

    pub(super) fn bind(&mut self, mr_id: MrId, id: MappingId) -> Result<Remote> {
        let mr_id = self.mrs.get_mut(mr_id.0).ok_or(Error::NoMatch)?;
        let mapping = self.mappings.get_mut(id.0).ok_or(Error::NoMatch)?;
        if mr_id.binding.is_some() {
            return Err(Error::InvalidState);
        }
        // SAFETY: The key is closed by the invariant, and both belong to our PD.
        let remote = unsafe { mr_id.mr.bind(mapping.pages.entries(), mapping.pages.len()) };
        let remote = remote.ok_or(Error::InvalidArgument)?;
        mapping.users += 1;
        mr_id.binding = Some(Binding {
            mapping: Some(id),
            registration: MrState::NotPosted,
        });
        Ok(remote)
    }

    pub(super) fn words(&self) -> &[Atomic<u64>] {
        self.words.as_ref().map_or(&[], MappedWords::all)
    }

    pub(super) fn bind_words(&mut self, mr_id: MrId) -> Result<Remote> {
        let mr_id = self.mrs.get_mut(mr_id.0).ok_or(Error::NoMatch)?;
        let words = self.words.as_ref().filter(|_| mr_id.binding.is_none());
        let words = words.ok_or(Error::InvalidState)?;
        // SAFETY: The key is closed by the invariant, and both belong to our PD.
        let remote = unsafe {
            mr_id
                .mr
                .bind(words.entries(), size_of_val(words.all()) as u32)
        };
        let remote = remote.ok_or(Error::InvalidArgument)?;
        mr_id.binding = Some(Binding {
            mapping: None,
            registration: MrState::NotPosted,
        });
        Ok(remote)
    }

    pub(super) fn destroy_mr(&mut self, id: MrId) -> Result {
        if self.mrs.get(id.0).ok_or(Error::NoMatch)?.work != 0 {
            return Err(Error::InvalidState);
        }
        let MrSlot { mr, binding, .. } = self.mrs.remove(id.0).ok_or(Error::NoMatch)?;
        self.by_key.remove(key_index(mr.key()));
        drop(mr);
        if let Some(binding) = binding {
            self.release(binding.mapping);
        }
        Ok(())
    }

    /// Unbinds the MR whose current key the device has closed.
    pub(super) fn closed(&mut self, key: u32) -> Option<MrId> {
        let id = self.by_key.get(key_index(key))?;
        let mr_id = self.mrs.get_mut(id).filter(|r| r.mr.key() == key)?;
        if mr_id.binding.as_ref()?.registration == MrState::NotPosted {
            return None;
        }
        let binding = mr_id.binding.take()?;
        self.release(binding.mapping);
        Some(MrId(id))
    }

    pub(super) fn begin_rdma(
        &mut self,
        rdma: Rdma,
        direction: Direction,
        most: u32,
    ) -> Result<MemoryWork> {
        let mapping = self
            .mappings
            .get_mut(rdma.mapping.0)
            .ok_or(Error::NoMatch)?;
        if mapping.pages.direction() != direction
            || !(1..=most).contains(&rdma.count)
            || mapping.pages.sges(rdma.first, rdma.count).is_none()
        {
            return Err(Error::InvalidArgument);
        }
        mapping.users += 1;
        Ok(MemoryWork::Rdma(rdma, direction))
    }

    /// A binding is registered once, so that nothing opens its key after an invalidation.
    pub(super) fn begin_register(&mut self, id: MrId, on: QpId) -> Result<MemoryWork> {
        let mr_id = self.mrs.get_mut(id.0).ok_or(Error::NoMatch)?;
        let binding = mr_id.binding.as_mut().ok_or(Error::InvalidState)?;
        let grant = match binding.mapping.map(|id| self.mappings.get(id.0)) {
            Some(mapping) => Grant::Bytes(mapping.ok_or(Error::NoMatch)?.pages.direction()),
            None => Grant::Atomics,
        };
        if binding.registration != MrState::NotPosted {
            return Err(Error::InvalidState);
        }
        binding.registration = MrState::Running(on);
        mr_id.work += 1;
        Ok(MemoryWork::Register(id, mr_id.mr.key(), grant))
    }

    /// An invalidation must surely run after the registration, for the same reason.
    pub(super) fn begin_invalidate(&mut self, id: MrId, on: QpId) -> Result<MemoryWork> {
        let mr_id = self.mrs.get_mut(id.0).ok_or(Error::NoMatch)?;
        let registration = mr_id
            .binding
            .as_ref()
            .ok_or(Error::InvalidState)?
            .registration;
        if registration != MrState::Ended && registration != MrState::Running(on) {
            return Err(Error::InvalidState);
        }
        mr_id.work += 1;
        Ok(MemoryWork::Invalidate(id, mr_id.mr.key()))
    }

    pub(super) fn add_to(&self, chain: &mut Chain, id: u64, access: &MemoryWork) -> Option<()> {
        match *access {
            MemoryWork::Rdma(rdma, direction) => {
                let pages = &self.mappings.get(rdma.mapping.0)?.pages;
                chain.rdma(
                    id,
                    direction,
                    pages.sges(rdma.first, rdma.count)?,
                    rdma.remote,
                )
            }
            MemoryWork::Register(mr_id, key, grant) => {
                let mr_id = self.mrs.get(mr_id.0)?;
                let current = mr_id.binding.is_some() && mr_id.mr.key() == key;
                let mr = current.then_some(&mr_id.mr)?;
                if self.pd.device().fences_registrations() {
                    chain.invalidate(id, mr.last_key()).ok()?;
                }
                chain.register(id, mr, key, grant)
            }
            MemoryWork::Invalidate(_, key) => chain.invalidate(id, key),
        }
        .ok()
    }

    /// The device is done with the work.
    pub(super) fn finished(&mut self, access: &MemoryWork) {
        let (MemoryWork::Register(id, key, _) | MemoryWork::Invalidate(id, key)) = *access else {
            return;
        };
        let Some(mr_id) = must!(self.mrs.get_mut(id.0)) else {
            return;
        };
        mr_id.work = sub!(mr_id.work, 1);
        if let Some(binding) = mr_id.binding.as_mut().filter(|_| mr_id.mr.key() == key) {
            binding.registration = MrState::Ended;
        }
    }

    /// The caller is told of the work's end.
    pub(super) fn reported(&mut self, access: MemoryWork, succeeded: bool) {
        match access {
            MemoryWork::Rdma(rdma, _) => self.release(Some(rdma.mapping)),
            MemoryWork::Invalidate(_, key) if succeeded => drop(self.closed(key)),
            MemoryWork::Invalidate(..) | MemoryWork::Register(..) => {}
        }
    }
}
