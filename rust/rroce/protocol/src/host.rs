// SPDX-License-Identifier: GPL-2.0

//! What a QP needs from the device around it.

use crate::{
    Access, Bind, Bytes, Completion, Counter, Denied, MrRange, Mtu, Path, RemoteAddr, Sge,
};
use core::ops::Deref;
use rgni_util::{SortedMap, Storage};

/// Where a QP's memory comes from.
pub trait Heap {
    /// Its arrays. Each is filled when it is made, and never grows.
    type Vec<T>: Storage<T>;
    /// A packet that came after a gap.
    type PacketCopy: Deref<Target = [u8]>;
    /// Holds such copies.
    type PacketCopies: SortedMap<Self::PacketCopy>;

    /// An array of `len` values, if that takes no wait.
    fn array_now<T: Clone>(len: usize, value: T) -> Option<Self::Vec<T>>;
    /// A copy of both, if that takes no wait and there are not too many copies already.
    fn packet_copy(headers: &[u8], payload: Bytes<'_>) -> Option<Self::PacketCopy>;
}

/// An asynchronous event of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The first packet came before the QP was ready to send.
    Established,
    /// The send queue has drained.
    Drained,
    /// The peer broke the protocol.
    InvalidRequest,
    /// The peer used a key wrongly.
    AccessViolation,
    /// A CQ was full.
    Fatal,
    /// The QP will take nothing more from its SRQ.
    LastReceive,
}

/// A CQ was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun;

/// One QP's queues, and the memory of its PD.
pub trait Host {
    /// Copies the start of the send request that has `ahead` unretired ones before it, if any.
    fn peek_send(&self, ahead: u32, to: &mut [u8]) -> bool;
    /// Frees the slot of the oldest send request.
    fn retire_send(&self);
    /// Copies the oldest receive request, and takes it out of its queue if `suits` agrees.
    /// Returns that answer, or `None` if the queue is empty.
    fn take_receive(&self, to: &mut [u8], suits: impl FnOnce(&[u8]) -> bool) -> Option<bool>;
    /// Adds to the CQ for that kind.
    fn complete(&self, completion: &Completion) -> Result<(), Overrun>;

    /// Whether all of `range` may be used as `wanted`. Remote rights need a remote key.
    fn check(&self, range: Sge, wanted: Access) -> Result<(), Denied>;
    /// Copies `from` to memory. Its last bytes land last, since programs poll them.
    fn write(&self, to: RemoteAddr, wanted: Access, from: Bytes<'_>) -> Result<(), Denied>;
    /// Copies `from` into a receive request's memory. An SRQ has its own PD for that.
    fn write_received(&self, to: RemoteAddr, from: Bytes<'_>) -> Result<(), Denied> {
        self.write(to, Access::LOCAL_WRITE, from)
    }
    /// Replaces eight aligned bytes indivisibly, and returns what they were.
    fn update(
        &self,
        at: RemoteAddr,
        wanted: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Denied>;

    /// Makes a key invalid, on a local request or on the peer's.
    fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Denied>;
    /// Binds a window.
    fn bind(&self, bind: &Bind) -> Result<(), Denied>;
    /// Makes a fast-registration MR valid, for the request with `ahead` others before it.
    fn register(&self, ahead: u32, range: &MrRange) -> Result<(), Denied>;

    /// What an AH stands for.
    fn path(&self, ah: u32) -> Option<Path>;
    /// The port's MTU, which limits datagrams.
    fn mtu(&self) -> Mtu;
    /// Notes an event, to be delivered once the QP is unlocked.
    fn raise(&self, event: Event);
    /// Adds one to a counter.
    fn count(&self, counter: Counter);
}

/// What became of the latest frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// They are on their way, or were lost as if on the wire.
    Gone,
    /// A local queue is full, or memory is short. Not all of them left.
    Busy,
}

/// What the way to a peer takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Egress {
    /// The most bytes between a frame's UDP header and its ICRC.
    pub room: usize,
    /// The most packets that it wants at once.
    pub batch: u32,
    /// Its device can cut a run into frames of one size.
    pub has_uso: bool,
}

/// The way out. A frame is what lies between a UDP header and an ICRC, and one is open at a time.
pub trait Transmit {
    /// Whether it is the QP's turn to send more than acknowledgements. If not, the link has the
    /// QP run again when it is.
    fn take_turn(&mut self) -> bool;
    /// Has all further frames go along `path`, as the flow to that QP. No frame is open, and all
    /// that have ended are committed.
    fn route(&mut self, path: &Path, qp: u32) -> Egress;

    /// Opens a frame of at most `size` bytes, if there is memory. With `uso` it may be cut from
    /// one packet with its neighbours.
    fn begin(&mut self, size: usize, uso: bool) -> Option<()>;
    /// Adds these bytes, if they fit.
    fn append(&mut self, bytes: &[u8]) -> Option<()>;
    /// Adds zeros, if they fit.
    fn append_zeros(&mut self, length: usize) -> Option<()>;
    /// Adds `length` bytes of the QP's memory, if they may be used as `wanted`. For as long as some
    /// are left, `portion` is given their number, and says how many go in the frame that is then
    /// open. It may end and begin frames, and its `None` is a failure.
    fn append_memory(
        &mut self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        portion: impl FnMut(&mut Self, usize) -> Option<usize>,
    ) -> Option<()>;
    /// Ends the frame with its first `length` bytes; with none it is dropped. The network may mark
    /// a `markable` one instead of dropping it.
    fn end(&mut self, length: usize, markable: bool);
    /// Sends the frames that have ended, or collects them until the engine returns.
    fn commit(&mut self) -> Sent;
}
