// SPDX-License-Identifier: GPL-2.0

//! The message transport, as a service to other modules.
//!
//! A [`node::Node`] has interfaces. An [`interface::Iface`] shares its peers out among
//! shards, and each [`shard::Shard`] is one transport engine, one mutex and one thread.
//! The node's list of interfaces is locked before any shard, and no lock is held in a callback.

#![forbid(unsafe_code)]

mod ack_timeout;
mod channels;
mod config;
mod convert;
mod convert_mad;
mod debug_files;
mod device;
mod errors;
mod fault;
mod files;
mod handle;
mod health;
mod inquiry;
mod interface;
mod node;
mod node_ops;
mod peer_log;
mod ports;
mod quiesce;
mod report;
mod responder;
mod shard;
mod status;
mod worker;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::{debugfs, procfs, thread::Thread};
use rgni_util::{Sample, TracePoint};

use node::Node;

module! {
    type: Rgni,
    name: "rgni",
    description: "Reliable message transport over RDMA verbs",
    license: "GPL",
}

rgni_base::parameters! {
    static PARAMETERS;
    QUIESCE_LIMIT: u32 {
        name: "quiesce_limit", default: 120, range: 1..=3600, access: ReadOnly,
        description: "Seconds after which a quiesce ends, be it this node's or a peer's"
    }
    SERVICE_PORT: u32 {
        name: "service_port", default: 0, range: 0..=65535, access: ReadOnly,
        description: "The port in the service id of InfiniBand path queries, for QoS rules"
    }
}

/// The kernel, as the engines see it.
struct Host;

impl rgni_verbs::Hooks for Host {
    type Token = rgni_server::Token;

    #[inline]
    fn fault(point: rgni_util::Fault) -> bool {
        fault::hit(point)
    }

    #[inline]
    fn trace(point: TracePoint, sample: impl FnOnce() -> Sample) {
        match point {
            TracePoint::Turn => rgni_trace::rgni_credits(|| {
                let it = sample();
                (it.local, it.peer, it.credits, it.window, it.queued)
            }),
            TracePoint::Resumed => rgni_trace::rgni_retransmit(|| {
                let it = sample();
                (it.local, it.peer, it.frames, it.transfers)
            }),
        }
    }
}

type KernelPlatform = rgni_verbs::Kernel<Host>;
type KernelHal = rgni_verbs::Verbs<Host>;
type KernelTransport = rgni_transport::Transport<KernelHal>;

fn now() -> rgni_util::Instant {
    rgni_util::Instant(rgni_base::time::now_us())
}

/// Zero means "unknown" in a peer's status.
fn incarnation() -> u64 {
    rgni_base::random_u64().max(1)
}

struct Rgni {
    _exports: rgni_server::ServiceRegistration,
    _files: procfs::ProcDir<Node>,
    _debug_files: debugfs::DebugfsDir,
    _device: rgni_command::CommandDevice,
    // Dropped last, since a device cannot be removed without it while anything can still send.
    _responder: Thread,
}

impl kernel::Module for Rgni {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let node: Arc<Node> = Node::new()?;
        let desk = Arc::new(inquiry::Desk(node.clone()), GFP_KERNEL)?;
        Ok(Self {
            _responder: responder::spawn(node.clone())?,
            _exports: rgni_server::ServiceRegistration::new(node.clone())?,
            _files: files::create(node.clone())?,
            // Last, since a module whose start fails is freed even if these are open.
            _debug_files: debug_files::create(node.verbs())?,
            _device: rgni_command::CommandDevice::register(c"rgni", desk)?,
        })
    }
}
