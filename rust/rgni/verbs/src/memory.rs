// SPDX-License-Identifier: GPL-2.0

//! The tables of mappings and MRs.

use crate::{
    commands::{CommandBox, CommandJob, SlowCommands, SlowVerb},
    error::{engine_error, work_error},
    platform::{ClientPayload, Kernel, Plain, Table},
    reserve::{NodeReserve, ReserveShare},
};
use kernel::{alloc::KVVec, prelude::pr_warn, sync::Arc};
use rgni_base::limited;
use rgni_hal::{Direction, MappingId, MrId, Remote};
use rgni_ib::{
    quiet, Device, DmaBuffer, DmaDirection, Invalidation, MapError, Mr, RemoteAddr, SgTable, Wc,
};
use rgni_util::{must, Error, Index, Result, Unaccepted};

const MAX_MAPPINGS: u32 = 1 << 18;
const MAX_MRS: u32 = 1 << 18;
const MAX_IDLE_TABLES: usize = 1024;

pub(crate) struct Mappings<T> {
    pub(crate) mapped: Table<SgTable<T>>,
    /// They are kept, so that steady traffic allocates nothing.
    idle: KVVec<SgTable<T>>,
    reserve: Option<ReserveShare>,
    device: Arc<Device>,
}

impl<T: Send + 'static> Mappings<T> {
    pub(crate) fn new(
        device: Arc<Device>,
        reserve: &Arc<NodeReserve>,
    ) -> kernel::error::Result<Self> {
        Ok(Self {
            mapped: Table::new(MAX_MAPPINGS),
            idle: KVVec::new(),
            reserve: ReserveShare::new(reserve, &device)?,
            device,
        })
    }

    pub(crate) fn hold_reserve(&self) -> Result {
        let held = self.reserve.as_ref().map_or(Ok(()), ReserveShare::hold);
        held.map_err(engine_error)
    }

    /// Maps a new receive buffer. It stays mapped, so it must not take the reserve's room.
    #[cold]
    pub(crate) fn map_receive(&mut self, buffer: &mut DmaBuffer) -> Result {
        self.hold_reserve()?;
        let mapped = buffer.map_for_receiving(&self.device).map_err(work_error);
        mapped.inspect_err(|&error| self.make_room(error))
    }

    /// See [`rgni_hal::Hal::bindable_len`].
    pub(crate) fn bindable_len(&mut self, id: MappingId, pages: u32) -> Result<u32> {
        self.hold_reserve()?;
        let table = self.mapped.get(id.0).ok_or(Error::NoMatch)?;
        Ok(table.bindable_len(pages))
    }

    /// `range` is as for [`SgTable::map`].
    pub(crate) fn map(
        &mut self,
        payload: ClientPayload<T>,
        range: (u32, u32, u32),
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<ClientPayload<T>>> {
        let table = self
            .idle
            .pop()
            .map_or_else(|| SgTable::new(&self.device), Ok);
        let id = match table
            .map_err(engine_error)
            .and_then(|it| Ok(self.mapped.insert(it)?))
        {
            Ok(id) => id,
            Err(error) => return Err(Unaccepted(error, payload)),
        };
        let Some(table) = must!(self.mapped.get_mut(id)) else {
            return Err(Unaccepted(Error::NoMatch, payload));
        };
        let direction = match direction {
            Direction::ToDevice => DmaDirection::ToDevice,
            Direction::FromDevice => DmaDirection::FromDevice,
        };
        let Err((error, lent)) = table.map(payload.0, range, direction) else {
            return Ok(MappingId(id));
        };
        self.retire(MappingId(id));
        let error = self.explain(error);
        self.make_room(error);
        Err(Unaccepted(error, ClientPayload(lent)))
    }

    /// Gives up the reserve, if `error` may mean that a mapping found no room.
    #[cold]
    pub(crate) fn make_room(&mut self, error: Error) {
        if let (Error::NoMemory, Some(reserve)) = (error, &self.reserve) {
            reserve.release();
        }
    }

    #[cold]
    fn explain(&self, error: MapError) -> Error {
        let name = self.device.name();
        match error {
            MapError::NoMemory => return Error::NoMemory,
            MapError::Invalid => {}
            MapError::NeedsAdapter => limited!(pr_warn!(
                "GPU memory needs an RDMA adapter, and {} is a software device\n",
                format_args!("{name}")
            )),
            // Nothing says that another try would do better.
            MapError::Refused(result) => limited!(pr_warn!(
                "the GPU's driver did not map its memory for {}: result {}\n",
                format_args!("{name}"),
                result
            )),
        }
        Error::InvalidArgument
    }

    pub(crate) fn unmap(&mut self, id: MappingId) -> Result<ClientPayload<T>> {
        let table = self.mapped.get_mut(id.0).ok_or(Error::NoMatch)?;
        let lent = table.unmap().ok_or(Error::InvalidState)?;
        self.retire(id);
        Ok(ClientPayload(lent))
    }

    fn retire(&mut self, id: MappingId) {
        let table = self.mapped.remove(id.0);
        if let Some(table) = table.filter(|_| self.idle.len() < MAX_IDLE_TABLES) {
            // A table that cannot be kept is freed.
            let _ = self.idle.push(table, quiet());
        }
    }
}

