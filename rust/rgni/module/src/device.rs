// SPDX-License-Identifier: GPL-2.0

//! Keeps a shard on its verbs device through link changes, resets, errors and removal.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::limited;
use rgni_mad::Place;
use rgni_server::{ApiClient, ClientEvent};
use rgni_util::{Instant, Span};
use rgni_verbs::{kernel_error, DmaWords, HalOptions, OpenError, PortInfo, Watch};

use crate::interface::Iface;
use crate::shard::Shard;
use crate::status::{DeviceState, ShardStatus};
use crate::{now, KernelHal};

const FIRST_RETRY: Span = Span::millis(10);
const LONGEST_RETRY: Span = Span::secs(1);
/// A device that fails this soon after it was attached is not attached again at once.
const PROBATION: Span = Span::secs(1);
/// After so many failures in a row to attach, the link counts as down.
const PATIENCE: u32 = 4;

/// Opens the device for a shard, and gives it to the engine.
pub(crate) fn attach(
    verbs: &rgni_verbs::IbClient,
    options: &HalOptions,
    words: Option<&Arc<DmaWords>>,
    shard: &Shard,
) -> Result<(), OpenError> {
    let hal = KernelHal::open(verbs, options, words.cloned(), shard.waker.clone())?;
    let attached = shard.lock().transport.attach(hal, now());
    attached.map_err(|error| OpenError::Failed(kernel_error(error)))
}

/// The part of a worker that is not about messages. The first shard's speaks for the interface.
pub(crate) struct Supervisor {
    options: HalOptions,
    watch: Watch,
    status: ShardStatus,
    /// The port's state, or `None` without a device.
    port_up: Option<bool>,
    /// Where the address was last found.
    place: Option<Place>,
    attached_at: Option<Instant>,
    retry_at: Instant,
    retry_delay: Span,
    failed_attempts: u32,
    /// The client has heard of a device error, and not yet of the end of its reset.
    recovering: bool,
    begun_reset: u64,
    announced_reset: u64,
    quiesce_ends: Instant,
}

impl Supervisor {
    /// For a shard that was just attached with `options`.
    pub(crate) fn new(
        verbs: &rgni_verbs::IbClient,
        options: HalOptions,
        shard: &Shard,
    ) -> Result<Self> {
        Ok(Self {
            options,
            watch: verbs.watch(shard.waker.clone())?,
            status: ShardStatus::default(),
            port_up: Some(true),
            place: None,
            attached_at: Some(Instant(0)),
            retry_at: Instant::NEVER,
            retry_delay: Span::ZERO,
            failed_attempts: 0,
            recovering: false,
            begun_reset: 0,
            announced_reset: 0,
            quiesce_ends: Instant::NEVER,
        })
    }

    /// When [`Self::run`] has work even if nothing changes.
    pub(crate) fn deadline(&self) -> Instant {
        self.retry_at.min(self.quiesce_ends)
    }

    pub(crate) fn status(&self) -> ShardStatus {
        self.status
    }

    fn speaks(&self) -> bool {
        self.options.shard == 0
    }

    /// Acts on whatever changed. Where nothing did, it only reads a few atomics.
    pub(crate) fn run(
        &mut self,
        interface: &Iface,
        shard: &Shard,
        client: &ApiClient,
        now: Instant,
    ) {
        self.follow_quiesce(interface, client, now);
        let changed = self.watch.take_change();
        let reset = interface.resets_asked();
        let resets = core::mem::replace(&mut self.begun_reset, reset) != reset;
        // A QP keeps the value that it was connected with.
        let ack_timeout = interface.ack_timeout();
        let retuned = core::mem::replace(&mut self.options.ack_timeout, ack_timeout) != ack_timeout;
        if changed || resets || retuned || now >= self.retry_at {
            if resets || retuned {
                self.detach(shard);
            }
            self.restore(interface, shard, client);
            // A failed attempt is repeated, and soon ends in one of the other states.
            if self.status.reset != reset && self.status.device != DeviceState::Resetting {
                self.status.reset = reset;
                shard.lock().status = self.status;
                interface.wake_speaker();
            }
        }
        if self.speaks() && self.announced_reset != reset && interface.has_reset(reset) {
            self.announced_reset = reset;
            limited!(pr_info!("{}: reset on request\n", interface.name()));
            client.event(ClientEvent::ResetDone);
        }
    }

    /// The engine says that its device failed, which is also how a removal begins.
    pub(crate) fn device_failed(&mut self, interface: &Iface, shard: &Shard, client: &ApiClient) {
        let now = now();
        if self
            .attached_at
            .is_some_and(|at| now.since(at) >= PROBATION)
        {
            self.retry_delay = Span::ZERO;
        }
        let removed = interface.port().is_err();
        self.detach(shard);
        self.schedule_retry(now);
        if !removed {
            let name = interface.name();
            limited!(pr_warn!("{name}: the verbs device failed; resetting\n"));
            self.status.device_errors = self.status.device_errors.wrapping_add(1);
            self.status.device = self.status.device.max(DeviceState::Resetting);
            self.recovering = true;
            client.event(ClientEvent::DeviceError);
        }
    }

