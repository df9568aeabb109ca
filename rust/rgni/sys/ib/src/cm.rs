// SPDX-License-Identifier: GPL-2.0

//! Address and route resolution through `rdma_cm`, which makes no connection for us.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

use crate::{
    bindings, created,
    device::{Device, Mtu, Pd},
    event, quiet,
};
use core::{
    net::Ipv4Addr,
    ptr::{self, NonNull},
    task::Poll,
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
};
use rgni_base::waker::EventMask;

/// A kind of device.
#[derive(Clone, Copy)]
pub enum NodeType {
    /// InfiniBand or RoCE.
    InfiniBand,
    /// iWARP.
    Iwarp,
}

/// The bit of a P_Key that is not part of the partition's number.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

fn socket_address(address: Ipv4Addr, port: u16) -> bindings::sockaddr_in {
    bindings::sockaddr_in {
        sin_family: bindings::AF_INET as u16,
        sin_port: port.to_be(),
        sin_addr: bindings::in_addr {
            s_addr: u32::from(address).to_be(),
        },
        ..Default::default()
    }
}

/// What an id's handler shares with the id's owner.
struct CmProgress {
    state: Atomic<u32>,
    route_timeout_ms: u32,
    pkey: Option<u16>,
    events: Arc<EventMask>,
}

impl CmProgress {
    const RUNNING: u32 = 0;
    const RESOLVED: u32 = 1;
    const FAILED: u32 = 2;
    const NO_ROUTE: u32 = 3;
}

/// # Invariants
///
/// Owns a live id, which is bound to a port. Its context is null or a [`CmProgress`].
struct CmId(NonNull<bindings::rdma_cm_id>);

// SAFETY: Any thread may use and destroy an id.
unsafe impl Send for CmId {}

impl CmId {
    /// # Safety
    ///
    /// `progress` must be null or outlive the result.
    unsafe fn bind(
        (ifindex, address): (i32, Ipv4Addr),
        node_type: NodeType,
        progress: *const CmProgress,
    ) -> Result<Self> {
        let node_type = match node_type {
            NodeType::InfiniBand => bindings::RDMA_NODE_IB_CA,
            NodeType::Iwarp => bindings::RDMA_NODE_RNIC,
        };
        let context = progress.cast_mut().cast();
        // SAFETY: The handler accepts this context.
        let id = Self(created(unsafe {
            bindings::rgni_rdma_create_id(Some(cm_event), context)
        })?);
        let raw = id.0.as_ptr();
        let mut source = socket_address(address, 0);
        // SAFETY: The id is idle, so its fields are ours. The address is copied.
        let device = unsafe {
            (*raw).route.addr.dev_addr.bound_dev_if = ifindex;
            to_result(bindings::rdma_restrict_node_type(raw, node_type as u8))?;
            to_result(bindings::rdma_bind_addr(raw, (&raw mut source).cast()))?;
            (*raw).device
        };
        // A wildcard or loopback address binds to no device, and not every kernel restricts its type.
        // SAFETY: The id keeps the device to which it is bound.
        let suits = !device.is_null() && unsafe { (*device).node_type } == node_type as u8;
        suits.then_some(id).ok_or(ENODEV)
    }

    /// The device's index, and the port's number.
    fn port(&self) -> (u32, u32) {
        let raw = self.0.as_ptr();
        // SAFETY: The id is live and holds its device, and binding it fixed both fields.
        unsafe { ((*(*raw).device).index, (*raw).port_num) }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: We own the id. The call cancels a look-up and waits for a running handler.
        unsafe { bindings::rdma_destroy_id(self.0.as_ptr()) };
    }
}

