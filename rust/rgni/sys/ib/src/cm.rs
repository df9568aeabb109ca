// SPDX-License-Identifier: GPL-2.0

//! Address and route resolution through `rdma_cm`, which makes no connection for us.

use crate::{
    bindings,
    device::{DeviceKey, Mtu, Pd, PortKey},
    error::created,
    event_mask::{EventBit, EventMask},
    interface::NetAddress,
    platform::quiet,
};
use core::{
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
use rgni_hal::Address;

/// Short, because only the start and the end of a look-up revive an ARP entry that gave up.
const ADDRESS_TIMEOUT_MS: c_ulong = 500;
/// For InfiniBand's subnet administrator.
const ROUTE_TIMEOUT_MS: c_ulong = 2000;

#[derive(Clone, Copy)]
pub(crate) enum TransportType {
    /// Includes RoCE.
    InfiniBand,
    Iwarp,
}

fn socket_address(address: Address) -> bindings::sockaddr_in {
    bindings::sockaddr_in {
        sin_family: bindings::AF_INET as u16,
        sin_addr: bindings::in_addr {
            s_addr: address.0.to_be(),
        },
        ..Default::default()
    }
}

/// What an id's handler shares with the id's owner.
struct CmProgress {
    state: Atomic<u32>,
    event_mask: Arc<EventMask>,
}

impl CmProgress {
    const RUNNING: u32 = 0;
    const RESOLVED: u32 = 1;
    const FAILED: u32 = 2;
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
        interface: NetAddress,
        transport: TransportType,
        progress: *const CmProgress,
    ) -> Result<Self> {
        let node_type = match transport {
            TransportType::InfiniBand => bindings::RDMA_NODE_IB_CA,
            TransportType::Iwarp => bindings::RDMA_NODE_RNIC,
        };
        let context = progress.cast_mut().cast();
        // SAFETY: The handler accepts this context.
        let id = Self(created(unsafe {
            bindings::rgni_rdma_create_id(Some(cm_event), context)
        })?);
        let raw = id.0.as_ptr();
        let mut source = socket_address(interface.address);
        // SAFETY: The id is idle, so its fields are ours. The address is copied.
        unsafe {
            (*raw).route.addr.dev_addr.bound_dev_if = interface.ifindex;
            to_result(bindings::rdma_restrict_node_type(raw, node_type as u8))?;
            to_result(bindings::rdma_bind_addr(raw, (&raw mut source).cast()))?;
        }
        Ok(id)
    }

    fn port(&self) -> PortKey {
        let raw = self.0.as_ptr();
        // SAFETY: The id is live, and binding it fixed both fields.
        let (device, number) = unsafe { ((*raw).device, (*raw).port_num) };
        PortKey {
            device: DeviceKey::of(device),
            number,
        }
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
            // SAFETY: The id is live, and its handler may make this call.
            match unsafe { bindings::rdma_resolve_route(id, ROUTE_TIMEOUT_MS) } {
                0 => return 0,
                _ => CmProgress::FAILED,
            }
        }
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => CmProgress::RESOLVED,
        _ => CmProgress::FAILED,
    };
    progress.state.store(state, Release);
    progress.event_mask.raise(EventBit::Route);
    // Anything else would make `rdma_cm` destroy the id.
    0
}

/// The port of that transport which has the interface's address.
pub(crate) fn port_of(interface: NetAddress, transport: TransportType) -> Result<Option<PortKey>> {
    // SAFETY: There is no context.
    match unsafe { CmId::bind(interface, transport, ptr::null()) } {
        Ok(id) => Ok(Some(id.port())),
        Err(error) if error == ENODEV => Ok(None),
        Err(error) => Err(error),
    }
}

/// Where paths start.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) interface: NetAddress,
    pub(crate) port: PortKey,
    pub(crate) tos: Option<u8>,
    /// These two replace what the route says.
    pub(crate) service_level: Option<u8>,
    pub(crate) pkey: Option<u16>,
}

/// A search for the path to a peer. Its end raises [`EventBit::Route`]; dropping it cancels it.
pub(crate) struct Lookup {
    // Dropped before its context.
    id: CmId,
    progress: KBox<CmProgress>,
}

