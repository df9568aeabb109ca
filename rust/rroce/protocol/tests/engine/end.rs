// SPDX-License-Identifier: GPL-2.0

//! A QP with its queues and memory.

use crate::cable::{contents, Cable, Memory, Outbox};
pub(crate) use crate::cable::{crc, transport, wrap};
use rgni_roce::packet::Header;
use rgni_roce::*;
use rgni_sim::{host::Tree, Sim};
use rgni_util::{Instant, Platform, Storage};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::Ipv4Addr;

pub(crate) const MEMORY: usize = 1 << 17;
/// The MR leaves this much out at either end of the memory.
pub(crate) const GUARD: usize = 64;
pub(crate) const BASE: u64 = 0x7000_0000;
pub(crate) const KEY: u32 = 0x1234;
pub(crate) const READ_ONLY_KEY: u32 = 0x2234;
pub(crate) const QKEY: u32 = 0x1111;
pub(crate) const AH: u32 = 7;
pub(crate) const DEPTH: u32 = 32;
pub(crate) const ROOM: usize = 4 * abi::SGE;
pub(crate) const WINDOW: u32 = 16;
pub(crate) const MTU: u32 = 256;

pub(crate) fn path(from: u8, to: u8) -> Path {
    let address = |host| Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
    Path {
        source: address(from),
        destination: address(to),
        namespace: 0,
        interface: 1,
        mac: [0; 6],
        sgid_index: 0,
        sl: 0,
        hop_limit: 64,
        traffic_class: 0,
        flow_label: 0,
    }
}

pub(crate) fn sge(offset: u32, length: u32) -> Sge {
    Sge {
        address: BASE + u64::from(offset),
        length,
        key: KEY,
    }
}

pub(crate) fn remote(offset: u32) -> RemoteAddr {
    RemoteAddr {
        address: BASE + u64::from(offset),
        key: KEY,
    }
}

pub(crate) fn request(id: u64, operation: Operation) -> Request {
    Request {
        id,
        operation,
        destination: Destination {
            ah: AH,
            qp: 2,
            qkey: QKEY,
        },
        fence: false,
        signalled: true,
        solicited: false,
        inline: false,
    }
}

pub(crate) fn header_of(packet: &[u8]) -> Header {
    contents(packet)[0].0
}

pub(crate) fn gathered(bytes: Bytes<'_>) -> Vec<u8> {
    let mut all = vec![0; bytes.len()];
    bytes.copy_to(0, &mut all).unwrap();
    all
}

pub(crate) enum StdHeap {}

impl Heap for StdHeap {
    type Vec<T> = <Sim as Platform>::Vec<T>;
    type PacketCopy = Vec<u8>;
    type PacketCopies = Tree<Vec<u8>>;

    fn array_now<T: Clone>(len: usize, value: T) -> Option<Self::Vec<T>> {
        Storage::filled(len, || value.clone()).ok()
    }

    fn packet_copy(headers: &[u8], payload: Bytes<'_>) -> Option<Vec<u8>> {
        Some([headers, &gathered(payload)].concat())
    }
}

pub(crate) struct Machine {
    pub(crate) memory: Vec<u8>,
    pub(crate) ranges: Vec<MrRange>,
    pub(crate) sends: VecDeque<Vec<u8>>,
    pub(crate) receives: VecDeque<Vec<u8>>,
    pub(crate) completions: Vec<Completion>,
    pub(crate) completion_limit: usize,
    pub(crate) events: Vec<Event>,
    /// How often a key was looked up for a write.
    pub(crate) writes: usize,
    path: Path,
}

impl Machine {
    pub(crate) fn bytes(&mut self, offset: u32, length: u32) -> &mut [u8] {
        &mut self.memory[GUARD + offset as usize..][..length as usize]
    }

    fn open(&mut self, at: RemoteAddr, wanted: Access, length: usize) -> Result<&mut [u8], Denied> {
        let range = self
            .ranges
            .iter()
            .find(|range| range.key >> 8 == at.key >> 8)
            .ok_or(Denied)?;
        let offset = range.offset(at.key, wanted, at.address, length as u64)?;
        Ok(self.bytes(offset as u32, length as u32))
    }
}

pub(crate) struct SimHost(RefCell<Machine>, RefCell<Vec<u64>>);

impl Host for SimHost {
    fn peek_send(&self, ahead: u32, to: &mut [u8]) -> bool {
        self.0
            .borrow()
            .sends
            .get(ahead as usize)
            .map(|slot| to.copy_from_slice(&slot[..to.len()]))
            .is_some()
    }

