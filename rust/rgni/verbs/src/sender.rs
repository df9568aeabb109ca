// SPDX-License-Identifier: GPL-2.0

//! Does the look-ups and the sends that a cache of routes asks for. All of that may be slow.

use crate::{
    error::engine_error,
    event::{LOOKUP, PATH, PORT, SHORTAGE},
    platform::{Kernel, Plain, SlowVerbs},
};
use core::task::Poll;
use kernel::{
    prelude::*,
    sync::{Arc, Mutex},
    time::{delay::fsleep, Delta},
};
use rgni_base::{time::now_us, waker::EventMask};
use rgni_hal::{Address, Priority};
use rgni_ib::{
    quiet, Ah, Chain, Cq, CqPoller, DmaBuffer, GsiSender, Lookup, Origin, Path, Pd, Qp, QpCap,
    WrHeld,
};
use rgni_mad::{
    envelope,
    routes::{LookupEnd, Routes},
    MadPacket,
};
use rgni_util::Instant;

/// Short for the address, because only the start and the end of a look-up revive an ARP entry that
/// gave up. The route comes from InfiniBand's subnet administrator.
const LOOKUP_TIMEOUTS_MS: (u32, u32) = (500, 2000);
const DEPTH: u32 = 255;
/// How many milliseconds a full QP gets to make room.
const FULL_PATIENCE: u32 = 10;
/// The most AHs that are kept. It is prime, so that addresses with any stride spread out.
const MAX_AHS: u32 = 251;
/// One sender keeps at most one in so many of its device's AHs.
const AH_SHARE: u32 = 64;

pub(crate) type KernelRoutes = Routes<Kernel<Plain>, Arc<Path>>;

/// Nobody waits for these sends, so the CQ is never armed: each send first collects the
/// completions of those before it.
struct UdQp {
    qp: Qp,
    poller: CqPoller,
    chain: Chain,
    idle_buffer: Option<DmaBuffer>,
    pkey_index: u16,
}

impl UdQp {
    fn new(pd: &Arc<Pd>, events: &Arc<EventMask>, path: &Path) -> Result<Self> {
        let cap = QpCap {
            depth: DEPTH.min(pd.device().attr().max_qp_wr),
            sges: 1,
            inline: 0,
        };
        let poller = Cq::create(pd.clone(), cap.depth, 0, events.clone())?;
        Ok(Self {
            qp: Qp::new_ud(poller.cq(), path, cap)?,
            poller,
            chain: Chain::new(1, 1)?,
            idle_buffer: None,
            pkey_index: path.pkey_index(),
        })
    }

    /// Frees what has been sent, and says whether the QP still works.
    fn collect(&mut self) -> bool {
        let mut works = true;
        loop {
            let Ok(drained) = self.poller.poll() else {
                return false;
            };
            while let Some(wc) = self.poller.pop() {
                works &= wc.status().is_ok();
                self.qp.complete(&wc);
            }
            while let Some(ended) = self.qp.pop_ended() {
                if let WrHeld::Datagram(buffer, _) = ended.held {
                    self.idle_buffer = Some(buffer);
                }
            }
            if drained {
                return works && self.qp.error().is_none();
            }
        }
    }

    fn is_full(&mut self) -> Result<bool> {
        let is_full = |qp: &Qp| qp.outstanding() >= qp.cap().depth;
        if is_full(&self.qp) && !self.collect() {
            return Err(EIO);
        }
        Ok(is_full(&self.qp))
    }

    /// After `EIO` the QP is of no more use.
    fn post(&mut self, mad: &[u8; envelope::SIZE], to: &Arc<Ah>) -> Result {
        let idle = self.idle_buffer.take();
        let mut buffer = idle.map_or_else(|| DmaBuffer::new(envelope::SIZE as u32, None), Ok)?;
        buffer.copy_from_slice(mad);
        self.qp.send_mad(&mut self.chain, buffer, to)?;
        self.qp.ring(&mut self.chain)
    }
}

/// `stuck` says that the queue stayed full for all of [`FULL_PATIENCE`], so that later sends do
/// not wait again.
fn wait_for_room(stuck: &mut bool, mut is_full: impl FnMut() -> Result<bool>) -> Result {
    for _ in 0..FULL_PATIENCE {
        if *stuck || !is_full()? {
            break;
        }
        fsleep(Delta::from_millis(1));
    }
    *stuck = is_full()?;
    (!*stuck).then_some(()).ok_or(ENOSPC)
}

/// Sends from QP1, since some adapters have no other UD QPs, or treat them differently. Where QP1
/// is fragile, it sends from a UD QP that is rebuilt whenever it has failed.
pub(crate) struct UdSender {
    gsi: Option<GsiSender>,
    qp: Option<UdQp>,
    stuck: bool,
    lookups: KVVec<(Address, Lookup)>,
    /// The latest AH for each remainder of an address.
    ahs: KVec<Option<(Arc<Path>, Arc<Ah>)>>,
    origin: Origin,
    pd: Arc<Pd>,
    slow: SlowVerbs,
    events: Arc<EventMask>,
}

impl UdSender {
    /// It raises [`LOOKUP`], [`PATH`] and [`SHORTAGE`].
    pub(crate) fn new(
        origin: Origin,
        pd: Arc<Pd>,
        slow: SlowVerbs,
        events: Arc<EventMask>,
    ) -> Self {
        Self {
            gsi: None,
            qp: None,
            stuck: false,
            lookups: KVVec::new(),
            ahs: KVec::new(),
            origin,
            pd,
            slow,
            events,
        }
    }

