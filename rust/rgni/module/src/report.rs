// SPDX-License-Identifier: GPL-2.0

//! The text of the status files.
//!
//! A line is a record: its kind, then `key=value` pairs. A value with spaces is in double quotes.

use core::fmt::{self, Display};

use kernel::seq_file::SeqFile;
use rgni_base::thread;
use rgni_hal::Address;
use rgni_server::NodeOps;
use rgni_transport::{Cause, Counters, Objects, PeerSnapshot, PeerStatus};

use crate::health::IfaceHealth;
use crate::interface::{Cursor, Iface};
use crate::node::Node;
use crate::now;

/// Like `seq_print!`, for values that have the `Display` of `core`.
macro_rules! print {
    ($file:expr, $($text:tt)+) => {
        $file.call_printf(format_args!($($text)+))
    };
}

/// The fields that tell an interface from the others.
struct IfaceLabel<'a>(&'a Iface);

impl Display for IfaceLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, local) = (self.0.name(), self.0.local().address);
        write!(f, "interface={name} local={local}")
    }
}

/// A peer that is down keeps its word through every back-off and attempt, so an alert stays on.
fn state_word(state: PeerStatus, down: Option<Cause>) -> &'static str {
    match (state, down) {
        (PeerStatus::Connected, _) => "connected",
        (PeerStatus::Suspended, _) => "suspended",
        (PeerStatus::Quiesced, _) => "quiesced",
        (PeerStatus::Closing, _) => "closing",
        (PeerStatus::MarkedDown, _) => "marked-down",
        (_, Some(Cause::Refused(_))) => "refused",
        (_, Some(_)) | (PeerStatus::BackingOff, None) => "down",
        (PeerStatus::Connecting, None) => "connecting",
        (PeerStatus::Idle, None) => "idle",
    }
}

pub(crate) struct PeerFields<'a>(pub(crate) &'a PeerSnapshot);

impl Display for PeerFields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.0;
        let state = state_word(peer.state, peer.down.map(|(_, cause)| cause));
        write!(f, "address={} state={state}", peer.address)?;
        write!(f, " incarnation={:#018x}", peer.incarnation)?;
        for (key, value) in [
            ("version", peer.version.into()),
            ("features", peer.features.into()),
            ("mtu", peer.mtu.into()),
            ("timeout_ms", peer.timeout.as_millis()),
            ("sent", peer.sent),
            ("received", peer.received),
            ("queued", peer.queued.into()),
            ("unacknowledged", peer.unacknowledged.into()),
            ("transfers", peer.transfers.into()),
            ("credits", peer.credits.into()),
            ("window", peer.window.into()),
            ("held", peer.held.into()),
            ("paused", peer.paused.into()),
            ("congested", peer.congested.into()),
            ("oldest_ms", peer.oldest.as_millis()),
            ("silent_ms", peer.silent.as_millis()),
            ("backoff_ms", peer.backoff.as_millis()),
        ] {
            write!(f, " {key}={value}")?;
        }
        if let Some((span, cause)) = peer.down {
            write!(f, " down_ms={} cause=\"{cause}\"", span.as_millis())?;
        }
        if let Some(lack) = peer.lack {
            write!(f, " lack=\"{lack}\"")?;
        }
        match peer.last_error {
            Some(cause) => write!(f, " last_error=\"{cause}\""),
            None => Ok(()),
        }
    }
}

pub(crate) fn node(node: &Node, file: &SeqFile) {
    let (left, limit) = (node.quiesce_left().as_millis(), node.quiesce_limit());
    let quiesced = u8::from(left != 0);
    print!(file, "node quiesced={quiesced} quiesce_left_ms={left}");
    let [major, minor, patch] = rgni_base::RELEASE;
    print!(
        file,
        " quiesce_limit={limit} release={major}.{minor}.{patch}\n"
    );
}

pub(crate) fn status(interface: &Iface, file: &SeqFile) {
    let health = IfaceHealth::of(interface);
    let (state, device_errors) = (health.state(), health.device_errors);
    let (service, threads) = (interface.local().service, interface.shards().count());
    let resets = interface.resets_asked();
    print!(file, "status {} state={state}", IfaceLabel(interface));
    print!(file, " service={service:#x} threads={threads}");
    print!(file, " resets={resets} device_errors={device_errors}");
    let left = interface.quiesce().left().as_millis();
    print!(file, " quiesce_left_ms={left}");
    match interface.port() {
        Ok(port) => print!(
            file,
            " device=\"{}\" port={}\n", port.device, port.place.port
        ),
        Err(error) => print!(file, " error=\"{error}\"\n"),
    }
}

pub(crate) fn stats(interface: &Iface, file: &SeqFile) {
    let (mut counters, mut objects) = (Counters::default(), Objects::default());
    interface.add_numbers(&mut counters, &mut objects);
    let line = |kind, numbers: &mut dyn Iterator<Item = (&str, u64)>| {
        print!(file, "{kind} {}", IfaceLabel(interface));
        numbers.for_each(|(key, value)| print!(file, " {key}={value}"));
        print!(file, "\n");
    };
    line("counters", &mut counters.named());
    line("objects", &mut objects.named());
}

/// Prints the wanted peers, or only one, each with its recent events.
pub(crate) fn peers(
    interface: &Iface,
    only: Option<Address>,
    file: &SeqFile,
    wanted: fn(&PeerSnapshot) -> bool,
) {
    let owner = IfaceLabel(interface);
    let show = |peer: &PeerSnapshot| {
        if !wanted(peer) {
            return;
        }
        print!(file, "peer {owner} {}\n", PeerFields(peer));
        for (at, notice) in peer.history.iter().flatten() {
            let age = now().since(*at).as_millis();
            print!(file, "  event age_ms={age} text=\"{notice}\"\n");
        }
    };
    if let Some(address) = only {
        interface.peer(address).inspect(show);
        return;
    }
    let mut cursor = Cursor::default();
    while let Some(peer) = interface.next_peer(&mut cursor) {
        show(&peer);
        thread::relax();
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_report)]
mod tests {
    use super::*;
    use rgni_transport::Refusal;

    #[test]
    fn a_lost_peer_keeps_its_word_between_attempts() {
        let (dead, refused) = (Cause::TimedOut, Cause::Refused(Refusal::Cookie));
        for state in [
            PeerStatus::Idle,
            PeerStatus::Connecting,
            PeerStatus::BackingOff,
        ] {
            assert_eq!(state_word(state, Some(dead)), "down");
            assert_eq!(state_word(state, Some(refused)), "refused");
        }
        assert_eq!(state_word(PeerStatus::Idle, None), "idle");
        assert_eq!(
            state_word(PeerStatus::MarkedDown, Some(dead)),
            "marked-down"
        );
    }
}
