// SPDX-License-Identifier: GPL-2.0

//! Moves an immediate payload into a GPU's memory, which the CPU must not touch.
//!
//! The sender cannot know where its bytes are bound. So this node sends them to itself again, as
//! bulk, and its RDMA device does the copy. The header of that message is a tag that names the
//! sink.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};
use rgni_client::{Handler, Interface, Op, Rejected, Request};
use rgni_lnet::{BounceBuffer, LndPayload, LnetHealth, LnetMsg};

/// The sinks whose bytes are on their way.
#[pin_data]
pub(crate) struct Sinks {
    own_address: u32,
    #[pin]
    waiting: Mutex<KVec<(u64, LnetMsg)>>,
}

impl Sinks {
    pub(crate) fn new(own_address: u32) -> impl PinInit<Self> {
        pin_init!(Self {
            own_address,
            waiting <- new_mutex!(KVec::new()),
        })
    }

    /// Starts to fill `sink`. The transport's limit on messages bounds how many wait.
    pub(crate) fn fill(
        &self,
        transport: &Interface<impl Handler<Loan = LndPayload>>,
        sink: LnetMsg,
        mut source: KBox<BounceBuffer>,
    ) {
        let tag = rgni_base::random_u64();
        source.tag = tag;
        let mut waiting = self.waiting.lock();
        // A failure is dealt with below.
        let _ = waiting.reserve(1, GFP_KERNEL);
        let listed = waiting.push_within_capacity((tag, sink));
        // Ending a message can call us again.
        drop(waiting);
        if let Err(full) = listed {
            return full.0 .1.fail(ENOMEM, LnetHealth::LocalError);
        }
        let request = Request {
            peer: self.own_address,
            op: Op::Put,
            header: &tag.to_ne_bytes(),
            bulk: true,
            fail_fast: false,
            confirm: false,
        };
        if let Err(Rejected { error, .. }) = transport.submit(&request, LndPayload::Source(source))
        {
            self.abandon(tag, error);
        }
    }

    /// The tag in a message, if it is one of those that [`Sinks::fill`] sends.
    #[inline]
    pub(crate) fn tag_of(&self, message: &rgni_client::Message<'_>) -> Option<u64> {
        let tag = message.header.try_into().ok().map(u64::from_ne_bytes);
        tag.filter(|_| message.peer == self.own_address)
    }

    pub(crate) fn take(&self, tag: u64) -> Option<LnetMsg> {
        let mut waiting = self.waiting.lock();
        let at = waiting.iter().position(|entry| entry.0 == tag)?;
        waiting.remove(at).ok().map(|entry| entry.1)
    }

    /// Fails the sink, unless the transport has it by now.
    pub(crate) fn abandon(&self, tag: u64, error: Error) {
        if let Some(sink) = self.take(tag) {
            sink.fail(error, LnetHealth::LocalError);
        }
    }
}
