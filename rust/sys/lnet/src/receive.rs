// SPDX-License-Identifier: GPL-2.0

//! From the arrival of a message to LNet's call for its payload.
//!
//! That call nearly always comes from inside `lnet_parse`, and then an immediate payload is
//! copied once and nothing is allocated. But it can come at any later time and on any thread,
//! with or without the warning of an eager receive. A payload that is still unclaimed when
//! `lnet_parse` returns is therefore copied aside, within a limit on the number of such copies.

use core::{mem, ptr};

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::cpu::CpuId;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_client::{Body, Ticket};

use crate::bindings;
use crate::driver::Driver;
use crate::header::{self, Shape};
use crate::message::{Health, Message, Role};
use crate::ni::Ni;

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
    /// It had to wait, and [`Driver::eager_limit`] messages already do.
    NoCredit,
    /// It was immediate, and its buffer is a GPU's.
    DeviceMemory,
}

/// A message that LNet did not take.
pub struct Unparsed {
    /// The cause.
    pub loss: Loss,
    /// Its bulk request, which must be refused.
    pub ticket: Option<Ticket>,
}

/// The number of [`Credit`]s.
static HELD: Atomic<u32> = Atomic::new(0);

/// How many immediate messages wait for LNet to find them a buffer, on all interfaces.
pub fn held_messages() -> u32 {
    HELD.load(Relaxed)
}

/// The right of one immediate message to wait.
struct Credit(());

impl Credit {
    fn take(limit: u32) -> Option<Self> {
        let before = HELD.fetch_add(1, Relaxed);
        let credit = Self(());
        (before < limit).then_some(credit)
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        HELD.add(1u32.wrapping_neg(), Relaxed);
    }
}

/// A payload that LNet has yet to ask for.
///
/// # Invariants
///
/// The bytes of `Lent` are valid: [`Ni::parse`] replaces that variant before it returns.
enum Payload {
    Taken,
    Lent(*const [u8], Option<Credit>),
    Copied { data: KVVec<u8>, _credit: Credit },
    Lost,
    Bulk(Ticket),
}

// SAFETY: Any thread may read the lent bytes while they are valid.
unsafe impl Send for Payload {}

/// The cookie that `lnet_parse` takes and `lnd_recv` gets back, as an `Arc`.
type Slot = Mutex<Payload>;

/// Not inlined, since lockdep compares the address of the name, which each crate would copy.
#[inline(never)]
fn new_slot() -> Option<Arc<Slot>> {
    Arc::pin_init(new_mutex!(Payload::Taken), GFP_KERNEL).ok()
}

/// Unused slots, about one for each CPU.
///
/// # Invariants
///
/// Each word is zero or owns an `Arc<Slot>` that holds [`Payload::Taken`].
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
    /// It may sleep and call the driver. The caller must have reclaim I/O disabled.
    pub fn parse(&self, from: u32, header: &[u8], body: Body<'_>) -> Result<(), Unparsed> {
        let shape = Shape::of(&body);
        let payload = match body {
            // INVARIANT: Each path below drops or replaces it.
            Body::Immediate(data) => Payload::Lent(data, None),
            Body::Bulk(ticket) => Payload::Bulk(ticket),
        };
        let mut header = match header::decode(header, shape) {
            Ok(header) => header,
            Err(reason) => return Err(payload.unparsed(Loss::Malformed(reason))),
        };
        let Some(active) = self.active() else {
            return Err(payload.unparsed(Loss::Inactive));
        };
        let spare = self.spares.local();
        let Some(slot) = spare.swap(None).or_else(new_slot) else {
            return Err(payload.unparsed(Loss::NoMemory));
        };
        *slot.lock() = payload;

        let mut from = self.net().nid(from);
        let cookie = slot.clone().into_raw();
        let direct_get = c_int::from(matches!(shape, Shape::Get(_)));
        // SAFETY: The interface is active and the header is checked. Only `deliver` and `reserve`
        // see the cookie.
        let status = unsafe {
            let cookie = cookie.cast_mut().cast();
            bindings::lnet_parse(active.raw, &mut header, &mut from, cookie, direct_get)
        };

        let mut payload = slot.lock();
        if status < 0 {
            // SAFETY: After an error LNet does not use the cookie.
            drop(unsafe { Arc::from_raw(cookie) });
            return Err(mem::replace(&mut *payload, Payload::Taken).unparsed(Loss::Rejected));
        }
        if matches!(*payload, Payload::Taken) {
            drop(payload);
            spare.swap(Some(slot));
        } else if let Err(loss) = payload.keep(D::eager_limit()) {
            *payload = Payload::Lost;
            D::lost(loss);
        }
        Ok(())
    }
}

