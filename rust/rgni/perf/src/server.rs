// SPDX-License-Identifier: GPL-2.0

//! The target's end of runs.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_base::time::now_us;
use rgni_client::{Body, Buffer, Completion, Fate, Op, Ticket};

use crate::faults::{Violation, Violations};
use crate::layout::Layout;
use crate::ledger::Arrivals;
use crate::mailbox::{BufferUser, ServedBulk};
use crate::pattern::Pattern;
use crate::pool::Pool;
use crate::protocol::{self, PerfHeader, PerfShape, PerfVerb};

const MAX_RUNS: usize = 256;
/// The most bytes of buffers that the runs on one interface may call for.
pub(crate) const MAX_MEMORY: usize = 1 << 30;
/// After this long without a message, a run may lose its place to a new one.
const ABANDONED_US: u64 = 10_000_000;

static NEXT_SERIAL: Atomic<u64> = Atomic::new(0);

/// One run that is being served.
struct ServedRun {
    /// Ours, since serving can stop and a run begin again while a transfer is under way.
    serial: u64,
    peer: u32,
    run: u64,
    pool: Pool<BufferUser>,
    memory: usize,
    arrivals: Arrivals,
    in_progress: usize,
    /// No buffer was lent since the last audit, which takes long.
    audited: bool,
    last_heard: u64,
}

/// What has been served.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) runs: u64,
    pub(crate) messages: u64,
    pub(crate) faults: Violations,
}

impl Totals {
    fn add(&mut self, record: &mut ServedRun) {
        record.pool.audit(&mut record.arrivals.faults);
        self.runs += 1;
        self.messages = self.messages.saturating_add(record.arrivals.seen.count());
        self.faults.merge(&record.arrivals.faults);
    }
}

#[derive(Default)]
pub(crate) struct Server {
    serving: bool,
    records: KVec<ServedRun>,
    /// Of the runs that have no record any more.
    past: Totals,
}

impl Server {
    pub(crate) fn start(&mut self) {
        self.serving = true;
    }

    /// Forgets all runs, and adds what was served since the start to `totals`.
    pub(crate) fn stop(&mut self, totals: &mut Totals) {
        let Self {
            mut records, past, ..
        } = core::mem::take(self);
        records.iter_mut().for_each(|record| totals.add(record));
        totals.runs += past.runs;
        totals.messages = totals.messages.saturating_add(past.messages);
        totals.faults.merge(&past.faults);
    }

    fn find(&self, peer: u32, run: u64) -> Option<usize> {
        self.records
            .iter()
            .position(|record| (record.peer, record.run) == (peer, run))
    }

    fn forget(&mut self, index: usize) {
        if let Ok(mut record) = self.records.remove(index) {
            self.past.add(&mut record);
        }
    }

    /// Takes in a message. For a bulk request, returns the buffer to accept it with.
    pub(crate) fn receive(
        &mut self,
        peer: u32,
        header: &[u8],
        body: &Body<'_>,
    ) -> Result<Option<Buffer<BufferUser>>> {
        let Some(PerfHeader { run, verb }) = PerfHeader::parse(header) else {
            self.past.faults.add(Violation::Content, 1);
            return Err(EINVAL);
        };
        let index = self.find(peer, run);
        let record = index.and_then(|index| self.records.get_mut(index));
        match (verb, body) {
            (PerfVerb::Data(number), Body::Immediate(bytes)) => {
                record.ok_or(ENOENT)?.take_immediate(number, bytes);
                Ok(None)
            }
            (PerfVerb::Data(number), Body::Bulk(ticket)) => {
                record.ok_or(ENOENT)?.take_bulk(number, ticket).map(Some)
            }
            (PerfVerb::Report, _) => record.ok_or(ENOENT)?.report().map(Some),
            (PerfVerb::Begin(shape), _) => {
                if index.is_none() {
                    self.begin(peer, run, &shape)?;
                }
                answer(0, core::iter::empty()).map(Some)
            }
            (PerfVerb::End, _) => {
                // Lent buffers would no longer count against the limit.
                if record.is_some_and(|record| record.in_progress > 0) {
                    return Err(EBUSY);
                }
                self.forget(index.ok_or(ENOENT)?);
                answer(0, core::iter::empty()).map(Some)
            }
        }
    }

    fn begin(&mut self, peer: u32, run: u64, shape: &PerfShape) -> Result {
        if !self.serving {
            return Err(ENOENT);
        }
        let (layout, depth) = shape.check().ok_or(EINVAL)?;
        let memory = Pool::<BufferUser>::footprint(&layout, depth);
        let room = MAX_MEMORY.checked_sub(memory).ok_or(EINVAL)?;
        let now = now_us();
        while self.records.len() == MAX_RUNS
            || self
                .records
                .iter()
                .map(|record| record.memory)
                .sum::<usize>()
                > room
        {
            let abandoned = |record: &ServedRun| {
                record.in_progress == 0 && now.saturating_sub(record.last_heard) > ABANDONED_US
            };
            self.forget(self.records.iter().position(abandoned).ok_or(EBUSY)?);
        }
        let record = ServedRun {
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            peer,
            run,
            pool: Pool::new(layout, depth)?,
            memory,
            arrivals: Arrivals::default(),
            in_progress: 0,
            audited: true,
            last_heard: now,
        };
        Ok(self.records.push(record, GFP_KERNEL)?)
    }

