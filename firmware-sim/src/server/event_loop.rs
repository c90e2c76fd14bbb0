//! The data thread, which steps the emulator and runs the other threads' jobs between steps.

use std::any::Any;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::{Arc, mpsc};

use lanai_hal::{Backoff, PollPolicy, Runtime};
use lanai_protocol::{BusAddr, Time};

use super::connection_state::ConnectionState;
use super::inbox::queue::Inbox;
use super::mailboxes::Mailboxes;
use super::response_wait::ResponseWait;
use super::sigbus;
use crate::device::PollResult;
use crate::emulator::Firmware;
use crate::error::Result;
use crate::id::FunctionId;
use crate::stats::Status;
use crate::violation::Rule;

/// The maximum number of jobs between two steps, so that a flood of requests cannot stop the traffic.
const MAX_JOBS_PER_STEP: usize = 32;
/// With the default timer slack, a sleep can end 50 µs late, which is longer than a coalescing delay.
const TIMER_SLACK_NANOS: u64 = 1000;

type Job = Box<dyn FnOnce(&mut ServerState, Time) + Send>;

/// A handle to a [`Server`](super::Server) for any thread.
#[derive(Clone, Default)]
pub struct ServerHandle(Arc<Inbox<Job>>);

impl ServerHandle {
    /// Runs `operation` on the data thread between two steps, with the current time, and waits for its result.
    /// Returns `None` if the server has stopped.
    pub fn with_firmware<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Firmware, Time) -> T + Send + 'static,
    ) -> Option<T> {
        self.call(move |state, now| {
            state.release_closed_clients(now, |_| true);
            operation(&mut state.firmware, now)
        })
    }

    /// Makes [`Server::run`](super::Server::run) return.
    pub fn stop(&self) {
        self.0.close();
    }

    /// Returns whether [`ServerHandle::stop`] has been called.
    pub fn is_stopped(&self) -> bool {
        self.0.is_closed()
    }

    /// Queues `job` for the data thread. It is dropped if the server stops first.
    pub(super) fn submit(&self, job: impl FnOnce(&mut ServerState, Time) + Send + 'static) {
        self.0.submit(Box::new(job));
    }

    /// Runs `job` on the data thread, and waits for its result. Returns `None` if the server has stopped.
    pub(super) fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut ServerState, Time) -> T + Send + 'static,
    ) -> Option<T> {
        // The result is boxed, so that the channel's code is compiled once instead of once for each `T`.
        let (sender, receiver) = mpsc::sync_channel::<Box<dyn Any + Send>>(1);
        self.submit(move |state, now| _ = sender.send(Box::new(job(state, now))));
        // This wait ends, because the data thread never blocks and a dropped job closes the channel.
        receiver.recv().ok()?.downcast().ok().map(|result| *result)
    }
}

struct Client {
    id: FunctionId,
    connection: Arc<ConnectionState>,
}

/// The emulator, and the connection that uses each of its functions.
pub(super) struct ServerState {
    firmware: Firmware,
    /// Keyed by connection ID.
    clients: BTreeMap<u64, Client>,
    mailboxes: Mailboxes,
    handle: ServerHandle,
}

impl ServerState {
    pub(super) fn firmware_mut(&mut self) -> &mut Firmware {
        &mut self.firmware
    }

    pub(super) fn mailboxes_mut(&mut self) -> &mut Mailboxes {
        &mut self.mailboxes
    }

    /// Assigns the lowest free function of `nic` to `connection`.
    pub(super) fn connect(&mut self, now: Time, nic: usize, connection: Arc<ConnectionState>) -> Result<()> {
        self.release_closed_clients(now, |id| id.nic == nic);
        let id = self.firmware.connect(now, nic)?;
        self.clients.insert(connection.id, Client { id, connection });
        Ok(())
    }

    /// Returns the function of a connection, unless it has been released.
    pub(super) fn find_function(&self, connection_id: u64) -> Option<FunctionId> {
        self.clients.get(&connection_id).map(|client| client.id)
    }

    pub(super) fn release(&mut self, now: Time, connection_id: u64) {
        if let Some(client) = self.clients.remove(&connection_id) {
            self.mailboxes.remove(client.id);
            self.firmware.disconnect(now, client.id);
            client.connection.channel.close();
        }
    }

    /// Releases the selected functions whose clients have closed their sockets. After a client exits, its function
    /// must be free for the next connection, even if the old connection's thread has not run yet.
    fn release_closed_clients(&mut self, now: Time, is_selected: impl Fn(FunctionId) -> bool) {
        let closed = self
            .clients
            .values()
            .filter(|client| is_selected(client.id) && client.connection.channel.has_hung_up());
        for connection_id in closed.map(|client| client.connection.id).collect::<Vec<_>>() {
            self.release(now, connection_id);
        }
    }

    /// Stops the functions whose DMA raised SIGBUS, and removes their mappings.
    #[cold]
    fn fail_truncating_clients(&mut self, now: Time) {
        for connection_id in sigbus::take_faulted_owners(|owner| self.clients.contains_key(&owner)) {
            _ = self.firmware.access(now, self.clients[&connection_id].id, |function| {
                // Data from the replacement memory may already have stopped the function under another rule.
                function.context.recover();
                let detail =
                    "the client truncated a file that is mapped for DMA; all its mappings are removed";
                function.context.fail(Rule::ShrunkenMemory, detail);
                function.unmap_dma(BusAddr(0), u64::MAX);
            });
        }
    }
}

impl Drop for ServerState {
    /// Closes all connections, also after a panic, so that no client waits forever.
    fn drop(&mut self) {
        self.clients.values().for_each(|client| client.connection.channel.close());
        self.handle.stop();
    }
}

/// Runs `firmware` until `handle` is stopped, and returns its final status.
pub(super) fn run(firmware: Firmware, handle: &ServerHandle, poll_policy: PollPolicy) -> Status {
    let mut state = ServerState {
        firmware,
        clients: BTreeMap::new(),
        mailboxes: Mailboxes::default(),
        handle: handle.clone(),
    };
    let (inbox, runtime) = (&*handle.0, Runtime::system());
    inbox.register_consumer(&runtime);
    if let Err(error) = rustix::thread::set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NANOS)) {
        log::debug!("cannot set the timer slack: {error}");
    }
    let (mut backoff, mut response_wait) = (Backoff::new(poll_policy), ResponseWait::default());
    let mut handled_fault_count = sigbus::fault_count();
    while !inbox.is_closed() {
        let mut now = runtime.now();
        for job in std::iter::from_fn(|| inbox.take()).take(MAX_JOBS_PER_STEP) {
            job(&mut state, now);
            now = runtime.now();
            backoff.reset();
        }
        if state.mailboxes.serve(&mut state.firmware, now) {
            backoff.reset();
        }
        let result = state.firmware.step_with_observer(now, |sender| response_wait.record_sender(sender));
        if handled_fault_count != sigbus::fault_count() {
            handled_fault_count = sigbus::fault_count();
            state.fail_truncating_clients(now);
            continue;
        }
        match result {
            PollResult::Busy => {
                backoff.reset();
                response_wait.record_busy_step(now);
            }
            PollResult::Idle { .. } if response_wait.try_spin(now) => {}
            PollResult::Idle { until } if backoff.pause_until(&runtime, until) => {
                response_wait.record_pause()
            }
            PollResult::Idle { .. } => {
                if poll_policy.allows_sleep(&runtime)
                    && state.mailboxes.try_close_all()
                    && let Some(until) = state.firmware.enter_idle(runtime.now())
                {
                    inbox.sleep(&runtime, until);
                }
            }
        }
    }
    state.firmware.status()
}
