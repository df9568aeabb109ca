// SPDX-License-Identifier: GPL-2.0

//! A queue pair, as its owner holds it.

mod engine;
mod host;

pub(crate) use engine::Core;

use core::net::Ipv6Addr;

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::transmute::AsBytes;
use rgni_provider::{
    Capacity, Entry, Modification, Number, PairOptions, PairParts, Posted, Runner, Sends,
};
use rgni_roce::{abi, Attributes, Changes, Service, Shape, State, MANAGEMENT_QP, MAX_MESSAGE};

use crate::account::{Charge, Offer};
use crate::device::{Caller, Device, LIMITS};
use crate::params::{FAST_RECOVERY, WINDOW};
use crate::port::{Membership, Port};
use crate::quota::Share;
use crate::receives::{self, Receives};
use crate::require;
use crate::ring::Ring;
use host::{Queues, Source};
use rgni_util::{must, sub};

const MAX_INLINE: u32 = 512;

/// A pair's last packets, an acknowledgement among them, must arrive also once its runner is gone.
struct LastDelivery(Arc<Core>);

impl Drop for LastDelivery {
    fn drop(&mut self) {
        self.0.deliver_looped();
    }
}

pub(crate) struct Pair {
    memberships: Pin<KBox<Mutex<KVec<Membership>>>>,
    entry: Entry<Core>,
    core: Runner<Core>,
    _last_delivery: LastDelivery,
    options: PairOptions,
    _offers: [Option<Offer>; 2],
    /// For the engine's private copies of requests.
    _charge: Option<Charge>,
    share: Share,
}

fn own_receives(
    wanted: Capacity,
    share: &Share,
    parts: &PairParts<'_, Device>,
) -> Result<(Receives, Option<Offer>)> {
    if let Some(kernel) = &parts.kernel {
        receives::resize(kernel.receives(), wanted)?;
        return Ok((Receives::Kernel(kernel.receives().clone()), None));
    }
    let (ring, offer) = receives::offer(wanted, must!(share.owner()).ok_or(EINVAL)?)?;
    Ok((Receives::User(ring), Some(offer)))
}

impl Pair {
    pub(crate) fn new(
        share: Share,
        port: &Arc<Port>,
        parts: PairParts<'_, Device>,
        wanted: PairOptions,
        caller: Caller<'_, '_>,
    ) -> Result<Self> {
        let Capacity { depth, segments } = wanted.sends;
        require(
            depth <= LIMITS.requests && segments <= LIMITS.segments && wanted.inline <= MAX_INLINE,
            EINVAL,
        )?;
        require(!wanted.management || caller.is_none(), EPERM)?;
        // Segments and inline data share their room.
        let segments = segments
            .max(wanted.inline.div_ceil(abi::SEGMENT as u32))
            .max(1);
        // OVERFLOW: Here and below, the number of segments has been checked.
        let send_room = segments as usize * abi::SEGMENT;
        let (sends, send_offer) = match share.owner() {
            Some(account) => Ring::offered(depth, abi::SEND_HEADER + send_room, account)
                .map(|(ring, offer)| (ring, Some(offer)))?,
            None => (Ring::new(depth, abi::SEND_HEADER + send_room)?, None),
        };
        let mut options = PairOptions {
            sends: Capacity {
                depth: sends.capacity(),
                segments,
            },
            inline: send_room as u32,
            ..wanted
        };
        let (source, receive_segments, receive_offer) = match parts.shared_queue {
            Some(queue) => {
                options.receives = Capacity::default();
                let shared = queue.receives.clone();
                (Source::Shared(shared), queue.receives.segments, None)
            }
            None => {
                let (queue, offer) = own_receives(wanted.receives, &share, &parts)?;
                options.receives.depth = queue.depth();
                (Source::Own(queue), wanted.receives.segments, offer)
            }
        };
        if let Some(kernel) = &parts.kernel {
            kernel.allocate(options.sends, receive_segments)?;
        }
        let offers = [receive_offer, send_offer];
        if let Some(user) = caller {
            let locations = offers
                .each_ref()
                .map(|offer| offer.as_ref().map(Offer::location).unwrap_or_default());
            user.respond(AsBytes::as_bytes(&locations))?;
        }

        // With its peer's address and a PSN, the number is all that a forged packet needs.
        let number = if wanted.management {
            Number::Exactly(MANAGEMENT_QP)
        } else {
            Number::Random
        };
        let mut entry = Entry::reserve(&port.pairs, number, GFP_KERNEL)?;
        let shape = Shape {
            number: entry.number(),
            service: wanted.service,
            privileged: caller.is_none(),
            signal_all: wanted.signal_all,
            shared_receives: parts.shared_queue.is_some(),
            send_depth: sends.capacity(),
            send_room,
            receive_room: receive_segments as usize * abi::SEGMENT,
            window: WINDOW.get(),
            fast_recovery: FAST_RECOVERY.get(),
        };
        let queues = Queues {
            port: port.clone(),
            number: entry.number(),
            domain: parts.domain.id,
            sends,
            source,
            send_completions: parts.send_completions.completions.clone(),
            receive_completions: parts.receive_completions.completions.clone(),
            consumer: parts.consumer,
            kernel: parts.kernel,
        };
        let memberships = KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let core = Core::start(shape, queues)?;
        let charge = share
            .owner()
            .map(|account| Charge::new(account, core.footprint()))
            .transpose()?;
        entry.publish(core.clone(), GFP_KERNEL)?;
        Ok(Self {
            memberships,
            entry,
            _last_delivery: LastDelivery(core.clone()),
            core,
            options,
            _offers: offers,
            _charge: charge,
            share,
        })
    }

