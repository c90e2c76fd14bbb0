//! A bounded FIFO queue with batched insertion and removal.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// A queue whose operations each cover one run of slots that does not wrap. A loop over a burst then has no index
/// arithmetic and no bounds checks.
pub(crate) struct Fifo<T> {
    /// The length is a power of two. The slots for the counters from `front` to `back` are initialized.
    slots: Box<[MaybeUninit<T>]>,
    front: u32,
    back: u32,
}

impl<T> Fifo<T> {
    /// Creates a queue of `capacity` slots, rounded up to a power of two.
    pub(crate) fn new(capacity: usize) -> Fifo<T> {
        Fifo { slots: Box::new_uninit_slice(capacity.next_power_of_two()), front: 0, back: 0 }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.back.wrapping_sub(self.front) as usize
    }

    /// Returns the wrapping count of removed items.
    #[inline]
    pub(crate) fn front_counter(&self) -> u32 {
        self.front
    }

    /// Returns the wrapping count of inserted items.
    #[inline]
    pub(crate) fn back_counter(&self) -> u32 {
        self.back
    }

    /// Returns up to `limit` slots from `counter`, without wrapping.
    #[inline]
    fn run_at(&mut self, counter: u32, limit: usize) -> &mut [MaybeUninit<T>] {
        let start = counter as usize & (self.slots.len() - 1);
        let slots = &mut self.slots[start..];
        let count = limit.min(slots.len());
        &mut slots[..count]
    }

    /// Returns the number of items that one [`Fifo::push_run`] can insert.
    #[inline]
    pub(crate) fn vacant_run_len(&mut self) -> usize {
        self.run_at(self.back, self.vacant_len()).len()
    }

    #[inline]
    pub(crate) fn vacant_len(&self) -> usize {
        self.slots.len() - self.len()
    }

    /// Passes the next [`Fifo::vacant_run_len`] slots to `fill`, and inserts the number of them that it returns.
    ///
    /// # Safety
    /// `fill` has initialized that many slots.
    #[inline(always)]
    pub(crate) unsafe fn fill_run(&mut self, fill: impl FnOnce(&mut [MaybeUninit<T>]) -> usize) {
        let count = fill(self.run_at(self.back, self.vacant_len()));
        self.back = self.back.wrapping_add(count as u32);
    }

    /// Inserts up to [`Fifo::vacant_run_len`] of `items`.
    #[inline(always)]
    pub(crate) fn push_run(&mut self, items: impl Iterator<Item = T>) {
        // SAFETY: the count is that of the written slots.
        unsafe {
            self.fill_run(|slots| {
                slots.iter_mut().zip(items).fold(0, |count, (slot, item)| (slot.write(item), count + 1).1)
            })
        }
    }

    /// Removes the first `count` of `items`, and inserts the result of `convert` for each. Panics if they do not fit.
    #[inline(always)]
    pub(crate) fn push_prefix<U>(&mut self, items: &mut Vec<U>, count: usize, convert: impl Fn(U) -> T) {
        assert!(count <= self.vacant_len().min(items.len()));
        let (start, remaining_count, end) =
            (items.as_mut_ptr(), items.len() - count, self.back.wrapping_add(count as u32));
        // SAFETY: the vector owns no element while each of the first `count` is read once, and then owns the others.
        // Unlike `Vec::drain`, this compiles to a loop without a test for each element.
        unsafe {
            items.set_len(0);
            while self.back != end {
                let first_index = count - end.wrapping_sub(self.back) as usize;
                self.push_run((first_index..count).map(|index| convert(start.add(index).read())));
            }
            if remaining_count > 0 {
                start.copy_from(start.add(count), remaining_count);
                items.set_len(remaining_count);
            }
        }
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let (counter, len) = (self.front, self.len());
        // SAFETY: the slot is initialized, and `front` then moves past it.
        let item = unsafe { self.run_at(counter, len).first()?.assume_init_read() };
        self.front = counter.wrapping_add(1);
        Some(item)
    }

    /// Drops up to `count` items from the front.
    #[inline]
    pub(crate) fn discard(&mut self, count: usize) {
        let end = self.front.wrapping_add(count.min(self.len()) as u32);
        while self.front != end {
            let run: *mut [MaybeUninit<T>] = self.run_at(self.front, end.wrapping_sub(self.front) as usize);
            self.front = self.front.wrapping_add(run.len() as u32);
            // SAFETY: the slots are initialized, and `front` has moved past them.
            unsafe { (run as *mut [T]).drop_in_place() };
        }
    }

    /// Passes a run of up to `limit` items from the front, and as much spare capacity of `output`, to `convert`. Removes
    /// the number of items that it returns, adds as many elements to `output`, and returns that number.
    ///
    /// # Safety
    /// `convert` has moved that many items into initialized elements, and does not panic after it has moved one.
    #[inline(always)]
    #[cfg(target_arch = "x86_64")]
    pub(crate) unsafe fn move_run<U>(
        &mut self,
        limit: usize,
        output: &mut Vec<U>,
        convert: impl FnOnce(&[T], &mut [MaybeUninit<U>]) -> usize,
    ) -> usize {
        let run: *const [MaybeUninit<T>] = self.run_at(self.front, limit.min(self.len()));
        output.reserve(run.len());
        // SAFETY: the run is initialized, and the caller guarantees the count.
        unsafe {
            let count = convert(&*(run as *const [T]), &mut output.spare_capacity_mut()[..run.len()]);
            output.set_len(output.len() + count);
            self.front = self.front.wrapping_add(count as u32);
            count
        }
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        self.discard(self.len());
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn run_stops_at_wrap_and_prefix_continues_after_it() {
        let (mut fifo, mut items) = (Fifo::new(4), vec![4, 5, 6, 7, 8]);
        fifo.push_run(0..2);
        fifo.discard(2);
        fifo.push_run(2..9);
        assert_eq!([fifo.pop(), fifo.pop(), fifo.pop()], [Some(2), Some(3), None]);
        fifo.push_run(0..3);
        fifo.discard(9);
        fifo.push_prefix(&mut items, 3, |item| 10 * item);
        assert_eq!(
            (Vec::from_iter(std::iter::from_fn(|| fifo.pop())), items),
            (vec![40, 50, 60], vec![7, 8])
        );
    }

    #[test]
    fn drop_releases_each_remaining_item_once() {
        let (mut fifo, item) = (Fifo::new(4), Rc::new(()));
        fifo.push_run(std::iter::repeat_n(item.clone(), 3));
        fifo.pop();
        assert_eq!(Rc::strong_count(&item), 3);
        drop(fifo);
        assert_eq!(Rc::strong_count(&item), 1);
    }
}
