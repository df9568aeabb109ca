// SPDX-License-Identifier: GPL-2.0

//! KUnit cases for `rgni_base`. That crate is in every module, and these should run once.

mod pages;
mod threads;
