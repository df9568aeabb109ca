// SPDX-License-Identifier: GPL-2.0

//! Clients and servers by the thousand, with the defaults of kgnilnd.

mod capacity;
mod fleet;
mod growth;
mod idle;
mod mail;
