// SPDX-License-Identifier: GPL-2.0

//! Memory regions and windows, and what their keys open.
//!
//! Memory is touched only under a lock that the end of its key takes too.

use core::ops::RangeInclusive;

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Full, Relaxed};
use kernel::sync::{rcu, Arc};
use rgni_provider::lock::BhLock;
use rgni_provider::{
    new_bh_lock, Backing, Entry, FastMr, KernelQp, Keyed, Number, PageList, PinnedMemory, Readers,
    Revocable, Table, DMA_LKEY,
};
use rgni_roce::{Access, Bind, Denied, Grant, Remote};
use rgni_util::must;

use crate::device::DomainId;
use crate::quota::Share;

/// The low bits of a key, which its owner may change. The others are its number in the table.
const TAG_BITS: u32 = 8;
/// Those numbers.
pub(crate) const INDICES: RangeInclusive<u32> = 1..=(DMA_LKEY >> TAG_BITS) - 1;

/// In place of a region's number of windows: it is being deregistered.
const ENDING: i64 = -1;

/// The address that a key gives its first byte.
fn first_address(access: Access, address: u64) -> u64 {
    if access.allows(Access::ZERO_BASED) {
        0
    } else {
        address
    }
}

/// A process's region. Many pairs may use it at once.
struct Pinned {
    memory: Revocable<PinnedMemory>,
    grant: Grant,
    /// How many are bound to it.
    windows: Atomic<i64>,
}

/// Counts as one of its region's windows.
struct Binding {
    grant: Grant,
    region: Arc<Key>,
    /// Where the window starts in the region.
    offset: u64,
    pair: u32,
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(region) = must!(self.region.pinned()) {
            region.windows.add(-1, Relaxed);
        }
    }
}

struct Window {
    for_one_pair: bool,
    /// The latest, also while it is unbound. `None` once it is deallocated.
    key: Option<u32>,
    binding: Option<Binding>,
}

enum Target {
    Pinned(Pinned),
    Fast(Arc<FastMr>),
    /// Its region's lock is taken under it.
    Window(Pin<KBox<BhLock<Window>>>),
}

pub(crate) struct Key {
    domain: DomainId,
    target: Target,
}

impl Key {
    fn pinned(&self) -> Option<&Pinned> {
        match &self.target {
            Target::Pinned(region) => Some(region),
            _ => None,
        }
    }
}

/// The keys that one queue pair can use.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) table: &'a Table<Key>,
    pub(crate) domain: DomainId,
    pub(crate) pair: u32,
    /// If it is a kernel client's.
    pub(crate) kernel: Option<&'a KernelQp>,
}

