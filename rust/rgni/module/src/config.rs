// SPDX-License-Identifier: GPL-2.0

//! Checks what a client asks for, and puts it in the terms of the layers below.

use core::ops::RangeInclusive;

use kernel::prelude::*;
use rgni_hal::{Address, Destination};
use rgni_server::RawConfig;
use rgni_transport::handshake::Keys;
use rgni_transport::{Checksum, Dialect, MAX_IMMEDIATE};
use rgni_util::{must, Span};

use crate::convert;

const LONGEST_NAME: usize = 31;
const MOST_THREADS: i64 = 1024;
const ANY: RangeInclusive<i64> = 1..=u32::MAX as i64;
const ANY_U16: RangeInclusive<i64> = 1..=u16::MAX as i64;

/// The name of an interface or a channel: one word that needs no quoting in a status file.
#[derive(Clone, Copy)]
pub(crate) struct Name {
    bytes: [u8; LONGEST_NAME],
    len: usize,
}

impl Name {
    pub(crate) fn new(name: &CStr) -> Result<Self> {
        let name = name.to_bytes();
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:@/".contains(byte);
        let mut bytes = [0; LONGEST_NAME];
        match bytes.get_mut(..name.len()) {
            Some(room) if !name.is_empty() && name.iter().all(plain) => room.copy_from_slice(name),
            _ => {
                pr_err!("a name is 1 to {LONGEST_NAME} letters, digits or -_.:@/\n");
                return Err(EINVAL);
            }
        }
        let len = name.len();
        Ok(Self { bytes, len })
    }

    pub(crate) fn as_str(&self) -> &str {
        let bytes = must!(self.bytes.get(..self.len)).unwrap_or_default();
        must!(core::str::from_utf8(bytes)).unwrap_or_default()
    }

    fn check<T: TryFrom<i64>>(
        &self,
        field: &str,
        value: impl Into<i64>,
        range: RangeInclusive<i64>,
    ) -> Result<T> {
        let value = value.into();
        if !range.contains(&value) {
            let (name, least, most) = (self.as_str(), *range.start(), *range.end());
            pr_err!("{name}: {field}={value} is refused: the range is {least} to {most}\n");
            return Err(EINVAL);
        }
        T::try_from(value).map_err(|_| EINVAL)
    }
}

/// What may change while an interface is open.
#[derive(Clone, Copy)]
pub(crate) struct IfaceSettings {
    pub(crate) transport: rgni_transport::TransportSettings,
    pub(crate) poll_budget: usize,
    pub(crate) checksum_dump: u8,
}

impl IfaceSettings {
    /// Those of each of an interface's `shards`.
    pub(crate) fn new(name: &Name, asked: &rgni_server::Settings, shards: usize) -> Result<Self> {
        let seconds = |field, value: u32, range| name.check(field, value, range).map(Span::secs);
        let min_reconnect = Span::secs(asked.min_reconnect.into());
        let transport = rgni_transport::TransportSettings {
            timeout: seconds("timeout", asked.timeout, 5..=3600)?,
            min_reconnect,
            // The two are set one at a time, so they may cross.
            max_reconnect: Span::secs(asked.max_reconnect.into()).max(min_reconnect),
            reconnect_when_idle: asked.reconnect_when_idle,
            wait_for_peer: asked.wait_for_peer,
            credits: name.check("credits", asked.credits, ANY_U16)?,
            checksum: match name.check::<u8>("checksum", asked.checksum, 0..=3)? {
                0 => Checksum::Off,
                1 => Checksum::Headers,
                2 => Checksum::Immediate,
                _ => Checksum::Bulk,
            },
            reverse_put: asked.reverse_put,
            reverse_get: asked.reverse_get,
            bulk_rate: (u64::from(asked.bulk_mib) << 20) / shards.max(1) as u64,
            bulk_periods: asked.bulk_periods,
            quiesce_limit: Span::secs(crate::QUIESCE_LIMIT.get().into()),
        };
        Ok(Self {
            transport,
            poll_budget: name.check("poll_budget", asked.poll_budget, ANY)?,
            checksum_dump: name.check("checksum_dump", asked.checksum_dump, 0..=2)?,
        })
    }
}

