// SPDX-License-Identifier: GPL-2.0

//! Objects by number, found without a lock.

use core::marker::PhantomData;
use core::ops::RangeInclusive;
use core::ptr;

use kernel::alloc::Flags;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};
use kernel::sync::{rcu, Arc};
use kernel::types::Opaque;
use rgni_base::errno::EADDRINUSE;

use crate::bindings;
use crate::invariant::bug;

/// The nodes that wait for a grace period.
static RETIRING: Atomic<i64> = Atomic::new(0);

/// Set once nobody will wait for further nodes, whose callbacks could then outlive the module.
static CLOSED: Atomic<u32> = Atomic::new(0);

/// Waits for all that has left a table. What leaves one afterwards is leaked.
pub(crate) fn close() {
    wait_for_retired();
    CLOSED.xchg(1, Full);
    wait_for_retired();
}

/// Dropping a value can retire further entries.
fn wait_for_retired() {
    loop {
        let last = RETIRING.load(Acquire) == 0;
        // SAFETY: It only sleeps. The last round waits for the callbacks to return.
        unsafe { bindings::rcu_barrier() };
        if last {
            return;
        }
    }
}

#[repr(C)]
struct Node<T> {
    head: Opaque<bindings::callback_head>,
    value: Arc<T>,
}

/// Which number to reserve.
#[derive(Clone, Copy)]
pub enum Number {
    /// This one.
    Exactly(u32),
    /// The next free one in a cycle, so that an old one is not soon used again.
    Next,
    /// A free one that nobody can predict.
    Random,
}

/// Values by number.
///
/// A value may be dropped in a softirq, after its [`Entry`].
///
/// # Invariants
///
/// `array` is initialised, and holds only pointers to `Node<T>`. Each stays valid until a grace
/// period after it has left. `next` is used only under the array's lock.
#[pin_data(PinnedDrop)]
pub struct Table<T: Send + Sync> {
    #[pin]
    array: Opaque<bindings::xarray>,
    next: Opaque<u32>,
    numbers: RangeInclusive<u32>,

    _values: PhantomData<Arc<T>>,
}

// SAFETY: The array does its own locking, and the values are `Send` and `Sync`.
unsafe impl<T: Send + Sync> Send for Table<T> {}
// SAFETY: As above.
unsafe impl<T: Send + Sync> Sync for Table<T> {}

impl<T: Send + Sync> Table<T> {
    /// An empty one, which chooses among those numbers.
    pub fn new(numbers: RangeInclusive<u32>) -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            // SAFETY: `array` is room for one, which does not move.
            array <- Opaque::ffi_init(|array| unsafe { bindings::rgni_xa_init(array) }),
            next: Opaque::new(0),
            numbers,
            _values: PhantomData,
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// The value with that number.
    #[inline]
    pub fn get<'a>(&'a self, number: u32, _: &'a rcu::Guard) -> Option<&'a Arc<T>> {
        // SAFETY: By the invariants it is null, or a node that outlives the guard.
        unsafe {
            let node = bindings::xa_load(self.array.get(), number as usize);
            node.cast::<Node<T>>().as_ref().map(|node| &node.value)
        }
    }

    /// Runs `change` on the array, under its lock.
    fn locked<R>(&self, change: impl FnOnce(*mut bindings::xarray) -> R) -> R {
        let array = self.array.get();
        // SAFETY: It is initialised.
        let flags = unsafe { bindings::rgni_xa_lock_irqsave(array) };
        let result = change(array);
        // SAFETY: It was locked above, with these flags.
        unsafe { bindings::rgni_xa_unlock_irqrestore(array, flags) };
        result
    }
}

#[pinned_drop]
impl<T: Send + Sync> PinnedDrop for Table<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is initialised, and empty, since each entry holds the table.
        unsafe { bindings::xa_destroy(self.array.get()) }
    }
}

/// A number in a [`Table`], until it is dropped. That is possible in any context.
pub struct Entry<T: Send + Sync + 'static> {
    table: Arc<Table<T>>,
    number: u32,
}

