//! A ring of fixed-size slots in shared memory.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{MappedRegion, Span};

const ALIGNMENT: usize = 8;

/// A ring of slots of type `T`, whose number is a power of two. Slots are addressed by a free-running, wrapping
/// counter.
#[derive(Clone, Debug)]
pub struct Ring<T> {
    memory: MappedRegion,
    mask: u32,
    slot_type: PhantomData<fn() -> T>,
}

impl<T: FromBytes + IntoBytes + Immutable> Ring<T> {
    /// Creates a ring of `slot_count` slots at `offset` in `memory`. Returns `None` unless `slot_count` is a power of
    /// two, and the ring is 8-byte aligned and inside `memory`.
    pub fn new(memory: &MappedRegion, offset: usize, slot_count: usize) -> Option<Ring<T>> {
        let memory = memory.get(offset, slot_count.checked_mul(size_of::<T>())?)?;
        let mask = u32::try_from(slot_count).ok().filter(|slot_count| slot_count.is_power_of_two())? - 1;
        let is_aligned = memory.span().as_ptr().addr().get().is_multiple_of(ALIGNMENT);
        is_aligned.then_some(Ring { memory, mask, slot_type: PhantomData })
    }

    /// Returns the number of slots.
    #[inline]
    pub fn slot_count(&self) -> usize {
        self.mask as usize + 1
    }

    /// Returns the slot index for `counter`.
    #[inline]
    pub fn index(&self, counter: u32) -> usize {
        (counter & self.mask) as usize
    }

    /// Returns a copy of the ring's address and mask, which a loop can keep in registers.
    #[inline]
    pub fn view(&self) -> RingView<'_, T> {
        RingView { memory: self.memory.span(), mask: self.mask, slot_type: PhantomData }
    }

    /// Returns the bytes of the slot for `counter`, for atomic access to a field.
    #[inline]
    pub fn slot(&self, counter: u32) -> Span<'_> {
        self.view().slot(counter)
    }

    /// Returns the slots from that for `counter` to the end of the ring, each as `WORDS` words.
    #[inline]
    pub fn slots_from<const WORDS: usize>(&self, counter: u32) -> &[[AtomicU64; WORDS]] {
        const { assert!(size_of::<[AtomicU64; WORDS]>() == size_of::<T>()) };
        let first = self.slot(counter).as_ptr().cast().as_ptr();
        // SAFETY: `Ring::new` checked the alignment and the size. Every bit pattern is a valid atomic, which may change
        // concurrently.
        unsafe { std::slice::from_raw_parts(first, self.slot_count() - self.index(counter)) }
    }

    /// Copies the slot for `counter` out of the ring.
    #[inline]
    pub fn read(&self, counter: u32) -> T {
        self.slot(counter).read(0)
    }

    /// Writes `value` to the slot for `counter`, in ascending address order.
    #[inline]
    pub fn write(&self, counter: u32, value: &T) {
        self.slot(counter).write(0, value);
    }

    /// Prefetches the cache lines of `count` slots from `counter`, for writing if `for_write`.
    #[inline]
    pub fn prefetch(&self, counter: u32, count: u32, for_write: bool) {
        let (ring, slots_per_line) = (self.view(), (64 / size_of::<T>() as u32).max(1));
        for line in 0..count.div_ceil(slots_per_line) {
            crate::prefetch(
                ring.slot(counter.wrapping_add(line * slots_per_line)).as_ptr().as_ptr(),
                for_write,
            );
        }
    }

    /// Returns the bytes of all slots.
    pub fn span(&self) -> Span<'_> {
        self.memory.span()
    }
}

/// A borrowed [`Ring`].
#[derive(Clone, Copy)]
pub struct RingView<'a, T> {
    memory: Span<'a>,
    mask: u32,
    slot_type: PhantomData<fn() -> T>,
}

impl<'a, T> RingView<'a, T> {
    /// Returns the bytes of the slot for `counter`.
    #[inline]
    pub fn slot(&self, counter: u32) -> Span<'a> {
        let start = self.memory.as_ptr();
        // SAFETY: `Ring::new` checked the alignment, and that `mask + 1` slots are inside the memory.
        unsafe {
            std::hint::assert_unchecked(start.addr().get().is_multiple_of(ALIGNMENT));
            Span::from_raw(start.add((counter & self.mask) as usize * size_of::<T>()), size_of::<T>())
        }
    }
}