impl<'k> Keys<'k> {
    /// Where the bytes are to be found instead, if the key stands for a kernel client's own memory.
    #[inline]
    pub(crate) fn lender(&self, key: u32, wanted: Access) -> Option<&'k KernelQp> {
        self.kernel
            .filter(|_| key == DMA_LKEY && !wanted.has_any(Access::REMOTE))
    }

    fn find<'a>(&'a self, key: u32, rcu: &'a rcu::Guard) -> Result<&'a Arc<Key>, Denied> {
        let found = self.table.get(key >> TAG_BITS, rcu);
        found
            .filter(|found| found.domain == self.domain)
            .ok_or(Denied)
    }

    /// Runs `action` on the pages and the offset of `length` bytes, if they may be used as `wanted`.
    pub(crate) fn open<R>(
        &self,
        at: Remote,
        wanted: Access,
        length: usize,
        action: impl FnOnce(&PageList, u64) -> Result<R, Denied>,
    ) -> Result<R, Denied> {
        let offset = |grant: &Grant| grant.offset(at.key, wanted, at.address, length as u64);
        let rcu = rcu::read_lock();
        match &self.find(at.key, &rcu)?.target {
            Target::Pinned(region) => {
                let offset = offset(&region.grant)?;
                region
                    .memory
                    .with(|pages| action(pages, offset))
                    .ok_or(Denied)?
            }
            Target::Fast(region) => region
                .with_pages(|grant, pages| action(pages, offset(grant)?))
                .ok_or(Denied)?,
            Target::Window(window) => window.with(|window| {
                let binding = window.binding.as_ref().ok_or(Denied)?;
                let is_ours = !window.for_one_pair || binding.pair == self.pair;
                if !wanted.has_any(Access::REMOTE) || !is_ours {
                    return Err(Denied);
                }
                let offset =
                    must!(offset(&binding.grant)?.checked_add(binding.offset)).ok_or(Denied)?;
                // A region outlives its windows.
                let done = binding
                    .region
                    .pinned()
                    .and_then(|region| region.memory.with(|pages| action(pages, offset)));
                must!(done).ok_or(Denied)?
            }),
        }
    }

    /// It takes the whole key, and for a bound window the pair that it is bound to. An invalid key
    /// may be invalidated again, since the owner and the peer can both do so at once.
    pub(crate) fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Denied> {
        let allows = |latest: u32, grant: Option<&Grant>| {
            let is_private = grant.is_some_and(|grant| !grant.access.has_any(Access::REMOTE));
            latest == key && !(by_peer && is_private)
        };
        let rcu = rcu::read_lock();
        match &self.find(key, &rcu)?.target {
            Target::Fast(region) => region.invalidate(allows),
            Target::Window(window) => {
                let unbound = window.with(|window| {
                    let binding = window.binding.as_ref();
                    let allowed = window.for_one_pair
                        && binding.map_or(true, |binding| binding.pair == self.pair)
                        && allows(window.key?, binding.map(|binding| &binding.grant));
                    allowed.then(|| window.binding.take())
                });
                unbound.map(drop).ok_or(Denied)
            }
            Target::Pinned(_) => Err(Denied),
        }
    }

    /// Has `open` give a fast region what `grant` asks for.
    pub(crate) fn register(
        &self,
        grant: &Grant,
        open: impl FnOnce(&FastMr, Grant) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let rcu = rcu::read_lock();
        let Target::Fast(region) = &self.find(grant.key, &rcu)?.target else {
            return Err(Denied);
        };
        let start = first_address(grant.access, grant.start);
        open(region, Grant { start, ..*grant })
    }

    fn binding(&self, bind: &Bind, key: u32, rcu: &rcu::Guard) -> Result<Binding, Denied> {
        let (found, wanted) = (self.find(bind.region, rcu)?, bind.grant);
        // Other pages may come under a fast region's key, which the window must not open.
        let region = found.pinned().ok_or(Denied)?;
        let needed = if wanted.access.lets_peers_write() {
            Access::BIND | Access::LOCAL_WRITE
        } else {
            Access::BIND
        };
        let offset = region
            .grant
            .offset(bind.region, needed, wanted.start, wanted.length)?;
        let mut windows = region.windows.load(Relaxed);
        loop {
            (windows != ENDING).then_some(()).ok_or(Denied)?;
            // OVERFLOW: Each is an object.
            match region.windows.cmpxchg(windows, windows + 1, Full) {
                Ok(_) => break,
                Err(now) => windows = now,
            }
        }
        Ok(Binding {
            offset,
            grant: Grant {
                key,
                start: first_address(wanted.access, wanted.start),
                access: Access(wanted.access.0 & !Access::FLUSH_PERSISTENT.0),
                length: wanted.length,
            },
            region: found.clone(),
            pair: self.pair,
        })
    }

    /// A window of type 1 is rebound at will, or unbound by a length of zero. One of type 2 has
    /// to be invalidated first.
    pub(crate) fn bind(&self, bind: &Bind) -> Result<(), Denied> {
        let rcu = rcu::read_lock();
        let Target::Window(window) = &self.find(bind.window, &rcu)?.target else {
            return Err(Denied);
        };
        let key = (bind.window >> TAG_BITS << TAG_BITS) | u32::from(bind.grant.key as u8);
        let mut binding = (bind.grant.length != 0)
            .then(|| self.binding(bind, key, &rcu))
            .transpose()?;
        window.with(|window| {
            let latest = window.key.ok_or(Denied)?;
            let allowed = match window.for_one_pair {
                true => window.binding.is_none() && binding.is_some(),
                false => {
                    (window.binding.is_none() || latest == bind.window)
                        && !bind.grant.access.allows(Access::ZERO_BASED)
                }
            };
            allowed.then_some(()).ok_or(Denied)?;
            window.key = Some(key);
            core::mem::swap(&mut window.binding, &mut binding);
            Ok(())
        })
    }
}

