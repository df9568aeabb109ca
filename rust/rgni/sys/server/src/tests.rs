// SPDX-License-Identifier: GPL-2.0

//! Calls the exported functions as a C module would. Needs a verbs device on 192.0.2.1.

use core::ptr;

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};
use kernel::time::{delay::fsleep, Delta};
use rgni_base::errno::{EADDRINUSE, EDEADLK, ESHUTDOWN, ESTALE};
use rgni_base::time::now_us;

use crate::arguments::RawTicket;
use crate::bindings::*;

const ADDRESS: u32 = 0xc000_0201;
/// An address on the same subnet that no guest has.
const NOBODY: u32 = 0xc000_02fe;

static NO_DMA_OPS: rgni_dma_ops = rgni_dma_ops {
    map: None,
    unmap: None,
};

/// What the callbacks saw.
struct Seen {
    iface: Atomic<usize>,
    received: Atomic<u32>,
    /// By fate.
    completed: [Atomic<u32>; 4],
    events: [Atomic<u32>; 8],
    reset_in_callback: Atomic<i32>,
}

/// # Safety
///
/// Only the interface of an [`Open`] may call it.
unsafe extern "C" fn receive(context: *mut c_void, message: *const rgni_message) {
    // SAFETY: The context is a `Seen` that holds the open interface, and the message is valid.
    unsafe {
        let (seen, message) = (&*context.cast::<Seen>(), &*message);
        if message.kind != RGNI_ARRIVED_IMMEDIATE {
            rgni_refuse(seen.iface.load(Acquire) as *mut _, &message.ticket);
        }
        seen.reset_in_callback.store(rgni_reset(), Release);
        seen.received.fetch_add(1, Full);
    }
}

/// # Safety
///
/// Only the interface of an [`Open`] may call it.
unsafe extern "C" fn complete(context: *mut c_void, _: *mut c_void, end: *const rgni_completion) {
    // SAFETY: The context is a `Seen`, and the completion is valid.
    let (seen, end) = unsafe { (&*context.cast::<Seen>(), &*end) };
    seen.completed[end.fate as usize].fetch_add(1, Full);
}

/// # Safety
///
/// Only the interface of an [`Open`] may call it.
unsafe extern "C" fn event(context: *mut c_void, event: rgni_event, _: u32, _: c_int) {
    // SAFETY: The context is a `Seen`.
    unsafe { &*context.cast::<Seen>() }.events[event as usize].fetch_add(1, Full);
}

extern "C" fn admit(_: *mut c_void, _: *const rgni_record) -> bool {
    true
}

/// A channel with one filter.
fn channel(admit: Option<unsafe extern "C" fn(*mut c_void, *const rgni_record) -> bool>) -> u64 {
    let config = rgni_channel_config {
        name: c"kunit".as_char_ptr(),
        address: ADDRESS,
        ..Default::default()
    };
    let mut filter = rgni_filter {
        admit,
        ..Default::default()
    };
    (filter.value.method, filter.mask.method) = (RGNI_MAD_SEND as u8, u8::MAX);
    let mut channel = 0;
    // SAFETY: The arguments are valid, and the callback needs no context.
    unsafe {
        rgni_channel_open(&config, &mut channel);
        rgni_channel_add_filter(channel, &filter, &mut 0);
    }
    channel
}

/// An interface with three threads.
struct Open(KBox<Seen>);

impl Open {
    fn new(adjust: fn(&mut rgni_config)) -> Result<Self> {
        let has_address = |&index: &i32| {
            // SAFETY: There is a place for the result.
            unsafe { rgni_interface_node(index, ADDRESS, &mut 0) == 0 }
        };
        let cpus = [ptr::null(); 3];
        let mut config = rgni_config {
            name: c"kunit".as_char_ptr(),
            ifindex: (2..16).find(has_address).ok_or(ENODEV)?,
            address: ADDRESS,
            service: 0x6b75_6e69,
            max_immediate: 1024,
            transfers: 4,
            handshakes: 4,
            queue_entries: 1024,
            thread_cpus: cpus.as_ptr(),
            threads: 3,
            tos: -1,
            retry_count: 7,
            rnr_retry_count: 7,
            ack_timeout: 16,
            settings: rgni_settings {
                timeout: 60,
                min_reconnect: 1,
                max_reconnect: 1,
                credits: 8,
                poll_budget: 1,
                ..Default::default()
            },
            ..Default::default()
        };
        adjust(&mut config);
        let ops = rgni_ops {
            receive: Some(receive),
            complete: Some(complete),
            event: Some(event),
            atomic: None,
        };
        let seen = Seen {
            iface: Atomic::new(0),
            received: Atomic::new(0),
            completed: core::array::from_fn(|_| Atomic::new(0)),
            events: core::array::from_fn(|_| Atomic::new(0)),
            reset_in_callback: Atomic::new(0),
        };
        let seen = KBox::new(seen, GFP_KERNEL)?;
        let (context, iface) = (ptr::from_ref(&*seen).cast_mut(), seen.iface.as_ptr());
        // SAFETY: The arguments are valid, and the context stays until the interface is closed.
        kernel::error::to_result(unsafe {
            rgni_open(&config, &ops, context.cast(), iface.cast())
        })?;
        Ok(Self(seen))
    }

