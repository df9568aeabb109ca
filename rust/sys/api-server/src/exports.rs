// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni.h`.

use core::ptr::NonNull;

use kernel::error::from_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::{Arc, Completion};
use rgni_base::noio;
use rgni_hal::Address;

use crate::bindings::{
    self, rgni_config, rgni_iface, rgni_ops, rgni_payload, rgni_peer_command, rgni_peer_info,
    rgni_request, rgni_settings, rgni_ticket,
};
use crate::fault_hook::{Hook, HOOK};
use crate::{convert, Client, Interface, Service, Token, SERVICE};

/// What a `struct rgni_iface` is.
struct Handle {
    interface: Arc<dyn Interface>,
    client_released: Arc<Completion>,
}

/// # Safety
///
/// `iface` must come from `rgni_open()`, and `rgni_close()` must not return within `'a`.
unsafe fn interface<'a>(iface: *mut rgni_iface) -> &'a dyn Interface {
    // SAFETY: By the caller's promise.
    unsafe { &*(*iface.cast::<Handle>()).interface }
}

fn service() -> Result<Arc<dyn Service>> {
    SERVICE.read(Arc::clone).ok_or(ENODEV)
}

/// Runs the body of a function that returns an errno.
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

exports! {
    unsafe fn rgni_interface_node(ifindex: c_int, address: u32, node: *mut c_int) -> c_int {
        errno(|| {
            let found = service()?.interface_node(ifindex, Address(address))?;
            // SAFETY: The caller gives a place for the result.
            unsafe { node.write(found) };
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
            let handle = KBox::new_uninit(GFP_KERNEL)?;
            // SAFETY: Both are valid during the call. The callbacks are until this call fails or
            // `rgni_close()` returns, and either waits for the client's release.
            let arguments = unsafe {
                convert::config(&*config).and_then(|it| Ok((it, Client::new(&*ops, context)?)))
            };
            let (config, (client, client_released)) = arguments.inspect_err(|&error| {
                if error == EINVAL {
                    pr_err!("an interface needs a name, CPU masks, receive() and complete()\n");
                }
            })?;
            let interface = service
                .open(&config, client)
                .inspect_err(|_| client_released.wait_for_completion())?;
            let handle = KBox::write(handle, Handle {
                interface: interface.clone(),
                client_released,
            });
            // SAFETY: The caller gives a place for the result.
            unsafe { iface.write(KBox::into_raw(handle).cast()) };
            interface.start();
            Ok(())
        })
    }

    unsafe fn rgni_shutdown(iface: *mut rgni_iface) {
        // SAFETY: The interface is open.
        noio::scope(|| unsafe { interface(iface) }.shutdown());
    }

    unsafe fn rgni_close(iface: *mut rgni_iface) {
        let handle = iface.cast::<Handle>();
        noio::scope(|| {
            // SAFETY: The interface is open. Callbacks may use it too, so this only borrows it.
            let shared = unsafe { &*handle };
            shared.interface.close();
            shared.client_released.wait_for_completion();
            // SAFETY: `rgni_open()` made the box. No callback runs, and the caller is done with it.
            drop(unsafe { KBox::from_raw(handle) });
        });
    }

    unsafe fn rgni_configure(iface: *mut rgni_iface, settings: *const rgni_settings) -> c_int {
        // SAFETY: The interface is open, and the settings are valid during the call.
        errno(|| unsafe { interface(iface).configure(&*settings) })
    }

    unsafe fn rgni_submit(
        iface: *mut rgni_iface,
        request: *const rgni_request,
        token: *mut c_void,
    ) -> c_int {
        // SAFETY: The interface is open, and the request is valid during the call. Its pages are
        // ours until the call fails or completes.
        errno(|| unsafe {
            let pages = convert::pages(&(*request).payload)?;
            interface(iface).submit(&convert::request(&*request)?, pages, Token(token))
        })
    }

    unsafe fn rgni_accept(
        iface: *mut rgni_iface,
        ticket: *const rgni_ticket,
        payload: *const rgni_payload,
        token: *mut c_void,
    ) -> c_int {
        // SAFETY: The interface is open, and the rest is valid during the call. The pages are ours
        // until the call fails or completes.
        let (interface, ticket, pages) = unsafe {
            (interface(iface), convert::ticket(&*ticket), convert::pages(&*payload))
        };
        errno(|| {
            let pages = pages.inspect_err(|_| interface.refuse(ticket))?;
            interface.accept(ticket, pages, Token(token))
        })
    }

    unsafe fn rgni_refuse(iface: *mut rgni_iface, ticket: *const rgni_ticket) {
        // SAFETY: The interface is open, and the ticket is valid during the call.
        noio::scope(|| unsafe { interface(iface).refuse(convert::ticket(&*ticket)) });
    }

    unsafe fn rgni_peer_at(iface: *mut rgni_iface, index: u32, info: *mut rgni_peer_info) -> c_int {
        errno(|| {
            // SAFETY: The interface is open.
            let peer = unsafe { interface(iface) }.peer_at(index).ok_or(ENOENT)?;
            // SAFETY: The caller gives a place for the result.
            unsafe { info.write(peer.into()) };
            Ok(())
        })
    }

    unsafe fn rgni_peer_control(
        iface: *mut rgni_iface,
        peer: u32,
        command: rgni_peer_command,
    ) -> c_int {
        // SAFETY: The interface is open.
        let interface = unsafe { interface(iface) };
        errno(|| interface.peer_control(convert::peer(peer), convert::command(command)?))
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
        // SAFETY: The interface is open, and the caller is showing the file.
        let (interface, file) = unsafe { (interface(iface), SeqFile::from_raw(file)) };
        if let Some(report) = convert::report(report) {
            noio::scope(|| interface.report(report, convert::peer(peer), file));
        }
    }

    unsafe fn rgni_clear_stats(iface: *mut rgni_iface) {
        // SAFETY: The interface is open.
        noio::scope(|| unsafe { interface(iface) }.clear_stats());
    }

    unsafe fn rgni_set_fault_hook(
        armed: *const c_ulong,
        hit: Option<unsafe extern "C" fn(u32) -> bool>,
    ) {
        HOOK.withdraw();
        // INVARIANT: The caller keeps both valid until the next call has returned.
        let hook = NonNull::new(armed.cast_mut()).zip(hit).map(|(armed, hit)| Hook { armed, hit });
        let hooked = hook.is_some_and(|hook| {
            HOOK.publish(hook)
                .inspect_err(|error| pr_err!("cannot set the fault hook: {:?}\n", error))
                .is_ok()
        });
        if let Ok(service) = service() {
            service.set_fault_hooked(hooked);
        }
    }
}