/// A region or a window, as its owner holds it.
pub(crate) struct Handle {
    key: Arc<Key>,
    value: u32,
    _entry: Entry<Key>,
    _share: Share,
}

impl Handle {
    /// All of the key is random, so that one tells a peer nothing of another.
    fn new(
        share: Share,
        table: &Arc<Table<Key>>,
        domain: DomainId,
        target: impl FnOnce(u32) -> Result<Target>,
    ) -> Result<Self> {
        let mut entry = Entry::reserve(table, Number::Random, GFP_KERNEL)?;
        let value = (entry.number() << TAG_BITS) | u32::from(rgni_base::random_u64() as u8);
        let target = target(value)?;
        let key = Arc::new(Key { domain, target }, GFP_KERNEL)?;
        entry.publish(key.clone(), GFP_KERNEL)?;
        Ok(Self {
            key,
            value,
            _entry: entry,
            _share: share,
        })
    }

    pub(crate) fn region(
        share: Share,
        table: &Arc<Table<Key>>,
        readers: &Arc<Readers>,
        domain: DomainId,
        backing: Backing,
        access: Access,
    ) -> Result<Self> {
        Self::new(share, table, domain, |key| {
            Ok(match backing {
                Backing::Pinned(memory, address, length) => Target::Pinned(Pinned {
                    memory: Revocable::new(readers, memory),
                    grant: Grant {
                        key,
                        access,
                        start: first_address(access, address),
                        length,
                    },
                    windows: Atomic::new(0),
                }),
                Backing::Fast(region) => Target::Fast(region),
            })
        })
    }