impl Lookup {
    pub(crate) fn start(
        origin: &Origin,
        peer: Address,
        event_mask: Arc<EventMask>,
    ) -> Result<Self> {
        let state = Atomic::new(CmProgress::RUNNING);
        let progress = KBox::new(CmProgress { state, event_mask }, quiet())?;
        // SAFETY: Both here and in `Self`, the id is dropped before the box.
        let id = unsafe { CmId::bind(origin.interface, TransportType::InfiniBand, &*progress) }?;
        if id.port() != origin.port {
            return Err(ENODEV);
        }
        let raw = id.0.as_ptr();
        if let Some(tos) = origin.tos {
            // SAFETY: The id is live.
            unsafe { bindings::rdma_set_service_type(raw, tos.into()) };
        }
        let peer = socket_address(peer);
        // SAFETY: The id is bound, so it needs no source. The address is copied.
        to_result(unsafe {
            let peer = (&raw const peer).cast();
            bindings::rdma_resolve_addr(raw, ptr::null_mut(), peer, ADDRESS_TIMEOUT_MS)
        })?;
        Ok(Self { id, progress })
    }

    /// The path, for use in `pd`.
    pub(crate) fn poll(&self, origin: &Origin, pd: &Arc<Pd>) -> Poll<Result<Path>> {
        match self.progress.state.load(Acquire) {
            CmProgress::RUNNING => Poll::Pending,
            CmProgress::RESOLVED if self.id.port().device == pd.device().key() => {
                // SAFETY: The route is resolved, on the PD's device.
                Poll::Ready(unsafe { Path::new(&self.id, origin, pd) })
            }
            _ => Poll::Ready(Err(ENXIO)),
        }
    }
}

/// The way to a peer.
///
/// # Invariants
///
/// `attributes` is for the device of `pd`, and owns a reference to its source GID, if any.
pub(crate) struct Path {
    attributes: bindings::rdma_ah_attr,
    pkey_index: u16,
    /// On InfiniBand the narrowest link on the way, which both ends learn alike.
    mtu: Option<Mtu>,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may use and drop a reference to a GID.
unsafe impl Send for Path {}

impl Path {
    /// # Safety
    ///
    /// The id's route must be resolved, and its device be that of `pd`.
    unsafe fn new(id: &CmId, origin: &Origin, pd: &Arc<Pd>) -> Result<Self> {
        let (device, port) = (pd.device().as_raw(), id.port().number);
        let raw = id.0.as_ptr();
        let mut attributes = bindings::rdma_ah_attr::default();
        // SAFETY: A resolved id has a path record and a source GID, and changes neither.
        let (pkey_index, mtu) = unsafe {
            let record = (*raw).route.path_rec;
            let gid = (*raw).route.addr.dev_addr.sgid_attr;
            let pkey = origin.pkey.unwrap_or(u16::from_be((*record).pkey));
            let pkey_index = pd.device().pkey_index(port, pkey)?;
            to_result(bindings::ib_init_ah_attr_from_path(
                device,
                port,
                record,
                &mut attributes,
                gid,
            ))?;
            (pkey_index, (*record).mtu)
        };
        attributes.sl = origin.service_level.unwrap_or(attributes.sl);
        Ok(Self {
            attributes,
            pkey_index,
            mtu: Mtu::from_raw(mtu.into()).filter(|_| !pd.device().is_roce(port)),
            pd: pd.clone(),
        })
    }

    /// A copy that borrows the reference to the GID.
    pub(crate) fn attributes(&self) -> bindings::rdma_ah_attr {
        self.attributes
    }

    pub(crate) fn port(&self) -> u32 {
        self.attributes.port_num
    }

    pub(crate) fn pkey_index(&self) -> u16 {
        self.pkey_index
    }

    /// The most of `wanted` that fits.
    pub(crate) fn limit(&self, wanted: Mtu) -> Mtu {
        self.mtu.map_or(wanted, |mtu| mtu.min(wanted))
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::rdma_destroy_ah_attr(&mut self.attributes) };
    }
}

/// A path as an unreliable datagram names it.
///
/// # Invariants
///
/// `raw` is a live handle in `_pd`.
pub(crate) struct AddressHandle {
    raw: NonNull<bindings::ib_ah>,
    _pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy a handle.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let mut attributes = path.attributes();
        let flags = bindings::RDMA_CREATE_AH_SLEEPABLE;
        // SAFETY: The attributes are for this PD's device. The handle takes
        // its own reference to the GID.
        let raw = unsafe { bindings::rdma_create_ah(path.pd.as_raw(), &mut attributes, flags) };
        Ok(Self {
            raw: created(raw)?,
            _pd: path.pd.clone(),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::ib_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Whoever posted work with the handle kept it until that ended.
        unsafe { bindings::rgni_rdma_destroy_ah(self.as_raw()) };
    }
}
