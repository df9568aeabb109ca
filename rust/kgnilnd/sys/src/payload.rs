// SPDX-License-Identifier: GPL-2.0

//! What an LND lends to the transport: LNet's messages, and copies of bytes on their way to one.

use kernel::alloc::flags::__GFP_NOWARN;
use kernel::bindings::bio_vec;
use kernel::prelude::*;
use rgni_base::loan::{Access, Loan, Pages};

use crate::bindings;
use crate::message::{LnetMsg, ROLE_BITS};

/// Bytes that a device can read.
///
/// # Invariants
///
/// `bytes` comes from `kmalloc`, is not empty and never changes. `entry` describes it.
pub struct BounceBuffer {
    bytes: KVec<u8>,
    entry: bio_vec,
    /// The owner's name for it.
    pub tag: u64,
}

// SAFETY: The only raw pointer is to the page of `bytes`, which no thread is tied to.
unsafe impl Send for BounceBuffer {}

kernel::static_assert!(core::mem::align_of::<BounceBuffer>() > ROLE_BITS);

impl BounceBuffer {
    /// `EINVAL` if there are no bytes.
    pub fn copy_of(data: &[u8]) -> Result<KBox<Self>> {
        let len = u32::try_from(data.len()).ok().filter(|&len| len > 0);
        let (len, mut bytes, mut entry) = (len.ok_or(EINVAL)?, KVec::new(), bio_vec::default());
        bytes.extend_from_slice(data, GFP_KERNEL | __GFP_NOWARN)?;
        // SAFETY: So many bytes at that address come from `kmalloc`.
        unsafe { bindings::rgni_lnet_bvec_set_virt(&mut entry, bytes.as_mut_ptr().cast(), len) };
        let tag = 0;
        Ok(KBox::new(Self { bytes, entry, tag }, GFP_KERNEL)?)
    }
}

/// A loan of either kind.
pub enum LndPayload {
    /// The pages of a message.
    Message(LnetMsg),
    /// A copy, which can only be read.
    Source(KBox<BounceBuffer>),
}

// SAFETY: A message is a `Loan` itself, and a source's token owns the box that holds its entry and
// its bytes. No message's token has all of `ROLE_BITS` set, so `from_token` tells them apart.
unsafe impl Loan for LndPayload {
    #[inline(always)]
    fn pages(&self, access: Access) -> Option<Pages<'_>> {
        match self {
            Self::Message(message) => message.pages(access),
            // SAFETY: By the invariant the entry describes ordinary memory that `source` owns.
            Self::Source(source) if access == Access::Source => Some(unsafe {
                Pages::from_raw(&source.entry, 1, 0, source.bytes.len() as u32, false)
            }),
            Self::Source(_) => None,
        }
    }

    #[inline]
    fn into_token(self) -> *mut c_void {
        match self {
            Self::Message(message) => message.into_token(),
            Self::Source(source) => KBox::into_raw(source).wrapping_byte_add(ROLE_BITS).cast(),
        }
    }

    #[inline]
    unsafe fn from_token(token: *mut c_void) -> Self {
        // SAFETY: The caller passes what `into_token` made, once.
        unsafe {
            match token as usize & ROLE_BITS {
                ROLE_BITS => {
                    Self::Source(KBox::from_raw(token.wrapping_byte_sub(ROLE_BITS).cast()))
                }
                _ => Self::Message(LnetMsg::from_token(token)),
            }
        }
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_lnet_payload)]
mod tests {
    use super::*;

    #[test]
    fn a_source_survives_its_token_and_is_never_a_sink() -> Result {
        let mut source = BounceBuffer::copy_of(b"bytes")?;
        source.tag = 7;
        // SAFETY: The token is taken back once.
        let payload = unsafe { LndPayload::from_token(LndPayload::Source(source).into_token()) };
        assert!(payload.pages(Access::Source).is_some() && payload.pages(Access::Sink).is_none());
        assert!(matches!(payload, LndPayload::Source(it) if it.tag == 7 && it.entry.bv_len == 5));
        assert!(BounceBuffer::copy_of(&[]).is_err());
        Ok(())
    }
}
