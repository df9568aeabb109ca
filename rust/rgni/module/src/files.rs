// SPDX-License-Identifier: GPL-2.0

//! `/proc/rgni`: what the operator's tool reads and writes.

use kernel::prelude::*;
use kernel::seq_file::{seq_print, SeqFile};
use kernel::sync::Arc;
use rgni_base::procfs::{ProcDir, ProcFile};
use rgni_base::{limited, noio};
use rgni_control::{IfaceName, NodeCommand, PeerVerb};
use rgni_hal::Address;
use rgni_server::NodeOps;
use rgni_transport::PeerAction;

use crate::interface::Iface;
use crate::node::Node;
use crate::{ports, quiesce, report};

const COMMANDS: &str =
    "quiesce [SECONDS], resume, reset, clear, quiesce-interface NAME [SECONDS], \
    resume-interface NAME, reset-interface NAME, connect NAME PEER, disconnect NAME PEER, \
    forget NAME PEER";

static FILES: [ProcFile<Node>; 5] = [
    ProcFile {
        name: c"status",
        show: |node, file| {
            report::node(node, file);
            each(node, |interface| report::status(interface, file));
        },
        store: None,
    },
    ProcFile {
        name: c"stats",
        show: |node, file| each(node, |interface| report::stats(interface, file)),
        store: None,
    },
    ProcFile {
        name: c"peers",
        show: |node, file| each(node, |it| report::peers(it, None, file, |_| true)),
        store: None,
    },
    ProcFile {
        name: c"devices",
        show: |node, file| ports::report(node.verbs(), file),
        store: None,
    },
    ProcFile {
        name: c"control",
        show: |_, file: &SeqFile| seq_print!(file, "{}\n", COMMANDS),
        store: Some(control),
    },
];

pub(crate) fn create(node: Arc<Node>) -> Result<ProcDir<Node>> {
    ProcDir::create(c"rgni", &FILES, node)
}

fn each(node: &Node, action: impl Fn(&Iface)) {
    noio::scope(|| node.interfaces().for_each(|interface| action(&interface)));
}

/// `ENXIO` if there is none.
fn named<'a>(node: &'a Node, name: IfaceName<'a>) -> Result<impl Iterator<Item = Arc<Iface>> + 'a> {
    let is_meant = move |it: &Arc<Iface>| name.matches(it.name(), it.local().address.0.into());
    let mut found = node.interfaces().filter(is_meant).peekable();
    found.peek().ok_or(ENXIO)?;
    Ok(found)
}

/// `ESRCH` if none of the interfaces knows the peer.
fn control_peer(node: &Node, verb: PeerVerb, name: IfaceName<'_>, peer: Address) -> Result {
    let action = match verb {
        PeerVerb::Connect => PeerAction::Connect,
        PeerVerb::Disconnect => PeerAction::Disconnect,
        PeerVerb::Forget => PeerAction::Delete,
    };
    let mut result = Err(ESRCH);
    for interface in named(node, name)? {
        match interface.control(Some(peer), action, true) {
            Err(ENOENT) => {}
            done => result = Ok(done?),
        }
    }
    result
}

fn control(node: &Node, line: &str) -> Result {
    let Some(command) = NodeCommand::parse(line) else {
        limited!(pr_err!("control takes one of: {}\n", COMMANDS));
        return Err(EINVAL);
    };
    noio::scope(|| {
        match command {
            NodeCommand::Quiesce(seconds) => {
                node.quiesce(seconds.unwrap_or(node.quiesce_limit()))?
            }
            NodeCommand::QuiesceInterface(name, seconds) => {
                let span = quiesce::span(seconds.unwrap_or(node.quiesce_limit()))?;
                named(node, name)?.try_for_each(|it| node.set_quiesce_of(&it, Some(span)))?;
                named(node, name)?.for_each(|it| it.await_drain());
            }
            NodeCommand::Resume => node.resume(),
            NodeCommand::ResumeInterface(name) => {
                named(node, name)?.try_for_each(|it| node.set_quiesce_of(&it, None))?
            }
            NodeCommand::Reset => node.reset()?,
            NodeCommand::ResetInterface(name) => {
                named(node, name)?.try_for_each(|it| it.reset())?
            }
            NodeCommand::Peer(verb, name, peer) => {
                control_peer(node, verb, name, Address(peer.into()))?
            }
            NodeCommand::Clear => each(node, Iface::clear_stats),
        }
        Ok(())
    })
}