    fn raw(&self) -> *mut rgni_iface {
        self.0.iface.load(Acquire) as *mut _
    }

    fn submit(&self, peer: u32, adjust: fn(&mut rgni_request)) -> Result {
        let mut request = rgni_request {
            peer,
            flags: RGNI_CONFIRM,
            ..Default::default()
        };
        adjust(&mut request);
        // SAFETY: The interface is open, and the request's pointers are null or static.
        kernel::error::to_result(unsafe { rgni_submit(self.raw(), &request, ptr::null_mut()) })
    }

    fn control(&self, peer: u32, command: rgni_peer_command) -> Result {
        // SAFETY: The interface is open.
        kernel::error::to_result(unsafe { rgni_peer_control(self.raw(), peer, command) })
    }

    fn peer_at(&self, index: u32) -> Option<u32> {
        let mut info = rgni_peer_info::default();
        // SAFETY: The interface is open.
        (unsafe { rgni_peer_at(self.raw(), index, &mut info) } == 0).then_some(info.address)
    }

    fn completed(&self, fate: rgni_fate, count: u32) -> bool {
        reaches(&self.0.completed[fate as usize], count)
    }

    fn heard(&self, event: rgni_event, count: u32) -> bool {
        reaches(&self.0.events[event as usize], count)
    }

    fn close(&self) {
        let iface = self.raw();
        if !iface.is_null() {
            // SAFETY: The interface is open.
            unsafe { rgni_close(iface) };
            self.0.iface.store(0, Release);
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
    }
}

/// Whether the counter comes to exactly `count`, within twenty seconds.
fn reaches(counter: &Atomic<u32>, count: u32) -> bool {
    let deadline = now_us() + 20_000_000;
    while counter.load(Acquire) < count && now_us() < deadline {
        fsleep(Delta::from_millis(1));
    }
    counter.load(Acquire) == count
}

/// Fails a case by returning, so that its interface is closed. `assert!` would end the thread.
#[track_caller]
fn ensure(holds: bool) -> Result {
    if !holds {
        pr_err!(
            "line {} does not hold\n",
            core::panic::Location::caller().line()
        );
    }
    holds.then_some(()).ok_or(EINVAL)
}

#[kunit_tests(rgni_api)]
mod cases {
    use super::*;

    #[test]
    fn bad_arguments_are_refused() -> Result {
        ensure(Open::new(|it| it.threads = 0).err() == Some(EINVAL))?;
        ensure(Open::new(|it| it.name = ptr::null()).err() == Some(EINVAL))?;
        ensure(Open::new(|it| it.settings.timeout = 0).err() == Some(EINVAL))?;
        ensure(Open::new(|it| (it.ifindex, it.address) = (1, 0x7f00_0001)).err() == Some(ENODEV))?;
        let open = Open::new(|_| ())?;
        ensure(Open::new(|_| ()).err() == Some(EADDRINUSE))?;
        let spoilers: [fn(&mut rgni_request); 7] = [
            |it| it.peer = RGNI_ALL_PEERS,
            |it| it.op = 2,
            |it| it.flags = 2 * RGNI_FAIL_FAST_REMOTE,
            |it| it.header_len = 1,
            |it| it.payload.len = 1,
            |it| (it.payload.device_memory, it.payload.dma_ops) = (true, &NO_DMA_OPS),
            |it| it.payload.len = RGNI_MAX_PAYLOAD + 1,
        ];
        for spoil in spoilers {
            ensure(open.submit(ADDRESS, spoil) == Err(EINVAL))?;
        }
        let (ticket, payload) = (rgni_ticket::default(), rgni_payload::default());
        // SAFETY: The interface is open, and the payload is empty.
        let stale = unsafe { rgni_accept(open.raw(), &ticket, &payload, ptr::null_mut()) };
        ensure(stale == ESTALE.to_errno())
    }

