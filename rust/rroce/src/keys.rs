// SPDX-License-Identifier: GPL-2.0

//! Memory regions and windows, and what their keys open.
//!
//! Memory is touched only under a lock that the end of its key takes too.

use kernel::prelude::*;
use kernel::sync::{rcu, Arc};
use rgni_base::{lock::IrqLock, new_irq_lock};
use rgni_provider::lock::BhLock;
use rgni_provider::{
    new_bh_lock, AllMemory, Backing, Entry, Keyed, MappedPages, PageList, PinnedMemory, Readers,
    Revocable, Scatterlist, Table,
};
use rgni_roce::{Access, Bind, Denied, Grant, Remote};

use crate::device::{DomainId, LIMITS};
use crate::require;

/// The low bits of a key, which its owner may change. The others are its number in the table.
const TAG_BITS: u32 = 8;

/// A fast-registration region. A client may map the next pages while the last are still open.
struct Fast {
    grant: Option<Grant>,
    open: MappedPages,
    mapped: MappedPages,
    released: bool,
}

/// The address that a key gives its first byte.
fn first_address(access: Access, address: u64) -> u64 {
    if access.allows(Access::ZERO_BASED) {
        0
    } else {
        address
    }
}

struct Binding {
    grant: Grant,
    region: Arc<Key>,
    /// Where the window starts in the region.
    offset: u64,
    pair: u32,
}

struct Window {
    for_one_pair: bool,
    binding: Option<Binding>,
    released: bool,
}

enum Target {
    /// It is only for local use, and never changes.
    All(AllMemory, Grant),
    /// Many pairs may use it at once.
    Pinned(Revocable<PinnedMemory>, Grant),
    Fast(Pin<KBox<IrqLock<Fast>>>),
    /// Its region's lock is taken under it, which turns softirqs off and on.
    Window(Pin<KBox<BhLock<Window>>>),
}

pub(crate) struct Key {
    domain: DomainId,
    target: Target,
}