    fn retire_send(&self) {
        self.0.borrow_mut().sends.pop_front().unwrap();
    }

    fn take_receive(&self, to: &mut [u8], suits: impl FnOnce(&[u8]) -> bool) -> Option<bool> {
        let receives = &mut self.0.borrow_mut().receives;
        to.copy_from_slice(receives.front()?);
        Some(suits(to) && receives.pop_front().is_some())
    }

    fn complete(&self, completion: &Completion) -> Result<(), Overrun> {
        let mut machine = self.0.borrow_mut();
        let fits = machine.completions.len() < machine.completion_limit;
        fits.then(|| machine.completions.push(*completion))
            .ok_or(Overrun)
    }

    fn check(&self, range: Sge, wanted: Access) -> Result<(), Denied> {
        let at = RemoteAddr {
            address: range.address,
            key: range.key,
        };
        self.0
            .borrow_mut()
            .open(at, wanted, range.length as usize)
            .map(drop)
    }

    fn write(&self, to: RemoteAddr, wanted: Access, from: Bytes<'_>) -> Result<(), Denied> {
        let machine = &mut *self.0.borrow_mut();
        machine.writes += 1;
        from.copy_to(0, machine.open(to, wanted, from.len())?)
            .ok_or(Denied)
    }

    fn update(
        &self,
        at: RemoteAddr,
        wanted: Access,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Denied> {
        let mut machine = self.0.borrow_mut();
        let bytes = machine.open(at, wanted, 8)?;
        let old = u64::from_ne_bytes((&*bytes).try_into().unwrap());
        bytes.copy_from_slice(&change(old).to_ne_bytes());
        Ok(old)
    }

    fn invalidate(&self, key: u32, _: bool) -> Result<(), Denied> {
        let ranges = &mut self.0.borrow_mut().ranges;
        ranges.remove(
            ranges
                .iter()
                .position(|range| range.key == key)
                .ok_or(Denied)?,
        );
        Ok(())
    }

    fn bind(&self, _: &Bind) -> Result<(), Denied> {
        Err(Denied)
    }

    fn register(&self, _: u32, range: &MrRange) -> Result<(), Denied> {
        let ranges = &mut self.0.borrow_mut().ranges;
        let free = ranges.iter().all(|other| other.key >> 8 != range.key >> 8);
        free.then(|| ranges.push(*range)).ok_or(Denied)
    }

    fn path(&self, ah: u32) -> Option<Path> {
        (ah == AH).then(|| self.0.borrow().path)
    }

    fn mtu(&self) -> Mtu {
        Mtu::default()
    }

    fn raise(&self, event: Event) {
        self.0.borrow_mut().events.push(event);
    }

    fn count(&self, counter: Counter) {
        self.1.borrow_mut()[counter as usize] += 1;
    }
}

impl Memory for SimHost {
    fn read(
        &self,
        from: RemoteAddr,
        wanted: Access,
        length: usize,
        to: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()> {
        to(self.0.borrow_mut().open(from, wanted, length).ok()?)
    }
}

pub(crate) struct End {
    pub(crate) qp: QpEngine<StdHeap>,
    pub(crate) outbox: Outbox,
    pub(crate) deadline: Instant,
    pub(crate) host: SimHost,
    has_posted: bool,
}

pub(crate) fn init(number: u32, qp_type: QpType) -> QpInit {
    QpInit {
        number,
        qp_type,
        privileged: qp_type != QpType::Ud,
        signal_all: false,
        uses_srq: false,
        send_depth: DEPTH,
        send_room: ROOM,
        receive_room: ROOM,
        window: WINDOW,
        window_bytes: u32::MAX,
        fast_recovery: true,
        extensions: Extensions::NONE,
        uso: Uso::Agreed,
    }
}

impl End {
    /// QP 1 on host 1, or QP 2 on host 2, ready to send to the other.
    pub(crate) fn new(init: QpInit, psn: Psn) -> Self {
        let path = path(init.number as u8, 3 - init.number as u8);
        let all = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let all = all | Access::REMOTE_ATOMIC | Access::FLUSH_GLOBAL;
        let range = |key, access| MrRange {
            key,
            access,
            start: BASE,
            length: (MEMORY - 2 * GUARD) as u64,
        };
        let machine = Machine {
            memory: (0..MEMORY)
                .map(|index| (index % 251 + init.number as usize) as u8)
                .collect(),
            ranges: vec![range(KEY, all), range(READ_ONLY_KEY, Access::LOCAL_READ)],
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            completions: Vec::new(),
            completion_limit: usize::MAX,
            events: Vec::new(),
            writes: 0,
            path,
        };
        let mut end = Self {
            qp: QpEngine::new(init).unwrap(),
            outbox: Outbox::default(),
            deadline: Instant::NEVER,
            has_posted: false,
            host: SimHost(machine.into(), vec![0; Counter::NAMES.len()].into()),
        };
        end.modify(Changes {
            state: Some(State::ReadyToSend),
            access: Some(all),
            qkey: Some(QKEY),
            path: Some(Some(path)),
            dest_qpn: Some(3 - init.number),
            rq_psn: Some(psn),
            sq_psn: Some(psn),
            timeout: Some(12),
            retry_cnt: Some(7),
            rnr_retry: Some(7),
            min_rnr_timer: Some(12),
            max_rd_atomic: Some(4),
            max_dest_rd_atomic: Some(4),
            ..Changes::default()
        });
        end
    }

