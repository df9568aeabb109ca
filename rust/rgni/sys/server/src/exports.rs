// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni.h`.

use core::mem::{ManuallyDrop, MaybeUninit};
use core::ptr::{self, NonNull};

use kernel::error::from_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::Arc;
use rgni_base::noio;

use crate::arguments::{self, RawTicket};
use crate::bindings::{
    self, rgni_config, rgni_iface, rgni_ops, rgni_payload, rgni_peer_command, rgni_peer_info,
    rgni_request, rgni_settings, rgni_ticket,
};
use crate::client::{ApiClient, ClientRecord, TokenPurpose};
use crate::fault_hook::{Hook, HOOK};
use crate::leftovers::Listing;
use crate::ops::{IfaceOps, NodeOps, SERVICE};

/// What a `struct rgni_iface` is.
///
/// # Invariants
///
/// `client` is valid wherever the handle may be used. `rgni_close()` gives up its reference early,
/// but from then on only callbacks use the handle, and each runs under a reference of its own.
struct Handle {
    interface: Arc<dyn IfaceOps>,
    client: ManuallyDrop<ApiClient>,
    record: Arc<ClientRecord>,
    _listing: Listing,
}

/// # Safety
///
/// `pointer` must be null, or point to a value that stays unchanged for `'a`.
unsafe fn argument<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: By the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(EINVAL)
}

/// # Safety
///
/// `pointer` must be null, or point to room that nothing else uses for `'a`.
unsafe fn place<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: By the caller's promise.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or(EINVAL)
}

/// # Safety
///
/// `iface` must be null or come from `rgni_open()`, and `rgni_close()` must not succeed within
/// `'a`.
unsafe fn handle<'a>(iface: *mut rgni_iface) -> Result<&'a Handle> {
    // SAFETY: By the caller's promise.
    unsafe { argument(iface.cast::<Handle>()) }
}

/// # Safety
///
/// As for [`handle`].
unsafe fn interface<'a>(iface: *mut rgni_iface) -> Result<&'a dyn IfaceOps> {
    // SAFETY: By the caller's promise.
    Ok(&*unsafe { handle(iface) }?.interface)
}

/// Runs the body of a function that has no result, unless the interface is null.
///
/// # Safety
///
/// As for [`handle`], for the time of the call.
unsafe fn with(iface: *mut rgni_iface, body: impl FnOnce(&dyn IfaceOps)) {
    // SAFETY: By the caller's promise.
    if let Ok(interface) = unsafe { interface(iface) } {
        noio::scope(|| body(interface));
    }
}

fn service() -> Result<Arc<dyn NodeOps>> {
    SERVICE.read(Arc::clone).ok_or(ENODEV)
}

/// Runs the body of a function that returns an errno.
#[inline(always)]
fn errno(body: impl FnOnce() -> Result) -> c_int {
    from_result(|| noio::scope(body).map(|()| 0))
}

/// Defines functions under their C names, and fails to compile if the header disagrees.
macro_rules! exports {
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        /// # Safety
        ///
        /// The arguments must be as the header describes them.
        #[no_mangle]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? $body

        const _: [unsafe extern "C" fn($($type),*) $(-> $result)?; 2] = [$name, bindings::$name];
    )*};
}

mod atomic;
mod channel;
mod port;