/// The part of a key that names its MR.
fn key_index(key: u32) -> u32 {
    key >> 8
}

pub(crate) struct MrTable {
    /// A slot is empty while its MR is being created.
    slots: Table<Option<(Mr, CommandBox)>>,
    by_key: Index<Kernel<Plain>>,
}

impl MrTable {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            slots: Table::new(MAX_MRS.min(limit)),
            by_key: Index::default(),
        }
    }

    pub(crate) fn get(&mut self, id: MrId) -> Result<&mut Mr> {
        let slot = self.slots.get_mut(id.0).and_then(Option::as_mut);
        slot.map(|it| &mut it.0).ok_or(Error::NoMatch)
    }

    pub(crate) fn create(&mut self, commands: &mut SlowCommands) -> Result {
        let mut job = CommandJob::boxed()?;
        job.id = self.slots.insert(None)?;
        commands.start(job, SlowVerb::CreateMr);
        Ok(())
    }

    pub(crate) fn created(
        &mut self,
        job: CommandBox,
        mr: kernel::error::Result<Mr>,
        commands: &mut SlowCommands,
    ) -> Result<MrId> {
        let id = job.id;
        let result = mr.map_err(engine_error).and_then(|mr| {
            let listed = self.by_key.insert(key_index(mr.key()), id);
            match must!(self.slots.get_mut(id)).filter(|_| listed.is_ok()) {
                Some(slot) => *slot = Some((mr, job)),
                None => commands.start(job, SlowVerb::DestroyMr(mr, None)),
            }
            listed.and(Ok(MrId(id)))
        });
        result.inspect_err(|_| drop(self.slots.remove(id)))
    }

    pub(crate) fn bind(
        &mut self,
        id: MrId,
        bind: impl FnOnce(&mut Mr) -> kernel::error::Result<RemoteAddr>,
    ) -> Result<Remote> {
        let RemoteAddr { address, rkey: key } = bind(self.get(id)?).map_err(work_error)?;
        Ok(Remote { address, key })
    }

    pub(crate) fn destroy(&mut self, id: MrId, token: u64, commands: &mut SlowCommands) -> Result {
        if self.get(id)?.is_in_use() {
            return Err(Error::InvalidState);
        }
        let (mr, job) = self.slots.remove(id.0).flatten().ok_or(Error::NoMatch)?;
        self.by_key.remove(key_index(mr.key()));
        commands.start(job, SlowVerb::DestroyMr(mr, Some(token)));
        Ok(())
    }

    pub(crate) fn destroy_all(&mut self, commands: &mut SlowCommands) {
        let mut cursor = 0;
        while let Some(id) = self.slots.advance(&mut cursor) {
            if let Some((mr, job)) = self.slots.remove(id).flatten() {
                commands.start(job, SlowVerb::DestroyMr(mr, None));
            }
        }
    }

    fn with_key(&mut self, key: u32) -> Option<(MrId, &mut Mr)> {
        let id = MrId(self.by_key.get(key_index(key))?);
        Some((id, self.get(id).ok()?))
    }

    /// Unbinds the MR whose key a local invalidation has closed.
    pub(crate) fn invalidated(&mut self, ended: Invalidation) {
        if let Some((_, mr)) = self.with_key(ended.key()) {
            mr.apply(ended);
        }
    }

    /// Unbinds the MR whose key the sender of a message has closed.
    #[inline]
    pub(crate) fn invalidated_by(&mut self, arrival: &Wc<'_>) -> Option<MrId> {
        let (id, mr) = self.with_key(arrival.invalidated()?)?;
        mr.apply_remote(arrival).then_some(id)
    }
}
