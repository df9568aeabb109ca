// SPDX-License-Identifier: GPL-2.0

//! A queue of receive requests, of one QP or shared.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_provider::{KernelQp, QueueCap, RecvQueue};
use rgni_roce::abi;
use rgni_util::must;

use crate::account::{Account, MmapEntry};
use crate::check::require;
use crate::convert;
use crate::limits::LIMITS;
use crate::ring::{self, Ring};

pub(crate) enum Receives {
    User(Ring),
    Kernel(Arc<RecvQueue>),
}

fn check(capacity: QueueCap) -> Result {
    require(
        capacity.depth <= LIMITS.max_qp_wr && capacity.sges <= LIMITS.max_sge,
        EINVAL,
    )
}

/// Gives a kernel client's queue the room that a ring would have.
pub(crate) fn resize(queue: &RecvQueue, wanted: QueueCap) -> Result {
    check(wanted)?;
    queue.resize(QueueCap {
        depth: ring::capacity_for(wanted.depth)?,
        ..wanted
    })
}

/// A ring for a process's receive requests.
pub(crate) fn user_ring(wanted: QueueCap, account: &Arc<Account>) -> Result<(Ring, MmapEntry)> {
    check(wanted)?;
    // OVERFLOW: Checked above.
    let item = abi::RECEIVE_HEADER + wanted.sges as usize * abi::SGE;
    Ring::mappable(wanted.depth, item, account)
}

impl Receives {
    pub(crate) fn depth(&self) -> u32 {
        match self {
            Self::User(ring) => ring.capacity(),
            Self::Kernel(queue) => queue.depth(),
        }
    }

    pub(crate) fn waiting(&self) -> u32 {
        match self {
            Self::User(ring) => ring.waiting(),
            Self::Kernel(queue) => queue.waiting(),
        }
    }

    /// As [`rgni_roce::Host::take_receive`], for that QP if it is a kernel client's.
    #[inline]
    pub(crate) fn take(
        &self,
        kernel: Option<&KernelQp>,
        to: &mut [u8],
        suits: impl FnOnce(&[u8]) -> bool,
    ) -> Option<bool> {
        match self {
            Self::User(ring) => {
                let suits = ring.peek(0, to).then(|| suits(to))?;
                ring.consume(suits.into());
                Some(suits)
            }
            Self::Kernel(_) => must!(kernel)?.take_receive(|sges| {
                must!(abi::encode_receive(to, 0, convert::sges(sges))).is_some() && suits(to)
            }),
        }
    }
}
