// SPDX-License-Identifier: GPL-2.0

//! The functions of `include/rgni_channel.h`.

use kernel::error::from_result;
use kernel::prelude::*;
use rgni_base::noio;

use super::{argument, errno, place, service};
use crate::bindings::{self, rgni_channel_config, rgni_filter, rgni_mad, rgni_record};
use crate::{arguments, channel};

exports! {
    unsafe fn rgni_channel_open(config: *const rgni_channel_config, channel: *mut u64) -> c_int {
        errno(|| {
            // SAFETY: The configuration and its name are valid during the call, and the caller
            // gives a place for the result.
            let (config, name, channel) = unsafe {
                let config = argument(config)?;
                (config, arguments::text(config.name).ok_or(EINVAL)?, place(channel)?)
            };
            let (address, depth, reserved) = (config.address, config.depth, config.reserved);
            channel.write(service()?.channels().open(name, address, depth, reserved)?);
            Ok(())
        })
    }

    unsafe fn rgni_channel_close(channel: u64) -> c_int {
        errno(|| service()?.channels().close(channel))
    }

    unsafe fn rgni_channel_add_filter(channel: u64, filter: *const rgni_filter, id: *mut u64) -> c_int {
        errno(|| {
            // SAFETY: The filter is valid during the call, and its callback for as long as the
            // filter stays. The caller gives a place for the result.
            let (filter, id) = unsafe { (channel::filter(argument(filter)?), place(id)?) };
            id.write(service()?.channels().add_filter(channel, filter)?);
            Ok(())
        })
    }

    unsafe fn rgni_channel_remove_filter(channel: u64, id: u64, purge: bool) -> c_int {
        errno(|| service()?.channels().remove_filter(channel, id, purge))
    }

    unsafe fn rgni_channel_send(channel: u64, mad: *const rgni_mad, timeout_ms: u32) -> c_int {
        errno(|| {
            // SAFETY: It is valid during the call.
            let mad = unsafe { argument(mad) }?;
            service()?.channels().send(channel, mad, timeout_ms)
        })
    }

    unsafe fn rgni_channel_inject(channel: u64, mad: *const rgni_mad) -> c_int {
        from_result(|| {
            // SAFETY: It is valid during the call.
            let mad = unsafe { argument(mad) }?;
            Ok(noio::scope(|| service()?.channels().inject(channel, mad))?.try_into()?)
        })
    }

    unsafe fn rgni_channel_receive(channel: u64, record: *mut rgni_record, deadline_ns: u64) -> c_int {
        errno(|| {
            // SAFETY: The caller gives a place for the result.
            let record = unsafe { place(record) }?;
            let found = service()?.channels().receive(channel, arguments::deadline(deadline_ns))?;
            record.write(found);
            Ok(())
        })
    }

    unsafe fn rgni_channel_counters(
        channel: u64,
        counters: *mut bindings::rgni_channel_counters,
    ) -> c_int {
        errno(|| {
            // SAFETY: The caller gives a place for the result.
            let counters = unsafe { place(counters) }?;
            counters.write(service()?.channels().counters(channel)?);
            Ok(())
        })
    }
}
