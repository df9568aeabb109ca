// SPDX-License-Identifier: GPL-2.0

//! The state of a shard's device, as its worker publishes it.

use rgni_verbs::OpenError;

/// Whether a shard can reach the network.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeviceState {
    #[default]
    Up,
    /// It is between two sets of verbs objects.
    Resetting,
    /// The port or the carrier is down.
    Down,
    /// The verbs objects cannot be made.
    Failed,
    /// The device, the interface or its address is gone.
    NoDevice,
}

impl DeviceState {
    pub(crate) fn is_usable(self) -> bool {
        matches!(self, Self::Up | Self::Resetting)
    }
}

/// What a worker shows other threads.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShardStatus {
    pub(crate) device: DeviceState,
    /// Why it has no verbs objects.
    pub(crate) trouble: Option<OpenError>,
    /// The last of the interface's reset requests that has ended, well or not.
    pub(crate) reset: u64,
    pub(crate) device_errors: u64,
    /// It knows that the node is quiesced.
    pub(crate) quiesced: bool,
}