/// Bytes that a key has opened.
pub(crate) enum Opened<'a> {
    Address(&'a AllMemory, u64),
    Offset(&'a PageList, u64),
}

fn open_pinned<R>(
    memory: &Revocable<PinnedMemory>,
    offset: u64,
    action: impl FnOnce(Opened<'_>) -> Result<R, Denied>,
) -> Result<R, Denied> {
    memory
        .with(|pages| action(Opened::Offset(pages, offset)))
        .ok_or(Denied)?
}

/// The keys that one queue pair can use.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) table: &'a Table<Key>,
    pub(crate) domain: DomainId,
    pub(crate) pair: u32,
}

impl Keys<'_> {
    fn find<'a>(&'a self, key: u32, rcu: &'a rcu::Guard) -> Result<&'a Arc<Key>, Denied> {
        let found = self.table.get(key >> TAG_BITS, rcu);
        found
            .filter(|found| found.domain == self.domain)
            .ok_or(Denied)
    }

    /// Runs `action` on `length` bytes, if they may be used as `wanted`.
    pub(crate) fn open<R>(
        &self,
        at: Remote,
        wanted: Access,
        length: usize,
        action: impl FnOnce(Opened<'_>) -> Result<R, Denied>,
    ) -> Result<R, Denied> {
        let offset = |grant: &Grant| grant.offset(at.key, wanted, at.address, length as u64);
        let rcu = rcu::read_lock();
        match &self.find(at.key, &rcu)?.target {
            Target::All(memory, grant) => action(Opened::Address(memory, offset(grant)?)),
            Target::Pinned(memory, grant) => open_pinned(memory, offset(grant)?, action),
            Target::Fast(region) => {
                let region = region.lock();
                action(Opened::Offset(
                    &region.open,
                    offset(region.grant.as_ref().ok_or(Denied)?)?,
                ))
            }
            Target::Window(window) => {
                let window = window.lock();
                let binding = window.binding.as_ref().ok_or(Denied)?;
                let serves = wanted.has_any(Access::REMOTE)
                    && (!window.for_one_pair || binding.pair == self.pair);
                let (Target::Pinned(memory, _), true) = (&binding.region.target, serves) else {
                    return Err(Denied);
                };
                let offset = offset(&binding.grant)?
                    .checked_add(binding.offset)
                    .ok_or(Denied)?;
                open_pinned(memory, offset, action)
            }
        }
    }

    /// A peer must know the whole key. The owner may also invalidate what is invalid.
    pub(crate) fn invalidate(&self, key: u32, by_peer: bool) -> Result<(), Denied> {
        let allowed = |grant: Option<&Grant>| {
            !by_peer
                || grant
                    .is_some_and(|grant| grant.key == key && grant.access.has_any(Access::REMOTE))
        };
        let rcu = rcu::read_lock();
        match &self.find(key, &rcu)?.target {
            Target::Fast(region) => {
                let mut region = region.lock();
                if allowed(region.grant.as_ref()) {
                    region.grant = None;
                    return Ok(());
                }
            }
            Target::Window(window) => {
                let mut window = window.lock();
                let binding = window.binding.as_ref();
                let ours = binding.map_or(true, |binding| !by_peer || binding.pair == self.pair);
                if window.for_one_pair && ours && allowed(binding.map(|binding| &binding.grant)) {
                    let _unbound = window.binding.take();
                    drop(window);
                    return Ok(());
                }
            }
            Target::All(..) | Target::Pinned(..) => {}
        }
        Err(Denied)
    }

    pub(crate) fn register(&self, grant: &Grant) -> Result<(), Denied> {
        let rcu = rcu::read_lock();
        let Target::Fast(region) = &self.find(grant.key, &rcu)?.target else {
            return Err(Denied);
        };
        let region = &mut *region.lock();
        if region.grant.is_some() || region.released {
            return Err(Denied);
        }
        region
            .mapped
            .copy_to(&mut region.open)
            .map_err(|_| Denied)?;
        region.grant = Some(Grant {
            start: first_address(grant.access, grant.start),
            ..*grant
        });
        Ok(())
    }

    fn binding(&self, bind: &Bind, rcu: &rcu::Guard) -> Result<Binding, Denied> {
        let (region, wanted) = (self.find(bind.region, rcu)?, bind.grant);
        // Other pages may come under a fast region's key, which the window must not open.
        let Target::Pinned(_, grant) = &region.target else {
            return Err(Denied);
        };
        let needed = if wanted.access.lets_peers_write() {
            Access::BIND | Access::LOCAL_WRITE
        } else {
            Access::BIND
        };
        Ok(Binding {
            offset: grant.offset(bind.region, needed, wanted.start, wanted.length)?,
            grant: Grant {
                key: (bind.window >> TAG_BITS << TAG_BITS) | u32::from(wanted.key as u8),
                start: first_address(wanted.access, wanted.start),
                access: Access(wanted.access.0 & !Access::FLUSH_PERSISTENT.0),
                length: wanted.length,
            },
            region: region.clone(),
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
        let mut binding = (bind.grant.length != 0)
            .then(|| self.binding(bind, &rcu))
            .transpose()?;
        let mut window = window.lock();
        let allowed = match window.for_one_pair {
            true => window.binding.is_none() && binding.is_some(),
            false => {
                let current = window
                    .binding
                    .as_ref()
                    .map_or(bind.window, |old| old.grant.key);
                current == bind.window && !bind.grant.access.allows(Access::ZERO_BASED)
            }
        };
        (allowed && !window.released)
            .then(|| core::mem::swap(&mut window.binding, &mut binding))
            .ok_or(Denied)
    }
}

/// A region or a window, as its owner holds it.
pub(crate) struct Handle {
    key: Arc<Key>,
    value: u32,
    _entry: Entry<Key>,
}

impl Handle {
    fn new(
        table: &Arc<Table<Key>>,
        domain: DomainId,
        target: impl FnOnce(u32) -> Result<Target>,
    ) -> Result<Self> {
        let mut entry = Entry::reserve(table, None, GFP_KERNEL)?;
        let value = (entry.number() << TAG_BITS) | u32::from(rgni_base::random_u64() as u8);
        let key = Arc::new(
            Key {
                domain,
                target: target(value)?,
            },
            GFP_KERNEL,
        )?;
        entry.publish(key.clone(), GFP_KERNEL)?;
        Ok(Self {
            key,
            value,
            _entry: entry,
        })
    }

    pub(crate) fn region(
        table: &Arc<Table<Key>>,
        readers: &Arc<Readers>,
        domain: DomainId,
        backing: Backing,
        access: Access,
    ) -> Result<Self> {
        Self::new(table, domain, |key| {
            let grant = |start, length| Grant {
                key,
                access,
                start,
                length,
            };
            Ok(match backing {
                Backing::All(memory) => Target::All(memory, grant(0, u64::MAX)),
                Backing::Pinned(memory, address, length) => Target::Pinned(
                    Revocable::new(readers, memory),
                    grant(first_address(access, address), length),
                ),
                Backing::Fast(pages) => {
                    require(pages <= LIMITS.pages, EINVAL)?;
                    let region = Fast {
                        grant: None,
                        open: MappedPages::new(pages as usize)?,
                        mapped: MappedPages::new(pages as usize)?,
                        released: false,
                    };
                    Target::Fast(KBox::pin_init(new_irq_lock!(region), GFP_KERNEL)?)
                }
            })
        })
    }

    pub(crate) fn window(
        table: &Arc<Table<Key>>,
        domain: DomainId,
        for_one_pair: bool,
    ) -> Result<Self> {
        let window = Window {
            for_one_pair,
            binding: None,
            released: false,
        };
        Self::new(table, domain, |_| {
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
            Target::Pinned(memory, _) => drop(memory.revoke()),
            Target::Fast(region) => {
                let region = &mut *region.lock();
                (region.grant, region.released) = (None, true);
            }
            Target::Window(window) => {
                let released = Window {
                    for_one_pair: false,
                    binding: None,
                    released: true,
                };
                let _window = core::mem::replace(&mut *window.lock(), released);
            }
            Target::All(..) => {}
        }
    }
}

impl Keyed for Handle {
    fn key(&self) -> u32 {
        self.value
    }
}

impl rgni_provider::Region for Handle {
    fn map(&self, list: &mut Scatterlist<'_>) -> Result<u32> {
        match &self.key.target {
            Target::Fast(region) => list.collect(&mut region.lock().mapped),
            _ => Err(EINVAL),
        }
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_keys)]
mod tests {
    use super::*;
    use rgni_engine::Random;

    #[test]
    fn a_fast_key_opens_only_its_range_in_its_domain_until_it_is_invalid() -> Result {
        let table = Table::new(1..=9, 1)?;
        let region = Handle::region(
            &table,
            &Readers::new()?,
            DomainId(1),
            Backing::Fast(1),
            Access(0),
        )?;
        assert!(Handle::window(&table, DomainId(1), false).is_err());
        let (key, keys) = (
            region.key(),
            Keys {
                table: &table,
                domain: DomainId(1),
                pair: 2,
            },
        );
        let opens = |keys: &Keys<'_>, key, address, wanted| {
            keys.open(Remote { address, key }, wanted, 8, |_| Ok(()))
                .is_ok()
        };
        let grant = Grant {
            key,
            access: Access::REMOTE_READ,
            start: 100,
            length: 8,
        };

        assert!(!opens(&keys, key, 100, Access::REMOTE_READ));
        assert!(keys.register(&grant).is_ok() && keys.register(&grant).is_err());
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
        assert!(keys.invalidate(key ^ 1, true).is_err() && keys.invalidate(key, true).is_ok());
        assert!(!opens(&keys, key, 100, Access::REMOTE_READ));
        Ok(())
    }

    #[test]
    fn fuzzed_requests_open_what_a_model_of_a_fast_key_does() -> Result {
        let (table, readers, domain) = (Table::new(1..=9, 1)?, Readers::new()?, DomainId(1));
        let region = Handle::region(&table, &readers, domain, Backing::Fast(1), Access(0))?;
        let (table, pair) = (&*table, 2);
        let keys = Keys {
            table,
            domain,
            pair,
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
                    assert!(keys.register(&grant).is_ok() == (exists && model.is_none()));
                    model = model.or(exists.then_some(grant));
                }
                1 => {
                    let by_peer = random.below(2) == 0;
                    let known = model.is_some_and(|it| it.key == key && it.access.0 > 1);
                    let allowed = exists && (known || !by_peer);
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
                    assert!(keys.open(at, access, length as usize, |_| Ok(())).is_ok() == allowed);
                    opened += usize::from(allowed);
                }
            }
        }
        assert!(opened > 100);
        Ok(())
    }
}
