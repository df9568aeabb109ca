// SPDX-License-Identifier: GPL-2.0

//! Work requests, gathered for one post.

use crate::{bindings, cm::AddressHandle, dma::Sge, mr::Mr, platform::quiet};
use core::ptr;
use kernel::prelude::*;
use rgni_atomic::Verb;
use rgni_hal::{Direction, Remote};

/// The QP that receives management datagrams, and the key that it asks for.
const GSI_QP: u32 = 1;
pub(crate) const GSI_QKEY: u32 = 0x8001_0000;

/// Every kind starts with a plain `ib_send_wr`.
#[repr(C)]
union SendWr {
    plain: bindings::ib_send_wr,
    rdma: bindings::ib_rdma_wr,
    atomic: bindings::ib_atomic_wr,
    register: bindings::ib_reg_wr,
    datagram: bindings::ib_ud_wr,
}

/// The bytes of a send.
pub(crate) enum SendData<'a> {
    /// The driver copies them into the request while it posts.
    Inline(&'a [u8]),
    Mapped(Sge),
}

/// The one kind of access that a key allows.
#[derive(Clone, Copy)]
pub(crate) enum Grant {
    /// Reading or writing, as a mapping's direction allows.
    Bytes(Direction),
    Atomics,
}

/// A chain of requests. Adding to it never allocates, and fails with `ENOSPC` when it is full.
pub(crate) struct Chain {
    requests: KVVec<SendWr>,
    /// Those of all requests, in order.
    elements: KVVec<bindings::ib_sge>,
    local_key: u32,
}

// SAFETY: The pointers are only followed by `Qp::post`, whose caller vouches for them.
unsafe impl Send for Chain {}

impl Chain {
    pub(crate) fn new(requests: u32, elements_each: u32, local_key: u32) -> Result<Self> {
        let elements = requests as usize * elements_each as usize;
        Ok(Self {
            requests: KVVec::with_capacity(requests as usize, quiet())?,
            elements: KVVec::with_capacity(elements, quiet())?,
            local_key,
        })
    }

    pub(crate) fn clear(&mut self) {
        self.requests.clear();
        self.elements.clear();
    }

    fn head(
        &mut self,
        id: u64,
        opcode: bindings::ib_wr_opcode,
        elements: impl IntoIterator<Item = bindings::ib_sge>,
    ) -> Result<bindings::ib_send_wr> {
        let mut head = bindings::ib_send_wr {
            opcode,
            ..Default::default()
        };
        head.__bindgen_anon_1.wr_id = id;
        for element in elements {
            let pushed = self.elements.push_within_capacity(element);
            pushed.map_err(|_| ENOSPC)?;
            head.num_sge += 1;
        }
        Ok(head)
    }

    fn push(&mut self, request: SendWr) -> Result {
        let pushed = self.requests.push_within_capacity(request);
        pushed.map_err(|_| ENOSPC)
    }

    pub(crate) fn send(
        &mut self,
        id: u64,
        message: SendData<'_>,
        invalidate: Option<u32>,
    ) -> Result {
        let (element, flags) = match message {
            SendData::Inline([]) => (None, 0),
            SendData::Inline(bytes) => {
                let element = bindings::ib_sge {
                    addr: bytes.as_ptr() as u64,
                    length: bytes.len().try_into()?,
                    lkey: self.local_key,
                };
                (Some(element), bindings::IB_SEND_INLINE)
            }
            SendData::Mapped(sge) => (Some(sge.element(self.local_key)), 0),
        };
        let mut plain = self.head(id, bindings::IB_WR_SEND, element)?;
        plain.send_flags = flags as c_int;
        if let Some(key) = invalidate {
            plain.opcode = bindings::IB_WR_SEND_WITH_INV;
            plain.ex.invalidate_rkey = key;
        }
        self.push(SendWr { plain })
    }

    /// A write from SGEs that the device reads, or a read into ones that it writes.
    pub(crate) fn rdma(
        &mut self,
        id: u64,
        direction: Direction,
        sges: impl Iterator<Item = Sge>,
        remote: Remote,
    ) -> Result {
        let opcode = match direction {
            Direction::ToDevice => bindings::IB_WR_RDMA_WRITE,
            Direction::FromDevice => bindings::IB_WR_RDMA_READ,
        };
        let key = self.local_key;
        let rdma = bindings::ib_rdma_wr {
            wr: self.head(id, opcode, sges.map(|sge| sge.element(key)))?,
            remote_addr: remote.address,
            rkey: remote.key,
        };
        self.push(SendWr { rdma })
    }

    /// An atomic, whose old value the device writes to `result`.
    pub(crate) fn atomic(&mut self, id: u64, result: Sge, word: Remote, verb: Verb) -> Result {
        let (opcode, compare_add, swap) = match verb {
            Verb::FetchAdd(addend) => (bindings::IB_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
            Verb::CompareSwap { expected, new } => {
                (bindings::IB_WR_ATOMIC_CMP_AND_SWP, expected, new)
            }
        };
        let atomic = bindings::ib_atomic_wr {
            wr: self.head(id, opcode, Some(result.element(self.local_key)))?,
            remote_addr: word.address,
            rkey: word.key,
            compare_add,
            swap,
            ..Default::default()
        };
        self.push(SendWr { atomic })
    }

    pub(crate) fn register(&mut self, id: u64, mr: &Mr, key: u32, grant: Grant) -> Result {
        let access = match grant {
            Grant::Bytes(Direction::ToDevice) => bindings::IB_ACCESS_REMOTE_READ,
            Grant::Bytes(Direction::FromDevice) => {
                bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE
            }
            Grant::Atomics => bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_ATOMIC,
        };
        let register = bindings::ib_reg_wr {
            wr: self.head(id, bindings::IB_WR_REG_MR, None)?,
            mr: mr.as_raw(),
            key,
            access: access as c_int,
        };
        self.push(SendWr { register })
    }

    pub(crate) fn invalidate(&mut self, id: u64, key: u32) -> Result {
        let mut plain = self.head(id, bindings::IB_WR_LOCAL_INV, None)?;
        plain.ex.invalidate_rkey = key;
        self.push(SendWr { plain })
    }

    /// A management datagram to a peer's QP1.
    pub(crate) fn datagram(&mut self, id: u64, sge: Sge, to: &AddressHandle) -> Result {
        let element = sge.element(self.local_key);
        let datagram = bindings::ib_ud_wr {
            wr: self.head(id, bindings::IB_WR_SEND, Some(element))?,
            ah: to.as_raw(),
            remote_qpn: GSI_QP,
            remote_qkey: GSI_QKEY,
            ..Default::default()
        };
        self.push(SendWr { datagram })
    }

    /// Links the requests, asks for a completion of the last, and returns the first.
    pub(crate) fn link(&mut self) -> Option<*const bindings::ib_send_wr> {
        let mut next: *mut bindings::ib_send_wr = ptr::null_mut();
        let mut elements = self.elements.as_mut_ptr_range().end;
        for request in self.requests.iter_mut().rev() {
            // SAFETY: Every kind of request starts with this field.
            let head = unsafe { &mut request.plain };
            elements = elements.wrapping_sub(head.num_sge as usize);
            head.sg_list = elements;
            head.next = next;
            if next.is_null() {
                head.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
            }
            next = ptr::from_mut(request).cast();
        }
        (!next.is_null()).then_some(next.cast_const())
    }
}