    /// Acts on [`LOOKUP`] and [`PORT`].
    pub(crate) fn hear(&mut self, news: u32, routes: &Mutex<KernelRoutes>) {
        if news & PORT != 0 {
            // They hold GIDs that may be gone.
            self.ahs.clear();
            self.qp = self.qp.take().and_then(|mut qp| qp.collect().then_some(qp));
        }
        if news & LOOKUP == 0 {
            return;
        }
        let before = self.lookups.len();
        self.lookups.retain(|(address, lookup)| {
            let end = match lookup.poll() {
                Poll::Pending => return true,
                Poll::Ready(Ok(path)) => {
                    Arc::new(path, quiet()).map_or(LookupEnd::NoMemory, LookupEnd::Found)
                }
                Poll::Ready(Err(EAGAIN)) => LookupEnd::NoRoute,
                Poll::Ready(Err(_)) => LookupEnd::NotFound,
            };
            routes.lock().lookup_ended(*address, end, Instant(now_us()));
            false
        });
        if self.lookups.len() != before {
            let short = routes.lock().has_shortage();
            self.events
                .raise(if short { PATH | SHORTAGE } else { PATH });
        }
    }

    /// Starts one look-up. `None` if none is due.
    pub(crate) fn search(&mut self, routes: &Mutex<KernelRoutes>) -> Option<rgni_util::Result> {
        let address = routes.lock().next_lookup()?;
        let (peer, events) = (address.0.into(), self.events.clone());
        let started = Lookup::start(&self.origin, peer, LOOKUP_TIMEOUTS_MS, events);
        let (end, result) =
            match started.and_then(|it| Ok(self.lookups.push((address, it), quiet())?)) {
                Ok(()) => return Some(Ok(())),
                Err(ENOMEM) => (LookupEnd::NoMemory, Err(rgni_util::Error::NoMemory)),
                Err(_) => (LookupEnd::NotStarted, Ok(())),
            };
        routes.lock().lookup_ended(address, end, Instant(now_us()));
        Some(result.inspect_err(|_| self.events.raise(SHORTAGE)))
    }

    /// Sends one MAD. `None` if none is due.
    pub(crate) fn send(&mut self, routes: &Mutex<KernelRoutes>) -> Option<rgni_util::Result> {
        let (mad, priority, path) = routes.lock().next_mad()?;
        let result = self.post(&mad, path).map_err(engine_error);
        if result.is_err() && priority == Priority::Normal {
            routes.lock().fell_short(mad.datagram.to.address);
            self.events.raise(SHORTAGE);
        }
        Some(result)
    }

    fn post(&mut self, mad: &MadPacket, path: Arc<Path>) -> Result {
        let (to, mut mad) = (mad.datagram.to.address, mad.emit());
        envelope::set_path_capacity(&mut mad, path.capacity());
        if self.pd.device().quirks().fragile_gsi {
            return self.post_to_own_qp(&mad, to, path);
        }
        let pkey_index = path.pkey_index();
        if self.gsi.is_none() {
            self.gsi = Some(GsiSender::new(&self.pd, self.origin.port)?);
        }
        let ah = self.ah(to, path)?;
        let gsi = self.gsi.as_mut().ok_or(EINVAL)?;
        wait_for_room(&mut self.stuck, || Ok(gsi.outstanding() >= DEPTH))?;
        gsi.send(&mad, &ah, pkey_index)
    }

    fn post_to_own_qp(
        &mut self,
        mad: &[u8; envelope::SIZE],
        to: Address,
        path: Arc<Path>,
    ) -> Result {
        // First, since it gives back the AHs of earlier sends.
        let works = |qp: &mut UdQp| qp.collect() && qp.pkey_index == path.pkey_index();
        let mut qp = match self
            .qp
            .take()
            .and_then(|mut qp| works(&mut qp).then_some(qp))
        {
            Some(qp) => qp,
            None => {
                (self.slow)(4);
                UdQp::new(&self.pd, &self.events, &path)?
            }
        };
        let ah = self.ah(to, path);
        let posted = ah.and_then(|ah| {
            wait_for_room(&mut self.stuck, || qp.is_full())?;
            qp.post(mad, &ah)
        });
        self.qp = (posted != Err(EIO)).then_some(qp);
        posted
    }

    fn ah(&mut self, address: Address, path: Arc<Path>) -> Result<Arc<Ah>> {
        if self.ahs.is_empty() {
            let count = (self.pd.device().attr().max_ah / AH_SHARE).clamp(1, MAX_AHS);
            self.ahs = KVec::from_elem(None, count as usize, quiet())?;
        }
        let index = address.0 as usize % self.ahs.len();
        let slot = self.ahs.get_mut(index).ok_or(EINVAL)?;
        if let Some((_, ah)) = slot.as_ref().filter(|(known, _)| known.is_like(&path)) {
            return Ok(ah.clone());
        }
        (self.slow)(1 + u32::from(slot.take().is_some()));
        let ah = match &self.gsi {
            Some(gsi) => gsi.ah(&path)?,
            None => Ah::new(&self.pd, &path)?,
        };
        Ok(slot.insert((path, ah)).1.clone())
    }
}
