// SPDX-License-Identifier: GPL-2.0

//! From the arrival of a message to LNet's call for its payload.
//!
//! That call nearly always comes from inside `lnet_parse`, and then an immediate payload is
//! copied once and nothing is allocated. But it can come at any later time and on any thread. A
//! payload that is still unclaimed when `lnet_parse` returns is therefore copied aside, and held
//! against its sender until that call. While there is no memory for the copy, `parse` does not
//! return, so the payload stays in its receive buffer.

use core::{mem, ptr};

use kernel::alloc::{flags::__GFP_NOWARN, AllocError};
use kernel::cpu::CpuId;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_client::{Body, Hold, Ticket};

use crate::bindings;
use crate::driver::Driver;
use crate::header::{self, BodyKind};
use crate::message::{LnetHealth, LnetMsg, Role};
use crate::ni::Ni;
use crate::payload::BounceBuffer;

/// Why a message that arrived did not reach its buffer.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// The peer broke the protocol in this way.
    Malformed(&'static str),
    /// LNet turned it down, and has logged why.
    Rejected,
    /// The interface is not in service.
    Inactive,
    /// There was no memory for it.
    NoMemory,
}

/// A message that LNet did not take.
pub struct Unparsed {
    /// The cause.
    pub loss: Loss,
    /// Its bulk request, which must be refused.
    pub ticket: Option<Ticket>,
}

/// The number of [`Counted`]s.
static HELD: Atomic<u32> = Atomic::new(0);

/// How many immediate messages wait for LNet to find them a buffer, on all interfaces.
pub fn held_messages() -> u32 {
    HELD.load(Relaxed)
}

/// One immediate message that waits.
struct Counted(());

impl Counted {
    fn new() -> Self {
        HELD.add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        HELD.add(1u32.wrapping_neg(), Relaxed);
    }
}

/// A payload that LNet has yet to ask for.
///
/// # Invariants
///
/// The bytes of `Lent` are valid: [`Ni::parse`] replaces that variant before it returns.
enum RxPayload {
    Taken,
    Lent(*const [u8]),
    Copied {
        data: KVVec<u8>,
        hold: Option<Hold>,
        _counted: Counted,
    },
    Lost,
    Bulk(Ticket),
}

// SAFETY: Any thread may read the lent bytes while they are valid.
unsafe impl Send for RxPayload {}

/// The cookie that `lnet_parse` takes and `lnd_recv` gets back, as an `Arc`.
type Slot = Mutex<RxPayload>;

/// Not inlined, since lockdep compares the address of the name, which each crate would copy.
#[inline(never)]
fn new_slot() -> Option<Arc<Slot>> {
    Arc::pin_init(new_mutex!(RxPayload::Taken), GFP_KERNEL).ok()
}

/// Unused slots, about one for each CPU.
///
/// # Invariants
///
/// Each word is zero or owns an `Arc<Slot>` that holds [`RxPayload::Taken`].
pub(crate) struct Spares(KVec<Spare>);

#[repr(align(64))]
struct Spare(Atomic<usize>);

impl Spares {
    const MOST: u32 = 256;

    pub(crate) fn new() -> Result<Self> {
        let count = kernel::cpu::nr_cpu_ids().clamp(1, Self::MOST) as usize;
        let mut spares = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            spares.push(Spare(Atomic::new(0)), GFP_KERNEL)?;
        }
        Ok(Self(spares))
    }

    /// The one for this CPU. Moving to another CPU afterwards does no harm.
    fn local(&self) -> &Spare {
        let cpu = CpuId::current().as_u32() as usize;
        // PANIC: There is at least one.
        &self.0[cpu.checked_rem(self.0.len()).unwrap_or(0)]
    }
}

impl Spare {
    fn swap(&self, slot: Option<Arc<Slot>>) -> Option<Arc<Slot>> {
        let new = slot.map_or(0, |slot| slot.into_raw() as usize);
        let old = self.0.xchg(new, Full);
        // SAFETY: By the invariant of `Spares`, and the exchange made it ours.
        (old != 0).then(|| unsafe { Arc::from_raw(old as *const Slot) })
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        self.swap(None);
    }
}