/// # Safety
///
/// Only `rdma_cm` may call it, for a [`CmId`].
unsafe extern "C" fn cm_event(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: Both are valid during the call, and the context is as `CmId` says.
    let (progress, event) =
        unsafe { ((*id).context.cast::<CmProgress>().as_ref(), (*event).event) };
    let Some(progress) = progress else {
        return 0;
    };
    let state = match event {
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED => {
            // Each partition may have its own service level and MTU, so ask about the right one.
            if let Some(pkey) = progress.pkey {
                // SAFETY: The id is live. Its address is resolved, and nothing reads it before the
                // next call.
                unsafe { bindings::rgni_ib_addr_set_pkey(id, pkey | FULL_MEMBER) };
            }
            // SAFETY: The id is live, and its handler may make this call.
            match unsafe { bindings::rdma_resolve_route(id, progress.route_timeout_ms as c_ulong) }
            {
                0 => return 0,
                _ => CmProgress::FAILED,
            }
        }
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => CmProgress::RESOLVED,
        bindings::RDMA_CM_EVENT_ROUTE_ERROR => CmProgress::NO_ROUTE,
        _ => CmProgress::FAILED,
    };
    progress.state.store(state, Release);
    progress.events.raise(event::LOOKUP);
    // Anything else would make `rdma_cm` destroy the id.
    0
}

/// The index of the device, and the number of the port, that has an interface's address.
pub fn port_of(ifindex: i32, address: Ipv4Addr, node_type: NodeType) -> Result<Option<(u32, u32)>> {
    // SAFETY: There is no context.
    match unsafe { CmId::bind((ifindex, address), node_type, ptr::null()) } {
        Ok(id) => Ok(Some(id.port())),
        Err(error) if error == ENODEV => Ok(None),
        Err(error) => Err(error),
    }
}

/// Where paths start.
#[derive(Clone)]
pub struct Origin {
    /// The device.
    pub device: Arc<Device>,
    /// Its port.
    pub port: u32,
    /// The network interface on that port.
    pub ifindex: i32,
    /// One of its addresses.
    pub address: Ipv4Addr,
    /// The interface's partition.
    pub interface_pkey: u16,
    /// The port in the service id that the subnet administrator is asked about.
    pub service_port: u16,
    /// The IP type of service, or the port's default.
    pub tos: Option<u8>,
    /// Replaces the service level of the route.
    pub service_level: Option<u8>,
    /// Replaces its partition.
    pub pkey: Option<u16>,
}

/// A search for the path to a peer. Its end raises [`event::LOOKUP`]; dropping it cancels it.
///
/// # Invariants
///
/// `id` is bound to the port of `origin`.
pub struct Lookup {
    // Dropped before its context.
    id: CmId,
    progress: Pin<KBox<CmProgress>>,
    origin: Origin,
}

impl Lookup {
    /// Starts one. The time-outs are for the peer's link-layer address, and then for its route.
    pub fn start(
        origin: &Origin,
        peer: Ipv4Addr,
        (address_timeout_ms, route_timeout_ms): (u32, u32),
        events: Arc<EventMask>,
    ) -> Result<Self> {
        let progress = CmProgress {
            state: Atomic::new(CmProgress::RUNNING),
            route_timeout_ms,
            pkey: origin.pkey,
            events,
        };
        let progress = KBox::pin(progress, quiet())?;
        let source = (origin.ifindex, origin.address);
        // SAFETY: Both here and in `Self`, the id is dropped before the box.
        let id = unsafe { CmId::bind(source, NodeType::InfiniBand, &*progress) }?;
        if id.port() != (origin.device.index(), origin.port) {
            return Err(ENODEV);
        }
        let raw = id.0.as_ptr();
        if let Some(tos) = origin.tos {
            // SAFETY: The id is live.
            unsafe { bindings::rdma_set_service_type(raw, tos.into()) };
        }
        let peer = socket_address(peer, origin.service_port);
        #[cfg(rgni_kunit)]
        crate::testing::LOOKUPS.add(1, kernel::sync::atomic::Relaxed);
        // SAFETY: The id is bound, so it needs no source. The address is copied.
        to_result(unsafe {
            let peer = (&raw const peer).cast();
            bindings::rdma_resolve_addr(raw, ptr::null_mut(), peer, address_timeout_ms as c_ulong)
        })?;
        Ok(Self {
            id,
            progress,
            origin: origin.clone(),
        })
    }