/// The configuration of the shards' engines.
pub(crate) fn transport(
    name: &Name,
    asked: &RawConfig<'_>,
    address: Address,
    incarnation: u64,
) -> Result<rgni_transport::TransportConfig> {
    let immediate = 0..=MAX_IMMEDIATE.into();
    Ok(rgni_transport::TransportConfig {
        local: Destination {
            address,
            service: asked.service,
        },
        keys: Keys {
            cookie: asked.cookie,
            pkey: asked.pkey,
        },
        incarnation,
        dialect: Dialect::CURRENT,
        max_immediate: name.check("max_immediate", asked.max_immediate, immediate)?,
        transfers: name.check("transfers", asked.transfers, ANY_U16)?,
        handshakes: handshakes(
            name.check("handshakes", asked.handshakes, ANY)?,
            asked.queue_entries,
        ),
        atomics: convert::capabilities(asked.atomic_caps)
            .ok_or(EINVAL)
            .inspect_err(|_| {
                pr_err!("{}: atomic_caps has unknown flags\n", name.as_str());
            })?,
    })
}

/// A queue has room for connections with a quarter of its entries. Unconfirmed peers who never
/// finish their handshakes get a quarter of those, or a suspended session might find none to resume
/// on.
fn handshakes(asked: u32, queue_entries: u32) -> u32 {
    asked.min(queue_entries / 16).max(1)
}

/// How many words the interface has for atomics.
pub(crate) fn words(name: &Name, asked: &RawConfig<'_>) -> Result<u32> {
    let most = 8 * i64::from(rgni_verbs::DmaWords::LIMIT);
    let bytes: u32 = name.check("atomic_bytes", asked.atomic_bytes, 0..=most)?;
    if bytes % 8 != 0 {
        pr_err!(
            "{}: atomic_bytes={bytes} is refused: it is no multiple of 8\n",
            name.as_str()
        );
        return Err(EINVAL);
    }
    Ok(bytes / 8)
}

/// The device options of the first shard.
pub(crate) fn device(
    name: &Name,
    asked: &RawConfig<'_>,
    interface: rgni_verbs::NetAddress,
) -> Result<rgni_verbs::HalOptions> {
    name.check::<i32>("nice", asked.nice, -20..=19)?;
    let threads = i64::try_from(asked.thread_cpus.len())?;
    Ok(rgni_verbs::HalOptions {
        interface,
        service: asked.service,
        shard: 0,
        cpu: 0,
        shards: name.check("threads", threads, 1..=MOST_THREADS)?,
        queue_entries: name.check("queue_entries", asked.queue_entries, ANY)?,
        tos: u8::try_from(name.check::<i32>("tos", asked.tos, -1..=255)?).ok(),
        service_level: (asked
            .service_level
            .map(|it| name.check("service_level", it, 0..=15)))
        .transpose()?,
        pkey: (asked.pkey != 0).then_some(asked.pkey),
        service_port: crate::SERVICE_PORT.get().try_into()?,
        retry_count: name.check("retry_count", asked.retry_count, 0..=7)?,
        rnr_retry_count: name.check("rnr_retry_count", asked.rnr_retry_count, 0..=7)?,
        ack_timeout: name.check("ack_timeout", asked.ack_timeout, 1..=31)?,
    })
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_config)]
mod tests {
    use super::*;

    #[test]
    fn names_are_plain_words() -> Result {
        assert_eq!(Name::new(c"gip0")?.as_str(), "gip0");
        assert!(Name::new(c"0123456789012345678901234567890").is_ok());
        for bad in [c"", c"a b", c"a\"", c"01234567890123456789012345678901"] {
            assert!(Name::new(bad).is_err());
        }
        Ok(())
    }

    #[test]
    fn strangers_leave_room_for_sessions() {
        assert_eq!(handshakes(64, 1024), 64);
        assert_eq!(handshakes(4096, 1024), 64);
        assert_eq!(handshakes(64, 8), 1);
    }

    #[test]
    fn settings_are_checked_and_converted() -> Result {
        let name = Name::new(c"kunit")?;
        let good = rgni_server::Settings {
            timeout: 5,
            min_reconnect: 9,
            max_reconnect: 3,
            credits: 8,
            checksum: 2,
            poll_budget: 1,
            bulk_mib: u32::MAX,
            ..Default::default()
        };
        let settings = IfaceSettings::new(&name, &good, 1)?.transport;
        assert_eq!(settings.max_reconnect, Span::secs(9));
        assert_eq!(settings.checksum, Checksum::Immediate);
        assert_eq!(settings.bulk_rate, 4_503_599_626_321_920);
        let shared_out = IfaceSettings::new(&name, &good, 4)?.transport;
        assert_eq!(4 * shared_out.bulk_rate, settings.bulk_rate);

        let spoilers: [fn(&mut rgni_server::Settings); 4] = [
            |settings| settings.timeout = 4,
            |settings| settings.credits = 65536,
            |settings| settings.checksum = 4,
            |settings| settings.poll_budget = 0,
        ];
        for spoil in spoilers {
            let mut bad = good;
            spoil(&mut bad);
            assert!(IfaceSettings::new(&name, &bad, 1).is_err());
        }
        Ok(())
    }
}