    pub(crate) fn window(
        share: Share,
        table: &Arc<Table<Key>>,
        domain: DomainId,
        for_one_pair: bool,
    ) -> Result<Self> {
        Self::new(share, table, domain, |key| {
            let window = Window {
                for_one_pair,
                key: Some(key),
                binding: None,
            };
            Ok(Target::Window(KBox::pin_init(
                new_bh_lock!(window),
                GFP_KERNEL,
            )?))
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // What is taken out is dropped after the lock, since unpinning sleeps.
        match &self.key.target {
            Target::Pinned(region) => drop(must!(region.memory.revoke())),
            Target::Window(window) => drop(window.with(|window| {
                window.key = None;
                window.binding.take()
            })),
            Target::Fast(_) => {}
        }
    }
}

impl Keyed for Handle {
    fn key(&self) -> u32 {
        self.value
    }
}

impl rgni_provider::Region for Handle {
    fn prepare_to_end(&self) -> Result {
        let close = |region: &Pinned| region.windows.cmpxchg(0, ENDING, Full);
        self.key
            .pinned()
            .map_or(Ok(0), close)
            .map(drop)
            .map_err(|_| EBUSY)
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_keys)]
mod tests {
    use super::*;
    use crate::quota::Quota;
    use rgni_util::Random;

    fn fast_region(table: &Arc<Table<Key>>) -> Result<Handle> {
        let (share, mr) = (Quota::new(1)?.take(None)?, FastMr::without_pages()?);
        let backing = Backing::Fast(mr.clone());
        let region = Handle::region(
            share,
            table,
            &Readers::new()?,
            DomainId(1),
            backing,
            Access(0),
        )?;
        mr.name_for_test(region.key());
        Ok(region)
    }

    #[test]
    fn a_fast_key_opens_only_its_range_in_its_domain_until_it_is_invalid() -> Result {
        let table = Table::new(1..=9)?;
        let region = fast_region(&table)?;
        let (key, keys) = (
            region.key(),
            Keys {
                table: &table,
                domain: DomainId(1),
                pair: 2,
                kernel: None,
            },
        );
        let opens = |keys: &Keys<'_>, key, address, wanted| {
            keys.open(Remote { address, key }, wanted, 8, |_, _| Ok(()))
                .is_ok()
        };
        let grant = Grant {
            key,
            access: Access::REMOTE_READ,
            start: 100,
            length: 8,
        };

        assert!(!opens(&keys, key, 100, Access::REMOTE_READ));
        assert!(
            keys.register(&grant, FastMr::register_for_test).is_ok()
                && keys.register(&grant, FastMr::register_for_test).is_err()
        );
        assert!(opens(&keys, key, 100, Access::REMOTE_READ));
        assert!(!opens(&keys, key, 101, Access::REMOTE_READ));
        assert!(!opens(&keys, key, 100, Access::REMOTE_WRITE));
        assert!(!opens(&keys, key ^ 1, 100, Access::REMOTE_READ));
        assert!(!opens(
            &Keys {
                domain: DomainId(2),
                ..keys
            },
            key,
            100,
            Access::REMOTE_READ
        ));
        for by_peer in [true, true, false] {
            assert!(
                keys.invalidate(key ^ 1, by_peer).is_err() && keys.invalidate(key, by_peer).is_ok()
            );
        }
        assert!(!opens(&keys, key, 100, Access::REMOTE_READ));
        Ok(())
    }

    #[test]
    fn fuzzed_requests_open_what_a_model_of_a_fast_key_does() -> Result {
        let (table, domain) = (Table::new(1..=9)?, DomainId(1));
        let region = fast_region(&table)?;
        let mut latest = region.key();
        let (table, pair) = (&*table, 2);
        let keys = Keys {
            table,
            domain,
            pair,
            kernel: None,
        };
        let (mut random, mut model, mut opened) = (Random::new(1), None::<Grant>, 0);
        for _ in 0..20_000 {
            let key = region.key() ^ [0, 0, 0, 0, 1, 1 << TAG_BITS][random.below(6) as usize];
            let exists = key >> TAG_BITS == region.key() >> TAG_BITS;
            // On both sides of zero, where sums wrap.
            let [start, length] = [(); 2].map(|()| random.below(8).wrapping_sub(2));
            let access = Access((random.bits() & random.bits()) as u32 & 0b1111);
            match random.below(8) {
                0 => {
                    let access = Access(access.0 ^ 0b1111);
                    let grant = Grant {
                        key,
                        access,
                        start,
                        length,
                    };
                    assert!(
                        keys.register(&grant, FastMr::register_for_test).is_ok()
                            == (exists && model.is_none())
                    );
                    model = model.or(exists.then_some(grant));
                    latest = model.map_or(latest, |it| it.key);
                }
                1 => {
                    let by_peer = random.below(2) == 0;
                    let private = model.is_some_and(|it| it.access.0 <= 1);
                    let allowed = key == latest && !(by_peer && private);
                    assert!(keys.invalidate(key, by_peer).is_ok() == allowed);
                    model = model.filter(|_| !allowed);
                }
                _ => {
                    let end = |start, length| u128::from(start) + u128::from(length);
                    let allowed = model.is_some_and(|it| {
                        let inside =
                            it.start <= start && end(start, length) <= end(it.start, it.length);
                        it.key == key && it.access.allows(access) && (inside || length == 0)
                    });
                    let at = Remote {
                        address: start,
                        key,
                    };
                    assert!(
                        keys.open(at, access, length as usize, |_, _| Ok(()))
                            .is_ok()
                            == allowed
                    );
                    opened += usize::from(allowed);
                }
            }
        }
        assert!(opened > 100);
        Ok(())
    }
}
