// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::transmute::AsBytes;
use kernel::uaccess::{UserPtr, UserSlice};
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_provider::{Capacity, Receives, Run, Runner, SrqConsumer, Trigger};
use rgni_roce::abi;

use crate::device::{Caller, Device, DomainId, LIMITS};
use crate::quota::Share;
use crate::require;
use crate::ring::Ring;

struct State {
    ring: Ring,
    /// It reports once when it holds fewer than this.
    limit: u32,
}

/// The part of a queue that its pairs hold.
#[pin_data]
pub(crate) struct SharedReceives {
    #[pin]
    state: IrqLock<State>,
    /// The one that its buffers' keys belong to, whatever pair fills them.
    pub(crate) domain: DomainId,
    pub(crate) segments: u32,
    trigger: Arc<Trigger<Self>>,
    consumer: SrqConsumer,
}

impl SharedReceives {
    pub(crate) fn take(&self, to: &mut [u8]) -> bool {
        let mut state = self.state.lock();
        let found = state.ring.pop(to);
        if found && state.limit != 0 && state.ring.waiting() < state.limit {
            state.limit = 0;
            self.trigger.pull();
        }
        found
    }
}

impl Run for SharedReceives {
    fn run(&self) {
        self.consumer.report_limit();
    }
}

/// A ring for receive requests.
pub(crate) fn receive_ring(capacity: Capacity, caller: Caller<'_, '_>) -> Result<Ring> {
    require(
        capacity.depth <= LIMITS.requests && capacity.segments <= LIMITS.segments,
        EINVAL,
    )?;
    // OVERFLOW: Checked above.
    Ring::new(
        capacity.depth,
        abi::RECEIVE_HEADER + capacity.segments as usize * abi::SEGMENT,
        caller,
    )
}

pub(crate) struct SharedQueue {
    pub(crate) receives: Runner<SharedReceives>,
    _share: Share,
}

impl SharedQueue {
    pub(crate) fn new(
        share: Share,
        domain: DomainId,
        capacity: Capacity,
        consumer: SrqConsumer,
        caller: Caller<'_, '_>,
    ) -> Result<Self> {
        require(capacity.depth != 0, EINVAL)?;
        let segments = capacity.segments.max(1);
        let (ring, trigger) = (
            receive_ring(
                Capacity {
                    segments,
                    ..capacity
                },
                caller,
            )?,
            Trigger::new()?,
        );
        if let Some(user) = caller {
            // The queue's number, which follows, is only for XRC.
            let [offset, size] = ring.location();
            user.respond(AsBytes::as_bytes(&[offset, size, [0; 8]]))?;
        }
        let receives = pin_init!(SharedReceives {
            state <- new_irq_lock!(State { ring, limit: 0 }),
            domain,
            segments,
            trigger,
            consumer,
        });
        let receives = Arc::pin_init(receives, GFP_KERNEL)?;
        Ok(Self {
            receives: Runner::new(receives.trigger.clone(), receives)?,
            _share: share,
        })
    }

    fn new_ring(&self, depth: u32, caller: Caller<'_, '_>) -> Result<Ring> {
        require(depth != 0, EINVAL)?;
        let ring = receive_ring(
            Capacity {
                depth,
                segments: self.receives.segments,
            },
            caller,
        )?;
        if let Some(user) = caller {
            // This command has no response, so it says where one is to go.
            let mut address = [0; 8];
            user.read(&mut address)?;
            let (to, location) = (
                UserPtr::from_addr(u64::from_ne_bytes(address) as usize),
                ring.location(),
            );
            UserSlice::new(to, size_of_val(&location))
                .writer()
                .write_slice(AsBytes::as_bytes(&location))?;
        }
        Ok(ring)
    }
}

impl rgni_provider::SharedQueue<Device> for SharedQueue {
    fn query(&self) -> (Capacity, u32) {
        let state = self.receives.state.lock();
        (
            Capacity {
                depth: state.ring.capacity(),
                segments: self.receives.segments,
            },
            state.limit,
        )
    }

    fn modify(&self, depth: Option<u32>, limit: Option<u32>, caller: Caller<'_, '_>) -> Result {
        // Whichever ring is left over is freed after the lock.
        let mut ring = depth
            .map(|depth| self.new_ring(depth, caller))
            .transpose()?;
        let mut first = None;
        loop {
            let mut state = self.receives.state.lock();
            let limit = limit.unwrap_or(state.limit);
            require(
                limit <= ring.as_ref().unwrap_or(&state.ring).capacity(),
                EINVAL,
            )?;
            if let Some(ring) = &mut ring {
                if !state.ring.copy_step(ring, &mut first)? {
                    continue;
                }
                core::mem::swap(&mut state.ring, ring);
            }
            state.limit = limit;
            return Ok(());
        }
    }

    fn post(&self, chain: &mut Receives<'_>) -> Result {
        self.receives.state.lock().ring.push_receives(chain)
    }
}
