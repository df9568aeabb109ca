// SPDX-License-Identifier: GPL-2.0

use kernel::prelude::*;

use crate::{Cqe, IbWcOpcode, IbWcStatus, IbWrOpcode, KernelQp, SendWrs, Wc, WcEx};

/// For `QpOps::post_sends`. The client gets the first WR that is refused as its bad one.
fn post(chain: &mut SendWrs<'_>) -> Result {
    chain.post_each(|wr| match wr.opcode() {
        IbWrOpcode::Send => Ok(()),
        _ => Err(EINVAL),
    })
}

/// Ends the oldest send. The result is for `WcArray::push`, when the client polls.
fn flush_one(qp: &KernelQp) -> Option<Cqe> {
    // From here on `qp.read` no longer finds its buffers.
    qp.retire_send()?;
    qp.complete(Wc {
        status: IbWcStatus::WrFlushErr,
        opcode: IbWcOpcode::Send,
        byte_len: 0,
        ex: WcEx::None,
        source: None,
    })
}
