// SPDX-License-Identifier: GPL-2.0

//! Memory that is mapped for a device.

use crate::{
    bindings,
    device::Pd,
    platform::{quiet, DmaBuffer},
};
use core::ptr::{self, NonNull};
use kernel::{prelude::*, sync::Arc};
use rgni_base::{limited, BvecRange, Lent};
use rgni_hal::Direction;
use rgni_util::{Error, Result, Unaccepted};

/// The longest merged SGE; half of what a bounce buffer can take.
const MAX_SEGMENT: u32 = 128 << 10;

fn raw_direction(direction: Direction) -> bindings::dma_data_direction {
    match direction {
        Direction::ToDevice => bindings::DMA_TO_DEVICE,
        Direction::FromDevice => bindings::DMA_FROM_DEVICE,
    }
}

/// Neighbouring bytes as a device names them. Only a mapping makes one.
#[derive(Clone, Copy)]
pub(crate) struct Sge {
    address: u64,
    len: u32,
}

impl Sge {
    pub(crate) fn len(self) -> u32 {
        self.len
    }

    pub(crate) fn element(self, local_key: u32) -> bindings::ib_sge {
        bindings::ib_sge {
            addr: self.address,
            length: self.len,
            lkey: local_key,
        }
    }
}

/// # Invariants
///
/// `sge` is a live single mapping in `direction` on the device of `pd`.
struct SingleMapping {
    sge: Sge,
    direction: Direction,
    pd: Arc<Pd>,
}

impl Drop for SingleMapping {
    fn drop(&mut self) {
        let device = self.pd.device().as_raw();
        let Sge { address, len } = self.sge;
        let direction = raw_direction(self.direction);
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_ib_dma_unmap_single(device, address, len as usize, direction) };
    }
}

/// A buffer that the CPU cannot touch, because its start is mapped.
pub(crate) struct MappedBuffer {
    // Dropped before the memory.
    mapping: SingleMapping,
    buffer: DmaBuffer,
}

impl MappedBuffer {
    /// Maps the first `len` bytes, at least one.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        buffer: DmaBuffer,
        len: usize,
        direction: Direction,
    ) -> Result<Self, Unaccepted<DmaBuffer>> {
        if len == 0 || len > buffer.size() || u32::try_from(len).is_err() {
            return Err(Unaccepted(Error::InvalidArgument, buffer));
        }
        let mut address = 0;
        // SAFETY: The bytes come from `kmalloc`, and outlive the mapping.
        let failed = unsafe {
            bindings::rgni_ib_dma_map_single(
                pd.device().as_raw(),
                buffer.as_raw().cast(),
                len,
                raw_direction(direction),
                &mut address,
            )
        };
        if failed != 0 {
            return Err(Unaccepted(Error::NoMemory, buffer));
        }
        let len = len as u32;
        let mapping = SingleMapping {
            sge: Sge { address, len },
            direction,
            pd: pd.clone(),
        };
        Ok(Self { mapping, buffer })
    }

    pub(crate) fn sge(&self) -> Sge {
        self.mapping.sge
    }

    pub(crate) fn unmap(self) -> DmaBuffer {
        drop(self.mapping);
        self.buffer
    }
}

/// A flat scatter list, which keeps its memory from one mapping to the next.
#[derive(Default)]
pub(crate) struct ScatterList(KVVec<bindings::scatterlist>);

// SAFETY: The entries name pages, which belong to no thread.
unsafe impl Send for ScatterList {}

impl ScatterList {
    /// Lists `len` bytes at `offset`, and merges pages that are neighbours in memory.
    fn fill(&mut self, pages: &BvecRange, range: DmaRange, longest: u32) -> Result {
        self.0.clear();
        let mut missing = range.len;
        let mut next_address = None;
        for piece in pages.pieces(range.offset).take(range.fragments as usize) {
            let page = piece.page.cast();
            let len = piece.len.min(missing);
            // SAFETY: `pages` keeps the page alive.
            let address = unsafe { bindings::rgni_page_to_phys(page) } + u64::from(piece.offset);
            match self.0.last_mut() {
                Some(last) if next_address == Some(address) && last.length + len <= longest => {
                    last.length += len;
                }
                _ => {
                    let mut entry = bindings::scatterlist::default();
                    // SAFETY: The entry is zeroed, and the bytes lie in the page.
                    unsafe { bindings::rgni_sg_set_page(&mut entry, page, len, piece.offset) };
                    self.0.push(entry, quiet()).map_err(|_| Error::NoMemory)?;
                }
            }
            next_address = Some(address + u64::from(len));
            missing -= len;
            if missing == 0 {
                break;
            }
        }
        match self.0.last_mut() {
            Some(last) if missing == 0 && range.len != 0 => {
                // SAFETY: The entry is valid.
                unsafe { bindings::rgni_sg_mark_end(last) };
                Ok(())
            }
            _ => Err(Error::InvalidArgument),
        }
    }
}