    /// The path, once the search has ended. `EAGAIN` if the peer is there, and InfiniBand's subnet
    /// administrator gave no route.
    pub fn poll(&self) -> Poll<Result<Path>> {
        match self.progress.state.load(Acquire) {
            CmProgress::RUNNING => Poll::Pending,
            // SAFETY: The route is resolved.
            CmProgress::RESOLVED => Poll::Ready(unsafe { self.path() }),
            CmProgress::NO_ROUTE if self.origin.device.has_administrator(self.origin.port) => {
                Poll::Ready(Err(EAGAIN))
            }
            _ => Poll::Ready(Err(ENXIO)),
        }
    }

    /// The service id and the partition that the route was asked for, once there is one.
    #[cfg(rgni_kunit)]
    pub fn question(&self) -> Option<(u64, u16)> {
        (self.progress.state.load(Acquire) == CmProgress::RESOLVED).then_some(())?;
        let raw = self.id.0.as_ptr();
        // SAFETY: A resolved id changes neither of its addresses.
        unsafe {
            let peer = (&raw mut (*raw).route.addr.dst_addr).cast();
            let [.., high, low] = *(*raw).route.addr.dev_addr.broadcast.first_chunk::<10>()?;
            let service = u64::from_be(bindings::rdma_get_service_id(raw, peer));
            Some((service, u16::from_be_bytes([high, low])))
        }
    }

    /// # Safety
    ///
    /// The id's route must be resolved.
    unsafe fn path(&self) -> Result<Path> {
        let (raw, Origin { device, port, .. }) = (self.id.0.as_ptr(), &self.origin);
        let mut attributes = bindings::rdma_ah_attr::default();
        // SAFETY: A resolved id has a path record and a source GID, and changes neither. By the
        // invariant they are for this port.
        let (pkey_index, mtu) = unsafe {
            let record = (*raw).route.path_rec;
            let gid = (*raw).route.addr.dev_addr.sgid_attr;
            let pkey = self.origin.pkey.unwrap_or(u16::from_be((*record).pkey));
            let pkey_index = device.pkey_index(*port, pkey)?;
            to_result(bindings::ib_init_ah_attr_from_path(
                device.as_raw(),
                *port,
                record,
                &mut attributes,
                gid,
            ))?;
            (pkey_index, (*record).mtu)
        };
        attributes.sl = self.origin.service_level.unwrap_or(attributes.sl);
        Ok(Path {
            attributes,
            pkey_index,
            mtu: Mtu::from_raw(mtu.into()).filter(|_| device.has_administrator(*port)),
            device: device.clone(),
        })
    }
}

/// The way to a peer.
///
/// # Invariants
///
/// `attributes` is for `device`, and owns a reference to its source GID, if any.
pub struct Path {
    pub(crate) attributes: bindings::rdma_ah_attr,
    pub(crate) pkey_index: u16,
    /// On InfiniBand the narrowest link on the way, which both ends learn alike.
    pub(crate) mtu: Option<Mtu>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: Any thread may use and drop a reference to a GID.
unsafe impl Send for Path {}
// SAFETY: A shared reference only reads.
unsafe impl Sync for Path {}

impl Path {
    /// A copy that borrows the reference to the GID. `EINVAL` if `pd` is on another device.
    pub(crate) fn attributes(&self, pd: &Pd) -> Result<bindings::rdma_ah_attr> {
        let fits = Arc::ptr_eq(&self.device, pd.device());
        fits.then_some(self.attributes).ok_or(EINVAL)
    }

    /// Where its partition is in the port's table.
    pub fn pkey_index(&self) -> u16 {
        self.pkey_index
    }