    pub(crate) fn machine(&mut self) -> &mut Machine {
        self.host.0.get_mut()
    }

    pub(crate) fn counted(&mut self, counter: Counter) -> u64 {
        self.host.1.get_mut()[counter as usize]
    }

    pub(crate) fn modify(&mut self, changes: Changes) {
        self.qp.modify(&changes, &self.host);
        self.deadline = Instant(0);
    }

    pub(crate) fn enter(&mut self, state: State) {
        self.modify(Changes {
            state: Some(state),
            ..Changes::default()
        });
    }

    pub(crate) fn post_slot(&mut self, slot: Vec<u8>) {
        self.machine().sends.push_back(slot);
        (self.deadline, self.has_posted) = (Instant(0), true);
    }

    pub(crate) fn post(&mut self, request: Request, sges: &[Sge]) {
        let mut slot = vec![0xee; abi::SEND_HEADER + ROOM];
        abi::encode_send(&mut slot, &request, sges.iter().copied()).unwrap();
        self.post_slot(slot);
    }

    pub(crate) fn post_inline(&mut self, request: Request, bytes: &[u8]) {
        self.post(
            Request {
                inline: true,
                ..request
            },
            &[],
        );
        let slot = self.machine().sends.back_mut().unwrap();
        abi::inline_room(slot, bytes.len() as u32)
            .unwrap()
            .copy_from_slice(bytes);
    }

    pub(crate) fn post_receive(&mut self, id: u64, sges: &[Sge]) {
        let mut slot = vec![0xee; abi::RECEIVE_HEADER + ROOM];
        abi::encode_receive(&mut slot, id, sges.iter().copied()).unwrap();
        self.machine().receives.push_back(slot);
    }

    /// Runs the QP only if it has asked to, as a device would.
    pub(crate) fn run(&mut self, now: Instant) {
        if self.deadline <= now {
            if std::mem::take(&mut self.has_posted) {
                self.qp.make_room(&self.host, now);
            }
            let cable = &mut Cable(&mut self.outbox, &self.host);
            self.deadline = self.qp.run(&self.host, cable, now);
        }
    }

    pub(crate) fn deliver(&mut self, packet: &[u8], now: Instant) {
        self.deliver_all(&[packet], now);
    }

    /// As packets that have come together.
    pub(crate) fn deliver_all(&mut self, packets: &[impl AsRef<[u8]>], now: Instant) {
        let mut intake = Intake::new(&mut self.qp, &self.host, Default::default(), crc, now);
        for packet in packets.iter().map(AsRef::as_ref) {
            // In pieces that vary, and that also cut the headers, the padding and the ICRC.
            let choice = usize::from(packet.last().copied().unwrap_or(0));
            let (head, rest) = packet.split_at(packet.len().min(28 + choice % 64 * 5));
            let (middle, end) = rest.split_at(rest.len().saturating_sub(choice / 16));
            // Only a test that spoils a BTH sends packets to two QPs.
            intake.take(head, &[middle, &[], end]);
        }
        self.deadline = self.deadline.min(intake.finish());
    }

    /// The id and status of each completion.
    pub(crate) fn outcomes(&mut self) -> Vec<(u64, WcStatus)> {
        self.machine()
            .completions
            .iter()
            .map(|done| (done.id, done.status))
            .collect()
    }
}