/// Bytes of a payload.
#[derive(Clone, Copy)]
pub(crate) struct DmaRange {
    pub(crate) offset: u32,
    pub(crate) len: u32,
    /// The most fragments that they may lie in.
    pub(crate) fragments: u32,
}

/// # Invariants
///
/// Unless `sges` is zero, `list` is mapped in `direction` on the device of
/// `pd`, by `dma_ops` if there are any, and that gave `sges` SGEs.
struct ListMapping {
    list: ScatterList,
    sges: usize,
    direction: Direction,
    dma_ops: *const c_void,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may call the DMA operations.
unsafe impl Send for ListMapping {}

impl ListMapping {
    fn end(&mut self) {
        if core::mem::take(&mut self.sges) == 0 {
            return;
        }
        let list = &mut self.list.0;
        // SAFETY: By the invariant.
        unsafe {
            bindings::rgni_ib_dma_unmap_sg(
                self.pd.device().as_raw(),
                list.as_mut_ptr(),
                list.len() as c_int,
                raw_direction(self.direction),
                self.dma_ops,
            );
        }
    }
}

impl Drop for ListMapping {
    fn drop(&mut self) {
        self.end();
    }
}

/// Pages that the CPU cannot touch, because some of their bytes are mapped.
pub(crate) struct MappedPages<T> {
    // Dropped before the pages, which keep its DMA operations valid.
    mapping: ListMapping,
    lent: Lent<T>,
    len: u32,
}

impl<T> MappedPages<T> {
    /// On success it takes the memory of `list`.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        lent: Lent<T>,
        range: DmaRange,
        direction: Direction,
        list: &mut ScatterList,
    ) -> Result<Self, Unaccepted<Lent<T>>> {
        let (device, pages) = (pd.device(), lent.pages());
        if direction == Direction::FromDevice && !lent.is_writable() {
            return Err(Unaccepted(Error::InvalidArgument, lent));
        }
        // In the build for tests, a software device stands in for an adapter where a stand-in for
        // the GPU's driver gives it addresses.
        let stands_in = cfg!(rgni_kunit) && lent.dma_ops().is_some();
        if pages.is_device_memory() && device.is_software() && !stands_in {
            limited!(pr_warn!(
                "GPU memory needs an RDMA adapter, and {} is a software device\n",
                format_args!("{}", device.name())
            ));
            return Err(Unaccepted(Error::InvalidArgument, lent));
        }
        // Neighbouring pages of device memory may belong to different devices.
        let longest = match pages.is_device_memory() {
            true => 0,
            false => device.max_segment().min(MAX_SEGMENT),
        };
        if let Err(error) = list.fill(pages, range, longest) {
            return Err(Unaccepted(error, lent));
        }
        let dma_ops = lent.dma_ops().map_or(ptr::null_mut(), NonNull::as_ptr);
        // SAFETY: The list is complete. Its pages, and the operations that are meant for them,
        // outlive the mapping.
        let sges = unsafe {
            bindings::rgni_ib_dma_map_sg(
                device.as_raw(),
                list.0.as_mut_ptr(),
                list.0.len() as c_int,
                raw_direction(direction),
                dma_ops,
            )
        };
        if sges <= 0 && !dma_ops.is_null() {
            // Nothing says that another try would do better.
            limited!(pr_warn!(
                "the GPU's driver did not map its memory for {}: result {}\n",
                format_args!("{}", device.name()),
                sges
            ));
            return Err(Unaccepted(Error::InvalidArgument, lent));
        }
        if sges <= 0 {
            return Err(Unaccepted(Error::NoMemory, lent));
        }
        let mapping = ListMapping {
            list: core::mem::take(list),
            sges: sges as usize,
            direction,
            dma_ops,
            pd: pd.clone(),
        };
        Ok(Self {
            mapping,
            lent,
            len: range.len,
        })
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    pub(crate) fn direction(&self) -> Direction {
        self.mapping.direction
    }

    /// The entries that hold the SGEs.
    pub(crate) fn entries(&self) -> &[bindings::scatterlist] {
        let entries = self.mapping.list.0.get(..self.mapping.sges);
        entries.unwrap_or_default()
    }

    /// `count` SGEs from `first` on, if there are that many.
    pub(crate) fn sges(&self, first: u32, count: u32) -> Option<impl Iterator<Item = Sge> + '_> {
        let entries = self
            .entries()
            .get(first as usize..)?
            .get(..count as usize)?;
        Some(entries.iter().map(|entry| Sge {
            address: entry.dma_address,
            // SAFETY: The entry is mapped.
            len: unsafe { bindings::rgni_sg_dma_len(entry) },
        }))
    }

    pub(crate) fn unmap(mut self) -> (Lent<T>, ScatterList) {
        self.mapping.end();
        (self.lent, core::mem::take(&mut self.mapping.list))
    }
}