    fn detach(&mut self, shard: &Shard) {
        if self.attached_at.take().is_some() {
            shard.lock().transport.detach(now());
            self.trace_reset();
        }
    }

    fn trace_reset(&self) {
        let (options, attached) = (&self.options, self.attached_at.is_some());
        rgni_trace::rgni_reset(|| {
            (
                options.interface.address.0,
                options.service,
                options.shard,
                attached,
            )
        });
    }

    fn schedule_retry(&mut self, now: Instant) {
        self.retry_at = now.after(self.retry_delay);
        let doubled = self.retry_delay.plus(self.retry_delay);
        self.retry_delay = doubled.clamp(FIRST_RETRY, LONGEST_RETRY);
    }

    /// Looks at the device afresh, and attaches or detaches to match.
    fn restore(&mut self, interface: &Iface, shard: &Shard, client: &ApiClient) {
        self.retry_at = Instant::NEVER;
        let trouble = match interface.port() {
            Ok(port) => self.settle_on(&port, interface, shard).err(),
            // That says nothing of the port, so what works is left alone.
            Err(error @ OpenError::Failed(ENOMEM)) => Some(error),
            Err(error) => {
                self.port_up = None;
                self.detach(shard);
                (self.retry_delay, self.failed_attempts) = (Span::ZERO, 0);
                // A device can be announced before rdma_cm knows it.
                self.retry_at = now().after(LONGEST_RETRY);
                Some(error)
            }
        };
        if trouble.is_some() && self.retry_at == Instant::NEVER {
            let failed = u32::from(self.attached_at.is_none());
            self.failed_attempts = self.failed_attempts.saturating_add(failed);
            self.schedule_retry(now());
        }

        let device = match self.port_up {
            None => DeviceState::NoDevice,
            Some(false) => DeviceState::Down,
            Some(true) if self.attached_at.is_some() => DeviceState::Up,
            Some(true) if self.failed_attempts >= PATIENCE => DeviceState::Failed,
            Some(true) if self.status.device.is_usable() => DeviceState::Resetting,
            Some(true) => self.status.device,
        };
        self.status.trouble = trouble.filter(|_| self.attached_at.is_none());
        let usable = device.is_usable();
        if usable != core::mem::replace(&mut self.status.device, device).is_usable() {
            shard.lock().transport.set_link(usable, now());
            if self.speaks() {
                announce_link(interface.name(), client, usable, trouble);
            }
        }
        if self.attached_at.is_some() && core::mem::take(&mut self.recovering) {
            client.event(ClientEvent::ResetDone);
        }
    }

    /// Sees to it that the shard is attached to `port`.
    fn settle_on(
        &mut self,
        port: &PortInfo,
        interface: &Iface,
        shard: &Shard,
    ) -> Result<(), OpenError> {
        self.port_up = Some(port.up);
        // A bond takes its address along when it fails over to another adapter.
        let other_port = self.place.replace(port.place).unwrap_or(port.place) != port.place;
        let before = core::mem::replace(&mut self.options.interface, port.interface);
        if other_port || before != port.interface {
            self.detach(shard);
        }
        if self.attached_at.is_none() {
            let words = interface.shared_words();
            attach(interface.verbs(), &self.options, words, shard)?;
            (self.attached_at, self.failed_attempts) = (Some(now()), 0);
            self.trace_reset();
        }
        Ok(())
    }

    fn follow_quiesce(&mut self, interface: &Iface, client: &ApiClient, now: Instant) {
        let ends = interface.quiesce().ends();
        let current = ends.filter(|&ends| now < ends);
        self.quiesce_ends = current.unwrap_or(Instant::NEVER);
        let was_quiesced = core::mem::replace(&mut self.status.quiesced, current.is_some());
        if was_quiesced == current.is_some() || !self.speaks() {
            return;
        }
        let (name, local) = (interface.name(), interface.local());
        let left = current.map_or(0, |ends| ends.since(now).0.div_ceil(1000));
        rgni_trace::rgni_quiesce(|| (local.address.0, local.service, left));
        if let Some(ends) = current {
            let seconds = ends.since(now).as_millis().div_ceil(1000);
            limited!(pr_info!("{name}: quiesced for up to {seconds} s\n"));
            client.event(ClientEvent::Quiesced);
        } else {
            let why = ends.map_or("on request", |_| "as the quiesce reached its limit");
            limited!(pr_info!("{name}: resumed {why}\n"));
            client.event(ClientEvent::Resumed);
        }
    }
}

fn announce_link(name: &str, client: &ApiClient, usable: bool, trouble: Option<OpenError>) {
    match (usable, trouble) {
        (true, _) => limited!(pr_info!("{name}: link up\n")),
        (false, None) => limited!(pr_warn!("{name}: link down\n")),
        (false, Some(why)) => limited!(pr_warn!("{name}: link down: {}\n", format_args!("{why}"))),
    }
    client.event(if usable {
        ClientEvent::LinkUp
    } else {
        ClientEvent::LinkDown
    });
}
