// SPDX-License-Identifier: GPL-2.0

//! KUnit suites. Those on a device need one behind the interface that has 192.0.2.1.

mod bouncing;
mod device;
mod fixture;
mod logic;
mod paths;
