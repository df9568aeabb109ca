// SPDX-License-Identifier: GPL-2.0

//! Decides which notices about peers are worth a line in the log.

use kernel::prelude::*;
use rgni_base::limited;
use rgni_base::log::RateLimit;
use rgni_hal::Address;
use rgni_transport::{Cause, Notice};

use crate::now;
use crate::report::PeerFields;
use crate::shard::Shard;

/// The most peers whose loss is remembered. Beyond that, the oldest may be logged again.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    Info,
    Warning,
}

/// What the log last said of a peer that is not back yet.
#[derive(Clone, Copy, PartialEq)]
enum LoggedLoss {
    Conn,
    Session,
    /// The operator has to change something, so a new reason is news.
    Curable(Cause),
}

pub(crate) struct PeerLog {
    lost: KVVec<(Address, LoggedLoss)>,
    /// Anybody can provoke refusals, so they must not use up the lines about real peers.
    refusals: RateLimit,
    changes: RateLimit,
}

impl PeerLog {
    pub(crate) fn new() -> Self {
        Self {
            lost: KVVec::new(),
            refusals: RateLimit::new(),
            changes: RateLimit::with_burst(100),
        }
    }

    pub(crate) fn record(&mut self, interface: &str, peer: Address, notice: Notice) {
        let Some(level) = self.judge(peer, notice) else {
            return;
        };
        let limit = match notice {
            Notice::Refused(_) | Notice::Corrupt(_) => &self.refusals,
            _ => &self.changes,
        };
        if !limit.allow() {
            return;
        }
        match level {
            Level::Info => pr_info!("{interface}: {}\n", format_args!("peer {peer}: {notice}")),
            Level::Warning => pr_warn!("{interface}: {}\n", format_args!("peer {peer}: {notice}")),
        }
    }

    fn judge(&mut self, peer: Address, notice: Notice) -> Option<Level> {
        match notice {
            Notice::Up | Notice::Resumed(_) => self.forget(peer).map(|_| Level::Info),
            // A reset on either side, or our own link, which has its own line.
            Notice::Suspended(Cause::LinkDown | Cause::Replaced) => None,
            Notice::Suspended(_) => self.remember(peer, LoggedLoss::Conn).then_some(Level::Info),
            Notice::Down(cause) | Notice::Closed(cause) if cause.is_orderly() => None,
            Notice::Down(cause) | Notice::Closed(cause) => {
                let loss = match cause {
                    Cause::Refused(_) | Cause::Lacking(_) => LoggedLoss::Curable(cause),
                    _ => LoggedLoss::Session,
                };
                self.remember(peer, loss).then_some(Level::Warning)
            }
            Notice::Refused(_) | Notice::Lacking(_) | Notice::Corrupt(_) => Some(Level::Warning),
            Notice::Quiesced(_) | Notice::Unquiesced => Some(Level::Info),
        }
    }

    fn forget(&mut self, peer: Address) -> Option<LoggedLoss> {
        let at = self.lost.iter().position(|lost| lost.0 == peer)?;
        self.lost.remove(at).ok().map(|lost| lost.1)
    }

    /// Returns whether the loss is news.
    fn remember(&mut self, peer: Address, loss: LoggedLoss) -> bool {
        let known = self.forget(peer);
        if self.lost.len() >= REMEMBERED {
            let _ = self.lost.remove(0);
        }
        // Without memory the only harm is a line too many or too few.
        let _ = self.lost.push((peer, loss), GFP_KERNEL);
        known != Some(loss)
    }
}

/// Logs what `checksum_dump` asks for after a mismatch.
pub(crate) fn dump(interface: &str, shard: &Shard, peer: Address, bytes: &[u8]) {
    let mut state = shard.lock();
    let (depth, info) = (
        state.settings.checksum_dump,
        state.transport.peer(peer, now()),
    );
    drop(state);
    if let Some(info) = info.filter(|_| depth >= 1) {
        let fields = PeerFields(&info);
        limited!(pr_warn!("{interface}: {}\n", format_args!("peer {fields}")));
    }
    if depth >= 2 {
        limited!(pr_warn!(
            "{interface}: {}\n",
            format_args!("peer {peer}: first bytes {bytes:02x?}")
        ));
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_peer_log)]
mod tests {
    use super::*;
    use rgni_util::Span;

    const PEER: Address = Address(1);

    #[test]
    fn losing_and_regaining_a_peer_are_one_line_each() {
        let mut log = PeerLog::new();
        let down = Notice::Down(Cause::Unreachable);
        assert_eq!(log.judge(PEER, Notice::Up), None);
        let lost = log.judge(PEER, Notice::Down(Cause::TimedOut));
        assert_eq!(lost, Some(Level::Warning));
        assert_eq!(log.judge(PEER, down), None);
        assert_eq!(log.judge(Address(2), down), Some(Level::Warning));
        assert_eq!(log.judge(PEER, Notice::Up), Some(Level::Info));
        assert_eq!(log.judge(PEER, Notice::Up), None);
    }

    #[test]
    fn a_reset_and_an_orderly_close_are_silent() {
        let mut log = PeerLog::new();
        for notice in [
            Notice::Suspended(Cause::LinkDown),
            Notice::Resumed(Span::ZERO),
            Notice::Suspended(Cause::Replaced),
            Notice::Resumed(Span::ZERO),
            Notice::Closed(Cause::PeerClosed),
            Notice::Up,
        ] {
            assert_eq!(log.judge(PEER, notice), None);
        }
    }

    #[test]
    fn its_memory_is_bounded() {
        let mut log = PeerLog::new();
        for address in 0..=REMEMBERED as u32 {
            log.remember(Address(address), LoggedLoss::Session);
        }
        assert_eq!(log.lost.len(), REMEMBERED);
        assert!(log.forget(Address(0)).is_none());
    }
}
