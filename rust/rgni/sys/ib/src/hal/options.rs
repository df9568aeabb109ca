// SPDX-License-Identifier: GPL-2.0

//! What a hal is asked for, and how much of that its device can give.

#![forbid(unsafe_code)]

use super::srq_account::SPARES;
use crate::{
    device::{most, DeviceRef},
    error::OpenError,
    interface::NetAddress,
};
use rgni_hal::Limits;

/// Drivers round a queue up to a power of two, some after adding one.
const SEND_DEPTH: u32 = 127;
const SGES: u32 = 16;
const READS: u32 = 16;
const FRAGMENTS: u32 = 1024;
/// An unaligned MiB in pages of 4 KiB.
const MR_PAGES: u32 = 257;
const MIN_QUEUE_ENTRIES: u32 = 16;

/// Inline sizes to try. The first fits in the room that [`SGES`] take in a request anyway.
pub(super) const INLINE_SIZES: [u32; 3] = [192, 64, 0];

/// What [`IbClient::open`](crate::IbClient::open) needs to know.
#[derive(Clone, Copy, Debug)]
pub struct HalOptions {
    /// Where to send from and receive.
    pub interface: NetAddress,
    /// Tells the users of the address apart.
    pub service: u32,
    /// The hal gets the datagrams of the peers for which [`shard_of`](crate::shard_of) gives this.
    pub shard: u32,
    /// How many hals share the service.
    pub shards: u32,
    /// Receives and work together. The device may allow fewer.
    pub queue_entries: u32,
    /// The IP type of service, or the port's default.
    pub tos: Option<u8>,
    /// The service level, 0 to 15, or that of the route.
    pub service_level: Option<u8>,
    /// The partition, or that of the interface.
    pub pkey: Option<u16>,
    /// Retransmissions before a QP fails, 0 to 7.
    pub retry_count: u8,
    /// Likewise when the peer has no buffer; 7 is no limit.
    pub rnr_retry_count: u8,
    /// The wait before a retransmission is 4.096 µs times 2 to this power, 1 to 31.
    pub ack_timeout: u8,
}

impl HalOptions {
    pub(super) fn check(&self) -> Result<(), OpenError> {
        let rules = [
            (self.shard < self.shards, "shard must be below shards"),
            (
                self.queue_entries >= MIN_QUEUE_ENTRIES,
                "queue_entries must be at least 16",
            ),
            (
                self.service_level < Some(16),
                "service_level must be 0 to 15",
            ),
            (self.retry_count <= 7, "retry_count must be 0 to 7"),
            (self.rnr_retry_count <= 7, "rnr_retry_count must be 0 to 7"),
            (
                (1..=31).contains(&self.ack_timeout),
                "ack_timeout must be 1 to 31",
            ),
        ];
        match rules.into_iter().find(|(kept, _)| !kept) {
            Some((_, rule)) => Err(OpenError::Invalid(rule)),
            None => Ok(()),
        }
    }

    /// The limits that the device's attributes tell.
    pub(super) fn limits(&self, device: &DeviceRef) -> Result<Limits, OpenError> {
        let attributes = device.attributes();
        let entries = self
            .queue_entries
            .min(most(attributes.max_cqe).saturating_sub(SPARES));
        let requests = entries / 4;
        let work = requests / device.requests_per_work();
        let depth = SEND_DEPTH.min(requests).min(most(attributes.max_qp_wr));
        let sges = SGES.min(most(attributes.max_send_sge));
        let reads = most(
            attributes
                .max_qp_rd_atom
                .min(attributes.max_qp_init_rd_atom),
        );
        let limits = Limits {
            send_depth: depth / device.requests_per_work(),
            work,
            receives: (entries - requests).min(most(attributes.max_srq_wr).saturating_sub(SPARES)),
            write_sges: sges,
            read_sges: sges.min(most(attributes.max_sge_rd).max(1)),
            inline: 0,
            fragments: FRAGMENTS,
            mr_pages: MR_PAGES.min(attributes.max_fast_reg_page_list_len),
            reads: READS.min(reads) as u8,
            atomics: device.atomicity(),
            words: 0,
            node: None,
        };
        if [
            limits.send_depth,
            limits.receives,
            sges,
            limits.mr_pages,
            reads,
        ]
        .contains(&0)
        {
            return Err(OpenError::Unsupported("queues or regions of a useful size"));
        }
        Ok(limits)
    }
}
