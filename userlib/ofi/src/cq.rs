//! Reading a completion queue. A read that finds no entry drives progress on the queue's endpoints.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use lanai_userlib::provider::AdapterExt;
use rustc_hash::FxHashMap;

use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::entries::{Entry, EntryQueue, ErrorDetails};
use crate::error::{Errno, Result};
use crate::signals::WaitSlices;

/// One in this many consecutive empty reads may yield the processor. A yield costs as much as dozens of reads, and
/// programs that call `MPI_Test` have work to do between reads.
const EMPTY_READS_PER_YIELD: usize = 4;

/// The enabled endpoints of a queue. Insertion and removal take constant time.
#[derive(Default)]
struct EndpointSet {
    list: Vec<Arc<Endpoint>>,
    /// The index in `list` of each endpoint, by port number.
    indexes: FxHashMap<u16, usize>,
}

impl EndpointSet {
    fn insert(&mut self, endpoint: &Arc<Endpoint>) {
        self.indexes.entry(endpoint.port().address().port).or_insert_with(|| {
            self.list.push(endpoint.clone());
            self.list.len() - 1
        });
    }

    fn remove(&mut self, endpoint: &Endpoint) {
        let Some(index) = self.indexes.remove(&endpoint.port().address().port) else { return };
        self.list.swap_remove(index);
        if let Some(moved) = self.list.get(index) {
            self.indexes.insert(moved.port().address().port, index);
        }
    }
}

pub(crate) struct CompletionQueue {
    entries: Arc<EntryQueue>,
    endpoints: RwLock<EndpointSet>,
    /// The number of consecutive reads that have found no entry.
    empty_read_count: AtomicUsize,
    /// The number of calls of `fi_cq_signal`, and the number of those that have interrupted a read.
    signal_count: AtomicUsize,
    consumed_signal_count: AtomicUsize,
    domain: Arc<Domain>,
}

impl CompletionQueue {
    pub(crate) fn new(domain: Arc<Domain>) -> CompletionQueue {
        CompletionQueue {
            entries: Arc::default(),
            endpoints: RwLock::default(),
            empty_read_count: AtomicUsize::new(0),
            signal_count: AtomicUsize::new(0),
            consumed_signal_count: AtomicUsize::new(0),
            domain,
        }
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub(crate) fn entries(&self) -> &Arc<EntryQueue> {
        &self.entries
    }

    pub(crate) fn attach_endpoint(&self, endpoint: &Arc<Endpoint>) {
        self.endpoints.write().unwrap_or_else(PoisonError::into_inner).insert(endpoint);
    }

    pub(crate) fn detach_endpoint(&self, endpoint: &Endpoint) {
        self.endpoints.write().unwrap_or_else(PoisonError::into_inner).remove(endpoint);
    }

    #[inline]
    fn lock_endpoints(&self) -> RwLockReadGuard<'_, EndpointSet> {
        self.endpoints.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn poll_endpoints(&self, may_yield: bool) {
        for endpoint in &self.lock_endpoints().list {
            endpoint.poll_completions(may_yield);
        }
    }

    /// Passes up to `max_count` successful entries to `deliver`, as [`EntryQueue::pop_successes`] does.
    #[inline]
    pub(crate) fn read_entries(&self, max_count: usize, deliver: impl FnMut(usize, Entry)) -> Result<usize> {
        if self.entries.is_empty() || max_count == 0 {
            // The first empty read must not yield, since programs drain the queue before they process the entries.
            let empty_read_count = self.empty_read_count.load(Relaxed);
            self.poll_endpoints(empty_read_count % EMPTY_READS_PER_YIELD == 1);
            if self.entries.is_empty() {
                self.empty_read_count.store(empty_read_count.wrapping_add(1), Relaxed);
                return Err(Errno::AGAIN);
            }
        }
        self.empty_read_count.store(0, Relaxed);
        self.entries.pop_successes(max_count, deliver)
    }

    /// Repeats `read` until it returns anything but `FI_EAGAIN`, `timeout_ms` expires, a signal handler runs on this
    /// thread, or [`signal_readers`](Self::signal_readers) is called.
    pub(crate) fn read_blocking(
        &self,
        timeout_ms: c_int,
        mut read: impl FnMut() -> Result<usize>,
    ) -> Result<usize> {
        let mut slices = WaitSlices::new(timeout_ms);
        let initial_signal_count = self.consumed_signal_count.load(SeqCst);
        loop {
            match read() {
                Err(Errno::AGAIN) => {}
                result => return result,
            }
            let slice = slices.next().ok_or(Errno::AGAIN)?;
            let signal_count = self.signal_count.load(SeqCst);
            if signal_count != initial_signal_count {
                // These signals do not interrupt a read that starts later.
                self.consumed_signal_count.fetch_max(signal_count, SeqCst);
                return Err(Errno::AGAIN);
            }
            self.wait_for_event(slice, signal_count)?;
        }
    }

    /// Waits up to `timeout` until an entry or a port's completion is available, or the number of signals differs from
    /// `signal_count`.
    fn wait_for_event(&self, timeout: Duration, signal_count: usize) -> Result {
        let endpoints = self.lock_endpoints();
        let ports: Vec<_> = endpoints.list.iter().map(|endpoint| endpoint.port()).collect();
        let is_ready = || !self.entries.is_empty() || self.signal_count.load(SeqCst) != signal_count;
        let result = self.entries.run_as_waiter(|| self.domain.adapter().wait_any(&ports, timeout, is_ready));
        match result.map_err(Errno::from) {
            Err(Errno::AGAIN) => Ok(()),
            result => result,
        }
    }

    /// Interrupts all blocked reads, or the next blocking read if none is blocked.
    pub(crate) fn signal_readers(&self) {
        self.signal_count.fetch_add(1, SeqCst);
        self.entries.wake_waiters(self.domain.adapter());
    }

    pub(crate) fn read_error(&self) -> Option<(Entry, ErrorDetails)> {
        self.entries.pop_error().or_else(|| {
            // Progress is automatic, so an error entry must appear without a call of `fi_cq_read`.
            self.poll_endpoints(false);
            self.entries.pop_error()
        })
    }
}
