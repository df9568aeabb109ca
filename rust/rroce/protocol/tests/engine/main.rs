// SPDX-License-Identifier: GPL-2.0

//! QPs on simulated hosts, joined by a faulty link.

mod bad_input;
mod cable;
mod codec;
mod end;
mod extensions;
mod link;
mod recovery;
mod traffic;
mod verbs;
mod window;
