// SPDX-License-Identifier: GPL-2.0

//! Packets from the network.

use core::ptr::NonNull;
use core::slice;

use kernel::error::{code::EINVAL, to_result};

use super::packet::Skb;
use crate::bindings::{self, rgni_skb_layout, sk_buff};

/// A packet in more fragments than this is copied into one.
const FRAGMENTS: usize = 7;

/// UDP packets, one at a time.
pub trait Datagrams<'a> {
    /// The current one: its head, which starts with its IP and UDP headers, and its other bytes.
    fn get(&self) -> Option<(&'a [u8], &[&'a [u8]])>;
    /// Goes on to the next.
    fn advance(&mut self);
}

/// Whether a packet's own bytes can be lent as they lie.
#[inline]
pub(super) fn can_lend(layout: &rgni_skb_layout) -> bool {
    !layout.shares_fragments && !layout.unreadable && usize::from(layout.fragments) <= FRAGMENTS
}

/// A packet, and those that GRO has put in its list. One that cannot be lent shows as empty.
///
/// # Invariants
///
/// `list` is null or a list of further packets. They are valid for `'a`, and nobody writes to what
/// they do not mark as shared. Each has had its headers pulled.
pub(crate) struct Aggregate<'a> {
    head: Option<&'a [u8]>,
    fragments: [&'a [u8]; FRAGMENTS],
    count: usize,
    list: *mut sk_buff,
}

impl Aggregate<'_> {
    /// Makes `packet` the current one, and returns the next in its list.
    ///
    /// # Safety
    ///
    /// It fulfils the invariants, but its data may start with its UDP header.
    #[inline]
    unsafe fn show(&mut self, packet: *mut sk_buff) -> *mut sk_buff {
        (self.head, self.count) = (Some(Default::default()), 0);
        // SAFETY: By the requirements. Fragments that can be lent are in the linear map.
        unsafe {
            let layout = bindings::rgni_skb_layout(packet);
            let before = usize::try_from(layout.network_offset.wrapping_neg()).ok();
            if let Some(before) = before.filter(|_| can_lend(&layout)) {
                let len = before + layout.head_len as usize;
                self.head = Some(slice::from_raw_parts(layout.data.sub(before), len));
                self.count = layout.fragments.into();
                for (index, fragment) in (0..layout.fragments).zip(&mut self.fragments) {
                    let mut size = 0;
                    let start = bindings::rgni_skb_fragment(packet, index.into(), &mut size);
                    *fragment = slice::from_raw_parts(start.cast(), size as usize);
                }
            }
            layout.next
        }
    }
}

impl<'a> Datagrams<'a> for Aggregate<'a> {
    #[inline]
    fn get(&self) -> Option<(&'a [u8], &[&'a [u8]])> {
        self.head.zip(self.fragments.get(..self.count))
    }

    #[inline]
    fn advance(&mut self) {
        self.head = None;
        if !self.list.is_null() {
            // SAFETY: By the invariants.
            self.list = unsafe { self.show(self.list) };
        }
    }
}

/// Lends `take` a packet with those in its list, and frees them. `None` if there was no memory to
/// make that possible, or if the list has been changed.
///
/// # Safety
///
/// The caller owns `packet`, which is not shared, and whose data starts with its UDP header.
#[inline]
pub(crate) unsafe fn consume(
    packet: *mut sk_buff,
    take: impl FnOnce(&mut Aggregate<'_>),
) -> Option<()> {
    let _owned = Skb(NonNull::new(packet)?);
    // SAFETY: It is ours. Whoever has a clone copies it before a write. Each packet of a list from
    // GRO still has its own headers.
    let list = unsafe {
        let layout = bindings::rgni_skb_layout(packet);
        if layout.is_list {
            let restored = to_result(bindings::rgni_skb_restore_first(packet));
            if restored == Err(EINVAL) {
                super::gro::give_up();
            }
            restored.ok()?;
            layout.list
        } else {
            if !layout.list.is_null() || !can_lend(&layout) {
                to_result(bindings::rgni_skb_linearize_cow(packet)).ok()?;
            }
            core::ptr::null_mut()
        }
    };
    // INVARIANT: `_owned` holds them all.
    let mut aggregate = Aggregate {
        head: None,
        fragments: [&[]; FRAGMENTS],
        count: 0,
        list,
    };
    // SAFETY: As above.
    unsafe { aggregate.show(packet) };
    take(&mut aggregate);
    Some(())
}
