// SPDX-License-Identifier: GPL-2.0

//! Work requests and completions as they lie in the queues, in rxe's user ABI.
//!
//! Kernel clients' requests are put in the same form. Decode only a private copy of a slot.

use crate::cursor::{get, put, set, take};
use crate::{
    Access, Atomic, Bind, Completion, Destination, Extra, MrRange, Operation, Path, RemoteAddr,
    Request, Sge, WcStatus, MAX_MESSAGE,
};
use rgni_util::{add, must};

/// The version of the ABI, which rdma-core checks.
pub const VERSION: u32 = 2;
/// The bytes of a send request before its SGEs or inline data.
pub const SEND_HEADER: usize = 208;
/// The bytes of a receive request before its SGEs.
pub const RECEIVE_HEADER: usize = 40;
/// The bytes of an SGE.
pub const SGE: usize = 16;
/// The bytes of a completion.
pub const COMPLETION: usize = 48;

const OPCODE: usize = 12;
const FLAGS: usize = 16;
const EXTRA: usize = 20;
/// The room of rxe's old address vector, where a kernel client's datagram has its path.
const PATH: usize = 56;
const SEND_LENGTH: usize = 184;
const SEND_SGES: usize = 196;
const RECV_SGES: usize = 28;

/// The values of `ib_wr_opcode`.
mod opcode {
    pub(super) const WRITE: u32 = 0;
    pub(super) const WRITE_IMMEDIATE: u32 = 1;
    pub(super) const SEND: u32 = 2;
    pub(super) const SEND_IMMEDIATE: u32 = 3;
    pub(super) const READ: u32 = 4;
    pub(super) const COMPARE_SWAP: u32 = 5;
    pub(super) const FETCH_ADD: u32 = 6;
    pub(super) const INVALIDATE: u32 = 7;
    pub(super) const BIND: u32 = 8;
    pub(super) const SEND_INVALIDATE: u32 = 9;
    pub(super) const READ_INVALIDATE: u32 = 11;
    pub(super) const FLUSH: u32 = 14;
    pub(super) const ATOMIC_WRITE: u32 = 15;
    pub(super) const REGISTER: u32 = 0x20;
}

#[inline]
fn word(slot: &[u8], offset: usize) -> Option<u32> {
    get(slot, offset).map(u32::from_ne_bytes)
}

#[inline]
fn long(slot: &[u8], offset: usize) -> Option<u64> {
    get(slot, offset).map(u64::from_ne_bytes)
}

#[inline]
fn set_word(slot: &mut [u8], offset: usize, value: u32) -> Option<()> {
    set(slot, offset, value.to_ne_bytes())
}

#[inline]
fn set_long(slot: &mut [u8], offset: usize, value: u64) -> Option<()> {
    set(slot, offset, value.to_ne_bytes())
}

/// The caller's name for a request of either kind.
#[inline]
pub fn id(slot: &[u8]) -> u64 {
    must!(long(slot, 0)).unwrap_or(0)
}

/// The SGEs in `list`.
#[inline]
pub(crate) fn sges(list: &[u8]) -> impl Iterator<Item = Sge> + '_ {
    list.chunks_exact(SGE).filter_map(|bytes| {
        Some(Sge {
            address: long(bytes, 0)?,
            length: word(bytes, 8)?,
            key: word(bytes, 12)?,
        })
    })
}

/// The sum of the SGEs' lengths. The sum in the slot is wrong in some releases of rdma-core.
pub(crate) fn total(list: &[u8]) -> u64 {
    sges(list).fold(0u64, |sum, sge| add!(sum, u64::from(sge.length)))
}

fn list(slot: &[u8], count_at: usize, start: usize) -> Option<&[u8]> {
    let bytes = (word(slot, count_at)? as usize).checked_mul(SGE)?;
    slot.get(start..)?.get(..bytes)
}

/// The SGEs of a receive request, unless it claims more than fit.
#[inline]
pub(crate) fn recv_sges(slot: &[u8]) -> Option<&[u8]> {
    list(slot, RECV_SGES, RECEIVE_HEADER)
}

