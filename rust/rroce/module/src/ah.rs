// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::transmute::AsBytes;
use rgni_provider::{AhAttr, Entry, Number, Table};
use rgni_roce::Path;

use crate::account::Caller;
use crate::convert;
use crate::pd::PdId;
use crate::quota::Share;

/// What an AH's number stands for.
pub(crate) struct AddressVector {
    pub(crate) pd: PdId,
    pub(crate) path: Path,
}

pub(crate) struct Ah {
    entry: Entry<AddressVector>,
    path: Path,
    _share: Share,
}

impl Ah {
    pub(crate) fn new(
        share: Share,
        table: &Arc<Table<AddressVector>>,
        pd: PdId,
        attr: AhAttr,
        flags: Flags,
        caller: Caller<'_, '_>,
    ) -> Result<Self> {
        let path = convert::path(attr)?;
        let mut entry = Entry::reserve(table, Number::Next, flags)?;
        entry.publish(Arc::new(AddressVector { pd, path }, flags)?, flags)?;
        if let Some(user) = caller {
            user.respond(AsBytes::as_bytes(&[entry.number(), 0]))?;
        }
        Ok(Self {
            entry,
            path,
            _share: share,
        })
    }
}

impl rgni_provider::AhOps for Ah {
    fn number(&self) -> u32 {
        self.entry.number()
    }

    fn attr(&self) -> AhAttr {
        convert::ah_attr(self.path)
    }
}
