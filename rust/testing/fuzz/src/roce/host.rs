// SPDX-License-Identifier: GPL-2.0

//! The queues and keys around a QP.
//!
//! It has no memory behind the keys. Instead it checks each access as it is made: for the rights
//! that are asked, and that local memory belongs to a request that has not completed.

use super::cable::Memory;
use super::wire;
use rgni_roce::{
    abi, Access, Bind, Bytes, Completion, Counter, Denied, Event, Heap, Host, MrRange, WcOpcode,
};
use rgni_roce::{Mtu, Overrun, Path, QpInit, RemoteAddr, Sge, WcStatus};
use rgni_sim::Sim;
use rgni_util::{Platform, Storage};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Deref;

pub(super) const ROOM: usize = 3 * abi::SGE;
pub(super) const BASE: u64 = 0x7000_0000;
pub(super) const MR: u32 = 40_000;
pub(super) const KEY: u32 = 0x100;
/// A window, which starts as valid, and which a peer may invalidate.
pub(super) const MW_KEY: u32 = 0x200;
pub(super) const READ_ONLY_KEY: u32 = 0x300;
/// It gives a peer no right.
pub(super) const PRIVATE_KEY: u32 = 0x400;
pub(super) const AH: u32 = 7;
pub(super) const QKEY: u32 = 0x1111;
pub(super) const ALL_RIGHTS: Access = Access(Access::REMOTE.0 | Access::LOCAL_WRITE.0);

const COPY_LIMIT: usize = 40;

