// SPDX-License-Identifier: GPL-2.0

//! The transport on the simulator. Every message of every test passes through one checker.

mod absence;
mod atomics;
mod chaos;
mod cluster;
mod congestion;
mod faults;
mod flows;
mod handshake;
mod ledger;
mod mute_peers;
mod operator;
mod outages;
mod request_floods;
mod short_path;
mod slow_verbs;
