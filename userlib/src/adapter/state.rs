//! The components that an adapter's lock guards, and the loop that passes the engine's events to the dispatcher.

use lanai_hal::MappedRegion;
use lanai_protocol::Time;
use lanai_transport::ring::{Consumer, EventRing};
use lanai_transport::{Cause, Counters, ViIndex, work};

use super::dispatch::{Dispatcher, EngineReplies};
use crate::context::TxContext;
use crate::ids::PortIndex;
use crate::port::context::PortContext;
use crate::port::state::PortState;
use crate::port::table::PortTable;
use crate::vi::cm::manager::ConnectionManager;
use crate::vi::context::ViContext;
use crate::vi::state::ViState;
use crate::vi::table::ViTable;

/// Maximum number of events in one poll, so that a continuous stream of events cannot block a caller indefinitely.
const MAX_EVENTS_PER_POLL: usize = 256;

pub(crate) struct AdapterState {
    /// Declared first, so that the engine stops before any buffer is freed.
    pub(crate) tx: TxContext,
    pub(crate) vis: ViTable,
    pub(crate) connections: ConnectionManager,
    pub(crate) ports: PortTable,
    rings: MappedRegion,
    events: Consumer<EventRing>,
    replies: EngineReplies,
    /// Serial number of the last `Sync` request that was posted.
    last_sync_serial: u64,
    /// Whether all operations have been failed because of a device failure.
    is_failure_handled: bool,
}

impl AdapterState {
    pub(super) fn new(tx: TxContext, rings: MappedRegion, id_seed: u32) -> AdapterState {
        AdapterState {
            tx,
            vis: ViTable::new(id_seed),
            connections: ConnectionManager::default(),
            ports: PortTable::new(id_seed),
            rings,
            events: Consumer::default(),
            replies: EngineReplies::default(),
            last_sync_serial: 0,
            is_failure_handled: false,
        }
    }

    #[inline(always)]
    pub(crate) fn borrow_vi(&mut self, index: ViIndex) -> (&mut ViState, ViContext<'_>) {
        self.vis.borrow(&mut self.tx, index)
    }

    #[inline(always)]
    pub(crate) fn borrow_port(&mut self, index: PortIndex) -> (&mut PortState, PortContext<'_>) {
        self.ports.borrow(&mut self.tx, index)
    }

    fn borrow_dispatcher(&mut self) -> Dispatcher<'_> {
        let AdapterState { tx, vis, connections, ports, replies, .. } = self;
        Dispatcher { tx, vis, connections, ports, replies }
    }

    pub(super) fn events(&self) -> &Consumer<EventRing> {
        &self.events
    }

    /// Posts all staged work and rings the doorbell. After a device failure, fails all operations instead.
    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if self.tx.channel.needs_flush() {
            self.flush_slow_path();
        }
    }

    #[inline(never)]
    fn flush_slow_path(&mut self) {
        self.tx.flush_staged();
        self.tx.channel.ring_doorbell();
        if self.tx.channel.has_failed() {
            self.handle_device_failure();
        }
    }

    #[cold]
    fn handle_device_failure(&mut self) {
        if !std::mem::replace(&mut self.is_failure_handled, true) {
            let result = self.borrow_dispatcher().fail_all_operations();
            debug_assert_eq!(result, Ok(()), "each generated event is for an existing key or flow");
        }
    }

    /// Flushes, runs the backend, and processes one burst of events. Returns whether any of that made progress.
    #[inline]
    pub(crate) fn make_progress(&mut self) -> bool {
        self.flush();
        if self.tx.channel.has_failed() {
            return false;
        }
        let mut has_progressed = self.tx.channel.drain_overflow();
        let mut has_events = self.events.is_ready(self.rings.span());
        if !has_events {
            has_progressed |= self.tx.channel.poll_backend();
            has_events = self.events.is_ready(self.rings.span());
        }
        if has_events {
            self.process_events();
            has_progressed = true;
        }
        if has_progressed || self.tx.channel.has_failed() {
            self.tx.wait.mark_changed();
            self.flush();
        }
        has_progressed
    }

    #[inline(never)]
    fn process_events(&mut self) {
        let AdapterState { tx, vis, connections, ports, replies, rings, events, .. } = self;
        let mut dispatcher = Dispatcher { tx, vis, connections, ports, replies };
        for _ in 0..MAX_EVENTS_PER_POLL {
            let Some(entry) = events.pop(rings.span()) else { break };
            if let Err(error) = dispatcher.dispatch_event(entry) {
                return dispatcher.tx.channel.fail(error);
            }
            if events.release_entries(rings.span()) {
                dispatcher.tx.channel.request_doorbell();
            }
        }
        self.ports.resume_requests(&mut self.tx);
    }

    /// Calls [`make_progress`](Self::make_progress) for an application thread, which makes the progress thread pause.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        self.tx.wait.mark_polled();
        self.make_progress()
    }

    /// Calls [`poll`](Self::poll). If that makes no progress, the thread spins or yields when it releases the lock.
    #[inline]
    pub(crate) fn poll_with_backoff(&mut self) {
        let has_progressed = self.poll();
        self.tx.wait.set_poll_was_empty(!has_progressed);
    }

    /// Returns the value of `try_get` now, or after one poll.
    #[inline]
    pub(crate) fn poll_for<T>(
        &mut self,
        mut try_get: impl FnMut(&mut AdapterState) -> Option<T>,
    ) -> Option<T> {
        try_get(self).or_else(|| {
            self.poll_with_backoff();
            try_get(self)
        })
    }

    /// Runs once in each keepalive interval: probes the peers that operations wait for, and reclaims idle state.
    pub(super) fn run_keepalive(&mut self, now: Time) {
        self.vis.for_each(&mut self.tx, |vi, cx| vi.run_keepalive(cx, now));
        self.ports.run_keepalive(&mut self.tx);
        self.borrow_dispatcher().evict_idle_flows();
    }

    /// Posts a `Sync` request, and returns its serial number for [`find_counters`](Self::find_counters).
    pub(super) fn request_counters(&mut self) -> u64 {
        self.last_sync_serial += 1;
        self.tx.channel.post(work::Sync { serial: self.last_sync_serial });
        self.last_sync_serial
    }

    /// Returns the engine's counters if it has processed the `Sync` request `serial`.
    pub(super) fn find_counters(&self, serial: u64) -> Option<Counters> {
        (self.replies.sync_serial >= serial).then_some(self.replies.counters)
    }

    /// Returns the cause of the last failure of a ping flow.
    pub(super) fn last_ping_failure(&self) -> Cause {
        self.replies.ping_failure.unwrap_or(Cause::Unreachable)
    }
}
