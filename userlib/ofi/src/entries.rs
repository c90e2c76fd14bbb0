//! The entries of a completion queue. Endpoints write them, and the application reads them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard};

use lanai_hal::lock_mutex;
use lanai_userlib::provider::AdapterExt;
use lanai_userlib::{Adapter, Cause};

use crate::error::{Errno, Result};
use crate::ffi::Context;
use crate::limits::MAX_IDLE_CAPACITY;
use crate::sys::{FI_EAVAIL, fi_addr_t};

/// The values of an `fi_cq_tagged_entry`, and the source address.
#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) context: Context,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) data: u64,
    pub(crate) tag: u64,
    pub(crate) source: fi_addr_t,
}

/// The additional values of an error entry.
#[derive(Clone, Copy)]
pub(crate) struct ErrorDetails {
    pub(crate) errno: Errno,
    pub(crate) cause: Option<Cause>,
    /// The number of bytes that did not fit in the receive buffer.
    pub(crate) overflow_len: usize,
}

/// Successful entries are read in order, up to the oldest error entry. An error entry can be read at any time.
#[derive(Default)]
struct Entries {
    successes: VecDeque<Entry>,
    /// The number of successful entries that have been read.
    read_count: usize,
    /// Each error entry, with the total number of successful entries that were written before it.
    errors: VecDeque<(usize, Entry, ErrorDetails)>,
}

impl Entries {
    #[inline(always)]
    fn len(&self) -> usize {
        self.successes.len() + self.errors.len()
    }

    /// Returns the number of successful entries before the oldest error entry.
    #[inline]
    fn readable_count(&self) -> usize {
        self.errors.front().map_or(self.successes.len(), |(position, ..)| position - self.read_count)
    }
}

#[derive(Default)]
pub(crate) struct EntryQueue {
    entries: Mutex<Entries>,
    /// A copy of the number of entries, so that polling an empty queue takes no lock.
    len: AtomicUsize,
    /// The number of threads in a blocking read.
    waiter_count: AtomicUsize,
}

impl EntryQueue {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Passes up to `max_count` successful entries to `deliver`, each with its index, and returns their number.
    ///
    /// # Errors
    /// `FI_EAVAIL` if the oldest entry is an error entry, and `FI_EAGAIN` if the queue is empty.
    #[inline]
    pub(crate) fn pop_successes(
        &self,
        max_count: usize,
        mut deliver: impl FnMut(usize, Entry),
    ) -> Result<usize> {
        let entries = &mut *lock_mutex(&self.entries);
        let readable_count = entries.readable_count();
        if readable_count == 0 {
            return Err(if entries.errors.is_empty() { Errno::AGAIN } else { Errno(FI_EAVAIL) });
        }
        let count = readable_count.min(max_count);
        for (index, entry) in (0..count).zip(std::iter::from_fn(|| entries.successes.pop_front())) {
            deliver(index, entry);
        }
        entries.read_count += count;
        if entries.successes.capacity() > MAX_IDLE_CAPACITY && entries.successes.is_empty() {
            entries.successes = VecDeque::new();
        }
        self.len.store(entries.len(), Release);
        Ok(count)
    }

    pub(crate) fn pop_error(&self) -> Option<(Entry, ErrorDetails)> {
        let mut entries = lock_mutex(&self.entries);
        let (_, entry, details) = entries.errors.pop_front()?;
        if entries.errors.is_empty() {
            entries.errors.shrink_to(MAX_IDLE_CAPACITY);
        }
        self.len.store(entries.len(), SeqCst);
        Some((entry, details))
    }

    /// Runs `wait`, a wait on the adapter, with the calling thread counted for [`wake_waiters`](Self::wake_waiters).
    pub(crate) fn run_as_waiter<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.waiter_count.fetch_add(1, SeqCst);
        let result = wait();
        self.waiter_count.fetch_sub(1, SeqCst);
        result
    }

    /// Wakes blocked readers after a change that no port's event caused. The adapter must not be locked.
    pub(crate) fn wake_waiters(&self, adapter: &Adapter) {
        fence(SeqCst);
        if self.waiter_count.load(SeqCst) != 0 {
            adapter.wake_waiters();
        }
    }
}

struct LockedQueue<'a> {
    queue: &'a EntryQueue,
    entries: MutexGuard<'a, Entries>,
}

impl Drop for LockedQueue<'_> {
    #[inline]
    fn drop(&mut self) {
        self.queue.len.store(self.entries.len(), Release);
    }
}

/// Appends entries to queues. It keeps the last queue locked, so consecutive entries for one queue share a lock.
#[derive(Default)]
pub(crate) struct EntryWriter<'a>(Option<LockedQueue<'a>>);

impl<'a> EntryWriter<'a> {
    #[inline(always)]
    fn lock_queue(&mut self, queue: &'a EntryQueue) -> &mut Entries {
        self.0.take_if(|locked| !std::ptr::eq(locked.queue, queue));
        &mut self.0.get_or_insert_with(|| LockedQueue { queue, entries: lock_mutex(&queue.entries) }).entries
    }

    #[inline(always)]
    pub(crate) fn push_success(&mut self, queue: &'a EntryQueue, entry: Entry) {
        self.lock_queue(queue).successes.push_back(entry);
    }

    pub(crate) fn push_error(&mut self, queue: &'a EntryQueue, entry: Entry, details: ErrorDetails) {
        let entries = self.lock_queue(queue);
        entries.errors.push_back((entries.read_count + entries.successes.len(), entry, details));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a queue whose entry `i` has the context `i`, and is an error entry if `is_error[i]` is set.
    fn build_queue(is_error: &[bool]) -> EntryQueue {
        let queue = EntryQueue::default();
        for (context, is_error) in is_error.iter().enumerate() {
            let entry = Entry { context, ..Entry::default() };
            if *is_error {
                let details = ErrorDetails { errno: Errno(libc::EIO), cause: None, overflow_len: 0 };
                EntryWriter::default().push_error(&queue, entry, details);
            } else {
                EntryWriter::default().push_success(&queue, entry);
            }
        }
        queue
    }

    fn pop_contexts(queue: &EntryQueue, max_count: usize) -> Result<Vec<Context>> {
        let mut contexts = Vec::new();
        queue.pop_successes(max_count, |_, entry| contexts.push(entry.context))?;
        Ok(contexts)
    }

    #[test]
    fn successes_stop_at_oldest_error() {
        let queue = build_queue(&[false, false, true, false, true, false]);
        assert_eq!(pop_contexts(&queue, 1), Ok(vec![0]));
        assert_eq!(pop_contexts(&queue, 9), Ok(vec![1]));
        assert_eq!(pop_contexts(&queue, 9), Err(Errno(FI_EAVAIL)));
        assert_eq!(queue.pop_error().unwrap().0.context, 2);
        assert_eq!(pop_contexts(&queue, 9), Ok(vec![3]));
        assert_eq!(queue.len(), 2);
    }

    #[test]
    fn error_behind_success_is_readable() {
        let queue = build_queue(&[false, true, false]);
        assert_eq!(queue.pop_error().unwrap().0.context, 1);
        assert!(queue.pop_error().is_none());
        assert_eq!(pop_contexts(&queue, 9), Ok(vec![0, 2]));
        assert_eq!(pop_contexts(&queue, 9), Err(Errno::AGAIN));
    }
}
