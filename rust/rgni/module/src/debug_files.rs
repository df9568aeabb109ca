// SPDX-License-Identifier: GPL-2.0

//! `rgni` in debugfs.

use core::fmt::{self, Display};

use kernel::prelude::*;
use kernel::uaccess::UserSliceReader;
use rgni_base::debugfs::{Content, DebugfsDir};
use rgni_verbs::Client;

use crate::fault;

struct Faults;

impl Display for Faults {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fault::POINTS.show(out)
    }
}

impl Content for Faults {
    fn store(&self, text: &mut UserSliceReader) -> Result {
        fault::store(text)
    }
}

struct Channels(Client);

impl Display for Channels {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show_channels(out)
    }
}

impl Content for Channels {}

pub(crate) fn create(verbs: &Client) -> Result<DebugfsDir> {
    let mut folder = DebugfsDir::create(c"rgni");
    folder.add(c"faults", 0o600, Faults)?;
    folder.add(c"channels", 0o400, Channels(verbs.clone()))?;
    Ok(folder)
}