    fn encode(&self, posted: &Posted<'_>, slot: &mut [u8]) -> Option<()> {
        let (request, segments) = (posted.request(), posted.segments());
        let length = segments
            .iter()
            .try_fold(0u32, |sum, segment| sum.checked_add(segment.length))?;
        let suits = request.operation.suits(self.options.service)
            && (!request.inline || request.operation.is_push());
        (suits && length <= MAX_MESSAGE).then_some(())?;
        abi::encode_send(slot, request, segments)?;
        if self.options.service == Service::Datagram {
            abi::encode_path(slot, &self.core.queues.path(request.destination.handle)?)?;
        }
        if request.inline {
            posted.copy_inline(abi::inline_room(slot, length)?)?;
        }
        Some(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // A packet may still find the core, which must then touch no memory and no queue.
        let reset = self.core.modify(
            &Changes {
                state: Some(State::Reset),
                ..Changes::default()
            },
            |_| true,
        );
        let _ = must!(reset);
    }
}

impl rgni_provider::Pair for Pair {
    fn number(&self) -> u32 {
        self.entry.number()
    }

    fn options(&self) -> PairOptions {
        self.options
    }

    fn query(&self) -> (Attributes, bool) {
        self.core.query()
    }

    fn modify(&self, modification: &Modification) -> Result {
        let changes = &modification.changes;
        require(
            changes.mtu.unwrap_or_default() <= self.core.queues.port.mtu(),
            EINVAL,
        )?;
        self.core
            .modify(changes, |state| modification.is_allowed_from(state))
    }

    fn ring(&self) -> Result {
        self.core.ring()
    }

    fn post_sends(&self, chain: &mut Sends<'_>) -> Result {
        let result = self.core.posting.with(|posting| {
            require(posting.state.takes_sends(), EINVAL)?;
            chain.post_each(|posted| {
                self.encode(posted, &mut posting.slot).ok_or(EINVAL)?;
                self.core.queues.sends.push(&posting.slot)
            })
        });
        // Those before a failed one are posted.
        self.core.drive();
        result
    }

    fn post_receives(&self, chain: &mut rgni_provider::Receives<'_>) -> Result {
        self.core.posting.with(|posting| {
            require(posting.state != State::Reset, EINVAL)?;
            let result = chain.post();
            if posting.state == State::Error {
                self.core.trigger.pull();
            }
            result
        })
    }

    fn attach(&self, group: Ipv6Addr) -> Result {
        require(self.options.service == Service::Datagram, EINVAL)?;
        let mut memberships = self.memberships.lock();
        if let Some(membership) = memberships
            .iter_mut()
            .find(|membership| membership.group == group)
        {
            membership.attachments = membership.attachments.checked_add(1).ok_or(ENOMEM)?;
            return Ok(());
        }
        let membership = Membership::new(
            &self.core.queues.port,
            group,
            self.entry.number(),
            self.share.owner(),
        )?;
        Ok(memberships.push(membership, GFP_KERNEL)?)
    }

    fn detach(&self, group: Ipv6Addr) -> Result {
        let mut memberships = self.memberships.lock();
        let membership = memberships
            .iter_mut()
            .find(|membership| membership.group == group)
            .ok_or(EINVAL)?;
        membership.attachments = sub!(membership.attachments, 1);
        memberships.retain(|membership| membership.attachments != 0);
        Ok(())
    }
}
