// SPDX-License-Identifier: GPL-2.0

//! Ties each call's pages to the one completion, or the one error, that gives them back.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_base::{BvecRange, Lent};
use rgni_util::bug;

use crate::client::Trace;

/// The caller's name for one message or atomic. `rgni_close()` waits until each is gone.
pub struct Token {
    pub(crate) purpose: TokenPurpose,
    call: u64,
    lender: Arc<Lender>,
}

#[derive(Clone, Copy)]
pub(crate) enum TokenPurpose {
    Message(*mut c_void),
    Atomic { cookie: u64, quiet: bool },
}

// SAFETY: It is only handed back, and the header says that this happens in another thread.
unsafe impl Send for Token {}

impl Token {
    /// Whether it came from the client that leaves this trace.
    pub(crate) fn is_from(&self, trace: &Arc<Trace>) -> bool {
        Arc::ptr_eq(&self.lender.trace, trace)
    }
}

/// An error, with the pages that the failed call was given.
pub struct Returned(pub Error, pub Lent<Token>);

/// Makes the tokens of one interface. Its end completes the trace's `repaid`.
pub(crate) struct Lender {
    calls: Atomic<u64>,
    trace: Arc<Trace>,
}

impl Lender {
    pub(crate) fn new(trace: Arc<Trace>) -> Result<Arc<Self>> {
        let calls = Atomic::new(0);
        Ok(Arc::new(Self { calls, trace }, GFP_KERNEL)?)
    }

    /// Gives `pages` to `take`. After an error nothing can reach them.
    ///
    /// # Safety
    ///
    /// The next three arguments must be as [`Lent::new`] wants them, until this fails, `purpose`
    /// has been completed, or `repaid` has.
    pub(crate) unsafe fn lend(
        this: &Arc<Self>,
        pages: BvecRange,
        writable: bool,
        dma_ops: *const c_void,
        purpose: TokenPurpose,
        take: impl FnOnce(Lent<Token>) -> Result<(), Returned>,
    ) -> Result {
        let call = this.calls.fetch_add(1, Relaxed);
        let token = Token {
            purpose,
            call,
            lender: this.clone(),
        };
        // SAFETY: By the caller's promise, since each of those three ends takes the token.
        let lent = unsafe { Lent::new(pages, writable, dma_ops, token) };
        let Err(Returned(error, lent)) = take(lent) else {
            return Ok(());
        };
        if lent.token().call == call && lent.token().is_from(&this.trace) {
            return Err(error);
        }
        bug!("a call failed with the pages of another");
        Ok(())
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.trace.repaid.complete_all();
    }
}