exports! {
    unsafe fn rgni_interface_node(ifindex: c_int, address: u32, node: *mut c_int) -> c_int {
        errno(|| {
            let found = service()?.interface_node(ifindex, address)?;
            // SAFETY: The caller gives a place for the result.
            unsafe { place(node) }?.write(found);
            Ok(())
        })
    }

    unsafe fn rgni_open(
        config: *const rgni_config,
        ops: *const rgni_ops,
        context: *mut c_void,
        iface: *mut *mut rgni_iface,
    ) -> c_int {
        errno(|| {
            let service = service()?;
            let handle = KBox::<Handle>::new_uninit(GFP_KERNEL)?;
            // SAFETY: Both are valid during the call.
            let (config, ops) = unsafe { (argument(config)?, argument(ops)?) };
            let iface = NonNull::new(iface).ok_or(EINVAL)?;
            // SAFETY: The pointers are valid during the call, and the callbacks until it fails or
            // `rgni_close()` succeeds, and either waits for the client's release.
            let checked = unsafe {
                arguments::config(config).and_then(|it| Ok((it, ApiClient::new(ops, context)?)))
            };
            let (config, (client, record)) = checked.inspect_err(|&error| {
                if error == EINVAL {
                    pr_err!("an interface needs a name, CPU masks, receive(), complete() and known flags\n");
                }
            })?;
            let code = ops.receive.map_or(0, |receive| receive as usize);
            // SAFETY: There is a service. The listing goes with an error below, or with the handle.
            let _listing = unsafe { Listing::new(handle.as_ptr().cast(), code) }?;
            let interface = match service.open(&config, client.clone()) {
                Ok(interface) => interface,
                Err(error) => {
                    drop(client);
                    record.released.wait_for_completion();
                    return Err(error);
                }
            };
            let handle = KBox::write(handle, Handle {
                interface: interface.clone(),
                client: ManuallyDrop::new(client),
                record,
                _listing,
            });
            // SAFETY: The caller gives a place for the result.
            unsafe { iface.as_ptr().write(KBox::into_raw(handle).cast()) };
            interface.start();
            Ok(())
        })
    }

    unsafe fn rgni_shutdown(iface: *mut rgni_iface) {
        // SAFETY: The interface is open.
        unsafe { with(iface, |interface| interface.shutdown()) };
    }

    unsafe fn rgni_close(iface: *mut rgni_iface) -> c_int {
        errno(|| {
            // SAFETY: The interface is open. Callbacks may use it too, so this only borrows it.
            let shared = unsafe { handle(iface) }?;
            shared.interface.close()?;
            // SAFETY: This is the one call that succeeds, and nothing else drops the field.
            drop(unsafe { ptr::read(&*shared.client) });
            shared.record.released.wait_for_completion();
            // SAFETY: `rgni_open()` made the box. No callback runs, and the caller is done with it.
            drop(unsafe { KBox::from_raw(iface.cast::<Handle>()) });
            Ok(())
        })
    }

    unsafe fn rgni_configure(iface: *mut rgni_iface, settings: *const rgni_settings) -> c_int {
        // SAFETY: The interface is open, and the settings are valid during the call.
        errno(|| unsafe { interface(iface)?.configure(argument(settings)?) })
    }

    unsafe fn rgni_submit(
        iface: *mut rgni_iface,
        request: *const rgni_request,
        token: *mut c_void,
    ) -> c_int {
        // SAFETY: The interface is open, and the request is valid during the call. Its payload is
        // ours until the call fails or completes, and that of a GET is a sink.
        errno(|| unsafe {
            let (handle, asked) = (handle(iface)?, argument(request)?);
            let request = arguments::request(asked)?;
            handle.client.lend(&asked.payload, request.get, TokenPurpose::Message(token), |lent| {
                handle.interface.submit(&request, lent)
            })
        })
    }

    unsafe fn rgni_accept(
        iface: *mut rgni_iface,
        ticket: *const rgni_ticket,
        payload: *const rgni_payload,
        token: *mut c_void,
    ) -> c_int {
        // SAFETY: The interface is open, and the rest is valid during the call. The payload is
        // ours until the call fails or completes, and that for a peer's PUT is a sink.
        errno(|| unsafe {
            let (handle, ticket) = (handle(iface)?, RawTicket::from_c(argument(ticket)?));
            let accepted = argument(payload).and_then(|payload| {
                handle.client.lend(payload, !ticket.get, TokenPurpose::Message(token), |lent| {
                    handle.interface.accept(ticket, lent)
                })
            });
            accepted.inspect_err(|_| handle.interface.refuse(ticket))
        })
    }

    unsafe fn rgni_refuse(iface: *mut rgni_iface, ticket: *const rgni_ticket) {
        // SAFETY: The interface is open, and the ticket is valid during the call.
        unsafe {
            if let Ok(ticket) = argument(ticket) {
                with(iface, |interface| interface.refuse(RawTicket::from_c(ticket)));
            }
        }
    }

    unsafe fn rgni_hold(iface: *mut rgni_iface, peer: u32, limit: u32, spare: u32) -> c_int {
        // SAFETY: The interface is open.
        errno(|| unsafe { interface(iface) }?.hold(peer, limit, spare))
    }

    unsafe fn rgni_release(iface: *mut rgni_iface, peer: u32) -> c_int {
        // SAFETY: The interface is open.
        errno(|| unsafe { interface(iface) }?.release(peer))
    }

    unsafe fn rgni_peer_at(iface: *mut rgni_iface, index: u32, info: *mut rgni_peer_info) -> c_int {
        errno(|| {
            // SAFETY: The interface is open.
            let peer = unsafe { interface(iface) }?.peer_at(index).ok_or(ENOENT)?;
            // SAFETY: The caller gives a place for the result.
            unsafe { place(info) }?.write(peer);
            Ok(())
        })
    }

    unsafe fn rgni_peer_control(
        iface: *mut rgni_iface,
        peer: u32,
        command: rgni_peer_command,
    ) -> c_int {
        // SAFETY: The interface is open.
        errno(|| unsafe { interface(iface) }?.peer_control(peer, command))
    }

    unsafe fn rgni_quiesce_limit() -> u32 {
        SERVICE.read(|service| service.quiesce_limit()).unwrap_or(0)
    }

    unsafe fn rgni_quiesce(seconds: u32) -> c_int {
        errno(|| service()?.quiesce(seconds))
    }

    unsafe fn rgni_resume() {
        if let Ok(service) = service() {
            noio::scope(|| service.resume());
        }
    }

    unsafe fn rgni_is_quiesced() -> bool {
        service().is_ok_and(|service| service.is_quiesced())
    }

    unsafe fn rgni_reset() -> c_int {
        errno(|| service()?.reset())
    }

    unsafe fn rgni_report(
        iface: *mut rgni_iface,
        report: bindings::rgni_report,
        peer: u32,
        file: *mut kernel::bindings::seq_file,
    ) {
        if !file.is_null() {
            // SAFETY: The interface is open, and the caller is showing the file.
            unsafe {
                let file = SeqFile::from_raw(file);
                with(iface, |interface| interface.report(report, peer, file));
            }
        }
    }

    unsafe fn rgni_clear_stats(iface: *mut rgni_iface) {
        // SAFETY: The interface is open.
        unsafe { with(iface, |interface| interface.clear_stats()) };
    }

    unsafe fn rgni_set_fault_hook(
        armed: *const c_ulong,
        hit: Option<unsafe extern "C" fn(u32) -> bool>,
    ) {
        HOOK.withdraw();
        // INVARIANT: The caller keeps both valid until the next call has returned.
        let hook = NonNull::new(armed.cast_mut()).zip(hit).map(|(armed, hit)| Hook { armed, hit });
        if let Some(Err(error)) = hook.map(|hook| HOOK.publish(hook)) {
            pr_err!("cannot set the fault hook: {:?}\n", error);
        }
    }
}