impl<D: Driver> Ni<D> {
    /// Hands LNet a message from the peer with the given address on this net.
    ///
    /// It may sleep and call the driver. The caller must have reclaim I/O disabled. `hold` runs if
    /// an immediate message has to wait, and its result comes back in [`Driver::release`].
    /// `wait_for_memory` runs when an allocation has failed, and says whether to try again.
    pub fn parse(
        &self,
        from: u32,
        header: &[u8],
        body: Body<'_>,
        hold: impl Fn() -> Option<Hold>,
        mut wait_for_memory: impl FnMut() -> bool,
    ) -> Result<(), Unparsed> {
        let shape = BodyKind::of(&body);
        let payload = match body {
            // INVARIANT: Each path below drops or replaces it.
            Body::Immediate(data) => RxPayload::Lent(data),
            Body::Bulk(ticket) => RxPayload::Bulk(ticket),
        };
        let mut header = match header::decode(header, shape) {
            Ok(header) => header,
            Err(reason) => return Err(payload.unparsed(Loss::Malformed(reason))),
        };
        let Some(active) = self.active() else {
            return Err(payload.unparsed(Loss::Inactive));
        };
        let spare = self.spares.local();
        let slot = loop {
            match spare.swap(None).or_else(new_slot) {
                Some(slot) => break slot,
                None if wait_for_memory() => {}
                None => return Err(payload.unparsed(Loss::NoMemory)),
            }
        };
        *slot.lock() = payload;

        let mut from = self.net().nid(from);
        let cookie = slot.clone().into_raw();
        let direct_get = c_int::from(matches!(shape, BodyKind::Get(_)));
        // SAFETY: The interface is active and the header is checked. Only `deliver` sees the
        // cookie.
        let status = unsafe {
            let cookie = cookie.cast_mut().cast();
            bindings::lnet_parse(active.raw, &mut header, &mut from, cookie, direct_get)
        };

        let mut payload = slot.lock();
        if status < 0 {
            // SAFETY: After an error LNet does not use the cookie.
            drop(unsafe { Arc::from_raw(cookie) });
            return Err(mem::replace(&mut *payload, RxPayload::Taken).unparsed(Loss::Rejected));
        }
        while payload.keep(&hold).is_err() {
            // LNet may come for the lent bytes meanwhile.
            drop(payload);
            let again = wait_for_memory();
            payload = slot.lock();
            if !again && matches!(*payload, RxPayload::Lent(_)) {
                *payload = RxPayload::Lost;
                D::lost(Loss::NoMemory);
            }
        }
        if matches!(*payload, RxPayload::Taken) {
            drop(payload);
            spare.swap(Some(slot));
        }
        Ok(())
    }
}

impl RxPayload {
    fn unparsed(self, loss: Loss) -> Unparsed {
        let ticket = match self {
            Self::Bulk(ticket) => Some(ticket),
            _ => None,
        };
        Unparsed { loss, ticket }
    }

    /// Copies lent bytes.
    fn keep(&mut self, hold: impl FnOnce() -> Option<Hold>) -> Result<(), AllocError> {
        let Self::Lent(lent) = self else {
            return Ok(());
        };
        // SAFETY: By the type's invariant.
        let lent = unsafe { &**lent };
        let mut data = KVVec::new();
        data.extend_from_slice(lent, GFP_KERNEL | __GFP_NOWARN)?;
        let _counted = Counted::new();
        *self = Self::Copied {
            data,
            hold: hold(),
            _counted,
        };
        Ok(())
    }

    fn bytes(&self) -> Option<&[u8]> {
        match self {
            // SAFETY: By the type's invariant.
            Self::Lent(lent) => Some(unsafe { &**lent }),
            Self::Copied { data, .. } => Some(data),
            _ => None,
        }
    }
}

/// Moves the payload of `raw`, or discards it if that is null.
///
/// # Safety
///
/// The last three arguments must be those of a call of `lnd_recv`, which must return 0.
pub(crate) unsafe fn deliver<D: Driver>(
    interface: &D::Interface,
    cookie: *mut c_void,
    raw: *mut bindings::lnet_msg,
    sink: *mut bindings::iov_iter,
) {
    // SAFETY: The cookie owns a reference, and LNet gives it back once.
    let slot = unsafe { Arc::from_raw(cookie.cast::<Slot>()) };
    // SAFETY: The message is ours to finalize. Its pages are a sink, unless it is the REPLY that
    // LNet made of a direct GET, which is when the ticket is that of a GET.
    let own = |role| (!raw.is_null()).then(|| unsafe { LnetMsg::from_raw(raw, role) });

    // The lock keeps `parse` from returning while lent bytes are read.
    let mut guard = slot.lock();
    let payload = mem::replace(&mut *guard, RxPayload::Taken);
    if let RxPayload::Bulk(ticket) = payload {
        drop(guard);
        let message = own(match ticket.op() {
            rgni_client::Op::Put => Role::Sink,
            rgni_client::Op::Get => Role::Source,
        });
        return D::transfer(interface, ticket, message);
    }
    let outcome = own(Role::Sink).map(|message| {
        let moved = match payload.bytes() {
            _ if message.len() == 0 => Ok(Moved::Bytes(0)),
            None => Err(ENOMEM),
            Some(data) if message.is_device_memory() => {
                let wanted = data.get(..message.len() as usize).unwrap_or(data);
                BounceBuffer::copy_of(wanted).map(Moved::Aside)
            }
            // SAFETY: The iterator describes the message's pages, and stops at the wanted length.
            Some(data) => Ok(Moved::Bytes(unsafe {
                bindings::rgni_lnet_copy_to_iter(ptr::from_ref(data).cast(), data.len(), sink)
            } as u32)),
        };
        (message, moved)
    });
    // Ending a message can deliver another.
    drop(guard);
    if let RxPayload::Copied {
        hold: Some(hold), ..
    } = payload
    {
        D::release(interface, hold);
    }
    match outcome {
        Some((message, Ok(Moved::Bytes(len)))) => message.succeed(len),
        Some((message, Ok(Moved::Aside(copy)))) => D::fill_device_memory(interface, message, copy),
        Some((message, Err(error))) => message.fail(error, LnetHealth::Ok),
        None => {}
    }
}

/// Where an immediate payload went.
enum Moved {
    /// Into its sink.
    Bytes(u32),
    /// Into a copy, since the CPU must not touch its sink.
    Aside(KBox<BounceBuffer>),
}