impl<T: Send + Sync + 'static> Entry<T> {
    /// Reserves a number. `EADDRINUSE` if it is not free.
    pub fn reserve(table: &Arc<Table<T>>, wanted: Number, flags: Flags) -> Result<Self> {
        let gfp = match flags.contains(GFP_KERNEL) {
            true => kernel::bindings::GFP_KERNEL,
            false => kernel::bindings::GFP_ATOMIC,
        };
        let limit = bindings::xa_limit {
            min: *table.numbers.start(),
            max: *table.numbers.end(),
        };
        let (mut number, none) = (0, ptr::null_mut());
        let mut start = match wanted {
            Number::Random => {
                let count = u64::from(limit.max.abs_diff(limit.min)) + 1;
                limit
                    .min
                    .wrapping_add((rgni_base::random_u64() % count) as u32)
            }
            _ => 0,
        };
        // SAFETY: The lock is held, as both ask, and a null entry only reserves.
        let status = table.locked(|array| unsafe {
            let next = match wanted {
                Number::Exactly(exact) => {
                    number = exact;
                    return bindings::__xa_insert(array, exact as usize, none, gfp);
                }
                Number::Next => table.next.get(),
                Number::Random => &raw mut start,
            };
            bindings::__xa_alloc_cyclic(array, &mut number, none, limit, next, gfp)
        });
        to_result(status).map_err(|error| if error == EBUSY { EADDRINUSE } else { error })?;

        Ok(Self {
            table: table.clone(),
            number,
        })
    }

    /// The number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Lets the table find `value`.
    pub fn publish(&mut self, value: Arc<T>, flags: Flags) -> Result {
        let node = KBox::into_raw(KBox::new(
            Node {
                head: Opaque::uninit(),
                value,
            },
            flags,
        )?);
        // SAFETY: The lock is held. The slot exists, so this allocates nothing and cannot fail.
        let old = self.table.locked(|array| unsafe {
            bindings::__xa_store(array, self.number as usize, node.cast(), 0)
        });
        // The low bits mark an error.
        if old as usize & 3 == 2 {
            bug!("a reserved number has no slot");
            // SAFETY: The array has not taken it.
            drop(unsafe { KBox::from_raw(node) });
            return Err(ENOMEM);
        }
        // SAFETY: It has just left the array.
        unsafe { Self::retire(old) };
        Ok(())
    }

    /// # Safety
    ///
    /// `node` is null, or a `Node<T>` that has left the array and was not retired before.
    unsafe fn retire(node: *mut c_void) {
        /// # Safety
        ///
        /// Only as the callback of a retired node.
        unsafe extern "C" fn free<T>(head: *mut bindings::callback_head) {
            // SAFETY: The head is the start of a boxed node, which no reader can have now.
            drop(unsafe { KBox::from_raw(head.cast::<Node<T>>()) });
            RETIRING.fetch_add(-1, Full);
        }

        if !node.is_null() {
            // ORDERING: Either `close` sees this node, or we see that it has begun its last wait.
            RETIRING.fetch_add(1, Full);
            if CLOSED.load(Relaxed) != 0 {
                RETIRING.fetch_add(-1, Full);
                return bug!("a table entry has outlived the registration");
            }
            // SAFETY: The node starts with an unused head. The module waits in `close`.
            unsafe { bindings::call_rcu(node.cast(), Some(free::<T>)) };
        }
    }
}

impl<T: Send + Sync + 'static> Drop for Entry<T> {
    fn drop(&mut self) {
        // SAFETY: The lock is held.
        let erase = |array| unsafe { bindings::__xa_erase(array, self.number as usize) };
        let node = self.table.locked(erase);
        // SAFETY: It has just left the array. A mere reservation gives null.
        unsafe { Self::retire(node) };
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_table)]
mod tests {
    use super::*;

    #[test]
    fn random_numbers_are_in_range_and_use_it_up() -> Result {
        let (table, mut entries) = (Table::<()>::new(5..=68)?, KVec::new());
        for _ in 0..64 {
            entries.push(
                Entry::reserve(&table, Number::Random, GFP_KERNEL)?,
                GFP_KERNEL,
            )?;
        }
        assert!(Entry::reserve(&table, Number::Random, GFP_KERNEL).is_err());
        assert!(entries
            .iter()
            .all(|entry| (5..=68).contains(&entry.number())));
        let falls = entries
            .windows(2)
            .filter(|two| two[0].number() > two[1].number());
        assert!(falls.count() > 4);
        Ok(())
    }
}
