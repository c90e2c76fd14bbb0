//! The progress thread. While the application makes no calls, it processes events, which serves RDMA and matches
//! messages. It also runs the keepalive timer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lanai_hal::{JoinHandle, Signal};

use super::shared::SharedAdapter;
use crate::buffer::allocator::BufferAllocator;

/// Interval at which awaited peers are probed, and idle flows and memory are released.
pub(crate) const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Time for which the thread pauses after the application has polled.
const PAUSE_AFTER_POLL: Duration = Duration::from_millis(1);
/// The pause in virtual time, where the thread takes no processor time from the application.
const VIRTUAL_PAUSE_AFTER_POLL: Duration = Duration::from_micros(50);

#[derive(Default)]
struct StopRequest {
    is_set: AtomicBool,
    signal: Signal,
}

pub(super) struct ProgressThread {
    handle: JoinHandle<()>,
    stop_request: Arc<StopRequest>,
}

impl ProgressThread {
    pub(super) fn spawn(
        shared: &Arc<SharedAdapter>,
        allocator: Arc<BufferAllocator>,
    ) -> lanai_driver::Result<ProgressThread> {
        let stop_request = Arc::<StopRequest>::default();
        let body = {
            let (shared, stop_request) = (shared.clone(), stop_request.clone());
            move || run_progress_loop(&shared, &allocator, &stop_request)
        };
        Ok(ProgressThread { handle: shared.runtime().spawn("lanai-progress", body)?, stop_request })
    }

    /// Makes the thread process events now, if it is pausing after a poll.
    pub(super) fn end_pause(&self) {
        self.stop_request.signal.notify();
    }

    /// Ends the thread, and waits up to `timeout` for it.
    pub(super) fn stop(self, shared: &SharedAdapter, timeout: Duration) -> lanai_driver::Result<()> {
        // Under the lock, so that the thread cannot start to sleep between its check of the flag and the wakeup.
        let mut state = shared.lock();
        self.stop_request.is_set.store(true, Relaxed);
        state.tx.wait.mark_changed();
        self.stop_request.signal.notify();
        drop(state);
        self.handle.join(timeout)
    }
}

fn run_progress_loop(shared: &SharedAdapter, allocator: &BufferAllocator, stop_request: &StopRequest) {
    let runtime = shared.runtime();
    let pause = if runtime.is_virtual() { VIRTUAL_PAUSE_AFTER_POLL } else { PAUSE_AFTER_POLL };
    let mut keepalive_time = runtime.now() + KEEPALIVE_INTERVAL;
    loop {
        let wait_key = stop_request.signal.wait_key();
        if stop_request.is_set.load(Relaxed) {
            return;
        }
        let now = runtime.now();
        if now >= keepalive_time {
            shared.lock().run_keepalive(now);
            allocator.release_idle_arenas();
            keepalive_time = now + KEEPALIVE_INTERVAL;
        }
        // An application that waits on the file descriptor relies on this thread.
        if shared.take_polled_flag() && !shared.is_readiness_armed() {
            stop_request.signal.wait(wait_key, runtime, now + pause);
            continue;
        }
        let mut state = shared.lock();
        let has_progressed = state.make_progress();
        if state.tx.channel.has_failed() || stop_request.is_set.load(Relaxed) {
            return;
        }
        // This thread never spins, since that would take a core from the application.
        if !has_progressed {
            shared.sleep(state, keepalive_time);
        }
    }
}