    #[test]
    fn held_messages_pause_their_sender() -> Result {
        let open = Open::new(|_| ())?;
        // SAFETY: The interface is open.
        let hold = |peer| unsafe { rgni_hold(open.raw(), peer, 1, 0) };
        // SAFETY: Likewise.
        let release = |peer| unsafe { rgni_release(open.raw(), peer) };
        ensure(hold(NOBODY) == ENOENT.to_errno())?;
        open.submit(ADDRESS, |_| ())?;
        ensure(open.completed(RGNI_DELIVERED, 1) && hold(ADDRESS) == 0)?;
        let info = || {
            let mut info = rgni_peer_info::default();
            // SAFETY: The interface is open.
            unsafe { rgni_peer_at(open.raw(), 0, &mut info) };
            info
        };
        // Those that leave before the pause is heard of still arrive.
        let waiting = (2..100).find(|_| {
            let submitted = open.submit(ADDRESS, |_| ()).is_ok();
            fsleep(Delta::from_millis(200));
            submitted && info().queued > 0
        });
        ensure(release(ADDRESS) == 0 && release(ADDRESS) == ENOENT.to_errno())?;
        ensure(waiting.is_some_and(|count| open.completed(RGNI_DELIVERED, count)))
    }

    #[test]
    fn a_ticket_keeps_its_verb() {
        for get in [false, true] {
            let (peer, id) = (u32::MAX, [1, 2]);
            let ticket = RawTicket { peer, get, id };
            assert_eq!(RawTicket::from_c(&ticket.to_c()), ticket);
        }
    }

    #[test]
    fn messages_wait_out_a_quiesce_and_a_reset() -> Result {
        let open = Open::new(|_| ())?;
        open.submit(ADDRESS, |_| ())?;
        ensure(open.completed(RGNI_DELIVERED, 1) && reaches(&open.0.received, 1))?;
        ensure(open.0.reset_in_callback.load(Acquire) == EDEADLK.to_errno())?;

        // SAFETY: These have no requirements.
        let quiesced = unsafe { rgni_quiesce(30) == 0 && rgni_is_quiesced() };
        let submitted = (0..20).try_for_each(|_| open.submit(ADDRESS, |_| ()));
        // SAFETY: Likewise.
        let reset = unsafe { rgni_reset() } == 0;
        let waited = open.completed(RGNI_DELIVERED, 1);
        // SAFETY: Likewise.
        unsafe { rgni_resume() };
        ensure(quiesced && submitted.is_ok() && reset && waited)?;

        ensure(open.completed(RGNI_DELIVERED, 21) && reaches(&open.0.received, 21))?;
        let events = [RGNI_QUIESCED, RGNI_RESET_DONE, RGNI_RESUMED, RGNI_PEER_UP];
        ensure(events.into_iter().all(|event| open.heard(event, 1)))?;

        open.submit(ADDRESS, |it| it.flags = RGNI_BULK)?;
        ensure(open.completed(RGNI_REFUSED, 1))
    }

    #[test]
    fn peers_are_listed_across_threads() -> Result {
        let open = Open::new(|_| ())?;
        for peer in NOBODY - 9..=NOBODY {
            open.control(peer, RGNI_ADD_PEER)?;
        }
        let listed = (0..11).map_while(|index| open.peer_at(index));
        ensure(listed.fold(0, |set, peer| set ^ (1 << (NOBODY - peer))) == 0x3ff)?;
        ensure(open.peer_at(7).is_some() && open.peer_at(7) == open.peer_at(7))?;
        ensure(open.control(ADDRESS, RGNI_DISCONNECT) == Err(ENOENT))?;
        open.control(RGNI_ALL_PEERS, RGNI_DELETE_PEER)?;
        ensure(open.peer_at(0).is_none())
    }

    #[test]
    fn what_a_module_leaves_open_is_closed() -> Result {
        let open = Open::new(|_| ())?;
        open.submit(NOBODY, |_| ())?;
        let (calling, plain) = (channel(Some(admit)), channel(None));
        open.0.iface.store(0, Release);
        let ours = [receive as *const () as usize, admit as *const () as usize];
        // SAFETY: The interface is forgotten.
        unsafe { crate::leftovers::close(&|code| ours.contains(&code)) };
        // SAFETY: A number that is stale is refused.
        let closed = unsafe { [rgni_channel_close(calling), rgni_channel_close(plain)] };
        ensure(closed == [EBADF.to_errno(), 0])?;
        ensure(open.0.completed[RGNI_NOT_SENT as usize].load(Acquire) == 1)?;
        Open::new(|_| ()).map(drop)
    }

    #[test]
    fn closing_completes_what_waits() -> Result {
        let open = Open::new(|_| ())?;
        (0..5).try_for_each(|_| open.submit(NOBODY, |_| ()))?;
        // SAFETY: The interface is open.
        unsafe { rgni_shutdown(open.raw()) };
        ensure(open.submit(NOBODY, |_| ()) == Err(ESHUTDOWN))?;
        open.close();
        ensure(open.0.completed[RGNI_NOT_SENT as usize].load(Acquire) == 5)
    }
}
