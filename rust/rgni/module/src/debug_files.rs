// SPDX-License-Identifier: GPL-2.0

//! `rgni` in debugfs.

use core::fmt::{self, Display};

use kernel::prelude::*;
use kernel::uaccess::UserSliceReader;
use rgni_base::debugfs::{Content, DebugfsDir};
use rgni_verbs::IbClient;

use crate::fault;

struct FaultsFile;

impl Display for FaultsFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fault::POINTS.show(out)
    }
}

impl Content for FaultsFile {
    fn store(&self, text: &mut UserSliceReader) -> Result {
        fault::store(text)
    }
}

struct ChannelsFile(IbClient);

impl Display for ChannelsFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show_channels(out)
    }
}

impl Content for ChannelsFile {}

pub(crate) fn create(verbs: &IbClient) -> Result<DebugfsDir> {
    let mut folder = DebugfsDir::create(c"rgni");
    folder.add(c"faults", 0o600, FaultsFile)?;
    folder.add(c"channels", 0o400, ChannelsFile(verbs.clone()))?;
    Ok(folder)
}