fn decode_operation(slot: &[u8], privileged: bool) -> Option<Operation> {
    let address = long(slot, 24)?;
    let remote = |key_at| word(slot, key_at).map(|key| RemoteAddr { address, key });
    let range = || {
        Some(MrRange {
            start: address,
            length: long(slot, 32)?,
            key: word(slot, 48)?,
            access: Access(word(slot, 52)?),
        })
    };
    Some(match word(slot, OPCODE)? {
        opcode::WRITE => Operation::Write(remote(32)?, None),
        opcode::WRITE_IMMEDIATE => Operation::Write(remote(32)?, Some(get(slot, EXTRA)?)),
        opcode::SEND => Operation::Send(Extra::None),
        opcode::SEND_IMMEDIATE => Operation::Send(Extra::Immediate(get(slot, EXTRA)?)),
        opcode::SEND_INVALIDATE => Operation::Send(Extra::Invalidate(word(slot, EXTRA)?)),
        opcode::READ => Operation::Read(remote(32)?),
        opcode::COMPARE_SWAP => {
            let (compare, swap) = (long(slot, 32)?, long(slot, 40)?);
            Operation::Atomic(remote(48)?, Atomic::CompareSwap { compare, swap })
        }
        opcode::FETCH_ADD => Operation::Atomic(remote(48)?, Atomic::FetchAdd(long(slot, 32)?)),
        opcode::ATOMIC_WRITE => Operation::AtomicWrite(remote(32)?),
        opcode::FLUSH => {
            let [placement, level] = get(slot, 40)?;
            Operation::Flush {
                remote: remote(36)?,
                length: word(slot, SEND_LENGTH)?,
                selector: ((level & 3) << 4) | placement & 0x0f,
            }
        }
        opcode::INVALIDATE => Operation::Invalidate(word(slot, EXTRA)?),
        opcode::BIND => Operation::Bind(Bind {
            mr: word(slot, 40)?,
            mw: word(slot, 44)?,
            range: range()?,
        }),
        opcode::READ_INVALIDATE if privileged => Operation::ReadAndInvalidate(remote(32)?),
        opcode::REGISTER if privileged => Operation::Register(range()?),
        _ => return None,
    })
}

/// The request in a slot, unless its opcode is not one for this queue.
pub(crate) fn decode(slot: &[u8], privileged: bool) -> Option<Request> {
    let operation = decode_operation(slot, privileged)?;
    let flags = word(slot, FLAGS)?;
    Some(Request {
        id: id(slot),
        operation,
        destination: Destination {
            qp: word(slot, 24)?,
            qkey: word(slot, 28)?,
            ah: word(slot, 36)?,
        },
        fence: flags & 1 != 0,
        signalled: flags & 2 != 0,
        solicited: flags & 4 != 0,
        inline: flags & 8 != 0,
    })
}

/// What follows the header of a send request: its inline data, or else its SGEs.
pub(crate) fn send_data<'a>(slot: &'a [u8], request: &Request) -> Option<&'a [u8]> {
    let room = slot.get(SEND_HEADER..)?;
    match request.operation {
        Operation::AtomicWrite(_) => room.get(..8),
        Operation::Flush { .. } => Some(&[]),
        operation if operation.is_local() => Some(&[]),
        operation if request.inline && !operation.is_push() => None,
        _ if request.inline => room.get(..word(slot, SEND_LENGTH)? as usize),
        _ => list(slot, SEND_SGES, SEND_HEADER),
    }
}

/// The bytes that a request with this [`send_data`] moves.
pub(crate) fn length(request: &Request, data: &[u8]) -> Result<u32, WcStatus> {
    let length = match request.operation {
        Operation::AtomicWrite(_) => 8,
        Operation::Atomic(..) if total(data) != 8 => return Err(WcStatus::LocalLength),
        Operation::Atomic(..) => 8,
        _ if request.inline => data.len() as u64,
        _ => total(data),
    };
    let fitting = u32::try_from(length)
        .ok()
        .filter(|length| *length <= MAX_MESSAGE);
    fitting.ok_or(WcStatus::LocalLength)
}