    /// Its service level and its traffic class.
    #[cfg(rgni_kunit)]
    pub fn service(&self) -> (u8, u8) {
        (self.attributes.sl, self.attributes.grh.traffic_class)
    }

    /// The most of `wanted` that fits.
    pub(crate) fn limit(&self, wanted: Mtu) -> Mtu {
        self.mtu.map_or(wanted, |mtu| mtu.min(wanted))
    }

    /// Whether an [`Ah`] of either leads to the same place in the same way. The flow label may
    /// differ, since `rdma_cm` derives it from the port number that it picked for the look-up.
    pub fn is_like(&self, other: &Self) -> bool {
        let gist = |path: &Self| {
            let (it, grh) = (&path.attributes, &path.attributes.grh);
            let route = (path.gid(), grh.sgid_attr, grh.hop_limit, grh.traffic_class);
            (route, path.link(), it.sl, it.static_rate, it.port_num)
        };
        gist(self) == gist(other)
    }

    /// The peer's GID, if packets carry a global route header.
    pub(crate) fn gid(&self) -> Option<[u8; 16]> {
        let is_global = u32::from(self.attributes.ah_flags) & bindings::IB_AH_GRH != 0;
        // SAFETY: Any GID is sixteen bytes.
        is_global.then_some(unsafe { self.attributes.grh.dgid.raw })
    }

    /// The next hop's MAC and LID, and which of this port's LIDs is the source.
    pub(crate) fn link(&self) -> (([u8; 6], u32), u8) {
        let link = &self.attributes.__bindgen_anon_1;
        // SAFETY: `type_` names the member of the union.
        unsafe {
            match self.attributes.type_ {
                bindings::RDMA_AH_ATTR_TYPE_ROCE => ((link.roce.dmac, 0), 0),
                bindings::RDMA_AH_ATTR_TYPE_OPA => {
                    (([0; 6], link.opa.dlid), link.opa.src_path_bits)
                }
                _ => (([0; 6], link.ib.dlid.into()), link.ib.src_path_bits),
            }
        }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::rdma_destroy_ah_attr(&mut self.attributes) };
    }
}

/// An AH: a path as a UD QP names it.
///
/// # Invariants
///
/// `raw` is a live AH in `_pd`, or in a PD that lasts as long as the device of that.
pub struct Ah {
    pub(crate) raw: NonNull<bindings::ib_ah>,
    _pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy an AH.
unsafe impl Send for Ah {}
// SAFETY: Several may use it at once.
unsafe impl Sync for Ah {}

impl Ah {
    /// Creates one.
    pub fn new(pd: &Arc<Pd>, path: &Path) -> Result<Arc<Self>> {
        // SAFETY: It is that PD.
        unsafe { Self::new_in(pd.as_raw(), pd, path) }
    }

    /// # Safety
    ///
    /// `owner` must be `pd`, or another PD of its device that lasts as long as the [`Device`].
    pub(crate) unsafe fn new_in(
        owner: *mut bindings::ib_pd,
        pd: &Arc<Pd>,
        path: &Path,
    ) -> Result<Arc<Self>> {
        let mut attributes = path.attributes(pd)?;
        let flags = bindings::RDMA_CREATE_AH_SLEEPABLE;
        // SAFETY: The attributes are for this PD's device. The AH takes its own reference to
        // the GID.
        let raw = unsafe { bindings::rdma_create_ah(owner, &mut attributes, flags) };
        let (raw, _pd) = (created(raw)?, pd.clone());
        Ok(Arc::new(Self { raw, _pd }, quiet())?)
    }

    pub(crate) fn is_in(&self, pd: *mut bindings::ib_pd) -> bool {
        // SAFETY: The AH is live, and the field is constant.
        unsafe { (*self.raw.as_ptr()).pd == pd }
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Work that names the AH holds a reference to it.
        unsafe { bindings::rgni_rdma_destroy_ah(self.raw.as_ptr()) };
    }
}
