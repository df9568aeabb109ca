// SPDX-License-Identifier: GPL-2.0

//! `rgni` in debugfs.

use kernel::debugfs::{Dir, File};
use kernel::prelude::*;
use rgni_verbs::Client;

use crate::fault;

/// The files, which go when this is dropped.
pub(crate) struct Files {
    _faults: Pin<KBox<File<()>>>,
    _channels: Pin<KBox<File<Client>>>,
}

impl Files {
    pub(crate) fn create(verbs: &Client) -> Result<Self> {
        let folder = Dir::new(c"rgni");
        let faults = folder.read_write_callback_file(
            c"faults",
            (),
            &|(), out| fault::POINTS.show(out),
            &|(), reader| fault::store(reader),
        );
        let channels =
            folder.read_callback_file(c"channels", verbs.clone(), &|verbs: &Client, out| {
                verbs.show_channels(out)
            });
        Ok(Self {
            _faults: KBox::pin_init(faults, GFP_KERNEL)?,
            _channels: KBox::pin_init(channels, GFP_KERNEL)?,
        })
    }
}
