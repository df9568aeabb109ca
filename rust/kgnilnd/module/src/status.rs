// SPDX-License-Identifier: GPL-2.0

//! The files in `/proc/kgnilnd`.

use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::seq_print;
use kernel::sync::atomic::Relaxed;
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::procfs::{ProcDir, ProcFile};
use rgni_client::Report;
use rgni_control::PeerName;

use crate::nets::Nets;
use crate::receive::{DROPPED, HELD};

#[pin_data]
pub(crate) struct Status {
    nets: Arc<Nets>,
    /// The peer that `peer_conns` shows.
    #[pin]
    chosen: Mutex<Option<PeerName>>,
}

static FILES: [ProcFile<Status>; 4] = [
    ProcFile {
        name: c"stats",
        show: Status::show_stats,
        store: Some(Status::clear_stats),
    },
    ProcFile {
        name: c"peer",
        show: |this, out| this.report(Report::Peers, out),
        store: None,
    },
    ProcFile {
        name: c"conn",
        show: |this, out| this.report(Report::Sessions, out),
        store: None,
    },
    ProcFile {
        name: c"peer_conns",
        show: Status::show_chosen,
        store: Some(Status::choose),
    },
];

impl Status {
    pub(crate) fn publish(nets: Arc<Nets>) -> Result<ProcDir<Self>> {
        let status = pin_init!(Self {
            nets,
            chosen <- new_mutex!(None),
        });
        ProcDir::create(c"kgnilnd", &FILES, Arc::pin_init(status, GFP_KERNEL)?)
    }

    fn report(&self, report: Report, out: &SeqFile) {
        for interface in self.nets.iter() {
            interface.transport().report(report, None, out);
        }
    }

    fn show_stats(&self, out: &SeqFile) {
        let (held, dropped) = (HELD.load(Relaxed), DROPPED.load(Relaxed));
        seq_print!(out, "lnd eager_held={held} dropped_on_arrival={dropped}\n");
        self.report(Report::Stats, out);
    }

    fn clear_stats(&self, _: &str) -> Result {
        DROPPED.store(0, Relaxed);
        for interface in self.nets.iter() {
            interface.transport().clear_stats();
        }
        Ok(())
    }

    fn show_chosen(&self, out: &SeqFile) {
        let Some(peer) = *self.chosen.lock() else {
            return;
        };
        for interface in self.nets.iter() {
            if let Some(ip) = interface.addressing().resolve(peer) {
                interface
                    .transport()
                    .report(Report::Sessions, Some(ip), out);
            }
        }
    }

    fn choose(&self, text: &str) -> Result {
        let peer = PeerName::parse(text).ok_or(EINVAL).inspect_err(|_| {
            pr_err!("peer_conns takes an IPv4 address or its host part\n");
        })?;
        *self.chosen.lock() = Some(peer);
        Ok(())
    }
}