impl Payload {
    fn unparsed(self, loss: Loss) -> Unparsed {
        let ticket = match self {
            Self::Bulk(ticket) => Some(ticket),
            _ => None,
        };
        Unparsed { loss, ticket }
    }

    /// Copies lent bytes.
    fn keep(&mut self, limit: u32) -> Result<(), Loss> {
        let Self::Lent(lent, credit) = self else {
            return Ok(());
        };
        let credit = credit.take().or_else(|| Credit::take(limit));
        let _credit = credit.ok_or(Loss::NoCredit)?;
        // SAFETY: By the type's invariant.
        let lent = unsafe { &**lent };
        let mut data = KVVec::new();
        data.extend_from_slice(lent, GFP_KERNEL | __GFP_NOWARN)
            .map_err(|_| Loss::NoMemory)?;
        *self = Self::Copied { data, _credit };
        Ok(())
    }

    fn bytes(&self) -> Option<&[u8]> {
        match self {
            // SAFETY: By the type's invariant.
            Self::Lent(lent, _) => Some(unsafe { &**lent }),
            Self::Copied { data, .. } => Some(data),
            _ => None,
        }
    }
}

/// Decides whether a message may wait for a buffer. If not, LNet drops it and still delivers.
///
/// # Safety
///
/// `cookie` must come from [`Ni::parse`], and [`deliver`] must not have had it yet.
pub(crate) unsafe fn reserve<D: Driver>(cookie: *mut c_void) -> Result {
    // SAFETY: By the caller's promise, the cookie still owns a reference.
    let slot = unsafe { &*cookie.cast::<Slot>() };
    match &mut *slot.lock() {
        Payload::Lent(_, credit @ None) => {
            *credit = Credit::take(D::eager_limit());
            if credit.is_none() {
                D::lost(Loss::NoCredit);
                return Err(ENOMEM);
            }
            Ok(())
        }
        Payload::Lost => Err(ENOMEM),
        _ => Ok(()),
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
    let own = |role| (!raw.is_null()).then(|| unsafe { Message::from_raw(raw, role) });

    // The lock keeps `parse` from returning while lent bytes are read.
    let mut guard = slot.lock();
    let payload = mem::replace(&mut *guard, Payload::Taken);
    if let Payload::Bulk(ticket) = payload {
        drop(guard);
        let message = own(match ticket.op() {
            rgni_client::Op::Put => Role::Sink,
            rgni_client::Op::Get => Role::Source,
        });
        return D::transfer(interface, ticket, message);
    }
    let Some(message) = own(Role::Sink) else {
        return;
    };
    let copied = match payload.bytes() {
        _ if message.len() == 0 => Ok(0),
        None => Err(ENOMEM),
        Some(_) if message.is_device_memory() => {
            D::lost(Loss::DeviceMemory);
            Err(EFAULT)
        }
        // SAFETY: The iterator describes the message's pages, and stops at the wanted length.
        Some(data) => Ok(unsafe {
            bindings::rgni_lnet_copy_to_iter(ptr::from_ref(data).cast(), data.len(), sink) as u32
        }),
    };
    drop((payload, guard));
    match copied {
        Ok(len) => message.succeed(len),
        Err(error) => message.fail(error, Health::Ok),
    }
}
