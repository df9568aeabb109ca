// SPDX-License-Identifier: GPL-2.0

//! `/proc/rgni`: what the operator's tool reads and writes.

use kernel::prelude::*;
use kernel::seq_file::{seq_print, SeqFile};
use kernel::sync::Arc;
use rgni_base::procfs::{ProcDir, ProcFile};
use rgni_base::{limited, noio};
use rgni_control::NodeCommand;
use rgni_server::NodeOps;

use crate::interface::Iface;
use crate::node::Node;
use crate::{ports, report};

const COMMANDS: &str = "quiesce [SECONDS], resume, reset, reset-interface NAME, clear";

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
            NodeCommand::Resume => node.resume(),
            NodeCommand::Reset => node.reset()?,
            NodeCommand::ResetInterface(name) => {
                let mut named = node.interfaces().filter(|it| it.name() == name).peekable();
                named.peek().ok_or(ENXIO)?;
                named.try_for_each(|interface| interface.reset())?;
            }
            NodeCommand::Clear => each(node, Iface::clear_stats),
        }
        Ok(())
    })
}