    /// Takes back the buffer of a data message. Without a completion, it was never accepted.
    pub(crate) fn complete(
        &mut self,
        transfer: ServedBulk,
        buffer: Buffer<BufferUser>,
        completion: Option<Completion>,
    ) {
        let mut records = self.records.iter_mut();
        if let Some(record) = records.find(|record| record.serial == transfer.record) {
            record.complete(transfer, buffer, completion);
        }
    }
}

impl ServedRun {
    fn note(&mut self, number: u64, size: usize) {
        self.last_heard = now_us();
        self.arrivals.note(number);
        self.arrivals
            .faults
            .expect(size == self.pool.layout().size(), Violation::Content);
    }

    fn take_immediate(&mut self, number: u64, bytes: &[u8]) {
        self.note(number, bytes.len());
        let intact = Pattern::new(self.run, number).matches(bytes);
        self.arrivals.faults.expect(intact, Violation::Content);
    }

    fn take_bulk(&mut self, number: u64, ticket: &Ticket) -> Result<Buffer<BufferUser>> {
        self.note(number, ticket.size() as usize);
        let op = ticket.op();
        let content = (op == Op::Get).then(|| Pattern::new(self.run, number));
        let mut buffer = self.pool.take(content, &mut self.arrivals.faults)?;
        let record = self.serial;
        *buffer.tag() = BufferUser::Served(ServedBulk { record, number, op });
        self.in_progress += 1;
        self.audited = false;
        Ok(buffer)
    }

    fn complete(
        &mut self,
        transfer: ServedBulk,
        mut buffer: Buffer<BufferUser>,
        completion: Option<Completion>,
    ) {
        self.in_progress -= 1;
        let moved = completion
            .filter(|end| end.fate == Fate::Delivered)
            .map(|end| end.len);
        let content = Pattern::new(self.run, transfer.number);
        let intact = transfer.op == Op::Get || self.pool.holds(&mut buffer, content);
        match moved {
            Some(len) => {
                let whole = len as usize == self.pool.layout().size();
                self.arrivals
                    .faults
                    .expect(intact && whole, Violation::Content);
            }
            None if !intact => self.arrivals.note_dropped(transfer.number),
            None => {}
        }
        self.pool
            .give_back(buffer, moved.is_none(), &mut self.arrivals.faults);
    }

    fn report(&mut self) -> Result<Buffer<BufferUser>> {
        self.last_heard = now_us();
        if self.in_progress > 0 {
            return answer(0, core::iter::empty());
        }
        if !core::mem::replace(&mut self.audited, true) {
            self.pool.audit(&mut self.arrivals.faults);
        }
        let words = || protocol::report(&self.arrivals);
        answer(words().count(), words())
    }
}

fn answer(count: usize, words: impl Iterator<Item = u64>) -> Result<Buffer<BufferUser>> {
    let layout = Layout::new(8 * count as u64, 0, false).ok_or(EINVAL)?;
    let mut buffer = layout.allocate(BufferUser::None)?;
    protocol::store(layout.contiguous(buffer.bytes()).ok_or(EINVAL)?, words);
    Ok(buffer)
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_server)]
mod tests {
    use super::*;

    const SHAPE: PerfShape = PerfShape {
        size: 20,
        offset: 0,
        gaps: false,
        depth: 1,
    };

    fn send(server: &mut Server, run: u64, verb: PerfVerb, bytes: &[u8]) -> Result {
        let mut header = [0; 48];
        let header = PerfHeader { run, verb }.emit(&mut header);
        server.receive(1, header, &Body::Immediate(bytes)).map(drop)
    }

    /// The faults that the server finds in a message that `spoil` has changed.
    fn judge(spoil: fn(&mut [u8]) -> &[u8]) -> Result<Violations> {
        let (mut server, mut bytes) = (Server::default(), [0; 20]);
        server.start();
        send(&mut server, 7, PerfVerb::Begin(SHAPE), &[])?;
        Pattern::new(7, 0).fill(&mut bytes);
        send(&mut server, 7, PerfVerb::Data(0), spoil(&mut bytes))?;
        let mut totals = Totals::default();
        server.stop(&mut totals);
        Ok(totals.faults)
    }

    #[test]
    fn checks_content_and_length() -> Result {
        fn flip(bytes: &mut [u8]) -> &[u8] {
            bytes[19] ^= 1;
            bytes
        }
        assert!(judge(|bytes| bytes)? == Violations::default());
        assert!(judge(flip)? == Violations::one(Violation::Content));
        assert!(judge(|bytes| &bytes[..19])? == Violations::one(Violation::Content));
        Ok(())
    }

    #[test]
    fn refuses_what_it_cannot_serve() -> Result {
        let mut server = Server::default();
        assert!(send(&mut server, 0, PerfVerb::Begin(SHAPE), &[]).is_err());
        server.start();
        let huge = PerfShape {
            size: 1 << 20,
            depth: 1024,
            ..SHAPE
        };
        assert!(send(&mut server, 0, PerfVerb::Begin(huge), &[]).is_err());
        assert!(send(&mut server, 0, PerfVerb::Data(0), &[]).is_err());
        for run in 0..MAX_RUNS as u64 {
            send(&mut server, run, PerfVerb::Begin(SHAPE), &[])?;
        }
        assert!(send(&mut server, u64::MAX, PerfVerb::Begin(SHAPE), &[]).is_err());
        send(&mut server, 0, PerfVerb::End, &[])?;
        send(&mut server, u64::MAX, PerfVerb::Begin(SHAPE), &[])
    }
}