#[inline]
fn encode_sges(
    slot: &mut [u8],
    count_at: usize,
    start: usize,
    mut list: impl ExactSizeIterator<Item = Sge>,
) -> Option<()> {
    set_word(slot, count_at, list.len().try_into().ok()?)?;
    let mut rooms = slot.get_mut(start..)?.chunks_exact_mut(SGE);
    list.try_for_each(|sge| {
        let room = rooms.next()?;
        set_long(room, 0, sge.address)?;
        set_word(room, 8, sge.length)?;
        set_word(room, 12, sge.key)
    })
}

/// Writes a receive request. Fails if the SGEs do not fit.
pub fn encode_receive(
    slot: &mut [u8],
    id: u64,
    sges: impl ExactSizeIterator<Item = Sge>,
) -> Option<()> {
    set_long(slot, 0, id)?;
    encode_sges(slot, RECV_SGES, RECEIVE_HEADER, sges)
}

fn encode_operation(slot: &mut [u8], request: &Request) -> Option<u32> {
    fn remote(slot: &mut [u8], key_at: usize, remote: RemoteAddr) -> Option<()> {
        set_long(slot, 24, remote.address)?;
        set_word(slot, key_at, remote.key)
    }
    fn range(slot: &mut [u8], range: MrRange) -> Option<()> {
        set_long(slot, 24, range.start)?;
        set_long(slot, 32, range.length)?;
        set_word(slot, 48, range.key)?;
        set_word(slot, 52, range.access.0)
    }

    match request.operation {
        Operation::Send(extra) => {
            set_word(slot, 24, request.destination.qp)?;
            set_word(slot, 28, request.destination.qkey)?;
            set_word(slot, 36, request.destination.ah)?;
            match extra {
                Extra::None => Some(opcode::SEND),
                Extra::Immediate(bytes) => {
                    set(slot, EXTRA, bytes).and(Some(opcode::SEND_IMMEDIATE))
                }
                Extra::Invalidate(key) => {
                    set_word(slot, EXTRA, key).and(Some(opcode::SEND_INVALIDATE))
                }
            }
        }
        Operation::Write(to, None) => remote(slot, 32, to).and(Some(opcode::WRITE)),
        Operation::Write(to, Some(bytes)) => {
            set(slot, EXTRA, bytes)?;
            remote(slot, 32, to).and(Some(opcode::WRITE_IMMEDIATE))
        }
        Operation::Read(from) => remote(slot, 32, from).and(Some(opcode::READ)),
        Operation::ReadAndInvalidate(from) => {
            remote(slot, 32, from).and(Some(opcode::READ_INVALIDATE))
        }
        Operation::Atomic(at, Atomic::CompareSwap { compare, swap }) => {
            set_long(slot, 32, compare)?;
            set_long(slot, 40, swap)?;
            remote(slot, 48, at).and(Some(opcode::COMPARE_SWAP))
        }
        Operation::Atomic(at, Atomic::FetchAdd(addend)) => {
            set_long(slot, 32, addend)?;
            remote(slot, 48, at).and(Some(opcode::FETCH_ADD))
        }
        Operation::AtomicWrite(to) => remote(slot, 32, to).and(Some(opcode::ATOMIC_WRITE)),
        Operation::Flush {
            remote: at,
            length,
            selector,
        } => {
            set(slot, 40, [selector & 0x0f, selector >> 4])?;
            set_word(slot, SEND_LENGTH, length)?;
            remote(slot, 36, at).and(Some(opcode::FLUSH))
        }
        Operation::Invalidate(key) => set_word(slot, EXTRA, key).and(Some(opcode::INVALIDATE)),
        Operation::Bind(bind) => {
            set_word(slot, 40, bind.mr)?;
            set_word(slot, 44, bind.mw)?;
            range(slot, bind.range).and(Some(opcode::BIND))
        }
        Operation::Register(mr) => range(slot, mr).and(Some(opcode::REGISTER)),
    }
}

