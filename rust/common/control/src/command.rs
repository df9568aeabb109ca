// SPDX-License-Identifier: GPL-2.0

//! `/proc/rgni/control`.

use core::net::Ipv4Addr;

use crate::text::{address, integer, keyword};

const VERBS: &[&str] = &[
    "quiesce",
    "quiesce-interface",
    "resume",
    "resume-interface",
    "reset",
    "reset-interface",
    "connect",
    "disconnect",
    "forget",
    "clear",
];

/// Interfaces, as an operator writes them: `NAME`, a local `ADDRESS`, or `ADDRESS@NAME`.
///
/// The ports of one net share its name, and the nets of one port share its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IfaceName<'a>(pub &'a str);

impl IfaceName<'_> {
    /// Whether it means the interface with this name and address.
    pub fn matches(self, name: &str, local: Ipv4Addr) -> bool {
        let is_local = |text| address(text) == Some(local);
        let is_named = |text: &str| text.eq_ignore_ascii_case(name);
        let both = self.0.split_once('@');
        is_named(self.0)
            || is_local(self.0)
            || both.is_some_and(|(a, n)| is_local(a) && is_named(n))
    }
}

/// What the operator wants done about a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerVerb {
    /// Try to start a session.
    Connect,
    /// Close the session.
    Disconnect,
    /// The same, and take the peer off the list.
    Forget,
}

/// What the operator wants of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeCommand<'a> {
    /// Pause for at most so many seconds, or else for as long as is allowed.
    Quiesce(Option<u32>),
    /// The same for some interfaces.
    QuiesceInterface(IfaceName<'a>, Option<u32>),
    /// End every pause.
    Resume,
    /// End that of some interfaces.
    ResumeInterface(IfaceName<'a>),
    /// Rebuild the verbs objects of all interfaces.
    Reset,
    /// The same for some.
    ResetInterface(IfaceName<'a>),
    /// Act on a peer of some interfaces.
    Peer(PeerVerb, IfaceName<'a>, Ipv4Addr),
    /// Set the counters to zero.
    Clear,
}

impl<'a> NodeCommand<'a> {
    /// Reads a whole line.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let verb = keyword(words.next()?, VERBS)?;
        let seconds = |word: Option<&str>| word.map_or(Some(None), |it| integer(it).map(Some));
        let peer = |verb, name, peer| Some(Self::Peer(verb, IfaceName(name), node(peer)?));
        let command = match (verb, words.next(), words.next()) {
            ("quiesce", time, None) => Self::Quiesce(seconds(time)?),
            ("quiesce-interface", Some(name), time) => {
                Self::QuiesceInterface(IfaceName(name), seconds(time)?)
            }
            ("resume", None, _) => Self::Resume,
            ("resume-interface", Some(name), None) => Self::ResumeInterface(IfaceName(name)),
            ("reset", None, _) => Self::Reset,
            ("reset-interface", Some(name), None) => Self::ResetInterface(IfaceName(name)),
            ("connect", Some(name), Some(it)) => peer(PeerVerb::Connect, name, it)?,
            ("disconnect", Some(name), Some(it)) => peer(PeerVerb::Disconnect, name, it)?,
            ("forget", Some(name), Some(it)) => peer(PeerVerb::Forget, name, it)?,
            ("clear", None, _) => Self::Clear,
            _ => return None,
        };
        words.next().is_none().then_some(command)
    }
}

/// The address of one node.
fn node(text: &str) -> Option<Ipv4Addr> {
    address(text).filter(|it| !(it.is_unspecified() || it.is_multicast() || it.is_broadcast()))
}
