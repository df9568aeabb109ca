// SPDX-License-Identifier: GPL-2.0

//! What a hal is asked for, and how much of that its device can give.

use crate::{
    error::OpenError,
    port::{atomicity, IbPort, NetAddress},
};
use rgni_hal::{sizing::DeviceCaps, Atomicity, Connection, Destination, Limits};
use rgni_ib::{ConnectAttr, Mtu, Origin, Qp, QpCap, ReceiveSource};
use rgni_mad::Mailbox;
use rgni_util::Error;

const MIN_QUEUE_ENTRIES: u32 = 16;
/// Inline sizes to try. The first fits in the room that the SGEs take in a request anyway.
const INLINE_SIZES: [u32; 3] = [192, 64, 0];
/// How long a peer waits after it found no receive buffer: 0.64 ms.
const RNR_TIMER: u8 = 12;
/// QP numbers and PSNs have 24 bits.
const MASK_24: u32 = 0xff_ffff;

/// What [`Verbs::open`](crate::Verbs::open) needs to know.
#[derive(Clone, Copy, Debug)]
pub struct HalOptions {
    /// Where to send from and receive.
    pub interface: NetAddress,
    /// Tells the users of the address apart.
    pub service: u32,
    /// The hal gets the datagrams of the peers for which [`rgni_mad::shard_of`] gives this.
    pub shard: u32,
    /// How many hals share the service.
    pub shards: u32,
    /// Where completions are to interrupt. See [`IbClient::quiet_cpu`](crate::IbClient::quiet_cpu).
    pub cpu: u32,
    /// Receives and work together. The device may allow fewer.
    pub queue_entries: u32,
    /// The IP type of service, or the port's default.
    pub tos: Option<u8>,
    /// The service level, 0 to 15, or that of the route.
    pub service_level: Option<u8>,
    /// The partition, or that of the interface.
    pub pkey: Option<u16>,
    /// The port in the service id that InfiniBand's subnet administrator is asked about.
    pub service_port: u16,
    /// Retransmissions before a QP fails, 0 to 7.
    pub retry_count: u8,
    /// Likewise when the peer has no buffer; 7 is no limit.
    pub rnr_retry_count: u8,
    /// The wait before a retransmission is 4.096 µs times 2 to this power, 1 to 31.
    pub ack_timeout: u8,
}

impl HalOptions {
    pub(crate) fn check(&self) -> Result<(), OpenError> {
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

    pub(crate) fn destination(&self) -> Destination {
        Destination {
            address: self.interface.address,
            service: self.service,
        }
    }

    pub(crate) fn mailbox(&self, port: &IbPort) -> Mailbox {
        Mailbox {
            place: port.place(),
            destination: self.destination(),
            shard: self.shard,
            shards: self.shards,
        }
    }

    pub(crate) fn origin(&self, port: &IbPort) -> Origin {
        Origin {
            tos: self.tos,
            service_level: self.service_level,
            pkey: self.pkey,
            service_port: self.service_port,
            ..port.origin()
        }
    }

    /// What the device's attributes and its driver's quirks tell.
    #[inline(never)]
    pub(crate) fn caps(port: &IbPort) -> DeviceCaps {
        let (attr, quirks) = (port.device.attr(), port.device.quirks());
        // Without that event, each QP that fails might cost the SRQ a buffer.
        let shares = attr.max_srq != 0 && !quirks.no_last_wqe_event;
        let each = port.device.mr_pages_per_page();
        let mr_pages = each.and_then(|each| attr.max_fast_reg_page_list_len.checked_div(each));
        DeviceCaps {
            cq_entries: attr.max_cqe,
            send_requests: attr.max_qp_wr,
            srq_entries: shares.then_some(attr.max_srq_wr),
            write_sges: attr.max_send_sge,
            read_sges: attr.max_sge_rd,
            reads: attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom),
            mr_pages: mr_pages.unwrap_or(0),
            requests_per_work: port.device.requests_per_work(),
            local_invalidate: !quirks.no_local_invalidate,
            atomics: atomicity(&port.device),
        }
    }

    pub(crate) fn limits(&self, port: &IbPort, caps: &DeviceCaps) -> Result<Limits, OpenError> {
        let (limits, node) = (caps.limits(self.queue_entries), port.node);
        let limits = limits.ok_or(OpenError::Unsupported("queues or regions of a useful size"))?;
        Ok(Limits { node, ..limits })
    }

    /// The size of each QP. Only a try tells how much a device can send inline.
    #[inline(never)]
    pub(crate) fn probe_qp(
        port: &IbPort,
        source: &ReceiveSource,
        limits: &Limits,
    ) -> Result<QpCap, OpenError> {
        let most = port.device.quirks().max_inline.unwrap_or(u32::MAX);
        let probe = |inline: u32| {
            let cap = QpCap {
                depth: limits.send_depth * port.device.requests_per_work(),
                sges: limits.write_sges,
                inline: inline.min(most),
            };
            Qp::new_rc(source, port.number, cap, 0).map(|qp| qp.cap())
        };
        let [first, rest @ ..] = INLINE_SIZES;
        Ok((rest.into_iter()).fold(probe(first), |cap, size| cap.or_else(|_| probe(size)))?)
    }

    pub(crate) fn connect_attr(
        &self,
        it: &Connection,
        limits: &Limits,
        buffer_size: u32,
    ) -> Result<ConnectAttr, Error> {
        if it.number > MASK_24 || it.reads > limits.reads {
            return Err(Error::InvalidArgument);
        }
        Ok(ConnectAttr {
            dest_qp_num: it.number,
            sq_psn: it.send_psn & MASK_24,
            rq_psn: it.receive_psn & MASK_24,
            path_mtu: Mtu::from_bytes(it.mtu).ok_or(Error::InvalidArgument)?,
            max_rd_atomic: it.reads,
            // The peer may be given a key to our words.
            remote_atomic: limits.words > 0 && limits.atomics != Atomicity::None,
            min_rnr_timer: RNR_TIMER,
            timeout: self.ack_timeout,
            retry_cnt: self.retry_count,
            rnr_retry: self.rnr_retry_count,
            buffers: (buffer_size, limits.node),
        })
    }
}