/// Writes a send request. Fails if the SGEs do not fit.
pub fn encode_send(
    slot: &mut [u8],
    request: &Request,
    sges: impl ExactSizeIterator<Item = Sge>,
) -> Option<()> {
    encode_request(slot, request)?;
    encode_sges(slot, SEND_SGES, SEND_HEADER, sges)
}

fn encode_request(slot: &mut [u8], request: &Request) -> Option<()> {
    let opcode = encode_operation(slot, request)?;
    let flags = [
        request.inline,
        request.solicited,
        request.signalled,
        request.fence,
    ];
    set_long(slot, 0, request.id)?;
    set_word(slot, OPCODE, opcode)?;
    set_word(
        slot,
        FLAGS,
        flags
            .iter()
            .fold(0, |bits, set| (bits << 1) | u32::from(*set)),
    )
}

/// Puts a copy of its path in a kernel client's datagram, whose handle may then go.
pub fn encode_path(slot: &mut [u8], path: &Path) -> Option<()> {
    let room = &mut slot.get_mut(PATH..)?;
    put(room, path.source.octets())?;
    put(room, path.destination.octets())?;
    put(room, path.namespace.to_ne_bytes())?;
    put(room, path.interface.to_ne_bytes())?;
    put(room, path.mac)?;
    put(room, [path.hop_limit, path.traffic_class])?;
    put(room, path.flow_label.to_ne_bytes())
}

/// As much of what [`encode_path`] wrote as a packet needs.
pub(crate) fn decode_path(slot: &[u8]) -> Option<Path> {
    let bytes = &mut slot.get(PATH..)?;
    crate::envelope::checked_path(Path {
        source: take::<16>(bytes)?.into(),
        destination: take::<16>(bytes)?.into(),
        namespace: u32::from_ne_bytes(take(bytes)?),
        interface: u32::from_ne_bytes(take(bytes)?),
        mac: take(bytes)?,
        hop_limit: u8::from_ne_bytes(take(bytes)?),
        traffic_class: u8::from_ne_bytes(take(bytes)?),
        flow_label: u32::from_ne_bytes(take(bytes)?),
        sgid_index: 0,
        sl: 0,
    })
}

/// The room for `length` bytes of inline data in an encoded send request.
pub fn inline_room(slot: &mut [u8], length: u32) -> Option<&mut [u8]> {
    set_word(slot, SEND_LENGTH, length)?;
    slot.get_mut(SEND_HEADER..)?.get_mut(..length as usize)
}

/// A completion of that QP, as libibverbs copies it into an `ibv_wc`.
pub fn encode_completion(completion: &Completion, qp: u32) -> [u8; COMPLETION] {
    // Not the kernel's flags: there, 4 is the one for an invalidated key.
    let (extra, flag) = match completion.extra {
        Extra::None => (0, 0),
        Extra::Immediate(bytes) => (u32::from_ne_bytes(bytes), 2),
        Extra::Invalidate(key) => (key, 8),
    };
    let mut slot = [0; COMPLETION];
    let words = [
        completion.status as u32,
        completion.kind as u32,
        0,
        completion.length,
        extra,
        qp,
        completion.source.map_or(0, |source| source.qp),
        flag | u32::from(completion.source.is_some()),
    ];
    slot[..8].copy_from_slice(&completion.id.to_ne_bytes());
    for (room, word) in slot[8..].chunks_exact_mut(4).zip(words) {
        room.copy_from_slice(&word.to_ne_bytes());
    }
    // Adapters give a datagram's IP version as its service level, and UCX drops it otherwise.
    slot[44] = completion
        .source
        .map_or(0, |source| if source.ipv6 { 1 } else { 2 });
    // The port's number.
    slot[46] = 1;
    slot
}
