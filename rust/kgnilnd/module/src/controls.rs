// SPDX-License-Identifier: GPL-2.0

//! The files in `/proc/sys/kgnilnd`.

use core::ops::RangeInclusive;

use kernel::fmt::{self, Write};
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::sysctl::{SysctlDir, SysctlFile};
use rgni_client::PeerCommand;
use rgni_control::Mark;

use crate::nets::Nets;

/// The highest limit on bulk, in MiB/s.
const FASTEST: u32 = 1 << 24;

#[pin_data]
pub(crate) struct Controls {
    nets: Arc<Nets>,
    /// The last length that `hw_quiesce` took.
    quiesce_seconds: Atomic<u32>,
    /// The last line that `peer_state` took.
    #[pin]
    last_mark: Mutex<Option<Mark>>,
}

static FILES: [SysctlFile<Controls>; 6] = [
    SysctlFile {
        name: c"version",
        show: |_, out| {
            let [major, minor, patch] = rgni_base::RELEASE;
            write!(out, "{major}.{minor}.{patch}")
        },
        store: None,
    },
    SysctlFile {
        name: c"thread_pause",
        show: |_, out| show(out, rgni_client::is_quiesced().into()),
        store: Some(Controls::pause),
    },
    SysctlFile {
        name: c"hw_quiesce",
        show: |this, out| match rgni_client::is_quiesced() {
            true => show(out, this.quiesce_seconds.load(Relaxed)),
            false => show(out, 0),
        },
        store: Some(Controls::quiesce),
    },
    SysctlFile {
        name: c"stack_reset",
        show: |_, out| show(out, 0),
        store: Some(|_, text| {
            number("stack_reset", text, 1..=1)?;
            rgni_client::reset()
        }),
    },
    SysctlFile {
        name: c"rdmaq_override",
        show: |this, out| show(out, this.nets.bulk_limit()),
        store: Some(|this, text| {
            let mib = number("rdmaq_override", text, 0..=FASTEST)?;
            this.nets.set_bulk_limit(mib);
            Ok(())
        }),
    },
    SysctlFile {
        name: c"peer_state",
        show: |this, out| match *this.last_mark.lock() {
            Some(mark) => out.write_fmt(format_args!("{mark}")),
            None => Ok(()),
        },
        store: Some(Controls::mark_peer),
    },
];

impl Controls {
    pub(crate) fn publish(nets: Arc<Nets>) -> Result<SysctlDir<Self>> {
        let controls = pin_init!(Self {
            nets,
            quiesce_seconds: Atomic::new(0),
            last_mark <- new_mutex!(None),
        });
        SysctlDir::create(c"kgnilnd", &FILES, Arc::pin_init(controls, GFP_KERNEL)?)
    }

    fn pause(&self, text: &str) -> Result {
        let pause = number("thread_pause", text, 0..=1)? == 1;
        self.quiesce_seconds.store(0, Relaxed);
        if pause {
            return rgni_client::quiesce(rgni_client::quiesce_limit());
        }
        rgni_client::resume();
        Ok(())
    }

    fn quiesce(&self, text: &str) -> Result {
        let seconds = number("hw_quiesce", text, 1..=rgni_client::quiesce_limit())?;
        self.quiesce_seconds.store(seconds, Relaxed);
        rgni_client::quiesce(seconds)
    }

    fn mark_peer(&self, text: &str) -> Result {
        let mark = Mark::parse(text).ok_or(EINVAL).inspect_err(|_| {
            pr_err!("peer_state takes \"up\" or \"down\", then an IPv4 address or its host part\n");
        })?;
        let mut interfaces = self.nets.reaching(mark.peer).peekable();
        if interfaces.peek().is_none() {
            pr_err!(
                "peer_state: {} can be on none of the nets\n",
                format_args!("{}", mark.peer)
            );
            return Err(EINVAL);
        }
        for (interface, ip) in interfaces {
            let control = |command| interface.transport().peer_control(Some(ip), command);
            match mark.up {
                // A peer that was never heard of is not down.
                true => control(PeerCommand::MarkUp).or_else(|error| match error {
                    ENOENT => Ok(()),
                    other => Err(other),
                })?,
                false => control(PeerCommand::Add).and_then(|()| control(PeerCommand::MarkDown))?,
            }
        }
        *self.last_mark.lock() = Some(mark);
        Ok(())
    }
}

fn show(out: &mut dyn Write, value: u32) -> fmt::Result {
    out.write_fmt(fmt!("{value}"))
}

fn number(file: &str, text: &str, range: RangeInclusive<u32>) -> Result<u32> {
    let value = rgni_control::number(text, range.clone());
    value.ok_or(EINVAL).inspect_err(|_| {
        let (least, most) = (*range.start(), *range.end());
        pr_err!("a write to {file} is refused: the range is {least} to {most}\n");
    })
}
