//! A bounded FIFO queue with batched insertion and removal.

/// A queue of fixed capacity that exposes its slots as slices. A loop over a burst can then keep the position in a
/// register, which it cannot with a `VecDeque`.
pub(crate) struct Fifo<T> {
    /// The length is a power of two.
    slots: Box<[Option<T>]>,
    front: usize,
    back: usize,
}

impl<T> Fifo<T> {
    pub(super) fn new(capacity: usize) -> Fifo<T> {
        Fifo { slots: (0..capacity.next_power_of_two()).map(|_| None).collect(), front: 0, back: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.back.wrapping_sub(self.front)
    }

    #[inline]
    fn slot_index(&self, counter: usize) -> usize {
        counter & (self.slots.len() - 1)
    }

    /// Returns up to `limit` empty slots at the back, without wrapping. The caller fills a prefix of them, and passes
    /// its length to [`Fifo::commit`].
    #[inline]
    pub(super) fn vacant_slots(&mut self, limit: usize) -> &mut [Option<T>] {
        let (start, free_count) = (self.slot_index(self.back), self.slots.len() - self.len());
        let slots = &mut self.slots[start..];
        let count = limit.min(free_count).min(slots.len());
        &mut slots[..count]
    }

    #[inline]
    pub(super) fn commit(&mut self, count: usize) {
        self.back = self.back.wrapping_add(count);
    }

    #[inline]
    pub(super) fn first(&self) -> Option<&T> {
        self.slots[self.slot_index(self.front)].as_ref()
    }

    /// Returns up to `limit` occupied slots at the front, without wrapping. The caller empties a prefix of them, and
    /// passes its length to [`Fifo::release`].
    #[inline]
    pub(super) fn oldest_slots(&mut self, limit: usize) -> &mut [Option<T>] {
        let (start, len) = (self.slot_index(self.front), self.len());
        let slots = &mut self.slots[start..];
        let count = limit.min(len).min(slots.len());
        &mut slots[..count]
    }

    #[inline]
    pub(super) fn release(&mut self, count: usize) {
        self.front = self.front.wrapping_add(count);
    }
}
