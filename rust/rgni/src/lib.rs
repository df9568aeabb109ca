// SPDX-License-Identifier: GPL-2.0

//! The message transport, as a service to other modules.
//!
//! A [`node::Node`] has interfaces. An [`interface::Interface`] shares its peers out among
//! shards, and each [`shard::Shard`] is one transport engine, one mutex and one thread.
//! The node's list of interfaces is locked before any shard, and no lock is held in a callback.

#![forbid(unsafe_code)]

mod config;
mod device;
mod errors;
mod fault;
mod files;
mod interface;
mod node;
mod peer_log;
mod report;
mod shard;
mod worker;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::procfs;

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
}

/// The kernel, as the engines see it.
struct Host;

impl rgni_verbs::Host for Host {
    type Token = rgni_server::Token;

    #[inline]
    fn fault(point: rgni_engine::Fault) -> bool {
        fault::POINTS.hit(point)
    }
}

type Platform = rgni_verbs::Kernel<Host>;
type Hal = rgni_verbs::Verbs<Host>;
type Transport = rgni_transport::Transport<Hal>;

fn now() -> rgni_engine::Instant {
    rgni_engine::Instant(rgni_base::time::now_us())
}

struct Rgni {
    _exports: rgni_server::Registration,
    _files: procfs::Folder<Node>,
    _faults: fault::File,
}

impl kernel::Module for Rgni {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let node: Arc<Node> = Node::new()?;
        Ok(Self {
            _exports: rgni_server::Registration::new(node.clone())?,
            _files: files::create(node)?,
            _faults: fault::File::create()?,
        })
    }
}
