// SPDX-License-Identifier: GPL-2.0

//! Protection domains, regions and windows.

use core::marker::PhantomData;
use core::ptr;

use kernel::prelude::*;
use kernel::types::Opaque;
use rgni_base::errno::EOPNOTSUPP;
use rgni_roce::Access;

use super::{provider, require, status, DomainObject, WindowObject};
use crate::bindings::{self, ib_mr, ib_mw, ib_pd, ib_udata};
use crate::{AllMemory, Backing, Keyed, MappedPages, PageList, PinnedMemory, Provider, Region};

/// Unlike other objects, a region is ours to allocate.
#[repr(C)]
struct RegionObject<R> {
    core: Opaque<ib_mr>,
    state: R,
}

pub(super) unsafe extern "C" fn create_domain<P: Provider>(
    domain: *mut ib_pd,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        DomainObject::<P>::install(domain, provider::<P>((*domain).device).domain()?);
        Ok(())
    })
}

/// # Safety
///
/// `domain` is what an operation of `P` got.
unsafe fn create_region<P: Provider>(
    domain: *mut ib_pd,
    access: c_int,
    backing: impl FnOnce() -> Result<Backing>,
) -> *mut ib_mr {
    let create = || {
        let unsupported = Access(bindings::IB_ACCESS_ON_DEMAND) | Access::FLUSH_PERSISTENT;
        let access = Access(access as u32);
        require(!access.has_any(unsupported), EOPNOTSUPP)?;
        // SAFETY: By the core's contract.
        let (provider, domain) = unsafe {
            (
                provider::<P>((*domain).device),
                DomainObject::<P>::state(domain),
            )
        };
        let state = provider.region(domain, backing()?, access)?;
        let core = Opaque::new(ib_mr {
            lkey: state.key(),
            rkey: state.key(),
            ..Default::default()
        });
        Ok(KBox::into_raw(KBox::new(RegionObject { core, state }, GFP_KERNEL)?).cast())
    };
    create().unwrap_or_else(Error::to_ptr)
}

pub(super) unsafe extern "C" fn create_for_dma<P: Provider>(
    domain: *mut ib_pd,
    access: c_int,
) -> *mut ib_mr {
    // No packet may ever name a kernel address.
    let local = !Access(access as u32).has_any(Access::REMOTE | Access::BIND);
    let backing = || require(local, EOPNOTSUPP).map(|()| Backing::All(AllMemory(())));
    // SAFETY: By the core's contract.
    unsafe { create_region::<P>(domain, access, backing) }
}

pub(super) unsafe extern "C" fn create_pinned<P: Provider>(
    domain: *mut ib_pd,
    start: u64,
    length: u64,
    address: u64,
    access: c_int,
    hints: *mut bindings::ib_dmah,
    _: *mut ib_udata,
) -> *mut ib_mr {
    // SAFETY: By the core's contract, and the device was registered without one for DMA.
    unsafe {
        create_region::<P>(domain, access, || {
            require(hints.is_null(), EOPNOTSUPP)?;
            Ok(Backing::Pinned(
                PinnedMemory::new((*domain).device, start, length, access)?,
                address,
                length,
            ))
        })
    }
}

pub(super) unsafe extern "C" fn create_fast<P: Provider>(
    domain: *mut ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut ib_mr {
    let backing =
        || require(kind == bindings::IB_MR_TYPE_MEM_REG, EOPNOTSUPP).map(|()| Backing::Fast(pages));
    // SAFETY: By the core's contract.
    unsafe { create_region::<P>(domain, 0, backing) }
}

pub(super) unsafe extern "C" fn destroy_region<P: Provider>(
    region: *mut ib_mr,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: It is the box from `create_region`, and this is its last operation.
    drop(unsafe { KBox::from_raw(region.cast::<RegionObject<P::Region>>()) });
    0
}

/// A kernel client's pages for a fast-registration region.
///
/// # Invariants
///
/// The fields are the arguments of `map_mr_sg`, and `'a` lies within that call.
pub struct Scatterlist<'a> {
    region: *mut ib_mr,
    entries: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
    _call: PhantomData<&'a ()>,
}

/// Stands in for a region, since the core's callback gets no other argument.
#[repr(C)]
struct Collector<'a> {
    core: ib_mr,
    pages: &'a mut PageList,
}

impl Scatterlist<'_> {
    /// Replaces `pages` by as many of the entries as make one range and fit. Returns how many.
    pub fn collect(&mut self, MappedPages(pages): &mut MappedPages) -> Result<u32> {
        unsafe extern "C" fn add(collector: *mut ib_mr, block: u64) -> c_int {
            // SAFETY: It is the collector below, whose list nothing else uses meanwhile.
            status(|| unsafe {
                (*collector.cast::<Collector<'_>>())
                    .pages
                    .push(block as usize)
            })
        }

        // SAFETY: By the invariants.
        let page_size = unsafe { (*self.region).page_size };
        require(page_size.is_power_of_two(), EINVAL)?;
        pages.clear();
        let mut collector = Collector {
            core: ib_mr {
                page_size,
                ..Default::default()
            },
            pages,
        };
        // SAFETY: By the invariants. It uses only the page size, address and length of a region.
        let mapped = unsafe {
            bindings::ib_sg_to_pages(
                ptr::from_mut(&mut collector).cast(),
                self.entries,
                self.count,
                self.offset,
                Some(add),
            )
        };
        let mapped = u32::try_from(mapped).map_err(|_| Error::from_errno(mapped))?;
        let (address, length) = (collector.core.iova, collector.core.length);
        // SAFETY: By the invariants. These are the bytes that the client has mapped for the device.
        unsafe {
            ((*self.region).iova, (*self.region).length) = (address, length);
            collector.pages.open(
                page_size.trailing_zeros(),
                address & u64::from(page_size - 1),
                length,
                true,
            );
        }
        Ok(mapped)
    }
}

pub(super) unsafe extern "C" fn map<P: Provider>(
    region: *mut ib_mr,
    entries: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: By the core's contract it is a box from `create_region`.
    let state = unsafe { &(*region.cast::<RegionObject<P::Region>>()).state };
    let mut list = Scatterlist {
        region,
        entries,
        count,
        offset,
        _call: PhantomData,
    };
    state
        .map(&mut list)
        .map_or_else(Error::to_errno, |mapped| mapped as c_int)
}

pub(super) unsafe extern "C" fn create_window<P: Provider>(
    window: *mut ib_mw,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        let (domain, for_one_pair) = (
            DomainObject::<P>::state((*window).pd),
            (*window).type_ == bindings::IB_MW_TYPE_2,
        );
        let made = provider::<P>((*window).device).window(domain, for_one_pair)?;
        (*window).rkey = made.key();
        WindowObject::<P>::install(window, made);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn destroy_window<P: Provider>(window: *mut ib_mw) -> c_int {
    // SAFETY: By the core's contract this is the window's last operation.
    unsafe { WindowObject::<P>::destroy(window) };
    0
}