thread_local! {
    static COPIES: Cell<usize> = const { Cell::new(0) };
    pub(super) static SHORT_OF_MEMORY: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn copies_in_use() -> usize {
    COPIES.get()
}

pub(super) struct PacketCopy(Vec<u8>);

impl Deref for PacketCopy {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PacketCopy {
    fn drop(&mut self) {
        COPIES.set(COPIES.get() - 1);
    }
}

pub(super) enum CountedHeap {}

impl Heap for CountedHeap {
    type Vec<T> = <Sim as Platform>::Vec<T>;
    type PacketCopy = PacketCopy;
    type PacketCopies = rgni_sim::host::Tree<PacketCopy>;

    fn array_now<T: Clone>(len: usize, value: T) -> Option<Self::Vec<T>> {
        (!SHORT_OF_MEMORY.get()).then(|| Storage::filled(len, || value.clone()).ok())?
    }

    fn packet_copy(headers: &[u8], payload: Bytes<'_>) -> Option<PacketCopy> {
        (COPIES.get() < COPY_LIMIT).then(|| {
            COPIES.set(COPIES.get() + 1);
            PacketCopy([headers, &vec![0; payload.len()]].concat())
        })
    }
}

/// A queue in memory that the process shares, with a power of two of slots.
pub(super) struct Ring {
    pub(super) bytes: Vec<u8>,
    pub(super) slot: usize,
    pub(super) produced: usize,
    pub(super) consumed: usize,
}

impl Ring {
    fn new(depth: u32, slot: usize) -> Self {
        Self {
            bytes: vec![0; (depth as usize + 1) * slot],
            slot,
            produced: 0,
            consumed: 0,
        }
    }

    fn mask(&self) -> usize {
        self.bytes.len() / self.slot - 1
    }

    pub(super) fn waiting(&self) -> usize {
        self.produced.wrapping_sub(self.consumed) & self.mask()
    }

    pub(super) fn at(&mut self, index: usize) -> &mut [u8] {
        let start = (index & self.mask()) * self.slot;
        &mut self.bytes[start..][..self.slot]
    }

    pub(super) fn push(&mut self, item: &[u8]) -> bool {
        let fits = self.waiting() < self.mask();
        if fits {
            self.at(self.produced).copy_from_slice(item);
            self.produced = self.produced.wrapping_add(1);
        }
        fits
    }

    fn peek(&mut self, ahead: usize, to: &mut [u8]) -> bool {
        let found = ahead < self.waiting();
        if found {
            to.copy_from_slice(&self.at(self.consumed.wrapping_add(ahead))[..to.len()]);
        }
        found
    }
}

/// A request that has not completed, as an honest process remembers it.
#[derive(Clone)]
pub(super) struct Posted {
    pub(super) id: u64,
    pub(super) sges: Vec<Sge>,
    pub(super) signalled: bool,
    /// The engine may write its SGEs.
    pub(super) is_sink: bool,
}

pub(super) struct Machine {
    pub(super) init: QpInit,
    pub(super) ipv6: bool,
    pub(super) sends: Ring,
    pub(super) receives: Ring,
    /// The queues may hold other requests than the two lists below.
    pub(super) scribbled: bool,
    pub(super) posted_sends: VecDeque<Posted>,
    pub(super) posted_receives: VecDeque<Posted>,
    /// The send whose slot was freed last, until it has completed.
    retired: Option<Posted>,
    pub(super) peer_rights: Access,
    pub(super) cq_is_full: bool,
    ranges: Vec<MrRange>,
}

impl Machine {
    pub(super) fn new(init: QpInit, ipv6: bool) -> Self {
        let range = |(key, access)| MrRange {
            key,
            access,
            start: BASE,
            length: MR.into(),
        };
        let keys = [
            (KEY, ALL_RIGHTS),
            (MW_KEY, ALL_RIGHTS),
            (READ_ONLY_KEY, Access::REMOTE_READ),
            (PRIVATE_KEY, Access::LOCAL_WRITE),
        ];
        Self {
            init,
            ipv6,
            sends: Ring::new(init.send_depth, abi::SEND_HEADER + ROOM),
            receives: Ring::new(127, abi::RECEIVE_HEADER + ROOM),
            scribbled: false,
            posted_sends: VecDeque::new(),
            posted_receives: VecDeque::new(),
            retired: None,
            peer_rights: Access::default(),
            cq_is_full: false,
            ranges: keys.map(range).into(),
        }
    }

    pub(super) fn path(&self) -> Path {
        wire::path(self.init.number, self.init.number ^ 1, self.ipv6)
    }

    pub(super) fn empty_queues(&mut self) {
        self.sends.consumed = self.sends.produced;
        self.posted_sends.clear();
        if !self.init.uses_srq {
            self.receives.consumed = self.receives.produced;
            self.posted_receives.clear();
        }
    }

    pub(super) fn assert_no_completion_is_owed(&self) {
        let owed = self.retired.as_ref().is_some_and(|send| send.signalled);
        assert!(!owed || self.scribbled, "a send ended without a completion");
    }

    fn allows(&self, at: RemoteAddr, wanted: Access, len: usize) -> Result<(), Denied> {
        let range = self.ranges.iter().find(|range| range.key == at.key);
        (range
            .ok_or(Denied)?
            .offset(at.key, wanted, at.address, len as u64))
        .map(drop)
    }

    fn assert_lent<'a>(
        &self,
        at: RemoteAddr,
        len: usize,
        by: impl IntoIterator<Item = &'a Posted>,
    ) {
        let holds = |sge: &Sge| {
            let end = at.address.wrapping_sub(sge.address).checked_add(len as u64);
            sge.key == at.key && end.is_some_and(|end| end <= sge.length.into())
        };
        let lent = self.scribbled || by.into_iter().flat_map(|it| &it.sges).any(holds);
        assert!(lent, "{len} bytes at {at:x?} are no open request's");
    }

    pub(super) fn read(&self, from: RemoteAddr, wanted: Access, len: usize) -> Result<(), Denied> {
        if wanted != Access::REMOTE_READ {
            self.assert_lent(from, len, &self.posted_sends);
        }
        self.allows(from, wanted, len)
    }

    fn write(&self, to: RemoteAddr, wanted: Access, len: usize) -> Result<(), Denied> {
        if wanted == Access::LOCAL_WRITE {
            self.assert_lent(to, len, self.posted_sends.iter().filter(|it| it.is_sink));
        } else {
            let allowed = wanted.lets_peers_write() && self.peer_rights.allows(wanted);
            assert!(allowed, "a write with {wanted:?}");
        }
        self.allows(to, wanted, len)
    }

    fn check_completion(&mut self, done: &Completion) {
        let posted = match done.kind.is_receive() {
            true => self.posted_receives.pop_front(),
            false => self.retired.take(),
        };
        let posted = posted.expect("a completion without a request");
        assert_eq!(posted.id, done.id, "a completion out of order");
        let room: u64 = posted.sges.iter().map(|it| u64::from(it.length)).sum();
        let filled = done.kind == WcOpcode::Receive && done.status == WcStatus::Success;
        assert!(!filled || u64::from(done.length) <= room, "{done:?}");
    }
}

pub(super) struct CheckedHost(pub(super) RefCell<Machine>);

impl Memory for CheckedHost {
    fn read(
        &self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        to: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()> {
        self.0.borrow().read(from, wanted, length).ok()?;
        to(&vec![0; length])
    }
}

impl Host for CheckedHost {
    fn peek_send(&self, ahead: u32, to: &mut [u8]) -> bool {
        self.0.borrow_mut().sends.peek(ahead as usize, to)
    }

    fn retire_send(&self) {
        let machine = &mut *self.0.borrow_mut();
        machine.assert_no_completion_is_owed();
        machine.retired = machine.posted_sends.pop_front();
        assert!(machine.retired.is_some() || machine.scribbled);
        machine.sends.consumed = machine.sends.consumed.wrapping_add(1);
    }

    fn take_receive(&self, to: &mut [u8], suits: impl FnOnce(&[u8]) -> bool) -> Option<bool> {
        let ring = &mut self.0.borrow_mut().receives;
        let taken = ring.peek(0, to).then(|| suits(to))?;
        ring.consumed = ring.consumed.wrapping_add(taken.into());
        Some(taken)
    }

    fn complete(&self, completion: &Completion) -> Result<(), Overrun> {
        let machine = &mut *self.0.borrow_mut();
        if !machine.scribbled {
            machine.check_completion(completion);
        }
        let slot = abi::encode_completion(completion, machine.init.number);
        assert_eq!(abi::id(&slot), completion.id);
        (!machine.cq_is_full).then_some(()).ok_or(Overrun)
    }

    fn check(&self, range: Sge, wanted: Access) -> Result<(), Denied> {
        let Sge { address, key, .. } = range;
        (self.0.borrow()).allows(RemoteAddr { address, key }, wanted, range.length as usize)
    }

    fn write(&self, to: RemoteAddr, wanted: Access, from: Bytes<'_>) -> Result<(), Denied> {
        self.0.borrow().write(to, wanted, from.len())
    }

    fn write_received(&self, to: RemoteAddr, from: Bytes<'_>) -> Result<(), Denied> {
        let machine = self.0.borrow();
        machine.assert_lent(to, from.len(), machine.posted_receives.front());
        machine.allows(to, Access::LOCAL_WRITE, from.len())
    }

    fn update(
        &self,
        at: RemoteAddr,
        wanted: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Denied> {
        assert_eq!(at.address % 8, 0, "an atomic is not aligned");
        self.0.borrow().write(at, wanted, 8).map(|()| change(0))
    }

    fn invalidate(&self, key: u32, _: bool) -> Result<(), Denied> {
        let ranges = &mut self.0.borrow_mut().ranges;
        let found = ranges.iter().position(|range| range.key == key);
        ranges.remove(found.filter(|_| key == MW_KEY).ok_or(Denied)?);
        Ok(())
    }

    fn bind(&self, bind: &Bind) -> Result<(), Denied> {
        let ranges = &mut self.0.borrow_mut().ranges;
        if bind.range.key != MW_KEY || bind.range.length > MR.into() {
            return Err(Denied);
        }
        ranges.retain(|range| range.key != MW_KEY);
        ranges.push(bind.range);
        Ok(())
    }

    fn register(&self, _: u32, &range: &MrRange) -> Result<(), Denied> {
        let privileged = self.0.borrow().init.privileged;
        assert!(privileged, "a process has registered memory");
        self.bind(&Bind {
            mw: range.key,
            mr: KEY,
            range,
        })
    }

    fn path(&self, ah: u32) -> Option<Path> {
        (ah == AH).then(|| self.0.borrow().path())
    }

    fn mtu(&self) -> Mtu {
        Mtu::MAX
    }

    fn raise(&self, _: Event) {}

    fn count(&self, counter: Counter) {
        assert!((counter as usize) < Counter::NAMES.len());
    }
}
