// SPDX-License-Identifier: GPL-2.0

//! What a channel receives, and how it chooses.

use crate::{MadHeader, MadPacket};
use rgni_util::{Error, Result};

/// Our class lives on QP1 alone. QP0 is the subnet manager's, and RoCE has none.
const GSI: u32 = 1;

/// Where a record comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MadKind {
    /// The network.
    External,
    /// A channel of this node.
    Internal,
    /// It is a Get or a Set of this node's that had no answer in time.
    Error,
}

/// A port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The RDMA core's index of the device.
    pub device: u32,
    /// The port's number, from one.
    pub port: u32,
}

/// An entry of a channel's queue.
#[derive(Clone, Copy, Debug)]
pub struct MadRecord {
    /// Where it comes from.
    pub kind: MadKind,
    /// Where it arrived, or was sent.
    pub place: Place,
    /// The MAD.
    pub mad: MadPacket,
}

/// Tests that must all pass. `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadFilter<V> {
    /// What the header must have, where `mask` has ones.
    pub value: MadHeader,
    /// The bits that count.
    pub mask: MadHeader,
    /// The wildcard leaves [`MadKind::Error`] out.
    pub kind: Option<MadKind>,
    /// The device's index.
    pub device: Option<u32>,
    /// The port's number, 1 to 255.
    pub port: Option<u32>,
    /// The QP, which can only be 1.
    pub qp_id: Option<u32>,
    /// Has the last word, through [`DemuxHost::admits`](crate::DemuxHost::admits).
    pub veto: Option<V>,
    /// Each record that is queued through it takes a user, so that it serves once.
    pub once: bool,
}

impl<V> Default for MadFilter<V> {
    fn default() -> Self {
        Self {
            value: MadHeader::default(),
            mask: MadHeader::default(),
            kind: None,
            device: None,
            port: None,
            qp_id: None,
            veto: None,
            once: false,
        }
    }
}

impl<V> MadFilter<V> {
    /// Tests the method and the attribute.
    pub fn of(method: u8, attribute: u16) -> Self {
        let header = |method, attribute| {
            MadHeader::default()
                .with_method(method)
                .with_attribute(attribute)
        };
        Self {
            value: header(method, attribute),
            mask: header(u8::MAX, u16::MAX),
            ..Self::default()
        }
    }

    /// Also tests the lower half of the transaction id, which is the asker's to choose.
    pub fn with_tid(mut self, tid: u32) -> Self {
        self.value = self.value.with_tid(tid.into());
        self.mask = self.mask.with_tid(u32::MAX.into());
        self
    }

    /// Checks the filter, and clears the bits that do not count so that equal filters compare so.
    pub(crate) fn normalised(mut self) -> Result<Self> {
        let tests = self.mask != MadHeader::default()
            || self.kind.is_some()
            || self.device.or(self.port).or(self.qp_id).is_some()
            || self.veto.is_some();
        let possible = self.port.map_or(true, |port| (1..=255).contains(&port))
            && self.qp_id.unwrap_or(GSI) == GSI;
        for (value, mask) in self.value.0.iter_mut().zip(self.mask.0) {
            *value &= mask;
        }
        (tests && possible)
            .then_some(self)
            .ok_or(Error::InvalidArgument)
    }

    pub(crate) fn matches(&self, record: &MadRecord, admits: impl FnOnce(&V) -> bool) -> bool {
        let mut bytes = (record.mad.header.0.iter().zip(self.mask.0)).zip(self.value.0);
        let Place { device, port } = record.place;
        bytes.all(|((byte, mask), value)| byte & mask == value)
            && (self.kind).map_or(record.kind != MadKind::Error, |kind| kind == record.kind)
            && self.device.unwrap_or(device) == device
            && self.port.unwrap_or(port) == port
            && self.veto.as_ref().map_or(true, admits)
    }
}
